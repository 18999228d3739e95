"""Save a module with torch, and compare what we make of the archive with what torch does."""

import io
import warnings

import numpy as np
import torch

import ivalue

BACK_ENDS = ("numpy", "torch")


def archive_of(module, *example, **options):
    """Return the archive of a module or function: traced if there is an example, else scripted."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if example:
            module = torch.jit.trace(module, example, check_trace=False, strict=False)
        elif not isinstance(module, torch.jit.ScriptModule):
            module = torch.jit.script(module)
        torch.jit.save(module, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def torch_load(data, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.load(io.BytesIO(data), map_location="cpu", **options)


def saved(module):
    ivalue.save(module, buffer := io.BytesIO())
    return buffer.getvalue()


def converted(value, tensors):
    """Return a copy of some arguments, with tensors of their own of the kind asked for."""
    if isinstance(value, torch.Tensor):
        copy = value.detach().clone()
        return copy if tensors == "torch" else copy.numpy()
    if isinstance(value, dict):
        return {key: converted(item, tensors) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(converted(item, tensors) for item in value)
    return value


def _plain(value):
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    if isinstance(value, dict):
        return [(_plain(key), _plain(item)) for key, item in value.items()]
    return str(value) if isinstance(value, torch.device | ivalue.Device) else value


def assert_same(actual, expected, tensors, tolerance=1e-4):
    actual, expected = _plain(actual), _plain(expected)
    differences = ivalue.diff(actual, expected, rtol=tolerance, atol=tolerance)
    assert differences == [], differences
    pairs = zip(_tensors_in(actual), _tensors_in(expected), strict=True)
    for ours, theirs in pairs:
        assert isinstance(ours, np.ndarray if tensors == "numpy" else torch.Tensor)
        assert str(ours.dtype).removeprefix("torch.") == str(theirs.dtype).removeprefix("torch.")


def _tensors_in(value):
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, np.ndarray | torch.Tensor) else []


def check(data, *calls, method=None, back_ends=BACK_ENDS, tolerance=1e-4):
    """Make each call in turn on torch's module and on ours. Both return the same, or both raise."""
    expected = _outcomes(torch_load(data), method, calls)
    assert not all(isinstance(outcome, Exception) for outcome in expected), expected
    for tensors in back_ends:
        module = ivalue.load(data, tensors=tensors)
        function = module if method is None else module.get_method(method)
        for arguments, outcome in zip(calls, expected, strict=True):
            torch.manual_seed(0)
            try:
                result = function(*converted(arguments, tensors))
            except ivalue.ScriptError:
                if not isinstance(outcome, Exception):
                    raise
            else:
                assert not isinstance(outcome, Exception), outcome
                assert_same(result, outcome, tensors, tolerance)


def _outcomes(module, method, calls):
    outcomes = []
    for arguments in calls:
        torch.manual_seed(0)
        try:
            with torch.no_grad():
                result = (getattr(module, method) if method else module)(
                    *converted(arguments, "torch")
                )
            outcomes.append(converted(result, "torch"))
        except (RuntimeError, IndexError, KeyError, torch.jit.Error) as error:
            outcomes.append(error)
    return outcomes
