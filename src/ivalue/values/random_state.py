"""The state of random generators: read it, and rebuild NumPy's from one that is not trusted."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.errors import ConversionError, describe

BIT_GENERATORS = ("MT19937", "Philox", "PCG64", "PCG64DXSM", "SFC64")
LARGEST_POOL = 624
# NumPy indexes its pools by these fields without checking them.
_LAST_POSITIONS = {"pos": LARGEST_POOL, "buffer_pos": 4}


def _check(state: Any, is_inner: bool = False) -> None:
    if type(state) is not dict or len(state) > 8:
        raise ConversionError(f"expected the state of a bit generator, got {describe(state)}")
    for key, value in state.items():
        if key in _LAST_POSITIONS:
            is_valid = type(value) is int and 0 <= value <= _LAST_POSITIONS[key]
        elif type(value) is np.ndarray:
            is_valid = value.ndim == 1 and value.dtype.kind == "u" and len(value) <= LARGEST_POOL
        elif type(value) is dict and not is_inner:
            _check(value, is_inner=True)
            continue
        else:
            is_valid = type(value) in (int, float, str)
        if not is_valid:
            raise ConversionError(f"a bit generator cannot have {describe(value)} as its {key}")


def set_random_state(generator: Any, state: Any) -> None:
    """Give a BitGenerator, a Generator or a RandomState the dict that describes its state."""
    _check(state)
    try:
        if isinstance(generator, np.random.RandomState):
            generator.set_state(state)
        else:
            getattr(generator, "bit_generator", generator).state = state
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise ConversionError(f"the state of a bit generator is damaged: {error}") from None


def new_bit_generator(name: Any) -> Any:
    """Return one of NumPy's own bit generators, by the name that its state gives."""
    if type(name) is not str or name not in BIT_GENERATORS:
        raise ConversionError(f"expected the name of a bit generator, got {describe(name)}")
    return getattr(np.random, name)(0)


def random_state_of(value: Any) -> Any:
    """Return the state of one of Python's or NumPy's random generators; None for other values."""
    module = type(value).__module__
    if module == "random":
        return value.getstate()
    if not module.startswith("numpy.random"):
        return None
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    return getattr(value, "bit_generator", value).state
