"""Products as data: recording events as a graph of operations, simplifying it and interpreting it."""
