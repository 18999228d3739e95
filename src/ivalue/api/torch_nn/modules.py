"""The classes of converted modules: one subclass of `torch.nn.Module` for each in the model."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary

import torch

from ivalue.api.torch_nn.call_adapters import CallAdapter, ProgramAdapter
from ivalue.api.torch_nn.shared_functions import (
    FORWARDS,
    PRIVATE,
    RESERVED,
    VARIANT,
    TorchCode,
    child_at,
    method_of,
)
from ivalue.api.torch_nn.ties import own_weights
from ivalue.backends.python.failures import note_place
from ivalue.errors import BindError, Error, UsageError
from ivalue.exported.code import Forward
from ivalue.runtime import weights
from ivalue.runtime.definitions import ClassDefinition, FunctionDefinition
from ivalue.runtime.hooks import call_with_hooks
from ivalue.runtime.trace_refusal import Place, places_in, unchanged
from ivalue.stored import stable_name

FLAT_WEIGHTS = "_flat_weights"
"""The list of its own parameters that a recurrent layer computes with."""

_CONTAINER = re.compile(r"__torch__\.torch\.nn\.modules\.container\.(?:\w+\.)?(\w+)")
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_is_dynamo = torch.compiler.is_dynamo_compiling
_is_exporting = torch.compiler.is_exporting
_is_watched: ContextVar[bool] = ContextVar("is_watched", default=False)


class ConvertedModule(torch.nn.Module):  # type: ignore[misc]
    """A module whose methods were generated from those in an archive."""

    _definition: ClassVar[ClassDefinition]
    _code: TorchCode

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Self:
        """Move the tensors in plain attributes and in the code too, as no one can register them."""
        with torch.no_grad():
            self._code = self._code.applied(fn)
            plain = _plain_attributes(self)
            found = weights.contents(list(plain.values()))
            pairs = [(it, fn(it)) for it in found if type(it) is torch.Tensor]
        moved = {id(old): new for old, new in pairs if new is not old}
        if moved:
            weights.replace(found, moved)
            self.__dict__.update(weights.substitution(moved)(plain))
        super()._apply(fn, recurse)
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _empty_module, (self._code, self._definition.name), self.__getstate__()


class _Recurrent(ConvertedModule):
    _weight_names: list[str]

    def __getattr__(self, name: str) -> Any:
        if name == FLAT_WEIGHTS:
            return [getattr(self, each) for each in self._weight_names]
        return super().__getattr__(name)


class _WithHooks(ConvertedModule):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        adapter = type(self).forward.adapter
        inputs, forward = tuple(adapter.arguments(args, kwargs)), super().__call__
        return call_with_hooks(self._definition, inputs, forward, partial(method_of, self))


class _Exported(ConvertedModule):
    """The root of a program that was exported in training mode."""

    def train(self, mode: bool = True) -> Self:
        if not mode:
            raise UsageError("the model was exported in training mode, which its graph fixes")
        super().train(mode)
        return self


class _List(ConvertedModule):
    def __getitem__(self, key: Any) -> Any:
        return child_at(self, key)

    def __setitem__(self, key: int | str, module: torch.nn.Module) -> None:
        child_at(self, key)  # the code calls no submodule that is added
        setattr(self, key if isinstance(key, str) else list(self._modules)[key], module)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        yield from self._modules.values()


class _Dict(_List):
    def __iter__(self) -> Iterator[Any]:
        yield from self._modules

    def keys(self) -> Any:
        return self._modules.keys()

    def values(self) -> Any:
        return self._modules.values()

    def items(self) -> Any:
        return self._modules.items()


def _plain_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Return the attributes that are neither parameters, buffers nor submodules."""
    return {name: held for name, held in vars(module).items() if name not in PRIVATE}


def _untraced_state(root: torch.nn.Module) -> Iterator[Place]:
    for module in root.modules():
        yield from (vars(module), *places_in(tuple(_plain_attributes(module).values())))
        if _is_jit_tracing():  # `torch.export` does record that a buffer is assigned
            yield module._buffers


def _traced(module: ConvertedModule, method: FunctionDefinition, values: Any) -> Any:
    # Under `torch.jit.trace` a size is a tensor, and not a symbol.
    code = module._code
    run = (code.eager if _is_jit_tracing() else code.symbolic).function(method)
    if _is_watched.get() or not (_is_exporting() or _is_jit_tracing()):
        return run(module, *values)
    token = _is_watched.set(True)
    try:
        with unchanged(_untraced_state(module)):
            return run(module, *values)
    finally:
        _is_watched.reset(token)


def _run(module: ConvertedModule, adapter: CallAdapter, values: Any) -> Any:
    if _is_dynamo():
        if _is_exporting():
            raise UsageError("a converted module is exported with strict=False, the default")
        return adapter.result(module._code.eager.function(adapter.method)(module, *values))
    try:
        if _is_exporting() or _dispatch_modes() or _is_jit_tracing():
            return adapter.result(_traced(module, adapter.method, values))
        return adapter.result(module._code.eager.function(adapter.method)(module, *values))
    except Exception as error:
        note_place(error)
        raise


def _adapter_for(code: TorchCode, method: FunctionDefinition) -> CallAdapter:
    if isinstance(method, Forward):
        return ProgramAdapter(method, code.source.signature)  # type: ignore[attr-defined]
    return CallAdapter(method, own_weights(method, code.tied))


def _method(adapter: CallAdapter) -> Callable[..., Any]:
    def method(self: ConvertedModule, /, *args: Any, **kwargs: Any) -> Any:
        return _run(self, adapter, adapter.arguments(args, kwargs))

    return _with_signature(method, adapter)


def _forward(adapters: dict[str, CallAdapter]) -> Callable[..., Any]:
    first = adapters.get("forward") or next(iter(adapters.values()))
    overloads = [] if "forward" in adapters else list(adapters.values())

    def forward(self: ConvertedModule, /, *args: Any, **kwargs: Any) -> Any:
        name, extras = kwargs.pop(VARIANT) if VARIANT in kwargs else (None, ())
        adapter = (
            adapters[name]
            if name
            else _matching_overload(overloads, args, kwargs)
            if overloads
            else first
        )
        adapter.check_extras(extras)
        return _run(self, adapter, (*adapter.arguments(args, kwargs), *extras))

    return _with_signature(forward, first)


def _matching_overload(
    overloads: list[CallAdapter], args: Any, kwargs: dict[str, Any]
) -> CallAdapter:
    """Return the overload for a call. In torch's layers, they differ in their first argument."""
    is_tensor = isinstance(next(iter([*args, *kwargs.values()]), None), torch.Tensor)
    for adapter in overloads:
        if adapter.takes_tensor_first == is_tensor:
            return adapter
    raise BindError("no overload of forward takes these arguments")


def _with_signature(function: Callable[..., Any], adapter: CallAdapter) -> Callable[..., Any]:
    vars(function).update(adapter=adapter, __signature__=adapter.signature())
    return function


def _failing(error: Error) -> Callable[..., Any]:
    def method(self: ConvertedModule, /, *args: Any, **kwargs: Any) -> Any:
        raise error

    return method


def _members(code: TorchCode, definition: ClassDefinition) -> dict[str, Any]:
    members: dict[str, Any] = dict(definition.constants)
    forwards: dict[str, CallAdapter] = {}
    for name, method in definition.methods.items():
        try:
            adapter = _adapter_for(code, method)
        except Error as error:  # as in a script module, it shows when the method is needed
            members[name] = _failing(error)
            continue
        members[name] = _method(adapter)
        if FORWARDS.fullmatch(name):
            forwards[name] = adapter
    if forwards:
        members["forward"] = _forward(forwards)
    for name in definition.methods:
        if found := re.fullmatch(r"__(\w+)_getter", name):
            members[found[1]] = property(members[name], members.get(f"__{found[1]}_setter"))
    # A file must not answer Python's protocols.
    return {"_methods": {name: members[name] for name in definition.methods}} | {
        name: member
        for name, member in members.items()
        if name not in RESERVED and name not in definition.attributes and name[-2:] != "__"
    }


_classes: WeakValueDictionary[object, type[ConvertedModule]] = WeakValueDictionary()


def module_class(code: TorchCode, definition: ClassDefinition) -> type[ConvertedModule]:
    """Return the class of the converted modules of one class of a model."""
    key = definition, code.tied.get(definition.name)
    if (known := _classes.get(key)) is not None:
        return known
    container = _CONTAINER.fullmatch(definition.name)
    children = [name for name in definition.attributes if name.isdigit()]
    is_root = any(isinstance(it, Forward) for it in definition.methods.values())
    roles = {
        _Recurrent: FLAT_WEIGHTS in definition.attributes,
        _WithHooks: definition.pre_hooks or definition.hooks,
        _Exported: is_root and code.source.is_training,  # type: ignore[attr-defined]
        _Dict: container and container[1] == "ModuleDict",
        _List: children or (container and container[1] in ("ModuleList", "Sequential")),
    }
    bases = tuple(base for base, applies in roles.items() if applies) or (ConvertedModule,)
    members = _members(code, definition) | {"_definition": definition, "__module__": __name__}
    name = re.sub(r"\W", "_", definition.name.rpartition(".")[2][:200], flags=re.ASCII)
    made = _classes[key] = type(name, bases, members)
    return made


@stable_name()
def _empty_module(code: TorchCode, name: str) -> ConvertedModule:
    definition = code.source.find_class(name)
    assert definition is not None
    return object.__new__(module_class(code, definition))
