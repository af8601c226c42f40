"""The run folder: its stored format, its checkpoints, and the `Run` that opens and verifies it."""
