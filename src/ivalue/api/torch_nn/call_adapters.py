"""Turn the arguments of a call from Python into a graph's inputs, and its result back.

As in any torch module, arguments are not copied, and most faults show where a value is used.
"""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Container
from typing import Any

import torch

from ivalue.api.torch_nn.shared_functions import PartialForward
from ivalue.errors import BindError, brief
from ivalue.exported.boundary import ProgramBoundary
from ivalue.exported.code import Forward
from ivalue.exported.guards import Guards
from ivalue.exported.signature import Signature
from ivalue.operators.binding import ABSENT
from ivalue.runtime.boundary import Step, adapted, for_torch, for_torch_caller
from ivalue.runtime.definitions import FunctionDefinition
from ivalue.tensors.bridge import as_constant, to_torch_constant
from ivalue.types import model
from ivalue.types.model import ListType, OptionalType, Type

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MOST_REMEMBERED = 1024


def _holds_device(declared: Type) -> bool:
    return declared is model.DEVICE or any(map(_holds_device, declared.parts))


def _as_int(value: Any) -> Any:
    return value if type(value) is int or (it := as_constant(value)) is None else it.code


def _argument_step(declared: Type) -> Step | None:
    """Return what gives an argument the form that graphs need, if it can have another."""
    if isinstance(declared, OptionalType):
        step = _argument_step(declared.item)
        return step and (lambda value: None if value is None else step(value))
    if declared is model.INT:
        return _as_int
    if declared is model.FLOAT:
        return lambda value: float(value) if type(value) is int else value
    if _holds_device(declared):
        return lambda value: adapted(value, for_torch)
    if isinstance(declared, ListType):
        item = _argument_step(declared.item) if declared.item is model.FLOAT else None
        return lambda items: (
            items
            if type(items) is list and not (item and int in map(type, items))
            else list(map(item, items) if item else items)
        )
    return None


class CallAdapter:
    """Adapts the calls of a method from TorchScript, or of a part of an exported graph."""

    def __init__(self, method: FunctionDefinition, left_out: Container[int]) -> None:
        kept = [it for at, it in enumerate(method.parameters) if at and at not in left_out]
        self.method, self.names, self.keyword_count = method, [it.name for it in kept], 0
        self.takes_tensor_first = bool(kept) and kept[0].type is model.TENSOR
        self._steps = [
            (at, step) for at, it in enumerate(kept) if (step := _argument_step(it.type))
        ]
        self._gives_devices = _holds_device(method.result)
        seen = FunctionDefinition(method.qualified_name, kept, method.result, method.defaults)
        self._binder = seen.schema().binder

    def arguments(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != len(self.names):
            pairs = zip(self.names, self._binder.arrange(args, kwargs), strict=True)
            args = [self._default(name) if it is ABSENT else it for name, it in pairs]
        if self._steps:
            args = list(args)
            for at, step in self._steps:
                args[at] = step(args[at])
        return args

    def _default(self, name: str) -> Any:
        return adapted(self.method.defaults[name], for_torch)

    def result(self, value: Any) -> Any:
        return adapted(value, for_torch_caller) if self._gives_devices else value

    def check_extras(self, extras: tuple[Any, ...]) -> None:
        if isinstance(self.method, PartialForward) and len(extras) != self.method.extra_count:
            raise BindError(
                "this part of an exported graph needs sizes or weights from its parent, "
                "so only that can call it"
            )

    def signature(self) -> inspect.Signature | None:
        """Return the signature, by which `torch.export` names inputs, if Python can express it."""
        names = ["self", *self.names]
        if not all(it.isidentifier() and not keyword.iskeyword(it) for it in names):
            return None
        kinds, defaults = inspect.Parameter, self.method.defaults
        positional = len(names) - self.keyword_count
        try:
            return inspect.Signature(
                [
                    inspect.Parameter(
                        name,
                        kinds.POSITIONAL_OR_KEYWORD if at < positional else kinds.KEYWORD_ONLY,
                        default=self._default(name) if name in defaults else kinds.empty,
                    )
                    for at, name in enumerate(names)
                ]
            )
        except ValueError:
            return None


class ProgramAdapter(CallAdapter):
    """Adapts the calls of a whole exported program. After `.to(dtype)` it takes other floats."""

    def __init__(self, method: Forward, signature: Signature) -> None:
        self.method, self.names, self._signature = method, signature.names, signature
        self.keyword_count = len(signature.names) - signature.positional_count
        self._boundary, self._guards = ProgramBoundary(signature, "torch"), Guards(signature)
        self._passed: set[Any] = set()

    def arguments(self, args: Any, kwargs: dict[str, Any]) -> Any:
        leaves, inputs = self._boundary.leaves(args, kwargs), self._signature.inputs
        key = [(it.shape, it.dtype) if type(it) is torch.Tensor else None for it in leaves]
        if torch.compiler.is_compiling() or None in key or tuple(key) not in self._passed:
            self._guards.check(list(map(_for_guards, leaves, inputs)))
            is_plain = None not in key and not torch.compiler.is_compiling()
            has_room = len(self._passed) < _MOST_REMEMBERED
            if is_plain and has_room and not self._guards.needs_each_call:
                self._passed.add(tuple(key))
        return [leaf for leaf, it in zip(leaves, inputs, strict=True) if it.name is not None]

    def result(self, value: Any) -> Any:
        return self._boundary.result(value)


def _for_guards(leaf: Any, declared: Any) -> Any:
    if declared.dtype is None:
        return leaf
    if not isinstance(leaf, torch.Tensor):
        raise BindError(f"expected {declared} as a torch tensor, got {brief(leaf)}")
    wanted = to_torch_constant(declared.dtype)
    if leaf.dtype is wanted or leaf.dtype not in _FLOATS or wanted not in _FLOATS:
        return leaf
    return torch.empty_like(leaf, dtype=wanted, device="meta")
