"""Write what each rank of a real group saves: python write_with_torch.py FOLDER WORLD...

Each FOLDER/WORLD/CASE has the whole state beside it, as CASE.right.pt.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from forking import on_ranks
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard


def model():
    torch.manual_seed(0)
    layers = nn.Module()
    layers.embed, layers.up, layers.norm = nn.Embedding(37, 8), nn.Linear(8, 26), nn.BatchNorm1d(26)
    layers.down, layers.gate, layers.head = nn.Linear(26, 7), nn.Linear(7, 1), nn.Linear(8, 37)
    layers.head.weight = layers.embed.weight
    return layers


def whole(value):
    if isinstance(value, dict):
        return {key: whole(each) for key, each in value.items()}
    return value.full_tensor() if isinstance(value, DTensor) else value


def write(root, rank, world):
    root = root / str(world)

    def save(case, state, right=None, kind="model"):
        (root / case).mkdir(parents=True, exist_ok=True)
        torch.save(state, root / case / f"{kind}_world_size_{world}_rank_{rank}.pt")
        if rank == 0 and right is not None:
            torch.save(right, root / f"{case}.right.pt")

    def save_safetensors(case, state, right, **options):
        writer = dcp.HuggingFaceStorageWriter(str(root / case), save_distributed=True, **options)
        dcp.save({name: each.clone() for name, each in state.items()}, storage_writer=writer)
        if rank == 0:
            torch.save(right, root / f"{case}.right.pt")

    right, line = model().state_dict(), init_device_mesh("cpu", (world,))
    sharded = fully_shard(model(), mesh=line)
    save("fsdp2", sharded.state_dict(), right)
    save_safetensors("safetensors", sharded.state_dict(), right)
    files = {name: 1 + at % 3 for at, name in enumerate(right)}
    save_safetensors("safetensors_files", sharded.state_dict(), right, fqn_to_index_mapping=files)
    block = nn.TransformerEncoderLayer(4 * world, 2, 16 * world)
    right_block = {name: each.clone() for name, each in block.state_dict().items()}
    save_safetensors("safetensors_even", fully_shard(block, mesh=line).state_dict(), right_block)

    optimizer = torch.optim.AdamW(sharded.parameters())
    for parameter in sharded.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    sharded.norm.running_mean += rank
    save("verl", sharded.state_dict(), whole(sharded.state_dict()))
    save("verl", optimizer.state_dict(), kind="optim")
    save("verl", {"lr_scheduler": {"last_epoch": 1}, "rng": torch.rand(3)}, kind="extra_state")
    state = {"model": sharded.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}
    save("nested", state, whole(state))

    places = [f"rank:{each}/cpu" for each in range(world)]
    matrices = {"a": torch.randn(37, 24), "b": torch.randn(2, 2)}
    for dim in range(2):
        spec = ChunkShardingSpec(dim, places)
        parts = {name: sharded_tensor.empty(spec, each.shape) for name, each in matrices.items()}
        for name, part in parts.items():
            for shard in part.local_shards():
                start, size = shard.metadata.shard_offsets[dim], shard.metadata.shard_sizes[dim]
                if size:
                    shard.tensor.copy_(matrices[name].narrow(dim, start, size))
        save(f"sharded_tensor{dim}", parts, matrices)

    data = torch.randn(29, 5, 3)
    placed = partial(distribute_tensor, src_data_rank=None)
    state = {
        "columns": placed(data.bfloat16(), line, [Shard(1)]),
        "replicated": placed(data, line, [Replicate()]),
        "scalar": placed(torch.tensor(3), line, [Replicate()]),
        "empty": placed(data[:0], line, [Shard(0)]),
        "parameter": nn.Parameter(placed(data, line, [Shard(2)])),
        "reversed": placed(data, DeviceMesh("cpu", list(range(world))[::-1]), [Shard(0)]),
    }
    right_state = dict.fromkeys(state, data)
    right_state |= {"columns": data.bfloat16(), "scalar": torch.tensor(3), "empty": data[:0]}
    for name in ("sum", "avg", "max", "min"):
        local = (data * 8).round() * (rank - 1) * world
        state[name] = DTensor.from_local(local, line, [Partial(name)])
        right_state[name] = state[name].full_tensor()
    save("placements", state, right_state)
    if world % 2 or world < 4:
        return

    grid = init_device_mesh("cpu", (world // 2, 2), mesh_dim_names=("dp", "tp"))
    save("hsdp", fully_shard(model(), mesh=grid).state_dict(), right)
    save_safetensors("safetensors_hsdp", fully_shard(model(), mesh=grid).state_dict(), right)
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    parallel = parallelize_module(model(), grid["tp"], plan)
    save("tensor_parallel", parallel.state_dict(), right)
    save("fsdp2_tensor_parallel", fully_shard(parallel, mesh=grid["dp"]).state_dict(), right)
    state = {
        "both": placed(data, grid, [Shard(0), Shard(1)]),
        "twice": placed(data, grid, [Shard(0), Shard(0)]),
        "strided": placed(data, grid, [_StridedShard(0, split_factor=2), Shard(0)]),
        "flattened": placed(data, grid._flatten(), [Shard(0)]),
    }
    save("grid", state, dict.fromkeys(state, data))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.optim.AdamW([nn.Parameter(torch.ones(1))]).step()  # imports much, so do it only once
    for size in sys.argv[2:]:
        on_ranks(int(size), partial(write, Path(sys.argv[1])))
