"""The most that a valuation may hold. Each is well above what a company brings."""

PLANS = 10_000
SEGMENTS = 1_000
MONTHS = 1_800
