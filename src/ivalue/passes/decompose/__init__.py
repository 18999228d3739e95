"""Rewrite composite operators as a small core of simple ones. `translation.decompose` does it."""
