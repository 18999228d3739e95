import argparse
import collections
import io
import json
import pickle
import warnings
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import ivalue
from ivalue.cli import main
from ivalue.formats.zip import safe_mode
from tests.corpus import each_entry
from tests.files.making import archive_of, call, flipped, floats, literal, members_of, saved, zipped
from tests.torch_build import needs_reference_tables

VALUE = {"model": {"a": torch.tensor([1.5]), "b": torch.tensor([2.5])}}
CLEAN, LEGACY = saved(VALUE), saved(VALUE, legacy=True)
EVIL = archive_of(call("os.system", "true") + b"0N")
UNKNOWN = archive_of(call("canary.hello"))


@pytest.fixture
def verify(tmp_path, capsys):
    """Verify the bytes of files. Gives the status and what was printed."""

    def run(*arguments):
        given = list(arguments)
        for at, argument in enumerate(arguments):
            if isinstance(argument, bytes):
                given[at] = tmp_path / f"{at}.pt"
                given[at].write_bytes(argument)
        status, printed = main(["verify", *map(str, given)]), capsys.readouterr().out
        return status, json.loads(printed) if "--json" in given else printed

    return run


def test_a_clean_file(verify):
    status, printed = verify(CLEAN, saved(argparse.Namespace(best=np.float64(1))))
    assert status == 0 and "0.pt: clean (zip; 8 CRCs checked)" in printed


def test_a_file_without_crcs_says_so(verify):
    torch.serialization.set_crc32_options(False)
    try:
        unchecked = saved(VALUE)
    finally:
        torch.serialization.set_crc32_options(True)
    status, printed = verify(unchecked, LEGACY, safetensors.torch.save(VALUE["model"]))
    assert (status, printed.count("it has no CRCs")) == (0, 3)


def test_each_damaged_tensor_is_named(verify):
    status, (report,) = verify(flipped(flipped(CLEAN, floats(2.5)), floats(1.5)), "--json")
    assert status == 1
    assert [damage["tensors"] for damage in report["damage"]] == [["model.a"], ["model.b"]]
    assert "it holds model.b" in verify(flipped(CLEAN, floats(2.5)))[1]


def test_a_damaged_tensor_in_a_deflated_file_is_named(verify):
    data = bytearray(zipped(members_of(CLEAN), zipfile.ZIP_DEFLATED))
    data[data.index(b"archive/data/1") + len("archive/data/1")] |= 0b110  # no such type of block
    status, printed = verify(bytes(data))
    assert status == 1 and "it holds model.b" in printed


def test_the_gravest_status_wins(verify, tmp_path):
    inputs = [EVIL, tmp_path / "missing", UNKNOWN, CLEAN[:-30], b"GGUF\3\0\0\0", CLEAN]
    statuses = ["dangerous", "missing", "flagged", "damaged", "unreadable", "clean"]
    assert [report["status"] for report in verify(*inputs, "--json")[1]] == statuses
    assert [verify(*inputs[at:][::-1])[0] for at in range(6)] == [4, 2, 3, 1, 5, 0]
    with pytest.raises(SystemExit, match="2"):
        verify()


def test_allow_covers_names_by_pattern(verify):
    model = saved(torch.nn.Sequential(torch.nn.ReLU()))
    status, printed = verify(model, "--allow", "torch.nn.modules.container.*")
    assert status == 3 and "ReLU" in printed and "Sequential" not in printed
    assert verify(model, "--allow", "*.ReLU,*.Sequential")[0] == 0


def safetensors_and_pickle():
    """The length of the header spells the instruction that skips to the next line."""
    data = b"\n" + call("os.system", "true") + b"."
    entry = {"dtype": "U8", "shape": [len(data)], "data_offsets": [0, len(data)]}
    return b"V" + bytes(7) + json.dumps({"a": entry}).encode().ljust(ord("V")) + data


def test_a_legacy_file_that_is_also_a_tar_file_is_refused(verify):
    data = bytearray(with_preamble(pickle.dumps("\0" * 600, 2)))
    data[148:156] = b"%06o\0 " % (sum(data[:512]) + 8 * ord(" "))
    status, printed = verify(bytes(data))
    assert status == 1 and "also a tar file" in printed


def with_preamble(third):
    first = pickle.dumps(0x1950A86A20F9469CFC6C, 2) + pickle.dumps(1001, 2)
    return first + third + pickle.dumps(None, 2) + pickle.dumps([], 2)


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (EVIL, 4),
        (with_preamble(call("os.system", "true") + b"."), 4),
        (archive_of(call("builtins.getattr", "a", "b")), 3),
        (archive_of(call("_codecs.encode", "a", "rot13") + b"0N"), 3),
        (safetensors_and_pickle(), 4),
    ],
    ids=["discarded", "in the preamble", "getattr", "another codec", "in tensor data"],
)
def test_a_name_is_found_wherever_it_hides(verify, data, status):
    assert verify(data)[0] == status


@pytest.mark.parametrize(
    "data",
    [
        zipped(members_of(CLEAN) | {"archive/data/9": b"x"}),
        zipped(members_of(CLEAN) | {"run.sh": b"x"}),
        archive_of(b"N.cos\nsystem\n"),
        CLEAN + b"trailer",
        LEGACY + b"trailer",
    ],
    ids=["unused storage", "member", "after the pickle", "after zip", "after legacy"],
)
def test_unexplained_bytes(verify, data):
    status, printed = verify(data, "--allow", "*")
    assert status == 3 and "unexplained bytes" in printed
    assert verify(data, "--allow", "extra")[0] == 0


@each_entry(lambda entry: entry["format"] == "torchscript")
def test_a_real_script_archive_is_code(verify, entry):
    status, (report,) = verify(entry["path"], "--json")
    assert (status, report["foreign_names"]) == (3, []) and report["not_allowed"]["model_code"]
    assert verify(entry["path"], "--allow", "code")[0] == 0


def test_shards_are_verified_through_their_index(verify, tmp_path):
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "one.bin", "b": "one.bin"}}))
    (tmp_path / "one.bin").write_bytes(data := saved(VALUE["model"]))
    assert verify(index)[0] == 0
    (tmp_path / "one.bin").write_bytes(flipped(data, floats(2.5)))
    status, printed = verify(index)
    assert status == 1 and "it holds b" in printed


def test_the_verdict_on_safe_mode_is_torchs(verify):
    values = [VALUE, {1}, b"", b"a", 1j, np.ones(1), collections.Counter("a"), frozenset(), 2**3000]
    files = [saved(value, legacy=legacy) for value in values for legacy in (False, True)]
    files += [saved(VALUE, protocol=protocol) for protocol in (1, 3, 4)]
    files += [pickle.dumps(1, 2), archive_of(b"U\x01\xff"), torch._C._pickle_save([1])]
    files += [torch._C._pickle_save(torch.ones(2).to_sparse())]
    members = members_of(CLEAN)
    files += [zipped(members | {extra: b"x"}) for extra in ("notes", "archive/notes")]
    files += [
        zipped({key.replace("archive/", root): m for key, m in members.items()})
        for root in ("", "a/b/")
    ]
    for data, report in zip(files, verify(*files, "--safe-mode", "--json")[1], strict=True):
        try:
            with warnings.catch_warnings(action="ignore"):
                torch.load(io.BytesIO(data), weights_only=True)
        except Exception:
            assert not report["safe_mode"]["accepted"], report
        else:
            assert report["safe_mode"]["accepted"], report


@needs_reference_tables
def test_the_names_of_safe_mode_are_torchs():
    assert set(torch._weights_only_unpickler._get_allowed_globals()) == safe_mode._NAMES


def test_a_readme_is_no_damage_and_a_page_named_as_a_model_is(verify, tmp_path):
    page, pointer = b"<!DOCTYPE html>", b"version https://git-lfs.github.com/spec/v1"
    files = {"README.md": b"cat\ndog\n", "LICENSE": b"MIT", "a.json": b"{}", "a.html": page}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    status, printed = verify(*(tmp_path / name for name in files))
    assert (status, printed.count("passed over")) == (0, 4)
    assert verify(page)[0] == verify(pointer)[0] == verify(zipped(files))[0] == 1


def test_sarif_locates_each_finding(verify, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    link = archive_of(b"}" + literal("k") + call("os.system", "[a](b)") + b"s")
    (tmp_path / "a b.zip").write_bytes(zipped({"m.pt": link, "m.py": b"", "README": b"x"}))
    status, printed = verify("a b.zip", "--sarif")
    (run,) = json.loads(printed)["runs"]
    first, second = run["results"]
    assert (status, first["level"], second["level"]) == (4, "error", "warning")
    assert {first["ruleId"], second["ruleId"]} <= {r["id"] for r in run["tool"]["driver"]["rules"]}
    assert first["locations"] == [
        {
            "physicalLocation": {"artifactLocation": {"uri": "a%20b.zip"}},
            "logicalLocations": [{"fullyQualifiedName": "['k']"}],
        }
    ]
    assert r"a b.zip/m.pt: os.system('\[a\](b)')" in first["message"]["text"]


def test_a_shell_script_is_passed_over_as_what_it_is(tmp_path):
    (tmp_path / "train.sh").write_text("#!/bin/sh\necho hello\n")
    assert "passed over (a script that no loader runs): train.sh" in str(ivalue.verify(tmp_path))


def test_the_operators_that_reach_files_are_dangerous():
    assert ivalue.verify(b"\x80\x02ctorch.ops.aten.from_file\ndefault\n.").status == "dangerous"


def test_the_files_of_ranks_are_checked_once(cases):
    folder = cases / "ranks" / "zero3"
    (step,) = (path for path in folder.iterdir() if path.is_dir())
    whole, inner = ivalue.verify(folder), ivalue.verify(step)
    assert (whole.crcs, whole.notes) == (inner.crcs, inner.notes)
