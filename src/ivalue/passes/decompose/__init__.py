"""Rewrite composite operators as a small core of simple ones. `rewriting.decompose` does it."""
