"""Tell whether an operator's result is a view, and put a changed view back into its base."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import compress

from ivalue.ir.nodes import Node, Value
from ivalue.operators import strides
from ivalue.operators.facts import Aliasing
from ivalue.operators.functional_forms import functional_name
from ivalue.operators.op_info import OpInfo
from ivalue.passes.functionalize.aliasing import Tensor
from ivalue.passes.functionalize.emitter import Emitter, known, tensor_type
from ivalue.types import model
from ivalue.types.dtypes import MemoryFormat
from ivalue.types.model import ListType, OptionalType

Take = Callable[[Value], Value]
Put = Callable[[Value, Value], Value]

_WHOLE = frozenset({"alias", "detach", "data"})
_RESHAPES = frozenset(
    {"view", "_unsafe_view", "view_as", "reshape", "reshape_as", "_reshape_from_tensor"}
    | {"flatten", "ravel", "unflatten", "squeeze", "unsqueeze"}
)
_OWN_INVERSES = frozenset({"t", "transpose", "swapaxes", "swapdims", "mT", "numpy_T"})
_OTHER_INVERSES = {"view_as_real": "view_as_complex", "view_as_complex": "view_as_real"}
# Each has an operator of this name and "_scatter", which takes the same options.
_SCATTERED = frozenset({"slice", "select", "diagonal"})
_FAIL_UNLESS_VIEWS = frozenset({"view", "_unsafe_view", "view_as"})
_CONVERSIONS = frozenset({"to", "type_as", "cpu"})
_REORDERING_RULES = (None, strides.as_made, strides.recurrent, strides.einsum)


class Sharing(Enum):
    """How a result stands to the first argument."""

    SAME = auto()
    VIEW = auto()
    NEW = auto()
    UNKNOWN = auto()


def short_name(info: OpInfo) -> str:
    return functional_name(info.schema).partition("::")[2]


def _option(node: Node, info: OpInfo, name: str) -> object:
    """Return what is known of an argument, or None if the operator has none of that name."""
    pairs = zip(info.schema.arguments, node.inputs, strict=False)
    return next((known(value) for argument, value in pairs if argument.name == name), None)


def sharing_of(node: Node, info: OpInfo, first: object) -> Sharing:
    """`first` is the handle of the first argument."""
    if not info.aliases:
        return Sharing.NEW
    name, memory_format = short_name(info), _option(node, info, "memory_format")
    if name.endswith("dropout") and len(node.outputs) == 1:
        return Sharing.SAME if _option(node, info, "train") is False else Sharing.UNKNOWN
    if name == "einsum":
        operands = known(node.input(1))
        return Sharing.NEW if isinstance(operands, list) and operands[1:] else Sharing.UNKNOWN
    if info.aliasing is not Aliasing.VIEW or info.reads_storage:
        return Sharing.UNKNOWN
    before, after = tensor_type(node.input(0)).dtype, tensor_type(node.output).dtype
    is_dtype_kept = before is after and before is not None
    if name in _CONVERSIONS:
        copies = _option(node, info, "copy") or False
        if copies is True or not (is_dtype_kept or None in (before, after)):
            return Sharing.NEW
        is_same = is_dtype_kept and copies is False and memory_format is None
        return Sharing.SAME if is_same else Sharing.UNKNOWN
    is_contiguous = isinstance(first, Tensor) and first.is_contiguous
    if name == "contiguous":
        if not isinstance(first, Tensor) or memory_format != MemoryFormat.contiguous_format.code:
            return Sharing.UNKNOWN
        if first.is_strided:
            return Sharing.NEW
        return Sharing.SAME if is_contiguous else Sharing.UNKNOWN
    if name in ("real", "imag") or info.schema.full_name == "aten::view.dtype":
        if is_dtype_kept:
            return Sharing.SAME
        return Sharing.UNKNOWN if name == "view" or before is None else Sharing.VIEW
    is_sure = is_contiguous or not info.depends_on_strides or name in _FAIL_UNLESS_VIEWS
    return Sharing.VIEW if is_sure else Sharing.UNKNOWN


def gives_contiguous(node: Node, info: OpInfo, operands: bool) -> bool:
    """Whether torch lays the result out contiguously. `operands` says that all of them are so."""
    name, names = short_name(info), [argument.name for argument in info.schema.arguments]
    memory_format = _option(node, info, "memory_format")
    if memory_format is not None:
        is_preserved = memory_format == MemoryFormat.preserve_format.code and operands
        return is_preserved or memory_format == MemoryFormat.contiguous_format.code
    if info.aliasing is Aliasing.VIEW:
        is_outermost = name in ("select", "slice", "narrow") and known(node.input(1)) == 0
        is_block = is_outermost and _option(node, info, "step") in (None, 1)
        return operands and (is_block or name in _WHOLE | _RESHAPES | _CONVERSIONS)
    if info.strides is strides.padded and len(tensor_type(node.output).shape or range(4)) < 4:
        pads, is_constant = known(node.input(1)), _option(node, info, "mode") in (None, "constant")
        if (
            is_constant
            and isinstance(pads, list)
            and any(type(it) is int and it > 0 for it in pads)
        ):
            return True
    if "memory_format" in names or info.strides not in (strides.contiguous, *_REORDERING_RULES):
        return operands
    is_factory = "pin_memory" in names and not {"stride", "physical_layout"} & set(names)
    return info.gives_new_tensors and (is_factory or info.strides is strides.contiguous)


def gives_strided(node: Node, info: OpInfo, is_contiguous: bool) -> bool:
    """Whether a view is sure not to be contiguous. `is_contiguous` says that its base is so."""
    if (name := short_name(info)) not in ("t", "transpose", "permute", "expand", "expand_as"):
        return False
    before, after = tensor_type(node.input(0)).shape, tensor_type(node.output).shape
    if not before or not after:
        return False
    is_long = [isinstance(size, int) and size > 1 for size in after]
    if name.startswith("expand"):
        sizes = (1,) * (len(after) - len(before)) + before
        return any(size == 1 for size in compress(sizes, is_long))
    options = [known(value) for value in node.inputs[1:]]
    dims = options[0] if name == "permute" else options or [0, -1]
    if not is_contiguous or not isinstance(dims, list) or not all(type(it) is int for it in dims):
        return False
    order = [dim % len(before) for dim in dims]
    if name != "permute":
        swapped = dict(zip(order, reversed(order), strict=True))
        order = [swapped.get(dim, dim) for dim in range(len(before))]
    long_dims = list(compress(order, is_long))
    return long_dims != sorted(long_dims)


def inverse_of(out: Emitter, node: Node, info: OpInfo, options: Sequence[Value], take: Take) -> Put:
    """Return the function that puts a value in the place of the view that `node` takes."""
    name = short_name(info)
    order = known(node.input(1)) if name == "permute" else None
    if name in _WHOLE:
        return lambda base, view: view
    if name in _RESHAPES:
        return lambda base, view: out.call("reshape_as", view, base)
    if name in _OWN_INVERSES:
        return lambda base, view: take(view)
    if name in _OTHER_INVERSES:
        return lambda base, view: out.call(_OTHER_INVERSES[name], out.call("contiguous", view))
    if name in _SCATTERED:
        return lambda base, view: out.call(f"{name}_scatter", base, view, *options)
    if name == "real":
        return lambda base, view: out.call("complex", view, out.call("imag", base))
    if name == "imag":
        return lambda base, view: out.call("complex", out.call("real", base), view)
    if isinstance(order, list) and order and all(isinstance(dim, int) for dim in order):
        inverse = sorted(range(len(order)), key=lambda at: order[at] % len(order))
        return lambda base, view: out.call("permute", view, inverse)
    return by_positions(out, take)


def by_positions(out: Emitter, take: Take) -> Put:
    """Any view of the elements' positions tells where its own elements lie."""

    def put(base: Value, view: Value) -> Value:
        positions = out.call("reshape_as", out.call("arange", out.call("numel", base)), base)
        places, flat, values = (out.call("flatten", it) for it in (take(positions), base, view))
        indices = out.add("prim::ListConstruct", [places], [ListType(OptionalType(model.TENSOR))])
        return out.call("reshape_as", out.call("index_put", flat, indices.output, values), base)

    return put
