"""The CPU back end: vectorised code that Numba compiles."""
