"""NumPy's dtypes, scalars, arrays and random generators.

None of NumPy's own `__setstate__` methods is used: they take flags, sizes and positions on trust.
"""

from __future__ import annotations

import math
import re
from functools import partial
from typing import Any

import numpy as np

from ivalue.formats.pickle.builder import Builder, Rule, expect, name_of, only_named
from ivalue.formats.storages import id_text
from ivalue.tensors.bridge import Array
from ivalue.tensors.info import TensorInfo, set_tensor_info
from ivalue.types.dtypes import DType
from ivalue.values.random_state import (
    BIT_GENERATORS,
    LARGEST_POOL,
    new_bit_generator,
    set_random_state,
)
from ivalue.values.tree.walker import ATOMS

_FROM_NUMPY = TensorInfo(is_numpy_array=True)
_TYPE_CODE = re.compile(r"[biufcmMOSUV?]\d{0,9}")
_ARRAY_CLASSES: dict[Any, type[Array]] = {
    **dict.fromkeys(("numpy.ndarray", "numpy.memmap", "numpy.core.memmap.memmap"), np.ndarray),
    **dict.fromkeys(("numpy.matrix", "numpy.matrixlib.defmatrix.matrix"), np.matrix),
    **dict.fromkeys(
        ("numpy.recarray", "numpy.rec.recarray", "numpy.core.records.recarray"), np.recarray
    ),
}
_MASKED_CLASSES = ("numpy.ma.MaskedArray", "numpy.ma.core.MaskedArray")
_RECORD_CLASSES = ("numpy.record", "numpy.core.records.record")
_EXTRA_FLOATS = {
    f"ml_dtypes.{dtype.name}": dtype for dtype in DType if dtype.name.startswith(("bf", "float8"))
}


def _shape(value: Any) -> tuple[int, ...]:
    if len(expect(value, tuple)) > 64 or any(expect(size, int) < 0 for size in value):
        raise ValueError("its shape is not one")
    return tuple(value)


def _dtype(builder: Builder, *arguments: Any) -> Any:
    return builder.stand_in("numpy.dtype", arguments, _finish_dtype, "call")


def _finish_dtype(builder: Builder, stand_in: Any, state: Any) -> Any:
    is_record = name_of(stand_in.args[0]) in _RECORD_CLASSES
    code = "V" if is_record else stand_in.args[0]
    if (extra := _EXTRA_FLOATS.get(name_of(code) or "")) is not None:
        return extra.numpy
    if type(code) not in (str, bytes) or not _TYPE_CODE.fullmatch(code := id_text(code)):
        return NotImplemented
    _, order, repeated, names, fields, size, *rest = expect(state, tuple)
    if repeated is not None or names is not None:
        made = _compound_dtype(builder, repeated, names, fields, size)
        return np.dtype((np.record, made)) if is_record and getattr(made, "names", None) else made
    if code[0] in "mM":
        unit, count, *_ = expect(expect(rest[2], tuple)[1], tuple)
        if not id_text(unit).isalpha() or not 0 < expect(count, int) < 2**31:
            raise ValueError("its unit of time is not one")
        code += "" if id_text(unit) == "generic" else f"[{count}{id_text(unit)}]"
    dtype = np.dtype("O" if code[0] == "O" else code)
    return dtype.newbyteorder(">" if id_text(order) == ">" else "<")


def _levels(dtype: np.dtype[Any], builder: Builder) -> int:
    """Return how deeply a dtype nests. Paying for each field bounds what sharing can multiply."""
    parts = [dtype.subdtype[0]] if dtype.subdtype else [dtype[name] for name in dtype.names or ()]
    builder.budget.spend(4 * len(parts))
    return 1 + max((_levels(part, builder) for part in parts), default=0)


def _compound_dtype(builder: Builder, repeated: Any, names: Any, fields: Any, size: Any) -> Any:
    if repeated is not None:
        layouts = [expect(repeated, tuple)]
    else:
        layouts = [
            expect(expect(fields, dict)[expect(n, str)], tuple) for n in builder.items(names)
        ]
    parts = [layout[0] for layout in layouts]
    if not all(isinstance(part, np.dtype) and _levels(part, builder) < 8 for part in parts):
        return NotImplemented
    if any(part.hasobject for part in parts) and (repeated or any(p.kind == "V" for p in parts)):
        return NotImplemented
    if repeated is not None:
        return np.dtype((parts[0], _shape(repeated[1])))
    offsets = [expect(layout[1], int) for layout in layouts]
    return np.dtype(
        {"names": list(names), "formats": parts, "offsets": offsets, "itemsize": expect(size, int)}
    )


def _elements(builder: Builder, data: Any, dtype: np.dtype[Any], count: int) -> Any:
    """Return a flat array in this machine's byte order, with memory of its own."""
    if dtype.subdtype is not None or not dtype.itemsize:
        raise ValueError("no array has that dtype")
    _levels(dtype, builder)
    if dtype.kind == "O":
        items = builder.items(data)
        builder.hidden.append(items)
        flat = np.fromiter(items, dtype, len(items))
    elif dtype.hasobject:
        builder.budget.spend_bytes(len(data) * dtype.itemsize)
        flat = np.zeros(len(data), dtype)
        with np.errstate(all="raise"):
            flat[:] = data
    else:
        # NumPy's own copy would leave the padding between fields uninitialised.
        flat = np.frombuffer(bytearray(builder.raw_bytes(data)), dtype)
        if not (dtype.isnative or dtype.names):
            flat = flat.astype(dtype.newbyteorder("="))
    if len(flat) != count:
        raise ValueError(f"it has {len(flat)} elements, which its shape does not")
    if dtype.kind == "U" and flat.view(np.uint32).max(initial=0) > 0x10FFFF:
        raise ValueError("its text is not Unicode")
    return flat


def _are_plain_rows(builder: Builder, rows: Any) -> bool:
    """Whether records hold only numbers and text. No walk of a value looks into their fields."""
    for row in builder.items(rows):
        fields = builder.items(expect(row, tuple))
        if not ATOMS.issuperset(map(type, fields)):
            return False
        builder.budget.spend_bytes(sum(len(each) for each in fields if type(each) in (str, bytes)))
    return True


def _array(
    builder: Builder, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None
) -> Any:
    if not isinstance(dtype, np.dtype) or not dtype.itemsize:
        return NotImplemented
    if dtype.hasobject and dtype.names and not _are_plain_rows(builder, data):
        return NotImplemented
    flat = _elements(builder, data, dtype, math.prod(_shape(shape)))
    if axes is None:
        array = flat.reshape(shape, order=expect(order, str))
    else:
        array = flat.reshape(shape).transpose(_shape(axes))
    if dtype.kind == "O":
        builder.note_unguarded(array, data)
    set_tensor_info(array, _FROM_NUMPY)
    return array


def _reconstruct(builder: Builder, *arguments: Any) -> Any:
    if name_of(arguments[0]) not in _ARRAY_CLASSES:
        return NotImplemented
    return builder.stand_in("numpy._core.multiarray._reconstruct", arguments, _finish_array, "call")


def _finish_array(builder: Builder, stand_in: Any, state: Any) -> Any:
    return _from_state(builder, stand_in.args[0], *expect(state, tuple)[-4:])


def _from_state(
    builder: Builder, named: Any, shape: Any, dtype: Any, is_fortran: Any, data: Any
) -> Any:
    """Return the array of the class `named` that a state describes."""
    cls = _ARRAY_CLASSES.get(name_of(named))
    if cls is None or (cls is not np.ndarray and getattr(dtype, "kind", None) == "O"):
        return NotImplemented
    # Objects are listed row by row, whatever their order in memory was.
    by_column = expect(is_fortran, bool, int) and type(data) is not list
    array = _array(builder, data, dtype, shape, "F" if by_column else "C")
    if array is not NotImplemented and cls is not np.ndarray:
        set_tensor_info(array := array.view(cls), _FROM_NUMPY)
    return array


def _masked(builder: Builder, *arguments: Any) -> Any:
    if name_of(arguments[0]) not in _MASKED_CLASSES:
        return NotImplemented
    return builder.stand_in("numpy.ma.core._mareconstruct", arguments, _finish_masked, "call")


def _finish_masked(builder: Builder, stand_in: Any, state: Any) -> Any:
    _, shape, dtype, is_fortran, data, mask, filler = expect(state, tuple)
    array = _from_state(builder, stand_in.args[1], shape, dtype, is_fortran, data)
    if type(array) is not np.ndarray or array.dtype.kind in "OV":
        return NotImplemented
    if filler is not None:
        if type(filler) not in ATOMS and not isinstance(filler, np.ndarray | np.generic):
            return NotImplemented
        if (filler := np.asarray(filler)).ndim or filler.dtype.kind in "OV":
            return NotImplemented
        builder.budget.spend_bytes(filler.nbytes + array.itemsize)
    mask = _from_state(builder, stand_in.args[1], shape, np.dtype(bool), is_fortran, mask)
    with np.errstate(all="ignore"):
        made = np.ma.MaskedArray(array, mask, fill_value=filler)
    set_tensor_info(made, _FROM_NUMPY)
    return made


def _dill_array(
    builder: Builder, function: Any, arguments: Any, state: Any, extra: Any = None
) -> Any:
    """dill, which some libraries save with, makes one call of the two steps."""
    rule = meaning_of(name_of(function) or "")
    if rule is not _reconstruct or extra is not None:
        return NotImplemented
    return _from_state(builder, expect(arguments, tuple)[0], *expect(state, tuple)[-4:])


def _scalar(builder: Builder, dtype: Any, data: Any) -> Any:
    if not isinstance(dtype, np.dtype) or dtype.hasobject:
        return NotImplemented
    if dtype.kind in "SU" and not dtype.itemsize:
        return dtype.type()
    return _elements(builder, data, dtype, 1)[0]


def _set_random_state(builder: Builder, made: Any, state: Any) -> Any:
    builder.budget.spend(LARGEST_POOL)
    if type(state) is tuple and len(state) == 2:
        state, seeds = state
        if isinstance(seeds, np.random.SeedSequence) and isinstance(made, np.random.BitGenerator):
            made = type(made)(seeds)
    elif type(state) is tuple:  # before NumPy 1.17
        name, key, position, has_gauss, gauss = state
        pool = {"key": key, "pos": position}
        state = {"bit_generator": name, "state": pool, "has_gauss": has_gauss, "gauss": gauss}
    set_random_state(made, state)
    return made


def _bit_generator(builder: Builder, kind: Any) -> Any:
    if isinstance(kind, np.random.BitGenerator):
        return kind
    name = (name_of(kind) or id_text(kind)).rpartition(".")[2]
    builder.budget.spend(LARGEST_POOL)
    return new_bit_generator(name) if name in BIT_GENERATORS else NotImplemented


def _random(wrapper: str | None, builder: Builder, kind: Any = "MT19937", maker: Any = None) -> Any:
    made = _bit_generator(builder, kind)
    if made is NotImplemented:
        return made
    made = made if wrapper is None else getattr(np.random, wrapper)(made)
    return builder.await_state(made, _set_random_state)


def _seed_sequence(builder: Builder, *arguments: Any) -> Any:
    name = "numpy.random.bit_generator.__pyx_unpickle_SeedSequence"
    return builder.stand_in(name, arguments, _finish_seed_sequence, "call")


def _finish_seed_sequence(builder: Builder, stand_in: Any, state: Any) -> Any:
    entropy, spawned, _, pool_size, spawn_key = expect(state, tuple)[:5]
    words = builder.items(entropy) if type(entropy) in (list, tuple) else [entropy]
    words += builder.items(spawn_key)
    if not all(type(word) is int for word in words) or expect(pool_size, int) > 64:
        return NotImplemented
    builder.budget.spend(pool_size * (pool_size + sum(word.bit_length() + 1 for word in words)))
    return np.random.SeedSequence(
        entropy, spawn_key=spawn_key, pool_size=pool_size, n_children_spawned=expect(spawned, int)
    )


_RULES: dict[str, Rule] = {
    **dict.fromkeys(
        [*_ARRAY_CLASSES, *_MASKED_CLASSES, *_RECORD_CLASSES, *_EXTRA_FLOATS], only_named
    ),
    "dill._dill._create_array": _dill_array,
    "numpy.dtype": _dtype,
    "numpy.core.multiarray._reconstruct": _reconstruct,
    "numpy.ma.core._mareconstruct": _masked,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _array,
    "numpy.random.__RandomState_ctor": partial(_random, "RandomState"),
    "numpy.random._pickle.__randomstate_ctor": partial(_random, "RandomState"),
    "numpy.random._pickle.__generator_ctor": partial(_random, "Generator"),
    "numpy.random._pickle.__bit_generator_ctor": partial(_random, None),
    "numpy.random.bit_generator.SeedSequence": only_named,
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": _seed_sequence,
    **{
        f"numpy.random._{name.lower().removesuffix('dxsm')}.{name}": only_named
        for name in BIT_GENERATORS
    },
}


def meaning_of(name: str) -> Rule | None:
    name = name.replace("numpy._core.", "numpy.core.", 1)
    return _RULES.get(name.replace("._multiarray_umath.", ".multiarray.", 1))
