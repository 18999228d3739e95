"""One or more values of every sort that can be sent, and an exact comparison of two values."""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import random
import struct
import types
import uuid
from typing import NamedTuple

import numpy as np

import ivalue
from ivalue import DType, Foreign, IValue, Layout, Object
from ivalue.tensors.info import TensorInfo, set_tensor_info
from ivalue.tensors.tensor_record import TensorRecord
from ivalue.types.model import INT, EnumType
from ivalue.values.foreign import CONTENT_FIELDS
from ivalue.values.objects import make_named_tuple


@ivalue.register(name="wire.Point")
class Point(NamedTuple):
    x: int
    y: float


@ivalue.register(name="wire.Color")
class Color(enum.Enum):
    RED = 1
    GREEN = (2, "two")


@ivalue.register(name="wire.Access")
class Access(enum.Flag):
    READ = 1
    WRITE = 2


@ivalue.register(name="wire.Batch")
@dataclasses.dataclass
class Batch:
    inputs: object
    label: str = "cat"


@ivalue.custom_class("wire.Stack")
class Stack:
    def __init__(self, items: list[ivalue.Tensor]) -> None:
        self.items = items

    def __getstate__(self) -> list[ivalue.Tensor]:
        return self.items

    def __setstate__(self, state: list[ivalue.Tensor]) -> None:
        self.items = state


def _floats(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


def _with_info(tensor, **facts):
    set_tensor_info(tensor, TensorInfo(**facts))
    return tensor


def _state_dict():
    state = collections.OrderedDict(weight=_floats(2, 2), bias=_floats(2))
    state._metadata = collections.OrderedDict({"": {"version": 1}})
    return state


def _foreign():
    foreign = Foreign("os.system", ("echo",), {"weight": _floats(2)}, form="call")
    foreign.pickle_callee = Foreign("pkg.maker", form="global")
    foreign.pickle_kwargs, foreign.pickle_items, foreign.pickle_entries = {"k": 1}, [2], {3: 4}
    return foreign


def _objects():
    items = np.empty((2, 2), object)
    items[0, 0], items[0, 1], items[1, 0] = [1], "a", _floats(2)
    return items


def _used(generator):
    generator.standard_normal(3) if hasattr(generator, "standard_normal") else generator.random()
    return generator


MANY_TUPLES = {
    "pairs": [(number, (number, "a")) for number in range(40)],
    "shapes": {f"layer{number}": (number, 3, 3) for number in range(40)},
}
"""Each part has enough tuples to share a record. The golden message holds it: never change it."""


def samples():
    """Return new values by name. The golden message holds them too, so never change one."""
    indices, matrix = np.array([[0, 1], [1, 0]]), _floats(4, 6)
    moment = datetime.datetime(2024, 2, 29, 1, 2, 3, 4, fold=1)
    zone = datetime.timezone(datetime.timedelta(hours=-3), "west")
    return {
        "none": None,
        "numbers": [True, 1, 1.0, 0, False, -0.0, float("nan"), float("-inf"), 1 + 0j],
        "integers": [2**63 - 1, -(2**63), 2**64 - 1, 2**64, -(2**63) - 1, -(7**500)],
        "strings": ["", "naïve 🙂", "\ud800", "x" * 2000, {"\udfff": 1}],
        "bytes": [b"", b"\xff", b"y" * 2000, bytearray(b"ab"), bytearray()],
        "sequences": [(), [], (1,), [(1, [2, (3,)])], collections.deque([1, 2], 5)],
        "sets": [{1, 2}, frozenset({(1, 2)}), set()],
        "keys": {1: "int", "1": "str", 2.5: 0, None: 1, (1, (2,)): 2, b"b": 3, False: 4},
        "state dict": _state_dict(),
        "mappings": [collections.Counter("aab"), collections.defaultdict(list, a=[1])],
        "identity dict": ivalue.IdentityDict([(_floats(2), "state")]),
        "intervals": [range(1, 9, 2), slice(None, 3, -1), ...],
        "namespaces": [argparse.Namespace(lr=0.1), types.SimpleNamespace(a=(1,))],
        "paths": [pathlib.PurePosixPath("a/b"), pathlib.PureWindowsPath("c:/a")],
        "times": [moment, moment.replace(tzinfo=zone), moment.date(), datetime.timedelta(-1, 2)],
        "exact numbers": [decimal.Decimal("1.10"), fractions.Fraction(-2, 6), uuid.UUID(int=5)],
        "typed array": array.array("d", [1.5, 2]),
        "random": _used(random.Random(1)),
        "tensors": [_floats(), _floats(0, 3), _floats(2, 3), _floats(2, 3).T, _floats(5)[::-2]],
        "views": [matrix[:3], matrix[2:, 1::2], np.broadcast_to(_floats(2), (3, 2))],
        "dtypes": [np.ones(2, name) for name in ("?", "u1", "i2", "u8", "f2", "f8", "c8", ">i4")],
        "tensor info": [
            _with_info(_floats(2), is_parameter=True, requires_grad=True),
            _with_info(_floats(2), device=ivalue.Device("cuda:1"), attributes={"tag": [1]}),
            _with_info(_floats(2), is_numpy_array=True),
            _with_info(np.array(2), is_wrapped_number=True, subclass="pkg.Image"),
        ],
        "undefined": ivalue.UNDEFINED,
        "records": [
            ivalue.SparseTensor(Layout.sparse_coo, (2, 2), (indices, _floats(2)), True),
            ivalue.QuantizedTensor(np.int8([1, -2]), DType.qint8, 0.5, 1),
            ivalue.QuantizedTensor(np.uint8([1, 2]), DType.quint8, np.ones(2), indices[0], 0),
            ivalue.MetaTensor(DType.float16, (2, 3), (1, 2)),
            ivalue.NestedTensor(np.int64([[1], [2]]), np.int64([[1], [1]]), indices[0], _floats(3)),
        ],
        "storages": [ivalue.Storage(_floats(2), DType.float32), ivalue.Storage(np.uint8([]))],
        "arrays": [
            np.array(["a", "bcd"]),
            np.array([b"a"])[0, ...],
            np.array(["2024-01-02"], "M8[D]"),
            np.array(["a", "long " * 9], np.dtypes.StringDType()),
            np.array([(1, [2, 3], "x")], [("a", "i1"), ("b", "f4", (2,)), ("c", "O")]),
            _objects(),
        ],
        "numpy scalars": [np.float64(1), np.bool(True), np.int8(-1), np.str_("a"), np.str_("")],
        "numpy dtypes": [np.dtype("f4"), np.dtype("i1,f8", align=True), np.float32, dict],
        "numpy random": [_used(np.random.default_rng(1)), _used(np.random.RandomState(2))],
        "torch values": [
            *(DType.bfloat16, Layout.strided, ivalue.MemoryFormat.channels_last),
            *(ivalue.QScheme.per_tensor_affine, ivalue.Size((2, 3))),
            *(ivalue.Device("cuda:1"), ivalue.Stream("cuda:0", 3)),
        ],
        "named tuples": [Point(1, 2.0), make_named_tuple("__torch__.Pair", ("a", "b"), (1, 2))],
        "enums": [
            *(Color.RED, Color.GREEN, Access.READ | Access.WRITE, Access(0)),
            ivalue.EnumValue(EnumType("__torch__.Mode", INT), "FAST", 1),
        ],
        "instances": [Batch(_floats(2)), Stack([_floats(1)])],
        "object": Object("__torch__.Net", {"weight": _floats(2), "training": False}),
        "foreign": _foreign(),
        "boxes": [IValue([], "List[int]"), IValue({"a": None}, "Dict[str, Optional[Tensor]]")],
        "cells": [ivalue.Cell(_floats(2)), ivalue.Cell(IValue(3))],
        "type": ivalue.parse_type("Tuple[int, List[Tensor]]"),
    }


SUBCLASSES = [
    np.arange(4).reshape(2, 2).view(np.matrix),
    np.rec.array([(1, 2.5)], [("a", "i1"), ("b", "f4")]),
    np.ma.array(np.int8([1, 2])),
    np.ma.array([[1.5, 2]], mask=[[True, False]], fill_value=-1, hard_mask=True),
    np.ma.array(["a", "b"], mask=[False, True]),
]


def spelled(value):
    """Return nested plain data that is equal only for values that are the same in every detail."""
    return type(value), _content(value)


def _each(values):
    return [spelled(value) for value in values]


def _content(value):
    if isinstance(value, np.ndarray | TensorRecord):
        return _each(ivalue.tensor_info(value)), _tensor_content(value)
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if isinstance(value, float | complex):
        return struct.pack("dd", value.real, value.imag)
    if isinstance(value, dict | ivalue.IdentityDict):
        extras = getattr(value, "__dict__", None), getattr(value, "default_factory", None)
        return _each(value.items()), _each(extras)
    if isinstance(value, list | tuple | collections.deque):
        return _each(value), getattr(value, "maxlen", None)
    if isinstance(value, Foreign):
        fields = "name", "pickle_form", "pickle_module", *CONTENT_FIELDS
        return _each(getattr(value, field) for field in fields)
    if isinstance(value, Object | Batch | Stack):
        return getattr(value, "_class_type", None), spelled(vars(value))
    if isinstance(value, IValue):
        return value.type, spelled(value.payload)
    if isinstance(value, ivalue.Cell):
        with value.borrow_content() as content:
            return spelled(content)
    if isinstance(value, ivalue.Storage):
        return value.dtype, value.device, value.data.tobytes()
    if isinstance(value, np.random.Generator):
        return spelled(value.bit_generator.state), spelled(value.bit_generator.seed_seq.state)
    if isinstance(value, np.random.RandomState):
        return spelled(value.get_state(legacy=False))
    if isinstance(value, random.Random):
        return value.getstate()
    return value if isinstance(value, set | frozenset) else (value, repr(value))


def _tensor_content(tensor):
    if isinstance(tensor, TensorRecord):
        fields = "layout", "is_coalesced", "scale", "zero_point", "axis", "strides", "parts"
        return tensor.dtype, tensor.shape, _each(getattr(tensor, name, None) for name in fields)
    if tensor.dtype.names:
        return tensor.dtype, _each(tensor[name] for name in tensor.dtype.names)
    data = _each(tensor.flat) if tensor.dtype.hasobject else tensor.tobytes()
    return tensor.dtype, tensor.shape, data


def assert_same(actual, expected):
    assert spelled(actual) == spelled(expected)
