"""DTensors, ShardedTensors and safetensors shards that are laid out here, most of them wrongly."""

import json

import numpy as np
import pytest

import ivalue
from fuzz import ranks
from fuzz.ranks import WHOLE, dtensor, placement, record, sharded_tensor, write_shards, write_states

ROWS = placement("Shard", dim=0)


def by_rows(**others):
    """Return the states of two ranks. Each of `others` has a value for each."""
    return [
        {"w": dtensor(half, (5, 3), [2], [rank], [ROWS])}
        | {name: values[rank] for name, values in others.items()}
        for rank, half in enumerate([WHOLE[:3], WHOLE[3:]])
    ]


def test_the_seeds_of_the_fuzz_target_are_read():
    for seed in ranks.seeds():
        ranks.check(seed)


@pytest.mark.parametrize("layout", ["sharded_tensor", "safetensors"])
@pytest.mark.parametrize(
    ("start", "message"),
    [(3, r"with a gap at \[2, 0\]"), (1, r"the chunk at \[1, 0\] overlaps")],
)
def test_a_gap_or_an_overlap_is_named(layout, start, message, tmp_path):
    chunks = [(WHOLE[:2], [0, 0]), (WHOLE[start:], [start, 0])]
    if layout == "safetensors":
        write_shards(tmp_path, [{"w": chunk} for chunk in chunks])
    else:
        write_states(tmp_path, [{"w": sharded_tensor(t, (5, 3), at, 2)} for t, at in chunks])
    with pytest.raises(ivalue.FormatError, match=message + r".*\['w'\]"):
        ivalue.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": (6, 3)}, None),
        ({"shape": (7, 3)}, "there is a gap: the shard at"),
        ({"shape": (5, 3)}, "there is an overlap: the shard at"),
        ({"shape": (2**62, 2**62)}, "there is a gap"),
        ({"shape": (-6, 3)}, "expected a shape"),
        ({"shape": (18,)}, "does not fit"),
        ({"mesh": [2**40]}, "missing for rank 2"),
        ({"mesh": [0]}, "outside the mesh"),
        ({"point": [0, 0]}, "outside the mesh"),
        ({"placements": []}, "0 placements do not fit"),
        ({"placements": [placement("Shard", dim=2)]}, "cannot be sharded as"),
        ({"placements": [placement("_StridedShard", dim=0, split_factor=0)]}, "cannot be sharded"),
        ({"placements": [placement("_MaskPartial")]}, "_MaskPartial' is not joined"),
        ({"placements": [placement("Partial", reduce_op="xor")]}, "is not joined"),
        (
            {
                "shape": (2**60, 3),
                "placements": [placement("_StridedShard", dim=0, split_factor=2**59)],
            },
            "the size of the tensors",
        ),
        ({"local": np.broadcast_to(WHOLE[0], (2**30, 3)), "shape": (2**31, 3)}, "limit"),
        ({"local": "text"}, "expected a dense tensor"),
    ],
)
def test_a_hostile_spec_is_refused(changes, message, tmp_path):
    own = {"local": WHOLE[:3], "shape": (6, 3), "mesh": [2], "placements": [ROWS]}
    write_states(tmp_path, [{"w": dtensor(**own | {"point": [at]} | changes)} for at in (0, 1)])
    if message is None:
        assert np.array_equal(ivalue.load(tmp_path)["w"], np.tile(WHOLE[:3], (2, 1)))
    else:
        with pytest.raises(ivalue.Error, match=message):
            ivalue.load(tmp_path)


def test_a_mesh_of_older_torch_is_a_tensor_of_ranks(tmp_path):
    states = by_rows()
    for state in states:
        mesh = state["w"].state["_spec"].state["mesh"].state
        del mesh["_layout"]
        mesh["mesh"] = np.arange(2, dtype="i4")
    write_states(tmp_path, states)
    assert np.array_equal(ivalue.load(tmp_path)["w"], WHOLE)


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"step": [3, 4]}, "different steps: 'step' is 3 in rank 0 and 4 in rank 1"),
        ({"state": [{"step": np.array(3.0)}, {"step": np.array(4.0)}]}, "different steps"),
        ({"plain": [WHOLE[:3], WHOLE[3:]]}, "do not record how it was split"),
        ({"v": [by_rows()[0]["w"], WHOLE]}, "disagree on whether this is sharded"),
        ({"flat_param": [each["w"] for each in by_rows()]}, "LOCAL_STATE_DICT"),
        ({"o": [record("Box", each) for each in by_rows()]}, "only in dicts and lists"),
    ],
)
def test_ranks_that_disagree_are_refused(others, message, tmp_path):
    write_states(tmp_path, by_rows(**others))
    with pytest.raises(ivalue.FormatError, match=message):
        ivalue.load(tmp_path)


def test_the_schedulers_beside_the_model_must_agree(tmp_path):
    write_states(tmp_path, by_rows())
    for rank in (0, 1):
        extra = {"lr_scheduler": {"last_epoch": rank}}
        ivalue.save(extra, tmp_path / f"extra_state_world_size_2_rank_{rank}.pt")
    with pytest.raises(ivalue.FormatError, match="different steps: the scheduler's last_epoch"):
        ivalue.load(tmp_path)


def test_replicas_that_differ_come_from_rank_0(tmp_path):
    copies = [dtensor(WHOLE + at, (5, 3), [2], [at], [placement("Replicate")]) for at in (0, 1)]
    write_states(tmp_path, by_rows(copies=copies, mean=[WHOLE, -WHOLE], same=[WHOLE, WHOLE]))
    with ivalue.open(tmp_path) as checkpoint:
        assert all(np.array_equal(ref.read(), WHOLE) for ref in checkpoint.values())
        assert checkpoint.notes == ["replicas differ, and those of rank 0 are taken: copies, mean"]


def test_plain_tensors_of_ranks_are_refused_but_adapters_are_no_ranks(tmp_path):
    for rank in (8, 16):
        ivalue.save({"w": WHOLE}, tmp_path / f"lora_rank_{rank}.safetensors")
    assert len(ivalue.load(tmp_path)) == 2
    write_states(tmp_path, [{"w": WHOLE}] * 2)
    with pytest.raises(ivalue.FormatError, match="does not record how its tensors were split"):
        ivalue.load(tmp_path)


def test_a_lost_last_shard_is_refused_if_it_shows_and_else_warned_of(tmp_path):
    # Of four ranks, three are left. The uneven tensor has no rows in the last.
    even = [(WHOLE[:2], [2 * rank, 0]) for rank in range(3)]
    states = [{"even": even[at], "uneven": (WHOLE[2 * at :][:2], [2 * at, 0])} for at in range(3)]
    write_shards(tmp_path, states)
    with ivalue.open(tmp_path) as checkpoint:
        assert "joined 3 ranks; the shards do not record" in checkpoint.notes[0]
    for rank in (0, 1):
        states[rank]["halves"] = WHOLE, [5 * rank, 0]
    write_shards(tmp_path, states)
    with pytest.raises(ivalue.FormatError, match="shard-00004 and any after it seem to be missing"):
        ivalue.load(tmp_path)


def shards_of(shapes, world):
    """Cut tensors of these shapes by rows, as FSDP2 does. The first rank with none writes that."""
    states = [{} for _ in range(world)]
    for name, shape in shapes.items():
        data, step = np.ones(shape, "f4"), -(-shape[0] // world)
        for rank, state in enumerate(states):
            if (rank - 1) * step < shape[0]:
                start = min(rank * step, shape[0])
                state[name] = data[start : start + step], [start] + [0] * (len(shape) - 1)
    return states


DECODER = {"embed_tokens.weight": (96, 48), "up.weight": (144, 48), "down.weight": (48, 144)}
EMBEDDING = {"model.embed_tokens.weight": (99, 5)}
INDEX = {"metadata": {"total_size": 4 * 96 * 5}, "weight_map": {"w": "model.safetensors"}}


@pytest.mark.parametrize(
    ("shapes", "beside", "left", "message"),
    [
        (DECODER, {}, 7, r"take \[48, 144\] features, which none gives with 7 ranks, .* with 8"),
        (DECODER, {}, 6, "would give with 8"),
        (DECODER, {}, 2, "would give with 8"),
        (EMBEDDING, {"config.json": {"vocab_size": 99}}, 7, r"vocab_size 99, .* is \[91, 5\]"),
        (EMBEDDING, {"config.json": {"text_config": {"vocab_size": 99}}}, 4, "vocab_size 99"),
        ({"w": (96, 5)}, {"model.safetensors.index.json": INDEX}, 7, "counts 1920 bytes"),
    ],
)
def test_lost_ranks_show_in_the_layers_or_the_files_beside(shapes, beside, left, message, tmp_path):
    write_shards(tmp_path, shards_of(shapes, 8))
    for name, content in beside.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert {name: each.shape for name, each in ivalue.load(tmp_path).items()} == shapes
    for path in sorted(tmp_path.glob("shard-*"))[left:]:
        path.unlink()
    with pytest.raises(ivalue.FormatError, match=f"{message}.*: shard-{left + 1:05} and any"):
        ivalue.load(tmp_path)


def test_a_lost_rank_shows_in_an_empty_piece_that_it_wrote(tmp_path):
    states = shards_of({"a": (2,), "b": (3,), "w": (16,)}, 5)
    states[4]["b"] = states[3].pop("b")
    write_shards(tmp_path, states[:4])
    with pytest.raises(ivalue.FormatError, match=r"'b' is cut into \[1, 1, 1\]"):
        ivalue.load(tmp_path)


@pytest.mark.parametrize(
    ("shapes", "beside"),
    [
        ({"a.weight": (32, 64), "b.weight": (16, 32), "c.weight": (8, 16)}, {}),
        ({"lora_A.weight": (8, 64), "lora_B.weight": (32, 8)}, {"config.json": {"vocab_size": 99}}),
        ({"wte.weight": (128, 8)}, {"config.json": {"vocab_size": 99}}),
        ({"wte.weight": (128, 8)}, {"config.json": []}),
        ({"w": (48, 5)}, {"model.safetensors.index.json": INDEX}),  # of a dtype twice as wide
    ],
)
@pytest.mark.parametrize("world", [2, 4])
def test_whole_shards_are_not_taken_for_short_ones(shapes, beside, world, tmp_path):
    write_shards(tmp_path, shards_of(shapes, world))
    for name, content in beside.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert {name: each.shape for name, each in ivalue.load(tmp_path).items()} == shapes
