"""The front end for programs from `torch.export`: their JSON becomes an ordinary graph."""
