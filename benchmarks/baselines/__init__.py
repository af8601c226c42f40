"""The same models as their own experts would write them, in NumPy, JAX, heavylight and C."""
