"""The source of an archive, as the runtime takes it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from ivalue.runtime.code import ModelCode
from ivalue.runtime.definitions import FunctionDefinition
from ivalue.runtime.module import new_object
from ivalue.runtime.weights import contents, freeze
from ivalue.script.declarations import SourceFunction, SourceTable
from ivalue.script.syntax import SourceFile, decoded
from ivalue.stored import stable_name
from ivalue.tensors.devices import CPU, Device

if TYPE_CHECKING:
    from ivalue.ir.graph import Graph

_TEST_OF_ITEMS = re.compile(r"isinstance\([^\n]{0,500}?(?:List|Dict)\[")


@stable_name()
class Code(SourceTable, ModelCode):
    """The definitions of an archive, and the kind of tensors that they run on."""

    def __init__(
        self,
        files: Mapping[str, SourceFile],
        version: int,
        tensors: Literal["numpy", "torch"],
        stored_bytes: int = 0,
        device: Device = CPU,
    ) -> None:
        super().__init__(files, version, device)
        self.tensors = tensors
        self.stored_bytes = stored_bytes

    def lower(self, function: FunctionDefinition) -> tuple[Graph, frozenset[str]]:
        from ivalue.script.graphs import graph_of  # reading weights needs no compiler

        assert isinstance(function, SourceFunction)
        return graph_of(function)[:2]

    def find_callee(self, name: str) -> SourceFunction | None:
        from ivalue.script.upgraders import find_function

        return find_function(self, name)

    def create(self, name: str) -> Any:
        return new_object(self, name)

    def sources(self) -> dict[str, str]:
        return {name: decoded(file.text) for name, file in self.files.items()}

    def tests_item_types(self) -> bool:
        return any(_TEST_OF_ITEMS.search(file.text) for file in self.files.values())

    def __reduce__(self) -> tuple[Any, ...]:
        # Constants come afterwards, since they may be objects that refer back to this code.
        arguments = self.files, self.version, self.tensors, self.stored_bytes, self.device
        return Code, arguments, (self.constants, self.engine)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.constants = state[0]
        self.engine = state[1] if len(state) > 1 else None  # 0.2.0 stored none
        freeze(contents(self.constants))
