import collections
import itertools
import pickle
import random
import struct
from importlib import import_module

import numpy as np
import pytest

import ivalue
from tests.files.making import archive_of, call, floats, group, literal, name, storage, tensor
from tests.processes import run_without_torch
from tests.values.test_keys import keys_along_one_path

DOUBLING = b"K\x00\x85" + b"2\x86" * 200  # a tuple of 2**200 leaves
MANY = b"](" + b"K\x01" * 20_000 + b"eq\x00"
COLLIDING = b"".join(literal(n * (2**61 - 1)) + b"N" for n in range(1, 5000))
OBJECTS = (
    call("numpy.dtype", "O8", False, True) + group(3, "|", None, None, None, -1, -1, 63) + b"b"
)
TWO_TABLES = literal({"_buffers": {}, "_modules": {}})
EMPTY_ARRAY = call("numpy.core.multiarray._reconstruct", name("numpy.ndarray"), (0,), "b")

PAST_A_LIMIT = {
    "deep lists": b"]" * 5000 + b"a" * 4999,
    "dicts that never close": b"}N" * 100_000,
    "deep tuples": b"N" + b"\x85" * 200_000,
    "deep tuples that are all listed": b"Nq\x00(" + b"h\x00\x85q\x00" * 200_000 + b"l",
    "deep foreign calls": name("a.b") + b")R" * 5000,
    "deep key": b"})" + b"\x85" * 200_000 + b"Ns",
    "deep deques": name("collections.deque") + b"q\x00" + b"h\x00)R" * 5000 + b"a" * 4999,
    "deep default dicts that are all listed": name("collections.defaultdict")
    + b"q\x00Nq\x01("
    + b"h\x00)RNh\x01sq\x01" * 5000
    + b"l",
    "deep object arrays": (EMPTY_ARRAY + b"(K\x01K\x01\x85" + OBJECTS + b"\x89]") * 1100
    + b"N"
    + b"atb" * 1100,
    "exponential key": b"}" + DOUBLING + b"Ns",
    "exponential member": call("builtins.frozenset", group(DOUBLING)),
    "colliding keys": b"}(" + COLLIDING + b"u",
    "colliding keys beside an array": literal(np.ones(1))
    + b"q\x00}("
    + b"".join(group(b"h\x00", n * (2**61 - 1)) + b"N" for n in range(5000))
    + b"u",
    "copies of one list": MANY + name("torch.Size") + b"q\x01" + b"h\x01h\x00\x85R" * 1000,
    "copies of one text": literal("x" * 100_000)
    + b"q\x00"
    + call("_codecs.encode", b"h\x00", "latin1") * 1000,
    "calls on one long tuple": b"("
    + b"N" * 20_000
    + b"tq\x00"
    + (name("builtins.int") + b"h\x00R") * 1000,
    "one state for many objects": literal(dict.fromkeys(range(9000)))
    + b"q\x00"
    + (name("a.b") + b")\x81h\x00b") * 100,
    "one table for many modules": literal(dict.fromkeys(range(9000)))
    + b"q\x00("
    + (name("a.b") + b")\x81" + TWO_TABLES + literal("_parameters") + b"h\x00sb") * 100
    + b"l",
    "wide integer": literal(1 << 100_000),
    "long digits": b"L" + b"9" * 100_000 + b"\n",
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_pickle_past_a_limit_is_refused(case):
    with pytest.raises(ivalue.LimitError):
        ivalue.load(archive_of(PAST_A_LIMIT[case]))


def test_many_shallow_nests_of_deques_are_no_deep_one():
    value = [collections.deque([collections.deque([n])]) for n in range(3000)]
    assert ivalue.load(pickle.dumps(value)) == value


@pytest.mark.parametrize(("count", "link"), [(1000, lambda x: (x,)), (5000, lambda x: [x])])
def test_a_chain_whose_links_are_listed_loads_if_python_can_bear_it(count, link):
    links = list(itertools.accumulate(range(count + 1), lambda last, _: link(last)))[1:]
    found = ivalue.load(pickle.dumps([links, [(n,) for n in range(2000)]]))[0]
    assert all(found[at][0] is found[at - 1] for at in range(1, count))


def test_keys_that_pass_through_the_same_slots_are_refused():
    entries = b"".join(literal(key) + b"N" for key in keys_along_one_path(15, 1))
    with ivalue.limits.override(repeats=0), pytest.raises(ivalue.LimitError, match="repeats"):
        ivalue.load(archive_of(b"}(" + entries + b"u"))


def test_limits_can_be_changed():
    data = archive_of(PAST_A_LIMIT["deep lists"])
    with ivalue.limits.override(depth=6000):
        assert type(ivalue.load(data)) is list
    with ivalue.limits.override(header_bytes=100), pytest.raises(ivalue.LimitError, match="header"):
        ivalue.load(pickle.dumps(list(range(1000))))


def test_heavy_sharing_and_huge_expansion_cost_nothing():
    shared, expanded = ivalue.load(
        archive_of(group(DOUBLING, tensor(1, 0, (2**40,), (0,))), floats(7))
    )
    assert shared[0] is shared[1] and expanded[2**39] == 7


def random_state(position):
    state = {
        "bit_generator": "MT19937",
        "state": {"key": np.zeros(624, np.uint32), "pos": position},
    }
    return call("numpy.random._pickle.__bit_generator_ctor", "MT19937") + literal(state) + b"b"


WHOLE = tensor(2, 0, (2,), (1,))
DAMAGED = {
    "huge memo index": b"Nr" + struct.pack("<I", 2**31 - 1),
    "unset memo index": b"Nq\x05h\x02",
    "memoize after a gap": b"Nq\x05\x94",
    "huge text": b"X\xff\xff\xff\x7f",
    "huge bytearray": b"\x96" + struct.pack("<Q", 2**40),
    "bytearray of a size": call("builtins.bytearray", 2**40),
    "frame that splits an instruction": b"\x95" + struct.pack("<Q", 1) + b"K\x01",
    "empty stack": b"R",
    "unknown instruction": b"\xff",
    "huge storage": tensor(2**50, 0, (2,), (1,)),
    "view past the end": tensor(2, 1, (2,), (1,)),
    "negative stride": tensor(2, 1, (2,), (-1,)),
    "stride that overflows": tensor(2, 0, (5,), (2**62,)),
    "stride that is a NumPy integer": tensor(2, 0, (5,), (np.int64(2**62),)),
    "tensor of no storage": call(
        "torch._utils._rebuild_tensor_v2", [1], 0, (1,), (1,), False, None
    ),
    **{
        f"{cls.__name__} as a tensor": call(
            "torch._utils._rebuild_parameter", np.ones((1, 1)).view(cls), False, None
        )
        for cls in (np.matrix, np.ma.MaskedArray)
    },
    "state of a tensor": WHOLE + group(storage(2), 0, (9,), (1,)) + b"b",
    "state of a class": name("collections.OrderedDict") + literal({"a": 1}) + b"b",
    "state of a constant": name("torch.float32") + literal({"itemsize": 1}) + b"b",
    "second state of an array": literal(np.zeros(2)) + group(1, (0,), OBJECTS, False, []) + b"b",
    "state of a dtype": literal(np.dtype("i8"))
    + group(3, "<", None, None, None, -1, -1, 63)
    + b"b",
    "objects from bytes": EMPTY_ARRAY + group(1, (1,), OBJECTS, False, literal(b"\1" * 8)) + b"b",
    "too few objects": EMPTY_ARRAY + group(1, (9,), OBJECTS, False, [1]) + b"b",
    "position outside the pool": random_state(10**6),
    "hidden method": call("collections.OrderedDict") + literal({"items": 1}) + b"b",
    "raw memory": call("argparse.Namespace") + literal({"__array_interface__": {}}) + b"b",
    "items of a tensor": WHOLE + b"K\x00K\x01s",
    "list as a key": b"}]Ns",
    "impossible date": call("datetime.date", literal(b"\x07\xe4\x01\xff")),
    "huge fraction": call("fractions.Fraction", "1e999999999"),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_a_damaged_pickle_is_refused(case):
    for tensors in "numpy", "torch":
        with pytest.raises(ivalue.FormatError):
            ivalue.load(archive_of(DAMAGED[case], floats(1, 2)), tensors=tensors)


def test_nothing_that_a_file_names_is_imported_or_run(tmp_path):
    hidden = call(
        "torch.storage._load_from_bytes", literal(b"\x80\x02" + call("os.system", "true") + b".")
    )
    body = group(
        call("os.system", "true"), name("this.s"), b"(Vtrue\nisubprocess\ncall\n", b"\x82\x01"
    )
    (tmp_path / "a.pt").write_bytes(archive_of(body))
    (tmp_path / "b.pt").write_bytes(archive_of(hidden))
    code = """
import ivalue, ivalue.api.loading
events = []
sys.addaudithook(lambda event, arguments: events.append((event, arguments[:1])))
found = ivalue.load(sys.argv[1])
assert [part.name for part in found[:3]] == ["os.system", "this.s", "subprocess.call"]
assert [seen for seen in events if seen[0] not in ("builtins.id", "gc.get_referents")] == [
    ("open", (sys.argv[1],))
], events
"""
    run_without_torch(code, tmp_path / "a.pt")
    with pytest.raises(ivalue.FormatError, match="magic number"):
        ivalue.load(tmp_path / "b.pt")


@pytest.mark.parametrize(
    "target", ["pickles", "zip_files", "legacy_files", "tar_files", "safetensors_files"]
)
def test_mutated_seeds_load_or_are_refused(target):
    module, chance, refused = import_module(f"fuzz.{target}"), random.Random(0), 0
    seeds = list(module.seeds())
    for seed in seeds:
        module.check(seed)
    for _ in range(400):
        data = bytearray(chance.choice(seeds))
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.choice([chance.randrange(256), *data[:64]])
        try:
            module.check(bytes(data))
        except ivalue.Error:
            refused += 1
    assert 0 < refused < 400
