"""Folders with one file for each rank, as torch and DeepSpeed write them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ivalue
from fuzz.ranks import write_zero
from ivalue.cli import main

WORLDS = ["3", "4", "12"] if os.environ.get("IVALUE_ALL_SAMPLES") else ["4"]


def require_equal(got, right):
    assert got.keys() == right.keys()
    for name, tensor in right.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert np.array_equal(got[name], tensor), name


def require_joined(folder, right, tmp_path):
    require_equal(ivalue.state_dict(ivalue.load(folder)), right)
    with ivalue.open(folder) as checkpoint:
        require_equal({name: ref.read() for name, ref in checkpoint.items()}, right)
        for name in (name for name in right if right[name].ndim > 1):
            assert np.array_equal(checkpoint[name][1::2, 1:], right[name][1::2, 1:])
    ivalue.convert(folder, tmp_path / "out.safetensors", force=True)
    require_equal(ivalue.load(tmp_path / "out.safetensors"), right)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    pytest.importorskip("torch.distributed.checkpoint.hf_storage")
    if sys.platform != "linux":
        pytest.skip("the ranks are forked")
    root, script = tmp_path_factory.mktemp("ranks"), Path(__file__).with_name("write_with_torch.py")
    subprocess.run([sys.executable, script, root, *WORLDS], check=True, timeout=600)
    return root


def test_every_layout_of_torch_is_joined(written, tmp_path):
    rights = list(written.glob("*/*.right.pt"))
    assert len(rights) >= 13
    for right in rights:
        folder = str(right).removesuffix(".right.pt")
        require_joined(folder, ivalue.state_dict(ivalue.load(right)), tmp_path)


@pytest.mark.parametrize("name", ["zero1", "zero2", "zero2_aligned", "zero3", "sharded_tensor"])
def test_samples_equal_their_librarys_merge(cases, name, tmp_path):
    root, right = Path(os.environ["IVALUE_CASES"], "ranks"), {}
    for path in root.glob(f"{name}.*.safetensors"):
        right |= ivalue.load(path)
    require_joined(root / name, right, tmp_path)
    require_joined(shutil.make_archive(tmp_path / "all", "gztar", root, name), right, tmp_path)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("world", [3, 12, 70])
def test_zero_ranks_are_taken_in_numeric_order(stage, world, tmp_path):
    right = {"w": np.arange(999, dtype="f4").reshape(37, 27), "b": np.ones(2, "f4")}
    write_zero(tmp_path / "step", right, stage, world)
    require_joined(tmp_path / "step", right, tmp_path)


def test_a_part_is_marked_and_not_converted(written, tmp_path):
    for part in (written / "4/fsdp2", written / "4/sharded_tensor0", written / "4/safetensors"):
        with ivalue.open(path := min(part.iterdir())) as checkpoint:
            assert "one rank's part" in checkpoint.notes[0]
        with pytest.raises(ivalue.Error, match=f"name its folder, .*{part.name}"):
            ivalue.convert(path, tmp_path / "out.safetensors")


def test_a_missing_or_repeated_rank_is_named(written, tmp_path):
    folder = shutil.copytree(written / "4/fsdp2", tmp_path / "copy")
    (last := max(folder.iterdir())).unlink()
    with pytest.raises(ivalue.FormatError, match="missing for rank 3"):
        ivalue.load(folder)
    shutil.copy(min(folder.iterdir()), last)
    with pytest.raises(ivalue.FormatError, match=r"gap: no rank holds the shard at \[3\]"):
        ivalue.load(folder)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("global_steps", 9, "different steps: global_steps is 9 in rank 0"),
        ("param_shapes", [{"w": [2**30, 2**30]}], "there is a gap"),
        ("param_shapes", [{"w": [1]}], "do not belong together"),
        ("mp_world_size", 2, "tensor-parallel"),
    ],
)
def test_zero_files_that_do_not_fit_are_refused(key, value, message, tmp_path):
    write_zero(tmp_path, {"w": np.ones(12, "f4")}, 3, 3)
    path = tmp_path / "zero_pp_rank_0_mp_rank_00_model_states.pt"
    ivalue.save(ivalue.load(path) | {key: value}, path)
    with pytest.raises(ivalue.FormatError, match=message):
        ivalue.load(tmp_path)


def test_the_classes_of_a_layout_are_not_flagged(written):
    assert main(["verify", str(written / "4/hsdp")]) == 0
