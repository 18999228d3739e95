"""Box a loaded value with the types that its file records."""

from __future__ import annotations

from functools import cache
from typing import Any

from ivalue.errors import ConversionError, FormatError, ParseError, brief
from ivalue.types.model import DictType, ListType, Type
from ivalue.types.parsing import parse_type
from ivalue.values.box import IValue
from ivalue.values.conversion import convert
from ivalue.values.inference import infer_loaded


def typed_value(value: Any, tags: list[tuple[Any, str]]) -> IValue:
    """Return `value` as an IValue. A recorded type that its content contradicts is an error."""
    parse = cache(parse_type)
    recorded: dict[int, Type] = {}
    for container, text in {id(tag[0]): tag for tag in tags}.values():
        try:
            declared = parse(text)
            if (
                isinstance(declared, ListType | DictType)
                and convert(container, declared) is container
            ):
                recorded[id(container)] = declared
        except (ParseError, ConversionError) as error:
            # Classes and named tuples lose their types in a pickle, so theirs is left to inference.
            if "__torch__" not in text:
                raise FormatError(
                    f"a value recorded as {brief(text)} is not one: {error}"
                ) from None
    return IValue.wrap(*infer_loaded(value, recorded))
