"""Take the arguments and attributes of the call at hand as given, each behind a guard.

Objects are told by their class and not their identity, so copies of a model that share its weights
share its code. What has been seen to vary is no longer taken as given.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import numpy as np

from ivalue.errors import Attribute
from ivalue.ir.guards import Check, Path
from ivalue.ir.nodes import Value
from ivalue.kernels.support.packed import Packed
from ivalue.passes.layouts import Layout, has_layout, is_frozen, key_of
from ivalue.passes.specialize.residual import LONGEST_LIST, Residual
from ivalue.passes.specialize.terms import UNKNOWN, Entry, Term
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.bridge import require_torch
from ivalue.tensors.tensor_record import UNDEFINED
from ivalue.types.model import TENSOR, ListType, OptionalType, TupleType, Type
from ivalue.types.relations import only_alternative
from ivalue.values.objects import Object

_MOST_VALUES = 4
_LONGEST_ARGUMENT = 16
TORCH_MODES = "dtypes and devices"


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
        self._attributes: dict[Path, Term] = {}
        self._arrays: dict[Value, Any] = {}
        self.weights: dict[Path, Any] = {}
        """What was taken as a weight at each path; None where it keeps being replaced."""
        self.checked_layouts = self.tensor_bytes = 0
        if knows_layouts and residual.tensors == "torch":
            residual.guard(Check.MODE, (), (TORCH_MODES, torch_modes()))

    def argument(self, position: int, payload: Any, type: Type) -> Term:
        return self._assume(payload, type, (position,), is_attribute=False)

    def attribute(self, entry: Entry, name: str, type: Type) -> Term | None:
        """Return an attribute as it is when the call starts, or None if there is none then."""
        path = (*entry.path, Attribute(name))
        if path not in self._attributes:
            payload = vars(entry.instance).get(name, UNKNOWN)
            if payload is UNKNOWN:
                return None
            # A first call often sets a flag, fills a cache or converts a list: none is a given.
            may_change = (entry.instance._class_type, name) in self._history.assigned
            if may_change and isinstance(payload, list):
                self._history.written.add(name)
            if may_change and isinstance(payload, bool | None) and not self._knows_layouts:
                self._attributes[path] = self._unknown(path, type)
            else:
                self._attributes[path] = self._assume(payload, type, path, True)
        return self._attributes[path]

    def snapshot(self, value: Value) -> Any:
        """Return a frozen copy of an array attribute that could be written, or None.

        Each run compares the data, so this suits small arrays only.
        """
        if (array := self._arrays.get(value)) is None:
            return None
        path, shape, dtype = self._residual.paths[value], array.shape, array.dtype
        if not self._history.admits(path, "data", hash(data := array.tobytes())):
            return None
        copy = self.weights[path] = self._residual.derive(
            "snapshot", [shape, dtype, data], lambda: np.frombuffer(data, dtype).reshape(shape)
        )
        self._residual.guard(Check.CONTENTS, path, copy)
        return copy

    def _unknown(self, path: Path, type: Type) -> Term:
        return self._residual.unknown(self._residual.load(path, type))

    def _given(self, check: Check, payload: Any, type: Type, path: Path) -> Term:
        self._residual.guard(check, path, payload)
        return self._residual.from_payload(payload, type)

    def _assume(self, payload: Any, type: Type, path: Path, is_attribute: bool) -> Term:
        residual, history, cls = self._residual, self._history, payload.__class__
        residual.spend(1)
        if isinstance(payload, Object):
            return self._object(payload, type, path)
        if cls is np.ndarray:
            return self._array(payload, type, path, is_attribute)
        if has_layout(payload):
            return self._torch_tensor(payload, type, path)
        if isinstance(payload, list | tuple):
            return self._sequence(payload, type, path, is_attribute)
        may_be_weight = isinstance(payload, Packed) and history.written.isdisjoint(path)
        if payload is None or cls is bool or (may_be_weight and self._is_steady(path, payload)):
            return self._given(Check.IS, payload, type, path)
        is_option = cls in (int, str) or (cls is float and is_attribute)
        if is_option and history.admits(path, "value", key_of(payload)):
            return self._given(Check.EQUALS, payload, type, path)
        is_present = is_tensor(payload) and payload is not UNDEFINED
        return self._some_tensor(type, path) if is_present else self._unknown(path, type)

    def _some_tensor(self, type: Type, path: Path) -> Term:
        term = self._unknown(path, type.item if isinstance(type, OptionalType) else type)
        if type.kind is None:
            self._residual.guard(Check.PRESENT, path)
            term.is_some = True
        return term

    def _is_steady(self, path: Path, weight: Any) -> bool:
        is_steady = self._history.admits(path, "id", id(weight))
        self.weights[path] = weight if is_steady else None
        return is_steady

    def _object(self, instance: Object, declared: Type, path: Path) -> Term:
        class_type = instance._class_type
        if not self._history.admits(path, "class", class_type):
            return self._unknown(path, declared)
        self._residual.guard_object(instance, declared, path)
        return Term(class_type, self._residual.load(path, class_type), entry=Entry(instance, path))

    def _array(self, array: Any, type: Type, path: Path, is_attribute: bool) -> Term:
        residual, history = self._residual, self._history
        self.tensor_bytes += array.nbytes
        is_state = not array.size or not history.written.isdisjoint(path)
        may_be_weight = is_attribute and not is_state and is_frozen(array)
        if may_be_weight and residual.tensors == "numpy" and self._is_steady(path, array):
            return self._given(Check.WEIGHT, array, type, path)
        layout = Layout.of(array)
        if self._knows_layouts and (not is_attribute or history.admits(path, "layout", layout)):
            residual.guard(Check.LAYOUT, path, layout)
            term = residual.unknown(residual.load(path, type), layout)
        else:
            term = self._some_tensor(type, path)
        if is_attribute:
            self._arrays[residual.held(term)] = array
        return term

    def _torch_tensor(self, tensor: Any, declared: Type, path: Path) -> Term:
        residual, layout = self._residual, Layout.of(tensor)
        self.tensor_bytes += tensor.nbytes
        is_wanted = self._knows_layouts and residual.tensors == "torch"
        if not is_wanted or (len(path) > 1 and not self._history.admits(path, "layout", layout)):
            return self._some_tensor(declared, path)

        def check_layout() -> None:
            residual.guard(Check.LAYOUT, path, layout)
            residual.layouts[value] = layout
            self.checked_layouts += 1

        residual.guard(Check.CLASS, path, type(tensor))
        term = Term(TENSOR, value := residual.load(path, TENSOR), layout=layout)
        term.check_layout = check_layout
        return term

    def _sequence(self, payload: Any, declared: Type, path: Path, is_attribute: bool) -> Term:
        residual, is_list = self._residual, isinstance(payload, list)
        found: Type | None = only_alternative(declared, ListType if is_list else TupleType)
        parts = found.parts * (len(payload) if is_list else 1) if found else ()
        is_short = len(payload) <= (LONGEST_LIST if is_attribute else _LONGEST_ARGUMENT)
        if found is None or len(parts) != len(payload) or not is_short:
            return self._unknown(path, declared)
        if not self._history.admits(path, "length", len(payload)):
            return self._unknown(path, declared)
        residual.guard(Check.LENGTH, path, (type(payload), len(payload)))
        items = [
            self._assume(item, part, (*path, at), is_attribute)
            for at, (item, part) in enumerate(zip(payload, parts, strict=True))
        ]
        content = residual.outside_lists if is_list else None
        return Term(found, residual.load(path, found), items=items, content=content)
