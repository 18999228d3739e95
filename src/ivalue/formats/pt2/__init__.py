"""The archives of `torch.export.save`: their files, their weights and the JSON of each program."""
