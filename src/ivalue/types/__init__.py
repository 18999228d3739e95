"""Types, dtypes, symbols and schemas. This package knows nothing of values."""
