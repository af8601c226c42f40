from cluster.fixtures import digest, events, out, processes, valuation, value  # noqa: F401
