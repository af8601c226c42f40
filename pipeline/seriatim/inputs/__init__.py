"""This package reads what users bring, checks it, and turns it into plain data. Start with `block.py`."""
