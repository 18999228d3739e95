"""Turn a graph into the source of a Python function, and that into the function.

Values become local variables and are deleted after their last use. Arithmetic on numbers nests
into expressions. A block that lies deeper than Python compiles becomes a function of its own.
The source holds numbers and this package's templates, and nothing else from the graph.
"""

from __future__ import annotations

import heapq
import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import count
from typing import Any

from ivalue.backends.python.failures import LINE_TABLE, Site
from ivalue.backends.python.int_ranges import HIGHEST, LOWEST, find_overflows
from ivalue.backends.python.item_types import note_item_type
from ivalue.backends.python.node_templates import ENTERED, UNPACKING, Callees, template_of
from ivalue.backends.python.schedule import Schedule
from ivalue.backends.python.templates import Template
from ivalue.calls.generated import compile_visibly
from ivalue.ir import primitives
from ivalue.ir.constants import constant_value, is_constant, is_immutable, is_shared
from ivalue.ir.graph import Graph
from ivalue.ir.literals import Elided
from ivalue.ir.nodes import Block, Node, Value
from ivalue.kernels.builtins.numbers import wrap_int64
from ivalue.operators.kernel_table import Function
from ivalue.types import model

SOURCE = "source"
"""The global of a generated function that holds its source."""

_DEEPEST_BLOCK = 12
# Python compares ints of one digit several times faster than longer ones.
_SMALL = 2**30 - 1
_VARIABLE = re.compile(r"v[0-9]+")
_WITHOUT_TEMPLATE = ("prim::Constant", "prim::If", "prim::Loop")


def generate(
    graph: Graph,
    callees: Callees,
    templates: Mapping[Node, Template] | None = None,
    meter: Function | None = None,
) -> Function:
    """Return a function of a verified graph's inputs. Several outputs come as a tuple.

    `templates` replace those of some nodes. `meter` is told the size of each block that runs.
    """
    return _Generator(graph, callees, templates or {}, meter).build()


class _Generator:
    def __init__(
        self, graph: Graph, callees: Callees, given: Mapping[Node, Template], meter: Function | None
    ) -> None:
        self._graph, self._tensors, self._meter = graph, callees.tensors, meter
        self._notes_item_types = callees.notes_item_types
        self._templates = {
            node: given.get(node) or template_of(node, callees)
            for node in graph.walk()
            if node.kind not in _WITHOUT_TEMPLATE
        }
        self._schedule = Schedule(graph, self._templates)
        self._operations = {
            node: it.operation for node, it in self._templates.items() if it.operation
        }
        inlined = {
            node: operation.schema.full_name
            for node, operation in self._operations.items()
            if not self._templates[node].helpers and _is_arithmetic(node)
        }
        self._overflows = find_overflows(graph, inlined)
        has_with = any(ENTERED in template.text for template in self._templates.values())
        self._context = [ENTERED] * has_with
        self._texts: dict[Value, str] = {}
        self._variables: set[Value] = set()
        self._replaced: dict[str, Value] = {}
        """The carried value that each variable of a loop holds while the body starts."""
        self._numbers = count()
        # With a `__name__`, torch.compile would look for these globals in that module.
        self._namespace: dict[str, Any] = {}
        self._helper_names: dict[int, str] = {}
        self._literals: dict[str, str] = {}
        self._lines: list[str] = []
        self._sites: list[Site | None] = []
        self._outlined: list[tuple[str, Block, list[str]]] = []

    def build(self) -> Function:
        parameters = [self._variable(value) for value in self._graph.inputs]
        self._line(0, f"def run({', '.join(parameters)}):")
        if self._notes_item_types:
            self._note_item_types(self._graph.inputs, 1)
        if self._context:
            self._line(1, f"{ENTERED} = []")
            self._line(1, "try:")
        self._function_body(self._graph, 1 + len(self._context))
        if self._context:
            self._line(1, "finally:")
            self._line(2, f"if {ENTERED}: {self._helper(primitives.unwind)}({ENTERED})")
        for name, block, parameters in self._outlined:
            self._line(0, f"def {name}({', '.join(parameters)}):")
            self._function_body(block, 1)
        source = "\n".join(self._lines) + "\n"
        self._namespace.update({LINE_TABLE: self._sites, SOURCE: source})
        exec(compile_visibly(source, "graph"), self._namespace)
        function: Function = self._namespace.pop("run")  # a cycle would keep its weights alive
        return function

    def _line(self, level: int, text: str, node: Node | None = None) -> None:
        self._lines.append("    " * level + text)
        site = Site(node.kind, node.location, self._operations.get(node)) if node else None
        self._sites.append(site)

    def _helper(self, helper: Any) -> str:
        """Return a literal for a number, and a name for anything else."""
        if (
            helper is None
            or type(helper) in (bool, int)
            or (type(helper) is float and math.isfinite(helper))
        ):
            text = repr(helper)
            text = f"({text})" if text[0] == "-" else text
            self._literals[text] = self._global(helper)
            return text
        return self._global(helper)

    def _global(self, helper: Any) -> str:
        name = self._helper_names.get(id(helper))
        if name is None:
            name = self._helper_names[id(helper)] = f"h{next(self._numbers)}"
            self._namespace[name] = helper
        return name

    def _variable(self, value: Value) -> str:
        self._variables.add(value)
        if value not in self._texts:
            self._texts[value] = f"v{next(self._numbers)}"
        return self._texts[value]

    def _listed(self, values: Sequence[Value]) -> str:
        return ", ".join([self._texts[value] for value in values])

    def _function_body(self, block: Block, level: int) -> None:
        self._statements(block, level)
        self._line(level, f"return {self._listed(block.outputs)}")

    def _statements(self, block: Block, level: int) -> list[Value]:
        """Write a block's nodes. Return its variables that are still held at its end."""
        schedule = self._schedule
        held: list[tuple[int, int, Value]] = []
        order = count()  # so that the same graph always gives the same text

        def hold(values: Sequence[Value]) -> None:
            for value in values:
                if value in self._variables and _is_worth_freeing(value.type):
                    heapq.heappush(held, (schedule.last_use.get(value, -1), next(order), value))

        if self._meter is not None:
            size = sum(1 + len(node.inputs) // 4 for node in block.nodes())
            self._line(level, f"{self._helper(self._meter)}({size})", block.owner)
        if block.owner is not None:
            hold(block.inputs)
        for node in block.nodes():
            if node.kind == "prim::Constant":
                self._constant(node, level)
            elif node.kind == "prim::If":
                self._branch(node, level)
            elif node.kind == "prim::Loop":
                self._loop(node, level)
            else:
                if held and held[0][0] <= schedule.end[node] and self._takes_over(node, held[0][2]):
                    heapq.heappop(held)
                self._statement(node, level)
            if self._notes_item_types:
                may_empty = node in self._operations and self._operations[node].info.writes
                self._note_item_types([*node.outputs, *node.inputs[: bool(may_empty)]], level)
            hold(node.outputs)
            dead = []
            while held and held[0][0] <= schedule.end[node]:
                dead.append(heapq.heappop(held)[2])
            if dead:
                self._line(level, f"del {self._listed(dead)}")
        return [value for _, _, value in held]

    def _takes_over(self, node: Node, dying: Value) -> bool:
        """Give a result the variable of a value that ends here, which frees that without a `del`.

        Python also takes longer for each variable the more of them a function has.
        """
        outputs = node.outputs
        if len(outputs) != 1 or not outputs[0].use_count or self._notes_item_types:
            return False
        is_local = dying.node.kind != "prim::Param" and not self._templates[node].is_statement
        if (
            is_free := is_local
            and _is_worth_freeing(outputs[0].type)
            and node not in self._schedule.nested
        ):
            self._texts[outputs[0]] = self._texts[dying]
        return is_free

    def _note_item_types(self, values: Sequence[Value], level: int) -> None:
        for value in values:
            is_container = isinstance(value.type, model.ListType | model.DictType)
            if is_container and value.use_count and value in self._variables:
                name, note = self._texts[value], self._helper(note_item_type)
                # Items of a union, or None, do not show the type either.
                test = "" if value.type.parts[-1].kind is None else f"if not {name}: "
                self._line(level, f"{test}{note}({name}, {self._helper(value.type)})")

    def _constant(self, node: Node, level: int) -> None:
        value = node.output
        payload = primitives.adapted_tensors(constant_value(value), value.type, self._tensors)
        if isinstance(payload, Elided) or not is_shared(node):
            function = (
                primitives.refuse_elided if isinstance(payload, Elided) else primitives.fresh_copy
            )
            call = f"{self._helper(function)}({self._helper(payload)})"
            self._line(level, f"{self._variable(value)} = {call}", node)
        else:
            self._texts[value] = self._helper(payload)

    def _statement(self, node: Node, level: int) -> None:
        template, outputs = self._templates[node], node.outputs
        operands = [self._texts[value] for value in node.inputs]
        refer = self._helper
        if _needs_names(template.text):
            refer = self._global
            operands = [self._literals.get(text, text) for text in operands]
        is_bound = "{out}" in template.text and outputs[0].use_count
        out = self._variable(outputs[0]) if is_bound else "w"
        text = template.text.format(*operands, h=list(map(refer, template.helpers)), out=out)
        if outputs and outputs[0] in self._overflows:
            text = self._wrapped(text, outputs[0])
        if node in self._schedule.nested:
            self._texts[outputs[0]] = f"({text})"
            return
        assigned = ""
        if node.kind in UNPACKING:
            assigned = f"[{', '.join(map(self._variable, outputs))}] = "
        elif not template.is_statement and any(value.use_count for value in outputs):
            assigned = f"{', '.join(map(self._variable, outputs))} = "
        if template.fallback is None:
            self._line(level, assigned + text, node)
            return
        self._line(level, f"try: {assigned}{text}", node)
        instead = f"{self._helper(template.fallback)}({', '.join(operands)})"
        self._line(level, f"except {self._helper(_REFUSALS)}: {assigned}{instead}", node)

    def _wrapped(self, text: str, value: Value) -> str:
        low, high = self._overflows[value]
        below, above = low < LOWEST, high > HIGHEST
        small = f"{f'-{_SMALL} <= ' * below}(w := {text}){f' <= {_SMALL}' * above}"
        large = f"{f'{LOWEST} <= ' * below}w{f' <= {HIGHEST}' * above}"
        return f"w if {small} or {large} else {self._helper(wrap_int64)}(w)"

    def _branch(self, node: Node, level: int) -> None:
        targets = [self._variable(value) for value in node.outputs]
        self._line(level, f"if {self._texts[node.inputs[0]]}:", node)
        if not self._inner_block(node.blocks[0], level + 1, targets):
            self._line(level + 1, "pass")
        self._line(level, "else:")
        if not self._inner_block(node.blocks[1], level + 1, targets):
            del self._lines[-1], self._sites[-1]

    def _loop(self, node: Node, level: int) -> None:
        (body,), (trips, first_test, *initial) = node.blocks, node.inputs
        targets = [self._variable(value) for value in node.outputs]
        for target, carried in zip(targets, body.inputs[1:], strict=True):
            self._texts[carried], self._replaced[target] = target, carried
            self._variables.add(carried)
        self._assign(level, self._moves(targets, initial))
        if not _is_true(first_test):
            self._line(level, f"if {self._texts[first_test]}:", node)
            level += 1
        counter = self._variable(body.inputs[0])
        if is_constant(trips) and constant_value(trips) == HIGHEST and not body.inputs[0].use_count:
            self._line(level, "while True:", node)
        else:
            self._line(level, f"for {counter} in range({self._texts[trips]}):", node)
        if not self._inner_block(body, level + 1, [f"v{next(self._numbers)}", *targets], True):
            self._line(level + 1, "pass")
        for total in node.outputs:
            if total in self._overflows:
                name = self._texts[total]
                self._line(level, f"{name} = {self._wrapped(name, total)}")

    def _inner_block(
        self, block: Block, level: int, targets: list[str], loops: bool = False
    ) -> bool:
        """Write a block that leaves its outputs in `targets`. Return whether it has any code."""
        before, outputs = len(self._lines), block.outputs
        test = targets[0] if loops and not _is_true(outputs[0]) else None
        if level > _DEEPEST_BLOCK:
            self._line(level, f"{', '.join(targets)}{' = ' * bool(targets)}{self._outline(block)}")
        else:
            self._share_variables(block, targets[loops:], outputs[loops:])
            held = self._statements(block, level)
            moves = self._moves(targets[loops:], outputs[loops:])
            if test and moves.keys().isdisjoint(_VARIABLE.findall(self._texts[outputs[0]])):
                test = self._texts[outputs[0]]
            elif test:
                moves = {test: self._texts[outputs[0]], **moves}
            self._assign(level, moves)
            assigned = set(targets)
            if leftovers := [value for value in held if self._texts[value] not in assigned]:
                self._line(level, f"del {self._listed(leftovers)}")
        if test:
            self._line(level, f"if not {test}: break")
        return len(self._lines) > before

    def _share_variables(self, block: Block, targets: list[str], outputs: Sequence[Value]) -> None:
        """Let a number be computed in the variable that it must end in, once that is free."""
        schedule = self._schedule
        for target, value in zip(targets, outputs, strict=True):
            node = value.node
            if node.block is not block or value in self._texts or not is_immutable(value.type):
                continue
            # A loop assigns its variables before it starts, and a branch where it ends.
            assigned_at = (
                schedule.start[node] - 1 if node.kind == "prim::Loop" else schedule.end[node]
            )
            replaced = self._replaced.get(target)
            is_free = replaced is None or schedule.last_use.get(replaced, -1) <= assigned_at
            if is_free and node.kind != "prim::Constant" and node not in schedule.nested:
                self._texts[value] = target

    def _moves(self, targets: Sequence[str], values: Sequence[Value]) -> dict[str, str]:
        pairs = zip(targets, (self._texts[value] for value in values), strict=True)
        return {target: text for target, text in pairs if target != text}

    def _assign(self, level: int, moves: dict[str, str]) -> None:
        """Assign all at once, or one by one, which is quicker, where that comes to the same."""
        order = {target: at for at, target in enumerate(moves)}
        reads = enumerate(map(_VARIABLE.findall, moves.values()))
        if all(order.get(name, at) >= at for at, names in reads for name in names):
            for target, text in moves.items():
                self._line(level, f"{target} = {text}")
        else:
            self._line(level, f"{', '.join(moves)} = {', '.join(moves.values())}")

    def _outline(self, block: Block) -> str:
        """Arrange for a block to become a function, and return the call of it."""
        start = self._schedule.start
        first = start[block.param_node]
        blocks = [block, *(inner for node in block.walk() for inner in node.blocks)]
        free = {
            self._texts[value]: None
            for inner in blocks
            for node in (*inner.nodes(), inner.return_node)
            for value in node.inputs
            if start[value.node] < first and value in self._variables
        }
        parameters = list(
            dict.fromkeys([*map(self._variable, block.inputs), *free, *self._context])
        )
        if block.inputs and not block.inputs[0].use_count:
            del parameters[0]
        name = f"block{next(self._numbers)}"
        self._outlined.append((name, block, parameters))
        return f"{name}({', '.join(parameters)})"


_REFUSALS = (TypeError, ValueError, ArithmeticError)


@lru_cache(maxsize=256)
def _needs_names(template: str) -> bool:
    """Python refuses `1.shape`, and warns of `None[0]` and `1 is None`."""
    return re.search(r"[0-9]\}[\[.]| is ", template) is not None


@lru_cache(maxsize=1024)
def _is_worth_freeing(type: model.Type) -> bool:
    return not (is_immutable(type) or type is model.OPAQUE)


def _is_arithmetic(node: Node) -> bool:
    return len(node.outputs) == 1 and all(is_immutable(value.type) for value in node.inputs)


def _is_true(value: Value) -> bool:
    return is_constant(value) and constant_value(value) is True
