"""The back ends that run a product's formulas."""
