"""Cut and flip real files. IVALUE_DAMAGE_ROUNDS=200 makes the thin sweep a thorough one."""

import contextlib
import json
import os
import random
import struct
import zipfile

import pytest

import ivalue
from tests.corpus import each_entry
from tests.safety.printing import command

ROUNDS = int(os.environ.get("IVALUE_DAMAGE_ROUNDS", "4"))
_ALL_ALLOWED = "--allow", "*,code,extra"  # since flagged wins over damaged
_STRUCTURE_BYTES, _ROUNDS_PER_COMMAND = 1500, 20


def _offset(chance, size):
    """Favour the two ends of a file, where its structure is."""
    near = chance.randrange(min(size, _STRUCTURE_BYTES))
    return chance.choice([near, size - 1 - near, chance.randrange(size)])


def _flipped(data, offset, bit):
    return data[:offset] + bytes([data[offset] ^ 1 << bit]) + data[offset + 1 :]


def _content(source):
    value = ivalue.load(source)
    if isinstance(value, ivalue.ScriptModule):
        return value, dict(value.sources), value.extra_files
    return value


@each_entry()
def test_damage_gives_the_right_value_or_our_error(entry, tmp_path):
    data, chance, path = entry["path"].read_bytes(), random.Random(entry["file"]), tmp_path / "in"
    right, has_crcs = _content(data), data.startswith(b"PK")
    for number in range(ROUNDS):
        offset, bit, is_cut = _offset(chance, len(data)), chance.randrange(8), number % 4 == 1
        damaged = data[:offset] if is_cut else _flipped(data, offset, bit)
        loads = False
        with contextlib.suppress(ivalue.Error):
            found, loads = _content(damaged), True
        if loads and (is_cut or has_crcs):
            assert ivalue.diff(found, right) == [], (offset, bit, is_cut)
        if number % _ROUNDS_PER_COMMAND == 0:
            path.write_bytes(damaged)
            command("inspect", path, "--stats", "--json")
            command("convert", path, tmp_path / "out.pt", "--force")
            assert loads or command("verify", path, *_ALL_ALLOWED)[0] in (1, 5), (offset, bit)
            if has_crcs:
                assert command("diff", path, entry["path"])[0] != 1, (offset, bit)


@each_entry(lambda entry: entry["format"] in ("zip", "cpp_pickle", "torchscript"))
def test_verify_names_each_tensor_that_a_flipped_bit_changes(entry, tmp_path):
    data, chance, path = entry["path"].read_bytes(), random.Random(entry["file"]), tmp_path / "in"
    with zipfile.ZipFile(entry["path"]) as archive:
        records = [
            record
            for record in archive.infolist()
            if "/data/" in record.filename and record.file_size and not record.compress_type
        ]
    if not records:
        pytest.skip("the file stores no tensor")
    record = chance.choice(records)
    start = (
        record.header_offset + 30 + sum(struct.unpack_from("<HH", data, record.header_offset + 26))
    )
    path.write_bytes(_flipped(data, start + chance.randrange(record.file_size), 0))

    status, printed = command("verify", path, "--json", *_ALL_ALLOWED)
    (damage,) = json.loads(printed)[0]["damage"]
    right, wrong = (ivalue.state_dict(ivalue.load(at, mmap=True)) for at in (entry["path"], path))
    assert status == 1
    assert {difference.path[0] for difference in ivalue.diff(right, wrong)} <= {*damage["tensors"]}
