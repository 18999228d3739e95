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
    assert "2 renamed" in command(capsys, "diff", *files)[1]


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


@pytest.mark.parametrize(
    "wrap", [lambda key: key, lambda key: ("a", (key,)), lambda key: frozenset([key])]
)
def test_keys_of_different_types_differ(wrap):
    for other in True, 1.0, 1 + 0j:
        assert [each.kind for each in diff({wrap(1): 0}, {wrap(other): 0})] == ["removed", "added"]
        assert diff({wrap(1)}, {wrap(other)})
    assert diff({wrap(1): 0}, {wrap(np.int64(1)): 0}) == []


@pytest.mark.filterwarnings("ignore")
def test_matrices_are_compared():
    assert [each.error for each in diff(np.matrix([[1.0, 2]]), np.matrix([[1.0, 3]]))] == [1]


def test_the_order_of_layers_counts(tmp_path):
    layers = [("fc", torch.nn.Linear(2, 2)), ("act", torch.nn.ReLU())]
    for name, order in ("a", layers), ("b", layers[::-1]):
        torch.save(torch.nn.Sequential(OrderedDict(order)), tmp_path / name)
    (found,) = diff(ivalue.load(tmp_path / "a"), ivalue.load(tmp_path / "b"))
    assert found.detail == "the order differs: 'act' now comes before 'fc'"


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.randn(4)

    def forward(self, x):
        return x * self.scale


def quantized(layers):
    return torch.ao.quantization.quantize_dynamic(layers)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "save",
    [
        lambda layers, path: torch.jit.freeze(torch.jit.script(layers.eval())).save(path),
        lambda layers, path: torch.jit.script(quantized(layers)).save(path),
        lambda layers, path: torch.jit.freeze(torch.jit.script(quantized(layers))).save(path),
        lambda layers, path: torch.save(quantized(layers), path),
        lambda layers, path: torch.jit.script(Scaled()).save(path),
        lambda layers, path: torch.jit.trace(Scaled(), torch.ones(4)).save(path),
        lambda layers, path: torch.save(Scaled(), path),
    ],
)
def test_weights_outside_a_state_dict_are_compared(save, tmp_path, capsys):
    a, b = str(tmp_path / "a"), str(tmp_path / "b")
    for path in a, b:
        save(torch.nn.Sequential(torch.nn.Linear(4, 4)), path)
    assert command(capsys, "diff", "--tensors", a, a) == (0, "")
    assert command(capsys, "diff", "--tensors", a, b)[0] == 1


def test_files_without_tensors_do_not_have_equal_ones(tmp_path, capsys):
    ivalue.save({"lr": 1}, path := tmp_path / "a")
    assert command(capsys, "diff", "--tensors", path, path)[0] == 2


@pytest.mark.parametrize("size", [5, 600_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16, torch.complex64])
def test_relative_change_and_cosine_match_torch(size, dtype):
    torch.manual_seed(0)
    left = (torch.randn(size, dtype=torch.complex64 if dtype.is_complex else None) * 99).to(dtype)
    right = left.clone()
    right[:3] += 1000
    (found,) = diff(left, right)
    wide = [
        (torch.view_as_real(t) if t.is_complex() else t).double().flatten() for t in (left, right)
    ]
    assert found.relative == pytest.approx((wide[1] - wide[0]).norm() / wide[0].norm())
    assert found.cosine == pytest.approx(torch.cosine_similarity(*wide, dim=0))


def test_figures_of_zeros_masks_and_nans():
    def figures(left, right):
        (found,) = diff(np.array(left), np.array(right))
        return found.relative, found.cosine

    assert figures([0.0], [1.0]) == figures([1.0], [NAN]) == (math.inf, None)
    assert figures([-math.inf, 2], [-math.inf, 3]) == (0.5, 1)


@pytest.mark.filterwarnings("ignore")
def test_quantized_tensors_are_measured_as_floats():
    sides = [
        torch.quantize_per_tensor(torch.ones(4) * at, 0.1 * at, 0, torch.qint8) for at in (1, 2)
    ]
    (found,) = diff(*sides)
    assert (found.name, found.relative) == ("scale", pytest.approx(1))


def trained():
    ones = np.ones(4)
    before = {"a.w": ones, "a.b": ones * 2, "b.w": ones * 3, "b.step": np.array(1.0), "loss": 90.0}
    return before, before | {
        "a.w": ones * 1.25,
        "b.w": ones * 6,
        "b.step": np.array(999.0),
        "loss": 1.0,
    }


def test_the_report_says_which_layers_moved():
    found = diff(*trained(), sort="relative")
    assert [each.name for each in found] == ["b.w", "a.w", "loss", "b.step"]
    assert found.unchanged == 1 and found == list(found)
    assert str(found).splitlines()[-2:] == [
        "1 tensor unchanged; 1 step counter changed; largest relative change 1 at ['b.w']",
        "3 changed; largest error 3 at ['b.w']",
    ]


def test_totals_take_a_group_as_one_vector(tmp_path, capsys):
    first, second = diff(*trained(), depth=1).totals
    assert first[:4] == ("a", 1, 1, pytest.approx(0.5 / math.sqrt(20)))
    assert second == ("b", 1, 0, 1, 1)
    for name, value in zip("ab", trained(), strict=True):
        ivalue.save(value, tmp_path / name)
    options = tmp_path / "a", tmp_path / "b", "--depth", 1, "--sort", "relative"
    lines = command(capsys, "diff", *options)[1].splitlines()
    assert lines[1] == "b: 1 of 1 tensors changed, relative 1, cosine 1.000000"
    assert json.loads(command(capsys, "diff", *options, "--json")[1])["totals"][0]["name"] == "b"


def test_what_was_only_renamed_is_reported_so():
    zeros, late = np.zeros(99), np.arange(99.0) == 98
    left = {"a.mean": zeros, "a.bias": zeros, "gone": late * 1.0, "enc": {"w": np.ones(2)}, "n": 1}
    right = {"b.bias": zeros, "b.mean": zeros, "new": late * 2.0, "dec": {"w": np.ones(2)}, "m": 1}
    assert [(each.kind, *each.path, each.new_path) for each in diff(left, right)] == [
        ("renamed", "a.mean", ("b.mean",)),
        ("renamed", "a.bias", ("b.bias",)),
        ("removed", "gone", None),
        ("renamed", "enc", ("dec",)),
        ("removed", "n", None),
        ("added", "new", None),
        ("added", "m", None),
    ]


@pytest.mark.filterwarnings("ignore")
def test_open_checkpoints_compare_as_loaded_ones_do(tmp_path):
    ramp = torch.arange(2_200_000.0).reshape(1100, 2000)
    small = torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8)
    left = {
        "w": ramp,
        "t": ramp[:9].T,
        "old": torch.tensor(3),
        "q": small,
        "s": torch.eye(2).to_sparse(),
    }
    right = {"w": ramp.clone(), "t": ramp[:9].T.half(), "new": left["old"], "s": left["s"] * 2}
    right["q"] = torch.quantize_per_tensor(torch.ones(4) * 2, 0.1, 0, torch.qint8)
    right["w"][-1] = 0
    torch.save(left, tmp_path / "a")
    torch.save(right, tmp_path / "b")
    expected = str(diff(left, right))
    with ivalue.open(tmp_path / "a") as a, ivalue.open(tmp_path / "b") as b:
        assert str(diff(a, b)) == str(diff(a.value, right)) == str(diff(left, b)) == expected
        assert diff(a, left) == []


@pytest.mark.parametrize("fetched_whole", [0, 1000])
def test_the_command_takes_urls(fetched_whole, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ivalue.api.comparing_files._FETCHED_WHOLE", fetched_whole)
    before, after = trained()
    for name, value in ("a", before), ("b", after):
        ivalue.save(value, tmp_path / name)
    memory = pytest.importorskip("fsspec").filesystem("memory")
    memory.pipe("/diff/a", (tmp_path / "a").read_bytes())
    for options in [], ["--tensors", "--depth", 1]:
        expected = command(capsys, "diff", tmp_path / "a", tmp_path / "b", *options)
        assert command(capsys, "diff", "memory://diff/a", tmp_path / "b", *options) == expected
    memory.rm("/diff", recursive=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("options", [{}, {"atol": 0.1}, {"rtol": 0.1}, {"depth": 1}])
def test_small_tensors_differ_together_as_they_do_alone(dtype, options):
    torch.manual_seed(0)
    left = {f"t{n}": torch.randn(n % 4 + 1, n * 17 + 1).to(dtype) for n in range(40)}
    right = {name: old + torch.randn_like(old) * (len(old) - 1) / 50 for name, old in left.items()}
    left["t1"][0, 0] = right["t1"][0, 0] = right["t2"][0, 0] = torch.nan
    left["t4"][0, 0] = right["t4"][0, 0] = right["t8"][0, 0] = torch.inf
    left["t5"].zero_()
    for sides in (left, right), [ivalue.loads(ivalue.dumps(side)) for side in (left, right)]:
        together = ivalue.diff(*sides, **options)
        alone = [ivalue.diff(*({name: side[name]} for side in sides), **options) for name in left]
        assert together.unchanged == sum(each.unchanged for each in alone)
        for ours, theirs in zip(together, [d for each in alone for d in each], strict=True):
            assert (ours.path, ours.detail, ours.error) == (
                theirs.path,
                theirs.detail,
                theirs.error,
            )
            assert (ours.relative, ours.cosine) == pytest.approx((theirs.relative, theirs.cosine))
        totals = [total for each in alone for total in each.totals]
        assert [t[:3] for t in together.totals] == [t[:3] for t in totals]


def test_a_freed_storage_among_small_tensors_is_not_read():
    left, right = ([torch.ones(4) for _ in range(20)] for _ in range(2))
    right[7].untyped_storage().resize_(0)
    with pytest.raises(ivalue.UnsupportedValueError, match="no memory behind it"):
        ivalue.diff(left, right)


def test_long_texts_are_shown_where_they_differ():
    left, right = (f"{'x = 1; ' * 50}y = {name}(x){'; pass' * 50}" for name in ("relu", "tanh"))
    (difference,) = ivalue.diff(left, right)
    assert difference.detail == f"from position 334: {left[334:394]!r} -> {right[334:394]!r}"


def test_the_command_names_metadata_that_differs(tmp_path, capsys):
    paths = [tmp_path / f"{step}.safetensors" for step in "12"]
    for path in paths:
        ivalue.save({"w": np.ones(2)}, path, metadata={"step": path.stem, "model": "small"})
    assert command(capsys, "diff", *paths) == (0, "not counted: the metadata differs in step\n")


def test_the_command_streams_large_files(tmp_path, capsys, monkeypatch):
    paths = tmp_path / "a.pt", tmp_path / "b.pt"
    for last, path in enumerate(paths):
        ivalue.save({"w": np.append(np.ones(200_000), last), "step": 1}, path)
    mapped = command(capsys, "diff", *paths)
    monkeypatch.setattr("ivalue.api.comparing_files._MAPPED_WHOLE", 0)
    monkeypatch.setattr("ivalue.api.comparing_files._FETCHED_WHOLE", 0)
    assert command(capsys, "diff", *paths) == mapped and mapped[0] == 1
    paths[1].write_bytes(paths[1].read_bytes().replace(np.float64(1).tobytes(), bytes(8), 1))
    assert "CRC" in command(capsys, "diff", *paths)[1]
