"""Sum the gradients that reach a tensor, without first spreading each into zeros of full size.

A gradient may exist in some runs only, as a branch or the turns of a loop decide. It then comes
with a bool that says so. Where that is false its elements mean nothing: zeros that went through a
rule may have become NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from ivalue.passes.builder.control_flow import branch
from ivalue.passes.builder.handles import Tensor, Unknown, call
from ivalue.passes.decompose.operands import cat, fixed, full, replaced, zeros_like

Condition: TypeAlias = bool | Unknown


class Part(NamedTuple):
    """The gradient of a run of positions along one dimension, whose size is fixed."""

    dim: int
    start: int
    end: int
    gradient: Tensor


class Update(NamedTuple):
    """A gradient that is best added by an operator of its own, such as `index_add`."""

    add_to: Callable[[Tensor], Tensor]


class Gradient(NamedTuple):
    tensor: Tensor
    exists: Condition = True

    def or_zeros(self) -> Tensor:
        if isinstance(self.exists, bool):
            return self.tensor
        # Unlike `where`, a branch also keeps the next derivative away from those elements.
        (result,) = branch(self.exists, lambda: [self.tensor], lambda: [zeros_like(self.tensor)])
        return result.reshape(self.tensor.shape)  # type: ignore[no-any-return]


def any_of(conditions: Iterable[Condition]) -> Condition:
    given = dict.fromkeys(conditions)
    if any(it is True for it in given):
        return True
    result: Condition = False
    for it in given:
        if it is not False:
            result = it if result is False else call("__or__.bool", result, it)
    return result


class Cotangent:
    """The gradient of `tensor` so far."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._sums: dict[Condition, _Sum] = {}
        """By the condition without which their terms mean nothing."""
        self._conditions: list[Condition] = []

    def add(
        self, term: Tensor | Part | Update, exists: Condition = True, *, else_zeros: bool = False
    ) -> None:
        """`else_zeros` promises that the term is zeros in the runs in which it does not exist."""
        self._conditions.append(exists)
        self._sums.setdefault(True if else_zeros else exists, _Sum(self.tensor)).add(term)

    def total(self) -> Gradient:
        terms = [Gradient(it.total(), exists) for exists, it in self._sums.items()]
        tensors = [it.or_zeros() for it in terms] if len(terms) > 1 else [terms[0].tensor]
        return Gradient(sum(tensors[1:], tensors[0]), any_of(self._conditions))


class _Sum:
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
