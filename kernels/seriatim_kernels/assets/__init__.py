"""The general account, as cash or as bonds."""
