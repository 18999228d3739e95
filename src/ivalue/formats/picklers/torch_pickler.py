"""The dialect of `torch.save`. Tensors and plain data use only what torch's safe mode allows."""

from __future__ import annotations

import enum
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import ExitStack
from pickle import (
    APPENDS,
    BUILD,
    EMPTY_DICT,
    EMPTY_LIST,
    MARK,
    NEWOBJ,
    NEWOBJ_EX,
    REDUCE,
    TUPLE,
    TUPLE2,
)
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.errors import Attribute, UnsupportedValueError, describe
from ivalue.formats.array_bytes import FloatCast
from ivalue.formats.picklers.long_containers import SMALL_TUPLE, encode_items, plain_parts
from ivalue.formats.picklers.opcodes import (
    BOOLS,
    encode_int,
    encode_name,
    encode_text,
    encode_tuple,
)
from ivalue.formats.picklers.pickler import Pickled, Pickler, entries_of, foreign_custom_class
from ivalue.formats.picklers.storage_plan import Use
from ivalue.formats.picklers.tensor_calls import no_hooks
from ivalue.formats.picklers.well_known import Name, Recipe, array_recipe, name_of, recipe_of
from ivalue.tensors.basics import is_tensor, require_data
from ivalue.tensors.bridge import as_constant, is_torch_instance
from ivalue.tensors.devices import Device, Size
from ivalue.tensors.info import TensorInfo, tensor_info
from ivalue.tensors.nested import NestedTensor
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.tensors.sparse import SparseTensor
from ivalue.tensors.storage import as_storage, is_storage
from ivalue.tensors.tensor_record import MetaTensor, TensorRecord
from ivalue.tensors.torch_records import as_record
from ivalue.types.dtypes import DType, Layout
from ivalue.values.cells import Cell
from ivalue.values.class_registry import CONTENTS, FACTORIES, RegisteredClass, find_by_class
from ivalue.values.foreign import Foreign
from ivalue.values.identity_dict import DICTS
from ivalue.values.leaves import is_device, python_number
from ivalue.values.objects import Box, EnumValue, Object
from ivalue.values.tree.node import attribute_entries
from ivalue.values.tree.structure import children, is_namespace
from ivalue.values.tree.walker import SAME_PLACE, Visit, at_once

_WITHOUT_TORCH = (np.ndarray, TensorRecord)
_LONG, _BULK_LEVELS = 32, 4
_WIDEST_SAFE_INT = 255 * 8 - 1


class _NeedsMemoError(Exception):
    """A list or dict that was written in bulk, with no slot in the memo, is met again."""


class TorchPickler(Pickler):
    """Writes what `torch.load` reads."""

    finds_storages_by_key = True

    def __init__(
        self,
        borrows: ExitStack,
        keep_foreign: bool,
        cast: FloatCast | None = None,
        adapt: bool = False,
    ) -> None:
        """With `adapt`, an integer too wide for safe mode is written as its digits."""
        super().__init__(borrows, keep_foreign, cast)
        self._adapt = adapt
        self._atoms.update({int: self._int, bytes: self._bytes, Name: self._name})
        self._bulk_levels = _BULK_LEVELS
        self._in_bulk: set[int] = set()

    def dump(self, value: Any) -> Pickled:
        try:
            return super().dump(value)
        except _NeedsMemoError:
            again = TorchPickler(self._borrows, self._keep_foreign, self._cast, self._adapt)
            again._bulk_levels = 0
            return again.dump(value)

    def _int(self, number: int) -> bytes:
        if number.bit_length() <= 64:
            return encode_int(number)
        if self._adapt and number.bit_length() > _WIDEST_SAFE_INT:
            return self._memo.text(str(number))
        return self._memo.known.get(number) or self._memo.define(number, encode_int(number))

    def _bytes(self, data: bytes) -> bytes:
        memo, key = self._memo, (data,)
        if (known := memo.known.get(key)) is not None:
            return known
        call = memo.name("_codecs", "encode") + encode_text(data.decode("latin1"))
        return memo.define(key, call + memo.text("latin1") + TUPLE2 + REDUCE)

    def _name(self, name: Name) -> bytes:
        return self._memo.name(*name)

    def _storage_class(self, dtype: DType) -> str | None:
        return dtype.storage_class

    def cycle(self, node: Any) -> Visit[bytes]:
        # These are made after what they hold. A mutable value on the way back ends the loop.
        if isinstance(node, tuple | set | frozenset | slice | Foreign | Box | Cell):
            return self.visit(node)
        return super().cycle(node)

    def visit(self, node: Any) -> Visit[bytes]:
        cls = type(node)
        if cls is list or cls is dict:
            return self._container(node)
        if is_tensor(node):
            return self._tensor(node)
        if (entry := find_by_class(cls)) is not None:
            return self._made(node, _registered_recipe(node, entry))
        if cls is not OrderedDict and isinstance(node, dict | list | tuple):
            _refuse_tensor_attributes(node)
        if isinstance(node, Size) or is_torch_instance(node, "Size"):
            return self._made(node, Recipe(Name("torch", "Size"), (tuple(node),)))
        if isinstance(node, tuple):
            return self._whole_tuple(node)
        if isinstance(node, Box | Cell):
            return self._in_place_of(
                node._payload if isinstance(node, Box) else self._content_of(node)
            )
        return self._other(node)

    def _other(self, node: Any) -> Visit[bytes]:
        if is_storage(node):
            return self._storage(node)
        if (plain := self._atom_of(node)) is not None or node is None:
            return self._in_place_of(plain)
        if (recipe := self._recipe_of(node)) is not None:
            return self._made(node, recipe)
        if isinstance(node, (list, *DICTS)):
            return self._container(node)
        can_register = isinstance(node, enum.Enum) or hasattr(node, "__dataclass_fields__")
        advice = "save its state_dict()" if hasattr(type(node), "state_dict") else "save its data"
        advice = "ivalue.register lets its class through" if can_register else advice
        raise UnsupportedValueError(f"cannot save {describe(node)} ({advice})")

    def _atom_of(self, node: Any) -> Any:
        """Return the number, string or name that `node` is written as, or None."""
        if (number := python_number(node)) is not None:
            return number
        if isinstance(node, str | bytes):
            return str.__str__(node) if isinstance(node, str) else bytes(node)
        if isinstance(node, Foreign) and node.pickle_form == "global":
            return self._foreign_name(node.name, node.pickle_module)
        if (constant := as_constant(node)) is not None and not isinstance(constant, Layout):
            return Name("torch", constant.name)
        if node is Ellipsis:
            return Name("builtins", "Ellipsis")
        return name_of(node) if isinstance(node, type) and node in FACTORIES else None

    def _foreign_name(self, name: str, module: str | None = None) -> Name:
        self._allow_foreign(name)
        module = name.rpartition(".")[0] if module is None else module
        return Name(module, name.removeprefix(module + "."))

    def _recipe_of(self, node: Any) -> Recipe | None:
        if isinstance(node, Foreign):
            return self._foreign_recipe(node)
        if isinstance(node, Object):
            name = self._foreign_name(node._class_type.name)
            return Recipe(name, state=vars(node), is_new=True)
        if isinstance(node, EnumValue):
            return Recipe(self._foreign_name(node.type.name), (node.value,))
        if (layout := as_constant(node)) is not None:
            return Recipe(Name("torch.serialization", "_get_layout"), (repr(layout),))
        if is_device(node):
            device = Device(node)
            place = (device.type,) if device.index is None else (device.type, device.index)
            return Recipe(Name("torch", "device"), place)
        return recipe_of(node)

    def _foreign_recipe(self, foreign: Foreign) -> Recipe:
        name = self._foreign_name(foreign.name, foreign.pickle_module)
        if (custom := foreign_custom_class(foreign)) is not None:
            return _script_object(*custom)
        entries = foreign.pickle_entries
        return Recipe(
            name if foreign.pickle_callee is None else foreign.pickle_callee,
            foreign.args,
            foreign.state,
            foreign.pickle_items,
            None if entries is None else entries.items(),
            is_new=foreign.pickle_form == "new",
            keywords=foreign.pickle_kwargs,
        )

    def _in_place_of(self, value: Any) -> Visit[bytes]:
        if (encode := self._atoms.get(type(value))) is None:
            return (yield SAME_PLACE, value)
        self._emit(encode(value))
        return encode(value)  # a string is in the memo by now

    def _made(self, node: Any, recipe: Recipe) -> Visit[bytes]:
        yield from self._each([(SAME_PLACE, recipe.callee)])
        if recipe.is_new and isinstance(node, tuple):
            yield from self._tuple(children(node) or (), len(node))
        else:
            yield from self._arguments(*recipe.arguments)
        if recipe.keywords:
            yield SAME_PLACE, recipe.keywords
        self._emit(NEWOBJ_EX if recipe.keywords else NEWOBJ if recipe.is_new else REDUCE)
        recall = self.remember(node, self._store())
        if recipe.items is not None:
            yield from self._append(recipe.items)
        if recipe.entries is not None:
            yield from self._assign(
                entries_of(node) if isinstance(node, OrderedDict) else recipe.entries
            )
        if recipe.state is not None:
            if type(recipe.state) is dict and (is_namespace(node) or find_by_class(type(node))):
                yield from self._attributes(recipe.state)
            else:
                yield from self._each([(SAME_PLACE, recipe.state)])
            self._emit(BUILD)
        return recall

    def _container(self, node: Any) -> Visit[bytes]:
        if id(node) in self._in_bulk:
            raise _NeedsMemoError
        is_list = isinstance(node, list)
        put, recall = self._memo.reserve()
        self._emit((EMPTY_LIST if is_list else EMPTY_DICT) + put)
        self.remember(node, recall)
        if len(node) > _LONG and (inner := self._plain_parts(node)) is not None:
            self._in_bulk |= inner
            self._emit(encode_items(node))
        elif node:
            yield from self._append(node) if is_list else self._assign(entries_of(node))
        return recall

    def _plain_parts(self, node: Any) -> set[int] | None:
        # Only near the top: each container on the way down may look through the same parts again.
        room = min(limits.current().depth, 3 * _BULK_LEVELS) - len(self._keys)
        levels = max(min(self._bulk_levels, room), 0)
        inner = plain_parts(node, levels, self._seen.keys()) if type(node) in (list, dict) else None
        if inner and not inner.isdisjoint(self._in_bulk):
            raise _NeedsMemoError
        return inner

    def _append(self, items: Iterable[Any]) -> Visit[Any]:
        self._emit(MARK)
        yield from self._each(enumerate(items))
        self._emit(APPENDS)

    def _whole_tuple(self, node: tuple[Any, ...]) -> Visit[bytes]:
        yield from self._tuple(children(node) or (), len(node))
        if len(node) <= SMALL_TUPLE and all(type(item) in self._atoms for item in node):
            # Spelled out each time, so that the bytes do not depend on which ones Python shares.
            return encode_tuple([self._atoms[type(item)](item) for item in node])
        return self._store()

    def _storage(self, node: Any) -> Visit[bytes]:
        storage = as_storage(node)
        self._leave_gap(Use("storage", storage.data, storage.dtype, storage.device))
        return at_once(self._store())

    def _tensor(self, tensor: Any) -> Visit[bytes]:
        info = tensor_info(tensor)
        attributes = info.attributes
        if not isinstance(tensor, _WITHOUT_TORCH):
            require_data(tensor)
            attributes = {**attributes, **vars(tensor)} if attributes else vars(tensor)
        elif info.is_numpy_array:
            return (yield from self._made(tensor, array_recipe(tensor)))
        subclass = info.subclass if self._keep_foreign else None
        if subclass or (attributes and not info.is_parameter):
            cls = self._foreign_name(subclass) if subclass else Name("torch", "Tensor")
            self._emit(self._memo.name("torch._tensor", "_rebuild_from_type_v2") + MARK)
            yield from self._rebuild(tensor, info, encode_name(*cls))
            yield from self._attributes(attributes or {})
            self._emit(TUPLE)
        elif info.is_parameter:
            rebuild = "_rebuild_parameter_with_state" if attributes else "_rebuild_parameter"
            self._emit(self._memo.name("torch._utils", rebuild) + MARK)
            yield from self._rebuild(tensor, info._replace(requires_grad=False))
            self._emit(REDUCE + BOOLS[info.requires_grad] + no_hooks(self._memo))
            if attributes:
                yield from self._attributes(attributes)
            self._emit(TUPLE)
        else:
            yield from self._rebuild(tensor, info)
        self._emit(REDUCE)
        return self._store()

    def _attributes(self, attributes: Any) -> Visit[Any]:
        self._emit(EMPTY_DICT)
        return self._assign(attribute_entries(attributes.items()))

    def _rebuild(self, tensor: Any, info: TensorInfo, between: bytes = b"") -> Iterable[Any]:
        """Write the function that rebuilds `tensor`, then `between`, then its arguments."""
        record = as_record(tensor)
        if record is None or record.is_dense:
            self._dense(tensor, info, self._cast, between)
        elif isinstance(record, QuantizedTensor):
            self._quantized(record, info, between)
        else:
            rebuild, arguments = self._record_call(record, info)
            self._emit(self._memo.name("torch._utils", rebuild) + between)
            return self._arguments(*arguments)
        return ()

    def _record_call(self, record: TensorRecord, info: TensorInfo) -> tuple[str, tuple[Any, ...]]:
        if isinstance(record, SparseTensor):
            coalesced = (record.is_coalesced,) if record.layout is Layout.sparse_coo else ()
            data = (*record.parts, Size(record.shape), *coalesced)
            return "_rebuild_sparse_tensor", (record.layout, data)
        if isinstance(record, NestedTensor):
            return "_rebuild_nested_tensor", (record.parts[-1], *record.parts[:-1])
        if not isinstance(record, MetaTensor):
            raise UnsupportedValueError("the undefined tensor cannot be saved")
        dtype = (self._cast and self._cast.of(record)) or record.dtype
        arguments = (dtype, record.shape, record.strides, info.requires_grad)
        return "_rebuild_meta_tensor_no_storage", arguments


def _refuse_tensor_attributes(container: Any) -> None:
    """A subclass is written as its items, which many mirror in their attributes."""
    tensors = [pair for pair in getattr(container, "__dict__", {}).items() if is_tensor(pair[1])]
    items = {id(item) for _, item in children(container) or ()} if tensors else ()
    for name, tensor in tensors:
        if id(tensor) not in items:
            raise UnsupportedValueError(
                f"{describe(container)} is saved as its items, which would lose this tensor"
            ).at(Attribute(name))


def _script_object(name: str, state: Any) -> Recipe:
    return Recipe(Name("torch", "ScriptObject"), state=(state, name), is_new=True)


def _registered_recipe(value: Any, entry: RegisteredClass) -> Recipe:
    state = entry.get_state(value)
    module, _, short_name = entry.name.rpartition(".")
    name = Name(module, short_name)
    match entry.form:
        case "custom_class":
            return _script_object(entry.name, state)
        case "enum":
            return Recipe(name, (state,))
        case "named_tuple":
            return Recipe(name, state, is_new=True)
    contents = state.pop(CONTENTS, None)
    items, entries = (None, contents.items()) if type(contents) is dict else (contents, None)
    if not hasattr(value, "__dict__"):  # the forms in which pickle sets slots
        state = list(state.values()) if hasattr(value, "__setstate__") else (None, state)
    return Recipe(name, (), state, items, entries, is_new=True)
