"""What a product's author writes with: inputs, state, the month and the product itself."""
