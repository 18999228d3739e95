"""What a module, its forks and its copies share: all of a model but its attributes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ivalue.runtime.definitions import Definitions
from ivalue.runtime.lazy import Lazy

if TYPE_CHECKING:
    from ivalue.runtime.linker import ModelLinker


class ModelCode(Definitions):
    """Each front end has a subclass, which can be pickled."""

    @Lazy
    def linker(self) -> ModelLinker:
        # A program that only reads weights never pays for importing the compiler.
        from ivalue.runtime.linker import ModelLinker

        return ModelLinker(self)
