"""Repeat each operator that torch runs on our kernels, and record how the two differ.

    with Mirror() as mirror:
        torch.nn.functional.gelu(x)
    assert not mirror.failures

In inference mode torch hands over composite operators whole, as archives call them.
"""

import warnings
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import ivalue
from ivalue.kernels.support.casting import widen
from ivalue.kernels.support.strides import storage_bytes
from ivalue.operators.kernel_table import find_kernel
from ivalue.operators.promotion import kind_of
from ivalue.tensors.bridge import from_torch_constant, to_numpy
from ivalue.tensors.sparse import SparseTensor
from ivalue.tensors.storage import storage_key
from ivalue.tensors.views import strided_view
from tests.kernels import latitude

# Relative tolerances of pointwise operators, and of those that sum many terms.
TOLERANCES = {
    "float64": (1e-9, 1e-8),
    "float32": (2e-5, 1e-4),
    "float16": (2e-3, 1e-2),
    "bfloat16": (1.6e-2, 5e-2),
}
TOLERANCES |= {"complex128": (1e-8, 1e-8), "complex64": (1e-4, 1e-4), "complex32": (1e-2, 1e-2)}
UNWRITTEN = b"\xfb"  # a huge number in every dtype


class Outcome(NamedTuple):
    overload: str
    problem: str | None
    """None if our kernel did what torch's did."""
    is_refusal: bool
    """Torch raised."""
    call: str


def is_plain(tensor):
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_dense and tensor.is_cpu and tensor.dim() <= 64


def is_tensor(value):
    return isinstance(value, torch.Tensor)


def copied(tensor):
    """A tensor that an array has viewed can no longer be resized."""
    return to_numpy(tensor.clone()).copy()


def twins(tree):
    """Copy the tensors in `tree` to arrays with the same strides, offsets and sharing."""
    storages, made = {}, {}

    def twin(tensor):
        if not is_tensor(tensor):
            return tensor
        if tensor.is_conj() or tensor.is_neg():
            return copied(tensor)
        storage = tensor.untyped_storage()
        if storage._cdata not in storages:
            data = torch.empty(0, dtype=torch.uint8).set_(storage)
            storages[storage._cdata] = copied(data)
        dtype = from_torch_constant(tensor.dtype).numpy
        if not storage.nbytes():
            return np.zeros(tensor.shape, dtype)
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return made.setdefault(id(tensor), strided_view(storages[storage._cdata], dtype, *layout))

    return tree_map(twin, tree)


def value_problem(ours, theirs, is_pointwise):
    ours, expected = widen(ours), widen(copied(theirs))
    if kind_of(ours.dtype) in "bi":
        wrong = ours != expected
    else:
        name = str(theirs.dtype).removeprefix("torch.")
        rtol = TOLERANCES.get(name, (0.13, 0.13))[not is_pointwise]
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0.1)
        atol = rtol * (float(largest) if not is_pointwise else 1 if theirs.itemsize < 4 else 0.1)
        wrong = ~np.isclose(ours, expected, rtol, atol, equal_nan=True)
    if not wrong.any():
        return None
    return f"values: got {ours[wrong][:3]}, expected {expected[wrong][:3]} ({wrong.sum()} differ)"


def leaf_problem(ours, theirs, has_values, is_pointwise):
    if not is_tensor(theirs):
        theirs = from_torch_constant(theirs).code if isinstance(theirs, torch.dtype) else theirs
        same = type(ours) is type(theirs) and (
            ours == theirs or (ours != ours and theirs != theirs)
        )
        return None if same or theirs is None else f"result: got {ours!r}, expected {theirs!r}"
    if theirs.is_sparse and isinstance(ours, SparseTensor):
        ours, theirs = ours.to_dense(), theirs.to_dense()
    if type(ours) is not np.ndarray:
        return f"result: got {type(ours).__name__}, expected an array"
    if ours.dtype != from_torch_constant(theirs.dtype).numpy:
        return f"dtype: got {ours.dtype}, expected {theirs.dtype}"
    if ours.shape != theirs.shape:
        return f"shape: got {ours.shape}, expected {tuple(theirs.shape)}"
    return value_problem(ours, theirs, is_pointwise) if has_values else None


def aliasing_problem(ours, theirs, our_inputs, their_inputs):
    if not (is_tensor(theirs) and theirs.numel()) or theirs.is_conj() or theirs.is_neg():
        return None
    for array, tensor in zip(our_inputs, their_inputs, strict=True):
        if is_tensor(tensor) and tensor.numel() and not (tensor.is_conj() or tensor.is_neg()):
            expected = torch._C._is_alias_of(theirs, tensor)
            if (storage_key(ours) == storage_key(array)) != expected:
                return f"aliasing: expected {'a view' if expected else 'a copy'}"
    return None


@contextmanager
def marking_unwritten_memory():
    """Fill the arrays that NumPy leaves uninitialised, so that what a kernel skips shows."""

    def marking(allocate):
        def marked(*arguments, **options):
            array = allocate(*arguments, **options)
            if array.nbytes and not array.dtype.hasobject:
                storage_bytes(array)[...] = ord(UNWRITTEN)
            return array

        return marked

    originals = np.empty, np.empty_like
    np.empty, np.empty_like = map(marking, originals)
    try:
        yield
    finally:
        np.empty, np.empty_like = originals


def exposure_problem(ours):
    """`as_strided` can read all of a result's storage, and not only its elements."""
    if type(ours) is np.ndarray and ours.base is not None:
        storage = storage_bytes(ours)
        if storage.nbytes > ours.nbytes and UNWRITTEN * 4 in storage.tobytes():
            return "storage: holds uninitialised memory"
    return None


def summary(value):
    if not is_tensor(value):
        return value
    dtype = str(value.dtype).removeprefix("torch.")
    return f"{dtype}{list(value.shape)}" + ("" if value.is_contiguous() else str(value.stride()))


class Mirror(TorchDispatchMode):
    """Collects `outcomes`, and the names of the `missing` overloads that have no kernel."""

    def __init__(self, checks_layout=False):
        super().__init__()
        self.outcomes, self.missing, self.checks_layout = [], [], checks_layout

    @property
    def failures(self):
        return [outcome for outcome in self.outcomes if outcome.problem]

    def __enter__(self):
        self.settings = ExitStack()
        self.settings.enter_context(torch.inference_mode())
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self.settings.close()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.name(), kwargs or {}
        inputs = tree_leaves((args, kwargs))
        if find_kernel(name) is None:
            self.missing.append(name)
            return operator(*args, **kwargs)
        if not all(is_plain(x) for x in inputs if is_tensor(x)) or kwargs.get("generator"):
            return operator(*args, **kwargs)
        call = f"{tree_map(summary, args)} {tree_map(summary, kwargs) or ''}"
        # It stands if the comparison raises, which the code under test may well swallow.
        self.outcomes.append(Outcome(name, "crashed: not with an ivalue.Error", False, call))
        our_args, our_kwargs = twins((args, kwargs))
        try:
            with warnings.catch_warnings(action="error"), marking_unwritten_memory():
                ours = ivalue.call(name, *our_args, **our_kwargs)
        except ivalue.Error as error:
            ours = error
        random_state = torch.get_rng_state() if is_seeded(operator) else None
        try:
            theirs = run_torch(operator, args, kwargs)
        except Exception as error:
            # A dtype that torch merely was not built for need not be refused.
            agrees = isinstance(ours, ivalue.Error) or "not implemented for '" in str(error)
            problem = None if agrees else f"accepted: {str(error)[:120]}"
            self.outcomes[-1] = Outcome(name, problem, True, call)
            raise
        is_random = random_state is not None and not random_state.equal(torch.get_rng_state())
        if isinstance(ours, ivalue.Error):
            problem = f"raised: {ours}"
        else:
            our_inputs = tree_leaves((our_args, our_kwargs))
            with np.errstate(all="ignore"):
                problem = self.problem(operator, ours, theirs, our_inputs, inputs, is_random)
        self.outcomes[-1] = Outcome(name, problem, False, call)
        return theirs

    def problem(self, operator, ours, theirs, our_inputs, their_inputs, is_random):
        ours, theirs = tree_leaves(ours), tree_leaves(theirs)
        if len(ours) != len(theirs):
            return f"result: got {len(ours)} values, expected {len(theirs)}"
        name = operator._schema.name.removeprefix("aten::")
        is_pointwise = torch.Tag.pointwise in operator.tags
        for at, (our, their) in enumerate(zip(ours, theirs, strict=True)):
            has_values = not is_random and at not in latitude.UNSPECIFIED_RESULTS.get(name, ())
            problem = (
                leaf_problem(our, their, has_values, is_pointwise)
                or aliasing_problem(our, their, our_inputs, their_inputs)
                or exposure_problem(our)
            )
            if self.checks_layout and not problem and is_tensor(their) and their.is_contiguous():
                problem = None if our.flags.c_contiguous else "layout: expected contiguous"
            if problem:
                return f"{problem} in result {at}" if at else problem
        for our, their in zip(our_inputs, their_inputs, strict=True):
            is_result = any(their is result for result in theirs)
            if (
                is_tensor(their)
                and not is_result
                and (problem := leaf_problem(our, their, True, False))
            ):
                return f"input afterwards: {problem}"
        return None


def run_torch(operator, args, kwargs):
    """Torch turns lazy conjugation off inside a mode, though its composite operators need it."""
    keys, allow = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with allow(keys.Conjugate, False), allow(keys.Negative, False):
        return operator(*args, **kwargs)


def is_seeded(operator):
    return torch.Tag.nondeterministic_seeded in operator.tags


@contextmanager
def mirrored(checks_layout=False):
    """Require that the block's operators all have kernels, and that these do as torch does."""
    with warnings.catch_warnings(action="ignore"), Mirror(checks_layout) as mirror:
        yield
    assert mirror.outcomes
    assert not mirror.missing
    assert not mirror.failures, "\n".join(map(str, mirror.failures[:6]))


def refusable(function, *args, **kwargs):
    """Call torch under a mirror, which judges a refusal as it does a result."""
    with suppress(RuntimeError, TypeError, ValueError, IndexError):
        function(*args, **kwargs)
