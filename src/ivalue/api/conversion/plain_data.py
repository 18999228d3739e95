"""Turn any loaded value into tensors and plain data, which torch's safe mode accepts."""

from __future__ import annotations

import array
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Container, Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.api.conversion.left_out import Omission, Path, leaf_text
from ivalue.api.output import is_script_module
from ivalue.errors import Attribute, UnsupportedValueError, brief
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.devices import Device
from ivalue.tensors.info import TensorInfo, set_tensor_info, tensor_info
from ivalue.tensors.storage import Storage
from ivalue.tensors.tensor_record import TensorRecord
from ivalue.types.dtypes import DType, Layout, QScheme
from ivalue.values.class_registry import find_by_class
from ivalue.values.foreign import MODULE_TABLES, Foreign, attributes_of, is_module
from ivalue.values.leaves import python_number
from ivalue.values.objects import EnumValue
from ivalue.values.plain_forms import PlainRebuilder, state_entries, step_text
from ivalue.values.random_state import random_state_of
from ivalue.values.tree.structure import Entries, children, contents, is_namespace
from ivalue.values.tree.walker import ATOMS, PathBudget, Visit

_NOT_STATE = "not in the module's state dict"
_BESIDE_ITEMS = "an attribute of a dict"
_ITEM_BYTES = 64  # about what a Python object in a list takes
_ITEMS_PER_CONTAINER = 16  # each later walk spends that much longer on a list than on an item
_ITEMS_PER_BYTE = 5


def clean(value: Any) -> tuple[Any, list[Omission]]:
    """Return `value` as plain data on the CPU, and what that lacks. No tensor is copied.

    A module becomes its state dict.
    """
    cleaner = Cleaner(())
    return cleaner.run(value), cleaner.losses()


def is_any_module(value: Any) -> bool:
    """Whether `value` is a pickled `nn.Module` or a script module."""
    return (
        is_module(attributes_of(value)) if isinstance(value, Foreign) else is_script_module(value)
    )


def outside_state(module: Any) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of a module that its state dict lacks, unless they are empty."""
    if isinstance(module, Foreign):
        named = attributes_of(module)
        attributes = [*named.items(), *named["_buffers"].items()]
    else:
        attributes = list(vars(module).items())
    kept = {key for key, _ in state_entries(module) or () if isinstance(key, str)}.union(
        MODULE_TABLES
    )
    for name, value in attributes:
        is_empty = value is None or (isinstance(value, dict | set) and not value)
        if type(name) is str and name not in kept and not is_empty:
            yield name, value


class Cleaner(PlainRebuilder):
    """The walk behind `clean`."""

    def __init__(self, base: Path) -> None:
        super().__init__()
        self._omissions: list[Omission] = []
        self._base, self._paths = base, PathBudget()
        self._named_code: set[int] = set()
        self._met: set[int] = set()
        self._in_lost_keys: set[int] = set()
        self._repeats = self._read = self._name_bytes = self._excess_items = 0

    def visited(self) -> Container[object]:
        """Return the ids of the parts of the input that the result has."""
        return self._seen.keys() - self._in_lost_keys

    def losses(self) -> list[Omission]:
        """Return what was passed over, but for references to parts that the result has."""
        written = self.visited() if self._omissions else ()
        return [each for each in self._omissions if not _is_reference(each.value, written)]

    def _omit(self, value: Any, reason: str, *steps: object) -> None:
        path = self._paths.charge((*self._base, *self.path, *steps))
        self._omissions.append(Omission(path, reason, value))

    def visit(self, node: Any) -> Visit[Any]:
        if is_any_module(node):
            return self._module(node)
        if isinstance(node, Foreign) and node.name == "collections.defaultdict" and node.args:
            self._omit(node.args[0], _BESIDE_ITEMS, Attribute("default_factory"))
        if isinstance(node, dict) and type(node) not in (dict, OrderedDict):
            self._omit_extras(node)
            if isinstance(node, Counter):
                return self.fill(self.remember(node, Counter()), node)
        if is_namespace(node) or isinstance(node, defaultdict):
            source = node if isinstance(node, defaultdict) else vars(node)
            return self.fill(self.remember(node, {}), source)
        if isinstance(node, np.ndarray | np.void) and not is_tensor(node):
            return self.stand_in(node, self._listed(node))
        if (simpler := _simpler(node)) is not None:
            return self.stand_in(node, simpler)
        return super().visit(node)

    def _omit_extras(self, mapping: dict[Any, Any]) -> None:
        """Name what a Counter or a defaultdict holds beside its items."""
        extras = dict(getattr(mapping, "__dict__", {}))
        if not isinstance(factory := getattr(mapping, "default_factory", None), type | None):
            extras["default_factory"] = factory
        for name, part in extras.items():
            self._omit(part, _BESIDE_ITEMS, Attribute(name))

    def _listed(self, value: Any) -> Any:
        """Return an array that is no tensor as lists, in which masked elements are None."""
        self._excess_items += _count_items(value.dtype, value.shape)
        self._excess_items -= _ITEMS_PER_BYTE * value.nbytes
        limits.current().check("repeats", self._excess_items, "the work of listing arrays")
        return (value.astype(str) if value.dtype.kind in "Mm" else value).tolist()

    def key(self, original: Any, rebuilt: Any, position: int) -> Any:
        if is_tensor(original):
            return rebuilt
        if isinstance(original, frozenset):
            rebuilt = tuple(sorted(rebuilt, key=brief))
        if any(map(is_tensor, contents(rebuilt))):
            rebuilt = [rebuilt]  # a ref hashes, but the array that it stands for is no key
        key = super().key(original, rebuilt, position)
        if key is not rebuilt:
            self._omit(original, "a key or set member that plain data can only name", key)
            self._in_lost_keys.update(map(id, contents(original, (object,), self._unlisted)))
        return key

    def _unlisted(self, node: Any) -> Entries | None:
        return None if id(node) in self._in_lost_keys else children(node)

    def leaf(self, node: Any) -> Any:
        if type(node) in ATOMS or isinstance(node, bytearray | Device | DType | Layout | QScheme):
            return node
        if is_tensor(node):
            return self._tensor(node)
        if isinstance(node, Storage):
            return Storage(node.data, node.dtype)
        if isinstance(node, np.bytes_):
            return bytes(node)
        number = python_number(node)
        return leaf_text(node) if number is None else number

    def _tensor(self, tensor: Any) -> Any:
        info = tensor_info(tensor)
        if info.attributes:
            self._omit(dict(info.attributes), "the Python attributes of a tensor")
        if isinstance(tensor, TensorRecord):
            bare = tensor.with_parts(list(map(_without_info, tensor.parts)))
        else:
            bare = tensor.view(np.ndarray)
        if info.is_parameter or info.requires_grad:
            set_tensor_info(bare, TensorInfo(info.is_parameter, info.requires_grad))
        return bare

    def _module(self, module: Any) -> Visit[Any]:
        state: dict[str, Any] = self.remember(module, OrderedDict())
        entries = list(state_entries(module) or ())
        self._omit_the_rest(module)
        for position, (key, child) in enumerate(entries):
            if child is None:
                continue
            step, cleaned = step_text(key, position), (yield key, child)
            if is_any_module(child):
                self._charge(child, step, cleaned)
                named = [(f"{step}.{name}", tensor) for name, tensor in cleaned.items()]
            else:
                named = [(step, cleaned)]
            for name, tensor in named:
                if state.setdefault(name, tensor) is not tensor:
                    raise UnsupportedValueError(f"two tensors would be named {brief(name)}")
        if versions := _layer_versions(state):
            vars(state)["_metadata"] = versions
        return state

    def _charge(self, child: Any, step: str, state: Mapping[str, Any]) -> None:
        """Bound the names that come from modules that are shared or nested deeply."""
        self._count_if_shared(child, len(state))
        self._read += _ITEM_BYTES * (len(state) > 0)
        self._name_bytes += sum(map(len, state)) + (len(step) + _ITEM_BYTES) * len(state)
        limits.current().check_inflation(
            self._read, self._name_bytes, "the text of the tensor names"
        )

    def _count_if_shared(self, part: Any, entries: int) -> None:
        if id(part) in self._met:
            self._repeats += entries
            limits.current().check("repeats", self._repeats, "the entries of shared modules")
        self._met.add(id(part))

    def _omit_the_rest(self, module: Any) -> None:
        if isinstance(module, Foreign):
            named = attributes_of(module)
            for table in (module.state or {}, *(named[name] for name in MODULE_TABLES)):
                self._count_if_shared(table, len(table))
        elif (code := id(module._code_owner())) not in self._named_code:
            self._named_code.add(code)
            self._omit(module._code_entries(), "the code of the script module, with its constants")
        settings = {}
        for name, value in outside_state(module):
            if type(value) in ATOMS:
                settings[name] = value
            else:
                self._omit(value, _NOT_STATE, Attribute(name))
        if settings:
            self._omit(settings, "the settings of a module")


def _without_info(part: Any) -> Any:
    return part.view() if isinstance(part, np.ndarray) else part.with_parts(())


def _is_reference(value: Any, written: Container[object]) -> bool:
    """Whether `value` is one of the objects whose ids are `written`, or holds only such."""
    parts = [value]
    if id(value) not in written and type(value) in (list, tuple, dict) and value:
        parts = list(value.values() if isinstance(value, dict) else value)
    return all(id(part) in written and type(part) not in ATOMS for part in parts)


def _layer_versions(state: Mapping[str, Any]) -> dict[str, dict[str, int]]:
    """Return what quantized linear layers need in `_metadata`, or they look for older names."""
    versions = {}
    for name in state:
        if name.endswith("_packed_params._packed_params"):
            packer = name.rpartition(".")[0]
            versions[packer], versions[packer.rpartition(".")[0]] = {"version": 3}, {"version": 4}
    return versions


def _count_items(dtype: np.dtype[Any], shape: tuple[int, ...]) -> int:
    """Weigh the result of `tolist`. Empty rows and fields that overlap take no bytes."""
    *lists, elements = accumulate(shape, operator.mul, initial=1)
    fields = [_count_items(dtype[name].base, dtype[name].shape) for name in dtype.names or ()]
    each = 1 + dtype.itemsize // 8 if dtype.names is None else _ITEMS_PER_CONTAINER + sum(fields)
    return _ITEMS_PER_CONTAINER * sum(lists) + elements * each


def _simpler(value: Any) -> Any:
    """Return the built-in container or value that stands for `value`, or None to keep it."""
    if isinstance(value, deque | array.array):
        return list(value)
    if isinstance(value, frozenset):
        return set(value)
    if isinstance(value, range | slice):
        return {"start": value.start, "stop": value.stop, "step": value.step}
    if isinstance(value, EnumValue):
        return value.value
    if (entry := find_by_class(type(value))) is not None and entry.form == "custom_class":
        return entry.get_state(value), entry.name  # as if its class were not registered
    return random_state_of(value)
