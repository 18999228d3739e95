"""The kinds of argument in a program's JSON, and the names that they refer to."""

from __future__ import annotations

from collections.abc import Iterable

from ivalue.formats.pt2.fields import Json, choice

UNIONS = ("as_optional_tensor", "as_sym_int", "as_sym_float", "as_sym_bool")
LISTS = {
    f"{kind}s": kind
    for kind in ("as_tensor", "as_int", "as_float", "as_bool", "as_string", *UNIONS)
} | {"as_nested_tensors": "as_tensors", "as_int_lists": "as_ints", "as_float_lists": "as_floats"}
"""The kind of the items of each kind of list."""


def names_in(arguments: Iterable[Json]) -> set[str]:
    """Return the names of the tensors and numbers among some arguments."""
    names: set[str] = set()
    for kind, held in map(choice, arguments):
        if kind == "as_tensor":
            names.add(held["name"])
        elif kind in UNIONS:
            names |= {held["as_name"]} if "as_name" in held else names_in([held])
        elif LISTS.get(kind) in ("as_tensor", "as_tensors", *UNIONS):
            names |= names_in({LISTS[kind]: each} for each in held)
    return names


def names_read(nodes: Iterable[Json]) -> set[str]:
    return names_in(each["arg"] for node in nodes for each in node["inputs"])


def retargeted(node: Json, target: str, named: Json) -> Json:
    """Return a node with the results and the origin of `node` that makes another call."""
    inputs = [{"name": name, "arg": argument} for name, argument in named.items()]
    return node | {"target": target, "inputs": inputs}
