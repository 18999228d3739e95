"""What a program takes and gives, and which of its graph's inputs are weights."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any, NamedTuple

from ivalue.errors import BindError, FormatError, brief, format_path
from ivalue.exported.arguments import names_in, names_read
from ivalue.exported.expressions import Expression, Symbol, parse, size_text, variables_of
from ivalue.exported.pytrees import Tree, parse_tree
from ivalue.formats.pt2.fields import DTYPES, Json, choice, expect, member_of
from ivalue.types import model
from ivalue.types.dtypes import DType
from ivalue.types.model import Type

WEIGHT_KINDS = ("parameter", "buffer", "tensor_constant", "custom_obj")
SYMBOLIC: dict[str, Type] = {
    "as_sym_int": model.INT,
    "as_sym_float": model.FLOAT,
    "as_sym_bool": model.BOOL,
}
PLAIN: dict[str, Type] = {
    "as_int": model.INT,
    "as_float": model.FLOAT,
    "as_bool": model.BOOL,
    "as_string": model.STR,
    "as_none": model.NONE,
}


def plain_value(kind: str, held: Any) -> Any:
    """Return the value of an argument of one of the `PLAIN` kinds."""
    if kind == "as_float":  # infinity and NaN are text
        return float(held)
    if kind == "as_int" and type(held) is bool:  # some releases took a bool for the int that it is
        return held
    classes: dict[str, type] = {"as_int": int, "as_bool": bool, "as_string": str}
    return None if kind == "as_none" else expect(held, classes[kind])


def name_of(argument: Json) -> str | None:
    """Return the name by which nodes refer to an argument, unless it is a constant."""
    kind, held = choice(argument)
    if kind in ("as_tensor", "as_custom_obj"):
        return expect(held["name"], str)
    return expect(held["as_name"], str) if kind in SYMBOLIC and "as_name" in held else None


def type_of(argument: Json) -> Type:
    kind = choice(argument)[0]
    return model.TENSOR if kind == "as_tensor" else (SYMBOLIC | PLAIN).get(kind, model.ANY)


class Input(NamedTuple):
    """One leaf among the arguments of a call."""

    path: tuple[Any, ...]
    """The name of the argument, and the way from there."""
    type: Type
    name: str | None
    """Its name in the graph. A constant has none."""
    value: Any = None
    """The constant, or the expression for a number that may vary."""
    dtype: DType | None = None
    shape: tuple[Expression, ...] = ()

    @property
    def label(self) -> str:
        return f"{self.path[0]}{format_path(self.path[1:])}"

    @property
    def texts(self) -> tuple[str, str, str]:
        """Its label, its dtype or type, and its shape or value."""
        if self.dtype is not None:
            return self.label, self.dtype.name, f"[{', '.join(map(size_text, self.shape))}]"
        value = brief(self.value) if self.name is None else size_text(self.value)
        return self.label, str(self.type), f" = {value}"

    def __str__(self) -> str:
        return "{}: {}{}".format(*self.texts)


class Range(NamedTuple):
    size: Expression
    least: float
    most: float

    def __str__(self) -> str:
        least = f"{self.least} <= " * (self.least > -math.inf)
        return f"{least}{size_text(self.size)}" + f" <= {self.most}" * (self.most < math.inf)


def _size(field: Json) -> Expression:
    kind, held = choice(field)
    return parse(expect(held["expr_str"], str)) if kind == "as_expr" else plain_value(kind, held)


def _range(text: str, bounds: Json) -> Range:
    least, most = bounds.get("min_val"), bounds.get("max_val")
    least = -math.inf if least is None else expect(least, int)
    size = parse(text)
    # Tracing takes every symbol for 2 or more, but torch lets 0 and 1 through that bound.
    least = 0 if least == 2 and isinstance(size, Symbol) else least
    return Range(size, least, math.inf if most is None else most + 0)


class Signature:
    """The calls that a program was exported for."""

    def __init__(self, document: Json, examples: Any = None) -> None:
        module = document["graph_module"]
        graph, specs = module["graph"], module["signature"]
        call = module["module_call_graph"][0]["signature"]
        fields = module.get("treespec_namedtuple_fields", {})
        positional, keywords = parse_tree(call["in_spec"], fields).children
        self.result = parse_tree(call["out_spec"], fields)
        pairs = zip(specs["input_specs"], graph["inputs"], strict=True)
        given = [it for spec, it in pairs if choice(spec)[0] in ("user_input", "constant_input")]
        self.positional_count = count = len(positional.children)
        names = (call.get("forward_arg_names") or [])[:count]
        names += [f"arg{at}" for at in range(len(names), count)]
        self.names = [expect(name, str) for name in (*names, *keywords.steps)]
        """Those of the positional arguments, then those of the keyword arguments."""
        if len(set(self.names)) < len(self.names):
            raise FormatError(f"two arguments have one name: {brief(self.names)}")
        children = positional.children + keywords.children
        self.arguments = Tree("builtins.dict", children, tuple(self.names))
        places = zip(self.arguments.paths(), given, strict=True)
        self.inputs = [_input(path, argument, graph) for path, argument in places]
        outputs = zip(specs["output_specs"], graph["outputs"], strict=True)
        self.result_types = [type_of(it) for spec, it in outputs if is_returned(spec)]
        if len(self.result_types) != sum(1 for _ in self.result.paths()):
            raise FormatError("the program is damaged: its outputs do not fit their nesting")
        self.ranges = [_range(*entry) for entry in document["range_constraints"].items()]
        self.guards = {expect(text, str): parse(text) for text in document.get("guards_code", ())}
        self.merged = self._merged_inputs(graph, *examples) if examples else []
        """Pairs of inputs that were one tensor at export. The graph reads the second for both."""

    def _merged_inputs(self, graph: Json, args: Any, kwargs: Any) -> list[tuple[int, int]]:
        leaves: list[Any] = []
        with suppress(BindError):  # the examples may be of classes that we cannot look into
            self.arguments.flatten(dict(zip(self.names, args, strict=False)) | kwargs, leaves)
        tensors = [at for at in range(len(leaves)) if self.inputs[at].dtype is not None]
        if len({id(leaves[at]) for at in tensors}) == len(tensors):
            return []
        readers = (node for node in graph["nodes"] if ".sym_size." not in node["target"])
        used = names_read(readers) | names_in(graph["outputs"])
        read = {id(leaves[at]): at for at in tensors if self.inputs[at].name in used}
        unread = [at for at in tensors if self.inputs[at].name not in used]
        return [(at, read[id(leaves[at])]) for at in unread if id(leaves[at]) in read]

    def input_ranges(self) -> list[Range]:
        """Return the ranges of the inputs' sizes. The graph checks those that depend on data."""
        sizes = [size for each in self.inputs for size in (*each.shape, each.value)]
        symbols = {symbol for size in sizes for symbol in variables_of(size)}
        return [it for it in self.ranges if symbols >= set(variables_of(it.size)) != set()]


def is_returned(output_spec: Json) -> bool:
    """Whether an output of the graph goes to the caller."""
    return choice(output_spec)[0] in ("user_output", "loss_output")


def _input(path: tuple[Any, ...], argument: Json, graph: Json) -> Input:
    (kind, held), name = choice(argument), name_of(argument)
    if kind == "as_tensor":
        layout = graph["tensor_values"][name]
        dtype, shape = member_of(DTYPES, layout["dtype"], "dtype"), map(_size, layout["sizes"])
        return Input(path, model.TENSOR, name, None, dtype, tuple(shape))
    if name is not None and kind in SYMBOLIC:
        return Input(path, SYMBOLIC[kind], name, _size(graph[f"{kind[3:]}_values"][name]))
    if kind in SYMBOLIC:
        kind, held = choice(held)
    if kind not in PLAIN:
        raise FormatError(f"the argument {brief(path[0])} is of the kind {brief(kind)}")
    return Input(path, PLAIN[kind], None, plain_value(kind, held))
