"""Sum the gradients that reach a tensor, without first spreading each into zeros of full size."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ivalue.passes.builder.handles import Tensor
from ivalue.passes.decompose.operands import cat, fixed, full, replaced, zeros_like


class Part(NamedTuple):
    """The gradient of a run of positions along one dimension, whose size is fixed."""

    dim: int
    start: int
    end: int
    gradient: Tensor


class Update(NamedTuple):
    """A gradient that is best added by an operator of its own, such as `index_add`."""

    add_to: Callable[[Tensor], Tensor]


class Cotangent:
    """The gradient of `tensor` so far."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._sum: Tensor | None = None
        self._parts: dict[tuple[int, int, int], Tensor] = {}

    def add(self, term: Tensor | Part | Update) -> None:
        if isinstance(term, Part):
            earlier = self._parts.get(term[:3])
            self._parts[term[:3]] = term.gradient if earlier is None else earlier + term.gradient
        elif isinstance(term, Update):
            self._sum = term.add_to(zeros_like(self.tensor) if self._sum is None else self._sum)
        else:
            self._sum = term if self._sum is None else self._sum + term

    def total(self) -> Tensor:
        while self._parts:
            self.add(self._joined(min(self._parts)[0]))
        assert self._sum is not None
        return self._sum.reshape(self.tensor.shape)

    def _joined(self, dim: int) -> Tensor:
        """Take parts that do not overlap, and join them with zeros between."""
        pieces, reached, x = [], 0, self.tensor
        for _, start, end in sorted(key for key in self._parts if key[0] == dim):
            if start >= reached:
                pieces.append(full(replaced(x.shape, dim, start - reached), 0, x.dtype))
                pieces.append(self._parts.pop((dim, start, end)))
                reached = end
        rest = full(replaced(x.shape, dim, fixed(x.shape[dim]) - reached), 0, x.dtype)
        return cat([*pieces, rest], dim)
