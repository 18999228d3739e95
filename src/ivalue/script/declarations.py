"""The classes and functions of an archive, each read from its source when first asked for."""

from __future__ import annotations

import re
import textwrap
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from ivalue import limits
from ivalue.errors import ParseError
from ivalue.runtime.definitions import ClassDefinition, FunctionDefinition, Parameter
from ivalue.runtime.lazy import Lazy
from ivalue.script.constant_expressions import literal
from ivalue.script.lost_numbers import may_be_float, wants_float
from ivalue.script.syntax import Line, Section, SourceFile, decoded, sections
from ivalue.tensors.devices import CPU, Device
from ivalue.types import model
from ivalue.types.model import (
    CUSTOM_CLASSES,
    ClassType,
    EnumType,
    InterfaceType,
    ListType,
    TupleType,
    Type,
)
from ivalue.types.parsing import parse_type
from ivalue.types.relations import erase
from ivalue.values.foreign import Foreign
from ivalue.values.inference import infer
from ivalue.values.leaves import ATOM_TYPES
from ivalue.values.objects import EnumValue

_CLASS = re.compile(r"class ([^\s(:.]++)(?:\((\w+)\))?:")
_FUNCTION = re.compile(r"def ([^\s(:.]++)\(")
_OWN_OBJECT = re.compile(r"def \w++\(self: __torch__[\w.]++(?=[,)])")
_HEAD = re.compile(r"(?:\n  (?!def )[\w].*+)++(?=\n  def )")
_PREAMBLE = re.compile(r"op_version_set = \d+|import [\w.]+")
_RESULT = re.compile(r"(?: *+->(.+))?:")
_DECLARATION = re.compile(r"(?P<name>[^\s:=]++) *+(?::(?P<type>[^=]++))?(?:=(?P<value>.+))?")
_ODDLY_NAMED = re.compile(r'__annotations__\["(?P<name>[^"]*+)"\] = (?P<type>.+)')
_QUOTED = re.compile(r'"([^"]*+)"')
_LISTS = ("__parameters__", "__buffers__", "__forward_pre_hooks__", "__forward_hooks__")
_BASES = (None, "Module", "NamedTuple", "Enum", "Interface", "ModuleInterface")
_HEAVIEST_TYPE = 4096
_FAMILIES = {"list": model.ANY_LIST, "tuple": model.ANY_TUPLE}

# Before packed weights had classes of their own, archives declared them as tensors.
_PACKED_AS_TENSOR = re.compile(
    r"__torch__\.torch\.nn\.(?:intrinsic\.)?quantized\.(?:dynamic\.)?modules\.\w+\."
    r"(?:___torch_mangle_\d+\.)?"
    r"(?:Linear(?:ReLU|PackedParams)?|PackedParameter|LSTM|Conv(?:ReLU)?([23]d))"
)
_PACKED_ATTRIBUTES = ("_packed_params", "param", "_all_weight_values")

_Signature = tuple[tuple[Parameter, ...], Type, dict[str, Line]]
"""The parameters, the result and the defaults."""


def of_sane_size(made: Type, line: Line) -> Type:
    """Return a type, unless it repeats its parts so often that no walk over it would end."""
    if made.weight > _HEAVIEST_TYPE + len(made.parts):
        raise line.error(f"this type has more than {_HEAVIEST_TYPE} parts")
    return made


def _as_declared(constant: Any, declared: Type) -> Any:
    return float(constant) if may_be_float(constant) and wants_float(declared) else constant


class SourceFunction(FunctionDefinition):
    """A function, or a method of `owner`."""

    def __init__(
        self, table: SourceTable, name: str, section: Section, owner: ClassType | None = None
    ) -> None:
        self.table, self.section, self.owner = table, section, owner
        self.qualified_name, self.name = name, name.rpartition(".")[2]

    @Lazy
    def _signature(self) -> _Signature:
        found = _OWN_OBJECT.match(text := self.section.header.text)
        if found is None or self.owner is None or self.table.is_defining:
            return self._parsed_signature()
        if (known := self.table.signatures.get(rest := text[found.end() :])) is None:
            known = self.table.signatures[rest] = self._parsed_signature()
        return (Parameter("self", self.owner), *known[0][1:]), known[1], known[2]

    def _parsed_signature(self) -> _Signature:
        header = self.section.header
        items, end = header.bracketed(header.text.index("("))
        result = _RESULT.fullmatch(header.text, end)
        if result is None:
            raise header.part(end).error("expected the type of the result")
        parameters: dict[str, Parameter] = {}
        defaults: dict[str, Line] = {}
        for item in items:
            found = _DECLARATION.fullmatch(item.text)
            if found is None or decoded(found["name"]) in parameters:
                raise item.error("expected a parameter with a name of its own")
            declared = self.table.type_at(item.group(found, "type")) if found["type"] else None
            if self.owner is not None and not parameters:
                declared = self.owner
            name = decoded(found["name"])
            parameters[name] = Parameter(name, declared or model.TENSOR)
            if found["value"]:
                defaults[name] = item.group(found, "value")
        if self.owner is not None and not parameters:
            raise header.error("a method needs a parameter for its object")
        returned = self.table.type_at(header.group(result, 1)) if result[1] else model.ANY
        return tuple(parameters.values()), returned, defaults

    @Lazy
    def parameters(self) -> tuple[Parameter, ...]:  # type: ignore[override]
        return self._signature[0]

    @Lazy
    def result(self) -> Type:  # type: ignore[override]
        return self._signature[1]

    @Lazy
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return {
            name: _as_declared(literal(line, self.table), declared)
            for name, declared in self.parameters
            if (line := self._signature[2].get(name)) is not None
        }

    def default_text(self, name: str) -> str | None:
        line = self._signature[2].get(name)
        return None if line is None else decoded(line.text)

    @Lazy
    def code(self) -> str:  # type: ignore[override]
        text, header = self.section.header.file.text, self.section.header
        first, _, rest = text[header.offset : self.section.start].partition("\n")
        body = textwrap.dedent(text[self.section.start : self.section.end]).strip("\n")
        return decoded("\n".join(filter(None, [first, rest, textwrap.indent(body, "  ")])) + "\n")


class _Fields:
    """What a class declares beside its methods."""

    def __init__(self, members: Iterable[Section]) -> None:
        self.declared: dict[str, Line] = {}
        self.assigned: dict[str, Line] = {}
        self.final_types: dict[str, Type] = {}
        for member in members:
            self._add(member.header)
        self.assigned.pop("__annotations__", None)
        self.lists = list(map(self._names, _LISTS))

    def _add(self, line: Line) -> None:
        if found := _ODDLY_NAMED.fullmatch(line.text):
            self.declared[decoded(found["name"])] = line.group(found, "type")
        elif line.text.startswith("__annotations__["):  # torch writes it, and cannot read it
            raise line.error("the name of an attribute has a double quote in it")
        elif (found := _DECLARATION.fullmatch(line.text)) and found["value"]:
            self.assigned[decoded(found["name"])] = line.group(found, "value")
            if (found["type"] or "").strip() == "Final[float]":
                self.final_types[decoded(found["name"])] = model.FLOAT
        elif found and found["type"]:
            self.declared[decoded(found["name"])] = line.group(found, "type")
        elif line.text != "pass":
            raise line.error("expected an attribute, a constant or a method")

    def _names(self, list_name: str) -> tuple[str, ...]:
        line = self.assigned.pop(list_name, None)
        return () if line is None else tuple(map(decoded, _QUOTED.findall(line.text)))


class SourceClass(ClassDefinition):
    """A module, class, named tuple, enum or interface: `base` says which."""

    def __init__(self, table: SourceTable, name: str, base: str | None, section: Section) -> None:
        self.table, self.name, self.base, self.section = table, name, base, section
        self.class_type = ClassType(name)
        self.methods: dict[str, SourceFunction] = {}
        (file, _, _), start, end = section
        head = _HEAD.match(file.text, start, end)
        middle, others = head.end() if head else start, []
        for member in sections(file, middle, end):
            if found := _FUNCTION.match(member.header.text):
                method = SourceFunction(
                    table, f"{name}.{decoded(found[1])}", member, self.class_type
                )
                self.methods[method.name] = method
            else:
                others.append(member)
        key = file.text[start : end if others else middle]
        if key not in table.fields:
            table.fields[key] = _Fields([*sections(file, start, middle), *others])
        self._fields = table.fields[key]
        self.parameters, self.buffers, self.pre_hooks, self.hooks = self._fields.lists

    @Lazy
    def attributes(self) -> dict[str, Type]:  # type: ignore[override]
        declared = {name: self.table.type_at(line) for name, line in self._fields.declared.items()}
        if old := _PACKED_AS_TENSOR.fullmatch(self.name):
            layer = f"Conv{old[1]}" if old[1] else "Linear"
            packed = ClassType(f"{CUSTOM_CLASSES}quantized.{layer}PackedParamsBase")
            meant = {model.TENSOR: packed, ListType(model.TENSOR): ListType(packed)}
            for name in declared.keys() & _PACKED_ATTRIBUTES:
                declared[name] = meant.get(declared[name], declared[name])
        return declared

    @Lazy
    def constants(self) -> dict[str, Any]:  # type: ignore[override]
        with self.table.defining(self.name + " constants", self.section.header):
            return {
                name: _as_declared(
                    literal(line, self.table), self._fields.final_types.get(name, model.ANY)
                )
                for name, line in self._fields.assigned.items()
            }

    @Lazy
    def members(self) -> dict[str, EnumValue]:
        """The members of an enum."""
        if not isinstance(enum := self.type, EnumType):
            return {}
        return {name: EnumValue(enum, name, value) for name, value in self.constants.items()}

    @Lazy
    def type(self) -> Type:
        if self.base == "Enum":
            kinds = {ATOM_TYPES.get(type(value)) for value in self.constants.values()}
            if len(kinds) != 1 or (kind := kinds.pop()) is None:
                raise self.section.header.error("an enum needs values of one plain type")
            return EnumType(self.name, kind)
        if self.base in (None, "Module"):
            return self.class_type
        with self.table.defining(self.name, self.section.header):
            if self.base == "NamedTuple":
                made = TupleType(self.attributes.values(), self.name, self.attributes)
                return of_sane_size(made, self.section.header)
            return InterfaceType(self.name, self.signatures)


class SourceTable:
    """All that the source files of one archive define, by qualified name."""

    tensors: Literal["numpy", "torch"] = "numpy"

    def __init__(self, files: Mapping[str, SourceFile], version: int, device: Device = CPU) -> None:
        self.version = version
        self.files = files
        """By the qualifier of what they define, such as `__torch__.torch.nn.functional`."""
        self.device = device
        """Where the tensors were placed."""
        self.constants: list[Any] = []
        """The values of `CONSTANTS.c0` and onwards."""
        self.inlined_nodes = 0
        """How many nodes `autocast` blocks have had copied, which one limit bounds for all."""
        # A trace gives each submodule a class of its own, and most repeat the text of another.
        self.fields: dict[str, _Fields] = {}
        self.signatures: dict[str, _Signature] = {}
        self._outlines: dict[str, dict[str, Section]] = {}
        self._classes: dict[str, SourceClass] = {}
        self._functions: dict[str, SourceFunction] = {}
        self._types: dict[str, Type] = dict(_FAMILIES)
        self._constant_types: dict[int, tuple[Type, Any]] = {}
        self._open = _OpenDefinitions()

    def _outline(self, qualifier: str) -> dict[str, Section]:
        if qualifier not in self._outlines and qualifier in self.files:
            file, outline = self.files[qualifier], {}
            for section in sections(file, 0, len(file.text)):
                text = section.header.text
                if found := _CLASS.fullmatch(text) or _FUNCTION.match(text):
                    outline[decoded(found[1])] = section
                elif not _PREAMBLE.fullmatch(text):
                    raise section.header.error("expected a class or a function")
            self._outlines[qualifier] = outline
        return self._outlines.get(qualifier, {})

    def _section(self, name: str) -> Section | None:
        qualifier, _, last = name.rpartition(".")
        return None if name.startswith(CUSTOM_CLASSES) else self._outline(qualifier).get(last)

    def class_names(self) -> Iterator[str]:
        """Yield the name of every class, and of every function too."""
        for qualifier in self.files:
            yield from (f"{qualifier}.{name}" for name in self._outline(qualifier))

    def find_class(self, name: str) -> SourceClass | None:
        if (known := self._classes.get(name)) is not None:
            return known
        section = self._section(name)
        if section is None or (found := _CLASS.fullmatch(section.header.text)) is None:
            return None
        if found[2] not in _BASES:
            raise section.header.error("a class cannot inherit from another")
        return self._classes.setdefault(name, SourceClass(self, name, found[2], section))

    def find_function(self, name: str) -> SourceFunction | None:
        """Return a function, or a method or hook by its name under its class."""
        if (known := self._functions.get(name)) is not None:
            return known
        section = self._section(name)
        if section is not None and _FUNCTION.match(section.header.text):
            return self._functions.setdefault(name, SourceFunction(self, name, section))
        owner, _, last = name.rpartition(".")
        definition = self.find_class(owner)
        return None if definition is None else definition.methods.get(last)

    def find_type(self, name: str) -> Type | None:
        definition = self.find_class(name)
        if definition is None:
            return None
        if name in self._open.names and definition.base != "NamedTuple":
            return InterfaceType(name)  # one of its own methods mentions it
        return definition.type

    def enum_members(self, name: str) -> Mapping[str, EnumValue]:
        definition = self.find_class(name)
        return {} if definition is None else definition.members

    def type_at(self, line: Line) -> Type:
        """Return the type that an annotation spells."""
        if (known := self._types.get(line.text)) is None:
            text = decoded(line.text)
            try:
                # A trace gives each submodule a class of its own, so most types are bare names.
                named = self.find_type(text) if text.startswith("__torch__.") else None
                known = erase(named or parse_type(text, self.find_type))
            except ParseError as error:
                if error.source is not None:  # in a definition that this type names
                    raise
                raise line.error(str(error).partition(" at column")[0]) from None
            if not self.is_defining:
                self._types[line.text] = known
        return known

    def type_of(self, constant: Any) -> Type:
        """Return the type of a constant. A large one may be named many times."""
        if (atom := ATOM_TYPES.get(type(constant))) is not None:
            return atom
        if id(constant) not in self._constant_types:
            is_object = isinstance(constant, Foreign)
            found = ClassType(constant.name) if is_object else erase(infer(constant)[0])
            self._constant_types[id(constant)] = found, constant
        return self._constant_types[id(constant)][0]

    @property
    def is_defining(self) -> bool:
        """While it is, a type may hold a placeholder for what is being defined."""
        return bool(self._open.names)

    def defining(self, name: str, header: Line) -> _OpenDefinitions:
        """Return a context in which `name` is being defined, and so may not be needed."""
        if name in self._open.names:
            raise header.error("this definition needs itself")
        limits.current().check("type_depth", len(self._open.names) + 1, "a chain of definitions")
        self._open.names.append(name)
        return self._open


class _OpenDefinitions(threading.local):
    def __init__(self) -> None:
        self.names: list[str] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, *details: object) -> None:
        self.names.pop()
