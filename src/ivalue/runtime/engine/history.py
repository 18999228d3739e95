"""Decide what the next program of a method leaves open, from what has changed between calls.

The first takes everything as given. A size or a float becomes an input once it has changed, and an
int once it has changed twice, since two values are often two modes. An attribute that keeps being
changed from outside the method is lifted: it becomes a further argument.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ivalue.errors import Attribute
from ivalue.ir.graph import Graph
from ivalue.ir.guards import Check, Guard, Path, follow
from ivalue.ir.nodes import Node
from ivalue.ir.program import State
from ivalue.ir.structures import flatten, is_same_constant
from ivalue.passes.flat.examples import (
    Example,
    Examples,
    leaves_with_paths,
    likely_to_change,
    shared_symbols,
    varied_calls,
)
from ivalue.types.model import ClassType

_MOST_FIXED_INTS = 2
# A weight that is an input is neither folded nor packed, so that comes last.
_CHANGES_TO_LIFT = {Check.WEIGHT: 3, Check.EQUALS: 2}
_LARGEST_COMPARED = 1 << 15  # the statistics of a batch norm stay below it, and are folded
_ABSENT = object()


class History:
    def __init__(self) -> None:
        self.examples = Examples()
        """The calls that were built for, and succeeded."""
        self._changes: Counter[Path] = Counter()
        self.lifted: tuple[Path, ...] = ()

    def calls_and_sizes(
        self, parameters: tuple[str, ...], arguments: Sequence[Any], foresees: bool, least: int = 0
    ) -> tuple[list[Sequence[Any]], dict[str, dict[int, str]]]:
        """Return the example calls and the named sizes of a program for all the calls so far.

        The sizes of this call that are below `least` stay fixed. One that `foresees` also names
        the sizes that are likely to change.
        """
        example = Example.of(arguments)
        seen = self.examples.like(example)
        calls = varied_calls(arguments, seen, _MOST_FIXED_INTS)
        shapes = [
            {
                path: [
                    now if now < least else size
                    for now, size in zip(shape, it.shapes[path], strict=True)
                ]
                for path, shape in example.shapes.items()
            }
            for it in seen
        ]
        likely = likely_to_change(arguments) if foresees else ()
        foreseen = [(path, dim) for path, dim in likely if example.shapes[path][dim] >= least]
        return calls, shared_symbols(parameters, shapes, {}, foreseen)

    def notice_changes(self, owner: Any, guards: list[Guard], state: list[State]) -> None:
        """Lift the attributes that keep a module from fitting the last program built for it."""
        changed = {
            _attribute_of(it.path): _CHANGES_TO_LIFT.get(it.check, 1)
            for it in guards
            if it.path[:1] == (0,) and _has_changed(it, value_at(owner, it.path))
        }
        for it in state:
            if flatten(it.structure, value_at(owner, it.path)) is None:
                changed[it.path] = 2
        self._changes.update(list(changed))
        self._lift(owner, [it for it, most in changed.items() if self._changes[it] >= most])

    def forget_changes(self) -> None:
        self._changes.clear()

    def notice_comparisons(self, owner: Any, guards: list[Guard]) -> bool:
        """Lift the large arrays whose elements each call would compare. Say if there were any."""
        compared = [it for it in guards if it.check is Check.CONTENTS]
        before = self.lifted
        self._lift(owner, [it.path for it in compared if it.expected.nbytes > _LARGEST_COMPARED])
        return self.lifted != before

    def _lift(self, owner: Any, paths: Collection[Path]) -> None:
        for path in map(_attribute_of, paths):
            leaves = [it for _, it in leaves_with_paths(value_at(owner, path))]
            is_data = all(isinstance(it, np.ndarray | int | float | None) for it in leaves)
            if is_data and path not in self.lifted:
                self.lifted += (path,)


def value_at(owner: Any, path: Path) -> Any:
    """Return what is at a path that starts at the method's object."""
    try:
        return follow(owner, path[1:])
    except (LookupError, TypeError):
        return _ABSENT


def with_lifted(graph: Graph, owner: Any, paths: Sequence[Path]) -> Graph:
    """Return a graph with a further input for each attribute, which it first assigns to that."""
    if not paths:
        return graph
    graph = graph.clone()
    first = next(graph.nodes(), graph.return_node)
    for at, path in enumerate(paths):
        value, held = graph.inputs[0], owner
        for name in map(str, path[1:-1]):
            held = vars(held)[name]
            type: ClassType = held._class_type
            value = (
                Node("prim::GetAttr", [value], [type], {"name": name}).insert_before(first).output
            )
        given = graph.add_input(held._definition.attributes[name := str(path[-1])], f"self.{at}")
        Node("prim::SetAttr", [value, given], [], {"name": name}).insert_before(first)
    return graph


def _attribute_of(path: Path) -> Path:
    """Return the path of the outermost attribute that is, or holds, what is at a path."""
    items = (at for at in range(1, len(path)) if type(path[at]) is not Attribute)
    return path[: next(items, len(path))]


def _has_changed(guard: Guard, value: Any) -> bool:
    match guard.check:
        case Check.WEIGHT:
            return value is not guard.expected
        case Check.EQUALS | Check.CONTENTS:
            return not is_same_constant(value, guard.expected)
        case Check.LENGTH:
            return isinstance(value, list) and len(value) != guard.expected[1]
    return False
