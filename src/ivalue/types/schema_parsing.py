"""Read operator schemas from text."""

from __future__ import annotations

import re
from typing import Any, TypeVar

from ivalue import limits
from ivalue.errors import ConversionError, describe
from ivalue.types import model
from ivalue.types.dtypes import DType, Layout, MemoryFormat
from ivalue.types.lexer import Lexer
from ivalue.types.model import ListType, TupleType, Type, TypeVariable
from ivalue.types.parsing import Resolver, TypeParser
from ivalue.types.relations import alternatives, erase
from ivalue.types.schema import WILDCARD, AliasInfo, Argument, FunctionSchema, without_optional

S = TypeVar("S", bound=FunctionSchema)

_DTYPE_SPELLINGS = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "complex": "complex64",
    "cfloat": "complex64",
    "cdouble": "complex128",
    "chalf": "complex32",
}
_NAMED_CONSTANTS: dict[str, Any] = {
    **{member.name: member.code for enum in (DType, Layout, MemoryFormat) for member in enum},
    **{spelling: DType[name].code for spelling, name in _DTYPE_SPELLINGS.items()},
    "None": None,
    "True": True,
    "False": False,
    "Mean": 1,
}
_DEFAULT_CLASSES: dict[Type, tuple[type, ...]] = {
    model.INT: (int,),
    model.QSCHEME: (int,),
    model.FLOAT: (float, int),
    model.COMPLEX: (complex, float, int),
    model.SCALAR: (complex, float, int, bool),
    model.BOOL: (bool,),
    model.STR: (str,),
    model.DEVICE: (str,),
    model.NONE: (type(None),),
    model.TENSOR: (type(None),),
    model.GENERATOR: (type(None),),
}
_UNFIT: Any = object()

# A few types and defaults make up most arguments, so what they spell is remembered.
_SHORT_ITEM = re.compile(
    r"""(?:,[ ])?
    ((?:[\w\[\]?]|\(\w!?\)){1,40}+)                             # the type
    (?:[ ]([^\W\d]\w*+))?                                       # the name
    (=[\w.-]{1,30}+ | =\[[0-9, -]{0,20}+\] | ="\w{0,20}+")?     # the default
    (?=[,)]|\Z)""",
    re.VERBOSE,
)
_MOST_REMEMBERED = 4096
_LONGEST_REMEMBERED_DEFAULT = 8
_remembered: dict[tuple[object, ...], tuple[Any, ...]] = {}


def read_schema(text: str, cls: type[S], resolve: Resolver | None = None) -> S:
    """Parse a whole schema into an instance of `cls`."""
    if not isinstance(text, str):
        raise ConversionError(f"expected the text of a schema, got {describe(text)}")
    return _SchemaParser(Lexer(text), resolve).schema(cls)


class _SchemaParser(TypeParser):
    def __init__(self, lexer: Lexer, resolve: Resolver | None) -> None:
        super().__init__(lexer, resolve)
        self._aliases: list[AliasInfo] = []
        self._item_aliases: list[AliasInfo] = []
        self._fresh_sets = self._repeated_items = 0

    def schema(self, cls: type[S]) -> S:
        lexer = self.lexer
        name = lexer.take("name", "the name of an operator")
        if lexer.accept("::"):
            name += "::" + lexer.take("name", "the name of an operator")
        start = lexer.end
        overload_name = lexer.take("name", "the name of an overload") if lexer.accept(".") else ""
        if overload_name == "default" or overload_name.startswith("__"):
            raise lexer.error(f"an overload may not be called {overload_name[:80]!r}", start)
        lexer.expect("(")
        arguments, is_vararg = self._arguments()
        lexer.expect("->")
        returns, is_varret = self._returns()
        lexer.expect_end()
        return cls(name, overload_name, tuple(arguments), tuple(returns), is_vararg, is_varret)

    def _arguments(self) -> tuple[list[Argument], bool]:
        lexer = self.lexer
        arguments: list[Argument] = []
        is_keyword_only = is_vararg = False

        def item() -> None:
            nonlocal is_keyword_only, is_vararg
            if lexer.text == "*" and not is_keyword_only:
                lexer.advance()
                is_keyword_only = True
            elif lexer.text == "...":
                start, is_vararg = lexer.start, True
                self._dots()
                if any(argument.has_default for argument in arguments):
                    raise lexer.error("a schema with '...' may not have defaults", start)
            else:
                arguments.extend(self._items(is_keyword_only))

        lexer.separated(item, ")")
        return arguments, is_vararg

    def _returns(self) -> tuple[list[Argument], bool]:
        lexer = self.lexer
        results: list[Argument] = []
        is_varret, is_list = False, lexer.accept("(")

        def item() -> None:
            nonlocal is_varret
            if lexer.text == "...":
                is_varret = True
                self._dots()
            else:
                results.extend(self._items(None, is_list))

        if is_list:
            lexer.separated(item, ")")
        else:
            item()
        return results, is_varret

    def _dots(self) -> None:
        self.lexer.advance()
        if self.lexer.text not in (")", ""):
            raise self.lexer.expected("nothing more after '...'")

    def _items(self, is_keyword_only: bool | None, is_list: bool = True) -> list[Argument]:
        """Read an argument, or a result if `is_keyword_only` is None, or a run of known ones."""
        lexer = self.lexer
        items: list[Argument] = []
        end, source = lexer.start, "" if self._resolve or lexer.text == "," else lexer.source
        while short := _SHORT_ITEM.match(source, end):
            spelling, name, default = short.groups("")
            key = spelling, not name, default, is_keyword_only
            if key not in _remembered or (items and not is_list):
                break
            items.append(tuple.__new__(Argument, (name, *_remembered[key])))
            end = short.end()
        if items:
            lexer.seek(end)
            return items
        repeated = self._repeated_items
        item = self._result() if is_keyword_only is None else self._argument(is_keyword_only)
        is_short = short and short.end() == lexer.previous_end and item.name == name
        is_small = self._repeated_items - repeated <= _LONGEST_REMEMBERED_DEFAULT
        if is_short and is_small and len(_remembered) < _MOST_REMEMBERED:
            _remembered[key] = item[1:]
        return [item]

    def _argument(self, is_keyword_only: bool) -> Argument:
        declared, alias, item_alias = self._annotated_type()
        name = self.lexer.take("name", "the name of an argument")
        has_default = self.lexer.accept("=")
        default = self._default(declared) if has_default else None
        return Argument(name, declared, has_default, default, is_keyword_only, alias, item_alias)

    def _result(self) -> Argument:
        declared, alias, item_alias = self._annotated_type()
        name = self.lexer.advance() if self.lexer.kind == "name" else ""
        return Argument(name, declared, alias=alias, item_alias=item_alias)

    def _annotated_type(self) -> tuple[Type, AliasInfo | None, AliasInfo | None]:
        self._aliases, self._item_aliases = [], []
        declared = self.parse()
        if isinstance(without_optional(declared), ListType):
            return declared, _merge(self._aliases), _merge(self._item_aliases)
        return declared, _merge(self._aliases + self._item_aliases), None

    def _tensor(self, dtype: DType | None) -> Type:
        # Here parentheses after a tensor hold alias sets, never sizes.
        return model.TensorType(dtype)

    def after_part(self, parsed: Type) -> None:
        if isinstance(parsed, ListType):
            # All that was annotated so far lies inside this list.
            self._item_aliases += self._aliases
            self._aliases = []
        if self.lexer.text in ("(", "!"):
            self._aliases.append(self._alias_info())

    def _alias_info(self) -> AliasInfo:
        lexer = self.lexer
        if lexer.accept("!"):  # `Tensor!` writes to a set of its own
            fresh = frozenset([f"${self._fresh_sets}"])
            self._fresh_sets += 1
            return AliasInfo(fresh, frozenset(), True)
        lexer.expect("(")
        before = self._alias_sets()
        is_write = lexer.accept("!")
        after = before
        if lexer.accept("->"):  # torch prints `Tensor!` with nothing after the arrow
            after = frozenset() if lexer.text == ")" else self._alias_sets()
        lexer.expect(")")
        return AliasInfo(before, after, is_write)

    def _alias_sets(self) -> frozenset[str]:
        lexer = self.lexer
        names = []
        while True:
            if lexer.accept("$"):
                names.append(f"${abs(lexer.integer())}")
            else:
                names.append(WILDCARD if lexer.accept("*") else lexer.take("name", "an alias set"))
            if not lexer.accept("|"):
                return frozenset(names)

    def _default(self, declared: Type) -> Any:
        start = self.lexer.start
        default = _fit(self._repeated(self._constant(1), without_optional(declared)), declared)
        if default is _UNFIT:
            raise self.lexer.error(f"expected a default of type {declared.schema_str}", start)
        return default

    def _repeated(self, constant: Any, declared: Type) -> Any:
        """Spell out the one number that stands for all the items of an `int[2]`."""
        size = declared.size if isinstance(declared, ListType) else None
        if size is None or constant is None or isinstance(constant, tuple):
            return constant
        self._repeated_items += size
        limits.current().check("repeats", self._repeated_items, "the items of repeated defaults")
        return (constant,) * size

    def _constant(self, depth: int) -> Any:
        lexer = self.lexer
        if lexer.accept("["):
            limits.current().check("type_depth", depth, "the nesting of a default")
            return tuple(lexer.separated(lambda: self._constant(depth + 1), "]"))
        if lexer.kind == "string":
            return lexer.string()
        if lexer.text in _NAMED_CONSTANTS:
            return _NAMED_CONSTANTS[lexer.advance()]
        number = self._number()
        if lexer.text in ("+", "-") and not isinstance(number, complex):
            imaginary = self._number()
            if not isinstance(imaginary, complex):
                raise lexer.expected("'j'")
            return complex(number, imaginary.imag)
        return number

    def _number(self) -> complex:
        lexer = self.lexer
        start = lexer.start
        sign = lexer.advance() if lexer.text in ("+", "-") else ""
        if lexer.text in ("inf", "nan", "infj", "nanj"):
            text = sign + lexer.advance()
            return complex(text) if text.endswith("j") else float(text)
        point = "." if lexer.accept(".") else ""
        digits = point + lexer.take("number", "a default")
        if point and "." in digits[1:]:
            raise lexer.error("expected a number", start)
        if lexer.accept("j"):
            return complex(0, float(sign + digits))
        if not digits.isdigit():
            return float(sign + digits)
        if len(digits) > 19 or not -(1 << 63) <= int(sign + digits) < 1 << 63:
            raise lexer.error("expected an integer of at most 64 bits", start)
        return int(sign + digits)


def _merge(infos: list[AliasInfo]) -> AliasInfo | None:
    """Make one annotation of all those inside a tuple, a dict or a nested list."""
    if len(infos) < 2:
        return infos[0] if infos else None
    before, after, writes = zip(*infos, strict=True)
    return AliasInfo(frozenset().union(*before), frozenset().union(*after), any(writes))


def _fit(constant: Any, declared: Type) -> Any:
    """Return `constant` as a default of the type `declared`, or `_UNFIT`."""
    if declared is model.ANY or isinstance(declared, TypeVariable):
        return constant
    if len(members := alternatives(declared)) > 1:
        # Torch leaves the 1 of `float? x=1` an integer, and prints it so.
        if type(constant) in _DEFAULT_CLASSES.get(erase(members[0]), ()) or constant is None:
            return constant if constant is not None or model.NONE in members else _UNFIT
        fitted = (_fit(constant, member) for member in members)
        return next((fit for fit in fitted if fit is not _UNFIT), _UNFIT)
    if isinstance(declared, ListType | TupleType):
        return _fit_items(constant, declared)
    if type(constant) not in (classes := _DEFAULT_CLASSES.get(erase(declared), ())):
        return _UNFIT
    return classes[0](constant) if erase(declared) in (model.FLOAT, model.COMPLEX) else constant


def _fit_items(constant: Any, declared: ListType | TupleType) -> Any:
    if not isinstance(constant, tuple):
        return _UNFIT
    parts = declared.parts * (len(constant) if isinstance(declared, ListType) else 1)
    items = tuple(map(_fit, constant, parts))
    return _UNFIT if len(parts) != len(constant) or _UNFIT in items else items
