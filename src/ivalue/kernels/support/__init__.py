"""What the families of kernels share: checks, promotion and memory layout."""
