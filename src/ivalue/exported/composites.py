"""Put back the operators that users call, where decomposing left a lower one in their place.

The lower ones also return what only a backward pass needs, and some exist only for a GPU. The
upper ones are those that the passes fuse and that every back end has.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ivalue.calls.registry import find_schema
from ivalue.exported.emitter import Emitter, Operand
from ivalue.ir.nodes import Value
from ivalue.operators.schemas import Schema


class Composite(NamedTuple):
    overload: str
    renamed: dict[str, str] = {}  # noqa: RUF012
    """Its names for the arguments that the lower operator calls otherwise."""
    fixed: dict[str, Any] = {}  # noqa: RUF012
    results: tuple[int, ...] = (0,)
    """Which results of the lower operator it gives."""


_IN_EVALUATION = {"training": False, "cudnn_enabled": True}
_BILINEAR_WITH_ZEROS = {"interpolation_mode": 0, "padding_mode": 0, "align_corners": True}
_ATTENTION = Composite("scaled_dot_product_attention", {"attn_bias": "attn_mask"})
_COMPOSITES = {
    "native_layer_norm": Composite("layer_norm"),
    "native_group_norm": Composite("group_norm", {"group": "num_groups"}),
    "_fused_rms_norm": Composite("rms_norm"),
    "_native_batch_norm_legit_no_training": Composite("batch_norm", fixed=_IN_EVALUATION),
    "_batch_norm_no_update": Composite("batch_norm", fixed=_IN_EVALUATION),
    "cudnn_batch_norm": Composite(
        "batch_norm",
        {"exponential_average_factor": "momentum", "epsilon": "eps"},
        {"cudnn_enabled": True},
    ),
    "_weight_norm_interface": Composite("_weight_norm"),
    "max_pool2d_with_indices": Composite("max_pool2d"),
    "max_pool3d_with_indices": Composite("max_pool3d"),
    "_scaled_dot_product_flash_attention_for_cpu": _ATTENTION._replace(fixed={"enable_gqa": True}),
    "_scaled_dot_product_flash_attention": _ATTENTION._replace(fixed={"enable_gqa": True}),
    "_scaled_dot_product_efficient_attention": _ATTENTION,
    "_scaled_dot_product_cudnn_attention": _ATTENTION,
    "_scaled_dot_product_fused_attention_overrideable": _ATTENTION,
    "_scaled_dot_product_attention_math_for_mps": _ATTENTION,
    "cudnn_grid_sampler": Composite("grid_sampler", {"self": "input"}, _BILINEAR_WITH_ZEROS),
    "_euclidean_dist": Composite("cdist"),
    "_reshape_alias": Composite("reshape", {"size": "shape"}),
    "log_sigmoid_forward": Composite("log_sigmoid"),
    "nll_loss_forward": Composite("nll_loss"),
    "nll_loss2d_forward": Composite("nll_loss2d"),
    "_linalg_det": Composite("linalg_det"),
    "_linalg_slogdet": Composite("linalg_slogdet", results=(0, 1)),
    "_linalg_solve_ex": Composite("linalg_solve_ex", results=(0, 3)),
    "_linalg_eigh": Composite("linalg_eigh", {"A": "self"}, results=(0, 1)),
    "_linalg_svd": Composite("linalg_svd", results=(0, 1, 2)),
    "fake_quantize_per_tensor_affine_cachemask": Composite("fake_quantize_per_tensor_affine"),
    "fake_quantize_per_channel_affine_cachemask": Composite("fake_quantize_per_channel_affine"),
}
COMPOSITES = {f"aten::{name}": composite for name, composite in _COMPOSITES.items()}
COMPOSITES["prims::convert_element_type"] = Composite("to.dtype", {"a": "self"}, {"copy": True})
RESHAPE = Composite("reshape", {"size": "shape"})


def call_composite(
    out: Emitter, composite: Composite, lower: Schema, given: dict[str, Operand]
) -> list[Value | None]:
    """Return the results of the lower operator, with None for those that are not computed."""
    schema = find_schema(f"aten::{composite.overload}")
    assert schema is not None
    defaults = {it.name: it.default for it in lower.arguments if it.has_default}
    named = {composite.renamed.get(name, name): it for name, it in (defaults | given).items()}
    named |= composite.fixed
    taken = {it.name: named[it.name] for it in schema.arguments if it.name in named}
    results = dict(zip(composite.results, out.operator(schema, (), taken), strict=True))
    return [results.get(at) for at in range(len(lower.returns))]
