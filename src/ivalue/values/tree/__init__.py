"""Walking, copying, pickling and flattening trees of values."""
