"""Random programs give the results of torch's interpreter, however they were compiled."""

import os
import re
import zlib

import pytest
import torch

import ivalue
from ivalue import ir
from ivalue.calls.registry import find_schema
from ivalue.kernels.catalog import families
from ivalue.operators.op_info import op_info
from ivalue.types.model import TENSOR, ListType
from tests.ir import random_views
from tests.ir.oracle import assert_same, for_back_end
from tests.ir.random_programs import CALLS, source
from tests.ir.random_views import SUBJECTS, module_with
from tests.script.oracle import archive_of, torch_load


def check_seed(seed):
    function = torch.jit.CompilationUnit(source(seed)).f
    graph = ir.parse(str(function.graph))
    rewritten = ir.remove_dead_code(ir.fold_constants(graph.clone()))
    plain, optimized = ir.compile(rewritten, optimize=False), ir.compile(graph)
    on_torch = ir.compile(graph, "torch")
    for arguments in CALLS:
        with torch.jit.optimized_execution(False):
            expected = function(*arguments)
        arrays = [for_back_end(argument, "numpy") for argument in arguments]
        result = optimized(*arrays)
        assert_same(result, expected)
        assert ivalue.diff(result, plain(*arrays)) == []
        assert_same(arrays, list(arguments))
        assert_same(on_torch(*arguments), expected)
        # A later call would show it if the function had kept any of these.
        for tensor in result[:3]:
            tensor[...] = 99


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_matches_torch(seed):
    check_seed(seed)


@pytest.mark.parametrize("seed", range(30))
def test_random_views_match_torch_as_shapes_change(seed):
    function = torch.jit.CompilationUnit(random_views.source(seed)).f
    graph = ir.parse(str(function.graph))
    compiled = {tensors: ir.compile(graph, tensors) for tensors in ("numpy", "torch")}
    for sizes in (2, 2), (2, 2), (2, 2), (3, 0), (3, 0), (1, 1), (1, 1):
        try:
            with torch.jit.optimized_execution(False):
                expected = function(*(written := random_views.arguments(*sizes)))
        except RuntimeError:
            assert sizes != (2, 2)  # those that the program was written for
            continue
        for tensors, run in compiled.items():
            x, y, n = random_views.arguments(*sizes)
            given = (x, y, n) if tensors == "torch" else (x.numpy(), y.numpy(), n)
            assert ivalue.diff((run(*given), given), (expected, written)) == []


# These have the cautious record, but need inputs, devices or modes that the programs do not have.
UNUSED = {
    f"aten::{name}"
    for name in (
        *("__upsample", "__upsample_bilinear", "__upsample_nearest", "chalf", "cuda"),
        *("_autocast_to_full_precision", "_autocast_to_reduced_precision", "_reshape_alias"),
        *("_nested_tensor_from_mask", "to_padded_tensor", "_no_grad_embedding_renorm_"),
        *("_pack_padded_sequence", "_pad_packed_sequence", "__interpolate"),
    )
} | {"prim::grad"}


@pytest.mark.parametrize("subject", SUBJECTS)
def test_six_calls_leave_the_results_arguments_and_state_that_torch_does(subject):
    compared = 0
    for turn in range(20 if os.environ.get("IVALUE_ALL_SAMPLES") else 2):
        text = random_views.source(zlib.crc32(subject.encode()) + turn, 10, subject)
        data = archive_of(module_with(text))
        theirs = torch_load(data)
        ours = {tensors: ivalue.load(data, tensors=tensors) for tensors in ("numpy", "torch")}
        for call in range(6):
            try:
                with torch.jit.optimized_execution(False):
                    expected = theirs(*(written := random_views.arguments(2, 2)))
            except RuntimeError:  # TorchScript refuses some assignments that eager torch takes
                break
            compared += 1
            for tensors, model in ours.items():
                x, y, n = random_views.arguments(2, 2)
                given = (x, y, n) if tensors == "torch" else (x.numpy(), y.numpy(), n)
                outcome = model(*given), given, model.state
                wanted = expected, written, theirs.state
                assert ivalue.diff(outcome, wanted, rtol=1e-5) == [], f"{tensors} {call}\n{text}"
    assert compared >= 6


def test_the_programs_use_every_operator_that_can_return_a_view_or_a_list():
    used = set()
    for subject in SUBJECTS:
        graph = module_with(random_views.source(0, 3, subject)).forward.inlined_graph
        used |= {node.kind for node in ir.parse(str(graph)).walk()} | {
            f"aten::{word}" for word in re.findall(r"\w+", subject)
        }
    lacking = set()
    for name, family in families().items():
        schema = find_schema(name)
        is_list = any(it.type == ListType(TENSOR) for it in schema.returns)
        is_dense = not family.startswith(("builtins", "quantized", "shape.sparse", "nn.mobile"))
        if is_dense and not schema.is_mutable and (is_list or op_info(schema).aliases):
            lacking.add(schema.name)
    assert not lacking - used - UNUSED, " ".join(sorted(lacking - used - UNUSED))
