"""Schemas: whatever parses must print, parse back to itself, and bind or refuse a call."""

import contextlib

import ivalue
from ivalue.operators.schema_table import table_names, table_schemas


def seeds():
    for name in table_names()[::25]:
        yield str(table_schemas(name)[0]).encode()
    yield b"a::f(Tensor! x, Dict(str, t(a)[])? y, complex z=1.-2.5j, str s='\\101') -> (int, ...)"
    yield b"f(Union(int, str) x=1, (int, float[2]) y=[1, 2.], Device d='cpu', Any e=[[inf]]) -> ()"


def check(data):
    schema = ivalue.parse_schema(data.decode(errors="replace"))
    text = str(schema)
    try:
        again = ivalue.parse_schema(text)
    except ivalue.Error as error:
        raise AssertionError(f"{text} does not parse back") from error
    assert str(again) == text
    for count in range(4):
        with contextlib.suppress(ivalue.BindError):
            schema.bind(*[None, 1, [2.0]][:count])
