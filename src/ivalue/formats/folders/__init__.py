"""Folders, and archives as folders: which of their files make the value."""
