"""Making, viewing, copying, joining and indexing tensors."""
