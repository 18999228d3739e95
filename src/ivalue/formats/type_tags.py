"""Box a loaded value with the types that its file records."""

from __future__ import annotations

from typing import Any

from ivalue.errors import ConversionError, FormatError, ParseError, brief
from ivalue.types.model import DictType, ListType, Type
from ivalue.types.parsing import parse_type
from ivalue.values.box import IValue
from ivalue.values.conversion import convert
from ivalue.values.inference import infer_loaded


def typed_value(value: Any, tags: list[tuple[Any, str]]) -> IValue:
    """Return `value` as an IValue. A recorded type that its content contradicts is an error."""
    by_text: dict[str, list[Any]] = {}
    for container, text in tags:
        by_text.setdefault(text, []).append(container)
    recorded: dict[int, Type] = {}
    for text, containers in by_text.items():
        try:
            declared = parse_type(text)
            checked = convert(containers, ListType(declared))  # what they share is checked once
        except (ParseError, ConversionError) as error:
            # Classes and named tuples lose their types in a pickle, so theirs is left to inference.
            if "__torch__" in text:
                continue
            raise FormatError(
                f"a value recorded as {brief(text)} is not one: {error.args[0]}"
            ) from None
        if isinstance(declared, ListType | DictType):
            pairs = zip(containers, checked, strict=True)
            recorded |= {id(given): declared for given, same in pairs if given is same}
    return IValue.wrap(*infer_loaded(value, recorded))
