"""Arrays in, arrays out: products, the loops that run them, exact sums, reserves and scenarios."""
