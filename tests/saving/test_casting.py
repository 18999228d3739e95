"""What a cast to another float dtype may touch."""

import numpy as np
import pytest
import torch

import ivalue
from ivalue.tensors.casting import cast_target, kept_from_cast

# A star marks the tensors that keep their dtype.
LAYOUTS = {
    "plain": "logit_scale:float32 norm.scale:float32 gamma:float16 steps:int64 mask:bool",
    "fp8 with no scale": "fc.weight:float8_e4m3fn fc.bias:float16 attn.norm.scale:float16",
    "fp8": "*fc.weight:float8_e4m3fn *fc.weight_scale_inv:float32 fc.bias:bfloat16 e.w:bfloat16",
    "comfy": "*fc.weight:float8_e4m3fn *fc.scale_weight:float32 *fc.scale_input:float32",
    "flat": "*w:float8_e5m2 *w_scale:float32 *mx:float8_e8m0fnu other:float32",
    "cache": "*attn.k_scale:float32 *attn.v_scale:float32 attn.k_proj.weight:float32",
    "gptq": "fc.qweight:int32 fc.qzeros:int32 *fc.scales:float16 fc.bias:float16",
    "mlx": "fc.weight:uint32 *fc.scales:float16 *fc.biases:float16 fc.bias:float16",
    "hqq": "*fc.W_q:float16 *fc.scale:float16 *fc.zero:float16",
    "nvfp4": "fc.weight:uint8 *fc.weight_scale:float8_e4m3fn *fc.weight_scale_2:float32",
    "int8": "fc.weight:int8 *fc.SCB:float32",
    "nf4": "*fc.weight:bfloat16 *fc.weight.absmax:float32 *fc.weight.nested_quant_map:float32 "
    "fc.weight.quant_state.bitsandbytes__nf4:uint8 fc.bias:float32",
    "torch": "*quant.scale:float32 quant.zero_point:int64 fc.weight:float32",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_parts_of_a_quantization_keep_their_dtype(layout):
    entries = dict(entry.split(":") for entry in LAYOUTS[layout].split())
    dtypes = {name.lstrip("*"): ivalue.DType[dtype] for name, dtype in entries.items()}
    assert kept_from_cast(dtypes) == {name[1:] for name in entries if name[0] == "*"}


def test_a_target_is_spelled_in_any_library():
    spellings = "float16", np.float16, np.dtype("f2"), torch.half, ivalue.DType.float16
    assert set(map(cast_target, spellings)) == {ivalue.DType.float16}
    with pytest.raises(ivalue.UsageError, match="one of float16"):
        cast_target("int8")
