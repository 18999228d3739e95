"""Binders, the operator registry, boxed calls and custom classes."""
