"""The differences between two values."""
