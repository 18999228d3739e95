"""One of two gloo ranks that save a distributed checkpoint: `two_ranks.py RANK FOLDER`."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh


def state(spread=lambda tensor, placement: tensor):
    grid = torch.arange(35.0).view(5, 7)
    model = {
        "rows.weight": spread(grid, Shard(0)),
        "columns.weight": spread(grid.bfloat16(), Shard(1)),
        "short": spread(grid[:1].clone(), Shard(0)),
        "copied": spread(torch.arange(3), Replicate()),
        "scalar": torch.tensor(2.5),
        "empty": torch.ones(0, 2),
    }
    groups = [{"lr": 0.1, "betas": (0.9, 0.99), "params": ["rows.weight"]}]
    return {"model": model, "optimizer": {"groups": groups}, "step": 7, "list": [grid[0], "text"]}


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    store = (folder.parent / "rendezvous").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    spread = state(lambda tensor, placement: distribute_tensor(tensor, mesh, [placement]))
    dcp.save(spread, checkpoint_id=folder)
    dist.barrier()
    os._exit(0)  # gloo's threads sometimes abort an interpreter that is shutting down
