"""Learn the layouts and aliasing of an operator's results by running it on zeros.

That is sound only where they do not depend on the data, so only the operators listed here and
torch's pointwise ones are tried. Nothing is assumed about the results of any other.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ivalue.ir.budget import is_cheap
from ivalue.ir.operations import Operation
from ivalue.ir.specializing.terms import Layout, Term, has_layout, is_frozen
from ivalue.tensors.bridge import is_torch_tensor
from ivalue.tensors.storage import address_of
from ivalue.tensors.tensor_record import UNDEFINED

_SMALL_ELEMENTS = 1 << 22


def _aten(names: str) -> frozenset[str]:
    return frozenset(name if "::" in name else f"aten::{name}" for name in names.split())


SHAPE_QUERIES = _aten(
    "size dim numel len is_floating_point is_complex element_size is_same_size prim::dtype "
    "prim::device prim::is_cuda prim::is_cpu prim::is_nested prim::is_quantized prim::is_meta "
    "prim::is_mps prim::is_xpu"
)
"""Operators that a shape, a dtype and being on the CPU answer."""
QUERIES = SHAPE_QUERIES | _aten(
    "stride is_contiguous _shape_as_tensor prim::layout prim::is_sparse prim::is_mkldnn "
    "prim::requires_grad"
)
"""Operators that read a layout and no data."""
VIEWS = _aten(
    "view _unsafe_view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute "
    "transpose t numpy_T mT swapaxes movedim slice select narrow expand expand_as broadcast_to "
    "contiguous to type_as cpu detach alias prim::data chunk unsafe_chunk split unsafe_split "
    "split_with_sizes unbind unfold diagonal view_as_real view_as_complex real imag"
)
"""Operators that may return their first argument's elements as they lie."""
_MAY_ALIAS = VIEWS | _aten("einsum meshgrid broadcast_tensors conj_physical")
_COMPUTING = _aten(
    "linear addmm mm bmm baddbmm matmul mv dot outer bilinear quantized::linear_dynamic "
    "conv1d conv2d conv3d _convolution _convolution_mode convolution conv_transpose1d "
    "conv_transpose2d conv_transpose3d batch_norm instance_norm layer_norm group_norm rms_norm "
    "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell "
    "scaled_dot_product_attention _native_multi_head_attention _transformer_encoder_layer_fwd "
    "max_pool1d max_pool2d max_pool3d max_pool2d_with_indices avg_pool1d avg_pool2d avg_pool3d "
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d "
    "adaptive_max_pool2d upsample_nearest1d upsample_nearest2d upsample_nearest3d "
    "upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d grid_sampler "
    "pixel_shuffle pixel_unshuffle im2col col2im pad constant_pad_nd reflection_pad1d "
    "reflection_pad2d replication_pad1d replication_pad2d embedding softmax log_softmax "
    "relu relu6 leaky_relu prelu elu selu celu gelu silu mish glu hardtanh hardswish hardsigmoid "
    "softplus log_sigmoid threshold rsub floor_divide __and__ __or__ __xor__ __not__ masked_fill "
    "sum mean prod std var max min amax amin argmax argmin any all norm linalg_norm "
    "linalg_vector_norm frobenius_norm logsumexp cumsum cumprod topk sort argsort "
    "cat concat stack hstack vstack repeat tile flip roll tril triu clone copy fill zero "
    "gather scatter scatter_add index_select index index_put index_add cosine_similarity "
    "zeros ones full empty zeros_like ones_like full_like empty_like new_zeros new_ones new_full "
    "new_empty arange linspace eye prim::NumToTensor stft fft_fft fft_ifft fft_rfft fft_irfft "
    "where polar istft tensordot repeat_interleave hann_window hamming_window "
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_bilinear2d_aa "
    "_upsample_bicubic2d_aa"
)
_KEEP_LAYOUT = _aten(
    "batch_norm instance_norm layer_norm group_norm _transformer_encoder_layer_fwd"
)
_ADD_BIAS = _aten("linear conv1d conv2d conv3d _convolution convolution")
_DEPEND_ON_DATA = _aten(
    "lstm.data gru.data rnn_tanh.data rnn_relu.data narrow.Tensor where "
    "repeat_interleave.Tensor repeat_interleave.self_Tensor"
)
_CHECK_VALUES = _aten(
    "__getitem__ select narrow index index_select gather embedding scatter scatter_add index_put "
    "index_add _unwrap_optional Int Float floordiv div remainder divmod floor ceil __range_length "
    "ord chr rindex"
)


class Probe(NamedTuple):
    """For each result its layout, or those of its items, and the arguments that they may view."""

    layouts: list[Layout | list[Layout] | None]
    viewed: frozenset[int]
    is_reshape: bool
    """The result and the first argument are the same elements, both in C order."""
    is_identity: bool
    """The result is the first argument itself."""


def _functional_name(operation: Operation) -> str:
    name = operation.schema.name
    return name.removesuffix("_") if operation.traits.writes == (0,) else name


def _is_listed(operation: Operation, names: frozenset[str]) -> bool:
    is_excluded = operation.is_users or operation.schema.full_name in _DEPEND_ON_DATA
    return not is_excluded and (
        operation.traits.is_pointwise or _functional_name(operation) in names
    )


def keeps_layouts(operation: Operation) -> bool:
    """Whether an operator that writes to a tensor leaves its shape and strides as they are."""
    name = _functional_name(operation)
    if operation.traits.writes != (0,) or name in _MAY_ALIAS:
        return False
    return not name.startswith(("aten::resize", "aten::set", "aten::as_strided", "aten::swap"))


def gives_new_tensors(operation: Operation) -> bool:
    """Whether the results of an operator never share memory with its arguments."""
    has_alias = any(result.alias_sets for result in operation.schema.returns)
    may_alias = has_alias or operation.schema.name in _MAY_ALIAS
    return not may_alias and _is_listed(operation, _COMPUTING)


def may_view(operation: Operation, result: Any, source: Any) -> bool:
    """Whether an array is a view of an argument. An empty view shares no memory, yet is one."""
    if result is source or np.may_share_memory(result, source):
        return True
    return not result.size and not gives_new_tensors(operation)


def can_probe(operation: Operation) -> bool:
    return _is_listed(operation, _COMPUTING) or _is_listed(operation, _MAY_ALIAS)


def checks_values(operation: Operation) -> bool:
    """Whether an operator may fail on an index, a key or data, and not on layouts alone."""
    name = operation.schema.name
    if name in _CHECK_VALUES:
        return not operation.traits.is_pointwise
    return not (operation.kernel.takes_torch or name in QUERIES or can_probe(operation))


def bystanders(operation: Operation, arguments: Sequence[Term]) -> set[Term]:
    """Return the arguments whose layouts can make an operator fail, but not change its result's."""
    name = operation.schema.name
    if name in _KEEP_LAYOUT:
        return set(arguments[1:]) - {arguments[0]}
    return {arguments[2]} - set(arguments[:2]) if name in _ADD_BIAS else set()


def arrays_in(value: Any) -> Iterator[Any]:
    for item in value if isinstance(value, (list, tuple)) else (value,):
        if isinstance(item, np.ndarray) or is_torch_tensor(item):
            yield item


def signature_of(value: Any) -> Any:
    """Return a hashable stand-in for an argument, in which a tensor counts by its layout."""
    if isinstance(value, (list, tuple)):
        return tuple(map(signature_of, value))
    return Layout.of(value) if has_layout(value) else (type(value), value)


def is_small(operation: Operation, arguments: Sequence[Any]) -> bool:
    """Whether a probe is cheap enough for code that a run may never reach."""
    arrays = [array for argument in arguments for array in arrays_in(argument)]
    if arrays:
        return sum(math.prod(it.shape) for it in arrays if not is_frozen(it)) <= _SMALL_ELEMENTS
    return is_cheap(operation, arguments, _SMALL_ELEMENTS)


def probe(operation: Operation, arguments: Sequence[Any]) -> Probe | None:
    """Run an operator on examples. Return None if it fails, or if its data could matter."""
    name = operation.schema.name
    if name == "aten::index" and any(it.itemsize == 1 for it in arrays_in(arguments[1])):
        return None  # a mask
    try:
        returned = operation.kernel.run(*arguments)
    except Exception:
        return None
    results = list(returned) if len(operation.schema.returns) > 1 else [returned]
    present = [result for result in results if result is not None and result is not UNDEFINED]
    arrays = [it for result in present for it in (result if type(result) is list else [result])]
    if not all(map(has_layout, arrays)):
        return None
    layouts = list(map(_layouts_of, results))
    first: Any = arguments[0] if arguments else None
    if any(map(is_torch_tensor, arrays)):  # without strides, a run may view what was copied here
        viewed = frozenset(range(0 if gives_new_tensors(operation) else len(arguments)))
        is_cast = name == "aten::to" and arguments[-1] is None  # no memory format is asked for
        return Probe(layouts, viewed, False, is_cast and returned is first)
    viewed = frozenset(
        at
        for at, argument in enumerate(arguments)
        for source in arrays_in(argument)
        if any(may_view(operation, array, source) for array in arrays)
    )
    starts_alike = (
        name in VIEWS
        and type(returned) is type(first) is np.ndarray
        and viewed == {0}
        and address_of(returned) == address_of(first)
        and (returned.size, returned.dtype) == (first.size, first.dtype)
    )
    is_reshape = starts_alike and returned.flags.c_contiguous and first.flags.c_contiguous
    return Probe(layouts, viewed, is_reshape, returned is first)


def _layouts_of(result: Any) -> Layout | list[Layout] | None:
    if type(result) is list:
        return list(map(Layout.of, result))
    return Layout.of(result) if has_layout(result) else None
