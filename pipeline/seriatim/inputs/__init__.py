"""What users bring, turned into checked data."""
