"""The CPU back end, which generates vectorised Python and compiles it with Numba. Start at kernel.py."""
