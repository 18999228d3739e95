"""Each sort of value arrives exactly as it was, or is refused with its path."""

import collections
import concurrent.futures
import dataclasses
import datetime
import enum
import gc
import pathlib
import random
import re
import zoneinfo
from typing import NamedTuple

import numpy as np
import ormsgpack
import pytest
import torch
from hypothesis import given, strategies as st

import ivalue
from ivalue import Cell, IValue, Kind, UnsupportedValueError, WireError
from ivalue.wire.encoding import with_frames
from ivalue.wire.forms import FORMS
from tests.corpus import CORPUS, each_entry
from tests.wire.messages import tags_in
from tests.wire.samples import SUBCLASSES, Batch, Color, Point, Stack, assert_same, samples

GOLDEN = pathlib.Path(__file__).with_name("golden")


def sent(value, **options):
    return ivalue.decode(ivalue.encode(value), **options)


@pytest.mark.parametrize("name", samples())
def test_a_value_arrives_exactly(name):
    value = samples()[name]
    assert_same(sent(value), value)
    assert_same(ivalue.loads(ivalue.dumps(value)), value)


@pytest.mark.parametrize("array", SUBCLASSES, ids=lambda array: type(array).__name__)
def test_numpys_own_subclasses_arrive_as_themselves(array):
    arrived = sent(array, tensors="torch")
    assert (type(arrived), repr(arrived)) == (type(array), repr(array))
    assert getattr(arrived, "hardmask", None) == getattr(array, "hardmask", None)
    assert_same(np.asarray(arrived), np.asarray(array))


def test_golden_message_of_every_sort_of_value():
    expected = samples()
    for name, value in ivalue.loads((GOLDEN / "values.v1").read_bytes()).items():
        assert_same(value, expected[name])


def test_golden_message_of_a_call():
    call = "aten::add", [np.float32([1, 2]), 3], {"alpha": 0.5}
    data = (GOLDEN / "call.v1").read_bytes()
    assert_same(ivalue.loads(data), call)
    assert ivalue.dumps(call) == data


def test_golden_message_of_large_torch_tensors():
    whole, tail, other = ivalue.loads((GOLDEN / "torch.v1").read_bytes())
    assert torch.equal(whole, torch.arange(8192))
    assert tail.data_ptr() == whole[100:].data_ptr()
    assert torch.equal(other, torch.full((2,), 1.5, dtype=torch.bfloat16))


def test_every_tag_has_a_sample_and_is_specified():
    covered = tags_in(ivalue.encode([samples(), SUBCLASSES, torch.Generator()])[0])
    covered |= tags_in((GOLDEN / "tuples.v1").read_bytes())
    golden = tags_in((GOLDEN / "values.v1").read_bytes())
    assert set(FORMS) - covered - golden == {"zone"}
    page = pathlib.Path(__file__).parents[2] / "docs" / "wire-format.md"
    assert set(FORMS) <= set(re.findall(r"`(\w+)`", page.read_text(encoding="utf-8")))


PAYLOADS = {
    Kind.NONE: None,
    Kind.TENSOR: np.ones(2),
    Kind.STORAGE: ivalue.Storage(np.ones(2)),
    Kind.DOUBLE: -0.0,
    Kind.COMPLEX: 1j,
    Kind.INT: 2**63,
    Kind.BOOL: True,
    Kind.STRING: "a",
    Kind.BLOB: b"a",
    Kind.TUPLE: Point(1, 2.0),
    Kind.LIST: [[1], [], None],
    Kind.DICT: {"a": (1, np.ones(1)), "b": "mixed"},
    Kind.DEVICE: ivalue.Device("cpu"),
    Kind.STREAM: ivalue.Stream(),
    Kind.GENERATOR: np.random.default_rng(0),
    Kind.ENUM: Color.RED,
    Kind.OBJECT: Stack([]),
    Kind.OPAQUE: {1, 2},
}
NOT_PORTABLE = {Kind.FUTURE: concurrent.futures.Future(), Kind.CAPSULE: ivalue.Capsule(1)}


@pytest.mark.parametrize("kind", Kind)
def test_every_kind_is_sent_or_refused(kind):
    box = IValue((PAYLOADS | NOT_PORTABLE)[kind])
    assert box.kind is kind
    if kind in NOT_PORTABLE:
        with pytest.raises(UnsupportedValueError):
            ivalue.encode(box)
    else:
        assert_same(sent(box), box)


ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
ARRAYS = st.lists(st.integers(0, 9)).map(np.int16)
KEYS = st.text(max_size=2) | st.integers() | st.tuples(st.booleans())
TREES = st.recursive(
    ATOMS | ARRAYS,
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(st.text(), inner)
        | st.dictionaries(KEYS, inner)
        | st.dictionaries(KEYS, inner).map(collections.OrderedDict)
        | inner.map(lambda shared: [shared, (shared,)])
    ),
    max_leaves=20,
)


@given(TREES)
def test_any_tree_arrives_exactly_both_plain_and_boxed(value):
    assert_same(sent(value), value)
    assert_same(sent(IValue(value)), IValue(value))


@each_entry(lambda entry: (CORPUS / entry["file"]).stat().st_size < 5_000_000)
def test_what_a_file_holds_can_be_sent(entry):
    try:
        loaded = ivalue.load(entry["path"], typed=True)
        arrived = sent(loaded)
    except ivalue.FormatError:
        pytest.skip("not a file that loads")
    except UnsupportedValueError as error:
        assert re.search("contains itself|holds no code", str(error))
    else:
        assert arrived.type is loaded.type
        assert ivalue.diff(arrived.payload, loaded.payload) == []


def test_local_paths_and_time_zones():
    if "Europe/Paris" not in zoneinfo.available_timezones():
        pytest.skip("this system has no table of time zones")
    value = [pathlib.Path("a/b"), datetime.time(1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))]
    assert_same(sent(value), value)


def test_classes_that_are_not_registered_arrive_as_stand_ins():
    class Pair(NamedTuple):
        left: int
        right: int

    class Mode(enum.Enum):
        FAST = "fast"

    pair, mode, level = sent([Pair(1, 2), Mode.FAST, enum.IntEnum("Level", "LOW").LOW])
    assert (pair, pair.right, pair._fields) == ((1, 2), 2, Pair._fields)
    assert (type(mode), mode.name, mode.value, level) == (ivalue.EnumValue, "FAST", "fast", 1)
    assert sent(IValue(Mode.FAST)).type is IValue(Mode.FAST).type


@pytest.mark.parametrize(
    "part", [[1], {"a": 1}, (1, 2), np.ones(2), torch.ones(2), Batch(1), {1}, "x" * 5000]
)
def test_what_occurs_twice_arrives_as_one(part):
    first, (second,) = sent([part, (part,)])
    assert first is second


def sharing(value, seen):
    """Spell `value` with the number of each container in place of its later occurrences."""
    if not isinstance(value, list | tuple | dict | Batch) or value == ():
        return value
    if id(value) in seen:
        return "again", seen[id(value)]
    seen[id(value)] = len(seen)
    mapping = vars(value) if isinstance(value, Batch) else value
    pairs = mapping.items() if isinstance(mapping, dict) else enumerate(value)
    return type(value), [(type(key), key, sharing(item, seen)) for key, item in pairs]


@pytest.mark.parametrize("seed", range(20))
def test_any_graph_keeps_its_shape_and_is_left_unchanged(seed):
    chance, nodes = random.Random(seed), [1, 2**70, "é", "\ud800", "x" * 2000, bytearray(2)]
    makers = [
        list,
        tuple,
        Batch,
        lambda items: dict(enumerate(items)),
        lambda items: dict(zip("abc", items, strict=False)),
        lambda items: dict(zip(map(np.str_, "abc"), items, strict=False)),
    ]
    for _ in range(60):
        nodes.append(chance.choice(makers)(chance.choices(nodes, k=chance.randrange(4))))
    value = chance.choices(nodes, k=40)
    before = sharing(value, {})
    assert sharing(sent(value), {}) == before == sharing(value, {})


def test_an_unusual_part_leaves_the_plain_data_around_it_in_one_record():
    shared = [1]
    value = [[{"id": [number]} for number in range(100)], {1: shared}, {2}, shared]
    assert len(ormsgpack.unpackb(ivalue.encode(value)[0][16:])[4]) == 4


def test_exponential_sharing_stays_small():
    value = [0]
    for _ in range(200):
        value = [value, value]
    frames = ivalue.encode(IValue(value))
    assert len(frames[0]) < 10_000
    left, right = ivalue.decode(frames).payload
    assert left is right


def test_a_long_key_that_many_dicts_share_is_sent_once():
    key = "k" * 100_000
    assert len(ivalue.dumps([{key: number} for number in range(100)])) < 110_000


def test_nesting_up_to_the_limit():
    value = 0
    for _ in range(1000):
        value = [value]
    arrived = sent(value)
    for _ in range(1000):
        (arrived,) = arrived
    assert arrived == 0
    with pytest.raises(ivalue.LimitError, match="depth"):
        ivalue.encode([[[value]]])


def test_a_cell_arrives_fresh_with_its_aliases():
    cell = Cell(np.ones(2))
    with cell.borrow():
        first, alias, other = sent([cell, Cell(1, alias_of=cell), Cell(2)])
    assert first.aliases(alias) and not first.aliases(other) and not first.aliases(cell)
    with cell.borrow_mut(), first.borrow_mut(), pytest.raises(ivalue.BorrowError):
        ivalue.encode(cell)


@pytest.mark.parametrize(
    "part",
    [
        object(),
        print,
        Batch,
        memoryview(b"a"),
        type("Mine", (dict,), {})(),
        collections.defaultdict(lambda: 0),
        np.ones(1).view(type("Mine", (np.ndarray,), {})),
        torch.nn.UninitializedParameter(),
        IValue.opaque(object()),
    ],
    ids=lambda part: type(part).__name__,
)
def test_anything_else_is_refused_with_its_path(part):
    with pytest.raises(UnsupportedValueError, match=r"cannot be sent.* at \['a'\]\[1\]\.inputs$"):
        ivalue.encode({"a": (0, Batch(part))})


def test_an_attribute_that_the_receiver_would_refuse_is_not_sent():
    state = collections.OrderedDict()
    state.keys = 1
    with pytest.raises(UnsupportedValueError, match=r"would hide a method at \[0\]"):
        ivalue.encode([state])


class Doubler(torch.nn.Module):
    def forward(self, x):
        return x * 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_script_module_is_not_sent_without_its_code(tmp_path):
    torch.jit.script(Doubler()).save(tmp_path / "doubler.pt")
    module = ivalue.load(tmp_path / "doubler.pt")
    with pytest.raises(UnsupportedValueError, match=r"holds no code.* at \['model'\]"):
        ivalue.encode({"model": module})
    assert sent(ivalue.to_plain(module))["training"] is True


def test_too_wide_an_integer_is_refused_with_its_path():
    with pytest.raises(ivalue.LimitError, match=r"integer_bits.* at \[1\]\[99\]"):
        ivalue.encode([0, [*range(99), 1 << 9000]])


@pytest.mark.parametrize("wrap", [list, tuple, Batch, lambda items: {1: items}])
def test_a_cycle_is_refused_with_its_path(wrap):
    value = {"a": []}
    value["a"].append(wrap([value]))
    with pytest.raises(UnsupportedValueError, match=r"contains itself at \['a'\]"):
        ivalue.encode(value)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"a": np.ones(1), "b": None}, "Dict[str, Optional[Tensor]]"),
        ([], list[int]),
        ((1, [2.0]), "(int, float[])"),
        ([1, "a"], "List[Union[int, str]]"),
        (IValue([1]), "List[Optional[int]]"),
        (Point(1, 2.0), Point),
        (Stack([]), Stack),
        (Color.RED, Color),
        (2.5, "Scalar"),
    ],
)
def test_an_expected_type_passes(value, expected):
    assert_same(sent(value, expect=expected), value)


@pytest.mark.parametrize(
    ("value", "expected", "problem"),
    [
        ({"a": [1, "2"]}, "Dict[str, List[int]]", r"expected int, got str '2' at \['a'\]\[1\]"),
        (1, float, "expected float, got int"),
        (True, int, "expected int, got bool"),
        ((1,), "List[int]", r"expected List\[int\], got tuple"),
        (None, "Tensor", "expected Tensor, got None"),
        ((1, 2.0), Point, "expected .*Point"),
        (IValue([], "List[int]"), "List[str]", r"expected List\[str\]"),
    ],
)
def test_another_type_is_refused(value, expected, problem):
    with pytest.raises(WireError, match=problem):
        sent(value, expect=expected)


@ivalue.register(name="wire.Deadline")
@dataclasses.dataclass
class Deadline:
    day: datetime.date | None


@pytest.mark.parametrize("day", [None, datetime.date(2020, 1, 2)])
def test_a_field_may_be_a_union_of_classes_without_a_type(day):
    assert sent(Deadline(day), expect=Deadline) == Deadline(day)


def test_the_collector_runs_again_after_a_large_value():
    value = [(number,) for number in range(5000)]
    assert with_frames(value, lambda frames: gc.isenabled())
    assert sent(value) == value
    with pytest.raises(UnsupportedValueError):
        ivalue.encode([*value, print])
    assert gc.isenabled()


def test_threads_encode_and_decode_at_once():
    def round_trips(number):
        value = {"plain": (number, np.full(3, number)), "other": {number: {number}}}
        for _ in range(50):
            assert_same([sent(value), sent(value["plain"])], [value, value["plain"]])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(round_trips, range(8)))
