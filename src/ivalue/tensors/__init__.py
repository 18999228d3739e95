"""Storages, views, tensor records and the bridge to torch."""
