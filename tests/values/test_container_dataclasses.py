"""A registered class that is also a dict or list keeps its fields and what it holds."""

import collections
import dataclasses
import io
import pickle

import numpy as np
import pytest
import torch

import ivalue
from tests.wire.messages import message, record


@ivalue.register
@dataclasses.dataclass
class Output(collections.OrderedDict):
    """Mirrors its fields in its entries and pickles them as arguments, as transformers does."""

    logits: object = None
    loss: object = None

    def __post_init__(self):
        self["logits"] = self.logits

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)

    def __reduce__(self):
        return type(self), (self.logits, self.loss), *super().__reduce__()[2:]


@ivalue.register
@dataclasses.dataclass(frozen=True)
class Table(dict):
    title: str


@ivalue.register
@dataclasses.dataclass
class History(list):
    title: str


@ivalue.register
@dataclasses.dataclass(slots=True, frozen=True)
class Row(list):
    title: str


@ivalue.register
@dataclasses.dataclass
class Bare(dict):
    pass


@ivalue.custom_class("containers.Queue")
class Queue(list):
    def __getstate__(self) -> list[int]:
        return list(self)

    def __setstate__(self, state: list[int]) -> None:
        self.extend(state)


def filled(container, contents):
    (container.extend if isinstance(container, list) else container.update)(contents)
    return container


DATACLASSES = [
    Output([1.5]),
    Table("empty"),
    filled(Table("t"), {"title": 1, (2, 3): [4]}),
    filled(History("h"), [1, (2,)]),
    filled(Row("r"), [1]),
    filled(Bare(), {"a": 1}),
]


def saved(save, value):
    save(value, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def assert_same_container(got, wanted):
    assert (type(got), list(got), repr(got)) == (type(wanted), list(wanted), repr(wanted))
    assert not isinstance(wanted, dict) or list(got.values()) == list(wanted.values())


WAYS = {
    "wire": lambda value: ivalue.loads(ivalue.dumps(value)),
    "our file": lambda value: ivalue.load(saved(ivalue.save, value)),
    "pickled box": lambda value: pickle.loads(pickle.dumps(ivalue.IValue(value))).payload,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("value", [*DATACLASSES, filled(Queue(), [1, 2])], ids=repr)
def test_it_arrives_as_itself_and_is_left_unchanged(value, way):
    size = len(value)
    first, again = WAYS[way]([value, value])
    assert_same_container(first, value)
    assert first is again and len(value) == size


@pytest.mark.parametrize("value", DATACLASSES, ids=repr)
def test_torchs_file_of_it_loads_and_pickle_reads_ours(value):
    first, (again,) = ivalue.load(saved(torch.save, [value, (value,)]))
    assert_same_container(first, value)
    assert first is again
    assert_same_container(torch.load(saved(ivalue.save, value), weights_only=False), value)


@pytest.mark.parametrize("way", ["wire", "our file"])
def test_a_tensor_that_is_a_field_and_an_entry_stays_one(way):
    arrived = WAYS[way](Output(np.ones(2)))
    assert arrived.logits is arrived["logits"]


def test_a_message_without_the_contents_is_refused():
    with pytest.raises(ivalue.Error, match="Table holds as a dict is missing"):
        ivalue.decode(message(["dataclass", f"{__name__}.Table", "title", "t"]))


def test_a_message_cannot_have_the_contents_copied_again_and_again():
    user = ["dataclass", f"{__name__}.History", "title", "h", "[]", record(0)]
    assert len(ivalue.decode(message(["value", [0] * 100], user, user))) == 0


@pytest.mark.parametrize("base", [set, str, collections.defaultdict, collections.deque, Exception])
def test_a_dataclass_that_could_not_be_restored_is_not_registered(base):
    with pytest.raises(ivalue.RegistrationError, match=f"holds as a {base.__name__}"):
        ivalue.register(dataclasses.make_dataclass("Odd", ["title"], bases=(base,)))
