"""Elementwise functions, reductions, linear algebra and transforms."""
