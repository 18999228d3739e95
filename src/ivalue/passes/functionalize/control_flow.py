"""Build blocks again, so that branches and loops pass on the tensors that they change."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.verifier import refusal
from ivalue.passes.alias_sets import may_hold
from ivalue.passes.functionalize.aliasing import Memory, Origin, Tensor
from ivalue.passes.functionalize.emitter import Emitter
from ivalue.passes.functionalize.tracker import Changes, Tracker
from ivalue.types import model
from ivalue.types.relations import erase

Handle = Tensor | Value
"""A value of the new graph stands for itself, unless it may be or hold a tensor."""

# A loop is built a few times until its guesses hold, so deep nests of them multiply.
_VISITS_PER_NODE = 200


def origins_of(handles: Iterable[Handle]) -> set[Origin]:
    return {origin for it in handles if isinstance(it, Tensor) for origin in it.memory.origins}


class BlockRewriter:
    """A subclass says what becomes of the nodes that have no blocks."""

    def __init__(self, out: Emitter, size: int) -> None:
        self.out, self.tracker = out, Tracker(out)
        self.handles: dict[Value, Handle] = {}
        self._visits_left = _VISITS_PER_NODE * (size + 100)

    def simple_node(self, node: Node, inputs: list[Handle]) -> Sequence[Handle]:
        raise NotImplementedError

    def read(self, handle: Handle, reader: Node | None) -> Value:
        return self.tracker.read(handle, reader) if isinstance(handle, Tensor) else handle

    def handle(self, site: Value, value: Value, origins: Iterable[Origin] = ()) -> Handle:
        """Return the handle of a value that takes the place of `site`."""
        is_tracked = may_hold(site.type, model.TENSOR)
        return self.tracker.new(site, value, origins) if is_tracked else value

    def block(self, block: Block, inputs: Sequence[Handle] = ()) -> list[Handle]:
        self.handles.update(zip(block.inputs, inputs, strict=True))
        for node in block.nodes():
            self._visits_left -= 1
            if self._visits_left < 0:
                raise refusal("the loops that write to tensors are nested too deeply", node)
            self.out.location = node.location
            rewrite = {"prim::If": self._branch, "prim::Loop": self._loop}.get(node.kind)
            outputs = (rewrite or self.simple_node)(node, [self.handles[it] for it in node.inputs])
            self.handles.update(zip(node.outputs, outputs, strict=True))
        return [self.handles[value] for value in block.outputs]

    def _branch(self, node: Node, inputs: list[Handle]) -> Sequence[Handle]:
        tracker, start = self.tracker, next(self.tracker.serials)
        copy = self.out.add(node.kind, [self.read(inputs[0], node)], [])
        sides: list[tuple[list[Handle], list[Value], Changes]] = []
        for block in node.blocks:
            with tracker.inside(copy.add_block(), start) as changes:
                handles = self.block(block)
                sides.append((handles, [self.read(it, node) for it in handles], changes))
        outputs: list[Handle] = []
        for at, site in enumerate(node.outputs):
            pairs = zip(sides, node.blocks, strict=True)
            reached = [side[0][at] for side, block in pairs if _is_set(block.outputs[at])]
            first = reached[0] if reached else None
            is_outer = isinstance(first, Tensor) and first.serial < start
            if first is not None and is_outer and first is reached[-1]:
                outputs.append(first)
                continue
            for (_, values, _), block in zip(sides, copy.blocks, strict=True):
                block.add_output(values[at])
            merged = self.handle(site, copy.add_output(site.type), origins_of(reached))
            if isinstance(merged, Tensor):
                merged.is_contiguous = all(getattr(it, "is_contiguous", False) for it in reached)
            outputs.append(merged)
        for memory in {it: None for *_, changes in sides for it in changes.values}:
            for (*_, changes), block in zip(sides, copy.blocks, strict=True):
                block.add_output(changes.values.get(memory, tracker.values[memory]))
            tracker.values[memory] = copy.add_output(erase(memory.site.type))
        for *_, changes in sides:
            tracker.stale.update(changes.stale)
        return outputs

    def _loop(self, node: Node, inputs: list[Handle]) -> Sequence[Handle]:
        """Guess that the body changes nothing, and widen the guess until the body agrees."""
        tracker, start, (body,) = self.tracker, next(self.tracker.serials), node.blocks
        firsts, sites = inputs[2:], body.inputs[1:]
        limits = [self.read(it, node) for it in inputs[:2]]
        first_values = [self.read(it, node) for it in firsts]
        # A tensor that each turn hands on as it came needs no place among the carried values.
        carried = {at: origins_of([it]) for at, it in enumerate(firsts) if isinstance(it, Value)}
        changed: dict[Memory, Value] = {}

        def widened() -> tuple[int, ...]:
            """Let containers hold what earlier turns put in them, and measure the guess."""
            held = 0
            for memory in tracker.containers:
                if memory.serial < start:
                    tracker.origins.add(memory, earlier := _as_earlier(memory.origins, node, start))
                    held += len(earlier)
            passed = sum(1 + len(origins) for origins in carried.values())
            return held, passed, len(changed), len(tracker.stale)

        while True:
            guess = widened()
            entering = [*(first_values[at] for at in carried), *changed.values()]
            copy = self.out.add(node.kind, [*limits, *entering], [])
            with tracker.inside(block := copy.add_block(), start) as changes:
                index, parameters = block.add_input(model.INT), list(firsts)
                for at, origins in carried.items():
                    parameters[at] = self.handle(
                        sites[at], block.add_input(sites[at].type), origins
                    )
                for memory in changed:
                    tracker.values[memory] = block.add_input(erase(memory.site.type))
                goes_on, *lasts = self.block(body, [index, *parameters])
                leaving = [self.read(it, node) for it in (goes_on, *(lasts[at] for at in carried))]
                block.return_node.set_inputs([*leaving, *(tracker.values[it] for it in changed)])
            for at, (first, last) in enumerate(zip(firsts, lasts, strict=True)):
                if last is not first or at in carried:
                    earlier = _as_earlier(origins_of([last]), node, start)
                    carried[at] = carried.get(at, origins_of([first])) | earlier
            changed.update({memory: tracker.values[memory] for memory in changes.values})
            tracker.stale.update(changes.stale)
            if widened() == guess:
                break
            copy.destroy()
        outputs = list(firsts)
        for at, origins in carried.items():
            site = node.outputs[at]
            outputs[at] = self.handle(site, copy.add_output(site.type), origins)
        for memory in changed:
            tracker.values[memory] = copy.add_output(erase(memory.site.type))
        return outputs


def _is_set(value: Value) -> bool:
    return value.node.kind != "prim::Uninitialized"


def _as_earlier(origins: set[Origin], loop: Node, start: int) -> set[Origin]:
    """What a turn allocates is another allocation when the next turn meets it."""
    return {
        (loop, it.site) if isinstance(it, Memory) and it.serial > start else it for it in origins
    }
