"""The in-force is read in batches, and is never loaded whole.

A worker reads a chunk's rows with `extract.py`, and resolves their inputs with `policies.py`.
The other modules check the in-force before a run, starting from `check.py`.
"""
