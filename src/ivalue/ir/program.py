"""`Program`: one graph with no calls left to inline, its signature, and what it takes as given."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ivalue.calls.registry import Backend
from ivalue.errors import Attribute, GraphError, brief
from ivalue.ir.graph import Graph
from ivalue.ir.guards import Check, Guard, Path
from ivalue.ir.nodes import Value
from ivalue.ir.overloads import check_schemas
from ivalue.ir.structures import Structure, leaves
from ivalue.ir.verifier import may_fit
from ivalue.types.model import Type


class State(NamedTuple):
    """An attribute that a call may assign, or write in place."""

    name: str
    path: Path
    structure: Structure
    first: list[Any]
    """Copies of its leaves as they were when the program was made."""


@dataclass
class Program:
    """What a method does for every call that passes the guards. Passes edit it in place.

    The graph's inputs are the values at the paths in `inputs`, and then the leaves of each piece of
    `state`. Its outputs are the leaves of `result`, the new contents of the `updated` inputs, and
    the leaves of the state after the call. State that is written in place is the same value on both
    sides. Weights are constants of the graph, which are read-only.

    Without a `result`, a program is not flat: it returns the graph's outputs as they are, and
    assigns attributes where the model does, so that those assigned before an error stay so.
    """

    graph: Graph
    parameters: tuple[str, ...]
    """The names of the call's arguments. That of a method's object is among them."""
    inputs: list[Path]
    guards: list[Guard] = field(default_factory=list)
    state: list[State] = field(default_factory=list)
    result: Structure | None = None
    tensors: Backend = "numpy"
    updated: tuple[int, ...] = ()
    """The positions of the inputs that the model writes to, once the graph no longer does."""

    def name_of(self, path: Path) -> str:
        """Return a dotted name. An attribute of a method's object has that of a state dict."""
        return dotted_name(self.parameters, path)

    @property
    def weights(self) -> dict[str, Any]:
        """The model's own tensors and packed weights that were taken as given, by name.

        A constant of the graph is one of these very objects, or was computed from them.
        """
        return {
            self.name_of(path): expected
            for check, path, expected in self.guards
            if check in (Check.WEIGHT, Check.CONTENTS)
            or (check is Check.IS and not isinstance(expected, bool | None))
        }

    @property
    def state_inputs(self) -> tuple[Value, ...]:
        return self.graph.inputs[len(self.inputs) :]

    @property
    def state_outputs(self) -> tuple[Value, ...]:
        outputs = self.graph.outputs
        return outputs[len(outputs) - len(self.state_inputs) :]

    def state_leaves(self) -> list[tuple[str, Type]]:
        """Return the name and type of each of `state_inputs`, which go for `state_outputs` too."""
        return [leaf for state in self.state for leaf in leaves(state.structure, state.name)]

    def verify(self) -> None:
        """Raise GraphError unless the graph is well formed, and fits the schemas and signature."""
        self.graph.verify()
        check_schemas(self.graph)
        state = [type for _, type in self.state_leaves()]
        if len(self.graph.inputs) < len(self.inputs):
            raise GraphError(f"expected an input for each of {len(self.inputs)} paths")
        _check_leaves("state inputs", self.state_inputs, state)
        if self.result is not None:
            results = [type for _, type in leaves(self.result)]
            results += [self.graph.inputs[at].type for at in self.updated]
            _check_leaves("outputs", self.graph.outputs, results + state)
        opened: set[Path] = {(), *((at,) for at in range(len(self.parameters)))}
        containers = {it.path for it in self.guards if it.check in _OF_CONTAINERS}
        for path in *self.inputs, *(it.path for it in self.guards), *(it[1] for it in self.state):
            if path not in opened and path[:-1] not in containers:
                raise GraphError(f"nothing guards what holds {brief(path)}")


_OF_CONTAINERS = (Check.OBJECT, Check.LENGTH, Check.KEYS)


def dotted_name(parameters: tuple[str, ...], path: Path) -> str:
    position, *steps = path
    is_of_self = position == 0 and steps and isinstance(steps[0], Attribute)
    return ".".join(map(str, steps if is_of_self else [parameters[position], *steps]))


def _check_leaves(what: str, values: tuple[Value, ...], types: list[Type]) -> None:
    if len(values) != len(types):
        raise GraphError(f"expected {len(types)} {what}, got {len(values)}")
    for value, wanted in zip(values, types, strict=True):
        if not may_fit(value.type, wanted):
            raise GraphError(f"expected {wanted.schema_str} among the {what}, got {value!r}")
