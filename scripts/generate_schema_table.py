"""Write src/ivalue/operators/schema_table.txt from the installed torch."""

from pathlib import Path

import torch
import torch.ao.quantization.fx._decomposed  # registers quantized_decomposed
import torchgen
from torchgen.gen import parse_native_yaml
from torchgen.packaged.autograd import gen_python_functions as bindings

from ivalue.operators.schema_table import TABLE_PATH, operator_name
from ivalue.operators.schemas import parse_schema

_XNNPACK = "__torch__.torch.classes.xnnpack"
_CLAMP = "Scalar? output_min=None, Scalar? output_max=None"
_REGIONS = (
    "Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width"
)
# Archives call these, but they come with other libraries, or with builds of torch for phones.
OTHER_SCHEMAS = [
    "transformers::grouped_mm_fallback(Tensor input, Tensor weight, Tensor offs) -> Tensor",
    "torchvision::nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
    f"torchvision::roi_align({_REGIONS}, int sampling_ratio, bool aligned) -> Tensor",
    f"torchvision::roi_pool({_REGIONS}) -> (Tensor, Tensor)",
    f"torchvision::ps_roi_align({_REGIONS}, int sampling_ratio) -> (Tensor, Tensor)",
    f"torchvision::ps_roi_pool({_REGIONS}) -> (Tensor, Tensor)",
    "torchvision::deform_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor mask,"
    " Tensor bias, SymInt stride_h, SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h,"
    " SymInt dilation_w, SymInt groups, SymInt offset_groups, bool use_mask) -> Tensor",
    f"prepacked::linear_clamp_prepack(Tensor W, Tensor? B=None, {_CLAMP})"
    f" -> {_XNNPACK}.LinearOpContext",
    f"prepacked::linear_clamp_run(Tensor X, {_XNNPACK}.LinearOpContext W_prepack) -> Tensor Y",
    "prepacked::conv2d_clamp_prepack(Tensor W, Tensor? B, int[2] stride, int[2] padding,"
    f" int[2] dilation, int groups, {_CLAMP}) -> {_XNNPACK}.Conv2dOpContext",
    f"prepacked::conv2d_clamp_run(Tensor X, {_XNNPACK}.Conv2dOpContext W_prepack) -> Tensor Y",
    "prepacked::conv2d_transpose_clamp_prepack(Tensor W, Tensor? B, int[2] stride, int[2] padding,"
    f" int[2] output_padding, int[2] dilation, int groups, {_CLAMP})"
    f" -> {_XNNPACK}.TransposeConv2dOpContext",
    "prepacked::conv2d_transpose_clamp_run(Tensor X,"
    f" {_XNNPACK}.TransposeConv2dOpContext W_prepack) -> Tensor Y",
]
TAGS = {"pointwise", "nondeterministic_seeded", "inplace_view"}
OWNERS = {
    "_VariableFunctions": bindings.is_py_torch_function,
    "_nn": bindings.is_py_nn_function,
    "_linalg": bindings.is_py_linalg_function,
    "_fft": bindings.is_py_fft_function,
    "_special": bindings.is_py_special_function,
    "TensorBase": bindings.is_py_variable_method,
}


def binding_owners() -> dict[str, str]:
    """Find the overloads whose Python bindings torch generates straight from their schemas."""
    native = Path(torchgen.__file__).parent / "packaged" / "ATen" / "native"
    parsed = parse_native_yaml(str(native / "native_functions.yaml"), str(native / "tags.yaml"))
    return {
        f"aten::{function.func.name}": owner
        for function in parsed.native_functions
        # The bindings of `out` overloads fold their outputs into one keyword.
        if bindings.should_generate_py_binding(function)
        and not function.manual_cpp_binding
        and not function.func.is_out_fn()
        for owner, has_binding in reversed(OWNERS.items())
        if has_binding(function)
    }


def table_text() -> str:
    owners = binding_owners()
    lines = []
    for name in {schema.name for schema in torch._C._jit_get_all_schemas()}:
        by_overload = {s.overload_name: s for s in torch._C._jit_get_schemas_for_operator(name)}
        for overload in torch._C._jit_get_operation(name)[1]:
            # Torch prints an alias set in the order of its hashes; ours is the same each time.
            text = str(parse_schema(str(by_overload[overload])))
            owner = owners.get(text.partition("(")[0], "")
            tags = torch._C._get_operation_overload(name, overload)[2]
            listed = " ".join(sorted(TAGS.intersection(tag.name for tag in tags)))
            lines.append(f"{text}\t{owner}\t{listed}".rstrip())
    names = set(map(operator_name, lines))
    lines += [text for text in OTHER_SCHEMAS if operator_name(text) not in names]
    return "\n".join(sorted(lines, key=operator_name)) + "\n"


if __name__ == "__main__":
    Path(TABLE_PATH).write_text(table_text(), encoding="utf-8")
