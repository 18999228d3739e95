"""Fuzz targets for our own parsers: `python -m fuzz TARGET`.

A target is a module with `seeds()`, which yields valid inputs as bytes, and `check(data)`, which
may raise `ivalue.Error` and nothing else.
"""
