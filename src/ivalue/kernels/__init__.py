"""NumPy kernels by family, and the built-ins on numbers and containers."""
