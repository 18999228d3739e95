"""Walking, copying and pickling trees of values."""
