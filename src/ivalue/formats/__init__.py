"""The formats of files, each with its reader and its writer."""
