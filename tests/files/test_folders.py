"""Folders and archives: the right value, and an account of all the rest."""

import bz2
import gzip
import io
import itertools
import json
import lzma
import os
import pickle
import sys
import zipfile

import pytest
import safetensors.torch
import torch
from torch.distributed import checkpoint as dcp

import ivalue
from fuzz.archives import tar_of
from ivalue.formats import opened_folder
from ivalue.storage import scratch
from tests.files.making import archive_of, members_of, saved, zipped
from tests.saving.support import command

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links")
NAMING = b"\x80\x02ccanary\nhello\n."


def state(number):
    return {"w": torch.full((2, 3), float(number))}


def pt(number):
    return saved(state(number))


def st(number):
    return safetensors.torch.save(state(number))


def index(shard, *names):
    return json.dumps({"weight_map": dict.fromkeys(("w", *names), shard)}).encode()


def written(files, root):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


PACKINGS = {
    "folder": written,
    "zip": lambda files, root: zipped(files),
    "deflated": lambda files, root: zipped(files, zipfile.ZIP_DEFLATED),
    "tar": lambda files, root: tar_of({f"./{name}": data for name, data in files.items()}),
    "tar.gz in a zip": lambda files, root: zipped({"a.tgz": gzip.compress(tar_of(files))}),
}
BIN_SHARDS = {
    "p-00001-of-00001.bin": pt(0),
    "pytorch_model.bin.index.json": index("p-00001-of-00001.bin"),
}
SHARDS = {"s": st(1), "model.safetensors.index.json": index("s")}
CONFIG = {"config.json": b"{}"}
UNZIPPED = members_of(pt(1))
# The files that make the value, those beside them, and the value.
LAYOUTS = {
    "trainer": ({"model.safetensors": st(1)}, CONFIG | {"optimizer.pt": pt(0)}, state(1)),
    "stale shards": ({"model.safetensors": st(1)}, BIN_SHARDS, state(1)),
    "shards before bin": (SHARDS, {"pytorch_model.bin": pt(0)}, state(1)),
    "bin before its index": ({"pytorch_model.bin": pt(1)}, BIN_SHARDS, state(1)),
    "no variant first": ({"pytorch_model.bin": pt(1)}, {"model.fp16.safetensors": st(0)}, state(1)),
    "variant": ({"model.fp16.safetensors": st(1)}, CONFIG | {"optimizer.pt": pt(0)}, state(1)),
    "variant index": ({"s": st(1), "model.safetensors.index.fp16.json": index("s")}, {}, state(1)),
    "configured": (
        {"other.safetensors": st(1)},
        {
            "config.json": b'{"transformers_weights": "other.safetensors"}',
            "model.safetensors": st(0),
        },
        state(1),
    ),
    "adapter": ({"adapter_model.safetensors": st(1)}, {"training_args.bin": pt(0)}, state(1)),
    "pipeline": (
        {"unet/diffusion_pytorch_model.safetensors": st(1), "text/model.safetensors": st(2)},
        {"model_index.json": b"{}", "all.ckpt": pt(0), "unet/diffusion_pytorch_model.bin": pt(0)},
        {"text": state(2), "unet": state(1)},
    ),
    "one, by content": ({"deep/weights.txt": pt(1)}, {"a.yaml": b"a: 1", "._b.pt": b"?"}, state(1)),
    "several": (
        {"a.pth": pt(1), "b/c.gz": gzip.compress(st(2)), "b/data.pkl": pickle.dumps(3)},
        {"log.gz": gzip.compress(b"cat\ndog\n"), ".git/x": pt(0)},
        {"a.pth": state(1), "b/c.gz": state(2), "b/data.pkl": 3},
    ),
    "unzipped": (UNZIPPED, {"notes.txt": b"?"}, state(1)),
}


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_right_files_are_used_and_the_others_named(layout, packing, tmp_path):
    used, others, wanted = LAYOUTS[layout]
    given = PACKINGS[packing](others | used, tmp_path)
    assert ivalue.diff(ivalue.load(given), wanted) == []
    with ivalue.open(given) as checkpoint:
        assert ivalue.diff(checkpoint.value, wanted) == []
    parts = {p.name.removeprefix("a.tgz/").removeprefix("./"): p for p in checkpoint.parts}
    assert {name for name, part in parts.items() if not part.used} == set(others)
    assert all(parts[name].used for name in used) and all(parts[name].reason for name in others)


@pytest.mark.parametrize("packing", list(PACKINGS)[:4])
@pytest.mark.parametrize(
    ("files", "message"),
    [
        (CONFIG | {"model.a.safetensors": st(0), "model.b.safetensors": st(1)}, "several variants"),
        ({"model-00001-of-00002.safetensors": st(0)}, "index is missing"),
        ({"a.pt": pt(0), "b.pt": b"<html>"}, "HTML page"),
        ({"a.pt": pt(0), "b": zipped({"c.pt": pt(1), "d.pt": b"<html>"})}, "HTML page"),
        ({"model.safetensors": b"version https://git-lfs", "pytorch_model.bin": pt(0)}, "Git LFS"),
        (
            {"consolidated.00.pth": pt(0), "consolidated.01.pth": pt(1)},
            "how its tensors were split",
        ),
        ({"mp_rank_00/a.ckpt": pt(0), "mp_rank_01/a.ckpt": pt(1)}, "how its tensors were split"),
        ({"model_rank_0.pt": pt(0), "model_rank_1.pt": pt(1)}, "one file for each rank"),
        ({"m/archive_format": b"pt2", "m/data/weights/model.pt": pt(0)}, "no model"),
        ({"serialized_exported_program.json": b'{"schema_version": 9}', "a.pt": pt(0)}, "schema 9"),
        ({"model.safetensors.index.json": index("../s")}, "inside the folder"),
    ],
    ids=range(11),
)
def test_what_would_give_a_wrong_value_is_refused(files, message, packing, tmp_path):
    with pytest.raises(ivalue.FormatError, match=message):
        ivalue.load(PACKINGS[packing](files, tmp_path))


def test_member_picks_a_file_a_folder_or_what_lies_in_a_further_archive(tmp_path, caplog):
    files = {"a.pt": pt(0), "in.zip": zipped({"x": pt(2), "y": pt(3)})}
    written(files | {f"m/{name}": data for name, data in SHARDS.items()}, tmp_path)
    for member, number in {
        "a.pt": 0,
        "m": 1,
        "m/model.safetensors.index.json": 1,
        "in.zip/y": 3,
    }.items():
        assert ivalue.diff(ivalue.torch_load(tmp_path, member=member), state(number)) == []
    assert not caplog.text
    with pytest.raises(ivalue.MissingFileError, match=r"no member 'b.pt', only \['a.pt'"):
        ivalue.load(tmp_path, member="b.pt")
    with pytest.raises(ivalue.UsageError, match="one checkpoint"):
        ivalue.load(pt(0), member="a")


def test_load_names_the_weights_that_it_left(tmp_path, caplog):
    files = {"s": st(1), "model.safetensors.index.json": index("s", "tied"), "optimizer.pt": pt(0)}
    assert list(ivalue.load(written(files, tmp_path))) == ["w"]
    assert "not loaded: optimizer.pt" in caplog.text and "'tied', which no shard" in caplog.text


@pytest.mark.parametrize("most_in_memory", [0, 1 << 20])
@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, None])
def test_compressed_files(pack, most_in_memory, monkeypatch):
    monkeypatch.setattr(scratch, "MOST_IN_MEMORY", most_in_memory)
    data = pack(pt(1)) if pack else zipped({"a": pt(1)}, zipfile.ZIP_DEFLATED)
    for found in ivalue.load(data), ivalue.load(data, mmap=True), ivalue.open(data).value:
        assert ivalue.diff(found, state(1)) == []
    with pytest.raises(ivalue.FormatError, match="cut off"):
        ivalue.load(data[:-30])


def test_damage_to_an_archive_is_an_error():
    flipped = zipped({"a": st(1)}).replace(st(1), st(2))
    two = tar_of({"a": pt(1), "b": st(2)})
    cases = {"CRC": flipped, "cut off": two[:-2048], "twice": tar_of({"a": pt(1), "./a": pt(2)})}
    for message, data in (cases | {"joined": two * 2}).items():
        with pytest.raises(ivalue.FormatError, match=message):
            ivalue.load(data)


@pytest.mark.parametrize(
    "members",
    [
        {"model.safetensors": st(1), "pytorch_model.bin": pt(2), "config.json": b"{}"},
        {"policy.pth": pt(1), "notes.txt": b"text", "optimizer.pth": pt(2)},
        {"m/data.pkl": pickle.dumps(1), "m/constants.pkl": pickle.dumps(()), "m/version": b"3"},
    ],
    ids=["layout", "several", "script"],
)
def test_a_flipped_bit_in_a_name_gives_no_other_value(members):
    data = zipped(members)
    start = data.rindex(name := next(iter(members)).encode())
    for at, bit in itertools.product(range(start, start + len(name)), range(8)):
        with pytest.raises(ivalue.FormatError):
            ivalue.load(data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :])


@pytest.mark.parametrize("other", ["constants.pkl", "attributes.pkl"])
def test_what_is_left_of_a_script_archive_is_no_value(other, tmp_path):
    data = zipped({f"m/{other}": pickle.dumps((), 2), "m/version": b"1"})
    zipfile.ZipFile(io.BytesIO(data)).extractall(tmp_path)
    for source in data, tmp_path:
        with pytest.raises(ivalue.FormatError, match=r"no 'data\.pkl'"):
            ivalue.load(source)
        assert ivalue.verify(source).status == "damaged"
    (tmp_path / "m" / other).write_bytes(pickle.dumps(os.system, 2))
    assert ivalue.verify(tmp_path).status == "dangerous"


def test_a_member_that_does_not_inflate_is_not_passed_over():
    data = bytearray(zipped({"first": pt(1), "second": pt(2)}, zipfile.ZIP_DEFLATED))
    data[data.index(b"first") + len("first")] |= 0b110  # no block has this type
    with pytest.raises(ivalue.FormatError, match="'first' is damaged"):
        ivalue.load(bytes(data))
    assert ivalue.load(bytes(data), member="second")["w"][0, 0] == 2


def test_limits_are_summed_over_all_levels():
    zeros = zipped(members_of(saved(torch.zeros(100_000))), zipfile.ZIP_DEFLATED)
    with ivalue.limits.override(inflation_floor_bytes=1_000_000):
        assert len(ivalue.load(zipped({"a": zeros, "b": zeros}, zipfile.ZIP_DEFLATED))) == 2
        with pytest.raises(ivalue.LimitError, match="inflation="):
            ivalue.load(gzip.compress(tar_of({str(n): zeros for n in range(9)})))
    busy = b"\x80\x02" + b"N0" * 10_000 + b"N."
    with ivalue.limits.override(parsed_floor_bytes=50_000):
        assert ivalue.load(gzip.compress(busy)) is None
        with pytest.raises(ivalue.LimitError, match="parsed_inflation="):
            ivalue.load(gzip.compress(tar_of({str(n): busy for n in range(9)})))
    nested = zipped({"a": zipped({"b": pt(0), "c": b""})})
    for limit in {"archive_depth": 1}, {"members": 2}:
        with (
            ivalue.limits.override(**limit),
            pytest.raises(ivalue.LimitError, match=next(iter(limit))),
        ):
            ivalue.load(nested)


@posix
def test_links_lead_through_the_cache_of_the_hub_and_nowhere_else(tmp_path):
    written({"blobs/ab/cd": st(1), "secret": st(2), "repo/blobs/x": b""}, tmp_path)
    (snapshot := tmp_path / "repo/snapshots/main/unet").mkdir(parents=True)
    (tmp_path / "repo/blobs/etag").symlink_to("../../blobs/ab/cd")
    (snapshot / "model.safetensors").symlink_to("../../../blobs/etag")
    (snapshot / "circle").symlink_to("..")
    for folder in snapshot, snapshot.parent:
        assert ivalue.diff(ivalue.open(folder).value, state(1)) == []
    (snapshot.parent / "a.pt").symlink_to(tmp_path / "secret")
    with pytest.raises(ivalue.FormatError, match="leads out of the folder"):
        ivalue.load(snapshot.parent)


def test_shards_that_are_replaced_meanwhile_are_not_mixed(tmp_path, monkeypatch):
    listed = json.dumps({"weight_map": {"w": "a", "v": "b"}}).encode()
    files = {"a": st(1), "b": saved({"v": 1}), "model.safetensors.index.json": listed}
    real = opened_folder.read_source

    def replacing(source, *arguments):
        if source.name.endswith("a"):
            os.replace(written({"new": saved({"v": 2})}, tmp_path) / "new", tmp_path / "b")
        return real(source, *arguments)

    monkeypatch.setattr(opened_folder, "read_source", replacing)
    with pytest.raises(ivalue.FormatError, match="'b' changed while"):
        ivalue.load(written(files, tmp_path))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("side_file", ["common.pt", "meta.pt"])
def test_a_distributed_checkpoint_with_all_that_libraries_put_in_it(side_file, tmp_path):
    model = torch.nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    (optimizer := torch.optim.Adam(model.parameters())).step()
    quantized = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)

    class Planner(dcp.DefaultSavePlanner):
        def create_global_plan(self, plans):
            planned, metadata = super().create_global_plan(plans)
            metadata.all_local_plans = plans  # as Megatron does
            return planned, metadata

    sharded = {"optim": optimizer.state_dict(), "model": {"q": quantized}}
    dcp.save(sharded, checkpoint_id=tmp_path, planner=Planner())
    torch.save({"step": 7, "model": state(1)}, tmp_path / side_file)
    wanted = sharded | {"step": 7, "model": sharded["model"] | state(1)}
    for found in ivalue.torch_load(tmp_path), ivalue.open(tmp_path).value:
        assert ivalue.diff(found, wanted) == []
    torch.save({"model": {"q": 1}}, tmp_path / side_file)
    with pytest.raises(ivalue.FormatError, match=r"both hold a value at \['model'\]\['q'\]"):
        ivalue.load(tmp_path)


@pytest.mark.parametrize(
    ("beside", "status", "named"),
    [
        ({"README.md": b"cat\ndog\nbuild\n", "a.json": b"{}"}, 0, "README.md, a.json"),
        ({"pytorch_model.bin": NAMING}, 3, "canary.hello"),
        ({".hidden/a.txt": gzip.compress(tar_of({"b": NAMING}))}, 3, "canary.hello"),
        ({"notes.txt": b"I0x1\n0ccanary\nhello\n(tR."}, 3, "canary.hello"),
        ({"a.zip": NAMING, "a.tar": NAMING}, 3, "canary.hello"),
        ({"optimizer.pt": pickle.dumps({"kept": NAMING})}, 3, "canary.hello"),
        ({"modeling.py": b"pass"}, 3, "modeling.py"),
        ({"more.7z": b"7z\xbc\xaf"}, 5, "not read: more.7z"),
        ({"a.pt": b"<html>", "b": NAMING}, 3, "canary.hello"),
        ({"a.pt": pt(1).replace(b"\x80?", b"\x80@", 1)}, 1, "a.pt: the record"),
    ],
    ids=range(10),
)
def test_verify_reads_all_of_a_folder_or_archive(beside, status, named, tmp_path, capsys):
    files = {"model.safetensors": st(1)} | beside
    written({"a.zip": zipped(files), "a.tar": tar_of(files)}, tmp_path)
    for path in written(files, tmp_path / "folder"), tmp_path / "a.zip", tmp_path / "a.tar":
        found, printed = command(capsys, "verify", path)
        assert found == status and named in printed


@pytest.mark.parametrize(
    "other",
    [
        {"archive/DATA.PKL": NAMING},
        {"b/data.pkl": NAMING, "b/version": b"3"},
        {"B/Data.pkl": NAMING, "B/version": b"3"},
        {"archive/Constants.pkl": NAMING},
        {"archive/BYTEORDER": b"big"},
        {"archive/archive_format": b"pt2"},
    ],
    ids=range(6),
)
def test_verify_is_not_clean_where_torch_would_read_another_record(other, tmp_path, capsys):
    for members in other | members_of(archive_of(b"}")), members_of(archive_of(b"}")) | other:
        (tmp_path / "a.pt").write_bytes(zipped(members))
        assert command(capsys, "verify", "--allow", "extra", tmp_path / "a.pt")[0] in (1, 3, 5)


def test_commands_take_members_and_standard_input_and_name_the_rest(tmp_path, capsys, monkeypatch):
    script = io.BytesIO()
    torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), script)
    data = zipped({"a.pt": pt(1), "b.jit": script.getvalue(), "c.txt": b"?"})
    (tmp_path / "all.zip").write_bytes(data)
    for arguments in (
        ("inspect", "-", "--member", "a.pt"),
        ("verify", "-", "--member", "a.pt"),
        ("diff", "-", tmp_path / "all.zip", "--member", "a.pt"),
        ("graph", "-", "--member", "b.jit"),
        ("run", "-", "[1.0]", "--member", "b.jit"),
    ):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        status, printed = command(capsys, *arguments)
        assert status == 0 and "was asked for" in printed and "c.txt" in printed


def test_real_archives_and_folders(cases):
    plain = ivalue.load(cases / "files/plain.right.safetensors")
    for name in "best.pt.zip", "unzipped", "model.nemo":
        assert ivalue.state_dict(ivalue.load(cases / "files" / name)).keys() == plain.keys()
    assert ivalue.diff(dict(ivalue.load(cases / "files/unzipped")), plain) == []
    assert ivalue.load(cases / "files/megatron")["iteration"] == 7
    agent = ivalue.load(cases / "public/HumanCompatibleAI__imitation/model.zip")
    assert list(agent) == ["policy.optimizer.pth", "policy.pth", "pytorch_variables.pth"]
    with pytest.raises(ivalue.FormatError, match="joblib"):
        ivalue.load(cases / "files/compressed.joblib")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize("name", ["a\u3000b.pt", "a\u202fPM", "a:1.pt", "a\\b.pt", "caf\udce9.pt"])
def test_a_file_in_a_folder_may_have_any_name(tmp_path, name):
    (tmp_path / name).write_bytes(pt(1))
    (tmp_path / "plain.pt").write_bytes(pt(2))
    assert ivalue.diff(ivalue.load(tmp_path), {name: state(1), "plain.pt": state(2)}) == []


def test_another_method_of_compression_is_named():
    with pytest.raises(ivalue.FormatError, match="with bzip2, not with deflate; unpack it first"):
        ivalue.load(zipped({"a.pt": pt(1)}, zipfile.ZIP_BZIP2))


def test_an_unzipped_checkpoint_hides_no_other_in_the_same_zip():
    inner = {f"run/{n}/{k}": v for n in (1, 2) for k, v in members_of(pt(n)).items()}
    data = zipped(inner | {"run/best.pt": pt(3)})
    wanted = {"run/1/archive": state(1), "run/2/archive": state(2), "run/best.pt": state(3)}
    assert ivalue.diff(ivalue.load(data), wanted) == []
    assert ivalue.diff(ivalue.load(data, member="run/2"), state(2)) == []


def test_load_names_the_weights_in_a_folder_beside_those_that_it_takes(tmp_path, caplog):
    (tmp_path / "2_Dense").mkdir()
    (tmp_path / "2_Dense" / "model.safetensors").write_bytes(st(2))
    (tmp_path / "model.safetensors").write_bytes(st(1))
    assert ivalue.diff(ivalue.load(tmp_path), state(1)) == []
    assert "not loaded: 2_Dense/model.safetensors" in caplog.text


@posix
def test_load_names_a_file_that_it_may_not_open(tmp_path, caplog):
    (run := tmp_path / "run").mkdir()
    (tmp_path / "elsewhere").write_bytes(pt(2))
    (run / "old.pt").write_bytes(pt(1))
    (run / "best").symlink_to(tmp_path / "elsewhere")
    assert ivalue.diff(ivalue.load(run), state(1)) == []
    assert "not loaded: best: 'best' is a link that leads out" in caplog.text


@posix
@pytest.mark.parametrize("store", ["models--a--b/blobs", "blobs"])
def test_the_folder_of_a_model_in_the_cache_gives_its_one_snapshot(tmp_path, store):
    model = tmp_path / "models--a--b"
    for folder in model / "blobs", model / "snapshots" / "1a2b", tmp_path / "blobs":
        folder.mkdir(parents=True)
    (tmp_path / store / "ff00").write_bytes(st(1))
    (model / "snapshots" / "1a2b" / "model.safetensors").symlink_to(tmp_path / store / "ff00")
    assert ivalue.diff(ivalue.load(model), state(1)) == []


def test_a_member_that_was_appended_to_a_checkpoint_can_be_picked():
    data = zipped(members_of(pt(1)) | {"ema.pt": pt(2)})
    assert ivalue.diff(ivalue.load(data), state(1)) == []
    assert ivalue.diff(ivalue.load(data, member="ema.pt"), state(2)) == []


def test_an_unzipped_checkpoint_with_an_empty_tensor_can_be_mapped(tmp_path):
    value = {"empty": torch.ones(0, 2), **state(1)}
    with zipfile.ZipFile(io.BytesIO(saved(value))) as archive:
        archive.extractall(tmp_path)
    assert ivalue.diff(ivalue.load(tmp_path, mmap=True), value) == []
