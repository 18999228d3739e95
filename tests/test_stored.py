"""What users stored with an earlier release opens, and new pickles name nothing that may move."""

import importlib
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import ivalue
from ivalue import ir, types

EXAMPLES = Path(__file__).parent.parent / "examples"

# Part of the stored format: never change or remove a line. Each module is below `ivalue`.
NAMED_BY_0_2_0 = {
    "calls overloads": "find_operator find_overload",
    "calls schemas": "Schema",
    "errors": "Attribute Error FormatError ParseError ScriptError",
    "ir attributes": "AttributeKind",
    "ir locations": "SourceLine",
    "ir pickling": "rebuilt",
    "kernels packed": "MobileConv MobileLinear MobileTransposedConv PackedCell PackedConv2d "
    "PackedConv3d PackedEmbedding PackedLinear",
    "limits": "Limits",
    "script code": "Code",
    "script module": "new_object",
    "script syntax": "SourceFile",
    "tensors devices": "Device Size Stream",
    "tensors info": "TensorInfo",
    "tensors nested": "NestedTensor",
    "tensors placing": "with_info",
    "tensors quantized": "QuantizedTensor",
    "tensors records": "MetaTensor UNDEFINED",
    "tensors sparse": "SparseTensor",
    "tensors storage": "Storage",
    "types dtypes": "DType Layout MemoryFormat QScheme",
    "types kinds": "Kind",
    "types model": "AwaitType ClassType DictType EnumType FutureType InterfaceType ListType "
    "MethodSignature OptionalType PrimitiveType RRefType TensorType TupleType TypeVariable "
    "UnionType",
    "types schema": "AliasInfo Argument FunctionSchema",
    "types symbols": "Symbol",
    "values box": "IValue IValue.wrap",
    "values cells": "Cell Cell.in_groups Group",
    "values differences": "Difference",
    "values foreign": "Foreign",
    "values identity_dict": "IdentityDict",
    "values objects": "Capsule EnumValue Object make_named_tuple",
    "values pickling": "_as_torch _blank _last _record _root _set_attributes _set_slots "
    "_set_state _view",
}
STABLE = {"ivalue", *(f"ivalue.{name}" for name in ("errors", "ir", "limits", "stored", "types"))}


def modules_named(value):
    """Pickle `value`, load it again, and return which of our modules that asked for."""
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module)
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(value))).load()
    return {module for module in named if module.partition(".")[0] == "ivalue"}


@pytest.mark.parametrize("path", NAMED_BY_0_2_0)
def test_old_names_are_found_and_pickle_under_stable_ones(path):
    module = ".".join(["ivalue", *path.split()])
    for name in NAMED_BY_0_2_0[path].split():
        found = pickle.loads(b"\x80\x04c" + f"{module}\n{name}\n.".encode())
        assert modules_named(found) <= STABLE, name


def test_a_module_that_never_existed_is_still_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("ivalue.values.nothing")


def test_new_pickles_name_only_stable_modules(tmp_path):
    layers = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(3, 2)))
    torch.jit.save(torch.jit.script(layers), tmp_path / "model.pt")
    module = ivalue.load(tmp_path / "model.pt")
    module(np.ones((1, 3), np.float32))
    tensors = [torch.eye(2).to_sparse(), torch.nn.Parameter(torch.ones(2)), np.ones(2)]
    values = [
        module,
        module.forward,
        module.graph,
        ivalue.load(EXAMPLES / "checkpoint.pt"),
        ivalue.IValue(tensors),
        ivalue.Cell(tensors),
        ir.parse("graph(%x : Float(2, 3)):\n  %y : int = prim::Constant[value=1]()\n  return (%y)"),
        ivalue.ops.aten.add.Tensor,
        ivalue.parse_schema("a::b(Tensor(a!) x, int[2] k=1) -> Tensor(a!)"),
        types.optional(ivalue.parse_type("Dict[str, Tuple[int, List[Tensor]]]")),
        ivalue.diff({"w": np.ones(2)}, {"w": np.zeros(2)}),
    ]
    assert modules_named(values) <= STABLE


def test_stored_checkpoints_open_whole(cases):
    stored, expected = cases / "stored", ivalue.load(EXAMPLES / "checkpoint.pt")
    assert ivalue.diff(ivalue.load(stored / "checkpoint.pt"), expected) == []
    assert ivalue.diff(ivalue.loads((stored / "checkpoint.wire").read_bytes()), expected) == []
    assert ivalue.diff(pickle.loads((stored / "checkpoint.pickle").read_bytes()), expected) == []


def test_stored_modules_run(cases):
    saved = ivalue.load(cases / "stored" / "module.pt")
    pickled = pickle.loads((cases / "stored" / "module.pickle").read_bytes())
    assert ivalue.diff(ivalue.state_dict(saved), ivalue.state_dict(pickled)) == []
    for module in saved, pickled:
        assert module(np.ones((1, 3), np.float32)).tolist() == [[4, 4]]


def test_stored_boxes_graphs_and_schemas_open(cases):
    box, graph, schema = pickle.loads((cases / "stored" / "others.pickle").read_bytes())
    assert box == ivalue.IValue({"a": [1]})
    graph.verify()
    assert len(list(graph.nodes())) == 1
    assert schema == ivalue.parse_schema("a::b(int x) -> int")
