"""A typed graph builder. The rules that decompose and differentiate operators are written on it."""
