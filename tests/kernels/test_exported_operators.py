"""The operators that only exported programs call, against torch."""

import pytest

pytest.importorskip("torch")
import torch
import torch.ao.quantization.fx._decomposed
from torch.utils._pytree import tree_map_only

import ivalue
from ivalue.calls.registry import find_schema
from ivalue.operators.abstract import abstract_of
from ivalue.operators.kernel_table import find_kernel
from ivalue.operators.op_info import op_info
from ivalue.operators.schema_table import table_names, table_schemas
from ivalue.tensors.bridge import to_numpy
from tests.exported.comparing import assert_same

BYTES = -128, 127, torch.int8


def of_torch(name):
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def test_every_forward_overload_of_core_aten_has_a_kernel():
    names = [it for it in torch._C._dispatch_get_all_op_names() if it.startswith("aten::")]
    core = [it for it in names if torch.Tag.core in of_torch(it).tags and "backward" not in it]
    assert len(core) > 170
    assert [name for name in core if find_kernel(name) is None] == []


def quantized_calls(dtype):
    x, steps = torch.randn(4, 6).to(dtype), torch.randint(-128, 127, (4, 6), dtype=torch.int8)
    scales, zeros = torch.rand(6).double() / 20 + 0.01, torch.arange(6)
    by_row, by_group = (scales[:4, None].float(), zeros[:4, None]), torch.rand(2, 4, 2) + 0.01
    one, limits = (scales[0], zeros[3]), (torch.tensor(-100), torch.tensor(100), torch.int8)
    for verb, given in ("quantize", x), ("dequantize", steps):
        result = (dtype,) * (given is steps)
        yield f"{verb}_per_tensor", given, 0.02, 3, *BYTES
        yield f"{verb}_per_tensor.tensor", given, *one, *BYTES
        yield f"{verb}_per_tensor.tensor2", given, *one, *limits
        yield f"{verb}_per_channel", given, scales, zeros, 1, *BYTES
        yield f"{verb}_per_token", given, *by_row, *BYTES, *result
        yield f"{verb}_per_channel_group", given, *by_group, *BYTES, 3, *result
    yield "fake_quant_per_channel", x.float(), scales, zeros, 1, -128, 127
    for name in "choose_qparams.tensor", "choose_qparams_symmetric.tensor":
        yield name, x.float(), 0, 255, 1e-7, torch.uint8
        yield name, x.float().abs(), -128, 127, 0.5, torch.int8
    for name in "choose_qparams_per_token", "choose_qparams_per_token_asymmetric":
        yield name, x.float(), torch.int8
    yield "_choose_qparams_per_token_asymmetric_impl", x.float().abs(), torch.int8
    yield "convert_element_type.no_fuse", steps, dtype


def aten_calls():
    x, weights = torch.randn(3, 4, 6), [torch.randn(4), torch.randn(4)]
    statistics = [torch.randn(4), torch.rand(4)]
    for norm in range(3):
        for flag in True, False:
            yield "_fft_r2c", x, [0, 2], norm, flag
            yield "_fft_c2c", x * (1 + 2j), [1], norm, flag
            yield (
                "_fft_c2r",
                torch.fft.rfftn(x[..., : 5 + flag], dim=[1, 2]),
                [1, 2],
                norm,
                5 + flag,
            )
    yield "resize", x, [2, 5]
    yield "embedding_renorm", x[0], torch.tensor([2, 0]), 0.5, 2.0
    yield "_pdist_forward", x[0], 3.0
    yield "_native_batch_norm_legit.no_stats", x, *weights, True, 0.1, 1e-5
    yield "_native_batch_norm_legit_functional", x, *weights, *statistics, True, 0.1, 1e-5
    yield "_batch_norm_with_update_functional", x, *weights, *statistics, 0.1, 1e-5
    yield "_batch_norm_with_update", x, *weights, *statistics, 0.1, 1e-5
    yield "_prelu_kernel", x, torch.randn(1, 4, 1)
    yield "_trilinear", x[0], torch.randn(2, 6, 6), x[1], [1, 3], [0], [1, 2], [2, 3], 1
    matrix = torch.randint(-128, 127, (32, 32), dtype=torch.int8)
    yield "_int_mm", matrix, matrix
    yield "_weight_int8pack_mm", torch.randn(3, 32), matrix, torch.rand(32) / 100


def both(name, arguments):
    arrays = tree_map_only(torch.Tensor, lambda it: to_numpy(it.clone()), arguments)
    ours, theirs = ivalue.call(name, *arrays), of_torch(name)(*arguments)
    assert_same(arrays, arguments)
    schema = find_schema(name)
    given = [*arrays, *(it.default for it in schema.arguments[len(arrays) :])]
    given = schema.binder.convert(given)
    if op_info(schema).rule is not None:
        results = ours if isinstance(ours, tuple) else [ours]
        assert op_info(schema).infer(list(map(abstract_of, given))) == list(
            map(abstract_of, results)
        )
    return ours, theirs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decomposed_quantization(dtype):
    torch.manual_seed(0)
    called = set()
    for name, *arguments in quantized_calls(dtype):
        called.add(name := f"quantized_decomposed::{name}")
        assert_same(*both(name, arguments), 1e-6)
    names = [name for name in table_names() if name.startswith("quantized_decomposed::")]
    assert called == {schema.full_name for name in names for schema in table_schemas(name)}


def test_lower_operators():
    torch.manual_seed(0)
    for name, *arguments in aten_calls():
        assert_same(*both(f"aten::{name}", arguments))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@pytest.mark.parametrize("is_reversed", [False, True])
def test_one_layer_of_an_lstm(is_reversed):
    weights = [it.detach() for it in torch.nn.LSTM(4, 3).parameters()]
    options = is_reversed, [], 2, 3, 1, True, False, False, False
    arguments = [torch.randn(5, 2, 4), *weights, *torch.randn(2, 1, 2, 3), *options]
    ours, theirs = both("aten::mkldnn_rnn_layer", arguments)
    assert_same(ours[:3], theirs[:3])


def test_range_checks():
    ivalue.call("aten::sym_constrain_range", -1, max=3)
    with pytest.raises(ivalue.OperatorError, match="at least 0"):
        ivalue.call("aten::sym_constrain_range_for_size", -1)
    with pytest.raises(ivalue.OperatorError, match="at most 3"):
        ivalue.call("aten::sym_constrain_range", 4, max=3)
