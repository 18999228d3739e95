"""Benchmarks. Each suite is a module whose `run(scratch)` yields rows; see `__main__`."""
