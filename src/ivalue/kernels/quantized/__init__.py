"""Quantized tensors, and the layers that run on them."""
