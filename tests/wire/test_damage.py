"""A damaged or hostile message gets a quick error that names the cause."""

import contextlib
import itertools
import random
import sys
import zlib

import numpy as np
import ormsgpack
import pytest

import ivalue
from ivalue import LimitError, UsageError, WireError, limits
from ivalue.wire import array_reading
from ivalue.wire.header import write_header
from tests.wire.messages import batched, message, record, tensor
from tests.wire.samples import assert_same, samples


@pytest.fixture
def frames():
    large = np.random.default_rng(0).random((3, 10_000))
    return ivalue.encode([large[0], large[1], large[2, 1:], np.ones(2)])


def test_a_message_written_from_the_specification():
    pool = bytes(range(8)).ljust(16, b"\0") + np.float32([1, 2, 3, 4]).tobytes()
    frames = message(
        ["tuple", tensor(0), tensor(1)],
        ["value", {"pair": record(0)}],
        arrays=[["numpy.float32", [2, 2]], ["numpy.uint8", [3], 0, 1, [-2]]],
        blocks=[8],
        buffers=[pool],
    )
    expected = {"pair": (np.float32([[1, 2], [3, 4]]), np.uint8([5, 3, 1]))}
    assert_same(ivalue.decode(frames), expected)


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda f: [], "a frame is missing"),
        (lambda f: f[:-1], "a frame is missing: expected 5 frames, got 4"),
        (lambda f: f[1:], "expected the header of a message"),
        (lambda f: [*f, b""], "there is an extra frame"),
        (lambda f: [f[0], f[1][:-1], *f[2:]], "too short: expected 80000 bytes in frame 1"),
        (lambda f: [*f[:-1], f[-1] + b"x"], "too long"),
        (lambda f: [f[0][:-1], *f[1:]], "the header is short"),
        (lambda f: [f[0] + b"x", *f[1:]], "the header is too long"),
        (lambda f: [f[1], f[0], *f[2:]], "out of order"),
        (lambda f: [f[0], f[3], f[2], f[1], f[4]], "out of order"),
        (lambda f: [f[0], f[2], f[1], *f[3:]], "out of order: frame 1 holds frame 2"),
        (lambda f: [f[0], f[1], f[1], *f[3:]], "out of order: frame 2 holds frame 1"),
    ],
)
def test_wrong_frames(frames, damage, problem):
    with pytest.raises(WireError, match=problem):
        ivalue.decode(damage(frames))


@pytest.mark.parametrize("seed", range(10))
def test_any_order_of_sparse_frames_is_refused_or_makes_no_difference(seed):
    chance = np.random.default_rng(seed)
    masks = np.zeros((4, 200_000), np.uint8)
    masks[:, chance.choice(200_000, 3)] = chance.integers(2, size=(4, 3))
    header, *buffers = ivalue.encode(list(masks))
    for order in map(list, itertools.permutations(range(4))):
        frames = [header, *(buffers[at] for at in order)]
        if np.array_equal(masks[order], masks):
            assert np.array_equal(ivalue.decode(frames), masks)
        else:
            with pytest.raises(WireError, match="out of order"):
                ivalue.decode(frames)


def test_marks_are_as_specified():
    masks = np.zeros((3, 70_000), np.uint8)
    masks[1, -1] = 1
    opening, last = [0, zlib.crc32(bytes(256))], [2, zlib.crc32(masks[1, 65_536:])]
    marks = ormsgpack.unpackb(ivalue.encode(list(masks))[0][16:])[1]
    assert marks == [[opening], [opening, last], [opening]]


def test_a_change_to_a_shared_tensor_is_not_taken_for_a_swap():
    tensors = [np.zeros(10_000), np.ones(10_000)]
    frames = ivalue.encode(tensors)
    tensors[0][:] = 5
    assert ivalue.decode(frames)[0][0] == 5


@pytest.mark.parametrize("views", [[], [np.eye(2, 3).T]])
def test_a_layout_that_was_read_before_changes_no_result(views):
    def outcome(frames, **options):
        try:
            return repr(ivalue.decode(frames, **options))
        except ivalue.Error as error:
            return str(error)

    header, pool = ivalue.encode([np.ones(3), np.ones((2, 2), np.int8), 2, *views])
    cases = [([header, pool], "torch"), ([header, pool[::-1]], None), ([header, pool[:-1]], None)]
    for at, bit in itertools.product(range(16, len(header)), (1, 128)):
        cases.append(([header[:at] + bytes([header[at] ^ bit]) + header[at + 1 :], pool], None))
    for frames, library in cases:
        array_reading._layouts.clear()
        expected = outcome(frames, tensors=library)
        for _ in range(array_reading._READS_PER_LAYOUT):
            first, *_ = ivalue.decode([header, pool])
        assert array_reading._layouts and first.flags.owndata
        assert outcome(frames, tensors=library) == expected


@pytest.mark.parametrize("field", [1, 4])
def test_floats_in_a_damaged_view_do_not_spoil_later_messages(field):
    view = np.eye(3, 41 + field).T
    header, pool = ivalue.encode(view)
    tables = ormsgpack.unpackb(header[16:])
    tables[3][0][field] = [*map(float, tables[3][0][field])]
    with pytest.raises(ivalue.Error, match="float"):
        ivalue.decode([write_header(tables), pool])
    assert np.array_equal(ivalue.decode([header, pool]), view)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_messages_of_one_layout_share_no_memory(library):
    messages = [ivalue.dumps([np.full(3, n), np.array(n), np.ones(0)]) for n in range(20)]
    arrived = [ivalue.loads(data, tensors=library) for data in messages]
    for n, tensors in enumerate(arrived):
        assert [each.tolist() for each in tensors] == [[n] * 3, n, []]


def test_bytes_of_the_wrong_length():
    data = ivalue.dumps(np.ones(2))
    with pytest.raises(WireError, match="cut short"):
        ivalue.loads(data[:-1])
    with pytest.raises(WireError, match="followed by other bytes"):
        ivalue.loads(data + data)


def test_wrong_arguments(frames):
    for wrong in b"bytes", None, ["text"]:
        with pytest.raises(UsageError):
            ivalue.decode(wrong)
    with pytest.raises(UsageError, match="tensors="):
        ivalue.decode(frames, tensors="jax")


def test_a_newer_version():
    with pytest.raises(WireError, match="format version 2, and this release reads version 1"):
        ivalue.decode(message(["value", 1], version=2))


@pytest.mark.parametrize("tag", ["instance", "dataclass", "member"])
def test_an_unknown_class_is_named_and_never_imported(tag):
    fields = {"instance": [None], "dataclass": [], "member": ["A", None]}[tag]
    with pytest.raises(WireError, match=r"'this\.Thing', which is not registered"):
        ivalue.decode(message([tag, "this.Thing", *fields]))
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("records", "problem"),
    [
        ([], "damaged"),
        ([["exec", "x"]], "no known tag"),
        ([["value", record(0)]], "refers to nothing that comes before it"),
        ([["value", tensor(0)]], "refers to nothing"),
        ([["complex", 1.0]], "expected 2 fields in a complex, got 1"),
        ([["range", 1, "2", 3]], "field 2 of a range cannot be str '2'"),
        ([["dict", 1]], "each followed by a value"),
        ([["tuples", 0, []]], "0 items do not make tuples of 0"),
        ([["tuples", 2, [1, 2, 3]]], "3 items do not make tuples of 2"),
        ([["tuples", 2**40, []]], "do not make tuples"),
        ([["tuples", 1, [0]], ["value", batched(1)]], "refers to nothing"),
        ([["range", 1, 2, 0]], "damaged in record 0"),
        ([["dict", [], 1]], "unhashable"),
        ([["set", []]], "unhashable"),
        ([["class", "eval"]], "built-in class"),
        ([["zone", "../../etc/passwd"]], "no time zone"),
        ([["ordered_dict", {"items": 1}]], "would hide a method"),
        ([["namespace", "__array_interface__", {}]], "would hide a method"),
        ([["dataclass", "wire.Batch", "__array_interface__", {}]], "no field"),
        ([["default_dict", "print"]], "factory"),
        ([["type", "List[int]"], ["ivalue", record(0), [1, "a"]]], r"got str 'a' at \[1\]"),
        ([["type", "Any"], ["ivalue", record(0), 1]], "no value has exactly the type"),
        ([["object", "__torch__.torch.classes.wire.Stack"]], "expected the state"),
        ([["instance", "wire.Color", [1]]], "another sort of class"),
        ([["instance", "__torch__.torch.classes.wire.Stack", [1]]], "expected Tensor"),
        ([["numpy_dtype", "|O"], ["structured_array", record(0), [-1]]], "expected a shape"),
        ([["bit_generator", {"bit_generator": "MT19937", "state": {"pos": 10**6}}, None]], "pos"),
    ],
)
def test_malformed_records(records, problem):
    with pytest.raises(ivalue.Error, match=problem):
        ivalue.decode(message(*records))


@pytest.mark.parametrize(
    "entry",
    [
        ["numpy.float32", [5]],
        ["numpy.float32", [2**62, 2**62]],
        ["numpy.uint8", [2**63 - 1]],
        ["numpy.object", [2]],
        ["numpy.uint8", [16], 0, 1, [1]],
        ["numpy.uint8", [2], 0, -1, [1]],
        ["numpy.uint8", [3], 0, 0, [2**63 - 1]],
        ["numpy.uint8", [2], 0, 0, [-16]],
        ["numpy.uint8", [1], 7, 0, [1]],
    ],
)
def test_no_tensor_reaches_outside_its_bytes(entry):
    blocks = [16] if len(entry) > 2 else []
    frames = message(["value", tensor(0)], arrays=[entry], blocks=blocks, buffers=[bytes(16)])
    with pytest.raises((WireError, ivalue.FormatError)):
        ivalue.decode(frames)


@pytest.mark.parametrize(
    "user",
    [
        ["sparse", False, "sparse_coo", [1], False, record(0), tensor(2)],
        ["storage", None, "cpu", record(0)],
        ["numpy_scalar", record(0)],
    ],
    ids=lambda user: user[0],
)
def test_a_mask_hides_no_element_from_a_check(user):
    arrays = [["raw.int64", [1, 2]], ["raw.bool", [1, 2]], ["raw.float64", [2]]]
    pool = np.int64([0, 99]).tobytes() + b"\0\1".ljust(32, b"\0")
    masked = ["masked_array", tensor(0), tensor(1), None, False]
    with pytest.raises(ivalue.Error, match=r"plain array|ind(ex|ices)"):
        ivalue.decode(message(masked, user, arrays=arrays, buffers=[pool]))


def test_a_mark_cannot_have_a_frame_read_again_and_again():
    header, *buffers = message(["value", 0], blocks=[None], buffers=[bytes(1 << 16)])
    tables = ormsgpack.unpackb(header[16:])
    tables[1] = [[[1, zlib.crc32(buffers[0])]] * 1000]
    with pytest.raises(WireError, match="more pieces"):
        ivalue.decode([write_header(tables), *buffers])


def test_bytes_never_become_pointers():
    records = ["numpy_dtype", "|O"], ["array", False, record(0), tensor(0)]
    with pytest.raises(WireError, match="plain data"):
        ivalue.decode(message(*records, arrays=[["raw.uint8", [2, 8]]], buffers=[b"A" * 16]))


def doubled(tag, times):
    return [[tag, 0], *([tag, record(at), record(at)] for at in range(times))]


def hostile_messages():
    expanded = {
        "arrays": [["raw.uint8", [2**40], 0, 0, [0]]],
        "blocks": [1],
        "buffers": [bytes(16)],
    }
    colliding = [["int", (n * (2**61 - 1)).to_bytes(12, "big")] for n in range(9, 3000)]
    dtypes = [
        ["structured_dtype", 1, False, "a", record(n), 0, "b", record(n), 0] for n in range(50)
    ]
    types = [["type", f"List[Union[int, __torch__.C{n}]]"] for n in range(300)]
    boxes = [["ivalue", record(n), record(300)] for n in range(300)]
    return {
        "deep records": message(["list"], *(["list", record(at)] for at in range(100_000))),
        "deep arrays": message(b"\x92\xa5value" + b"\x91" * 1010 + b"\x00"),
        "deep batches": message(
            ["tuples", 1, [0]], *(["tuples", 1, [batched(at)]] for at in range(2000))
        ),
        "copied batch": message(["value", [0] * 20_000], *[["tuples", 1, record(0)]] * 200),
        "shared key": message(*doubled("tuple", 100), ["set", record(100)]),
        "colliding keys": message(*colliding, ["set", *map(record, range(len(colliding)))]),
        "wide integer": message(["int", b"\x01" * 2000]),
        "expanded bytes": message(["bytes", tensor(0)], **expanded),
        "huge table": message(["numpy_dtype", "|O"], ["object_array", record(0), [2**40]]),
        "shared dtype": message(["numpy_dtype", "uint8"], *dtypes),
        "copied text": message(["value", "a/" * 50_000], *[["path", record(0), False, True]] * 99),
        "rechecked list": message(*types, ["value", [0] * 20_000], *boxes),
    }


@pytest.mark.parametrize("frames", [pytest.param(m, id=n) for n, m in hostile_messages().items()])
def test_a_small_message_cannot_ask_for_much_work(frames):
    with pytest.raises(LimitError):
        ivalue.decode(frames)


def test_the_limits_can_be_changed():
    data = ivalue.dumps({"a": [([[[1]]],)]})
    with limits.override(depth=6):
        assert ivalue.loads(data) == {"a": [([[[1]]],)]}
    with limits.override(depth=3), pytest.raises(LimitError, match="depth=3"):
        ivalue.loads(data)
    with limits.override(header_bytes=10), pytest.raises(LimitError, match="header_bytes"):
        ivalue.loads(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", samples())
def test_cuts_and_flipped_bits_raise_only_our_errors(name):
    data, chance = ivalue.dumps(samples()[name]), random.Random(name)
    for _ in range(10):
        with pytest.raises(WireError):
            ivalue.loads(data[: chance.randrange(len(data))])
    for _ in range(60):
        damaged = bytearray(data)
        damaged[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        with contextlib.suppress(ivalue.Error):
            ivalue.loads(damaged, tensors=chance.choice([None, "torch"]))


def with_wrong_fields(frames, chance):
    """Return the message with a few fields replaced by others, or by extreme values."""
    _, _, blocks, arrays, packed = ormsgpack.unpackb(frames[0][16:])
    records = [ormsgpack.unpackb(each, ext_hook=ormsgpack.Ext) for each in packed]
    extremes = [None, True, 0, -1, 1, 2**63 - 1, 1.5, "", b"", [], [0], [-1], [2**40, 2**40], {}]
    for _ in range(chance.randint(1, 3)):
        row, other = chance.choice(records + arrays), chance.choice(records + arrays)
        earlier = record(chance.randrange(len(records))), tensor(chance.randrange(len(arrays) + 1))
        choices = [chance.choice(extremes), chance.choice(other), *earlier]
        row[chance.randrange(len(row))] = chance.choice(choices)
    return message(*records, arrays=arrays, blocks=blocks, buffers=frames[1:])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", samples())
def test_wrong_fields_raise_only_our_errors(name):
    frames, chance = ivalue.encode(samples()[name]), random.Random(name)
    for _ in range(40):
        with contextlib.suppress(ivalue.Error):
            damaged = with_wrong_fields(frames, chance)
            ivalue.dumps(ivalue.decode(damaged, tensors=chance.choice([None, "torch"])))
