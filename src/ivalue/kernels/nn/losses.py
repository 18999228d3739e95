"""Loss functions, for models that score as well as predict."""

from __future__ import annotations

from math import pi
from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.math.norms import pairwise_distance
from ivalue.kernels.nn.activations import log_sigmoid
from ivalue.kernels.nn.embeddings import embedding, one_hot
from ivalue.kernels.nn.softmax import log_softmax
from ivalue.kernels.support.casting import cast, in_opmath, widen
from ivalue.kernels.support.checks import (
    require,
    require_kind,
    require_rank,
    require_same_dtype,
    require_shape,
)
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import INT64, Dtype, floating, real_dtype, result_type
from ivalue.tensors.bridge import Array

_NONE, _MEAN, _SUM = range(3)


def _reduce(losses: Any, reduction: int, dtype: Dtype, count: Any = None) -> Array:
    require(reduction in (_NONE, _MEAN, _SUM), f"there is no reduction {reduction}")
    if reduction != _NONE:
        count = np.size(losses) if count is None else count
        losses = np.sum(losses) / (count if reduction == _MEAN else 1)
    return cast(losses, dtype)


def _operands(*tensors: Array, kinds: str = "f") -> tuple[Dtype, list[Array]]:
    """Return the loss's dtype, and the tensors in the dtype that it is computed in."""
    dtype = result_type(*tensors)
    require_kind(dtype, kinds)
    return real_dtype(dtype), [widen(cast(x, dtype)) for x in tensors]


@kernel("aten::mse_loss")
def mse_loss(x: Array, target: Array, reduction: int) -> Array:
    dtype, (x, target) = _operands(x, target)
    return _reduce(np.square(x - target), reduction, dtype)


@kernel("aten::l1_loss")
def l1_loss(x: Array, target: Array, reduction: int) -> Array:
    dtype, (x, target) = _operands(x, target, kinds="fc" if reduction == _MEAN else "ifc")
    return _reduce(abs(x - target), reduction, dtype)


def _huber(errors: Array, width: float) -> Array:
    return np.where(errors < width, errors * errors / 2, width * (errors - width / 2))


@kernel("aten::smooth_l1_loss")
def smooth_l1_loss(x: Array, target: Array, reduction: int, beta: float) -> Array:
    require(beta >= 0, f"expected no negative beta, got {beta}")
    dtype, (x, target) = _operands(x, target)
    errors = abs(x - target)
    return _reduce(_huber(errors, beta) / beta if beta else errors, reduction, dtype)


@kernel("aten::huber_loss")
def huber_loss(x: Array, target: Array, reduction: int, delta: float) -> Array:
    require(delta > 0, f"expected a delta above zero, got {delta}")
    dtype, (x, target) = _operands(x, target)
    return _reduce(_huber(abs(x - target), delta), reduction, dtype)


@kernel("aten::binary_cross_entropy")
def binary_cross_entropy(x: Array, target: Array, weight: Array | None, reduction: int) -> Array:
    require_same_dtype(x, target)
    require_shape(target, "a target", x.shape)
    dtype, (x, target) = _operands(x, target)
    for values in x, target:
        require(((values >= 0) & (values <= 1)).all(), "expected values from 0 to 1")
    losses = (target - 1) * np.maximum(np.log1p(-x), -100) - target * np.maximum(np.log(x), -100)
    return _reduce(losses if weight is None else losses * widen(weight), reduction, dtype)


@kernel("aten::binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: Array, target: Array, weight: Array | None, positive_weight: Array | None, reduction: int
) -> Array:
    dtype, (x, target) = _operands(x, target)
    emphasis = 1 if positive_weight is None else (widen(positive_weight) - 1) * target + 1
    losses = (1 - target) * x - log_sigmoid(x) * emphasis
    return _reduce(losses if weight is None else losses * widen(weight), reduction, dtype)


@kernel("aten::kl_div")
def kl_div(x: Array, target: Array, reduction: int, log_target: bool) -> Array:
    dtype, (x, target) = _operands(x, target)
    if log_target:
        return _reduce(np.exp(target) * (target - x), reduction, dtype)
    return _reduce(np.where(target == 0, 0, target * np.log(target)) - target * x, reduction, dtype)


@kernel("aten::soft_margin_loss")
def soft_margin_loss(x: Array, target: Array, reduction: int) -> Array:
    dtype, (x, target) = _operands(x, target)
    return _reduce(np.log1p(np.exp(-x * target)), reduction, dtype)


@kernel("aten::poisson_nll_loss")
def poisson_nll_loss(
    x: Array, target: Array, log_input: bool, full: bool, eps: float, reduction: int
) -> Array:
    dtype, (x, target) = _operands(cast(x, floating(x.dtype)), target)
    losses = np.exp(x) - target * x if log_input else x - target * np.log(x + eps)
    if full:
        stirling = target * np.log(target) - target + np.log(2 * pi * target) / 2
        losses = losses + np.where(target > 1, stirling, 0)
    return _reduce(losses, reduction, dtype)


@kernel("aten::margin_ranking_loss")
def margin_ranking_loss(
    first: Array, second: Array, target: Array, margin: float, reduction: int
) -> Array:
    require(first.ndim == second.ndim == target.ndim, "expected tensors of one rank")
    dtype, (first, second, target) = _operands(first, second, target, kinds="if")
    return _reduce(np.maximum(margin - target * (first - second), 0), reduction, floating(dtype))


@kernel("aten::hinge_embedding_loss")
def hinge_embedding_loss(x: Array, target: Array, margin: float, reduction: int) -> Array:
    dtype, (x,) = _operands(x)
    losses = np.where(target != 1, np.maximum(margin - x, 0), 0) + np.where(target != -1, x, 0)
    return _reduce(losses, reduction, dtype)


@kernel("aten::cosine_embedding_loss")
def cosine_embedding_loss(
    first: Array, second: Array, target: Array, margin: float, reduction: int
) -> Array:
    require_rank(target, "a target", 0, 1)
    require(first.ndim == second.ndim == target.ndim + 1, "expected one target for each row")
    dtype, (first, second) = _operands(cast(first, floating(first.dtype)), second)
    squares = (np.vecdot(first, first) + 1e-12) * (np.vecdot(second, second) + 1e-12)
    cosines = np.vecdot(first, second) / np.sqrt(squares)
    apart = np.where(target == -1, np.maximum(cosines - margin, 0), 0)
    return _reduce(np.where(target == 1, 1 - cosines, apart), reduction, dtype)


@kernel("aten::triplet_margin_loss")
@in_opmath
def triplet_margin_loss(
    anchor: Array,
    positive: Array,
    negative: Array,
    margin: float,
    order: float,
    eps: float,
    swap: bool,
    reduction: int,
) -> Array:
    require(anchor.ndim == positive.ndim == negative.ndim, "expected tensors of one rank")
    near, far = (pairwise_distance(anchor, x, order, eps, False) for x in (positive, negative))
    if swap:
        far = np.minimum(far, pairwise_distance(positive, negative, order, eps, False))
    return _reduce(np.maximum(margin + near - far, 0), reduction, near.dtype)


def _classes_last(x: Array, weight: Array | None) -> tuple[Array, Array]:
    """Return the scores with the classes as their last dimension, and each class's weight."""
    require_kind(x.dtype, "f")
    require_same_dtype(x, weight)
    require(x.ndim, "expected scores of at least one dimension")
    scores = np.moveaxis(x, min(x.ndim - 1, 1), -1)
    require_shape(weight, "a weight", scores.shape[-1:])
    return scores, np.ones(scores.shape[-1], x.dtype) if weight is None else weight


@kernel("aten::nll_loss", "aten::nll_loss2d", "aten::nll_loss_nd")
@in_opmath
def nll_loss(
    x: Array,
    target: Array,
    weight: Array | None,
    reduction: int,
    ignored: int,
    smoothing: float = 0,
) -> Array:
    scores, weights = _classes_last(x, weight)
    require(target.dtype in (INT64, np.uint8), f"expected a target of int64, got {target.dtype}")
    target = target.reshape(()) if x.ndim == 1 and target.size == 1 else target
    require_shape(target, "a target", scores.shape[:-1])
    counts = target.astype(INT64) != ignored
    classes = np.where(counts, target, 0)
    if ((classes < 0) | (classes >= len(weights))).any():
        raise OperatorError(f"a target is outside the {len(weights)} classes")
    emphasis = weights[classes] * counts
    losses = -np.take_along_axis(scores, classes[..., None], -1)[..., 0] * emphasis
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing / len(weights) * (scores @ weights)
    return _reduce(np.where(counts, losses, 0), reduction, x.dtype, emphasis.sum())


@kernel("aten::cross_entropy_loss")
@in_opmath
def cross_entropy(
    x: Array, target: Array, weight: Array | None, reduction: int, ignored: int, smoothing: float
) -> Array:
    require(0 <= smoothing <= 1, f"expected label_smoothing from 0 to 1, got {smoothing}")
    logarithms = log_softmax(x, min(x.ndim - 1, 1))
    if target.shape != x.shape:
        return nll_loss(logarithms, target, weight, reduction, ignored, smoothing)
    require(ignored < 0, "ignore_index needs a target of classes, not of probabilities")
    (scores, weights), (shares, _) = _classes_last(logarithms, weight), _classes_last(target, None)
    shares = shares * (1 - smoothing) + smoothing / len(weights)
    return _reduce(-(scores * shares) @ weights, reduction, result_type(x, target))


@kernel("aten::multi_margin_loss")
@in_opmath
def multi_margin_loss(
    x: Array, target: Array, power: Any, margin: Any, weight: Array | None, reduction: int
) -> Array:
    require(power in (1, 2), f"expected p of 1 or 2, got {power}")
    require(x.ndim <= 2 and target.ndim <= 1, "expected rows of scores and a class for each")
    scores, weights = _classes_last(np.atleast_2d(x), None if weight is None else weight.ravel())
    classes = np.atleast_1d(target)
    require_shape(classes, "a target", scores.shape[:1])
    is_right = one_hot(classes, len(weights)).astype(bool)
    shortfalls = np.maximum(margin - scores[is_right][:, None] + scores, 0) ** power
    losses = np.where(is_right, 0, shortfalls).mean(1) * weights[classes]
    return _reduce(losses.reshape(target.shape), reduction, x.dtype)


@kernel("aten::multilabel_margin_loss")
@in_opmath
def multilabel_margin_loss(x: Array, target: Array, reduction: int) -> Array:
    """Each row of `target` lists its classes, up to the first -1."""
    require_kind(x.dtype, "f")
    require(x.ndim <= 2 and target.dtype == INT64, "expected rows of scores and int64 classes")
    scores, classes = np.atleast_2d(x), np.atleast_2d(target)
    require_shape(classes, "a target", scores.shape)
    is_listed = np.logical_and.accumulate(classes != -1, 1)
    listings = (one_hot(classes * is_listed, scores.shape[1]) * is_listed[..., None]).sum(1)
    shortfalls = np.maximum(1 - scores[:, :, None] + scores[:, None], 0) * (listings == 0)[:, None]
    losses = (shortfalls.sum(2) * listings).mean(1)
    return _reduce(losses.reshape(x.shape[:-1]), reduction, x.dtype)


def _alignment_cost(logarithms: Array, labels: Array, blank: int) -> Any:
    """Return minus the log-probability of all paths through the steps that spell `labels`."""
    path = np.full(2 * len(labels) + 1, blank)
    path[1::2] = labels
    may_skip = np.where(path != np.roll(path, 2), 0, -np.inf)
    reached = np.full(len(path) + 2, -np.inf)
    reached[2] = 0
    for step in embedding(logarithms.T, path).T:
        arriving = np.logaddexp(reached[1:-1], reached[:-2] + may_skip)
        reached[2:] = np.logaddexp(reached[2:], arriving) + step
    return -np.logaddexp(*reached[-2:])


@kernel("aten::ctc_loss.IntList", "aten::ctc_loss.Tensor")
def ctc_loss(
    x: Array,
    targets: Array,
    steps: Any,
    lengths: Any,
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Array:
    require_kind(x.dtype, "f")
    require_rank(x, "log-probabilities", 2, 3)
    sequences = x[None] if x.ndim == 2 else x.swapaxes(0, 1)
    steps, lengths = np.ravel(steps), np.ravel(lengths)
    rows = targets if targets.ndim == 2 else np.split(targets, lengths.cumsum()[:-1])
    costs = np.empty(len(sequences))
    for at, (sequence, row, count, length) in enumerate(
        zip(sequences, rows, steps, lengths, strict=True)
    ):
        require(0 <= count <= len(x) and 0 <= length <= len(row), "a length is out of range")
        costs[at] = _alignment_cost(widen(sequence[:count]), row[:length], blank)
    if zero_infinity:
        costs[costs == np.inf] = 0
    if reduction == _MEAN:
        costs /= np.maximum(lengths, 1)
    return _reduce(costs.reshape(x.shape[1:-1]), reduction, x.dtype)
