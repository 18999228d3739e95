"""Checkpoints with one file for each rank of a training run, joined into whole tensors."""
