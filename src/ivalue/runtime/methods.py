"""The methods of a loaded object."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ivalue.errors import printable
from ivalue.runtime.definitions import FunctionDefinition
from ivalue.runtime.trees import Member, call
from ivalue.values.collector import collector_paused

if TYPE_CHECKING:
    from ivalue.ir.graph import Graph
    from ivalue.operators.schemas import Schema


class ScriptMethod:
    """A method of a script module or of another object from an archive. Call it to run it."""

    __slots__ = ("_function", "owner")

    def __init__(self, owner: Member, function: FunctionDefinition) -> None:
        self.owner, self._function = owner, function

    @property
    def name(self) -> str:
        return self._function.name

    @property
    def schema(self) -> Schema:
        """The signature. Its first argument is the object."""
        return self._function.schema()

    @property
    def signature(self) -> str:
        """The signature as a caller sees it, in the spelling of annotations."""
        listed = ", ".join(
            f"{name}: {declared}" + ("" if default is None else f" = {default}")
            for name, declared in self._function.parameters[1:]
            for default in [self._function.default_text(name)]
        )
        return f"{self.name}({listed}) -> {self._function.result}"

    @property
    def code(self) -> str:
        """The source, as the archive holds it."""
        return self._function.code

    @property
    def graph(self) -> Graph:
        """A new copy of the graph. Editing it does not change the method."""
        linker = self.owner._code.linker
        linker.notice_registrations()
        with collector_paused():
            return linker.graph(self._function).clone()

    @property
    def inlined_graph(self) -> Graph:
        """Like `graph`, with the bodies of the methods and functions that it calls."""
        from ivalue.passes.inlining import inline

        inline(graph := self.graph, self.owner._code.linker)
        return graph

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call(self.owner, self._function, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.owner.get_method, (self.name,)

    def __repr__(self) -> str:
        return f"<method {printable(self._function.qualified_name)}>"
