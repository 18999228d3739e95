"""What a module needs in order to run, and what running does to it. Nothing runs to find out."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from ivalue.errors import Error
from ivalue.ir.linking import AUTOGRAD_CALLS, Linker
from ivalue.ir.operations import is_runnable
from ivalue.passes.constant_folding import fold_constants
from ivalue.passes.effects import Effects
from ivalue.passes.inlining import inline
from ivalue.runtime import weights
from ivalue.runtime.definitions import FunctionDefinition
from ivalue.runtime.instances import Instance, instances_in, methods_in
from ivalue.runtime.linker import ModelLinker
from ivalue.runtime.restoring import is_absent_instance, is_unrestored
from ivalue.values.class_registry import find_by_name
from ivalue.values.collector import collector_paused
from ivalue.values.identity_dict import DICTS
from ivalue.values.tree.structure import reachable


class Needs(NamedTuple):
    operators: list[str]
    """The overloads that a call may reach, and the operators among them that are not known."""
    missing: list[str]
    """Those of them that cannot run here or lack a derivative, and the absent custom classes."""
    changed: list[str]
    """The dotted names of the attributes that a call may assign, or change in place."""
    faults: list[str]
    """Why a method cannot be read, for each such method."""


@collector_paused()
def needs_of(module: Instance) -> Needs:
    code = module._code
    linker, found = code.linker, weights.contents([module, code.constants])
    linker.notice_registrations()
    effects, faults = Effects(linker.callees), []

    def add(functions: Iterable[FunctionDefinition]) -> None:
        for function in functions:
            try:
                graph = linker.graph(function)
            except Error as error:
                faults.append(f"{function.qualified_name}: {error}")
            else:
                effects.add(graph)

    add(methods_in(found))
    changed = _changed(module, effects)
    waiting = filter(is_unrestored, instances_in(found))
    add(dict.fromkeys(each._definition.methods["__setstate__"] for each in waiting))
    held = reachable([value for value in found if is_absent_instance(value)])
    classes = effects.custom_classes | {value.name for value in held if is_absent_instance(value)}
    missing = effects.absent | {name for name in classes if find_by_name(name) is None}
    missing |= {
        name for name, node in effects.overloads.items() if not is_runnable(node, code.tensors)
    }
    if code.tensors == "numpy" and any(it.startswith(AUTOGRAD_CALLS) for it in missing):
        missing = {it for it in missing if not it.startswith(AUTOGRAD_CALLS)}
        missing |= _without_derivatives(linker, methods_in(found))
    return Needs(sorted({*effects.overloads, *effects.absent}), sorted(missing), changed, faults)


def _without_derivatives(linker: ModelLinker, methods: Iterable[FunctionDefinition]) -> set[str]:
    from ivalue.passes.differentiate.coverage import without_derivatives

    reached = {graph: linker.reached_from(graph) for graph in linker.graphs_of(methods)}
    called = {callee for callees in reached.values() for callee in callees[1:]}
    inlined = cache(lambda graph: fold_constants(inline(graph.clone(), linker)))
    found = set()
    for graph, callees in reached.items():
        if graph not in called and any(Linker().calls_autograd(it) for it in callees):
            with suppress(Error):
                found |= without_derivatives(
                    inlined(graph), lambda call: map(inlined, linker.callees(call))
                )
    return found


def _changed(module: Instance, effects: Effects) -> list[str]:
    written, resized = effects.written()[0] | effects.assigned, effects.resized()
    changed_classes = {slot.owner for slot in written | resized}

    def changes(owner: Instance, name: str, value: Any) -> bool:
        slot = owner._class_type, name
        for held in instances_in([value]):
            if held._class_type in changed_classes and not held._definition.is_module:
                return True
        return slot in written or (slot in resized and isinstance(value, (*DICTS, list, tuple)))

    return [
        f"{path}.{name}" if path else name
        for path, owner in module.named_modules()
        for name, value in vars(owner).items()
        if changes(owner, name, value)
    ]
