"""Synthetic blocks, for the demo and for benchmarks. No policy here is a real one."""
