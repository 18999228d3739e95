"""The record of each operator on tensors that has a kernel, and of the built-ins that need one.

An operator stands here once. Its record also covers its in-place, `out` and `_copy` forms, and an
overload that differs from the rest has one of its own. What torch tags as pointwise needs none.
tests/operators/test_records.py compares each record with what torch and the kernel do.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ivalue.operators import costs, strides
from ivalue.operators.facts import Aliasing, Facts, Reads
from ivalue.types.symbols import qualified

RECORDS: dict[str, Facts] = {}
BUILTIN_RECORDS: dict[str, Facts] = {}
"""For the overloads on numbers, strings and containers, which share names with those on tensors."""


def _add(table: dict[str, Facts], base: Facts, names: str, **changes: Any) -> None:
    facts = replace(base, **changes)
    for name in qualified(names):
        assert name not in table, name
        table[name] = facts


def _record(base: Facts, names: str, **changes: Any) -> None:
    _add(RECORDS, base, names, **changes)


def _builtin(names: str, **changes: Any) -> None:
    _add(BUILTIN_RECORDS, BUILTIN, names, **changes)


_ALIAS = Facts(can_fail=False, is_static=True)
_VIEW = replace(_ALIAS, aliasing=Aliasing.VIEW)
_STATIC = replace(_ALIAS, aliasing=Aliasing.NONE)
_DENSE = replace(_STATIC, strides=strides.contiguous, kernel_strides=strides.in_order)
_USUAL = replace(_DENSE, strides=strides.usual)
_MADE = replace(_STATIC, strides=strides.as_made, kernel_strides=strides.in_order)
_LIKE_INPUT = replace(_DENSE, strides=strides.of_arguments(0))
_IMAGE = replace(_DENSE, strides=strides.memory_format)
_LAYER = replace(_DENSE, kernel_strides=strides.contiguous)
_ELEMENTWISE = replace(
    _STATIC, cost=costs.broadcast, strides=strides.elementwise, kernel_strides=strides.in_order
)
_DYNAMIC = Facts(aliasing=Aliasing.NONE)
_QUERY = replace(_DYNAMIC, can_fail=False)
POINTWISE = replace(_ELEMENTWISE, is_pointwise=True)
BUILTIN = Facts(can_fail=False, cost=costs.linear)

# Built-ins
_builtin("len append device", cost=costs.free)
_builtin("__is__ __isnot__", cost=costs.free, compares_identity=True)
_builtin("select _unwrap_optional Int Float", cost=costs.free, can_fail=True)
_builtin("index floordiv div remainder divmod floor ceil __range_length", can_fail=True)
_builtin("ord chr rindex", can_fail=True)
_builtin("__getitem__", cost=costs.key_length, can_fail=True)
_builtin("_set_item get", cost=costs.key_length)
_builtin("str format percentFormat hash sort sorted", cost=costs.nested)
_builtin("center ljust rjust zfill expandtabs", cost=costs.product)
_builtin("mul __derive_index", cost=costs.repetition)
_builtin("replace", cost=costs.replacing)
_builtin("join", cost=costs.joining)
_builtin("prim:: rangelist", cost=costs.range_list)
_builtin("prim:: TimePoint id", has_effects=True)
_builtin("einsum prim:: VarConcat VarStack", cost=None, can_fail=True)

# These only move items about, so a pass can run their kernels on lists of its own stand-ins.
LIST_OPERATORS = frozenset(
    qualified(
        """len.t len.any __getitem__.t select.t slice.t add.t add_.t mul.left_t list.t copy.t
        append.t insert.t extend.t pop.t reverse.t clear.t _set_item.t Delete.t"""
    )
)

# Queries
_record(
    _QUERY,
    """size dim numel len sym_size sym_numel is_floating_point is_complex element_size is_same_size
    prim:: dtype device is_cuda is_cpu is_nested is_quantized is_meta is_mps is_xpu""",
    reads=Reads.SHAPE,
    cost=costs.free,
)
_record(
    _QUERY,
    "stride is_contiguous _shape_as_tensor prim:: layout is_sparse is_mkldnn requires_grad",
    reads=Reads.LAYOUT,
    cost=costs.free,
)
_record(
    _QUERY,
    """_get_cpu_capability can_cast promote_types result_type get_device is_conj is_neg is_signed
    is_distributed is_inference is_leaf is_pinned retains_grad is_non_overlapping_and_dense
    storage_offset sym_is_contiguous sym_storage_offset sym_stride
    _dimI _dimV _nnz dense_dim sparse_dim is_coalesced
    prim:: is_ipu is_maia is_mtia is_sparse_csr is_vulkan is_xla itemsize name nbytes""",
)
_record(_QUERY, "is_set_to", compares_identity=True)
_record(
    _DYNAMIC,
    "item Int Float Bool IntImplicit FloatImplicit ScalarImplicit q_scale q_zero_point qscheme",
    cost=costs.free,
)
_record(_DYNAMIC, "equal allclose", cost=costs.linear)
_record(
    _DYNAMIC,
    """Complex ComplexImplicit _local_scalar_dense is_nonzero _assert_async _assert_scalar
    _assert_tensor_metadata _is_all_true _is_any_true retain_grad""",
)

# The state of the process
_record(_QUERY, "is_grad_enabled set_grad_enabled", has_effects=True, cost=costs.free)
_record(_QUERY, "is_autocast_enabled is_autocast_cpu_enabled get_autocast_dtype", has_effects=True)
_record(Facts(), "Generator seed manual_seed initial_seed prim:: grad", has_effects=True)
_record(_DYNAMIC, "requires_grad_", cost=costs.free)

# Views, and what may return its argument
_record(
    _VIEW,
    "slice expand expand_as t transpose permute squeeze unsqueeze detach prim:: data",
    cost=costs.free,
)
_record(_VIEW, "select narrow", cost=costs.free, can_fail=True)
_record(_VIEW, "narrow.Tensor", cost=costs.free, can_fail=True, is_static=False)
_record(_VIEW, "view", cost=costs.free, depends_on_strides=True)
_record(_VIEW, "reshape flatten contiguous", cost=costs.linear, depends_on_strides=True)
_record(_VIEW, "_unsafe_view view_as reshape_as ravel", depends_on_strides=True)
_record(_VIEW, "_reshape_from_tensor", depends_on_strides=True, can_fail=True, is_static=False)
_record(_VIEW, "as_strided _reshape_alias", reads_storage=True, can_fail=True, is_static=False)
_record(
    _VIEW,
    "to type_as cpu",
    cost=costs.linear,
    strides=strides.as_made,
    kernel_strides=strides.in_order,
)
_record(
    _VIEW,
    """alias data unflatten numpy_T mT swapaxes swapdims movedim moveaxis broadcast_to unfold
    diagonal linalg_diagonal view_as_real view_as_complex real imag chunk unsafe_chunk split
    unsafe_split split_with_sizes unsafe_split_with_sizes unbind hsplit vsplit dsplit""",
)
_record(_ALIAS, "meshgrid broadcast_tensors atleast_1d atleast_2d atleast_3d")
_record(_ALIAS, "conj_physical positive", cost=costs.broadcast)
_record(_ALIAS, "einsum", strides=strides.einsum)
_record(Facts(), "as_tensor", cost=costs.nested)
_record(Facts(), "dequantize int_repr q_per_channel_scales to_mkldnn", cost=costs.linear)
_record(Facts(), "q_per_channel_zero_points", cost=costs.linear)
_record(
    Facts(),
    """tensor_split resolve_conj resolve_neg lift lift_fresh cuda
    chalf _cast_Byte _cast_Char _cast_Double _cast_Float _cast_Half _cast_Int _cast_Long _cast_Short
    _autocast_to_full_precision _autocast_to_reduced_precision sum_to_size cartesian_prod
    dropout alpha_dropout feature_dropout feature_alpha_dropout native_dropout
    _pack_padded_sequence _pad_packed_sequence _nested_tensor_from_mask to_padded_tensor
    __interpolate __upsample __upsample_bilinear __upsample_nearest
    to_dense to_sparse to_sparse_csc to_sparse_csr coalesce values _values indices _indices
    ccol_indices col_indices crow_indices row_indices sparse_coo_tensor sparse_csc_tensor
    sparse_csr_tensor _sparse_coo_tensor_unsafe _sparse_csc_tensor_unsafe _sparse_csr_tensor_unsafe
    _sparse_sum _sparse_softmax""",
)
_record(Facts(), "conj _conj adjoint mH matrix_H", is_lazy_view=True)
_record(_DYNAMIC, "resize_ resize_as_", resizes=True)

# Creation and copies
_record(_MADE, "zeros ones full rand randn hann_window hamming_window", cost=costs.shape_at(0))
_record(_MADE, "empty", cost=costs.shape_at(0), is_uninitialized=True)
_record(_MADE, "new_zeros new_ones new_full", cost=costs.shape_at(1))
_record(_MADE, "new_empty", cost=costs.shape_at(1), is_uninitialized=True)
_record(_STATIC, "linspace logspace", cost=costs.shape_at(2))
_record(_STATIC, "arange", cost=costs.number_range)
_record(_MADE, "eye", cost=costs.square)
_record(_STATIC, "prim:: NumToTensor", cost=costs.free)
_record(_MADE, "zeros_like ones_like full_like rand_like randn_like clone", cost=costs.linear)
_record(_MADE, "empty_like", cost=costs.linear, is_uninitialized=True)
_record(_LIKE_INPUT, "copy fill zero flip", cost=costs.linear)
_record(_DYNAMIC, "tensor", cost=costs.nested, strides=strides.as_made)
_record(_DYNAMIC, "_empty_affine_quantized", cost=costs.shape_at(0))
_record(_DYNAMIC, "empty_permuted empty_strided new_empty_strided", is_uninitialized=True)
_record(
    _DYNAMIC,
    """_to_copy _lazy_clone _reshape_copy lift_fresh_copy _dim_arange range
    scalar_tensor tril_indices triu_indices
    bartlett_window blackman_window kaiser_window fft_fftfreq fft_rfftfreq
    bernoulli binomial cauchy exponential geometric log_normal multinomial normal normal_functional
    poisson randint randint_like random randperm uniform _sample_dirichlet _standard_gamma
    _no_grad_fill_ _no_grad_zero_ fill_diagonal_""",
)
_record(_DYNAMIC, "_no_grad_normal_ _no_grad_uniform_", has_effects=True)

# Elementwise operators that torch does not tag so, or that differ from the rest
_record(
    _ELEMENTWISE,
    """multiply subtract negative absolute fix __and__ __or__ __xor__ greater greater_equal less
    less_equal not_equal isreal complex polar arccos arccosh arcsin arcsinh arctan arctan2 arctanh
    hardswish special_exp2 special_expit special_expm1 special_log1p special_logit special_round
    special_sinc special_xlogy special_erf special_erfc special_erfinv special_ndtr special_digamma
    special_gammainc special_gammaincc special_gammaln special_i0 special_polygamma special_psi
    true_divide _add_relu where.Scalar where.ScalarOther where.ScalarSelf prim:: abs""",
)
_record(_ELEMENTWISE, "divide floor_divide", can_fail=True)
_record(POINTWISE, "remainder fmod div.Tensor_mode div.Scalar_mode", can_fail=True)
_record(POINTWISE, "rsub", strides=strides.of_arguments(1, 0))
_record(POINTWISE, "where.self")
_record(
    POINTWISE,
    "add sub mul div neg abs relu sigmoid tanh gelu silu elu leaky_relu hardtanh exp sqrt",
    kernel_strides=strides.like_ufunc,
)
_record(POINTWISE, "masked_fill", strides=strides.contiguous)
_record(POINTWISE, "mvlgamma", strides=None, can_fail=True)
_record(_USUAL, "isclose glu")
_record(_LIKE_INPUT, "prelu")
_record(_DENSE, "log_sigmoid")

# Reductions and scans
_record(_DENSE, "sum mean max min any all norm linalg_vector_norm", cost=costs.linear)
_record(POINTWISE, "max.other min.other")
_record(_DENSE, "cumsum tril triu softmax", cost=costs.linear)
_record(
    _DENSE,
    """prod std var std_mean var_mean amax amin aminmax _aminmax argmax argmin nanmean nansum trace
    count_nonzero logsumexp special_logsumexp frobenius_norm cumprod cummax cummin logcumsumexp
    _logcumsumexp log_softmax _softmax _log_softmax _safe_softmax special_softmax
    special_log_softmax topk""",
)
_record(_LIKE_INPUT, "sort argsort msort")
_record(_USUAL, "linalg_norm cosine_similarity")

# Products
_record(_LAYER, "mm mv matmul", cost=costs.product)
_record(_USUAL, "outer", cost=costs.product)
_record(_LAYER, "linear", cost=costs.product, layout_ignores=(2,), saves_result=False)
_record(_LAYER, "addmm bmm baddbmm addmv linalg_matmul")
_record(_DENSE, "dot vdot bilinear tensordot")
_record(_DENSE, "addbmm", resizes=True)
_record(_STATIC, "quantized:: linear_dynamic", kernel_strides=strides.contiguous)

# Joining, padding and indexing
_record(_IMAGE, "cat", cost=costs.linear, kernel_strides=strides.joined)
_record(_USUAL, "stack", cost=costs.linear, kernel_strides=strides.contiguous)
_record(_DENSE, "repeat tile", cost=costs.product)
_record(_IMAGE, "concat concatenate hstack vstack row_stack dstack column_stack")
_record(_IMAGE, "pixel_shuffle pixel_unshuffle channel_shuffle")
_record(_DENSE, "pad constant_pad_nd", strides=strides.padded)
_record(
    _USUAL,
    """reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d roll""",
)
_record(_LIKE_INPUT, "fliplr flipud")
_record(_STATIC, "rot90")
_record(_DENSE, "im2col col2im diag diag_embed diagflat block_diag repeat_interleave.self_int")
_record(_DENSE, "index_select", cost=costs.product, can_fail=True)
_record(_DENSE, "gather embedding scatter scatter_add index_add", can_fail=True)
_record(_LIKE_INPUT, "index_put", can_fail=True)
# Its shape depends on the data of a mask, for which its rule gives none.
_record(_STATIC, "index", can_fail=True)
_record(_DYNAMIC, "as_strided_scatter", reads_storage=True)
_record(
    _DYNAMIC,
    """where repeat_interleave argwhere nonzero nonzero_numpy nonzero_static masked_select take
    take_along_dim _unsafe_index _unsafe_index_put _index_put_impl_ index_copy index_fill put
    index_reduce masked_scatter scatter_reduce select_scatter slice_scatter diagonal_scatter
    segment_reduce _pad_circular pad_sequence combinations native_channel_shuffle one_hot
    _convert_indices_from_coo_to_csr _convert_indices_from_csr_to_coo""",
)

# Layers
_record(
    _LAYER,
    "conv1d conv2d conv3d _convolution convolution",
    strides=strides.convolution,
    layout_ignores=(2,),
    saves_result=False,
)
_record(
    _LAYER,
    "_convolution_mode conv_transpose1d conv_transpose2d",
    strides=strides.convolution,
    saves_result=False,
)
_record(_LAYER, "conv_transpose3d", saves_result=False)
_record(
    _LAYER,
    "batch_norm",
    strides=strides.memory_format,
    layout_ignores=(1, 2, 3, 4),
    saves_result=False,
)
_record(_LAYER, "instance_norm", layout_ignores=(1, 2, 3, 4))
_record(_LAYER, "layer_norm", layout_ignores=(2, 3))
_record(_LAYER, "group_norm", strides=strides.memory_format, layout_ignores=(2, 3))
_record(_LAYER, "_transformer_encoder_layer_fwd", strides=None, layout_ignores=tuple(range(1, 20)))
_record(
    _STATIC,
    "lstm gru rnn_tanh rnn_relu",
    strides=strides.recurrent,
    kernel_strides=strides.recurrent,
)
_record(_DYNAMIC, "lstm.data gru.data rnn_tanh.data rnn_relu.data")
_record(_LAYER, "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
_record(_DENSE, "grid_sampler")
_record(_STATIC, "rms_norm")
_record(_STATIC, "scaled_dot_product_attention", kernel_strides=strides.like_query)
_record(_LAYER, "_native_multi_head_attention", strides=None)
_record(
    _IMAGE,
    """max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices avg_pool2d
    adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa""",
)
_record(
    _USUAL,
    """max_pool1d max_pool1d_with_indices avg_pool1d avg_pool3d adaptive_avg_pool1d
    adaptive_avg_pool3d _adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool3d""",
)
_record(_DYNAMIC, "_weight_norm", cost=costs.linear)
_record(_DYNAMIC, "embedding_renorm_ _no_grad_embedding_renorm_", hidden_writes=(0,))
_record(
    _DYNAMIC,
    """_native_batch_norm_legit _native_batch_norm_legit_no_training native_batch_norm
    native_group_norm native_layer_norm norm_except_dim embedding_bag _embedding_bag
    _embedding_bag_forward_only affine_grid_generator grid_sampler_2d grid_sampler_3d
    _upsample_lanczos2d_aa fractional_max_pool2d fractional_max_pool3d max_unpool2d max_unpool3d
    _nested_tensor_from_mask_left_aligned binary_cross_entropy binary_cross_entropy_with_logits
    cosine_embedding_loss cross_entropy_loss ctc_loss hinge_embedding_loss huber_loss kl_div l1_loss
    margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d
    nll_loss_nd poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
    torchvision:: deform_conv2d nms ps_roi_align ps_roi_pool roi_align roi_pool
    transformers:: grouped_mm_fallback
    prepacked:: conv2d_clamp_run conv2d_transpose_clamp_run linear_clamp_run""",
)

# Fourier transforms, linear algebra and statistics
_record(_STATIC, "istft", can_fail=True)
_record(_STATIC, "stft fft_fft fft_ifft fft_rfft fft_irfft")
_record(
    _DYNAMIC,
    """fft_fft2 fft_fftn fft_fftshift fft_hfft fft_hfft2 fft_hfftn fft_ifft2 fft_ifftn fft_ifftshift
    fft_ihfft fft_ihfft2 fft_ihfftn fft_irfft2 fft_irfftn fft_rfft2 fft_rfftn
    cholesky cholesky_inverse cholesky_solve det inverse logdet slogdet pinverse qr svd lu_solve
    geqrf lu_unpack _lu_with_info matrix_exp matrix_power triangular_solve nuclear_norm vander
    linalg_cholesky linalg_cholesky_ex linalg_cond linalg_eig linalg_eigh linalg_eigvals
    linalg_eigvalsh linalg_lstsq linalg_matrix_rank linalg_pinv linalg_qr linalg_svd linalg_svdvals
    linalg_det linalg_inv linalg_inv_ex linalg_lu linalg_lu_factor linalg_lu_factor_ex
    linalg_lu_solve linalg_matrix_exp linalg_matrix_power linalg_slogdet linalg_solve
    linalg_solve_ex linalg_solve_triangular linalg_tensorinv linalg_tensorsolve linalg_vander
    linalg_matrix_norm linalg_cross linalg_multi_dot linalg_vecdot chain_matmul cross ger inner kron
    addr _grouped_mm _sparse_addmm _sparse_mm cdist _cdist_forward dist pairwise_distance pdist
    renorm corrcoef cov _unique _unique2 unique_consecutive unique_dim unique_dim_consecutive
    bincount histc histogram isin bucketize searchsorted kthvalue median mode nanmedian quantile
    nanquantile cumulative_trapezoid trapezoid trapz diff gradient special_multigammaln""",
)

# Quantization
_RANKS = ("1d", "2d", "3d")
_CONVOLUTIONS = [f"conv{sort}{rank}" for sort in ("", "_transpose") for rank in _RANKS]
_SETTINGS = ("stride", "padding", "output_padding", "dilation", "groups", "transpose")
_record(
    Facts(makes_quantized=True, cost=costs.linear),
    "quantize_per_tensor quantize_per_channel _make_per_tensor_quantized_tensor "
    "_make_per_channel_quantized_tensor",
)
_record(
    _DYNAMIC,
    f"""quantize_per_tensor_dynamic quantized:: add add_relu add_scalar add_scalar_relu mul mul_relu
    mul_scalar mul_scalar_relu cat cat_relu matmul linear linear_relu elu hardswish leaky_relu prelu
    relu6 sigmoid softmax group_norm instance_norm layer_norm {" ".join(_CONVOLUTIONS)}
    {" ".join(f"conv{rank}_relu" for rank in _RANKS)}
    {" ".join(f"batch_norm{rank} batch_norm{rank}_relu" for rank in ("", *_RANKS))}""",
    makes_quantized=True,
)
_record(
    _DYNAMIC,
    """fake_quantize_per_channel_affine fake_quantize_per_tensor_affine _choose_qparams_per_tensor
    fused_moving_avg_obs_fake_quant q_per_channel_axis quantized_gru quantized_lstm
    quantized:: embedding_4bit embedding_bag_4bit embedding_bag_byte embedding_byte
    linear_dynamic_fp16 linear_relu_dynamic linear_relu_dynamic_fp16 quantized_gru_cell_dynamic
    quantized_lstm_cell_dynamic quantized_rnn_relu_cell_dynamic quantized_rnn_tanh_cell_dynamic""",
)
_record(
    Facts(cost=costs.linear),
    f"""prepacked:: conv2d_clamp_prepack conv2d_transpose_clamp_prepack linear_clamp_prepack
    quantized:: linear_prepack linear_prepack_fp16 embedding_bag_prepack conv_prepack
    make_quantized_cell_params make_quantized_cell_params_dynamic make_quantized_cell_params_fp16
    {" ".join(f"{name}_prepack" for name in _CONVOLUTIONS)}""",
)
_record(
    Facts(cost=costs.free),
    f"""quantized:: linear_unpack linear_unpack_fp16 embedding_bag_unpack conv_unpack
    {" ".join(f"{name}_unpack" for name in _CONVOLUTIONS)}
    {" ".join(f"{name}_{it}" for name in _CONVOLUTIONS if "1d" not in name for it in _SETTINGS)}""",
)

# What exported programs call
_record(
    _DYNAMIC,
    """sym_constrain_range sym_constrain_range_for_size _linalg_check_errors _pdist_forward
    _fft_c2c _fft_c2r _fft_r2c _native_batch_norm_legit_functional _batch_norm_with_update
    _batch_norm_with_update_functional _prelu_kernel mkldnn_rnn_layer _trilinear _int_mm
    _weight_int8pack_mm embedding_renorm resize""",
)
_record(
    _STATIC,
    """quantized_decomposed:: quantize_per_tensor quantize_per_channel quantize_per_token
    quantize_per_channel_group dequantize_per_tensor dequantize_per_channel dequantize_per_token
    dequantize_per_channel_group fake_quant_per_channel choose_qparams choose_qparams_symmetric
    choose_qparams_per_token choose_qparams_per_token_asymmetric
    _choose_qparams_per_token_asymmetric_impl convert_element_type""",
    can_fail=True,
)
