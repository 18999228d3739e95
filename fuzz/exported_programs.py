"""The JSON of a program from torch.export, and the sizes and guards in it.

An input that starts with `L` is the text of a guard. Any other is a list of edits to a valid
program, three bytes each: almost no change to the bytes of JSON gets as far as its lowering.
"""

import contextlib
import copy
import io
import json

import numpy as np

import ivalue
from fuzz.archives import zip_of
from fuzz.file_seeds import check_file

SIZE = {"as_expr": {"expr_str": "Mul(Integer(2), Symbol('s0', integer=True))"}}
VALUES = [
    *(0, 1, 2, 7, -1, 2**31, 2**63, 10**30, True, None, 1.5, "", ".", "x", "fc", "\0", "\ud800"),
    *("torch.ops.higher_order.while_loop", "torch.ops.higher_order.scan", "_operator.pow"),
    *("torch.ops.aten.warn.default", "torch.ops.prim.If.default", "torch.ops.aten.split.Tensor"),
    *([], {}, {"as_none": True}, {"as_float": "NaN"}, {"as_ints": []}, {"as_sym_int": {}}),
]


def tensor(name):
    return {"as_tensor": {"name": name}}


def layout(*sizes):
    return {
        "dtype": 7,
        "sizes": [size if size is SIZE else {"as_int": size} for size in sizes],
        "strides": [{"as_int": 1}] * len(sizes),
        "storage_offset": {"as_int": 0},
        "requires_grad": False,
        "device": {"type": "cpu", "index": None},
        "layout": 7,
    }


def node(target, output, *positional, **named):
    given = [*(("", each) for each in positional), *named.items()]
    inputs = [{"name": name, "arg": argument} for name, argument in given]
    return {"target": target, "inputs": inputs, "outputs": [output], "metadata": {}}


def graph(inputs, nodes, *outputs):
    names = [*inputs, *outputs]
    return {
        "inputs": list(map(tensor, inputs)),
        "outputs": list(map(tensor, outputs)),
        "nodes": nodes,
        "tensor_values": {name: layout(SIZE if name == "x" else 4) for name in names},
        "sym_int_values": {},
        "sym_bool_values": {},
    }


def tree(kind=None, context=None, *children):
    return {"type": kind, "context": context, "children_spec": list(children)}


def program():
    """Return a program that adds `x` to its buffer, and returns the sine of that or the buffer."""
    aten, size = "torch.ops.aten.", {"as_sym_int": {"as_name": "n"}}
    is_long = {"as_sym_bool": {"as_name": "is_long"}}
    sine = graph(["a"], [node(aten + "sin.default", tensor("b"), self=tensor("a"))], "b")
    branches = [{"as_graph": {"name": "g", "graph": it}} for it in (sine, graph(["a"], [], "a"))]
    operands = {"as_tensors": [{"name": "sum"}]}
    nodes = [
        node(aten + "sym_size.int", size, self=tensor("x"), dim={"as_int": 0}),
        node("_operator.gt", is_long, a=size, b={"as_int": 2}),
        node(aten + "add.Tensor", tensor("sum"), self=tensor("total"), other=tensor("x")),
        node("torch.ops.higher_order.cond", tensor("y"), is_long, *branches, operands),
    ]
    buffer = {"arg": {"name": "total"}, "buffer_name": "fc.total"}
    arguments = tree("builtins.tuple", "null", tree()), tree("builtins.dict", "[]")
    call = {
        "in_spec": json.dumps([1, tree("builtins.tuple", "null", *arguments)]),
        "out_spec": json.dumps([1, tree("builtins.dict", '["y"]', tree())]),
        "forward_arg_names": ["x"],
    }
    module = {
        "graph": graph(["total", "x"], nodes, "sum", "y"),
        "signature": {
            "input_specs": [{"buffer": buffer}, {"user_input": {"arg": tensor("x")}}],
            "output_specs": [{"buffer_mutation": buffer}, {"user_output": {"arg": tensor("y")}}],
        },
        "module_call_graph": [{"fqn": "", "signature": call}],
    }
    return {
        "graph_module": module,
        "range_constraints": {"s0": {"min_val": 1, "max_val": 8}},
        "schema_version": {"major": 8, "minor": 20},
        "guards_code": ["L['x'].size()[0] % 2 == 0"],
    }


def archive(document, entry=None):
    entry = entry or weight_entry()
    members = {
        "archive_format": b"pt2",
        "models/model.json": json.dumps(document),
        "data/weights/weight_0": np.ones(4, np.float32).tobytes(),
        "data/weights/model_weights_config.json": json.dumps({"config": {"fc.total": entry}}),
        "data/constants/model_constants_config.json": json.dumps({"config": {}}),
    }
    return zip_of({f"model/{name}": content for name, content in members.items()})


def weight_entry():
    return {
        "path_name": "weight_0",
        "is_param": False,
        "use_pickle": False,
        "tensor_meta": layout(4),
    }


def slots(field):
    """Yield each list or dict in `field` with each of its keys."""
    if isinstance(field, list | dict):
        for key in range(len(field)) if isinstance(field, list) else field:
            yield field, key
            yield from slots(field[key])


def edited(edits):
    parts = json.loads(json.dumps([program(), weight_entry()]))
    places = [*slots(parts[0]), *slots(parts[1])]
    choices = [*VALUES, *(copy.deepcopy(parent[key]) for parent, key in places[::3])]
    for high, low, choice in zip(edits[::3], edits[1::3], edits[2::3], strict=False):
        parent, key = places[(high << 8 | low) % len(places)]
        parent[key] = copy.deepcopy(choices[choice % len(choices)])
    return parts


def seeds():
    yield b"\0"
    yield b"\0\0"
    yield b"L['x'].size()[0] // 2 ** 1 > max(1, math.floor(0.5)) and L['x'].stride()[0] == 1"


def check(data):
    if data.startswith(b"L"):
        content = archive(program() | {"guards_code": [data.decode("latin-1")]})
    else:
        content = archive(*edited(data[:12]))
    model = ivalue.load(content)
    for use in (
        lambda: check_file(content),
        lambda: (model.code, model.inputs, model.conditions, model.eval()),
        lambda: (model.missing(), str(model.graph)),
        lambda: model(np.ones(4, np.float32)),
        lambda: ivalue.save(model, io.BytesIO()),
    ):
        with contextlib.suppress(ivalue.Error):
            use()
