"""ZeRO folders that are laid out here: many ranks, old versions, and damage."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import ivalue
from fuzz.ranks import write_zero
from ivalue.cli import main
from ivalue.formats import whole_tensors
from tests.ranks.comparing import require_joined

WEIGHTS = {"w": np.arange(999, dtype="f4").reshape(37, 27), "b": np.arange(20, dtype="f4")}
KEY = "single_partition_of_fp32_groups"


def optimizer_file(rank):
    return f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def update(path, *keys, **changes):
    part = saved = ivalue.load(path)
    for key in keys:
        part = part[key]
    part.update(changes)
    ivalue.save(saved, path)


def make_old(folder, shapes, version, module):
    """Before 0.6, the shapes were in the files of the optimizer."""
    for path in folder.glob("*_model_states.pt"):
        ivalue.save({"module": module, "buffer_names": [], "ds_version": version}, path)
    for path in folder.glob("*_optim_states.pt"):
        update(path, param_shapes=shapes, ds_version=version)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("world", [3, 12, 70])
def test_ranks_are_taken_in_numeric_order(stage, world, tmp_path):
    write_zero(tmp_path / "step", WEIGHTS, stage, world)
    require_joined(tmp_path / "step", WEIGHTS, tmp_path)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("rank", [0, 2, 3])
def test_a_missing_rank_is_named(stage, rank, tmp_path):
    write_zero(tmp_path, WEIGHTS, stage, 4)
    (tmp_path / optimizer_file(rank)).unlink()
    with pytest.raises(ivalue.FormatError, match=f"missing for rank {rank}, of 4"):
        ivalue.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"global_steps": 9}, "different steps: global_steps is 9 in rank 0"),
        ({"param_shapes": [{"w": [2**30, 2**30]}]}, "there is a gap"),
        ({"param_shapes": [{"w": [1]}]}, "do not belong together"),
        ({"param_shapes": None}, "has no param_shapes"),
        ({"mp_world_size": 2}, "tensor-parallel"),
        ({"ds_autoep_layers": [{}]}, "mixture of experts"),
    ],
)
def test_a_model_file_that_does_not_fit_is_refused(changes, message, tmp_path):
    write_zero(tmp_path, WEIGHTS, 3, 3)
    update(tmp_path / "zero_pp_rank_0_mp_rank_00_model_states.pt", **changes)
    with pytest.raises(ivalue.FormatError, match=message):
        ivalue.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({KEY: [np.ones(339, "f4")]}, "a gap or an overlap in group 0: rank 1 holds 339"),
        ({KEY: [np.ones(350, "f4")]}, "do not belong together"),
        ({"partition_count": 2}, "rank 1 is from another run"),
    ],
)
def test_a_partition_that_does_not_fit_is_refused(changes, message, tmp_path):
    write_zero(tmp_path, WEIGHTS, 2, 3)
    update(tmp_path / optimizer_file(1), "optimizer_state_dict", **changes)
    with pytest.raises(ivalue.FormatError, match=message):
        ivalue.load(tmp_path)


@pytest.mark.parametrize(
    "counted",
    [
        lambda step: {"base_optimizer_state": {"state": {0: {"step": np.array(step, "f4")}}}},
        lambda step: {"optimizer_state_dict": {"state": {}, "param_groups": [{"step": step}]}},
        lambda step: {"base_optimizer_state": [{}], "base_optimizer_state_step": step},
    ],
)
def test_optimizers_of_different_steps_are_refused(counted, tmp_path):
    write_zero(tmp_path, WEIGHTS, 2, 3)
    for rank, step in enumerate([5, 5, 4]):
        update(tmp_path / optimizer_file(rank), "optimizer_state_dict", **counted(step))
    with pytest.raises(ivalue.FormatError, match=r"different steps: .* 4(\.0)? in rank 2"):
        ivalue.load(tmp_path)


def test_a_stale_rank_is_found_though_nothing_counts_steps(tmp_path):
    write_zero(tmp_path, WEIGHTS, 2, 3)
    update(tmp_path / "mp_rank_00_model_states.pt", module=WEIGHTS)
    update(tmp_path / optimizer_file(1), "optimizer_state_dict", **{KEY: [np.ones(340, "f4")]})
    with pytest.raises(ivalue.FormatError, match="different steps or runs: the weights of rank 1"):
        ivalue.load(tmp_path)


@pytest.mark.parametrize("tag", ["global_step9", "../step", ""])
def test_latest_must_name_a_step_in_the_folder(tag, tmp_path):
    write_zero(tmp_path / "step", WEIGHTS, 2, 2)
    (tmp_path / "latest").write_text(tag)
    with pytest.raises(ivalue.FormatError, match=r"which is missing; the folder has .*step"):
        ivalue.load(tmp_path)


def test_a_run_without_its_optimizer_files_says_so(tmp_path):
    write_zero(tmp_path / "step", WEIGHTS, 2, 1)
    (tmp_path / "latest").write_text("step\n")
    (tmp_path / "step" / optimizer_file(0)).unlink()
    with ivalue.open(tmp_path) as checkpoint:
        assert "float32 weights, are missing" in checkpoint.notes[0]


@pytest.mark.parametrize("version", ["0.4.5", "0.5.8"])
def test_old_stage_3_gives_no_placeholder_as_a_weight(version, tmp_path):
    write_zero(step := tmp_path / "step", WEIGHTS, 3, 3)
    shapes = {name: each.shape for name, each in WEIGHTS.items()}
    module = {name: np.ones(1, "f2") for name in ("w", "b", "tied")}
    make_old(step, shapes if version == "0.4.5" else [shapes], version, module)
    require_joined(step, WEIGHTS, tmp_path)
    with ivalue.open(step) as checkpoint:
        assert checkpoint.notes == ["the checkpoint has no data for 'tied'"]
    with pytest.raises(ivalue.Error, match="one rank's part"):
        ivalue.convert(min(step.glob("*_model_states.pt")), tmp_path / "part.safetensors")


def test_one_table_of_shapes_is_cut_into_the_groups(tmp_path):
    write_zero(step := tmp_path / "step", {"w": WEIGHTS["w"]}, 2, 2)
    for rank, half in enumerate(np.split(WEIGHTS["b"], 2)):
        saved = ivalue.load(step / optimizer_file(rank))
        saved["optimizer_state_dict"][KEY].append(half)
        ivalue.save(saved, step / optimizer_file(rank))
    make_old(step, {"w": (37, 27), "b": (20,)}, "0.4.5+abc", {})
    require_joined(step, WEIGHTS, tmp_path)
    make_old(step, {"w": (37, 27), "a": (1,), "b": (19,)}, "0.4.5", {})
    with pytest.raises(ivalue.FormatError, match="whether 'a' is in group 0"):
        ivalue.load(step)
    make_old(step, {"w": (37, 27), "b": (20,)}, "0.3.16", {})
    with pytest.raises(ivalue.FormatError, match=r"before 0\.4\.5"):
        ivalue.load(step)


@pytest.mark.parametrize("is_archive", [False, True])
def test_commands_stream_and_still_check_the_data(is_archive, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(whole_tensors, "MOST_IN_MEMORY", 0)
    monkeypatch.setattr(whole_tensors, "_Reader", None)
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    write_zero(step := tmp_path / "step", WEIGHTS, 3, 3)
    ivalue.save(WEIGHTS, right := str(tmp_path / "right.safetensors"))

    def statuses():
        source = shutil.make_archive(step, "tar", step) if is_archive else str(step)
        commands = ["diff", source, right], ["inspect", "--stats", source]
        return [main(command) for command in commands]

    assert statuses() == [0, 0]
    path, number = step / optimizer_file(1), np.float32(500).tobytes()
    path.write_bytes(path.read_bytes().replace(number, bytes(4)))
    assert all(statuses())
    assert capsys.readouterr().err.count("CRC") == 2


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("is_large", [False, True])
def test_reading_the_whole_checks_every_crc(stage, is_large, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr(whole_tensors, "MOST_IN_MEMORY", 0)
    write_zero(step := tmp_path / "step", WEIGHTS, stage, 3)
    path, number = step / optimizer_file(1), np.float32(600).tobytes()
    path.write_bytes(path.read_bytes().replace(number, bytes(4)))
    for options in ({}, {"mmap": True}, {"dtype": "float16"}, {"tensors": "torch"}):
        with pytest.raises(ivalue.FormatError, match="CRC"):
            ivalue.load(step, **options)
    for name in ("out.safetensors", "out.pt"):
        for options in ({}, {"dtype": "float16"}, {"select": "w"}):
            with pytest.raises(ivalue.FormatError, match="CRC"):
                ivalue.convert(step, tmp_path / name, **options)
    assert [each.name for each in tmp_path.iterdir()] == ["step"]
    assert ivalue.verify(step).status == "damaged"


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of bytes read")
@pytest.mark.parametrize("stage", [2, 3])
def test_one_tensor_reads_only_its_chunks(stage, tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    write_zero(tmp_path, {f"w{n}": np.full(50_000, n, "f4") for n in range(21)}, stage, 2)
    with ivalue.open(tmp_path) as checkpoint:
        checkpoint["w0"].read()
        before = bytes_read()
        assert (checkpoint["w10"].read() == 10).all()
        assert 200_000 <= bytes_read() - before < 210_000
