from cluster.fixtures import digest, events, out, processes, small_disk, valuation, value  # noqa: F401
