"""The model, the chunks of a block, and the one kind of pass over them."""
