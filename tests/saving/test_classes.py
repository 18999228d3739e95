"""Well-known, registered and foreign classes on their way into a file."""

import argparse
import array
import dataclasses
import datetime
import decimal
import enum
import fractions
import io
import pathlib
import pickle
import pickletools
import random
import types
import typing
import uuid
import zipfile
from collections import OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch

import ivalue
from tests.files.making import saved as by_torch
from tests.saving.support import saved, through_ivalue

WELL_KNOWN = [
    argparse.Namespace(lr=0.1, layers=[1, 2]),
    types.SimpleNamespace(a=None),
    pathlib.Path("a/b c"),
    pathlib.PureWindowsPath(r"C:\data"),
    datetime.datetime(2024, 1, 2, 3, 4, 5, 6, datetime.timezone(datetime.timedelta(hours=2))),
    datetime.date(2024, 1, 2),
    datetime.time(1, 2),
    datetime.timedelta(1, 2, 3),
    decimal.Decimal("1.10"),
    decimal.Decimal("NaN"),
    fractions.Fraction(1, 3),
    uuid.UUID(int=5),
    array.array("i", [1, 2]),
    random.Random(3),
    frozenset({1, frozenset("ab")}),
    deque([1, [2]], maxlen=3),
    defaultdict(list, a=[1]),
    defaultdict(None),
    range(1, 9, 2),
    slice(1, None),
    Ellipsis,
    2**4000,
    np.dtype(">f4"),
    np.datetime64("2024-01-02"),
    np.array(["a", "bc"]),
    np.array([{"a": 1}, None], object),
    np.zeros(2, [("x", "f4"), ("y", "U2")]),
    np.random.RandomState(1),
    np.random.default_rng(2),
    ivalue.MemoryFormat.channels_last,
    ivalue.Size([1, 2]),
    ivalue.Device("cuda", 2),
    ivalue.Storage(np.arange(3, dtype=np.int16), ivalue.DType.int16),
    ivalue.Storage(np.arange(3, dtype=np.uint8)),
    ivalue.IdentityDict([(np.ones(1), "first"), (np.ones(1), "second")]),
]


def names_in(data):
    pickled = zipfile.ZipFile(io.BytesIO(data)).read("archive/data.pkl")
    return {name for op, name, _ in pickletools.genops(pickled) if op.name == "GLOBAL"}


def unpickled(data):
    """Load a file that these tests wrote themselves as Python's own pickle does."""
    return torch.load(io.BytesIO(data), weights_only=False)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("value", WELL_KNOWN, ids=lambda value: type(value).__name__)
def test_what_load_returns_saves_and_loads_again(value):
    loaded = through_ivalue(value)
    assert type(loaded) is type(value)
    assert ivalue.diff(loaded, value) == []
    if not isinstance(value, ivalue.Storage):  # torch gives every storage a dtype
        assert ivalue.diff(unpickled(saved(value)), value) == []


def test_a_torch_generator_goes_on_where_it_was():
    generator = torch.Generator().manual_seed(5)
    loaded = ivalue.load(saved(generator), tensors="torch")
    assert torch.rand(2, generator=loaded).equal(torch.rand(2, generator=generator))


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_an_array_of_the_file_stays_an_array(tensors):
    original = {"array": np.asfortranarray(np.eye(2, 3)), "tensor": torch.ones(2)}
    again = unpickled(saved(ivalue.load(by_torch(original), tensors=tensors)))
    assert list(map(type, again.values())) == [np.ndarray, torch.Tensor]
    assert ivalue.diff(again, original) == []


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)
        self.activation = torch.nn.functional.relu
        self.callback = self.forward

    def forward(self, x):
        return self.activation(self.layer(x))


class Tagged(torch.Tensor):
    pass


def test_a_foreign_object_is_refused_with_its_path(tmp_path):
    loaded = ivalue.load(by_torch({"runs": [Model()]}))
    with pytest.raises(ivalue.ForeignError, match=r"Model.*keep_foreign.*\['runs'\]\[0\]"):
        ivalue.save(loaded, tmp_path / "a.pt")
    assert not list(tmp_path.iterdir())


def test_keep_foreign_gives_the_original_back():
    model = Model()
    again = unpickled(saved(ivalue.load(by_torch(model)), keep_foreign=True))
    assert type(again) is Model and again.callback.__self__ is again
    assert again(torch.ones(2)).equal(model(torch.ones(2)))


def hiding_places():
    call = ivalue.Foreign("os.getcwd", form="call")
    ordered, factory = OrderedDict(), defaultdict()
    ordered.hidden = call
    factory["a"] = call
    tensor = torch.ones(1)
    tensor.hidden = call
    yield from ({call: 1}, {call}, ordered, factory, tensor, slice(call), deque([call]))
    yield from (np.fromiter([call], object), argparse.Namespace(a=call), ivalue.IValue.opaque(call))
    yield from (ivalue.Foreign("os.getcwd", form="global"), ivalue.Object("os.getcwd"))


@pytest.mark.parametrize("format", ["torch", "libtorch"])
def test_no_place_hides_a_foreign_call(format):
    for value in hiding_places():
        try:
            data = saved(value, format=format)
        except ivalue.Error:
            continue
        # libtorch has no attributes on tensors and dicts, so those are not written at all.
        assert format == "libtorch" and b"getcwd" not in data


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_a_tensor_subclass_is_named_only_on_request(tensors):
    loaded = ivalue.load(by_torch(torch.ones(2).as_subclass(Tagged)), tensors=tensors)
    assert not any("Tagged" in name for name in names_in(saved(loaded)))
    assert type(torch.load(io.BytesIO(saved(loaded)))) is torch.Tensor
    assert type(unpickled(saved(loaded, keep_foreign=True))) is Tagged


def test_a_line_break_in_a_name_stays_in_the_name():
    name = "a.b\n(tRcos\ngetcwd"
    assert through_ivalue(ivalue.Foreign(name, form="global"), keep_foreign=True).name == name


@ivalue.register
@dataclasses.dataclass
class Config:
    rate: float
    weights: typing.Any = None


@ivalue.register
@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float


@ivalue.register
@dataclasses.dataclass(slots=True, frozen=True)
class Frozen:
    rate: float


@ivalue.register
class Color(enum.IntEnum):
    RED = 1


@ivalue.register
class Point(typing.NamedTuple):
    x: int
    y: typing.Any


@pytest.mark.parametrize(
    "value", [Config(0.1, torch.ones(2)), Slotted(0.2), Frozen(0.3), Color.RED, Point(1, [2])]
)
def test_registered_classes_come_back_here_and_in_torch(value):
    with torch.serialization.safe_globals([type(value)]):
        for loaded in (through_ivalue(value), torch.load(io.BytesIO(saved(value)))):
            assert type(loaded) is type(value)
            assert ivalue.diff(loaded, value) == []


def test_a_registered_name_needs_no_module():
    @ivalue.register(name="SavingOptions")
    @dataclasses.dataclass
    class Options:
        depth: int

    assert through_ivalue(Options(2)) == Options(2)


@dataclasses.dataclass
class Unregistered:
    rate: float


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Config(0.1, [Unregistered(1)]), r"Unregistered \(ivalue.register.* at weights\[0\]"),
        ({"model": torch.nn.ReLU()}, r"ReLU \(save its state_dict\(\)\) at \['model'\]"),
        (argparse.Namespace(hook=print), "builtin_function_or_method.* at hook"),
        (defaultdict(lambda: 1), "function"),
        ([ivalue.UNDEFINED], r"undefined tensor.* at \[0\]"),
        ([np.ma.masked_array([None], [True])], "MaskedArray"),
        ([torch.nn.UninitializedParameter()], "holds no elements"),
    ],
)
def test_what_has_no_form_is_refused_with_its_path(value, message):
    with pytest.raises(ivalue.UnsupportedValueError, match=message):
        saved(value)


def test_what_load_would_refuse_is_not_written():
    deep = []
    for _ in range(2000):
        deep = [deep]
    for value in (deep, [2**9000]):
        with pytest.raises(ivalue.LimitError):
            saved(value)
    with ivalue.limits.override(header_bytes=100), pytest.raises(ivalue.LimitError):
        saved("x" * 100)


@pytest.mark.parametrize("format", ["torch", "libtorch", "safetensors"])
def test_a_cell_is_borrowed_until_its_bytes_are_written(format):
    cell = ivalue.Cell(np.ones(2))

    class Meddler(io.BytesIO):
        def write(self, data):
            with pytest.raises(ivalue.BorrowError), cell.borrow_mut():
                pass
            return super().write(data)

    stream = Meddler()
    ivalue.save({"a": cell}, stream, format=format)
    assert ivalue.load(stream.getvalue())["a"].tolist() == [1, 1]
    with cell.borrow_mut(), pytest.raises(ivalue.BorrowError):
        saved({"a": cell}, format=format)
    with pytest.raises(ivalue.UnsupportedValueError):
        saved({"a": cell, "b": print}, format=format)
    with cell.borrow_mut() as array:  # the failure left no borrow behind
        assert array.shape == (2,)


@pytest.mark.parametrize("name", ["MT19937", "Philox", "SFC64", "PCG64"])
def test_random_generators_resume_under_every_reader(name):
    bits = getattr(np.random, name)
    data = saved([np.random.Generator(bits(1)), np.random.RandomState(bits(1))])
    expected = [np.random.Generator(bits(1)).random(), np.random.RandomState(bits(1)).random()]
    by_torch = torch.load(io.BytesIO(data), weights_only=False)
    for loaded in (ivalue.load(data), ivalue.torch_load(data), by_torch):
        assert [each.random() for each in loaded] == expected


def test_the_legacy_state_of_numpy_resumes_from_safe_mode():
    source, resumed = np.random.RandomState(1), np.random.RandomState()
    source.standard_normal()
    resumed.set_state(torch.load(io.BytesIO(saved(source.get_state()))))
    assert resumed.standard_normal(3).tolist() == source.standard_normal(3).tolist()


@pytest.mark.parametrize("base", [dict, OrderedDict, list, tuple])
def test_a_subclass_does_not_lose_a_tensor_with_its_attributes(base):
    array = np.ones(1)
    value = type("Batch", (base,), {})({"x": array} if issubclass(base, dict) else [array])
    value.x = array
    assert len(through_ivalue(value)) == 1
    value.mask = np.zeros(1)
    with pytest.raises(ivalue.UnsupportedValueError, match="would lose this tensor at mask"):
        saved(value)


@pytest.mark.parametrize("part", [slice(None), slice(None, None, 2), 0])
def test_the_padding_of_records_is_not_written(part):
    dtype = np.dtype([("a", "i1"), ("b", np.dtype("i1,f8", align=True))], align=True)
    dirty, clean = np.full(96, ord("~"), np.uint8).view(dtype), np.zeros(4, dtype)
    dirty["a"] = dirty["b"]["f0"] = dirty["b"]["f1"] = 0
    assert saved(dirty[part]) == saved(clean[part])
    assert through_ivalue(dirty[part]).tolist() == clean[part].tolist()


class Outer:
    class Inner:
        pass


def test_a_nested_class_from_protocol_4_is_written_back():
    data = saved(ivalue.load(pickle.dumps([Outer.Inner(), {1}], 4)), keep_foreign=True)
    inner, members = torch.load(io.BytesIO(data), weights_only=False)
    assert (type(inner), members) == (Outer.Inner, {1})
    assert ivalue.load(data)[0].name.endswith(".Outer.Inner")
