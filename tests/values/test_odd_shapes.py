"""Cycles, heavy sharing, and the states that a damaged file can give a foreign object."""

import copy
import enum
from collections import OrderedDict

import numpy as np
import pytest
import torch

import ivalue
from ivalue import Foreign, IdentityDict, IValue
from ivalue.tensors.bridge import is_torch_instance, to_numpy

X = np.ones(2, np.float32)


def nested(depth, wrap, inner=1):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


@pytest.mark.parametrize("type", [None, "Any", "Union[int, List[Any]]"])
def test_the_converted_copy_of_a_cycle_contains_itself(type):
    ring = [np.int32(1)]
    ring.append(ring)
    payload = IValue(ring, type).payload
    assert payload[1] is payload and payload[0].__class__ is int


@pytest.mark.parametrize("item", ["Any", "Union[str, List[int]]", "Any?", "AnyListType"])
def test_a_shared_item_converts_once(item):
    shared = [np.int32(1)]
    first, second = IValue([shared, shared], f"List[{item}]").payload
    assert first is second and first[0].__class__ is int


def test_a_box_keeps_only_a_type_that_fits():
    assert str(IValue(IValue([], "str[]"), "int[]?").type) == "List[int]"
    assert str(IValue(IValue([], "int[]"), "Union[List[str], List[int]]").type) == "List[int]"
    assert IValue(IValue([IValue.opaque(print), 1]), "List[Any]").payload == [print, 1]


@pytest.mark.parametrize("numbers", [range(10**30), np.broadcast_to(np.int64(1), 1 << 40)])
def test_a_huge_list_is_not_spelled_out(numbers):
    with pytest.raises(ivalue.LimitError):
        IValue(numbers, "int[]")


@pytest.mark.parametrize("view", [np.broadcast_to(X[0], 1 << 40), torch.ones(1).expand(1 << 40)])
def test_a_hugely_expanded_view_is_not_copied(view):
    with pytest.raises(ivalue.LimitError):
        copy.deepcopy(IValue(view))


def test_deep_and_shared_tuples_as_keys():
    deep, again = (nested(5000, lambda inner: (inner,), X) for _ in range(2))
    assert IdentityDict([(deep, 1)])[again] == 1
    assert len(IdentityDict([(((1,), 2), 1), ((1, (2,)), 2), (((1, 2),), 3)])) == 3
    shared = nested(100, lambda inner: (inner, inner))
    with pytest.raises(ivalue.LimitError):
        IdentityDict([(shared, 1)])
    with pytest.raises(ivalue.LimitError):
        ivalue.to_plain({Foreign("m.Key", (shared,)): 1})


def test_to_plain_loses_no_key_or_member():
    assert ivalue.to_plain(IdentityDict([((X, 1), "kept")]))[X, 1] == "kept"
    with pytest.raises(ivalue.UnsupportedValueError, match="two members"):
        ivalue.to_plain({Foreign("m.f", form="global"), "m.f"})


def test_tensors_as_the_names_of_attributes():
    odd = Foreign("m.C", state=IdentityDict([(X, X)]))
    odd.pickle_entries = {"a": 1}
    assert ivalue.to_plain(odd)["entries"] == {"a": 1}
    tables = {"_parameters": {}, "_buffers": odd.state, "_modules": {}}
    module = Foreign("m.M", state=tables | {"_non_persistent_buffers_set": {"a"}})
    assert list(ivalue.state_dict(module)) == ["0"]


def test_a_slice_hides_nothing():
    assert ivalue.to_plain(slice(Foreign("m.C", state={"a": 1}))) == slice({"a": 1})
    deep = nested(900, slice)
    assert copy.deepcopy(IValue(deep)).payload is not deep


def test_a_tuple_subclass_with_a_constructor_of_its_own():
    class Pair(tuple):
        def __new__(cls, first, second):
            return super().__new__(cls, (first, second))

    assert type(IValue(Pair(np.int8(1), 2)).payload) is Pair


@pytest.mark.parametrize("method", ["is_same", "equals", "is_alias_of", "overlaps"])
def test_comparing_with_a_plain_value_is_refused(method):
    with pytest.raises(ivalue.KindError, match="expected an IValue"):
        getattr(IValue(X), method)(X)


def test_an_abstract_numpy_class_is_no_dtype():
    assert IValue.try_from(np.floating, "int") is None


def test_a_size_converts_to_a_tuple_of_floats():
    converted = IValue(torch.Size([1, 2]), "Tuple[float, float]").payload
    assert type(converted) is tuple and list(map(repr, converted)) == ["1.0", "2.0"]


@pytest.mark.parametrize("hold", [lambda n: n, lambda n: (n,), lambda n: (n, (0.5,))])
def test_integers_beyond_64_bits_compare_by_value_wherever_they_stand(hold):
    first, second, other = (IValue(hold(2**70 + step)) for step in (0, 0, 1))
    assert first == second != other and hash(first) == hash(second)


def test_a_class_that_torch_has_dropped_does_not_hide_the_others():
    assert is_torch_instance(torch.ones(1), "NoLongerThere", "Tensor")


def test_the_text_of_long_names_is_bounded():
    key = "\U0001f511" * 100_000
    with pytest.raises(ivalue.LimitError, match="the text of the tensor names"):
        ivalue.state_dict(nested(900, lambda inner: {key: inner}, [X] * 100))
    with pytest.raises(ivalue.LimitError, match="the text of the tensor names"):
        ivalue.state_dict([{key: X}] * 1000)
    (name,) = ivalue.state_dict(nested(900, lambda inner: {key[:100]: inner}, X))
    assert len(name) == 900 * 101 - 1


@pytest.mark.parametrize("shape", [(), (0,), (1 << 40,)])
def test_a_conjugate_view_stays_expanded_as_an_array(shape):
    array = to_numpy(torch.tensor(1 + 2j).expand(shape).conj())
    assert array.shape == shape and (not array.size or array.flat[0] == 1 - 2j)


class Mode(enum.Enum):
    FAST = "fast"


def test_foreign_objects_read_as_their_originals(tmp_path):
    layers = torch.nn.Sequential(OrderedDict(act=torch.nn.ReLU(), out=torch.nn.Linear(1, 3)))
    torch.save([layers, torch.ones(2).max(0), Mode.FAST], tmp_path / "held.pt")
    model, best, mode = ivalue.load(tmp_path / "held.pt")
    assert model[-1] is model.out and model[:1] == [model.act] and list(model)[1] is model[1]
    assert best[1] == 0 and len(ivalue.to_plain(best)) == 2 and mode.value == "fast"
