"""`ExportedModule`: a model from `torch.export`, used like a script module."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from ivalue.errors import UsageError, printable
from ivalue.runtime.module import ScriptModule
from ivalue.stored import stable_name
from ivalue.values.tree.copying import deep_copy

if TYPE_CHECKING:
    from ivalue.exported.code import ExportedClass, ExportedCode


@stable_name("ivalue")
class ExportedModule(ScriptModule):
    """A model that `ivalue.load` read from a `.pt2` archive. Calling it runs its graph.

    Its submodules only hold weights, since the graph is one for the whole model.
    """

    __slots__ = ()
    _code: ExportedCode
    _definition: ExportedClass

    @property
    def example_inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """A copy of the positional and keyword arguments that it was exported with, if saved."""
        copied: Any = deep_copy(self._code.example_inputs)
        return None if copied is None else (tuple(copied[0]), dict(copied[1]))

    @property
    def inputs(self) -> list[str]:
        """Each tensor and number among the arguments, as in `x: float32[s0, 4]`."""
        return list(map(str, self._code.signature.inputs))

    @property
    def conditions(self) -> list[str]:
        """The ranges of the sizes that `inputs` names, and the guards that a call must pass."""
        signature = self._code.signature
        labels = [each.label for each in signature.inputs]
        merged = [f"{labels[unread]} == {labels[read]}" for unread, read in signature.merged]
        return [*map(str, signature.input_ranges()), *signature.guards, *merged]

    def train(self, mode: bool = True) -> Self:
        """Refuse any mode but the one that the graph was exported in."""
        is_training = self._code.is_training
        if bool(mode) != is_training:
            fixed = "training" if is_training else "evaluation"
            raise UsageError(f"the model was exported in {fixed} mode, which its graph fixes")
        return self

    def load_state_dict(self, tensors: Mapping[str, Any], strict: bool = True) -> None:
        """Replace parameters and buffers, as a script module does."""
        if "subclass" in self._code.roles.values():
            raise UsageError("a model with a tensor subclass among its weights cannot be changed")
        super().load_state_dict(tensors, strict)

    def missing(self) -> list[str]:
        """Return the operators that a call may need and that are not there."""
        self._code.linker.graph(self._code.forward)  # of an unreadable graph, nothing is known
        return super().missing()

    def _state_attributes(self) -> Iterable[tuple[str, Any]]:
        transients = self._definition.transients
        return [entry for entry in super()._state_attributes() if entry[0] not in transients]

    def __repr__(self) -> str:
        return f"<ExportedModule {printable(self._class_type.name[:200])}>"
