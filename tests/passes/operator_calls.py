"""The calls that torch's op_db makes, each as a graph of one node."""

import contextlib
import warnings

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from ivalue import ir
from ivalue.calls.registry import find_schema
from ivalue.passes.builder.graph_builder import Builder
from ivalue.tensors.basics import dtype_of
from ivalue.types.model import TensorType
from ivalue.types.sizes import symbol
from tests.kernels import op_db
from tests.kernels.mirror import copied, is_plain, is_tensor, run_torch


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, find_schema(operator.name())
        result = run_torch(operator, args, kwargs)
        tensors = [it for it in tree_leaves((args, kwargs)) if is_tensor(it)]
        if schema and not schema.is_mutable and all(map(is_plain, tensors)):
            self.calls.append((schema, operator, args, kwargs))
        return result


def calls_of(op, dtype, samples):
    """Return the schema, torch's operator and the arguments of each call that some samples make."""
    recorder, dtype = _Recorder(), getattr(torch, dtype)
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        inputs = op.sample_inputs_func(op, "cpu", dtype, False)
        for sample in op_db.spread(inputs, samples) if op.supports_dtype(dtype, "cpu") else ():
            with torch.inference_mode(), recorder, contextlib.suppress(Exception):
                op.op(sample.input, *sample.args, **sample.kwargs)
    return recorder.calls


def bound(schema, args, kwargs):
    """Return the arguments as a kernel takes them."""
    args, kwargs = tree_map(lambda it: copied(it) if is_tensor(it) else it, (args, kwargs))
    return schema.binder.convert(schema.binder.arrange(args, kwargs))


class GraphOfArrays(Builder):
    """Makes each array an input. With `symbolic`, all sizes above 1 are symbols, one for each."""

    def __init__(self, symbolic):
        super().__init__()
        self.symbolic, self.arrays = symbolic, []

    def given(self, value):
        if isinstance(value, list):
            return list(map(self.given, value))
        if not isinstance(value, np.ndarray):
            return value
        shape = tuple(symbol(f"s{n}") if self.symbolic and n > 1 else n for n in value.shape)
        type = TensorType(dtype_of(value), shape)
        self.arrays.append(value)
        return self.result(self.graph.add_input(type), type, may_name_sizes=True)

    def node(self, schema, handles):
        wanted = [it.type for it in schema.arguments] + [None] * len(handles)
        inputs = list(map(self.value_of, handles, wanted))
        types = [it.type for it in schema.returns]
        return self.graph.add(schema.name, inputs, types, overload=schema.full_name)


def graph_of(schema, arguments, symbolic):
    """Return a graph that makes the call, and the arrays that it takes."""
    builder = GraphOfArrays(symbolic)
    for value in builder.node(schema, builder.given(arguments)).outputs:
        builder.graph.add_output(value)
    return builder.graph, builder.arrays


def run(graph, arrays):
    return ir.compile(graph, optimize=False)(*arrays)
