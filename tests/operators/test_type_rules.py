"""The rules of what op_db lacks against the kernels. test_records.py audits the rest."""

import itertools

import numpy as np
import pytest

import ivalue
from ivalue.calls.registry import find_schema
from ivalue.kernels.catalog import families
from ivalue.operators.abstract import NumberTensor, abstract_of
from ivalue.operators.kernel_table import find_kernel
from ivalue.operators.op_info import op_info
from ivalue.types import TensorType, model
from ivalue.types.sizes import symbol
from tests.operators.type_rules import Symbolic, holds, rule_facts

QINT8, QUINT8 = 12, 13


def ones(*shape):
    return np.ones(shape, "float32")


def run(name, *arguments):
    """Return what the kernel gives, after comparing that with the rule if there is one."""
    schema = find_schema(name if "::" in name else f"aten::{name}")
    arguments = schema.binder.convert(schema.binder.arrange(arguments, {}))
    types = abstract_of(list(arguments))
    result = find_kernel(schema.full_name).run(*arguments)
    assert op_info(schema).rule is not None or "pack" in name, name
    assert [it for it, ok in rule_facts(op_info(schema), types, [result]) if not ok] == [], name
    return result


def quantized(*shape, dtype=QUINT8):
    return run("quantize_per_tensor", ones(*shape), 0.1, 0, dtype)


@pytest.mark.parametrize("rank", (1, 2, 3))
def test_quantized_convolutions(rank):
    x, weight = quantized(2, 4, *(9, 7, 8)[:rank]), quantized(4, 2, *(3, 2, 1)[:rank], dtype=QINT8)
    stride, padding, dilation = [2, 3, 2][:rank], [1, 0, 0][:rank], [2, 1, 1][:rank]
    name = f"quantized::conv{rank}d"
    packed = run(f"{name}_prepack", weight, None, stride, padding, dilation, 2)
    run(name + ".new" * (rank > 1), x, packed, 0.1, 0)
    name = f"quantized::conv_transpose{rank}d"
    packed = run(f"{name}_prepack", weight, None, stride, padding, [1] * rank, dilation, 2)
    run(name, x, packed, 0.1, 0)


def test_other_quantized_and_packed_operators():
    x, weight = quantized(2, 3, 4), quantized(5, 4, dtype=QINT8)
    packed = run("quantized::linear_prepack", weight, None)
    run("quantized::linear_relu", x, packed, 0.1, 0)
    run("quantized::linear_dynamic", ones(2, 4), packed)
    run("quantized::add", x, quantized(3, 1), 0.1, 0)
    run("quantized::mul_scalar", x, 2)
    run("quantized::add.Scalar", x, 2.5)
    run("quantized::cat", [x, x], 1, None, None)
    run("quantized::matmul", x, quantized(4, 6), 0.1, 0)
    run("quantized::softmax", x, 1, 0.1, 0)
    run("dequantize.self", x), run("dequantize.list", [x, weight])
    run("_make_per_tensor_quantized_tensor", run("int_repr", x), 0.1, 0)
    image, weight = ones(2, 4, 9, 7), ones(4, 2, 3, 2)
    options = [2, 3], [1, 0], [1, 1]
    for name, arguments in {
        "linear": [ones(3, 7), None],
        "conv2d": [weight, None, *options, 2],
        "conv2d_transpose": [weight, None, *options, [2, 1], 2],
    }.items():
        packed = run(f"prepacked::{name}_clamp_prepack", *arguments)
        run(f"prepacked::{name}_clamp_run", image, packed)


def test_vision_and_older_operators():
    image, boxes = ones(2, 12, 9, 7), np.float32([[0, 1, 1, 4, 4]] * 5)
    run("torchvision::roi_align", image, boxes, 1.0, 2, 3, 2, False)
    run("torchvision::roi_pool", image, boxes, 1.0, 2, 3)
    run("torchvision::ps_roi_align", image, boxes, 1.0, 2, 3, 2)
    run("torchvision::nms", boxes[:, 1:], ones(5), 0.5)
    run("__interpolate", image, None, 1.5), run("__interpolate.size_list", image, [3, 4])
    run("__interpolate.scale_list", image, None, [0.7, 2.0]), run("__upsample_nearest", image, 5)
    data, steps = run("_pack_padded_sequence", ones(2, 5, 3), np.array([4, 2]), True)
    run("_pad_packed_sequence", data, steps, True, 0.0, 6)
    run("pad_sequence", [ones(2, 3), ones(4, 3)], True)
    run("_autocast_to_reduced_precision", image, False, True, 5, 15)
    run("tensor", [[1, 2, 3]]), run("_shape_as_tensor", image), run("prim::NumToTensor.Scalar", 2.5)


def test_sparse_tensors_and_segments():
    sparse = run("to_sparse", ones(2, 3))
    assert run("indices", run("coalesce", sparse)).shape == (2, 6)
    run("_sparse_mm", run("to_sparse_csr", ones(2, 3)), ones(3, 4))
    for lengths, offsets in (np.array([1, 3]), None), (None, np.array([0, 1, 2, 4])):
        arguments = [ones(4, 2), "sum", lengths, None, offsets, 0, False, None]
        (claim,) = op_info(find_schema("aten::segment_reduce")).infer(abstract_of(arguments))
        assert claim is abstract_of(find_kernel("aten::segment_reduce").run(*arguments))


def test_operands_of_different_dtypes():
    operands = [np.ones((2, 2), it) for it in ("?", "i4", "f2", "f8", "c8")]
    operands += [np.ones((), "i8"), np.ones((), "f8"), np.ones(2, "f4"), np.ones(2, "i8")]
    wrong, compared = {}, 0
    for name, family in families().items():
        info = op_info(schema := find_schema(name))
        needed = [it.type for it in schema.arguments if not it.has_default]
        if needed != [model.TENSOR] * 2 or not info.is_pure or "polynomial" in family:
            continue
        defaults = [it.default for it in schema.arguments[2:]]
        for pair in itertools.permutations(operands, 2) if info.rule and schema.returns else ():
            try:
                with np.errstate(all="ignore"):
                    result = find_kernel(name).run(*pair, *defaults)
            except Exception:  # tests/kernels judges refusals
                continue
            claims = info.infer(abstract_of([*pair, *defaults]))
            compared += 1
            if not holds(claims if len(claims) > 1 else claims[0], result, {}):
                wrong[name] = abstract_of(pair), claims, abstract_of(result)
    assert wrong == {} and compared > 2000, "\n".join(map(str, wrong.items()))


def test_arithmetic_and_comparisons_of_ints():
    compared = 0
    for name in families():
        info = op_info(schema := find_schema(name))
        if {it.type for it in schema.arguments} != {model.INT} or info.rule is None:
            continue
        for numbers in itertools.product((-3, 0, 1, 7), repeat=len(schema.arguments)):
            try:
                right = find_kernel(name).run(*numbers)
            except (ivalue.Error, ZeroDivisionError):
                continue
            for count in range(len(numbers) + 1):
                symbols = Symbolic(by_value=True)
                given = [*map(symbols.size, numbers[:count]), *numbers[count:]]
                (claim,) = info.infer(given, symbols.fresh)
                assert holds(claim, right, symbols.values), (name, given)
                compared += 1
    assert compared > 500


def test_a_rule_claims_nothing_that_a_size_of_0_or_1_breaks():
    n, m = symbol("n"), symbol("m")

    def infer(name, *arguments):
        return op_info(find_schema(f"aten::{name}")).infer(arguments)[0]

    x = TensorType(None, (n, m))
    assert infer("squeeze.dim", x, 0).shape is None
    assert infer("slice.Tensor", x, 0, -m, None, 1).shape == (None, m)
    assert infer("view", x, [n, m - 1]).shape == (n, None)
    assert infer("chunk", x, 2, 0) is ivalue.parse_type("Tensor(*, m)[]")
    assert infer("mul.Scalar", NumberTensor(n), 2) == NumberTensor(2 * n)
    assert infer("gt.int", n, 0) is model.BOOL and infer("ge.int", n, 0) is True
