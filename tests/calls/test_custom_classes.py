import copy
import io
import pickle
import sys
from pathlib import Path
from typing import Optional, Self

import numpy as np
import pytest
import torch

import ivalue
from ivalue import IValue, Tensor, custom_methods
from tests.torch_build import load_test_classes

QUEUE = "__torch__.torch.classes.testing.Queue"


@ivalue.custom_class("testing.Queue")
class Queue:
    def __init__(self, limit: int = 4):
        self.items, self._limit = [], limit

    def push(self, x: Tensor, label: str | None = None) -> None:
        self.items.append(x)

    def ends(self) -> tuple[Tensor, Tensor]:
        return self.items[0], self.items[-1]

    def merged(self, other: Optional["Queue"]) -> Self:
        self.items += other.items
        return self

    @staticmethod
    def largest(limits: list[int]) -> int:
        return max(limits)

    @property
    def size(self) -> int:
        return len(self.items)

    @property
    def limit(self) -> int:
        return self._limit

    @limit.setter
    def limit(self, limit: int):
        self._limit = limit

    def __getstate__(self) -> tuple[int, list[Tensor]]:
        return self._limit, self.items

    def __setstate__(self, state: tuple[int, list[Tensor]]):
        self._limit, self.items = state

    def __repr__(self):
        return self._text()

    def _text(self):
        return "a queue"


@ivalue.custom_class("testing.Stateless")
class Stateless:
    def answer(self) -> int:
        return "wrong"


@ivalue.custom_class("_TorchScriptTesting._PickleTester")
class PickleTester:
    def __init__(self, values: list[int]):
        self.values = values

    def __getstate__(self) -> list[int]:
        return self.values

    def __setstate__(self, values: list[int]):
        self.values = values


@pytest.fixture(scope="module")
def torchbind():
    return load_test_classes()


def filled():
    queue = Queue(2)
    queue.push(np.arange(3.0))
    return queue


def saved(save, value, **options):
    file = io.BytesIO()
    save(value, file, **options)
    return file.getvalue()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_a_class_names_itself_without_quotes():
    @ivalue.custom_class("testing.Link")
    class Link:
        def first(self, others: list[Link], last: Link | None) -> Link:  # noqa: F821
            return others[0]

    schema = str(custom_methods(Link)["first"].schema).replace("__torch__.torch.classes.", "")
    assert schema.replace("testing.Link", "L") == "first(L _0, L[] others, L? last) -> L _0"


def test_inferred_schemas():
    texts = [str(method.schema).replace(QUEUE, "Q") for method in custom_methods(Queue).values()]
    assert texts == [
        "__init__(Q _0, int limit=4) -> NoneType _0",
        "push(Q _0, Tensor x, str? label=None) -> NoneType _0",
        "ends(Q _0) -> ((Tensor, Tensor) _0)",
        "merged(Q _0, Q? other) -> Q _0",
        "largest(int[] limits) -> int _0",
        "size_getter(Q _0) -> int _0",
        "limit_getter(Q _0) -> int _0",
        "limit_setter(Q _0, int limit) -> NoneType _0",
        "__getstate__(Q _0) -> ((int, Tensor[]) _0)",
        "__setstate__(Q _0, (int, Tensor[]) state) -> NoneType _0",
    ]


def test_looking_classes_up():
    assert ivalue.classes.testing.Queue is Queue
    assert ivalue.get_custom_class("testing.Queue") is ivalue.get_custom_class(QUEUE) is Queue
    assert "testing" in dir(ivalue.classes) and "Queue" in dir(ivalue.classes.testing)
    assert not hasattr(ivalue.classes.testing, "Stack")
    with pytest.raises(ivalue.RegistrationError, match=r"registered as 'testing\.Stack'"):
        ivalue.get_custom_class("testing.Stack")
    with pytest.raises(ivalue.RegistrationError, match="Path is not registered"):
        ivalue.make_custom_class(Path)
    with pytest.raises(ivalue.RegistrationError, match="has no __init__"):
        ivalue.make_custom_class(Stateless)


def test_an_instance_is_an_object_that_holds_a_capsule():
    value = ivalue.make_custom_class(Queue, limit=3)
    assert value.is_object() and str(value.type) == QUEUE
    assert value.to_object().capsule.value is value.to(Queue)
    assert ivalue.is_custom_class(value) and ivalue.is_custom_class(value.payload)
    assert not any(map(ivalue.is_custom_class, [IValue(1), Queue, IValue.opaque(Queue())]))
    with pytest.raises(ivalue.KindError):
        value.to(Stateless)
    with pytest.raises(ivalue.BindError, match="at limit"):
        ivalue.make_custom_class("testing.Queue", "many")


def test_methods_are_callable_boxed():
    methods, value = custom_methods("testing.Queue"), ivalue.make_custom_class(Queue)
    for count, instance in enumerate([value, value, value, IValue(value.to_object())], 1):
        stack = [instance, IValue(np.ones(1)), IValue()]
        methods["push"].call_boxed(stack)
        stack.append(instance)
        methods["size_getter"].call_boxed(stack)
        assert stack == [IValue(), IValue(count)]
    stack = [value]
    methods["ends"].call_boxed(stack)
    assert [str(result.type) for result in stack] == ["Tuple[Tensor, Tensor]"]
    assert methods["largest"]((1, 5)) == 5
    with pytest.raises(ivalue.BindError, match="at _0"):
        methods["ends"](Stateless())
    with pytest.raises(ivalue.Error, match="expected an instance of"):
        methods["ends"](ivalue.Object(QUEUE))
    with pytest.raises(ivalue.OperatorError, match="expected int, got str 'wrong' at result"):
        custom_methods(Stateless)["answer"](Stateless())


def test_properties():
    queue = Queue()
    queue.limit = 9
    with pytest.raises(ivalue.BindError, match="expected int"):
        queue.limit = "many"
    with pytest.raises(AttributeError):
        queue.size = 1
    assert queue.limit == 9


def test_a_subclass_is_registered_apart():
    @ivalue.custom_class("testing.Longer")
    class Longer(Queue):
        @classmethod
        def make(cls) -> "Longer":
            return cls()

    assert list(custom_methods(Longer))[-1] == "make"
    with pytest.raises(ivalue.BindError, match="expected int"):
        Longer().limit = "many"
    assert type(custom_methods(Longer)["make"]()) is Longer


def test_an_unregistered_subclass_can_still_assign():
    class Shorter(Queue):
        pass

    queue = Shorter()
    queue.limit = 1
    assert queue.limit == 1


def test_instances_pass_through_operators_and_cells():
    @ivalue.operator("testing::front")
    def front(queue: Queue) -> Tensor:
        return queue.items[0][:1]

    cell = ivalue.Cell(filled())
    assert front(cell).aliases(cell)
    item = ivalue.Cell(np.ones(1))
    custom_methods(Queue)["push"](cell, item)
    assert item.aliases(cell)


class NoSetter:
    def __getstate__(self) -> int: ...


class GetterWithArgument(NoSetter):
    def __getstate__(self, more: int) -> int: ...
    def __setstate__(self, state: int): ...


class Mismatched(NoSetter):
    def __setstate__(self, state: str): ...


class Unannotated:
    def push(self, x) -> None: ...


class TakesUnregistered:
    def push(self, x: NoSetter) -> None: ...


class Clashing:
    @property
    def x(self) -> int: ...
    def x_getter(self) -> int: ...


@pytest.mark.parametrize(
    ("name", "cls", "problem"),
    [
        ("testing.Bad", NoSetter, "needs both"),
        ("testing.Bad", GetterWithArgument, "must take only self"),
        ("testing.Bad", Mismatched, "returns int, but its __setstate__ takes str"),
        ("testing.Bad", Unannotated, "'x' of Unannotated.push has no annotation"),
        ("testing.Bad", TakesUnregistered, "NoSetter has no type: register it"),
        ("testing.Bad", Clashing, "two methods called x_getter"),
        ("testing.Bad", Stateless, "already"),
        ("testing.Bad", len, "expected a class"),
        ("testing.Queue", type("Other", (), {}), "already"),
        ("Bad", NoSetter, "expected a name"),
        ("testing.../Bad", NoSetter, "expected a name"),
    ],
)
def test_what_cannot_be_registered(name, cls, problem):
    with pytest.raises(ivalue.RegistrationError, match=problem):
        ivalue.custom_class(name)(cls)
    assert not hasattr(ivalue.classes.testing, "Bad")


@pytest.mark.parametrize(
    "through",
    [
        lambda value: ivalue.load(saved(ivalue.save, value)),
        lambda value: ivalue.load(saved(ivalue.save, value, format="libtorch")),
        lambda value: ivalue.loads(ivalue.dumps(value)),
        lambda value: copy.deepcopy(IValue(value)).payload,
    ],
    ids=["torch", "libtorch", "wire", "deep copy"],
)
def test_instances_are_rebuilt_from_their_state(through):
    queue = filled()
    first, again = through([queue, queue])
    assert type(first) is Queue and first is again and first is not queue
    assert first.limit == 2 and first.items[0].tolist() == [0, 1, 2]
    assert not np.shares_memory(first.items[0], queue.items[0])
    with pytest.raises(ivalue.Error, match="__getstate__"):
        through([Stateless()])


def test_python_copies_and_pickles_the_class_as_ever():
    assert pickle.loads(pickle.dumps(filled())).size == copy.deepcopy(filled()).size == 1


def test_a_state_of_the_wrong_type_is_refused():
    entry = ivalue.values.class_registry.find_by_class(Queue)
    with pytest.raises(
        ivalue.ConversionError, match=r"expected Tensor, got int 1 at state\[1\]\[0\]"
    ):
        entry.from_state((1, [1]))


def test_what_torch_writes_loads_into_the_python_class(torchbind):
    # The C++ class gives this state whatever it holds.
    theirs, state = torchbind._PickleTester([3, 4]), [1, 3, 3, 7]

    class Holder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.held = theirs

    for loaded in (
        ivalue.load(saved(torch.save, {"held": theirs}))["held"],
        ivalue.load(torch._C._pickle_save(theirs)),
        ivalue.load(saved(torch.jit.save, torch.jit.script(Holder()))).held,
    ):
        assert type(loaded) is PickleTester and loaded.values == state


def test_what_we_write_loads_in_torch(torchbind):
    ours = PickleTester([5, 6])
    with torch.serialization.safe_globals([torch.ScriptObject]):
        assert torch.load(io.BytesIO(saved(ivalue.save, ours))).top() == 6
    assert torch._C._pickle_load_obj(saved(ivalue.save, ours, format="libtorch")).top() == 6


def test_an_unregistered_class_loads_as_foreign(torchbind):
    value = torchbind._Foo(1, 2), torch.ones(2)
    for data in saved(torch.save, value), torch._C._pickle_save(value):
        held, tensor = ivalue.load(data)
        assert isinstance(held, ivalue.Foreign) and tensor.tolist() == [1, 1]


def test_torchs_instances_pass_to_its_operators(torchbind):
    result = ivalue.ops._TorchScriptTesting.takes_foo(torchbind._Foo(1, 2), torch.ones(1))
    assert result.tolist() == [3]
