"""The safetensors format: the length of a JSON header, the header, and the data."""

METADATA = "__metadata__"
"""The one name in a header that is not a tensor's."""
