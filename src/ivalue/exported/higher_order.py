"""Lower the operators that take graphs to branches, loops and plain nodes.

Each function is given the operands of its node, in which a nested graph is a `Body`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from ivalue.errors import BindError
from ivalue.exported.emitter import Emitter, Operand, type_of
from ivalue.ir.nodes import Value
from ivalue.types import model
from ivalue.types.model import ClassType, ListType, Type

_FOREVER = 2**63 - 1
_TENSORS = ListType(model.TENSOR)
AUTOCAST = ClassType("__torch__.torch.amp.autocast_mode.autocast")


class Body(NamedTuple):
    """A nested graph. `run` lowers it into the current block, for some inputs."""

    run: Callable[[Sequence[Operand]], list[Operand]]
    result_types: list[Type]


class Operator(Protocol):
    """An operator that is an operand. Calling it lowers a call."""

    def __call__(self, *positional: Operand, **named: Operand) -> Sequence[Value]: ...


def _cond(
    out: Emitter, test: Operand, then: Body, otherwise: Body, operands: list[Operand]
) -> Sequence[Operand]:
    node = out.add("prim::If", [out.value(test, model.BOOL)], then.result_types)
    for body in then, otherwise:
        with out.inside(node.add_block()) as block:
            for result, wanted in zip(body.run(operands), then.result_types, strict=True):
                block.add_output(out.value(result, wanted))
    return node.outputs


def _loop(
    out: Emitter,
    count: Operand,
    test: Operand,
    carried: list[Operand],
    step: Callable[[Value, list[Value]], tuple[Operand, Sequence[Operand]]],
) -> Sequence[Value]:
    """Append a loop. `step` takes the counter and the carried values, and gives the next test."""
    types = list(map(type_of, carried))
    node = out.add("prim::Loop", [count, out.value(test, model.BOOL), *carried], types)
    with out.inside(node.add_block()) as block:
        counter, *values = map(block.add_input, [model.INT, *types])
        test, results = step(counter, values)
        for result, wanted in zip([test, *results], [model.BOOL, *types], strict=True):
            block.add_output(out.value(result, wanted))
    return node.outputs


def _while_loop(
    out: Emitter, test: Body, body: Body, carried: list[Operand], fixed: list[Operand]
) -> Sequence[Operand]:
    def step(_counter: Value, values: list[Value]) -> tuple[Operand, Sequence[Operand]]:
        results = body.run([*values, *fixed])
        return test.run([*results, *fixed])[0], results

    return _loop(out, _FOREVER, test.run([*carried, *fixed])[0], carried, step)


def _append(out: Emitter, stacks: list[Value], results: Sequence[Operand]) -> None:
    for stack, result in zip(stacks, results, strict=True):
        out.call("aten::append", stack, result)


def _scan(
    out: Emitter, body: Body, carried: list[Operand], rows: list[Operand], fixed: list[Operand]
) -> Sequence[Operand]:
    stacks = [out.value([], _TENSORS) for _ in body.result_types[len(carried) :]]

    def step(counter: Value, values: list[Value]) -> tuple[Operand, Sequence[Operand]]:
        slices = [out.call("aten::select", each, 0, counter) for each in rows]
        results = body.run([*values, *slices, *fixed])
        _append(out, stacks, results[len(carried) :])
        return True, results[: len(carried)]

    last = _loop(out, out.call("aten::size", rows[0], 0), True, carried, step)
    return [*last, *(out.call("aten::stack", stack) for stack in stacks)]


def _map(out: Emitter, body: Body, rows: list[Operand], fixed: list[Operand]) -> Sequence[Operand]:
    return _scan(out, body, [], rows, fixed)


def _vmap(out: Emitter, count: Operand, body: Body, dims: list[int]) -> Sequence[Operand]:
    stacks = [out.value([], _TENSORS) for _ in dims]

    def step(counter: Value, _carried: list[Value]) -> tuple[Operand, Sequence[Operand]]:
        _append(out, stacks, body.run([counter]))
        return True, []

    _loop(out, out.value(count, model.INT), True, [], step)
    return [out.call("aten::stack", *pair) for pair in zip(stacks, dims, strict=True)]


def _associative_scan(
    out: Emitter, combine: Body, rows: list[Operand], fixed: Sequence[Operand] = ()
) -> Sequence[Operand]:
    first = [out.call("aten::select", each, 0, 0) for each in rows]
    stacks = [out.value([each], _TENSORS) for each in first]

    def step(counter: Value, values: list[Value]) -> tuple[Operand, Sequence[Operand]]:
        at = out.call("aten::add", counter, 1)
        results = combine.run(
            [*values, *(out.call("aten::select", x, 0, at) for x in rows), *fixed]
        )
        _append(out, stacks, results)
        return True, results

    _loop(out, out.call("aten::sub", out.call("aten::size", rows[0], 0), 1), True, first, step)
    return [out.call("aten::stack", stack) for stack in stacks]


def _with_grad_mode(
    out: Emitter, is_enabled: bool, body: Body, *operands: Operand
) -> Sequence[Operand]:
    """No gradient flows through what is detached, and a graph then needs no mode."""
    return body.run(
        [
            it if is_enabled or type_of(it) is not model.TENSOR else out.call("aten::detach", it)
            for it in operands
        ]
    )


def in_autocast(
    out: Emitter, device: str, dtype: int, is_enabled: bool, body: Body, operands: Sequence[Operand]
) -> Sequence[Operand]:
    """Put a body in the `with` block that the autocast pass turns into casts."""
    manager = out.add("prim::CreateObject", [], [AUTOCAST]).output
    for name, setting in ("device", device), ("_enabled", is_enabled), ("fast_dtype", dtype):
        out.add("prim::SetAttr", [manager, setting], [], name=name)
    out.add("prim::Enter", [manager], [AUTOCAST])
    results = body.run(operands)
    out.add("prim::Exit", [manager], [])
    return results


def _with_effects(
    _out: Emitter, token: Operand, operator: Operator, *positional: Operand, **named: Operand
) -> Sequence[Operand]:
    """Nodes run in their order, which is all that the token is for."""
    return [token, *operator(*positional, **named)]


def _out_dtype(
    out: Emitter, operator: Operator, dtype: int, *operands: Operand
) -> Sequence[Operand]:
    widened = [
        out.call(
            "aten::to", it, out.call("aten::promote_types", out.call("prim::dtype", it), dtype)
        )
        if type_of(it) is model.TENSOR
        else it
        for it in operands
    ]
    return [out.call("aten::to", operator(*widened)[0], dtype)]


def _auto_functionalized(
    out: Emitter, operator: Operator, /, _all_bases: Sequence[Operand] = (), **named: Operand
) -> Sequence[Operand]:
    """Run an operator that writes its arguments on copies of them, and return those too."""
    bases = [out.call("aten::clone", base) for base in _all_bases]
    arguments = {name: operand for name, operand in named.items() if name[:1] != "_"}
    for key, index in named.items():
        if key[:1] != "_" or not key.endswith("_base_index"):
            continue
        prefix, base = key.removesuffix("base_index"), None if index is None else bases[index]
        if f"{prefix}size" in named:
            layout = (named[prefix + part] for part in ("size", "stride", "storage_offset"))
            base = out.call("aten::as_strided", base, *layout)
        elif f"{prefix}slice_dim" in named:
            bounds = (named[f"{prefix}slice_{part}"] for part in ("dim", "start", "end"))
            base = out.call("aten::slice", base, *bounds)
        arguments[prefix[1:-1]] = base
    if not bases:
        raise BindError("expected the tensors that the operator writes")
    results: Sequence[Operand] = operator(**arguments)
    return [*(results or [None]), *bases]


LOWERINGS: dict[str, Callable[..., Sequence[Any]]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "map_impl": _map,
    "scan": _scan,
    "vmap": _vmap,
    "associative_scan": _associative_scan,
    "wrap_with_set_grad_enabled": _with_grad_mode,
    "with_effects": _with_effects,
    "out_dtype": _out_dtype,
    "auto_functionalized_v2": _auto_functionalized,
    "invoke_subgraph": lambda _out, body, _name, *operands: body.run(operands),
    "hints_wrapper": lambda _out, body, operands, *_rest, **_hints: body.run(operands),
}
"""By the last part of the target. `wrap_with_autocast` needs more, and is lowered with the rest."""
