"""The folders of ranks. An input is a layout, a file, and edits of two bytes each to that file."""

import json
import tempfile
from pathlib import Path

import numpy as np

import ivalue
from fuzz.sharded import VALUES, slots
from ivalue import Foreign

WHOLE = np.arange(1, 16, dtype="f4").reshape(5, 3)


def write_zero(folder, weights, stage, world):
    """Lay out float32 arrays as ZeRO does."""

    def shares(flat, multiple):
        padding = -flat.size % multiple
        return np.split(np.pad(flat.ravel(), (0, padding)) if padding else flat.ravel(), world)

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


def record(name, state=None, *args):
    return Foreign(f"torch.distributed.{name}", args=args, state=state)


def placement(kind, **state):
    return record(f"tensor.placement_types.{kind}", state)


def dtensor(local, shape, mesh, point, placements):
    layout = record("_mesh_layout._MeshLayout", {"shape": list(mesh)})
    mesh = {"_layout": layout, "_coordinate_on_dim": list(point)}
    spec = {
        "mesh": record("device_mesh.DeviceMesh", mesh),
        "placements": placements,
        "tensor_meta": record("tensor._dtensor_spec.TensorMeta", None, list(shape)),
        "shard_order": [],
    }
    spec = record("tensor._dtensor_spec.DTensorSpec", spec)
    return record("tensor.DTensor", {"_local_tensor": local, "_spec": spec})


def sharded_tensor(local, shape, start, world):
    place = {"shard_offsets": list(start), "shard_sizes": list(local.shape)}
    shard = {"tensor": local, "metadata": record("_shard.metadata.ShardMetadata", place)}
    state = (
        [record("_shard.sharded_tensor.shard.Shard", shard)],
        record("_shard.sharded_tensor.metadata.ShardedTensorMetadata", {"size": list(shape)}),
        record("_shard.sharded_tensor.api.ProcessGroupState", {"global_world_size": world}),
    )
    return record("_shard.sharded_tensor.api.ShardedTensor", state)


def write_states(folder, states):
    for rank, state in enumerate(states):
        path = folder / f"model_world_size_{len(states)}_rank_{rank}.pt"
        ivalue.save(state, path, keep_foreign=True)


def write_shards(folder, states):
    """Each state has the data and the offsets of its chunks."""
    for rank, state in enumerate(states, 1):
        info = {name: {"saved_offsets": start} for name, (_, start) in state.items()}
        metadata = {"DCP_SHARDING_INFO": json.dumps(info, default=repr)}
        path = folder / f"shard-{rank:05}-model-00001-of-00001.safetensors"
        ivalue.save({name: data for name, (data, _) in state.items()}, path, metadata=metadata)


def on_a_grid(point):
    rows = {(0, 0): [0, 1], (1, 0): [2], (0, 1): [3], (1, 1): [4]}[point]
    strided = [placement("_StridedShard", dim=0, split_factor=2), placement("Shard", dim=0)]
    terms = [placement("Replicate"), placement("Partial", reduce_op="sum")]
    return {
        "strided": dtensor(WHOLE[rows], (5, 3), (2, 2), point, strided),
        "terms": dtensor(WHOLE / 2, (5, 3), (2, 2), point, terms),
        "plain": WHOLE,
    }


def edit(value, edits):
    places, choices = list(slots(value)), [*VALUES, [], {}]
    for place, choice in zip(edits[::2], edits[1::2], strict=False):
        parent, key = places[place % len(places)]
        parent[key] = choices[choice % len(choices)]


def seeds():
    yield from (bytes([layout, 0]) for layout in range(5))


def check(data):
    layout, file, edits = data.ljust(2, b"\0")[0] % 5, data.ljust(2, b"\0")[1], data[2:16]
    halves = [(WHOLE[:3], [0, 0]), (WHOLE[3:], [3, 0])]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if layout < 2:
            write_zero(folder, {"w": WHOLE, "b": np.ones(1, "f4")}, 2 + layout, 2)
            paths = sorted(folder.iterdir())
            edit(state := ivalue.load(path := paths[file % len(paths)]), edits)
            ivalue.save(state, path)
        elif layout == 2:
            edit(starts := [start for _, start in halves], edits)
            write_shards(folder, [{"w": (halves[rank][0], starts[rank])} for rank in (0, 1)])
        else:
            states = [on_a_grid(point) for point in np.ndindex(2, 2)]
            if layout == 4:
                states = [{"w": sharded_tensor(half, (5, 3), at, 2)} for half, at in halves]
            # Ranks that disagree are refused early, so the last choice edits all of them alike.
            for state in states[file % (len(states) + 1) :][:1] or states:
                edit(state, edits)
            write_states(folder, states)
        joined = ivalue.state_dict(ivalue.load(folder))
        assert edits or all(np.array_equal(t, WHOLE) for n, t in joined.items() if n != "b")
