"""Folders with one file for each rank, as torch and DeepSpeed write them."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import ivalue
from ivalue.cli import main
from tests.ranks.comparing import require_joined

WORLDS = ["3", "4", "12"] if os.environ.get("IVALUE_ALL_SAMPLES") else ["4"]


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
    assert ivalue.verify(root / name).findings == []
    require_joined(shutil.make_archive(tmp_path / "all", "gztar", root, name), right, tmp_path)


@pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed")
def test_what_deepspeed_writes_is_joined_or_refused_by_name(tmp_path):
    script = Path(__file__).with_name("write_with_deepspeed.py")
    subprocess.run([sys.executable, script, tmp_path, *WORLDS], check=True, timeout=600)
    rights = list(tmp_path.glob("*/*.right.pt"))
    assert len(rights) >= 9
    for right in rights:
        require_joined(str(right).removesuffix(".right.pt"), ivalue.load(right), tmp_path)
    for case in ("experts", "pipeline"):
        with pytest.raises(ivalue.FormatError, match=f"DeepSpeed checkpoint is of a .*{case}"):
            ivalue.load(tmp_path / "2/refused" / case)


@pytest.mark.parametrize("case", ["fsdp2_tensor_parallel", "sharded_tensor1", "placements", "verl"])
def test_torch_tensors_can_be_asked_for(written, case):
    import torch

    folder = written / "4" / case
    right = torch.load(f"{folder}.right.pt")
    torch.testing.assert_close(got := ivalue.load(folder, tensors="torch"), right, rtol=0, atol=0)
    assert "head.weight" not in got or got["head.weight"] is got["embed.weight"]
    with ivalue.open(folder, tensors="torch") as checkpoint:
        got = {name: ref.read() for name, ref in checkpoint.items()}
    torch.testing.assert_close(got, right, rtol=0, atol=0)


def test_a_part_is_marked_and_not_converted(written, tmp_path):
    for part in (written / "4/fsdp2", written / "4/sharded_tensor0", written / "4/safetensors"):
        with ivalue.open(path := min(part.iterdir())) as checkpoint:
            assert "one rank's part" in checkpoint.notes[0]
        with pytest.raises(ivalue.Error, match=f"name its folder, .*{part.name}"):
            ivalue.convert(path, tmp_path / "out.safetensors")


@pytest.mark.parametrize("case", ["fsdp2", "hsdp", "tensor_parallel", "sharded_tensor0"])
@pytest.mark.parametrize("rank", [0, 2, 3])
def test_a_missing_rank_is_named(written, case, rank, tmp_path):
    folder = shutil.copytree(written / "4" / case, tmp_path / "copy")
    sorted(folder.iterdir())[rank].unlink()
    with pytest.raises(ivalue.FormatError, match=f"missing for rank {rank}, of 4"):
        ivalue.load(folder)


@pytest.mark.parametrize("case", ["fsdp2", "sharded_tensor0"])
def test_the_last_rank_is_missed_though_no_name_has_the_world_size(written, case, tmp_path):
    for rank, path in enumerate(sorted((written / "4" / case).iterdir())[:3]):
        shutil.copy(path, tmp_path / f"rank{rank}.pt")
    with pytest.raises(ivalue.FormatError, match="missing for rank 3, of 4"):
        ivalue.load(tmp_path)


@pytest.mark.parametrize(
    "case", ["safetensors", "safetensors_files", "safetensors_hsdp", "safetensors_even"]
)
def test_a_missing_safetensors_shard_is_an_error(written, case, tmp_path):
    folder = shutil.copytree(written / "4" / case, tmp_path / "copy")
    for path in sorted(folder.iterdir()):
        aside = path.rename(tmp_path / "aside")
        with pytest.raises(ivalue.FormatError, match="missing"):
            ivalue.load(folder)
        aside.rename(path)


def test_a_repeated_rank_is_a_gap(written, tmp_path):
    folder = shutil.copytree(written / "4/fsdp2", tmp_path / "copy")
    shutil.copy(min(folder.iterdir()), max(folder.iterdir()))
    with pytest.raises(ivalue.FormatError, match=r"gap: no rank holds the shard at \[3\]"):
        ivalue.load(folder)


def test_differing_replicas_are_reported(written):
    with ivalue.open(written / "4/verl") as checkpoint:
        assert checkpoint.notes == [
            "replicas differ, and those of rank 0 are taken: norm.running_mean"
        ]


def test_the_classes_of_a_layout_are_not_flagged(written):
    assert main(["verify", str(written / "4/hsdp")]) == 0
