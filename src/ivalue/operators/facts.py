"""What a record says of an operator: all that its schema leaves out."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from ivalue.operators.costs import Cost
from ivalue.operators.strides import StrideRule


class Aliasing(Enum):
    """What memory the results may share."""

    NONE = auto()
    """They are new, unless they are the arguments that are written."""
    VIEW = auto()
    """They may show elements of the first argument as these lie."""
    ANY = auto()
    """They may be, hold or view any argument."""


class Reads(Enum):
    """How much of its tensors an operator looks at."""

    SHAPE = auto()
    """The shape, the dtype and being on the CPU."""
    LAYOUT = auto()
    """Also the strides and flags."""
    DATA = auto()


@dataclass(frozen=True, kw_only=True)
class Facts:
    """Each default is the cautious answer."""

    aliasing: Aliasing = Aliasing.ANY
    reads: Reads = Reads.DATA
    can_fail: bool = True
    """It may raise on an index, a key or data, and not on layouts alone."""
    cost: Cost | None = None
    """Bounds the elements that it handles. Without one it may not run while a file is loaded."""
    is_static: bool = False
    """The layouts and aliasing of its results do not depend on the data of its tensors."""
    layout_ignores: tuple[int, ...] = ()
    """The arguments whose layouts can make it fail, but not change those of its results."""
    strides: StrideRule | None = None
    """How torch lays out its new results, where that is known."""
    kernel_strides: StrideRule | None = None
    """How our kernel lays them out, where that is known. It lets compiled code reuse memory."""
    depends_on_strides: bool = False
    """The strides of the first argument decide whether the result is a view or a copy."""
    is_lazy_view: bool = False
    """Torch gives a view with a flag for complex input, where an array needs a copy."""
    reads_storage: bool = False
    """It addresses the memory behind its first argument, whatever the strides of that."""
    is_pointwise: bool = False
    has_effects: bool = False
    """It reads or changes something other than its arguments."""
    hidden_writes: tuple[int, ...] = ()
    """The arguments that it writes though its schema does not say so."""
    resizes: bool = False
    """It changes the shape or strides of what it writes."""
    compares_identity: bool = False
    """It tells equal tensors apart."""
    is_uninitialized: bool = False
    """On torch, its result shows memory that nothing has written."""
    makes_quantized: bool = False
    saves_result: bool = True
    """Autograd may keep its result for the backward pass."""
