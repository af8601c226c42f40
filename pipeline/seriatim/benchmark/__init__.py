"""Measuring throughput on standard synthetic blocks, here or on a cluster."""
