"""What a module, its forks and its copies share: all of an archive but its attributes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from ivalue.script.definitions import Definitions
from ivalue.script.lazy import Lazy
from ivalue.script.syntax import SourceFile
from ivalue.script.weights import contents, freeze
from ivalue.stored import stable_name
from ivalue.tensors.devices import CPU, Device

if TYPE_CHECKING:
    from ivalue.script.runtime import Runtime


@stable_name()
class Code(Definitions):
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
        """The size of the archive, which bounds what its state methods may allocate."""

    @Lazy
    def runtime(self) -> Runtime:
        # A program that only reads weights never pays for importing the compiler.
        from ivalue.script.runtime import Runtime

        return Runtime(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # Constants come afterwards, since they may be objects that refer back to this code.
        arguments = self.files, self.version, self.tensors, self.stored_bytes, self.device
        return Code, arguments, (self.constants,)

    def __setstate__(self, state: tuple[list[Any]]) -> None:
        (self.constants,) = state
        freeze(contents(self.constants))
