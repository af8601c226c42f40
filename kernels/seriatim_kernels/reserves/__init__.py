"""Reserves from cash flows: by scenario, in the tail and by net premium."""
