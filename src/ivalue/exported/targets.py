"""What the `target` of a node stands for. No target is ever looked up in Python."""

from __future__ import annotations

from ivalue.ir.verifier import STRUCTURAL_KINDS

HIGHER_ORDER = "torch.ops.higher_order."
VMAP = "torch._functorch.predispatch."
VMAP_MARKS = (
    *("_vmap_increment_nesting", "_vmap_decrement_nesting", "lazy_load_decompositions"),
    *("_add_batch_dim", "_remove_batch_dim"),
)
_SAME_NAME = "eq ne le ge lt gt neg add sub mul floordiv pow"

NUMBER_FUNCTIONS = {
    **{f"_operator.{name}": f"aten::{name}" for name in _SAME_NAME.split()},
    **{f"_operator.{name}_": f"aten::__{name}__" for name in ("and", "or")},
    **{f"_operator.{name}": f"aten::__{name}__" for name in ("lshift", "rshift")},
    **dict.fromkeys(("torch.sym_sqrt", "torch._sym_sqrt", "math.sqrt"), "aten::sqrt"),
    "_operator.mod": "aten::remainder",
    "_operator.truediv": "aten::div",
    "_operator.pos": "",
    "math.trunc": "aten::Int",
    "torch.sym_int": "aten::Int",
    "torch.sym_float": "aten::Float",
    "torch.sym_not": "aten::__not__",
    "torch.sym_max": "prim::max",
    "torch.sym_min": "prim::min",
    "torch.sym_ite": "prim::If",
}
"""The functions on sizes, each with the operator that does the same. One does nothing."""

# A graph may not call the operators that trust their indices, so these stand in.
_CHECKED = {
    "aten::_unsafe_index.Tensor": "aten::index.Tensor",
    "aten::_unsafe_index_put": "aten::index_put",
}


def overload_of(target: str) -> str | None:
    """Return the `aten::add.Tensor` of `torch.ops.aten.add.Tensor`, or None for no operator."""
    steps = target.split(".")
    if steps[:2] != ["torch", "ops"] or len(steps) not in (4, 5) or target.startswith(HIGHER_ORDER):
        return None
    name = f"{steps[2]}::{steps[3]}"
    is_plain = all(step.isidentifier() for step in steps) and not steps[2].startswith("__")
    if not is_plain or name in STRUCTURAL_KINDS:
        return None
    name += "" if steps[4:] in ([], ["default"]) else f".{steps[4]}"
    return _CHECKED.get(name, name)
