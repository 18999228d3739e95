"""Write pickles in the dialects of `torch.save` and of libtorch."""
