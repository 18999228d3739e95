"""Refuse to be traced by torch where the trace would silently lose a change of state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ivalue.errors import UsageError, brief
from ivalue.operators.build_lock import BUILD_LOCK
from ivalue.runtime import weights
from ivalue.tensors.bridge import require_torch
from ivalue.values.objects import Object

Function = Callable[..., Any]
Place = dict[Any, Any] | list[Any]


def places_in(value: Any) -> list[Place]:
    """Return the lists, dicts and attributes that a model's code can change in `value`."""
    found = (vars(it) if isinstance(it, Object) else it for it in weights.contents(value))
    return [it for it in found if isinstance(it, list | dict)]


def _changed_keys(before: Place, after: Place) -> list[Any]:
    old, new = (it if isinstance(it, dict) else dict(enumerate(it)) for it in (before, after))
    return [
        key if isinstance(before, dict) else "a list"
        for key in old | new
        if key not in old or key not in new or not _is_same(old[key], new[key])
    ]


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) in (int, float, str) and old == new)


@contextmanager
def unchanged(places: Iterable[Place]) -> Iterator[None]:
    """Raise, and put the state back, if the traced call changes one of the places."""
    saved: list[tuple[Any, Any]] = [(place, place.copy()) for place in places]
    changed = []
    try:
        yield
    finally:
        for place, before in saved:
            if keys := _changed_keys(before, place):
                changed += keys
                place.clear()
                (place.update if isinstance(place, dict) else place.extend)(before)
    if changed:
        raise UsageError(
            f"the call changes {brief(changed)}, which a trace would lose; torch.export keeps "
            "only the state that is a buffer of a module from ivalue.to_torch"
        )


@contextmanager
def outside_of_tracing() -> Iterator[None]:
    """Keep a tracer's fake tensors out of the graphs and code that are being made."""
    torch = require_torch()
    no_modes = torch.utils._python_dispatch._disable_current_modes()
    with BUILD_LOCK, no_modes, torch._C.DisableTorchFunction():
        yield


def uncompiled(function: Function) -> Function:
    """Keep `torch.compile` out of a function. It would trace our compiler, and not the model."""
    torch = require_torch()
    is_on = torch.compiler.is_dynamo_compiling() or _frame_callback(torch)()
    return torch.compiler.disable(function) if is_on else function


def _frame_callback(torch: Any) -> Function:
    """Return what tells whether `torch.compile` is waiting for the next function that is called."""
    return getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", bool)


def traceable(run: Function, plain: Callable[[], Function]) -> Function:
    """Guard a method on torch tensors. Under a tracer, new `plain` code runs, and is not kept."""
    torch = require_torch()
    has_modes, is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
    is_exporting, is_dynamo = torch.compiler.is_exporting, torch.compiler.is_dynamo_compiling
    is_intercepted = _frame_callback(torch)

    def guarded(owner: Any, *values: Any) -> Any:
        if is_dynamo() or is_intercepted():
            return torch.compiler.disable(run)(owner, *values)
        if not (has_modes() or is_tracing() or is_exporting()):
            return run(owner, *values)
        with unchanged(places_in(owner) if is_exporting() or is_tracing() else ()):
            return plain()(owner, *values)

    return guarded
