"""The losses that models also use for scores and distances."""

from __future__ import annotations

from ivalue.passes.builder.handles import Tensor
from ivalue.passes.decompose.operands import along, cast, where, widened
from ivalue.passes.decompose.table import Rule, decomposition
from ivalue.types.dtypes import DType

_NONE, _MEAN = 0, 1


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _loss(name: str, each: Rule) -> None:
    """Register a loss whose arguments are the input, the target, the reduction and options."""
    decomposition(name)(widened(lambda x, y, how, *options: _reduced(each(x, y, *options), how)))


def _huber(x: Tensor, y: Tensor, delta: float) -> Tensor:
    distance = (x - y).abs()
    return where(distance < delta, (x - y).square() * 0.5, (distance - delta * 0.5) * delta)


_loss("mse_loss", lambda x, y: (x - y).square())
_loss("l1_loss", lambda x, y: (x - y).abs())
_loss("huber_loss", _huber)
_loss("smooth_l1_loss", lambda x, y, beta: _huber(x, y, beta) / beta if beta else (x - y).abs())
_loss("kl_div", lambda x, y, is_log: y.exp() * (y - x) if is_log else y.xlogy(y) - y * x)


@decomposition("binary_cross_entropy")
@widened
def binary_cross_entropy(x: Tensor, y: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    losses = (y - 1) * (-x).log1p().clamp_min(-100) - y * x.log().clamp_min(-100)
    return _reduced(losses if weight is None else losses * weight, reduction)


@decomposition("binary_cross_entropy_with_logits")
@widened
def logit_cross_entropy(
    x: Tensor, y: Tensor, weight: Tensor | None, positive: Tensor | None, reduction: int
) -> Tensor:
    losses = (1 - y) * x - x.log_sigmoid() * (1 if positive is None else (positive - 1) * y + 1)
    return _reduced(losses if weight is None else losses * weight, reduction)


def _weighted(
    losses: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Tensor:
    """Reduce losses that have their weights already, leaving out the ignored class."""
    counts = target.ne(ignored)
    losses = where(counts, losses, 0)
    if reduction != _MEAN:
        return _reduced(losses, reduction)
    shares = cast(counts, losses.dtype)
    shares = shares if weight is None else shares * weight.take(where(counts, target, 0))
    return losses.sum() / shares.sum()


@decomposition("nll_loss nll_loss2d nll_loss_nd")
@widened
def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Tensor:
    dim, target = int(x.rank > 1), cast(target, DType.int64)
    target = target if dim else target.reshape([])
    x = x if weight is None else x * along(weight, dim, x.rank)
    picked = x.gather(dim, where(target.ne(ignored), target, 0).unsqueeze(dim)).squeeze([dim])
    return _weighted(-picked, target, weight, reduction, ignored)


@decomposition("cross_entropy_loss")
@widened
def cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    dim = int(x.rank > 1)
    logs, classes = x.log_softmax(dim), x.shape[dim]
    weighted = logs if weight is None else logs * along(weight, dim, x.rank)
    if target.dtype.category == "float":
        chances = target * (1 - smoothing) + smoothing / cast(classes, x.dtype)
        return _reduced(-(weighted * chances).sum([dim]), reduction)
    loss: Tensor = nll_loss(logs, target, weight, reduction, ignored)
    if not smoothing:
        return loss
    spread = _weighted(-weighted.sum([dim]), target, weight, reduction, ignored)
    return loss * (1 - smoothing) + spread * smoothing / classes
