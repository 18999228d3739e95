"""Take the arguments and attributes of the call at hand as given, and check them in each run.

Objects are told by their class and not their identity, so copies of a model that share its weights
share its code. What has been seen to vary is no longer taken as given.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import numpy as np

from ivalue.backends.python.templates import Template
from ivalue.ir.nodes import Value
from ivalue.kernels.support.packed import Packed
from ivalue.passes.specialize.residual import LONGEST_LIST, Residual
from ivalue.passes.specialize.terms import (
    UNKNOWN,
    Entry,
    Layout,
    Term,
    has_layout,
    is_frozen,
    key_of,
)
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.bridge import require_torch
from ivalue.tensors.tensor_record import UNDEFINED
from ivalue.types import model
from ivalue.types.model import ListType, TupleType, Type
from ivalue.types.relations import alternatives
from ivalue.values.objects import Object

Path = tuple[object, ...]
"""The position of an argument, then the names of attributes and the positions of items."""

_MOST_VALUES = 4
_LONGEST_ARGUMENT = 16
_ATTRIBUTES = Template("{0}.__dict__")


def torch_modes() -> object:
    """Return the settings that decide the dtypes and devices of torch's results."""
    torch = require_torch()
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    # A mode, such as a default device, may do anything: with one, no two answers are equal.
    has_mode = torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()
    return object() if has_mode else (torch.get_default_dtype(), autocast)


class History:
    """What the variants of one graph have taken as given."""

    def __init__(self, written: set[str], assigned: Container[tuple[Type, str]]) -> None:
        self._seen: dict[tuple[Path, str], set[object]] = {}
        self.written = written
        """The names of attributes that some method assigns. Such a one is never a weight."""
        self.assigned = assigned
        """Those that some code may assign, by class, whether or not a variant has reached it."""

    def forget_weights(self) -> None:
        """Let weights be replaced as often as before."""
        self._seen = {key: it for key, it in self._seen.items() if key[1] not in ("id", "data")}

    def admits(self, path: Path, aspect: str, observed: object) -> bool:
        """Note an observation, and say whether there have been few enough to rely on it."""
        seen = self._seen.setdefault((path, aspect), set())
        if len(seen) <= _MOST_VALUES:
            seen.add(observed)
        return len(seen) <= _MOST_VALUES


class Assumptions:
    """Turns what a call starts with into terms."""

    def __init__(self, residual: Residual, history: History, knows_layouts: bool) -> None:
        self._residual, self._history, self._knows_layouts = residual, history, knows_layouts
        self._attributes: dict[tuple[Path, str], Term] = {}
        self._arrays: dict[Value, tuple[Any, Path]] = {}
        self.weights: dict[Path, Any] = {}
        """What was taken as a weight at each path; None where it keeps being replaced."""
        self.checked_layouts = 0
        if knows_layouts and residual.tensors == "torch":
            subject = residual.constant(torch_modes)
            residual.guard("{0}() != {h[0]}", (torch_modes(),), subject)

    def argument(self, position: int, payload: Any, value: Value) -> Term:
        return self._assume(payload, value, (position,), is_attribute=False)

    def attribute(self, entry: Entry, name: str, type: Type) -> Term | None:
        """Return an attribute as it is when the call starts, or None if there is none then."""
        key = entry.path, name
        if key not in self._attributes:
            payload = vars(entry.instance).get(name, UNKNOWN)
            if payload is UNKNOWN:
                return None
            value = self._residual.load(entry.attributes, name, type)
            # A first call often sets a flag, fills a cache or converts a list: none is a given.
            may_change = (entry.instance._class_type, name) in self._history.assigned
            if may_change and isinstance(payload, list):
                self._history.written.add(name)
            if may_change and isinstance(payload, bool | None) and not self._knows_layouts:
                self._attributes[key] = self._residual.unknown(value)
            else:
                self._attributes[key] = self._assume(payload, value, (*entry.path, name), True)
        return self._attributes[key]

    def snapshot(self, value: Value) -> Any:
        """Return a frozen copy of an array attribute that could be written, or UNKNOWN.

        Each run compares the data, so this suits small arrays only.
        """
        array, path = self._arrays.get(value, (None, ()))
        if array is None or not self._history.admits(path, "data", hash(data := array.tobytes())):
            return UNKNOWN
        shape, dtype = array.shape, array.dtype
        self._residual.guard(
            "type({0}) is not {h[0]} or {0}.shape != {h[1]} or {0}.dtype != {h[2]} "
            "or {0}.tobytes() != {h[3]}",
            (np.ndarray, shape, dtype, data),
            value,
        )
        copy = self.weights[path] = self._residual.derive(
            "snapshot", [shape, dtype, data], lambda: np.frombuffer(data, dtype).reshape(shape)
        )
        return copy

    def _assume(self, payload: Any, value: Value, path: Path, is_attribute: bool) -> Term:
        residual, cls = self._residual, payload.__class__
        residual.spend(1)
        if isinstance(payload, Object):
            return self._object(payload, value, path)
        if cls is np.ndarray and (term := self._array(payload, value, path, is_attribute)):
            return term
        if cls is not np.ndarray and (term := self._torch_tensor(payload, value, path)):
            return term
        if isinstance(payload, list | tuple):
            return self._sequence(payload, value, path, is_attribute)
        if (
            isinstance(payload, Packed)
            and self._history.written.isdisjoint(path)
            and self._is_steady(path, payload)
        ):
            residual.guard("{0} is not {h[0]}", (payload,), value)
            return residual.from_payload(payload, value.type)
        if payload is None or cls is bool:
            residual.guard("{0} is not {h[0]}", (payload,), value)
            return residual.from_payload(payload, value.type)
        is_option = cls in (int, str) or (cls is float and is_attribute)
        if is_option and self._history.admits(path, "value", key_of(payload)):
            # Equal floats may differ in sign, and NaN equals nothing.
            same = "{0} is not {h[1]}" if cls is float and not payload > 0 else "{0} != {h[1]}"
            residual.guard("type({0}) is not {h[0]} or " + same, (cls, payload), value)
            return residual.from_payload(payload, value.type)
        is_some = is_tensor(payload) and payload is not UNDEFINED and value.type.kind is None
        if is_some:
            residual.guard("{0} is None or {0} is {h[0]}", (UNDEFINED,), value)
        return residual.unknown(value, is_some=is_some)

    def _is_steady(self, path: Path, weight: Any) -> bool:
        is_steady = self._history.admits(path, "id", id(weight))
        self.weights[path] = weight if is_steady else None
        return is_steady

    def _object(self, instance: Object, value: Value, path: Path) -> Term:
        cls, class_type = type(instance), instance._class_type
        if not self._history.admits(path, "class", class_type):
            return self._residual.unknown(value)
        mismatch = "type({0}) is not {h[0]} or {0}._class_type is not {h[1]}"
        self._residual.guard(mismatch, (cls, class_type), value)
        attributes = self._residual.at_start(_ATTRIBUTES, value, model.OPAQUE).output
        return Term(class_type, value, entry=Entry(instance, attributes, path))

    def _array(self, array: Any, value: Value, path: Path, is_attribute: bool) -> Term | None:
        residual, history = self._residual, self._history
        is_state = not array.size or not history.written.isdisjoint(path)
        may_be_weight = is_attribute and not is_state and is_frozen(array)
        if may_be_weight and residual.tensors == "numpy" and self._is_steady(path, array):
            residual.guard("{0} is not {h[0]} or {0}.flags.writeable", (array,), value)
            return residual.from_payload(array, value.type)
        if is_attribute:
            self._arrays[value] = array, path
        layout = Layout.of(array)
        if not self._knows_layouts or (is_attribute and not history.admits(path, "layout", layout)):
            return None
        residual.guard(
            "type({0}) is not {h[0]} or {0}.shape != {h[1]} or {0}.dtype != {h[2]} "
            "or {0}.strides != {h[3]}",
            (np.ndarray, *layout),
            value,
        )
        return residual.unknown(value, layout)

    def _torch_tensor(self, tensor: Any, value: Value, path: Path) -> Term | None:
        if not (self._knows_layouts and self._residual.tensors == "torch" and has_layout(tensor)):
            return None
        layout = Layout.of(tensor)
        if len(path) > 1 and not self._history.admits(path, "layout", layout):
            return None

        def check_layout() -> None:
            mismatch = (
                "{0}.is_nested or {0}.shape != {h[0]} or {0}.dtype is not {h[1]} or not {0}.is_cpu"
            )
            self._residual.guard(mismatch, (layout.shape, layout.dtype), value)
            self._residual.layouts[value] = layout
            self.checked_layouts += 1

        self._residual.guard("type({0}) is not {h[0]}", (type(tensor),), value)
        term = Term(value.type, value, layout=layout)
        term.check_layout = check_layout
        return term

    def _sequence(self, payload: Any, value: Value, path: Path, is_attribute: bool) -> Term:
        residual, is_list = self._residual, isinstance(payload, list)
        sort = ListType if is_list else TupleType
        types = [member for member in alternatives(value.type) if isinstance(member, sort)]
        parts = types[0].parts * (len(payload) if is_list else 1) if len(types) == 1 else None
        is_short = len(payload) <= (LONGEST_LIST if is_attribute else _LONGEST_ARGUMENT)
        if parts is None or len(parts) != len(payload) or not is_short:
            return residual.unknown(value)
        if not self._history.admits(path, "length", len(payload)):
            return residual.unknown(value)
        mismatch = "type({0}) is not {h[0]} or len({0}) != {h[1]}"
        residual.guard(mismatch, (type(payload), len(payload)), value)
        items = [
            self._assume(item, residual.load(value, at, part), (*path, at), is_attribute)
            for at, (item, part) in enumerate(zip(payload, parts, strict=True))
        ]
        return Term(
            types[0], value, items=items, content=residual.outside_lists if is_list else None
        )
