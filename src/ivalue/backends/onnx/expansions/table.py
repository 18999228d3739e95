"""The tables of expansions.

An expansion is written as a decomposition is. It also gets packed weights as they are, and a
`Record` in place of each quantized or sparse tensor, and may return those.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import ClassVar

from ivalue.passes.builder.handles import Handle, Shape
from ivalue.passes.decompose.table import R, Rule, registering


class Record:
    """A tensor that is known by dense parts."""

    shape: Shape
    kind: ClassVar[str]
    """What such tensors are called in a refusal."""

    def handle(self) -> Handle:
        """Return what stands for it in the graph, or None if ONNX can have no such value."""
        return None


EXPANSIONS: dict[type | None, dict[str, Rule]] = defaultdict(dict)
"""By the class of the first record among the arguments."""


def expansion(names: str, of: type[Record] | None = None) -> Callable[[R], R]:
    return registering(EXPANSIONS[of])(names)


def add_size_queries(of: type[Record]) -> None:
    expansion("size sym_size", of)(lambda x, *dim: x.shape[dim[0]] if dim else x.shape)
    expansion("dim", of)(lambda x: len(x.shape))
    expansion("len.Tensor", of)(lambda x: x.shape[0])
