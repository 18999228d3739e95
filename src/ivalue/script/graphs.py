"""The graph that runs a function of an archive: its source lowered, with `autocast` applied."""

from __future__ import annotations

from ivalue import limits
from ivalue.errors import Error
from ivalue.ir.linking import Callee, Linker
from ivalue.script import upgraders
from ivalue.script.declarations import SourceFunction, SourceTable
from ivalue.script.lowering import Lowered, lower
from ivalue.types.model import ClassType


def graph_of(function: SourceFunction) -> Lowered:
    """Return the graph of a function. One with an `autocast` block has its calls inlined."""
    table, lowered = function.table, lower(function)
    if not lowered.managers:
        return lowered
    from ivalue.passes.autocast import SCRIPTED, Mode, insert_casts, is_autocast
    from ivalue.passes.inlining import inline

    if not any(map(is_autocast, lowered.managers)):
        return lowered
    # The mode reaches into callees, whose own blocks must still be there to switch it off.
    limits.current().check("repeats", table.inlined_nodes, "the size of the inlined graphs")
    callees = _WithoutCasts(table)
    inline(lowered.graph, callees)
    table.inlined_nodes += sum(1 for _ in lowered.graph.walk())
    insert_casts(lowered.graph, SCRIPTED, Mode(), may_use_cuda=table.tensors == "torch")
    return lowered._replace(absent=lowered.absent | callees.absent)


class _WithoutCasts(Linker):
    """Lowers callees afresh. What it cannot lower stays a call, which raises if it is reached."""

    def __init__(self, table: SourceTable) -> None:
        self._table = table
        self.absent: set[str] = set()

    def method(self, owner: ClassType, name: str) -> Callee:
        return self.function(f"{owner.name}.{name}")

    def function(self, name: str) -> Callee:
        try:
            if (function := upgraders.find_function(self._table, name)) is None:
                return _not_inlined
            lowered = lower(function)
        except Error:
            return _not_inlined
        self.absent |= lowered.absent
        self._table.inlined_nodes += sum(1 for _ in lowered.graph.walk())
        return lowered.graph


def _not_inlined() -> None:
    """Stands for a callee that has no graph."""
