"""Bytes by range from disk, memory and streams, and atomic writes."""
