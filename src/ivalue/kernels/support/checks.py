"""The checks that kernels make on their arguments, with torch's rules for dimensions."""

from __future__ import annotations

import numpy as np

from ivalue.errors import MissingOperatorError, OperatorError
from ivalue.kernels.support.strides import is_dense
from ivalue.operators.promotion import Dtype, kind_of
from ivalue.tensors.bridge import Array
from ivalue.tensors.devices import Device
from ivalue.tensors.storage import address_of
from ivalue.types.dtypes import Layout

_KIND_NAMES = {"b": "bool", "i": "integer", "f": "floating-point", "c": "complex"}


def require(condition: object, problem: str) -> None:
    """Raise OperatorError unless `condition` holds. Hot paths test first and format after."""
    if not condition:
        raise OperatorError(problem)


def unsupported(what: str) -> MissingOperatorError:
    """Build the error for an argument that torch takes and the kernel does not."""
    return MissingOperatorError(f"{what} is not supported on NumPy")


def require_kind(dtype: Dtype, kinds: str) -> None:
    """Refuse a dtype whose `kind_of` is not among `kinds`, such as "fc"."""
    if kind_of(dtype) not in kinds:
        wanted = " or ".join(_KIND_NAMES[kind] for kind in kinds)
        raise OperatorError(f"expected a tensor of {wanted} dtype, got {dtype}")


def require_same_dtype(first: Array, *others: Array | None) -> None:
    """Refuse tensors whose dtypes differ. An absent tensor passes."""
    for other in others:
        if other is not None and other.dtype != first.dtype:
            kind_of(first.dtype), kind_of(other.dtype)  # they refuse records
            raise OperatorError(
                f"expected tensors of one dtype, got {first.dtype} and {other.dtype}"
            )


def require_writable(target: Array) -> None:
    """Refuse to write into an array that is read-only or whose elements share memory."""
    flags = target.flags
    if not flags.forc and any(
        size > 1 and not step for size, step in zip(target.shape, target.strides, strict=True)
    ):
        raise OperatorError(
            "cannot write into an expanded tensor, whose elements share memory; clone it first"
        )
    if not flags.writeable:
        raise OperatorError("cannot write into a read-only array; copy it first")


def require_no_partial_overlap(target: Array, source: object) -> None:
    """Refuse, as torch does, a dense source that shares only some of a dense target's memory."""
    if (
        type(source) is np.ndarray
        and (source.base is not None or target.base is not None)
        and np.may_share_memory(target, source)
        and is_dense(target)
        and is_dense(source)
        and not (
            address_of(source) == address_of(target)
            and source.size == target.size
            and source.squeeze().strides == target.squeeze().strides
        )
    ):
        raise OperatorError("an input overlaps the tensor that is written to; clone it first")


def require_cpu(device: Device | None, layout: int | None = None) -> None:
    """Refuse to make a tensor that is not dense and on the CPU."""
    if device is not None and device.type != "cpu":
        raise unsupported(f"the device {device}")
    if layout:
        raise unsupported(f"the layout {Layout(layout)}")


def dtype_mismatch(expected: Dtype, got: Dtype) -> OperatorError:
    """Build the error for an input whose dtype is not that of the layer's weights."""
    return OperatorError(f"expected an input of the weights' dtype {expected}, got {got}")


def extremes(x: Array) -> tuple[float, float]:
    """Return the least and the greatest element, or NaN. `min` and `max` are slower to start."""
    return x.item(x.argmin()), x.item(x.argmax())


def require_rank(x: Array, name: str, *ranks: int) -> None:
    """Refuse a tensor whose number of dimensions is not among `ranks`."""
    if x.ndim not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise OperatorError(f"expected {name} of {wanted} dimensions, got shape {list(x.shape)}")


def require_shape(x: Array | None, name: str, shape: tuple[int, ...]) -> None:
    """Refuse a tensor of another shape, which NumPy might broadcast. An absent tensor passes."""
    if x is not None and x.shape != shape:
        raise OperatorError(f"expected {name} of shape {list(shape)}, got {list(x.shape)}")
