"""The layers of torch whose pickles do not keep their state where `nn.Module` does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ivalue.values.class_registry import find_by_class

_QUANTIZED_PACKAGES = ("torch.ao.nn.", "torch.nn.")
_CONVOLUTION_FIELDS = (
    *("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation"),
    *("transposed", "output_padding", "groups", "padding_mode"),
    *("weight", "bias", "scale", "zero_point", "training"),
)
_SAVED_AS_THEY_ARE = ("param", "_packed_weight_ih", "_packed_weight_hh")


def is_quantized(name: str) -> bool:
    return ".quantized." in name and name.startswith(_QUANTIZED_PACKAGES)


def layer_attributes(name: str, args: tuple[Any, ...], state: Any) -> dict[Any, Any] | None:
    """Return the attributes of a traced graph or a quantized convolution; else None."""
    if name == "torch.fx.graph_module.reduce_graph_module" and args and type(args[0]) is dict:
        return args[0]
    if type(state) is tuple and len(state) == len(_CONVOLUTION_FIELDS) and is_quantized(name):
        fields = zip(_CONVOLUTION_FIELDS, state, strict=True)
        return dict(fields, _parameters={}, _buffers={}, _modules={})
    return None


def packed_entries(name: str, attributes: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    """Return what a quantized layer adds to its state dict from its plain attributes."""
    match _unpacked(attributes.get("_packed_params")), _unpacked(attributes.get("_packed_weight")):
        case (_, _) as weight_and_bias, _:
            return [("dtype", attributes.get("dtype")), ("_packed_params", weight_and_bias)]
        case _, (_, [weight], _, _):
            return [("dtype", attributes.get("dtype")), ("_packed_weight", weight)]
    is_convolution = "kernel_size" in attributes and "weight" in attributes
    kept = ("weight", "bias") if is_convolution else _SAVED_AS_THEY_ARE
    entries = [(key, attributes[key]) for key in kept if key in attributes]
    if is_convolution or "_packed_params" in attributes["_modules"] or "Functional" in name:
        match attributes.get("scale"), attributes.get("zero_point"):
            case float(scale), int(zero_point) if abs(zero_point) < 2**63 and abs(scale) < 1e38:
                entries.append(("scale", np.array(scale, np.float32)))
                entries.append(("zero_point", np.array(zero_point, np.int64)))
    return entries


def _unpacked(packed: Any) -> Any:
    """Return the state of a `torch.ScriptObject`, which is pickled beside its class's name."""
    # Once a script module has loaded the kernels, packed weights have a registered class.
    if (entry := find_by_class(type(packed))) is not None and entry.form == "custom_class":
        return entry.get_state(packed)
    match getattr(packed, "state", None):
        case (tuple() as state, str()):
            return state
    return None
