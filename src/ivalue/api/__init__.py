"""`load` and `save`, which pick the format, and the jobs built on both."""
