import gzip
import re
from pathlib import Path

import pytest

import ivalue
from fuzz.archives import tar_of
from ivalue.limits import Limits
from tests.safety.hostile import FILES
from tests.safety.printing import command

_UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def test_the_manual_gives_every_limit_with_its_default():
    page = (Path(__file__).parents[2] / "docs/untrusted-input.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \| ([\d,]+) ?(\w*) \|", page, re.MULTILINE)
    given = {name: int(number.replace(",", "")) * _UNITS[unit] for name, number, unit in rows}
    assert given == Limits()._asdict()


def test_a_shared_numpy_string_is_copied_once_for_its_type():
    first, *others = ivalue.load(FILES["one NumPy text many times"](), typed=True).to_python()
    assert type(first) is str and all(other is first for other in others)


@pytest.mark.parametrize("bounds", [{"deep": 1}, {"depth": -1}, {"depth": 1.5}, {"depth": None}])
def test_a_limit_must_exist_and_be_a_whole_number(bounds):
    with pytest.raises(ivalue.UsageError), ivalue.limits.override(**bounds):
        pass


@pytest.mark.parametrize("line", ["inspect in", "verify in", "convert in out", "diff in in"])
def test_each_command_names_the_limit_and_lets_it_be_changed(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").write_bytes(FILES["lists just within the depth"]())
    status, printed = command(*line.split(), "--limit", "depth=10")
    assert status == {"verify": 5, "diff": 2}.get(line.split()[0], 1) and "depth=10" in printed
    assert command(*line.split())[0] == 0


def test_verify_searches_only_so_much_of_what_is_past_the_limit():
    names = {f"{n:02}.pkl": b"\x80\x02" + b"N0" * 200_000 + b"N." for n in range(12)}
    last = {"99.pkl": b"\x80\x02" + b"N0" * 200_000 + b"cos\nsystem\n."}
    assert ivalue.verify(gzip.compress(tar_of(last))).status == "dangerous"
    assert ivalue.verify(gzip.compress(tar_of(names | last))).status == "unreadable"
