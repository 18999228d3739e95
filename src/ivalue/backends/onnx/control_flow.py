"""Branches and loops. They also pass on each list that their bodies change.

A side of a branch that always raises becomes a check, so that an assertion leaves no branch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ivalue.backends.onnx.lists import list_var
from ivalue.backends.onnx.values import Composite, Opaque, Raised, RunList, Unsupported, Var
from ivalue.backends.onnx.writer import Body, Writer
from ivalue.ir.nodes import Block, Node
from ivalue.types import model
from ivalue.types.model import TensorType, Type

_NO_LIMIT = (1 << 63) - 1
Contents = dict[RunList, Any]


class ControlFlow:
    """`write` writes a block, given its arguments, and returns its outputs."""

    def __init__(self, writer: Writer, write: Callable[[Block, Sequence[Any]], list[Any]]) -> None:
        self._g, self._write = writer, write
        self.lists: dict[RunList, Type] = {}
        """Each list that exists so far."""

    def _contents(self) -> Contents:
        return {it: it.content for it in self.lists}

    def _undo(self, before: Contents) -> Contents:
        """Put back the lists as they were, and return what the changed ones held."""
        changed = {it: it.content for it, content in before.items() if it.content is not content}
        for it in changed:
            it.content = before[it]
        self.lists = {it: self.lists[it] for it in before}
        return changed

    def branch(self, node: Node, condition: Any) -> list[Any]:
        g = self._g
        if isinstance(condition, bool):
            return self._write(node.blocks[not condition], ())
        before, bodies, sides, changes = self._contents(), (Body(), Body()), [], []
        for block, body in zip(node.blocks, bodies, strict=True):
            with g.inside(body):
                try:
                    sides.append(self._write(block, ()))
                except Raised as raised:
                    sides.append(raised)  # type: ignore[arg-type]
            # What a side gives is read now, while its lists are as it left them.
            changes.append(self._undo(before))
        if not isinstance(condition, Var):
            return [Opaque(None)] * len(node.outputs)
        failing = [at for at, side in enumerate(sides) if isinstance(side, Raised)]
        if len(failing) == 2:
            raise sides[0]  # type: ignore[misc]
        if failing:
            (at,) = failing
            g.require(condition if at else ~condition, str(sides[at]))
            g.body.nodes += bodies[1 - at].nodes
            g.body.checks += bodies[1 - at].checks
            for it, content in changes[1 - at].items():
                it.content = content
            return sides[1 - at]
        return self._merge(node, condition, bodies, sides, changes)

    def _merge(
        self,
        node: Node,
        condition: Var,
        bodies: tuple[Body, Body],
        sides: list[list[Any]],
        changes: list[Contents],
    ) -> list[Any]:
        def passed(pair: Sequence[Any], type: Type) -> None:
            other: Var | None = None
            # A side with nothing to give, or an empty list, takes its dtype from the other.
            for at in sorted((0, 1), key=lambda at: _is_placeholder(pair[at])):
                with self._g.inside(bodies[at]):
                    var = self._packed(pair[at], type, other)
                if other is not None and var.dtype is not other.dtype:
                    raise Unsupported("the two sides of a branch give different dtypes")
                bodies[at].outputs.append(other := var)

        def content(it: Any, at: int) -> Any:
            return changes[at].get(it, it.read()) if isinstance(it, RunList) else it

        def merged(first: Any, second: Any, type: Type) -> Callable[[], Any]:
            if first is second or (type in (model.STR, model.NONE) and first == second):
                return lambda: first
            if any(isinstance(it, Opaque) and it.what for it in (first, second)) or (
                type is model.STR or _is_unread(first) == _is_unread(second) is True
            ):
                what = f"a value of type {type.schema_str} that a branch chooses"
                return lambda: Opaque(None if _is_unread(first) and _is_unread(second) else what)
            like = second if _is_unread(first) else first
            if isinstance(like, tuple):
                pair = [[it] * len(like) if _is_unread(it) else it for it in (first, second)]
                parts = list(map(merged, *pair, type.parts))
                return lambda: tuple(part() for part in parts)
            if isinstance(like, Composite) and not (_is_unread(second) or like.is_like(second)):
                raise Unsupported("the two sides of a branch give different kinds of tensor")
            passed([content(first, 0), content(second, 1)], type)
            return lambda: _unpacked(like, next(outputs), first, second)

        results = [merged(a, b, it.type) for a, b, it in zip(*sides, node.outputs, strict=True)]
        changed = list(changes[0] | changes[1])
        for it in changed:
            passed([content(it, 0), content(it, 1)], self.lists[it])
        outputs = iter(self._g.add_branch(condition, *bodies))
        found = [result() for result in results]
        for it in changed:
            it.content = next(outputs)
        return found

    def _packed(self, value: Any, type: Type, like: Var | None = None) -> Var:
        g = self._g
        value = value.read() if isinstance(value, RunList) else value
        if _is_unread(value) and type.parts and not isinstance(type, TensorType):
            value = []
        if isinstance(value, list):
            return list_var(g, value, type, like)
        if _is_unread(value):
            dtype = like.dtype if like is not None else getattr(type, "dtype", None)
            rank = len(getattr(type, "shape", None) or ())
            return g.full([0] * rank, 0, dtype) if dtype else g.var(_ZEROS.get(type, 0))
        if isinstance(value, Var) and value.is_guessed and like is not None:
            value.dtype = like.dtype
        if isinstance(value, Composite):
            return value.packed()
        if value is None or isinstance(value, Opaque):
            raise Unsupported(f"only a run knows which kind of {type.schema_str} a value is")
        return g.var(float(value) if type is model.FLOAT and isinstance(value, int) else value)

    def loop(self, node: Node, inputs: list[Any]) -> list[Any]:
        g, (block,), (count, condition, *carried) = self._g, node.blocks, inputs
        types = [it.type for it in node.outputs]
        before, changed = self._contents(), list[RunList]()
        hints: dict[int, Var] = {}
        certain = [it for it in before if not it.is_in_doubt]
        while True:  # until it is known which lists the body changes, and what empty ones hold
            kinds = types + [self.lists[it] for it in changed]
            starts = [*carried, *changed]
            first = [self._packed(it, kinds[at], hints.get(at)) for at, it in enumerate(starts)]
            with g.inside(body := g.loop_body(first)):
                inner = body.inputs[2:]
                for at, var in enumerate(inner):
                    var.is_guessed = (
                        var.is_sequence and _is_placeholder(starts[at]) and at not in hints
                    )
                for it, var in zip(changed, inner[len(carried) :], strict=True):
                    it.content = var
                given = [_unpacked(it, var, it) for it, var in zip(carried, inner)]  # noqa: B905
                try:
                    goes_on, *results = self._write(block, [body.inputs[0], *given])
                    ends = [*results, *changed]
                    likes = [
                        None if it.is_guessed else start
                        for it, start in zip(inner, first, strict=True)
                    ]
                    last = list(map(self._packed, ends, kinds, likes))
                except Raised as raised:
                    message, last = str(raised), None
                finally:
                    fresh = [it for it in self._undo(before) if it not in changed]
            if last is None:
                g.require(~((g.var(count) > 0) & g.var(condition)), message)
                return carried
            odd = {at: it for at, it in enumerate(last) if it.dtype is not first[at].dtype}
            if not fresh and not odd:
                break
            if any(at in hints or not _is_placeholder(starts[at]) for at in odd):
                raise Unsupported("a value changes its dtype in a loop")
            changed += fresh
            hints |= odd
            for it in certain:
                it.is_in_doubt = False
        if any(isinstance(it, Opaque) for it in (count, condition, goes_on)):
            return [Opaque(None)] * len(types)
        if any(isinstance(a, Composite) and not a.is_like(b) for a, b in zip(carried, results)):  # noqa: B905
            raise Unsupported("a tensor changes its kind in a loop")
        body.outputs = [body.inputs[1] if goes_on is True else g.var(goes_on), *last]
        is_endless = isinstance(count, int) and count == _NO_LIMIT
        outputs = g.add_loop(None if is_endless else count, condition, first, body)
        for it, var in zip(changed, outputs[len(carried) :], strict=True):
            it.content = var
        return [
            _unpacked(end if _is_unread(start) else start, var, start, end)
            for start, end, var in zip(carried, results, outputs, strict=False)
        ]


_ZEROS: dict[Type, Any] = {model.FLOAT: 0.0, model.BOOL: False}


def _is_unread(value: Any) -> bool:
    return isinstance(value, Opaque) and value.what is None


def _is_placeholder(value: Any) -> bool:
    value = value.content if isinstance(value, RunList) else value
    is_guessed = isinstance(value, Var) and value.is_guessed
    return _is_unread(value) or is_guessed or (isinstance(value, list) and not value)


def _unpacked(like: Any, var: Var, *sources: Any) -> Any:
    if isinstance(like, Composite):
        return like.unpacked(var)
    if not isinstance(like, RunList):
        return var
    result = RunList(var)
    for source in sources:
        for twin in [source, *source.twins] if isinstance(source, RunList) else ():
            result.twins.append(twin)
            twin.twins.append(result)
    return result
