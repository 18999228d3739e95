"""The safetensors format: the length of a JSON header, the header, and the data."""
