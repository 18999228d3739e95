"""The files of DeepSpeed's ranks. An input is a stage, and edits of two bytes each to one file."""

import tempfile
from pathlib import Path

import numpy as np

import ivalue
from fuzz.sharded import VALUES, slots


def write_zero(folder, weights, stage, world):
    """Lay out float32 arrays as ZeRO does."""

    def shares(flat, multiple):
        return np.split(np.pad(flat.ravel(), (0, -flat.size % multiple)), world)

    folder.mkdir(exist_ok=True)
    shapes = [{name: list(each.shape) for name, each in weights.items()}]
    model = {"module": {}, "param_shapes": shapes, "global_steps": 1, "ds_version": "0.20.4"}
    if stage == 3:
        by_rank = zip(*(shares(each, world) for each in weights.values()), strict=True)
        key, flats = "fp32_flat_groups", map(np.concatenate, by_rank)
    else:
        flat = np.concatenate(list(weights.values()), axis=None)
        key, flats = "single_partition_of_fp32_groups", shares(flat, 2 * world)
    model |= {"buffer_names": [], "shared_params": {}}
    for rank, flat in enumerate(flats):
        stem = f"zero_pp_rank_{rank}_mp_rank_00"
        state = {"zero_stage": stage, "partition_count": world, key: [flat]}
        ivalue.save({"optimizer_state_dict": state}, folder / f"{stem}_optim_states.pt")
        ivalue.save(model, folder / f"{stem if stage == 3 else 'mp_rank_00'}_model_states.pt")


def seeds():
    yield from (b"\0\0", b"\1\0")


def check(data):
    stage, file = data.ljust(2, b"\0")[:2]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_zero(folder, {"w": np.ones((3, 3), "f4"), "b": np.ones(1, "f4")}, 2 + stage % 2, 2)
        paths = sorted(folder.iterdir())
        state = ivalue.load(path := paths[file % len(paths)])
        places, choices = list(slots(state)), [*VALUES, [], {}]
        for place, choice in zip(data[2:16:2], data[3::2], strict=False):
            parent, key = places[place % len(places)]
            parent[key] = choices[choice % len(choices)]
        ivalue.save(state, path)
        ivalue.load(folder)
