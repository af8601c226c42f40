"""From a product's Python to its formulas as plain data, which can be hashed, stored, sent and compiled.

Each event is called with stand-ins that note the arithmetic done on them, once for each way through
its `if`s. So the formulas always come from the functions as they are now, and never from a stale copy.
"""
