"""Checkpoints in several files: Hugging Face indexes and torch.distributed.checkpoint folders."""
