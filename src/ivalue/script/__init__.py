"""TorchScript archives: their source as graphs, and their modules as objects that run."""
