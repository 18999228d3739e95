"""IValue itself: kinds, accessors, equality, aliasing, copies and text."""

import argparse
import concurrent.futures
import copy
import enum
import gc
import math
import pickle
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch

import ivalue
from ivalue import IValue, Kind

Pair = namedtuple("Pair", "left right")


class Color(enum.Enum):
    RED = 1
    BLUE = 2


CASES = {
    Kind.NONE: [None],
    Kind.TENSOR: [
        np.zeros((2, 3), np.float32),
        np.array(1.5),
        torch.ones(2),
        torch.nn.Parameter(torch.ones(1)),
        torch.eye(2).to_sparse(),
        ivalue.MetaTensor(ivalue.DType.int8, (2,), (1,)),
        ivalue.UNDEFINED,
    ],
    Kind.STORAGE: [ivalue.Storage(np.zeros(4)), torch.ones(2).untyped_storage()],
    Kind.DOUBLE: [1.5, math.nan, -0.0],
    Kind.COMPLEX: [1 - 2j],
    Kind.INT: [3, -(2**63)],
    Kind.BOOL: [True],
    Kind.STRING: ["é"],
    Kind.BLOB: [b"\0"],
    Kind.TUPLE: [(), (1, "a"), Pair(1, [2]), torch.Size([2])],
    Kind.LIST: [[], [1, 2], [np.ones(1), torch.ones(1)], [1, "a"]],
    Kind.DICT: [{}, OrderedDict(a=1), ivalue.IdentityDict([(np.ones(1), 2)])],
    Kind.DEVICE: [ivalue.Device("cuda:1"), torch.device("cpu")],
    Kind.STREAM: [ivalue.Stream("cuda", 3), torch.Stream(device="cpu")],
    Kind.GENERATOR: [np.random.default_rng(0), torch.Generator()],
    Kind.FUTURE: [concurrent.futures.Future()],
    Kind.ENUM: [Color.RED, ivalue.EnumValue(ivalue.to_type(Color), "RED", 1)],
    Kind.OBJECT: [ivalue.Object("__torch__.Thing", {"x": 1})],
    Kind.CAPSULE: [ivalue.Capsule(print)],
    Kind.OPAQUE: [{1}, 2**80, argparse.Namespace(), ivalue.Foreign("a.B"), np.array(["text"])],
}


@pytest.mark.parametrize("kind", Kind)
def test_every_kind_comes_back_as_the_same_object(kind):
    for payload in CASES[kind]:
        value = IValue(payload)
        assert value.kind is kind
        assert value.to_python() is payload
        assert getattr(value, f"to_{kind.name.lower()}")() is payload
        assert IValue(payload, value.type).to(value.type) is payload
        assert repr(value) and str(value)
        for other in Kind:
            assert getattr(value, f"is_{other.name.lower()}")() == (other is kind)
            if other is not kind:
                with pytest.raises(
                    ivalue.KindError, match=f"expected {other.name}, got {kind.name}"
                ):
                    getattr(value, f"to_{other.name.lower()}")()


@pytest.mark.parametrize(
    ("name", "items"), [("int", [1]), ("double", [1.0]), ("bool", [True]), ("tensor", [np.ones(1)])]
)
def test_typed_lists(name, items):
    assert getattr(IValue(items), f"to_{name}_list")() is items
    assert not getattr(IValue(["a"]), f"is_{name}_list")()
    with pytest.raises(ivalue.KindError):
        getattr(IValue([1, 1.0]), f"to_{name}_list")()


def test_accessors_never_coerce():
    items = [1, 2]
    assert IValue(items).to(list[int]) is IValue(items).to(list) is items
    assert IValue([]).to(list[int]) == []
    assert IValue(2).to(int | None) == IValue(2).to_scalar() == 2
    for value, wanted in [
        (1, float),
        (True, int),
        (None, "Tensor"),
        (items, "float[]"),
        ((1,), list),
    ]:
        with pytest.raises(ivalue.KindError):
            IValue(value).to(wanted)


def test_a_box_is_immutable_and_matches():
    value = IValue([1])
    for name in ("type", "kind", "payload", "other"):
        with pytest.raises(AttributeError):
            setattr(value, name, None)
    match value:
        case IValue(ivalue.types.model.ListType(item), [first], kind=Kind.LIST):
            assert (str(item), first) == ("int", 1)
        case _:
            pytest.fail("no match")


@pytest.mark.parametrize(
    ("left", "right", "equal"),
    [
        (1, 1, True),
        (1, 1.0, False),
        (1, True, False),
        (math.nan, math.nan, False),
        ((1, "a"), Pair(1, "a"), True),
        ((1,), (True,), False),
        ([1, "a"], [1.0, "a"], False),
        ([[1], [2]], [[1], [2]], True),
        (IValue([], "int[]"), IValue([], "str[]"), False),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, True),
        ({1: 0, "a": 0}, {True: 0, "a": 0}, False),
        (ivalue.Device("cuda:1"), torch.device("cuda", 1), True),
        (ivalue.Stream("cpu", 1), ivalue.Stream("cpu", 2), False),
        (Color.RED, Color.BLUE, False),
        (Color.RED, CASES[Kind.ENUM][1], True),
        (Color.RED, 1, False),
        (np.ones(1), torch.ones(1), True),
        ([np.ones(1)], [np.zeros(1)], False),
        (ivalue.Object("a.B"), ivalue.Object("a.B"), False),
        (ivalue.UNDEFINED, None, False),
    ],
)
def test_equality(left, right, equal):
    assert (IValue(left) == IValue(right)) is equal
    assert (IValue(right) != IValue(left)) is not equal


def test_a_list_equals_itself_with_nan_and_a_tuple_does_not():
    items, pair = [math.nan], (math.nan,)
    assert IValue(items) == IValue(items)
    assert IValue(items) != IValue(list(items))
    assert IValue(pair) != IValue(pair)


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_tensors_compare_elementwise(make):
    left, right = IValue(make([1, 2])), IValue(make([1, 3]))
    assert left.equals(right).tolist() == [True, False]
    with pytest.raises(ivalue.KindError, match="ambiguous"):
        bool(left == right)
    assert IValue([left]) == IValue([left])  # items are tried by identity first


def test_hashing():
    tensor = np.ones(2)
    assert (hash(IValue(None)), hash(IValue(7)), hash(IValue(True))) == (0, 7, 1)
    assert hash(IValue((1, ("a", tensor)))) == hash(IValue((1, ("a", tensor))))
    assert hash(IValue(ivalue.Device("cpu"))) == hash(IValue(torch.device("cpu")))
    assert len({IValue(1), IValue(1.0), IValue(True), IValue(1)}) == 3
    for unhashable in ([1], {}, 1j, Color.RED, ([1],), ivalue.Object("a.B")):
        with pytest.raises(TypeError, match="not hashable"):
            hash(IValue(unhashable))


def test_identity():
    items, undefined = [1], IValue.undefined_tensor()
    assert IValue(items).is_same(IValue(items))
    assert not IValue(items).is_same(IValue([1]))
    assert IValue(10**10).is_same(IValue(int("1" + "0" * 10)))
    assert not IValue(math.nan).is_same(IValue(math.nan))
    assert undefined.is_same(IValue(None))
    assert undefined.is_alias_of(IValue(None, "Tensor"))
    assert undefined.use_count() == 0
    assert [IValue(x).is_handle() for x in (1, None, "a", items)] == [False, False, True, True]


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_tensors_alias_by_storage(make):
    whole = make(6)
    head, tail, other = IValue(whole[:2]), IValue(whole[4:]), IValue(make(6))
    assert head.is_alias_of(tail)
    assert head.alias_key() == tail.alias_key() != other.alias_key()
    assert not head.is_alias_of(other)
    assert not IValue(make(0)).is_alias_of(IValue(make(0)))


def test_aliases_across_libraries_and_hidden_bases():
    array, tensor = np.zeros(6), torch.zeros(6)
    assert IValue(array).is_alias_of(IValue(np.lib.stride_tricks.as_strided(array[2:], (2,))))
    assert IValue(array).is_alias_of(IValue(torch.from_numpy(array)[3:]))
    assert IValue(tensor).is_alias_of(IValue(tensor[2:].numpy()))
    sparse = torch.eye(2).to_sparse()
    assert IValue(sparse).is_alias_of(IValue(sparse._values()))
    mapped = memoryview(bytearray(16))
    assert not IValue(np.frombuffer(mapped[:8])).is_alias_of(IValue(np.frombuffer(mapped[8:])))


def test_inline_values_never_alias():
    one = IValue(1)
    assert not one.is_alias_of(one)
    assert one.alias_key() != IValue(1).alias_key()


def test_overlap():
    tensor, shared = np.zeros(4), [1]
    nested = IValue({"a": (ivalue.Object("a.B", {"w": tensor[1:]}), ivalue.Device("cpu"))})
    assert nested.overlaps(IValue([tensor]))
    assert IValue((shared,)).overlaps(IValue([shared]))
    assert not nested.overlaps(IValue([tensor.copy(), (), "a"]))
    assert not IValue([(), "a"]).overlaps(IValue([(), "a"]))


def test_use_count():
    value = IValue([1])
    assert value.use_count() == 0
    holders = [value.payload, value.payload]
    assert value.use_count() == len(holders)
    assert IValue(3).use_count() == 1


def test_weak_values():
    tensor, box = np.ones(1), IValue([1])
    weak = [IValue(tensor).weak(), box.weak(), IValue(3).weak()]
    assert weak[0].lock().to_tensor() is tensor
    assert weak[1].lock() is box
    del tensor, box
    gc.collect()
    assert [each.lock() for each in weak] == [None, None, IValue(3)]
    assert weak[0].use_count() == 0


@pytest.mark.parametrize("make", [np.arange, torch.arange])
def test_deep_copy_keeps_repeats_and_parts_views(make):
    tensor, items = make(4), [1]
    original = IValue(
        (tensor, tensor, tensor[1:], items, Pair(items, argparse.Namespace(t=tensor)))
    )
    copied = copy.deepcopy(original)
    first, second, view, new_items, pair = copied.payload
    assert copied.type is original.type
    assert not copied.overlaps(original)
    assert first is second is pair.right.t
    assert pair.left is new_items
    assert view.tolist() == [1, 2, 3]
    assert not IValue(view).is_alias_of(IValue(first))
    assert copy.copy(original).payload is original.payload


def test_deep_copy_of_cycles_and_shared_memo():
    items = []
    items.append((items,))
    box, plain = copy.deepcopy([IValue(items), items])
    assert box.payload is plain is plain[0][0] is not items


def test_a_capsule_cannot_be_copied():
    with pytest.raises(ivalue.KindError, match=r"Capsule cannot be copied at \[0\]"):
        copy.deepcopy(IValue([ivalue.Capsule(1)]))


def test_pickle_keeps_the_type():
    value = pickle.loads(pickle.dumps(IValue({"a": []}, "Dict(str, Tensor?[])")))
    assert (str(value.type), value.payload) == ("Dict[str, List[Optional[Tensor]]]", {"a": []})


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "None"),
        (1.0, "1."),
        (0.1, "0.10000000000000001"),
        (1e10, "10000000000"),
        (1 - 2.5j, "1.-2.5j"),
        ('a"\n\x1b', r'"a\"\n\033"'),
        (ivalue.Device("cuda:1"), 'torch.device("cuda:1")'),
        ((1,), "(1,)"),
        ({"a": [1]}, '{"a": [1]}'),
        (IValue([], "int[]"), "annotate(List[int], [])"),
        (IValue({}, "Dict(str, int)"), "annotate(Dict[str, int],{})"),
        ([1, None], "annotate(List[Optional[int]], [1, None])"),
        (torch.Generator().manual_seed(5), 'torch.Generator(device="cpu", seed=5)'),
        (np.zeros((2, 3), np.float32), "<Tensor float32[2, 3]>"),
    ],
)
def test_repr(value, text):
    assert repr(IValue(value)) == text


def test_heavy_sharing_and_depth_stay_cheap():
    shared = (1,)
    for _ in range(200):
        shared = (shared, shared)
    value = IValue(shared)
    assert value == copy.deepcopy(value)
    assert hash(value) == hash(copy.deepcopy(value))
    assert len(repr(value)) < 200_000
    assert value.overlaps(value)
    deep = []
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(ivalue.LimitError, match="depth=1000"):
        IValue(deep)


@pytest.mark.parametrize("count", [1, 20])
def test_plain_items_compare_by_kind_and_value(count):
    def box(*last):
        return IValue([None] * count + list(last), "Any[]")

    assert box(1, "a") == box(1, "a") and box(1) != box(2)
    assert box(1) != box(True) and box(1) != box(1.0) and box(math.nan) != box(math.nan)
    assert IValue({"a": 1, "b": 2}) == IValue({"b": 2, "a": 1}) != IValue({"a": 2, "b": 1})
    assert IValue({"a": [1]}) == IValue({"a": [1]}) != IValue({"b": [1]})
