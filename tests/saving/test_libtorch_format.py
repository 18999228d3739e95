"""The typed dialect, judged by libtorch's own pickler and unpickler."""

import enum
import io
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import ivalue
from ivalue import IValue
from tests.saving.support import doubled, saved, storage_bytes
from tests.torch_build import FOLDER as TORCH, load_test_classes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXAMPLE = Path(__file__).parents[2] / "examples" / "libtorch" / "exchange.cpp"


def through_cpp(value):
    return torch._C._pickle_load_obj(saved(value, format="libtorch"))


def recorded_type(value):
    return str(ivalue.load(saved(value, format="libtorch"), typed=True).type)


atoms = st.one_of(
    st.none(), st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats(), st.text(max_size=4)
)
trees = st.recursive(
    atoms | st.complex_numbers() | st.builds(torch.ones, st.integers(0, 2)),
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.dictionaries(st.text(max_size=2) | st.integers(0, 9), inner, max_size=3),
    ),
    max_leaves=12,
)


@given(trees)
def test_any_tree_reaches_cpp_and_comes_back(value):
    assert ivalue.diff(through_cpp(value), value) == []
    assert ivalue.diff(ivalue.load(saved(value, format="libtorch")), value) == []


@pytest.mark.parametrize("number", [255, 256, 2**16, -1, 2**31, 2**40, 2**55 - 1, -(2**63)])
def test_ints_that_cpp_refuses_from_torch_save(number):
    assert through_cpp(number) == number


@pytest.mark.parametrize(
    "value",
    [
        [1, 2],
        [0.5],
        [True],
        ["a"],
        [torch.ones(1)],
        {"a": torch.ones(1)},
        {1: [1.0]},
        [(1, "a")],
        [1, None],
        ([1], {"a": 1j}, torch.device("cuda:1")),
    ],
    ids=str,
)
def test_types_are_those_that_cpp_writes_itself(value):
    theirs = ivalue.load(torch._C._pickle_save(value), typed=True)
    assert ivalue.diff(theirs.to_python(), value) == []
    assert recorded_type(value) == str(theirs.type)
    assert ivalue.diff(through_cpp(theirs), value) == []


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (IValue([], "List[int]"), "List[int]"),
        (IValue({}, "Dict[str, Tensor]"), "Dict[str, Tensor]"),
        (IValue([1], "List[Optional[int]]"), "List[Optional[int]]"),
        (IValue([1], "int[2]"), "List[int]"),
        ((IValue([], "List[float]"), []), "Tuple[List[float], List[Any]]"),
        ({"a": [], "b": [1]}, "Dict[str, List[int]]"),
        ({"a": ivalue.Cell(np.ones(1))}, "Dict[str, Tensor]"),
        ([np.float32(1), 2.0], "List[float]"),
        ([1, 2.0], "List[Any]"),
    ],
)
def test_an_ivalue_or_a_sibling_gives_the_type(value, expected):
    assert recorded_type(value) == expected
    through_cpp(value)


def test_a_state_dict_with_views_of_every_sort():
    base = torch.arange(100.0)
    state = torch.nn.BatchNorm1d(2).state_dict()
    state |= {"a": base[:4], "b": base[2:6], "bits": base[:4].view(torch.int32)}
    state |= {"flipped": np.arange(3, dtype=">i4")[::-1], "wide": base[:2].to(torch.uint16)}
    state |= {"coo": torch.eye(2).to_sparse(), "csr": torch.eye(2).to_sparse_csr()}
    state["quantized"] = torch.quantize_per_tensor(base[:3], 0.5, 0, torch.qint8)
    loaded = through_cpp(state)
    assert ivalue.diff(loaded, state) == []
    assert ivalue.diff(ivalue.load(saved(state, format="libtorch")), state) == []
    assert max(map(len, storage_bytes(saved(state, format="libtorch")))) < 100
    loaded["a"][3] = -1
    assert loaded["b"][1] == -1


def test_heavy_sharing_stays_small():
    assert len(saved(doubled([1], 100), format="libtorch")) < 50_000


class Mode(enum.Enum):
    FAST = 1


def ring():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "part",
    [
        *(2**63, b"a", {1}, {(1, 2): 3}, {None: 1}, Mode.FAST, Path("a"), np.array(["a"]), ring()),
        *(torch.empty(1, device="meta"), ivalue.Object("__torch__.A"), ivalue.UNDEFINED),
    ],
    ids=lambda part: type(part).__name__,
)
def test_what_cpp_cannot_hold_is_refused_with_its_path(part):
    with pytest.raises(ivalue.UnsupportedValueError, match=r"at \['a'\]\[1\]"):
        saved({"a": [0, part]}, format="libtorch")


@pytest.fixture(scope="module")
def native_class():
    return load_test_classes()._Foo


def test_a_cpp_class_that_is_not_registered_goes_back_in_both_forms(native_class):
    stream = io.BytesIO()
    torch.save([native_class(3, 4)], stream)
    for data in (stream.getvalue(), torch._C._pickle_save([native_class(3, 4)])):
        loaded = ivalue.load(data)
        with pytest.raises(ivalue.ForeignError):
            saved(loaded)
        with torch.serialization.safe_globals([torch.ScriptObject]):
            assert torch.load(io.BytesIO(saved(loaded, keep_foreign=True)))[0].info() == 12
        typed = saved(loaded, format="libtorch", keep_foreign=True)
        assert torch._C._pickle_load_obj(typed)[0].info() == 12


@ivalue.custom_class("saving_tests.Stack")
class Stack:
    def __init__(self, items: list[int]) -> None:
        self.items = items

    def __getstate__(self) -> list[int]:
        return self.items

    def __setstate__(self, items: list[int]) -> None:
        self.items = items


@pytest.mark.parametrize("format", ["torch", "libtorch"])
def test_a_custom_class_comes_back(format):
    stack = Stack([])
    data = saved([stack, stack, Stack([1])], format=format)
    first, same, other = ivalue.load(data)
    assert (type(first), first.items, other.items) == (Stack, [], [1]) and first is same
    assert (b"build_intlist" in data) == (format == "libtorch")


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux")
@pytest.mark.skipif(not (TORCH / "include/torch").exists(), reason="this torch lacks its headers")
def test_the_cpp_example(tmp_path):
    program, library = tmp_path / "exchange", TORCH / "lib"
    build = ["g++", "-std=c++20", EXAMPLE, "-o", program, f"-I{TORCH / 'include'}", f"-L{library}"]
    subprocess.run([*build, f"-Wl,-rpath,{library}", "-ltorch_cpu", "-lc10"], check=True)
    layer, x = torch.nn.Linear(3, 2), np.ones((1, 3), np.float32)
    job = {"weights": layer.state_dict(), "input": x, "sizes": [2**20, 2**31]}
    job["empty"] = IValue([], "List[str]")
    ivalue.save(job, tmp_path / "in.pt", format="libtorch")
    printed = subprocess.check_output([program, tmp_path / "in.pt", tmp_path / "out.pt"], text=True)
    assert printed.splitlines() == [
        "weights: Dict[str, Tensor]",
        "input: Tensor",
        "sizes: List[int]",
        "empty: List[str]",
    ]
    expected = {"output": layer(torch.from_numpy(x)), "elements": 2**51}
    assert ivalue.diff(ivalue.load(tmp_path / "out.pt"), expected, atol=1e-6) == []
