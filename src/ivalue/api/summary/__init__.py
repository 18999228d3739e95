"""What `inspect` is made of: a value as a tree of parts, their sizes, and which are shown."""
