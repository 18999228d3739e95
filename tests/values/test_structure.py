"""Foreign objects, the class registry, and the flat and plain forms of a value."""

import collections
import dataclasses
import enum
import random
import typing

import numpy as np
import pytest
import torch

import ivalue
from ivalue import Foreign, IValue, state_dict, to_plain
from ivalue.values.class_registry import find_by_class


def foreign_module(module):
    state = dict(vars(module))
    state["_modules"] = {name: foreign_module(child) for name, child in module._modules.items()}
    return Foreign(f"gone.{type(module).__name__}", state=state)


def network():
    shared = torch.nn.Linear(2, 2)
    shared.register_buffer("scratch", torch.ones(1), persistent=False)
    shared.not_a_buffer = torch.ones(1)
    return torch.nn.Sequential(shared, torch.nn.BatchNorm1d(2), shared)


def test_a_foreign_module_reads_as_the_original():
    original = network()
    foreign = foreign_module(original)
    assert foreign[-1].weight is original[2].weight
    assert [child.name for child in foreign] == ["gone.Linear", "gone.BatchNorm1d", "gone.Linear"]
    assert foreign[1].eps == original[1].eps
    assert list(state_dict(foreign)) == list(state_dict(original)) == list(original.state_dict())
    assert not hasattr(foreign, "missing")


def test_a_foreign_dict_reads_as_a_dict():
    foreign = Foreign("gone.AttributeDict")
    foreign.pickle_entries = {"lr": 0.1}
    assert foreign["lr"] == foreign.lr == foreign.get("lr") == 0.1
    assert dict(foreign) == to_plain(foreign) == {"lr": 0.1}
    assert "lr" in foreign


def test_a_file_cannot_answer_for_a_protocol():
    attributes = {"__array_interface__": {"data": (8, False), "shape": (1,), "typestr": "f4"}}
    for value in (Foreign("a.B", state=attributes), ivalue.Object("a.B", attributes)):
        assert not hasattr(value, "__array_interface__")


def test_to_plain_keeps_cycles_sharing_and_tensors():
    tensor, foreign = np.ones(1), Foreign("a.B")
    foreign.state = {"me": foreign, "w": tensor, "f": Foreign("a.f", form="global")}
    first, second, keyed = to_plain([foreign, foreign, {Foreign("a.Color", (2,), form="call"): 1}])
    assert first is second is first["me"]
    assert first["w"] is tensor
    assert (first["f"], keyed) == ("a.f", {2: 1})


def test_state_dict_names():
    a, b = np.ones(1), np.ones(2)
    value = {"m": [a, (None, b)], 3: ivalue.IdentityDict([(a, {"step": b})]), "lr": 1}
    assert list(state_dict(value)) == ["m.0", "m.1.1", "3.0.step"]
    assert state_dict(a)["tensor"] is a
    with pytest.raises(ivalue.UnsupportedValueError, match=r"would be named 'a\.b'"):
        state_dict({"a.b": a, "a": {"b": b}})


def names_by_recursion(value, path=()):
    if isinstance(value, IValue):
        return names_by_recursion(value.payload, path)
    if isinstance(value, np.ndarray):
        return [(".".join(map(str, path)) if path else "tensor", id(value))]
    entries = value.items() if isinstance(value, dict) else enumerate(value or ())
    return [found for key, item in entries for found in names_by_recursion(item, (*path, key))]


def test_state_dict_names_a_shared_part_under_each_of_its_paths():
    chooser = random.Random(0)
    for _ in range(200):
        made = [np.ones(1), np.ones(1), None]
        for _ in range(7):
            items = chooser.choices(made, k=chooser.randrange(4))
            named = dict(zip(chooser.sample(["", "a", "long" * 60, -1], 3), items, strict=False))
            made.append(chooser.choice([items, named, IValue.opaque(chooser.choice(made))]))
        found = [(name, id(tensor)) for name, tensor in state_dict(made[-1]).items()]
        assert found == names_by_recursion(made[-1])


def test_state_dict_is_bounded_under_heavy_sharing():
    with_tensor, without = [np.ones(1)], [1]
    for _ in range(100):
        with_tensor, without = [with_tensor, with_tensor], [without, without]
    assert state_dict(without) == {}
    with pytest.raises(ivalue.LimitError):
        state_dict(with_tensor)


@ivalue.register
@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float
    sizes: list = dataclasses.field(default_factory=list)


class Mode(enum.Enum):
    FAST = "fast"


class Span(typing.NamedTuple):
    start: int
    stop: int = 9


def test_a_registered_dataclass_is_an_object():
    value = IValue(Settings(0.5))
    assert value.to(Settings) is value.payload
    assert value.to_object().rate == 0.5


def test_state_from_a_file_is_checked():
    build = find_by_class(Settings).from_state
    assert build({"rate": 1.0}) == Settings(1.0)
    for state in ({}, {"rate": 1, "__class__": 2}, {"rate": 1, "__array_interface__": 2}, 3):
        with pytest.raises(ivalue.ConversionError):
            build(state)
    assert find_by_class(ivalue.register(Span)).from_state((1,)) == Span(1, 9)
    with pytest.raises(ivalue.ConversionError, match="no member"):
        find_by_class(ivalue.register(Mode)).from_state("slow")


def test_registration_errors():
    with pytest.raises(ivalue.RegistrationError, match="custom_class"):
        ivalue.register(dict)
    with pytest.raises(ivalue.RegistrationError, match="already"):
        ivalue.register(Settings, "other.Name")


def test_state_dict_looks_into_any_mapping_and_dataclass():
    weight = np.ones(2)
    batch = dataclasses.make_dataclass("Batch", ["inputs"])(collections.UserDict(ids=weight))
    assert state_dict({"batch": batch}) == {"batch.inputs.ids": weight}


def test_state_dict_asks_a_live_module_for_what_it_saves():
    layers = torch.nn.Sequential(torch.ao.nn.quantized.Conv1d(1, 2, 3), torch.nn.Linear(2, 2))
    found = state_dict(layers)
    assert list(found) == list(layers.state_dict()) and found["1.bias"] is layers[1].bias
