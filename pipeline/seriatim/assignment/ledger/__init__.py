"""The append-only, hash-chained record of decisions, in SQLite or PostgreSQL."""
