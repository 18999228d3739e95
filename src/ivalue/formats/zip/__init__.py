"""The zip container of `torch.save`, `torch::pickle_save` and TorchScript."""
