"""Write values as torch prints them."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

from ivalue.errors import brief, printable
from ivalue.tensors.basics import dtype_of
from ivalue.tensors.tensor_record import UNDEFINED
from ivalue.tensors.torch_records import as_record
from ivalue.types.kinds import Kind
from ivalue.types.lexer import quote
from ivalue.types.model import ANY, FLOAT, INT, DictType, ListType, OptionalType, TupleType, Type
from ivalue.values.class_registry import type_name
from ivalue.values.equality import kind_of
from ivalue.values.inference import infer_loaded
from ivalue.values.leaves import own_type
from ivalue.values.objects import Object
from ivalue.values.tree.walker import Visit, Walker, at_once


def float_text(number: float) -> str:
    """Format a float as torch does: 17 significant digits, and a dot after a whole number."""
    if math.isfinite(number) and abs(number) < 1e10 and number.is_integer():
        return f"{number:.0f}."
    return f"{number:.17g}"


def value_text(declared: Type, payload: Any, *, literal: bool, longest: float = math.inf) -> str:
    """Format a payload. As a `literal`, strings are quoted and unclear containers annotated.

    A container whose text would pass `longest` characters ends in an ellipsis.
    """
    return _Printer(literal, longest).run((declared, payload))


class _Printer(Walker[str]):
    """Each node is `(declared type, payload)`."""

    def __init__(self, literal: bool, longest: float) -> None:
        super().__init__()
        self._literal, self._longest = literal, longest

    def identity(self, node: Any) -> Hashable:
        return node[0], id(node[1])

    def cycle(self, node: Any) -> Visit[str]:
        return at_once("...")

    def visit(self, node: Any) -> Visit[str]:
        declared, payload = node
        if isinstance(declared, OptionalType) and payload is not None:
            declared = declared.item
        kind = declared.kind or kind_of(payload)
        if kind not in (Kind.LIST, Kind.TUPLE, Kind.DICT):
            return self._leaf(kind, payload)
        if declared.kind is None:
            declared = self._shallow_type(kind, payload)
        texts, length = [], 0
        is_tuple, is_dict = kind is Kind.TUPLE, kind is Kind.DICT
        for at, item in enumerate(payload):
            part = declared.parts[at if is_tuple else 0]
            text = self._number(part, item) or (yield at, (part, item))
            if is_dict:
                part, value = declared.parts[1], payload[item]
                text += ": " + (self._number(part, value) or (yield item, (part, value)))
            length += len(text) + 2
            if length > self._longest:
                texts.append(text[: max(0, int(self._longest) - length + len(text))] + "...")
                break
            texts.append(text)
        joined = ", ".join(texts)
        if kind is Kind.TUPLE:
            return f"({joined}{',' * (len(payload) == 1)})"
        text = f"[{joined}]" if kind is Kind.LIST else f"{{{joined}}}"
        if self._literal and (not payload or any(part.kind is None for part in declared.parts)):
            return f"annotate({declared},{' ' * (kind is Kind.LIST)}{text})"
        return text

    @staticmethod
    def _number(declared: Type, item: Any) -> str | None:
        """Format the items of which there can be most, without a visit."""
        if own_type(item) is not declared:
            return None
        return str(item) if declared is INT else float_text(item) if declared is FLOAT else None

    @staticmethod
    def _shallow_type(kind: Kind, payload: Any) -> Type:
        """Type a container that stands where Any is declared, without walking all below it."""
        if kind is Kind.TUPLE:
            return TupleType([ANY] * len(payload))
        items = [*payload, *payload.values()] if kind is Kind.DICT else payload
        if any(kind_of(item) in (Kind.LIST, Kind.TUPLE, Kind.DICT) for item in items):
            return ListType(ANY) if kind is Kind.LIST else DictType(ANY, ANY)
        return infer_loaded(payload, {})[0]

    def _leaf(self, kind: Kind, payload: Any) -> str:
        match kind:
            case Kind.DOUBLE:
                return float_text(payload)
            case Kind.COMPLEX:
                imaginary = float_text(payload.imag)
                return f"{float_text(payload.real)}{'+' * (imaginary[0] != '-')}{imaginary}j"
            case Kind.STRING:
                return quote(payload) if self._literal else payload
            case Kind.DEVICE:
                return f'torch.device("{payload}")' if self._literal else str(payload)
            case Kind.ENUM if hasattr(type(payload), "__members__"):
                return f"{type_name(type(payload))}.{payload.name}"
            case Kind.GENERATOR if hasattr(payload, "initial_seed"):
                return f'torch.Generator(device="{payload.device}", seed={payload.initial_seed()})'
            case Kind.TENSOR if payload is not UNDEFINED:
                shape = (as_record(payload) or payload).shape
                return f"<Tensor {dtype_of(payload)}{list(shape)}>"
            case Kind.OBJECT if not isinstance(payload, Object):
                return f"<{type_name(type(payload))} object>"
            case Kind.OPAQUE | Kind.BLOB | Kind.FUTURE:
                return brief(payload)
        return printable(repr(payload))
