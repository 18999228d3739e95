"""Well-formed files whose parts are put together at random, as no program would."""

import collections
import datetime
import decimal
import fractions
import math
import pathlib
import random
import uuid
import zoneinfo

import numpy as np

from fuzz.file_seeds import call, group, name
from tests.safety import hostile
from tests.safety.hostile import SMALL, listed, literal, longs, mapping, rebuilt, view

_NAMES = "", "a", "a.b", "0", "tensor", "_modules", "_metadata", "__metadata__", hostile.NASTY
_RECORDS = np.rec.array([(1, 2.5)], names="mask,shape")
_ZONE = zoneinfo.ZoneInfo("Europe/Paris")
_KEYS = [
    *map(literal, (*_NAMES, "\ud800", 0, None, math.nan, 2**70, 2**3000, b"\xff", (), (1, "a"))),
    *map(literal, (1j, frozenset({1, "a"}), np.float32(1), decimal.Decimal("1.5"), range(2**70))),
    *map(literal, (pathlib.PureWindowsPath("c:"), datetime.timedelta.max, uuid.UUID(int=1))),
    *map(name, ("a.B", "torch.float16", "torch.FloatStorage", "builtins.int", "numpy.float32")),
    call("torch.device", "cuda", 1),
    SMALL,
]
_LEAVES = [
    *_KEYS,
    *map(literal, (math.inf, fractions.Fraction(1, 3), bytearray(1), np.dtype("O"), ...)),
    *map(literal, (np.array(None), np.array(["a"]), np.array([2**64 - 1], "u8"), np.str_("a"))),
    *map(literal, (np.array(["NaT"], "M8[ns]"), np.zeros(1, "i1,f8"), np.ones(2, np.longdouble))),
    *map(literal, (np.ones(2, ">f4"), np.datetime64("2020"), np.void(b"a"), np.array(1e300))),
    *map(literal, (np.zeros(1, "i1,f8")[0], np.longdouble(1), np.clongdouble(1), np.bytes_(b"a"))),
    *map(literal, (collections.Counter(a=1), np.random.default_rng(0), np.timedelta64(1, "Y"))),
    literal(decimal.Decimal("sNaN")),
    *map(literal, (np.ma.array([1.5, math.nan], mask=[1, 0]), np.ma.array(1, mask=True))),
    *map(literal, (np.ma.array(["a"], fill_value="b"), np.ma.array([None]), np.ma.masked)),
    *map(literal, (np.ma.array(np.array(["NaT", "2020"], "M8[D]"), mask=[0, 1]), _RECORDS[0])),
    *map(literal, (np.eye(2).view(np.matrix), np.array([["a"]]).view(np.matrix), _RECORDS)),
    *map(literal, (np.ones(2).view(np.recarray), _ZONE, datetime.time(2, tzinfo=_ZONE))),
    hostile.storage(),
    view((), ()),
    view((0, 3), (0, 0), "Bool", 1),
    view((3,), (0,), "BFloat16", 2, "cuda:7"),
    view((2,), (1,), "ComplexFloat", 8, bits=[{"conj": True}]),
    hostile.quantized(literal((2,)), literal((1,))),
    hostile.quantized(literal(()), literal(())),
    hostile.sparse("coo", (3,), longs((1, 2), (2, 1)), view((2,), (1,))),
    hostile.sparse("coo", (), longs((0, 1), (1, 1)), view((1,), (1,))),
    hostile.sparse("csr", (1, 1), longs((2,), (1,)), longs((1,), (1,)), view((1,), (1,))),
    rebuilt("nested_tensor", SMALL, *[longs((2, 1), (1, 1))] * 2, longs((2,), (1,))),
    rebuilt("meta_tensor_no_storage", name("torch.int8"), literal((2,)), literal((1,)), False),
]
_MODULE_FIELDS = "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "training"


def _value(chance, depth, memo):
    """Return the instructions of a value, which may refer to one that came before."""
    if memo and chance.random() < 0.08:
        return b"h%c" % chance.choice(memo)
    if not depth or chance.random() < 0.25:
        return chance.choice(_LEAVES)

    def part():
        return _value(chance, depth - 1, memo)

    def parts():
        return [part() for _ in range(chance.randrange(4))]

    def pairs(keys=_KEYS):
        return [it for key in chance.sample(keys, chance.randrange(4)) for it in (key, part())]

    def attributes():
        return mapping(*pairs(list(map(literal, _NAMES))))

    def opened(empty, fill):
        memo.append(number := len(memo))  # so that its parts may refer back to it
        return empty + b"q%c" % number + fill()

    def module_state():
        fields = (
            (literal(f), mapping(*pairs()) if chance.random() < 0.9 else part())
            for f in _MODULE_FIELDS
        )
        return mapping(*(it for field in fields for it in field)) + b"b"

    ordered, instance = call("collections.OrderedDict"), name("a.B") + b")\x81"
    return chance.choice(
        [
            lambda: opened(b"]", lambda: b"(" + b"".join(parts()) + b"e"),
            lambda: opened(b"}", lambda: b"(" + b"".join(pairs()) + b"u"),
            lambda: opened(ordered, lambda: b"(" + b"".join(pairs()) + b"u" + attributes() + b"b"),
            lambda: opened(instance, lambda: part() + b"b"),
            lambda: opened(instance, lambda: b"(" + b"".join(pairs()) + b"u"),
            lambda: opened(instance, module_state),
            lambda: opened(call("argparse.Namespace"), lambda: attributes() + b"b"),
            lambda: group(*parts()),
            lambda: call("a.f", *parts()),
            lambda: mapping(call("a.f", *parts()), part()),
            lambda: call("builtins.set", listed(*chance.sample(_KEYS, 3))),
            lambda: call("builtins.slice", part(), None, None),
            lambda: call("collections.deque", listed(*parts())),
            lambda: rebuilt("parameter_with_state", SMALL, True, None, attributes()),
        ]
    )()


def odd_file(seed):
    return hostile.checkpoint(_value(random.Random(seed), 3, []))
