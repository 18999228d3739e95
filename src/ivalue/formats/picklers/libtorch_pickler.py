"""The typed dialect of C++ `torch::pickle_save`, which TorchScript archives use too."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import lru_cache
from itertools import repeat
from pickle import (
    APPENDS,
    BUILD,
    EMPTY_DICT,
    EMPTY_LIST,
    EMPTY_TUPLE,
    MARK,
    NEWOBJ,
    REDUCE,
    TUPLE,
    TUPLE1,
    TUPLE2,
)
from typing import Any

from ivalue.errors import Attribute, ConversionError, UnsupportedValueError, brief, describe
from ivalue.formats.array_bytes import FloatCast
from ivalue.formats.picklers.opcodes import BOOLS, encode_int, encode_ints
from ivalue.formats.picklers.pickler import Pickler, foreign_custom_class
from ivalue.formats.picklers.tensor_calls import no_hooks
from ivalue.tensors.basics import is_tensor, require_data
from ivalue.tensors.devices import Device
from ivalue.tensors.info import tensor_info
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.tensors.sparse import SparseTensor
from ivalue.tensors.torch_records import as_record
from ivalue.types import model
from ivalue.types.dtypes import DType, Layout
from ivalue.types.model import ANY, ClassType, DictType, EnumType, ListType, TupleType, Type
from ivalue.types.relations import erase, only_alternative, with_parts
from ivalue.values.cells import Cell
from ivalue.values.class_registry import find_by_class
from ivalue.values.foreign import Foreign
from ivalue.values.identity_dict import DICTS
from ivalue.values.inference import Inference, Typed
from ivalue.values.leaves import INT64, classify, is_device
from ivalue.values.objects import Box, EnumValue, Object
from ivalue.values.tree.walker import SAME_PLACE, Visit

_LIST_BUILDERS: dict[Type, str] = {
    model.INT: "build_intlist",
    model.FLOAT: "build_doublelist",
    model.BOOL: "build_boollist",
    model.TENSOR: "build_tensorlist",
}
_KEY_TYPES = {model.INT, model.FLOAT, model.COMPLEX, model.BOOL, model.STR, model.DEVICE}
_KEY_TYPES_OR_TENSOR = {*_KEY_TYPES, model.TENSOR}
_PARSED_BY_CPP = {*_KEY_TYPES_OR_TENSOR, model.NONE, model.SCALAR, ANY}


class Fields(dict[str, Any]):
    """The attributes of an object, in the order of its class. Unlike a dict, they carry no type."""


class _LenientInference(Inference):
    """Leaves refusals to the pickler, which knows what C++ can hold."""

    def _leaf(self, value: Any) -> Typed:
        if isinstance(value, Cell):
            with value.borrow_content() as content:
                return ANY if isinstance(content, Cell) else self._leaf(content)[0], value
        try:
            return super()._leaf(value)
        except ConversionError:
            return ANY, value


@lru_cache(maxsize=1024)
def _without_definitions(declared: Type) -> Type:
    """Return the nearest type that C++ can parse with no source to define names."""
    if isinstance(declared, TupleType):
        return TupleType(map(_without_definitions, declared.items)) if declared.items else ANY
    parts = [_without_definitions(part) for part in declared.parts]
    if isinstance(declared, ListType | DictType) or (parts and ANY not in parts):
        return with_parts(declared, parts)
    return declared if declared in _PARSED_BY_CPP else ANY


class LibtorchPickler(Pickler):
    """Writes what C++ reads. A list or dict gets the type of the IValue around it, or its own.

    An archive that defines its classes passes `object_state`, which returns the `Fields` of an
    Object, or what its `__getstate__` gives. Objects, enums and named types are then allowed.
    """

    finds_storages_by_key = False

    def __init__(
        self,
        borrows: ExitStack,
        keep_foreign: bool,
        cast: FloatCast | None = None,
        object_state: Callable[[Object], Any] | None = None,
    ) -> None:
        super().__init__(borrows, keep_foreign, cast)
        self._object_state = object_state
        self._inference = _LenientInference(None)
        self._declared: Type = ANY  # of the next node to be visited
        self._atoms[int] = self._int64

    def _int64(self, number: int) -> bytes:
        if number not in INT64:
            raise UnsupportedValueError(f"libtorch has no integer as large as {brief(number)}")
        return encode_int(number)

    def _storage_class(self, dtype: DType) -> str:
        return dtype.scalar_name + "Storage"

    def _typed(
        self, entries: Iterable[tuple[object, Any]], types: Iterable[Type]
    ) -> Iterator[tuple[object, Any]]:
        """Pass `entries` on, declaring the type of each just before it is visited."""
        for entry, self._declared in zip(entries, types, strict=False):
            yield entry

    def visit(self, node: Any) -> Visit[bytes]:
        declared, self._declared = self._declared, ANY
        if (encode := self._atoms.get(type(node))) is not None:
            self._emit(encode(node))
        elif is_tensor(node):
            yield from self._tensor(node)
        elif isinstance(node, Box):
            entries = [(SAME_PLACE, node._payload)]
            yield from self._each(self._typed(entries, [erase(node._type)]))
        elif isinstance(node, Cell):
            yield from self._each(self._typed([(SAME_PLACE, self._content_of(node))], [declared]))
        elif isinstance(node, Fields):
            self._emit(EMPTY_DICT)
            yield from self._entries({Attribute(name): node[name] for name in node}, ANY)
        elif isinstance(node, list):
            yield from self._list(node, self._type_of(node, ListType, declared))
        elif isinstance(node, DICTS):
            yield from self._dict(node, self._type_of(node, DictType, declared))
        elif isinstance(node, tuple):
            found = only_alternative(declared, TupleType)
            types = found.items if found and len(found.items) == len(node) else None
            yield from self._tuple(self._typed(enumerate(node), types or repeat(ANY)), len(node))
        else:
            yield from self._leaf(node)
        self._declared = declared  # after a key, it is still wanted for the value
        return self._store()

    def _type_of(self, node: Any, sort: type[Type], declared: Type) -> Any:
        return only_alternative(declared, sort) or self._inference.infer(node)[0]

    def _tag(self, declared: Type) -> bytes:
        tagged = declared if self._object_state else _without_definitions(declared)
        return self._memo.text(str(tagged)) + TUPLE2 + REDUCE

    def _list(self, node: list[Any], declared: ListType) -> Visit[Any]:
        builder = _LIST_BUILDERS.get(declared.item)
        self._emit(self._memo.name("torch.jit._pickle", builder or "restore_type_tag"))
        self._emit(EMPTY_LIST + MARK)
        yield from self._each(self._typed(enumerate(node), repeat(declared.item)))
        self._emit(APPENDS + (TUPLE1 + REDUCE if builder else self._tag(declared)))

    def _dict(self, node: Any, declared: DictType) -> Visit[Any]:
        if declared.key not in _KEY_TYPES_OR_TENSOR:
            for key in node:
                if self._inference._leaf(key)[0] not in _KEY_TYPES_OR_TENSOR:
                    raise UnsupportedValueError(
                        f"libtorch has no dict with {describe(key)} as a key"
                    )
            declared = DictType(ANY, declared.value)
        self._emit(self._memo.name("torch.jit._pickle", "restore_type_tag") + EMPTY_DICT)
        yield from self._entries(node, declared.value)
        self._emit(self._tag(declared))

    def _entries(self, node: Any, value_type: Type) -> Visit[Any]:
        return self._assign(self._typed(node.items(), repeat(value_type)))

    def _tensor(self, tensor: Any) -> Visit[Any]:
        require_data(tensor)
        info, record = tensor_info(tensor), as_record(tensor)
        if record is None or record.is_dense:
            self._dense(tensor, info, self._cast)
        elif isinstance(record, QuantizedTensor):
            self._quantized(record, info)
        elif isinstance(record, SparseTensor) and record.layout in (
            Layout.sparse_coo,
            Layout.sparse_csr,
        ):
            self._emit(self._memo.name("torch._utils", "_rebuild_sparse_tensor") + MARK)
            self._emit(encode_int(record.layout.code) + encode_ints(record.shape))
            self._emit(BOOLS[info.requires_grad])
            yield from self._each((SAME_PLACE, part) for part in record.parts)
            self._emit(no_hooks(self._memo) + TUPLE)
        else:
            raise UnsupportedValueError(f"libtorch cannot read {record!r}")
        self._emit(REDUCE)

    def _leaf(self, node: Any) -> Visit[Any]:
        entry = find_by_class(type(node))
        if entry is not None and entry.form == "custom_class":
            state = entry.get_state(node)
            results = {each.name: each.result for each in entry.signatures}
            return self._object(entry.name, Box.wrap(results.get("__getstate__", ANY), state))
        if isinstance(node, Foreign):
            self._allow_foreign(node.name)
            if (custom := foreign_custom_class(node)) is not None:
                return self._object(*custom)
        found, payload = classify(node) or (ANY, node)
        if isinstance(node, Object) and isinstance(found, ClassType):
            self._allow_definition(found.name)
            state = Fields(vars(node)) if self._object_state is None else self._object_state(node)
            return self._object(found.name, state)
        if isinstance(node, EnumValue | enum.Enum) and isinstance(found, EnumType):
            self._allow_definition(found.name)
            return self._enum(found.name, node.value)
        if is_device(node):
            self._emit(self._memo.name("torch", "device") + self._memo.text(str(Device(node))))
            self._emit(TUPLE1 + REDUCE)
            return self._each(())
        if type(payload) not in self._atoms:
            raise UnsupportedValueError(f"libtorch has no value for {describe(node)}")
        return self._each([(SAME_PLACE, payload)])

    def _allow_definition(self, name: str) -> None:
        if self._object_state is None and not self._keep_foreign:
            raise UnsupportedValueError(
                f"libtorch reads {brief(name)} only from an archive that defines it"
            )

    def _class(self, name: str) -> None:
        module, _, short_name = name.rpartition(".")
        self._emit(self._memo.name(module, short_name))

    def _object(self, name: str, state: Any) -> Visit[Any]:
        self._class(name)
        self._emit(EMPTY_TUPLE + NEWOBJ)
        yield from self._each([(SAME_PLACE, state)])
        self._emit(BUILD)

    def _enum(self, name: str, value: Any) -> Visit[Any]:
        self._class(name)
        yield from self._each([(SAME_PLACE, value)])
        self._emit(REDUCE)
