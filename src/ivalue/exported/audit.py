"""Find what `torch.export.load` would import, call or execute for a program, beyond operators.

It evaluates each size with sympy, executes the guards, imports the modules that the nesting of
arguments names, and pastes names and constant strings into Python source.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ivalue.errors import FormatError
from ivalue.exported.expressions import UnsafeTextError, parse
from ivalue.exported.higher_order import LOWERINGS
from ivalue.exported.signature import Signature
from ivalue.exported.targets import HIGHER_ORDER, NUMBER_FUNCTIONS, VMAP, VMAP_MARKS, overload_of
from ivalue.formats.pt2.fields import Json, well_formed
from ivalue.formats.pt2.reader import SavedProgram
from ivalue.formats.reading import Audit, Reading, UnreadFormatError
from ivalue.operators.confinement import reaches_outside
from ivalue.operators.schema_table import operator_name, table_schemas
from ivalue.values.identity_dict import DICTS
from ivalue.values.tree.structure import reachable

_ENDS_A_STRING = re.compile(r"""['"\\\n\r]""")
_NAMES = ("name", "as_name", "forward_arg_names", "field_names")
_PASTED = ("parameter_name", "buffer_name", "tensor_constant_name", "custom_obj_name", "fqn")
_HARMLESS_FACTORIES = {f"builtins.{name}" for name in ("list", "dict", "set", "int", "float")}
_CAST = "prims::convert_element_type"
_OLD_MAP = "torch.ops.map_impl"


class Findings(NamedTuple):
    names: list[str]
    """The Python functions and classes, and the operators that do more than compute."""
    texts: list[tuple[str, str]]
    """What is not the plain thing that it should be, and its text."""


def findings_of(document: Json, examples: Any) -> Findings:
    found = Findings([], [])
    for key, value in _fields(document):
        if key in ("in_spec", "out_spec"):
            _audit_tree(tree := json.loads(value)[1], found, pastes_keys=key == "in_spec")
            if key == "in_spec":
                found.texts.extend(("a keyword", name) for name in _unsound_keywords(tree))
        elif key in ("target", "as_operator") and not _is_harmless(value):
            found.names.append(value)
        elif key in ("expr_str", "guards_code", "range_constraints"):
            try:
                parse(value)
            except UnsafeTextError:
                found.texts.append(("a guard" if key == "guards_code" else "a size", value))
        elif (key in _NAMES and value and not value.isidentifier()) or (
            key in _PASTED and _ENDS_A_STRING.search(value)
        ):
            found.texts.append(("a name", value))
    module = document["graph_module"]
    for key, value in _fields([module["graph"]["inputs"], module["signature"]]):
        if key == "as_string" and _ENDS_A_STRING.search(value):
            found.texts.append(("a constant argument", value))
    # The guards that torch adds name each input by its place in the examples.
    for held in reachable(examples):
        for text in map(repr, held if isinstance(held, DICTS) else ()):
            if '"' in text or "\\" in text:
                found.texts.append(("a key of an example", text))
    return found


def _fields(root: Any) -> Iterator[tuple[str, str]]:
    """Yield each text in some JSON, wherever it stands, with the key that it is under."""
    pending = [("", root)]
    while pending:
        key, field = pending.pop()
        if type(field) is str:
            yield key, field
        elif type(field) is list:
            pending += [(key, item) for item in field]
        elif type(field) is dict:
            pending += field.items()
            if key == "range_constraints":
                pending += [(key, text) for text in field]


def _is_harmless(target: str) -> bool:
    if target.startswith(HIGHER_ORDER):
        return target.removeprefix(HIGHER_ORDER) in (*LOWERINGS, "wrap_with_autocast")
    if (overload := overload_of(target)) is None:
        return target in (*NUMBER_FUNCTIONS, _OLD_MAP, *(VMAP + mark for mark in VMAP_MARKS))
    schemas = (it for it in table_schemas(operator_name(overload)) if it.full_name == overload)
    return overload == _CAST or any(not reaches_outside(it) for it in schemas)


def _unsound_keywords(arguments: Json) -> list[str]:
    """Keywords become the parameters of a `def`, with no quotes around them."""
    match arguments["children_spec"]:
        case [{"type": "builtins.tuple"}, {"type": "builtins.dict", "context": context}]:
            return [name for name in map(str, json.loads(context)) if not name.isidentifier()]
    return []


def _audit_tree(root: Json, found: Findings, *, pastes_keys: bool) -> None:
    pending = [root]
    while pending:
        node = pending.pop()
        pending += node["children_spec"]
        context = node["context"]
        if isinstance(context, str):
            try:
                context = json.loads(context)
            except ValueError:
                continue
        if node["type"] == "collections.defaultdict":
            factory = "{default_factory_module}.{default_factory_name}".format_map(context)
            found.names.extend({factory} - _HARMLESS_FACTORIES)
        for key, text in _fields(context):
            if key == "fqn":  # of an enum
                found.names.append(text.replace(":", "."))
            elif pastes_keys and _ENDS_A_STRING.search(text):
                found.texts.append(("a key", text))


def audit_program(saved: SavedProgram, reading: Reading, audit: Audit) -> None:
    found = Findings([], [])
    try:
        if saved.text:
            with well_formed("the program"):
                # Torch reads the text as it stands, and also where we could not upgrade it.
                found = findings_of(json.loads(saved.text), saved.example_inputs)
            reading.foreign_names |= dict.fromkeys(found.names)
            for what, text in dict.fromkeys(found.texts):
                audit.note_dangerous(f"{what} of {saved.name}, which torch would run", text)
        if saved.fault is not None:
            raise saved.fault
        with well_formed("the program"):
            Signature(saved.document or {})
    except FormatError as error:
        if isinstance(error, UnsafeTextError) and found.texts:
            return
        if isinstance(saved.fault, UnreadFormatError):
            audit.unread += [str(saved.fault)] * bool(saved.text)  # compiled code is named as that
        else:
            audit.damaged.append((f"{saved.name}: {error}", None))
