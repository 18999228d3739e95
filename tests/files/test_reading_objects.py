import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import os
import pathlib
import pickle
import random
import types
import uuid
import zoneinfo

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from omegaconf import OmegaConf

import ivalue
from tests.files.making import archive_of, call, group, literal, name, saved
from tests.saving.support import command

each_protocol = pytest.mark.parametrize("protocol", range(6))

KEYS = (
    st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False)
)
PLAIN = st.recursive(
    KEYS | st.tuples(KEYS, KEYS),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(KEYS, inner)
        | st.frozensets(KEYS)
    ),
    max_leaves=12,
)


@given(PLAIN)
def test_plain_values_come_back_under_every_protocol(value):
    for protocol in range(6):
        found = ivalue.load(pickle.dumps([value, value], protocol))
        assert found == [value, value] and type(found[0]) is type(value)


ZONE = datetime.timezone(datetime.timedelta(hours=2), "CEST")
HARMLESS = [
    argparse.Namespace(lr=0.1, layers=[1, 2]),
    types.SimpleNamespace(a=1),
    collections.OrderedDict(b=1, a=2),
    collections.Counter("abca"),
    collections.defaultdict(list, a=[1]),
    collections.deque([1, 2], maxlen=5),
    *({1, 2}, frozenset("ab"), bytearray(b"\xff\0"), bytearray(), b"", 1 - 2j, ..., 10**100),
    *(range(1, 9, 2), slice(None, 3), "\ud800", "long " * 100, list(range(70_000, 72_100))),
    *(pathlib.Path("/a/b"), pathlib.PureWindowsPath("C:/x"), pathlib.PurePosixPath(".")),
    *(datetime.datetime(2024, 2, 29, 1, 2, 3, 4, ZONE), datetime.date(2020, 1, 2)),
    *(datetime.time(1, 2), datetime.timedelta(1, 2, 3), datetime.UTC),
    *(decimal.Decimal("1.50"), fractions.Fraction(-1, 3), uuid.UUID(int=5)),
    array.array("d", [1.5]),
]


@each_protocol
def test_harmless_classes_come_back_as_themselves(protocol):
    found = ivalue.torch_load(pickle.dumps(HARMLESS, protocol))
    assert found == HARMLESS
    assert list(map(type, found)) == list(map(type, HARMLESS))


ARRAYS = [
    np.arange(6.0).reshape(2, 3),
    np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
    np.asfortranarray(np.arange(6, dtype=np.uint16).reshape(2, 3)),
    np.arange(3, dtype=">i4"),
    *(np.array(2.5), np.zeros((0, 2)), np.array([True]), np.ones(2, ml_dtypes.bfloat16)),
    *(np.array(["ab", "é"]), np.array([b"x"]), np.array(["2020-01-01"], "M8[D]")),
    np.array([[{"a": 1}, None], [[1], "x"]], object).T,
    np.array([(1, [2.5, 3])], [("a", "i2"), ("b", "f4", (2,))]),
    *(np.float32(1.5), np.float64(2), np.int64(-3), np.bool_(True), np.str_("a"), np.str_("")),
    *(np.complex64(1j), np.timedelta64(3, "ms")),
]


@each_protocol
def test_numpy_values_stay_numpy_values(protocol):
    found = ivalue.torch_load(pickle.dumps([ARRAYS, ARRAYS[0], np.dtype("f2")], protocol))
    assert found[1] is found[0][0] and found[2] == np.float16
    assert ivalue.tensor_info(found[1]).is_numpy_array and found[1].flags.writeable
    for ours, original in zip(found[0], ARRAYS, strict=True):
        assert type(ours) is type(original) and ours.dtype == original.dtype.newbyteorder("=")
        assert np.array_equal(ours, original)


def test_the_names_of_numpy_1():
    data = pickle.dumps([np.arange(2), np.float32(3)], 2).replace(b"numpy._core", b"numpy.core")
    first, second = ivalue.load(data)
    assert (first.tolist(), second) == ([0, 1], 3)


@pytest.mark.parametrize("protocol", [2, 5])
def test_random_state_goes_on_where_it_stopped(protocol):
    kinds = (
        np.random.PCG64,
        np.random.PCG64DXSM,
        np.random.MT19937,
        np.random.Philox,
        np.random.SFC64,
    )
    generators = [np.random.Generator(kind(3)) for kind in kinds]
    generators += [np.random.RandomState(4), random.Random(5)]
    for generator in generators:
        generator.random()
    found, state = ivalue.torch_load(
        saved([generators, generators[5].get_state()], protocol=protocol)
    )
    assert found[0].spawn(1)[0].random() == generators[0].spawn(1)[0].random()
    wanted = [generator.random() for generator in generators]
    assert [generator.random() for generator in found] == wanted
    found[5].set_state(state)
    assert found[5].random() == wanted[5]


ARRAY_SUBCLASSES = {
    "matrix": np.arange(6.0).reshape(2, 3).T.view(np.matrix),
    "records": np.rec.array([(1, 2.5), (3, 4.5)], names="a,b"),
    "records with text": np.rec.array([(1, "x"), (2, None)], [("a", "i4"), ("b", "O")]),
    "masked": np.ma.array(np.arange(4.0).reshape(2, 2).T, mask=[[0, 1], [0, 0]], fill_value=7),
    "one record": np.rec.array([(1, 2.5)], names="a,b")[0],
    "masked number": np.ma.array(1.5, mask=True),
    "masked text": np.ma.array(["a", "bc"], mask=[1, 0]),
    "unmasked": np.ma.array([1, 2], np.int8),
}


@each_protocol
@pytest.mark.parametrize("case", ARRAY_SUBCLASSES)
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_subclasses_of_arrays_come_back_and_are_saved_as_themselves(case, protocol, tmp_path):
    data = pickle.dumps(ARRAY_SUBCLASSES[case], protocol)
    found, wanted = ivalue.torch_load(data), pickle.loads(data)
    ivalue.save(found, path := tmp_path / "again.pt")
    for each in found, ivalue.load(path), torch.load(path, weights_only=False):
        assert (type(each), repr(each)) == (type(wanted), repr(wanted))


def test_commands_take_subclasses_of_arrays(tmp_path, capsys):
    torch.save(ARRAY_SUBCLASSES, source := tmp_path / "in.pt")
    for arguments in ("inspect", "--stats", source), ("verify", source), ("diff", source, source):
        assert command(capsys, *arguments)[0] == 0
    assert command(capsys, "convert", source, tmp_path / "out.pt", "--dtype", "float16")[0] == 0
    plain = torch.load(tmp_path / "out.pt")
    assert plain.pop("matrix").tolist() == ARRAY_SUBCLASSES["matrix"].tolist()
    assert plain == {key: ARRAY_SUBCLASSES[key].tolist() for key in plain}


def test_records_that_hold_objects_stay_foreign():
    records = np.array([(1, [2])], [("a", "i4"), ("b", "O")])
    assert isinstance(ivalue.load(pickle.dumps(records)), ivalue.Foreign)


@each_protocol
def test_a_time_in_a_named_zone(protocol):
    moment = datetime.datetime(2024, 7, 1, 12, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    found = ivalue.torch_load(pickle.dumps(moment, protocol))
    assert found == moment and found.tzinfo is moment.tzinfo


def test_a_time_that_occurs_twice_is_saved_as_the_one_that_it_is(tmp_path):
    second = datetime.datetime(
        2020, 10, 25, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")
    )
    ivalue.save(second, path := tmp_path / "time.pt")
    for found in ivalue.load(path), torch.load(path, weights_only=False):
        assert found.timestamp() == second.timestamp()


@pytest.mark.parametrize("key", ["../../../etc/passwd", "/etc/localtime", "this/s", 3])
def test_a_zone_that_the_system_does_not_list_stays_foreign(key):
    assert ivalue.load(archive_of(call("zoneinfo.ZoneInfo", key))).args == (key,)


def test_a_memory_format():
    body = b"\x80\x04" + literal("torch._utils") + literal("torch.channels_last") + b"\x93"
    assert pickle.loads(body + b".") is ivalue.torch_load(archive_of(body)) is torch.channels_last


def test_a_path_of_the_other_system_is_pure():
    alien = "PosixPath" if os.name == "nt" else "WindowsPath"
    found = ivalue.load(archive_of(call(f"pathlib.{alien}", "runs", "best.pt")))
    assert found == getattr(pathlib, "Pure" + alien)("runs/best.pt")


def test_a_file_of_python_2():
    dtype = (
        call("numpy.dtype", b"U\x02u1", 0, 1)
        + group(3, b"U\x01|", None, None, None, -1, -1, 0)
        + b"b"
    )

    def packed(data):
        empty = call("numpy.core.multiarray._reconstruct", name("numpy.ndarray"), (0,), b"U\x01b")
        return empty + group(1, (2,), dtype, False, b"U\x02" + data) + b"b"

    body = group(
        call("collections.OrderedDict", [["a", 1]]),
        b"U\x02\xc3\xa9",
        b"U\x01\xe9",
        packed(b"\xc3\xa9"),
        packed(b"\xff\x00"),
        call("__builtin__.xrange", 0, 2, 1),
    )
    ordered, text, raw, first, second, numbers = ivalue.load(archive_of(body))
    assert (ordered, text, raw, numbers) == ({"a": 1}, "é", b"\xe9", range(2))
    assert (first.tolist(), second.tolist()) == ([0xC3, 0xA9], [255, 0])
    _, _, text, first, *_ = ivalue.torch_load(archive_of(body), encoding="latin1")
    assert (text, first.tolist()) == ("é", [0xC3, 0xA9])


class Settings(dict):
    pass


class History(list):
    pass


class Slotted:
    __slots__ = ("size",)


class Keyworded:
    def __getnewargs_ex__(self):
        return (1,), {"b": 2}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
        self.register_buffer("cache", torch.ones(1), persistent=False)
        self.activation, self.step = torch.nn.functional.gelu, self.train


@each_protocol
def test_unknown_classes_are_inert_and_readable(protocol):
    settings = Settings(lr=0.1)
    settings.note, settings["self"] = "n", settings
    original = [settings if protocol > 1 else Settings(lr=0.1), History([1, 2]), os.getcwd]
    found, history, function = ivalue.load(pickle.dumps(original, protocol))
    assert found.name.endswith(".Settings") and found["lr"] == 0.1 and list(history) == [1, 2]
    assert (function.name, function.pickle_form) == (f"{os.name}.getcwd", "global")
    if protocol > 1:
        assert found["self"] is found and found.note == "n"


def test_slots_keywords_and_factories():
    slotted = Slotted()
    slotted.size = 3
    original = [slotted, Keyworded(), collections.defaultdict(Settings, a=1), np.char.array(["a"])]
    found = ivalue.load(pickle.dumps(original, 4))
    assert all(isinstance(part, ivalue.Foreign) for part in found)
    assert (found[0].size, found[1].args, found[1].pickle_kwargs, found[2]["a"]) == (
        3,
        (1,),
        {"b": 2},
        1,
    )


@pytest.mark.parametrize("legacy", [False, True])
def test_a_whole_model(legacy):
    model = Model()
    found = ivalue.load(saved(model, legacy=legacy))
    assert list(ivalue.state_dict(found)) == list(model.state_dict())
    assert ivalue.diff(ivalue.state_dict(found), model.state_dict()) == []
    assert found.step.args == (found, "train") and found.activation.name.endswith("gelu")


def test_the_built_in_classes_of_dill():
    body = call("dill._dill._load_type", "set") + group([1]) + b"R"
    assert ivalue.torch_load(archive_of(body)) == {1}


def test_omegaconf():
    wanted = {"model": {"sizes": [1, 2], "name": "x"}, "lr": 0.1, "resume": None}
    found = ivalue.load(saved(OmegaConf.create(wanted)))
    assert found.model.sizes[1] == 2 and ivalue.to_plain(found) == wanted


@ivalue.register
class Phase(enum.Enum):
    TRAIN = "train"


@ivalue.register
@dataclasses.dataclass(frozen=True)
class Run:
    phase: Phase
    seed: int = 0


Span = ivalue.register(collections.namedtuple("Span", "start stop"))


@each_protocol
def test_registered_classes_come_back_as_themselves(protocol):
    original = {Run(Phase.TRAIN, 3): Span(1, 2)}
    found = ivalue.torch_load(pickle.dumps(original, protocol))
    assert found == original and type(found[Run(Phase.TRAIN, 3)]) is Span


@ivalue.custom_class("reading.Counter")
class Counter:
    def __init__(self, count: int) -> None:
        self.count = count

    def __getstate__(self) -> int:
        return self.count

    def __setstate__(self, state: int) -> None:
        self.count = state


def test_both_forms_of_a_custom_class():
    def forms(qualified):
        python = name("torch.ScriptObject") + b")\x81" + group(4, qualified) + b"b"
        return ivalue.load(archive_of(group(name(qualified) + b")\x81K\x03b", python)))

    found = forms("__torch__.torch.classes.reading.Counter")
    assert [(type(part), part.count) for part in found] == [(Counter, 3), (Counter, 4)]
    assert all(type(part) is ivalue.Foreign for part in forms("__torch__.torch.classes.no.Such"))
