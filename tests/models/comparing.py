"""Run one archive in torch and on NumPy, and compare."""

import io
import warnings
from operator import attrgetter

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

import ivalue
from ivalue.tensors.bridge import to_numpy


def as_arrays(tree):
    return tree_map_only(torch.Tensor, lambda x: to_numpy(x.detach().clone()), tree)


def make_argument(recipe):
    """Build an argument as the corpus's manifest describes it."""
    if not isinstance(recipe, dict):
        return recipe
    if "dict" in recipe:
        return {key: make_argument(value) for key, value in recipe["dict"].items()}
    dtype = getattr(torch, recipe["dtype"])
    if "high" in recipe:
        return torch.randint(recipe["high"], recipe["tensor"], dtype=dtype)
    return torch.randn(recipe["tensor"], dtype=dtype)


def archive(model, example=None):
    """Return the bytes of `model`, traced with `example` or else scripted."""
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        if example is None:
            torch.jit.save(torch.jit.script(model), buffer)
        else:
            torch.jit.save(torch.jit.trace(model, example, check_trace=False), buffer)
    return buffer.getvalue()


def assert_close(ours, theirs, tolerance):
    """`tolerance` is a share of each tensor's largest element."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = [ours[key] for key in theirs], list(theirs.values())
    if isinstance(theirs, list | tuple):
        for our, their in zip(ours, theirs, strict=True):
            assert_close(our, their, tolerance)
    elif isinstance(theirs, np.ndarray):
        assert (type(ours), ours.dtype, ours.shape) == (np.ndarray, theirs.dtype, theirs.shape)
        ours, theirs = ours.astype(complex), theirs.astype(complex)
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * largest)
    else:
        assert (type(ours), ours) == (type(theirs), theirs)


def assert_runs_like_torch(data, calls, method="forward", tolerance=1e-4, compared=lambda x: x):
    """Make the `calls` in turn on fresh loads. No input, and no earlier result, may change."""
    with warnings.catch_warnings(action="ignore"):
        theirs = attrgetter(method)(torch.jit.load(io.BytesIO(data), map_location="cpu"))
        with torch.inference_mode():
            expected = [compared(as_arrays(theirs(*arguments))) for arguments in calls]
    ours, arrays = attrgetter(method)(ivalue.load(data)), as_arrays(calls)
    assert_close([compared(ours(*arguments)) for arguments in arrays], expected, tolerance)
    assert_close(arrays, as_arrays(calls), 0)
