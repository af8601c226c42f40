from cluster.fixtures import before_chunk, digest, events, out, processes, valuation, value  # noqa: F401
