"""Forms of NumPy's own values: arrays that are no tensors, scalars, dtypes and generators."""

from __future__ import annotations

import math
import re
import sys
from types import NoneType
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.errors import Attribute, WireError, brief, describe
from ivalue.tensors.bridge import Array, to_torch
from ivalue.tensors.views import is_shape
from ivalue.types.dtypes import DType, find_dtype
from ivalue.values.random_state import BIT_GENERATORS, new_bit_generator, set_random_state
from ivalue.wire.array_writing import Elements, Flavor, element_name
from ivalue.wire.forms.table import Parts, Receiver, builds, plain, refusal, takes

# What `dtype.str` gives for a dtype that has no fields.
_SIMPLE_DTYPE = re.compile(r"[<>|]([biufcSUV][0-9]{1,9}|O|[mM]8(\[[0-9]{0,9}[A-Za-z]{1,2}\])?)")
_SUBCLASSES = ("matrix", "recarray")
_WIDEST_SEED_POOL = 64


def take_array(array: Array, flavor: Flavor) -> Parts | Elements:
    """Take apart an array of any dtype. `flavor` is what it travels as if it is a tensor."""
    if type(array) not in (np.ndarray, np.memmap):
        raise refusal(array, "; numpy.asarray gives the plain array")
    dtype, shape = array.dtype, list(array.shape)
    if element_name(flavor, dtype) is not None:
        return Elements(array, flavor)
    if dtype.names is not None and find_dtype(dtype) is None:
        # Field by field, since the bytes between fields may be those of another view.
        fields = [(name, take_array(array[name], "raw")) for name in dtype.names]
        return Parts("structured_array", [dtype, shape], fields)
    if dtype.hasobject:
        return Parts("object_array", [dtype, shape], enumerate(array.flat))
    if not dtype.itemsize:
        return Parts("structured_array", [dtype, shape])
    return Parts("array", [flavor != "raw", dtype, Elements(array[..., None].view(np.uint8))])


@builds("array", bool, np.dtype, np.ndarray)
def _array(receiver: Receiver, is_tensor: bool, dtype: np.dtype[Any], data: Array) -> Any:
    is_plain = not dtype.hasobject and dtype.subdtype is None
    if not is_plain or plain(data).dtype != np.uint8 or data.shape[-1] != dtype.itemsize:
        raise WireError(f"expected {dtype.itemsize} bytes of plain data for each element")
    array = data.view(dtype)[..., 0]
    if dtype.kind == "U" and data.view(dtype.str[0] + "u4").max(initial=0) > sys.maxunicode:
        raise WireError("an array of text holds a character that is not Unicode")
    as_torch = is_tensor and receiver.wants_torch(False) and find_dtype(dtype) is not None
    return to_torch(array) if as_torch else array


@takes(*(f"numpy.{name}" for name in _SUBCLASSES))
def _take_subclass(array: Array) -> Parts:
    return Parts("array_subclass", [type(array).__name__, take_array(np.asarray(array), "raw")])


@builds("array_subclass", str, np.ndarray)
def _subclass(receiver: Receiver, name: str, array: Array) -> Any:
    if name not in _SUBCLASSES:
        raise WireError(f"expected the name of a class of arrays, got {brief(name)}")
    return plain(array).view(getattr(np, name))


@takes("numpy.MaskedArray")
def _take_masked(array: Any) -> Parts:
    if array.dtype.kind in "OV":
        raise refusal(array, ": it holds objects or fields")
    mask = None if array.mask is np.ma.nomask else take_array(array.mask, "raw")
    # The default may be one that the dtype cannot hold.
    is_default = array.fill_value == np.ma.default_fill_value(array)
    fill = None if is_default else array.fill_value
    return Parts("masked_array", [take_array(array.data, "raw"), mask, fill, array.hardmask])


@builds("masked_array", np.ndarray, (np.ndarray, NoneType), (np.generic, NoneType), bool)
def _masked(receiver: Receiver, data: Array, mask: Array | None, fill: Any, is_hard: bool) -> Any:
    if plain(data).dtype.kind in "OV":
        raise WireError("expected a masked array of plain data")
    if mask is not None and (plain(mask).shape != data.shape or mask.dtype != bool):
        raise WireError(f"expected a mask of booleans of the shape {list(data.shape)}")
    given = np.ma.nomask if mask is None else mask
    return np.ma.MaskedArray(data, given, fill_value=fill, hard_mask=is_hard)


def _blank(receiver: Receiver, dtype: np.dtype[Any], shape: list[Any]) -> Array:
    if not is_shape(shape):
        raise WireError(f"expected a shape, got {brief(shape)}")
    # Each reference to an object is written at once, where zeros cost nothing until they are used.
    receiver.spend_bytes(math.prod(shape) * dtype.itemsize * (8 if dtype.hasobject else 1))
    return np.zeros(shape, dtype)


@builds("structured_array", np.dtype, list, ...)
def _structured_array(
    receiver: Receiver, dtype: np.dtype[Any], shape: list[Any], fields: list[Any]
) -> Array:
    array = _blank(receiver, dtype, shape)
    for name, field in zip(dtype.names or (), fields, strict=True):
        target = array[name]
        if type(field) is not np.ndarray or (field.shape, field.dtype) != (
            target.shape,
            target.dtype,
        ):
            raise WireError(f"the field {brief(name)} does not fit its structured array")
        receiver.spend_bytes(field.nbytes)
        target[...] = field
    return array


@builds("object_array", np.dtype, list, ...)
def _object_array(
    receiver: Receiver, dtype: np.dtype[Any], shape: list[Any], items: list[Any]
) -> Array:
    array = _blank(receiver, dtype, shape)
    holds_text = dtype.kind == "T" and all(type(item) is str for item in items)
    if array.size != len(items) or not (dtype.kind == "O" or holds_text):
        raise WireError(f"{len(items)} items do not fit an array of shape {brief(shape)}")
    flat = array.reshape(-1)
    for at, item in enumerate(items):
        receiver.spend_bytes(len(item) if holds_text else 0)
        flat[at] = item
    return array


def take_scalar(scalar: np.generic) -> Parts:
    return Parts("numpy_scalar", [take_array(np.asarray(scalar), "raw")])


@builds("numpy_scalar", np.ndarray)
def _scalar(receiver: Receiver, array: Array) -> Any:
    if plain(array).ndim:
        raise WireError("expected an array of no dimensions")
    return array[()]


def take_dtype(dtype: np.dtype[Any]) -> Parts:
    if dtype.isnative and (known := find_dtype(dtype)) is not None:
        return Parts("numpy_dtype", [known.name])
    if dtype.subdtype is not None:
        return Parts("subarray_dtype", [dtype.base, list(dtype.shape)])
    if dtype.fields is not None:
        layout = [(Attribute(name), dtype.fields[name]) for name in dtype.names or ()]
        items = [(name, part) for name, field in layout for part in (str(name), *field[:2])]
        return Parts("structured_dtype", [dtype.itemsize, dtype.isalignedstruct], items)
    if dtype.kind == "T" and dtype == np.dtype("T"):
        return Parts("numpy_dtype", ["T"])
    if not _SIMPLE_DTYPE.fullmatch(dtype.str) or np.dtype(dtype.str) != dtype:
        raise refusal(dtype)
    return Parts("numpy_dtype", [dtype.str])


@builds("numpy_dtype", str)
def _dtype(receiver: Receiver, name: str) -> np.dtype[Any]:
    return np.dtype(name) if name == "T" or _SIMPLE_DTYPE.fullmatch(name) else DType[name].numpy


def _count_fields(receiver: Receiver, dtype: np.dtype[Any], parts: list[Any]) -> np.dtype[Any]:
    """Return `dtype`, unless NumPy, which follows every path to a field, would never finish."""
    measures = receiver.shared.setdefault(np.dtype, {})
    inner = [measures.get(id(part), (0, 0)) for part in parts]
    depth = 1 + max((depth for depth, _ in inner), default=0)
    count = len(parts) + sum(count for _, count in inner)
    limits.current().check("type_depth", depth, "the nesting of a dtype")
    receiver.budget.spend(count)
    measures[id(dtype)] = depth, count
    return dtype


@builds("subarray_dtype", np.dtype, list)
def _subarray_dtype(receiver: Receiver, base: np.dtype[Any], shape: list[Any]) -> np.dtype[Any]:
    return _count_fields(receiver, np.dtype((base, tuple(shape))), [base])


@builds("structured_dtype", int, bool, ...)
def _structured_dtype(receiver: Receiver, size: int, aligned: bool, rest: list[Any]) -> Any:
    names, formats, offsets = rest[::3], rest[1::3], rest[2::3]
    for name, field, offset in zip(names, formats, offsets, strict=True):
        if not (type(name) is str and isinstance(field, np.dtype) and type(offset) is int):
            raise WireError("expected the name, dtype and offset of each field")
    layout: Any = {"names": names, "formats": formats, "offsets": offsets, "itemsize": size}
    if any(field.hasobject for field in formats):
        receiver.spend_bytes(len(formats) ** 2)  # NumPy then tests each pair of fields for overlap
    return _count_fields(receiver, np.dtype(layout, align=aligned), formats)


@builds("numpy_class", np.dtype)
def _scalar_class(receiver: Receiver, dtype: np.dtype[Any]) -> Any:
    return dtype.type


@takes("numpy.SeedSequence")
def _take_seed_sequence(seeds: Any) -> Parts:
    entropy, key = (np.array(words, object).tolist() for words in (seeds.entropy, seeds.spawn_key))
    return Parts("seed_sequence", [entropy, key, seeds.pool_size, seeds.n_children_spawned])


@builds("seed_sequence", (int, list), list, int, int)
def _seed_sequence(receiver: Receiver, entropy: Any, key: list[Any], size: int, count: int) -> Any:
    words = [*(entropy if isinstance(entropy, list) else [entropy]), *key]
    if not {int}.issuperset(map(type, words)) or not 0 < size <= _WIDEST_SEED_POOL:
        raise WireError("expected the whole numbers of a seed sequence")
    receiver.budget.spend_bytes(size * sum(word.bit_length() + 1 for word in words))
    return np.random.SeedSequence(entropy, spawn_key=key, pool_size=size, n_children_spawned=count)


@takes(*(f"numpy.{name}" for name in BIT_GENERATORS))
def _take_bit_generator(generator: Any) -> Parts:
    return Parts("bit_generator", [_raw_arrays(generator.state), generator.seed_seq])


def _raw_arrays(state: Any) -> Any:
    """Keep the arrays in a generator's state from arriving as torch tensors."""
    if isinstance(state, dict):
        return {key: _raw_arrays(part) for key, part in state.items()}
    return Elements(state) if isinstance(state, np.ndarray) else state


@builds("bit_generator", dict, object)
def _bit_generator(receiver: Receiver, state: dict[str, Any], seeds: Any = None) -> Any:
    receiver.budget.spend(256)
    generator = new_bit_generator(state.get("bit_generator"))
    if isinstance(seeds, np.random.SeedSequence):  # from which it spawns others
        generator = type(generator)(seeds)
    set_random_state(generator, state)
    return generator


@takes("numpy.Generator")
def _take_generator(generator: Any) -> Parts:
    return Parts("numpy_generator", [generator.bit_generator])


@builds("numpy_generator", object)
def _generator(receiver: Receiver, bit_generator: Any) -> Any:
    if not isinstance(bit_generator, np.random.BitGenerator):
        raise WireError(f"expected a bit generator, got {describe(bit_generator)}")
    return np.random.Generator(bit_generator)


@takes("numpy.RandomState")
def _take_random_state(generator: Any) -> Parts:
    return Parts("random_state", [_raw_arrays(generator.get_state(legacy=False))])


@builds("random_state", dict)
def _random_state(receiver: Receiver, state: dict[Any, Any]) -> Any:
    generator = np.random.RandomState(_bit_generator(receiver, state))
    set_random_state(generator, state)
    return generator
