"""The loops that run any product: written from its formulas, compiled by Numba, and kept on disk."""
