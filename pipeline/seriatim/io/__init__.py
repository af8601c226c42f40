"""Valuation and assignment share this storage, these table readers and the one safe writer."""
