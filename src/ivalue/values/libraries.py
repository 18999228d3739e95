"""All that we know of how other libraries pickle their modules and containers.

The three tables at the end are keyed by the name in the pickle. What does not have the expected
layout is left as it is, so its tensors are still found, under longer names.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.bridge import Array, as_constant, is_torch_tensor, to_torch, to_torch_constant
from ivalue.tensors.info import tensor_info
from ivalue.tensors.refs import Box, TensorRef, slices_of
from ivalue.tensors.views import is_shape
from ivalue.types.dtypes import DType
from ivalue.values.class_registry import find_by_class
from ivalue.values.objects import Object
from ivalue.values.tree.portable import Portable

Attributes = Mapping[Any, Any]
Entries = list[tuple[str, Any]]

COMPILED_MODULE = "torch._dynamo.eval_frame.OptimizedModule"
_CONVOLUTION_FIELDS = (
    *("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation"),
    *("transposed", "output_padding", "groups", "padding_mode"),
    *("weight", "bias", "scale", "zero_point", "training"),
)
_SAVED_AS_THEY_ARE = ("param", "_packed_weight_ih", "_packed_weight_hh")


class Container(NamedTuple):
    """A class that stands for a dict, which it keeps in some of its attributes."""

    fields: tuple[str, ...]
    settings: tuple[str, ...] = ()
    """The attributes that describe the entries. They are compared, but are not entries."""
    ignored: tuple[str, ...] = ()


def _module(attributes: Attributes, **modules: Any) -> Attributes:
    return {**attributes, "_parameters": {}, "_buffers": {}, "_modules": modules}


def _is_quantized(name: str) -> bool:
    return ".quantized." in name and name.startswith(("torch.ao.nn.", "torch.nn."))


def is_rebuilder(name: str) -> bool:
    """Whether the attributes of what this function makes hold all of its arguments."""
    return name in _ATTRIBUTES


def library_attributes(name: str, args: tuple[Any, ...], state: Any) -> Attributes | None:
    """Return the attributes of an object whose pickle does not have them as its state."""
    if name in _ATTRIBUTES:
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            found = _ATTRIBUTES[name](*args)
            return found if isinstance(found, dict) else None
    elif type(state) is tuple and len(state) == len(_CONVOLUTION_FIELDS) and _is_quantized(name):
        return _module(dict(zip(_CONVOLUTION_FIELDS, state, strict=True)))
    return None


def _stylegan(saved: dict[Any, Any]) -> Attributes:
    """StyleGAN saves the source of each class beside its state."""
    return {**saved["state"], "_source": {key: saved[key] for key in saved if key != "state"}}


class _TypedRef(TensorRef):
    """A tensor whose elements lie in row-major order among unread bytes."""

    __slots__ = ("_data", "_start")

    def __init__(self, data: TensorRef, start: int, dtype: DType, shape: list[int]) -> None:
        super().__init__(dtype, shape)
        self._data, self._start = data, start

    @property
    def storage(self) -> Any:
        return self._data.storage

    @property
    def extent(self) -> range:
        start = self._data.extent.start + self._start
        return range(start, start + self.nbytes)

    def read_box(self, box: Box) -> Array:
        if not all(box):
            return np.empty(tuple(map(len, box)), self.dtype.numpy)
        first, last = (box[0][0], box[0][-1] + 1) if box else (0, 1)
        row = math.prod(self.shape[1:]) * self.dtype.itemsize
        data = self._data.read_box((range(self._start + first * row, self._start + last * row),))
        rows: Array = np.ascontiguousarray(data).view(self.dtype.numpy)
        if not box:
            return rows.reshape(())
        wanted = range(0, last - first, box[0].step), *box[1:]
        return np.asarray(rows.reshape(-1, *self.shape[1:])[slices_of(wanted)])

    def check(self) -> None:
        self._data.check()


def _consolidated(metadata: dict[Any, Any], data: Any) -> Attributes:
    """Cut the tensors of a consolidated TensorDict out of the one array of bytes that it saves."""
    entries: dict[Any, Any] = {}
    settings, pending, seen = [], [(metadata, entries)], {id(metadata)}
    for level, target in pending:
        settings.append(level["cls_metadata"])
        for key, (dtype, shape, start, stop, padding) in level["leaves"].items():
            target[key] = _typed(data, start, stop - padding, dtype, shape)
        target |= {key: value for key, (value, *_) in level.get("non_tensors", {}).items()}
        for key, inner in level.items():
            if key not in ("cls", "cls_metadata", "leaves", "non_tensors"):
                if id(inner) in seen:
                    raise ValueError("a level occurs twice")
                seen.add(id(inner))
                pending.append((inner, target.setdefault(key, {})))
    return {"_tensordict": entries, "_batch_size": settings}


def _typed(data: Any, start: int, stop: int, dtype_name: str, shape: list[int]) -> Any:
    dtype = DType[dtype_name.removeprefix("torch.")]
    if not (is_tensor(data) and dtype_of(data) is DType.uint8 and is_shape(shape)):
        raise ValueError("expected bytes and a shape")
    (size,) = data.shape
    if not 0 <= start <= stop <= size or stop - start != math.prod(shape) * dtype.itemsize:
        raise ValueError("the bytes do not fit the shape")
    if isinstance(data, TensorRef):
        return _TypedRef(data, operator.index(start), dtype, shape)
    data = data[start:stop]
    try:
        typed = data.view(to_torch_constant(dtype) if is_torch_tensor(data) else dtype.numpy)
        return typed.reshape(shape)
    except RuntimeError as error:
        raise ValueError(error) from None


def _quantized_entries(name: str, attributes: Attributes) -> Entries:
    match [packed_state(attributes.get(key)) for key in ("_packed_params", "_packed_weight")]:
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


def packed_state(packed: Any) -> Any:
    """Return the state of an object of a custom class, such as packed weights; else None."""
    # Once a script module has loaded the kernels, packed weights have a registered class.
    if (entry := find_by_class(type(packed))) is not None:
        return entry.get_state(packed) if entry.form == "custom_class" and entry.set_state else None
    if not isinstance(packed, Portable) or isinstance(packed, Object):
        return None
    match state := getattr(packed, "state", None):
        case (tuple() as inner, str()):  # `torch.ScriptObject` pickles its class's name too
            return inner
    return state if type(state) is tuple else None


def _bitsandbytes_entries(name: str, attributes: Attributes) -> Entries:
    """Return the scales without which the packed weight of a layer means nothing."""
    weight = attributes["_parameters"].get("weight")
    of_weight = (tensor_info(weight).attributes if is_tensor(weight) else None) or {}
    for scales in of_weight.get("SCB"), getattr(attributes.get("state"), "state", None):
        if is_tensor(scales := scales.get("SCB") if isinstance(scales, dict) else scales):
            return [("SCB", scales)]
    state = of_weight.get("quant_state", attributes.get("quant_state"))
    if state is None:
        return []
    try:
        return _four_bit_entries(state.state)
    except (LookupError, TypeError, ValueError, AttributeError):
        return [("weight.quant_state", state)]


def _four_bit_entries(state: Attributes) -> Entries:
    import json

    entries = [("absmax", state["absmax"]), ("quant_map", state["code"])]
    facts = {
        "quant_type": state["quant_type"],
        "blocksize": state["blocksize"],
        "dtype": _dtype_name(state["dtype"]),
        "shape": list(state["shape"][:64]),
    }
    if state["nested"]:
        inner = state["state2"].state
        entries += [("nested_absmax", inner["absmax"]), ("nested_quant_map", inner["code"])]
        facts["nested_blocksize"] = inner["blocksize"]
        facts["nested_dtype"] = _dtype_name(inner["dtype"])
        facts["nested_offset"] = _number(state["offset"])
    numbers = [facts["blocksize"], facts.get("nested_blocksize", 0), *facts["shape"]]
    if facts["quant_type"] not in ("nf4", "fp4") or {*map(type, numbers)} != {int}:
        raise ValueError("expected a known scheme and whole numbers")
    text = np.frombuffer(bytearray(json.dumps(facts).encode()), np.uint8)
    packed = to_torch(text) if is_torch_tensor(state["code"]) else text
    entries.append((f"quant_state.bitsandbytes__{facts['quant_type']}", packed))
    return [(f"weight.{key}", tensor) for key, tensor in entries]


def _number(tensor: Any) -> float:
    if math.prod(tensor.shape) != 1:
        raise ValueError("expected one number")
    return float((tensor if is_torch_tensor(tensor) else np.asarray(tensor)).item())


def _dtype_name(dtype: Any) -> str:
    if not isinstance(constant := as_constant(dtype), DType):
        raise TypeError("expected a dtype")
    return constant.name


def generated_modules(attributes: Attributes) -> Entries:
    """Return the submodules that e3nn keeps as bytes, in the modules of any package."""
    table = attributes["__codegen__"]
    pairs = table.items() if isinstance(table, dict) else ()
    return [(key, saved[-1] if type(saved) is tuple and saved else saved) for key, saved in pairs]


@lru_cache(maxsize=1024)
def extra_entries_of(name: str) -> Callable[[str, Attributes], Entries] | None:
    """Return what finds the entries that a module of this class adds to its state dict."""
    return next((entries for applies, entries in _EXTRA_ENTRIES if applies(name)), None)


def container_of(name: str) -> Container | None:
    return _CONTAINERS.get(name.partition(".")[0])


# Functions that rebuild an object, and how its attributes follow from their arguments.
_ATTRIBUTES: dict[str, Callable[..., Any]] = {
    "torch.fx.graph_module.reduce_graph_module": lambda state, *code: state | {"_imports": code},
    COMPILED_MODULE: lambda inner, context: _module({"dynamo_ctx": context}, _orig_mod=inner),
    "torch_utils.persistence._reconstruct_persistent_obj": _stylegan,
    "tensordict._reductions._make_td": lambda cls, attributes: attributes,
    "tensordict._reductions._rebuild_tensordict_files_consolidated": _consolidated,
}
# Modules whose state dict has more than their parameters and buffers.
_EXTRA_ENTRIES: list[tuple[Callable[[str], bool], Callable[[str, Attributes], Entries]]] = [
    (_is_quantized, _quantized_entries),
    (lambda name: name.startswith("bitsandbytes.nn."), _bitsandbytes_entries),
]
# By package. A class there is a container if it has any of the fields.
_CONTAINERS = {
    "tensordict": Container(
        ("_tensordict",),
        settings=("_batch_size", "_td_dim_names"),
        ignored=("_device", "_is_locked", "_is_shared", "_is_memmap", "_lock_id", "_cache"),
    ),
    "torch_geometric": Container(
        ("_store", "_global_store", "_node_store_dict", "_edge_store_dict", "_mapping"),
        settings=("_key", "_edge_attr_cls", "_tensor_attr_cls"),
        ignored=("_parent", "_cached_attr"),
    ),
}
