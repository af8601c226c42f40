"""The in-force: scanned in batches, checked, and resolved against its plans. It is never loaded whole."""
