"""Replace a program's calls of `torch.autograd` by the operators that compute the gradients."""
