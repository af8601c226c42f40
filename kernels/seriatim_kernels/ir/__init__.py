"""Products as data: the table of operations, the graph, and the passes that record, check and run it."""
