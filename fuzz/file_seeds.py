"""What the targets for files share: sound inputs, made without torch, and the check."""

import argparse
import collections
import datetime
import pathlib
import pickle
import random
import struct
import zoneinfo

import numpy as np

import ivalue

STORAGE = struct.pack("<8q", 0, 1, 2, 1, 0, 1, 0, 1)


def name(qualified):
    return b"c%s\n%s\n" % tuple(part.encode() for part in qualified.rsplit(".", 1))


def group(*parts):
    pushed = (part if type(part) is bytes else pickle.dumps(part, 2)[2:-1] for part in parts)
    return b"(" + b"".join(pushed) + b"t"


def call(qualified, *arguments):
    return name(qualified) + group(*arguments) + b"R"


def tensor_pickles(*id_tail):
    """Yield pickles of each sort of tensor, all over the storage "0"."""

    def storage(kind, count):
        return group("storage", name(f"torch.{kind}Storage"), "0", "cpu", count, *id_tail) + b"Q"

    def rebuild(what, *arguments):
        return call(f"torch._utils._rebuild_{what}", *arguments)

    def longs(shape, strides):
        return rebuild("tensor_v2", storage("Long", 8), 0, shape, strides, False, None)

    row, table = longs((2,), (1,)), longs((2, 2), (2, 1))
    layout = call("torch.serialization._get_layout", "torch.sparse_coo")
    mapping = group(name("torch.per_channel_affine"), [0.5, 0.25], [1, 2], 0)
    inner = group(storage("Float", 16), 0, (2,), (1,), False, None)
    for body in (
        b"}" + table + row + b"s",
        rebuild("parameter_with_state", row, False, None, {"a": 1}),
        rebuild("tensor_v2", storage("ComplexFloat", 8), 1, (2,), (2,), True, None, {"conj": True}),
        rebuild(
            "tensor_v3", storage("Untyped", 64), 0, (2,), (1,), False, None, name("torch.uint16")
        ),
        rebuild("sparse_tensor", layout, group(table, row, call("torch.Size", (3, 3)), True)),
        rebuild("sparse_tensor", 2, (1, 3), False, row, row, row, None),
        rebuild("qtensor", storage("QInt8", 64), 0, (2, 3), (3, 1), mapping, False, None),
        rebuild("nested_tensor", row, table, table, row),
        rebuild("meta_tensor_no_storage", name("torch.float32"), (2,), (1,), False),
        call(
            "torch._tensor._rebuild_from_type_v2",
            name("torch._utils._rebuild_tensor_v2"),
            name("a.B"),
            inner,
            {},
        ),
        call("torch.jit._pickle.restore_type_tag", {"a": [1]}, "Dict[str, List[int]]"),
        name("torch.FloatTensor") + b")R" + group(storage("Float", 16), 0, (2,), (1,)) + b"b",
        group(storage("Long", 8), call("torch.device", "cuda", 1)),
    ):
        yield b"\x80\x02" + body + b"."


def object_pickles():
    """Yield pickles of the harmless classes, and of some others, under several protocols."""
    cycle = [1.5, "text", b"bytes", 2**70]
    cycle.append({(1, 2): cycle, "set": {frozenset({1})}})
    for value in (
        cycle,
        [argparse.Namespace(a=1), collections.OrderedDict(a=1), collections.deque([1], 3)],
        [collections.defaultdict(list, a=[]), collections.UserDict(a=1), pathlib.PurePath("a")],
        [datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), range(3), 1j, bytearray(b"a")],
        [np.arange(3.0), np.float32(1), np.array([None, "a"], object), np.array(["2020"], "M8[Y]")],
        [np.zeros(1, [("a", "U1"), ("b", "i2", (2,))]), np.random.default_rng(0), random.Random],
        [np.ones((1, 2)).view(np.matrix), np.ma.array([1.5, 2], mask=[0, 1], fill_value=3)],
        [np.rec.array([(1, "x")], [("a", "i4"), ("b", "O")]), zoneinfo.ZoneInfo("UTC")],
    ):
        for protocol in 0, 2, 5:
            yield pickle.dumps(value, protocol)


def check_file(data):
    """Read `data` as `verify`, `load`, `inspect` and `open` would."""
    ivalue.verify(data, safe_mode=True)
    value = ivalue.load(data, typed=True).to_python()
    str(ivalue.inspect([value, None]))  # in a list, since text or bytes would be opened
    ivalue.state_dict(value)
    with ivalue.open(data) as checkpoint:
        for ref in checkpoint.values():
            ref.read()
