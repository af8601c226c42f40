"""Stochastic reserves and claim assignment.

The names in __init__.pyi are imported when first used, to keep start-up quick.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
