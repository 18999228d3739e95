"""The schemas of torch's operators, parsed by name as they are asked for.

scripts/generate_schema_table.py writes the table. Tabs part each line into a schema, the object in
`torch._C` that has a Python binding of it, and some of its tags. Lines are sorted by operator, and
the overloads of one operator stand in the order in which torch tries them.
"""

from __future__ import annotations

import os
from bisect import bisect_left, bisect_right
from functools import cache, lru_cache

from ivalue import limits
from ivalue.operators.schemas import Schema, parse_schema

TABLE_PATH = os.path.join(os.path.dirname(__file__), "schema_table.txt")


@cache
def _lines() -> list[str]:
    with open(TABLE_PATH, encoding="utf-8") as table:
        return table.read().splitlines()


def operator_name(text: str) -> str:
    """Return the `aten::add` of a schema's text or of `aten::add.Tensor`."""
    return text.partition("(")[0].partition(".")[0]


def _lines_of(name: str) -> list[str]:
    lines = _lines()
    start = bisect_left(lines, name, key=operator_name)
    return lines[start : bisect_right(lines, name, start, key=operator_name)]


@lru_cache(maxsize=4096)
def table_schemas(name: str) -> tuple[Schema, ...]:
    """Return the overloads of an operator such as `aten::add`, in the order of resolution."""
    # The limits are for input; a caller who tightens them must still find the operators.
    with limits.override(**limits.Limits()._asdict()):
        return tuple(parse_schema(line.partition("\t")[0]) for line in _lines_of(name))


def table_names() -> list[str]:
    """Return the name of every operator in the table, sorted."""
    return list(dict.fromkeys(map(operator_name, _lines())))


def _column(full_name: str, index: int) -> str:
    for line in _lines_of(operator_name(full_name)):
        if line.startswith(full_name + "("):
            return (line + "\t\t").split("\t")[index]
    return ""


def binding_owner(full_name: str) -> str:
    """Return the name of what holds an overload's Python binding in `torch._C`, or ""."""
    return _column(full_name, 1)


def tags_of(full_name: str) -> list[str]:
    """Return which of `pointwise`, `nondeterministic_seeded` and `inplace_view` torch gives it."""
    return _column(full_name, 2).split()
