"""Calls of operators, beside torch's and beside apache-tvm-ffi's."""

import inspect
from pathlib import Path

import numpy as np
import torch
import tvm_ffi

import ivalue
from benchmarks import harness

POOL = "pool(Tensor x, int[2] k, float eps=1e-5) -> Tensor"
ALLOWANCE = 1e-6
"""What a call on torch tensors may cost over torch's own."""


def compare(case, ours, peer, theirs, target=None):
    """Compare in batches so short that few of them are interrupted."""
    return harness.compare(case, ours, peer, theirs, target, rounds=1001)


def pool(x, k, eps=1e-5):
    return x


def python_operators(array, tensor):
    ivalue.operator(f"benchmark::{POOL}")(pool)
    library = torch.library.Library("torch_benchmark", "DEF")
    library.define(POOL)
    library.impl("pool", pool, "CPU")
    tvm_ffi.register_global_func("benchmark.pool", pool)
    ours, theirs = ivalue.ops.benchmark.pool, torch.ops.torch_benchmark.pool.default
    unchecked, size = tvm_ffi.get_global_func("benchmark.pool"), [2, 2]

    case = "checked call of a Python operator"
    yield compare(case, lambda: ours(array, size), "torch.library", lambda: theirs(tensor, size), 3)
    yield compare(
        f"{case}, torch tensor",
        lambda: ours(tensor, size),
        "torch.library",
        lambda: theirs(tensor, size),
        3,
    )
    yield compare(
        f"{case}, with a keyword",
        lambda: ours(array, size, eps=0.1),
        "torch.library",
        lambda: theirs(tensor, size, eps=0.1),
        3,
    )
    # The peer is given its own kind of tensor and plain numbers, so that it converts nothing.
    native = tvm_ffi.from_dlpack(array)
    yield compare(
        case, lambda: ours(array, size), "tvm-ffi, unchecked", lambda: unchecked(native, 2, 1e-5), 1
    )


def on_numpy(array, tensor):
    ours, theirs = ivalue.ops, torch.ops
    yield compare(
        "aten.add.Tensor on four floats",
        lambda: ours.aten.add.Tensor(array, array),
        "torch.ops",
        lambda: theirs.aten.add.Tensor(tensor, tensor),
        2,
    )
    yield compare(
        "aten.mul by a number, overload resolved",
        lambda: ours.aten.mul(array, 2.0),
        "torch.ops",
        lambda: theirs.aten.mul(tensor, 2.0),
        2,
    )


def on_torch(tensor):
    for case, name, args in [
        ("aten.add.Tensor", "add.Tensor", (tensor, tensor)),
        ("aten.sum, overload resolved", "sum", (tensor, [0])),
        ("aten.cat", "cat", ([tensor, tensor],)),
        ("aten.slice", "slice.Tensor", (tensor, 0, 1, 3)),
    ]:
        ours, theirs = ivalue.ops.aten, torch.ops.aten
        for part in name.split("."):
            ours, theirs = getattr(ours, part), getattr(theirs, part)
        row = compare(
            f"{case} on torch tensors",
            lambda ours=ours, args=args: ours(*args),
            "torch.ops",
            lambda theirs=theirs, args=args: theirs(*args),
        )
        yield row._replace(target=round(row.theirs / (row.theirs + ALLOWANCE), 2))


def schemas(tensor):
    texts = [str(schema) for schema in torch._C._jit_get_all_schemas()][::2]
    yield harness.compare(
        f"`parse_schema` of {len(texts):,} of torch's schemas, more than its cache holds",
        lambda: list(map(ivalue.parse_schema, texts)),
        "torch._C.parse_schema",
        lambda: list(map(torch._C.parse_schema, texts)),
        rounds=3,
    )
    add = ivalue.ops.aten.add.Tensor
    schema, signature = add.schema, inspect.signature(add)
    yield compare(
        "`Schema.bind`",
        lambda: schema.bind(tensor, tensor),
        "inspect.Signature.bind, unchecked",
        lambda: signature.bind(tensor, tensor).apply_defaults(),
    )


def other_ways(array, tensor):
    add, theirs = ivalue.ops.aten.add.Tensor, torch.ops.aten.add.Tensor
    stack, cells = add.schema.bind(array, array), (ivalue.Cell(array), ivalue.Cell(array.copy()))
    for case, ours, target in [
        ("by name", lambda: ivalue.call("aten::add.Tensor", array, array), None),
        ("on cells", lambda: add(*cells), 0.5),
    ]:
        yield compare(
            f"aten.add.Tensor, {case}", ours, "torch.ops", lambda: theirs(tensor, tensor), target
        )
    yield compare(
        "aten.add.Tensor, boxed",
        lambda: add.call_boxed(stack.copy()),
        "torch.ops, with the same three arguments",
        lambda: theirs(tensor, tensor, alpha=1),
    )


class Pair:
    def __init__(self, x: int, y: int):
        self.x, self.y = x, y

    def add(self, z: int) -> int:
        return (self.x + self.y) * z


def custom_classes():
    torch.ops.load_library(next(Path(torch.__file__).parent.glob("lib/*torchbind_test.*")))
    cls, peer = ivalue.custom_class("benchmark.Pair")(Pair), "a C++ class in torch"
    their_cls = torch.classes._TorchScriptTesting._Foo
    ours, theirs, add = cls(1, 2), their_cls(1, 2), ivalue.custom_methods(cls)["add"]
    yield compare(
        "checked method of a custom class", lambda: add(ours, 2), peer, lambda: theirs.add(2)
    )
    yield compare(
        "`make_custom_class`",
        lambda: ivalue.make_custom_class(cls, 1, 2),
        peer,
        lambda: their_cls(1, 2),
    )


def run(scratch):
    array, tensor = np.ones(4, np.float32), torch.ones(4)
    yield from python_operators(array, tensor)
    yield from on_numpy(array, tensor)
    yield from on_torch(tensor)
    yield from other_ways(array, tensor)
    yield from custom_classes()
    yield from schemas(tensor)
    yield harness.compare(
        "first call in a new process",
        harness.new_process("import ivalue; ivalue.ops.aten.ones([4])"),
        "torch",
        harness.new_process("import torch; torch.ops.aten.ones([4])"),
        2,
        rounds=3,
    )
