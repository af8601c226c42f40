"""Storage, the table readers and the one safe writer. Valuation and assignment share them."""
