"""Reserves from cash flows: scenario reserves, the CTE, net premium reserves, and the table of standards."""
