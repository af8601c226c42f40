"""Assumption tables, which give a rate or an amount by in-force columns, ages and years."""
