"""Claim assignment: look facts up concurrently, decide in one fixed order, and record on a ledger.

To follow a claim from its file to the ledger and the outbox, start at `assign_async` in batch.py.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
