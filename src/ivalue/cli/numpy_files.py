"""NumPy's own files, as the arguments and results of a model. No pickle in them is read."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.errors import Error, FormatError, UsageError, describe
from ivalue.storage.replacement import Replacement
from ivalue.tensors.basics import is_masked_array
from ivalue.tensors.blocks import ExpansionBudget
from ivalue.tensors.bridge import Array, is_torch_tensor, to_numpy
from ivalue.types.dtypes import find_dtype

_DAMAGE = (ValueError, EOFError, SyntaxError, OverflowError, TypeError)


def read_npy(path: str) -> Array:
    try:
        # Mapping checks the size that the header claims before anything is allocated.
        return np.array(np.lib.format.open_memmap(path, mode="r"))
    except _DAMAGE as error:
        raise FormatError(f"expected an array of numbers: {error}").within(path) from None


def read_npz(path: str) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            limits.current().check_inflation(Path(path).stat().st_size, size, "the arrays")
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
    except Error as error:
        raise error.within(path) from None
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise FormatError(f"expected arrays of numbers: {error}").within(path) from None


def write_npy(result: Any, path: Path) -> None:
    array = _array(result, ExpansionBudget("the result"), "a .npy file holds one tensor")
    with Replacement() as replacement, replacement.create(path) as file:
        np.save(file, array, allow_pickle=False)


def write_npz(result: Any, path: Path) -> None:
    """Write a dict by its keys, and anything else as `numpy.savez` names its arguments."""
    parts = result if isinstance(result, list | tuple) else [result]
    named = result if isinstance(result, dict) else {f"arr_{at}": p for at, p in enumerate(parts)}
    budget, claim = ExpansionBudget("the result"), "a .npz file holds tensors, with no nesting"
    arrays = {f"{name}.npy": _array(part, budget, claim) for name, part in named.items()}
    with (
        Replacement() as replacement,
        replacement.create(path) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        for name, array in arrays.items():  # `savez` would take a key "file" for its argument
            with archive.open(name, "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _array(value: Any, budget: ExpansionBudget, claim: str) -> Array:
    array = to_numpy(value) if is_torch_tensor(value) else value
    if not isinstance(array, np.ndarray | int | float | complex) or is_masked_array(array):
        raise UsageError(f"{claim}, got {describe(value)}; save it as .pt")
    array = np.asarray(array)
    if array.dtype.type.__module__ != "numpy" or find_dtype(array.dtype) is None:
        raise UsageError(f"a .npy file cannot hold {array.dtype.name}; save it as .pt")
    budget.charge(array.nbytes, array)
    return array
