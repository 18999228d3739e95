"""`ivalue.diff` and the command built on it."""

import copy
import json
import math
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from hypothesis.extra import numpy as arrays

import ivalue
from ivalue import Foreign, IValue, diff
from tests.saving.support import command, doubled

NAN = float("nan")
Point, Span = namedtuple("Point", "x y"), namedtuple("Span", "x z")


def lines(left, right, **options):
    return list(map(str, diff(left, right, **options)))


def test_each_difference_has_its_path_its_sides_and_its_error():
    left = {"w": np.array([1.0, 2.0]), "old": 1, "more": [1, {"lr": 0.5}]}
    right = {"w": torch.tensor([1.0, 2.5]).double(), "more": [1, {"lr": 0.25}, None], "new": "x"}
    assert lines(left, right) == [
        "changed ['w']: 1 of 2 elements differ, largest error 0.5",
        "removed ['old']: 1",
        "changed ['more'][1]['lr']: 0.5 -> 0.25",
        "added ['more'][2]: None",
        "added ['new']: 'x'",
    ]
    first = diff(left, right)[0]
    assert (first.path, first.kind, first.error) == (("w",), "changed", 0.5)
    assert first.left is left["w"] and first.right is right["w"]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (np.array([NAN, -0.0, np.inf], ">f4"), torch.tensor([-NAN, 0.0, np.inf])),
        (np.array([complex(NAN, 1)]), np.array([complex(-NAN, 1)])),
        ([NAN, complex(1, NAN)], [float("nan"), complex(1, NAN)]),
        ({NAN: 1}, {float("nan"): 1}),
        (np.float32(0.5), 0.5),
        (OrderedDict(a=1, b=2), {"b": 2, "a": 1}),
        (Point(1, 2), (1, 2)),
        (IValue([1]), ivalue.Cell([1])),
        ({torch.float32: torch.device("cpu")}, {ivalue.DType.float32: ivalue.Device("cpu")}),
        ({torch.ones(1): 1}, ivalue.IdentityDict([(np.ones(1, "f4"), 1)])),
        ({Foreign("a.A"), Foreign("a.B")}, {Foreign("a.B"), Foreign("a.A")}),
        (np.array(["NaT"], "M8[s]"), np.array(["NaT"], "M8[s]")),
        (torch.nn.ReLU(), torch.nn.ReLU()),
    ],
)
def test_equal_values_in_different_carriers(left, right):
    assert diff(left, right) == diff(right, left) == []


@pytest.mark.parametrize(
    ("left", "right", "detail"),
    [
        (1, 1.0, "1 -> 1.0"),
        (1, True, "1 -> True"),
        ([1], (1,), "list of 1 -> tuple of 1"),
        (NAN, 1.0, "nan -> 1.0"),
        (np.ones(2), np.ones((2, 1)), "float64 [2] -> float64 [2, 1]"),
        (np.ones(2), torch.ones(2), "float64 -> float32"),
        (np.array([NAN]), np.array([1.0]), "largest error inf"),
        (np.array([np.inf]), np.array([-np.inf]), "largest error inf"),
        (np.array([2**62]), np.array([2**62 + 1]), "largest error 1"),
        (np.array([0], "u1"), np.array([255], "u1"), "largest error 255"),
        (np.array([-128], "i1"), np.array([127], "i1"), "largest error 255"),
        (torch.ones(1).bfloat16(), torch.zeros(1).bfloat16(), "largest error 1"),
        (torch.eye(2).to_sparse(), torch.eye(2).to_sparse() * 3, "values: 2 of 2"),
        (torch.eye(2).to_sparse(), torch.eye(2), "SparseTensor(float32, [2, 2]) -> float32"),
        (np.array(["a"]), np.array(["b"]), "elements differ"),
        (Foreign("a.A"), Foreign("a.B"), "Foreign(a.A) -> Foreign(a.B)"),
        (Foreign("a.A", state={"n": 1}), Foreign("a.A", state={"n": 2}), "['n']: 1 -> 2"),
        (ivalue.Object("A", {"n": 1}), ivalue.Object("A", {"n": 2}), "n: 1 -> 2"),
        ({torch.ones(1): 1}, {torch.zeros(1): 1}, "keys()[0]"),
        (IValue([], "List[int]"), IValue([], "List[str]"), "List[int] -> List[str]"),
        (Point(1, 2), Span(1, 2), "removed y"),
        ({1, 2}, {1}, "removed [2]"),
        (np.random.default_rng(0), np.random.default_rng(1), "state"),
        ({"\x1b[2J": 1}, {}, r"removed ['\x1b[2J']"),
    ],
)
def test_values_that_differ(left, right, detail):
    assert detail in lines(left, right)[0]


@given(
    arrays.arrays("f4", (2, 3), elements=st.sampled_from([0, 1, 1.25, -2, NAN, np.inf])),
    arrays.arrays("f4", (2, 3), elements=st.sampled_from([0, 1, 1.25, -2, NAN, np.inf])),
    st.sampled_from([0, 0.21, 2]),
    st.sampled_from([0, 0.25]),
)
def test_tolerances_are_those_of_isclose(left, right, rtol, atol):
    far = np.count_nonzero(~np.isclose(left, right, rtol, atol, equal_nan=True))
    assert len(diff(left.tolist(), right.tolist(), rtol=rtol, atol=atol)) == far
    found = diff(left, right, rtol=rtol, atol=atol)
    assert [each.detail.split()[0] for each in found] == ([str(far)] if far else [])


def test_a_tolerance_covers_precision_but_not_integers():
    assert diff(np.float64([0.1]), np.float16([0.1]), atol=1e-3) == []
    assert diff(np.float64([1]), np.int64([1]), atol=1) and diff([1000], [1001], rtol=0.1)
    with pytest.raises(ivalue.UsageError):
        diff(1, 1, atol=NAN)


def test_large_tensors_in_different_layouts():
    left = np.arange(900_000.0).reshape(3, 1000, 300)
    right = np.asfortranarray(left)
    right[2, 999, 299] += 4
    right[0, 0, 0] += 1
    for pair in ((left, right), (right, left)):
        assert diff(*pair)[0].detail == "2 of 900000 elements differ, largest error 4"


def test_expanded_views_cost_what_they_store():
    ones, twos = (np.broadcast_to(value, (2**25, 2**25)) for value in (1.0, 2.0))
    assert diff(ones, twos)[0].detail.startswith(f"{2**50} of {2**50}")
    rows = np.broadcast_to(np.ones(2**17), (2**17, 2**17))
    with pytest.raises(ivalue.LimitError):
        diff(rows, rows.T)


def test_cycles():
    left = {"n": 1}
    left["self"] = [left]
    right = copy.deepcopy(left)
    assert diff(left, right) == []
    right["n"] = 2
    assert lines(left, right) == ["changed ['n']: 1 -> 2"]


def test_a_shared_part_is_reported_under_each_path_until_there_are_too_many():
    assert [each.path for each in diff(doubled([1], 1), doubled([2], 1))] == [(0, 0), (1, 0)]
    assert diff(doubled([1], 300), doubled([1], 300)) == []
    found = diff(doubled([1], 60), doubled([2], 60))
    assert len(found) < 20_000 and "the same differences as at [0]" in found[-1].detail


def test_very_many_very_long_paths_are_bounded():
    left, right = [1] * 50_000, [2] * 50_000
    for _ in range(900):
        left, right = [left], [right]
    with pytest.raises(ivalue.LimitError, match="paths"):
        diff(left, right)


def test_parts_that_each_meet_each_other_one_are_bounded():
    rows, columns = ([list(range(100)) for _ in range(100)] for _ in range(2))
    with pytest.raises(ivalue.LimitError):
        diff([[row] * 100 for row in rows], [columns[:] for _ in rows])


def test_the_command_exits_as_diff_does(tmp_path, capsys):
    a, b = tmp_path / "a.pt", tmp_path / "b.pt"
    torch.save({"w": torch.ones(2), "epoch": 1}, a)
    torch.save({"w": torch.tensor([1, 1.5]), "epoch": 1}, b, _use_new_zipfile_serialization=False)
    assert command(capsys, "diff", a, a) == (0, "")
    status, printed = command(capsys, "diff", a, b)
    assert status == 1 and printed.endswith("1 changed; largest error 0.5 at ['w']\n")
    assert command(capsys, "diff", a, b, "--atol", 0.5) == (0, "")
    assert command(capsys, "diff", a, b, "--rtol", -1)[0] == 2
    assert command(capsys, "diff", a, tmp_path / "missing.pt")[0] == 2


def test_the_command_compares_tensors_by_name_across_formats(tmp_path, capsys):
    layer = torch.nn.Linear(2, 2)
    torch.save({"model": layer, "epoch": 3}, tmp_path / "a.pt")
    ivalue.save(layer.state_dict(), tmp_path / "b.safetensors")
    ivalue.save(layer.state_dict(prefix="model."), tmp_path / "c.safetensors")
    status, printed = command(capsys, "diff", tmp_path / "a.pt", tmp_path / "c.safetensors")
    assert status == 0 and "only tensors were compared" in printed and "epoch" in printed
    files = tmp_path / "a.pt", tmp_path / "b.safetensors"
    assert command(capsys, "diff", *files, "--select-a", "model")[0] == 0
    assert "2 added, 2 removed" in command(capsys, "diff", *files)[1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_command_sees_the_weights_of_frozen_modules(tmp_path, capsys):
    for name in "ab":
        frozen = torch.jit.freeze(torch.jit.script(torch.nn.Linear(2, 2).eval()))
        torch.jit.save(frozen, tmp_path / name)
    assert command(capsys, "diff", tmp_path / "a", tmp_path / "a") == (0, "")
    status, printed = command(capsys, "diff", tmp_path / "a", tmp_path / "b")
    assert status == 1 and "changed ['constants'][0]: " in printed


def test_the_command_prints_valid_json(tmp_path, capsys):
    ivalue.save({"x": [1.0]}, tmp_path / "a.pt")
    ivalue.save({"x": [math.inf]}, tmp_path / "b.pt")
    _, printed = command(capsys, "diff", tmp_path / "a.pt", tmp_path / "b.pt", "--json")
    assert json.loads(printed)["differences"] == [
        {
            "path": "['x'][0]",
            "name": "x.0",
            "kind": "changed",
            "detail": "1.0 -> inf",
            "error": "inf",
        }
    ]


def test_the_command_notices_damage(tmp_path, capsys):
    ivalue.save(np.frombuffer(b"weights!" * 9, np.uint8), path := tmp_path / "a.pt")
    path.write_bytes(path.read_bytes().replace(b"weights!", b"weights?", 1))
    assert command(capsys, "diff", path, path)[0] == 2


def test_the_masks_of_arrays_count():
    masked = np.ma.array([1.0, 2.0], mask=[False, True])
    assert ivalue.diff(masked, masked.copy()) == []
    assert [each.path for each in ivalue.diff(masked, masked.data)] == [("mask",)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_frozen_modules_with_other_weights_differ(tmp_path):
    for name in ("a.ptl", "b.ptl"):
        torch.jit.freeze(torch.jit.script(torch.nn.Linear(2, 2).eval())).save(tmp_path / name)
    first, again, second = (ivalue.load(tmp_path / f"{name}.ptl") for name in "aab")
    assert ivalue.diff(first, again) == [] and ivalue.diff(first, second) != []
    with pytest.raises(ivalue.UsageError, match="mobile bytecode"):
        ivalue.save(first, tmp_path / "a.ptl")


def test_long_strings_compare_by_value_wherever_they_repeat():
    text, twin, other = "x" * 5000, "".join(["x"] * 5000), "x" * 4999 + "y"
    assert ivalue.diff([{text: text}, text], [{twin: twin}, twin]) == []
    assert [each.path for each in ivalue.diff([text] * 3, [other, twin, other])] == [(0,), (2,)]
