"""Normalisation, attention, recurrent layers, bags of embeddings and losses."""

from __future__ import annotations

from ivalue.operators.abstract import Abstract
from ivalue.operators.rules.call import Call, Shape, Tensor
from ivalue.operators.rules.pointwise import broadcast_all, promote_all
from ivalue.operators.rules.table import (
    BOOL,
    DtypeRule,
    Rule,
    ShapeRule,
    asked_or,
    broadcast_of,
    broadcast_shapes,
    floating,
    promoted,
    real,
    replaced,
    rule,
    same_dtype,
    same_shape,
    several,
    shape_of,
    shared_dtype,
    tensor,
)
from ivalue.types import model
from ivalue.types.dtypes import DType
from ivalue.types.sizes import unknown


def _parameter_dtype(call: Call) -> DType:
    """Statistics have the dtype of the parameters, which may be wider than the input."""
    keys = ("weight", "bias", "running_mean", "running_var", "input")
    return call.tensor(next(key for key in keys if call.has(key))).dtype


def _with_statistics(shape: ShapeRule) -> Rule:
    return several(tensor(), *[tensor(shape, _parameter_dtype)] * 2)


def _layer_statistics(call: Call) -> Shape:
    count = len(call.size("normalized_shape"))
    return [*call.shape[:-count], *[1] * count]


def _softmax_dtype(call: Call) -> DType:
    return DType.float32 if call.get("half_to_float") else asked_or(same_dtype)(call)


def _halved(call: Call) -> Shape:
    return replaced(call.shape, call.dim(), call.shape[call.dim()] // 2)


rule(
    """batch_norm group_norm instance_norm layer_norm rms_norm prelu
    dropout alpha_dropout feature_dropout feature_alpha_dropout""",
    tensor(),
)
rule("_weight_norm _prelu_kernel", tensor(broadcast_all, shared_dtype))
rule("native_dropout", several(tensor(), tensor(dtype=BOOL)))
rule("native_layer_norm", _with_statistics(_layer_statistics))
rule("native_group_norm", _with_statistics(lambda call: [call.size("N"), call.size("group")]))
rule(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training",
    _with_statistics(lambda call: [call.shape[1] if call.get("training") else 0]),
)
rule(
    "softmax log_softmax _softmax _log_softmax _safe_softmax special_softmax special_log_softmax",
    tensor(dtype=_softmax_dtype),
)
rule("glu", tensor(_halved))


def _attended(call: Call) -> Shape:
    query, key, value = (call.tensor(at).shape for at in range(3))
    if call.get("enable_gqa"):
        key, value = ([*it[:-3], 1, *it[-2:]] for it in (key, value))
    return [*broadcast_shapes(query[:-2], key[:-2], value[:-2]), query[-2], value[-1]]


rule("scaled_dot_product_attention", tensor(_attended))
rule("_transformer_encoder_layer_fwd", tensor())


def _states(call: Call) -> list[Tensor]:
    return call.tensors("hx") if "lstm" in call.schema.name else [call.tensor("hx")]


def _state(at: int) -> Rule:
    return tensor(lambda call: _states(call)[at].shape)


def _sequence(call: Call) -> Shape:
    hidden = _states(call)[0].known_shape
    width = unknown() if hidden is None else hidden[-1] * (1 + call["bidirectional"])
    return [*call.shape[:-1], width]


rule("gru rnn_tanh rnn_relu quantized_gru", several(tensor(_sequence), _state(0)))
rule("lstm quantized_lstm", several(tensor(_sequence), _state(0), _state(1)))
rule(
    """gru_cell rnn_tanh_cell rnn_relu_cell quantized:: quantized_gru_cell_dynamic
    quantized_rnn_relu_cell_dynamic quantized_rnn_tanh_cell_dynamic""",
    _state(0),
)
rule("lstm_cell quantized:: quantized_lstm_cell_dynamic", several(_state(0), _state(1)))


def _bags(call: Call) -> Shape:
    return [call.tensor("offsets").shape[0] - call["include_last_offset"], call.shape[1]]


def _any_tensor(call: Call) -> Abstract:
    """For a by-product whose shape varies with the way that torch takes."""
    return model.TENSOR


rule(
    "embedding_bag _embedding_bag _embedding_bag_forward_only",
    several(tensor(_bags), *[_any_tensor] * 3),
)
rule("_native_multi_head_attention", several(tensor(), _any_tensor))


def _loss(shape: ShapeRule, dtype: DtypeRule = same_dtype) -> Rule:
    return tensor(lambda call: () if call["reduction"] else shape(call), dtype)


def _by_class(call: Call) -> DType:
    return call.dtype if call.tensor("target").dtype.category == "int" else shared_dtype(call)


def _without_classes(call: Call) -> Shape:
    return replaced(call.shape, min(call.rank - 1, 1))


rule(
    "binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss",
    _loss(same_shape, shared_dtype),
)
rule(
    "huber_loss kl_div mse_loss smooth_l1_loss poisson_nll_loss",
    _loss(broadcast_of(0, 1), floating(promoted(0, 1))),
)
rule("l1_loss", _loss(broadcast_all, real(promote_all)))
rule("margin_ranking_loss", _loss(broadcast_all, floating(promote_all)))
rule("hinge_embedding_loss", _loss(broadcast_all, floating(same_dtype)))
rule("nll_loss nll_loss2d nll_loss_nd cross_entropy_loss", _loss(_without_classes, _by_class))
rule(
    "triplet_margin_loss", _loss(lambda call: broadcast_all(call)[:-1], real(floating(promote_all)))
)
rule("multi_margin_loss", _loss(shape_of("target")))
rule("multilabel_margin_loss", _loss(lambda call: call.shape[:-1]))
rule("ctc_loss", _loss(lambda call: call.shape[1:-1]))
