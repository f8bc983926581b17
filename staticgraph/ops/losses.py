"""Losses, as `torch.nn.functional` defines them. `reduction` is "mean", "sum" or "none".

What is ignored, weighted by zero or masked afterwards gives nothing to a loss or its gradients, even if it is infinite.
"""

from __future__ import annotations

from typing import Any

from staticgraph.errors import InvalidTypeError, warn
from staticgraph.ir.dims import Dim, broadcast_shapes, format_shape, shapes_may_equal
from staticgraph.ir.dtypes import int64, is_bool, is_float
from staticgraph.ir.value import Value, ValueLike
from staticgraph.ops.activations import log_softmax, softmax
from staticgraph.ops.apply import public
from staticgraph.ops.elementwise import square, stop_gradient, where
from staticgraph.ops.indexing import is_class
from staticgraph.ops.inference import expect
from staticgraph.ops.masking import MASKED_ABS, MASKED_SQUARE, masked, weigh, weighted
from staticgraph.ops.maths import SOFTPLUS, exp, log
from staticgraph.ops.moments import MEAN_SQUARE
from staticgraph.ops.operands import as_choice, as_int, as_real, as_value, promote, result_dtype
from staticgraph.ops.reductions import max_or_zero, mean, sum
from staticgraph.ops.registry import composite, per_input
from staticgraph.ops.views import spread, with_last_axis, with_shape

__all__ = ["binary_cross_entropy_with_logits", "cross_entropy", "huber_loss", "l1_loss", "mse_loss"]


def _as_reduction(reduction: Any) -> str:
    return as_choice(reduction, ("mean", "sum", "none"), "reduction")


def reduced(losses: Value, reduction: str) -> Value:
    return losses if _as_reduction(reduction) == "none" else sum(losses) if reduction == "sum" else mean(losses)


def _class_loss_grad_value(g: Value, logits: Value, chosen: Value) -> Value:
    """With one test for a row, where `weigh` has one for each class too."""
    g = with_last_axis(g)
    return where(g == 0, 0, (softmax(logits) - as_value(chosen, logits.dtype)) * g + 0.0)


@composite("class_loss_grad", value_body=_class_loss_grad_value)
def _CLASS_LOSS_GRAD(g: Value, logits: Value, chosen: Value) -> Value:
    return weigh(softmax(logits) - as_value(chosen, logits.dtype), with_last_axis(g))


@composite("class_loss", gradient=per_input(lambda g, out, logits, chosen: _CLASS_LOSS_GRAD(g, logits, chosen)))
def _CLASS_LOSS(logits: Value, chosen: Value) -> Value:
    """Minus the log-probability of the one chosen class in each row. With no gather, a row is one fused loop."""
    top = stop_gradient(max_or_zero(logits, -1, keepdims=True))
    margin = sum(where(chosen, logits, 0), -1) - with_shape(top, logits.shape[:-1])  # shifted logits would be stored
    return log(sum(exp(logits - top), -1)) - margin


@composite("cross_entropy")
def _CROSS_ENTROPY(
    logits: Value, labels: Value, weight: Value, ignore_index: int, label_smoothing: float, reduction: str
) -> Value:
    expect(logits.ndim > 0, "logits with the classes on their last axis", logits)
    expect(0 <= label_smoothing <= 1, "a label_smoothing from 0 to 1", label_smoothing)
    classes, is_soft = logits.shape[-1], is_float(labels.dtype)
    expect(weight is None or shapes_may_equal(weight.shape, (classes,)), f"a weight of shape [{classes}]", weight)
    rows, whole = format_shape(logits.shape[:-1]), format_shape(logits.shape)
    fits = shapes_may_equal(labels.shape, logits.shape if is_soft else logits.shape[:-1])
    expect(fits, f"integer labels of shape {rows} or probabilities of shape {whole}", labels)

    def by_class(x: Value) -> Value:
        return x if weight is None else weighted(x, weight)

    if is_soft:
        if label_smoothing:
            labels = labels * (1 - label_smoothing) + label_smoothing / as_value(classes, labels.dtype)
        return reduced(-sum(weighted(log_softmax(logits), by_class(labels)), -1), reduction)
    labels = as_value(labels, int64)
    counts = labels != ignore_index
    chosen = is_class(where(counts, labels, 0), classes)
    losses, shares = _CLASS_LOSS(logits, chosen), as_value(counts, logits.dtype)
    if weight is not None:
        shares = where(counts, sum(where(chosen, weight, 0), -1), 0)
        losses = weighted(losses, shares)
    if label_smoothing:
        smoothed = mean(by_class(log_softmax(logits)), -1) * -label_smoothing
        losses = losses * (1 - label_smoothing) + smoothed if label_smoothing < 1 else smoothed
    losses = where(counts, losses, 0)
    return sum(losses) / sum(shares) if reduction == "mean" else reduced(losses, reduction)


@public
def cross_entropy(
    logits: ValueLike,
    labels: ValueLike,
    weight: ValueLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Value:
    """The negative log-likelihood of the labels under `softmax(logits)`, with the classes on the last axis.

    `labels` holds one class for each row, or probabilities in the shape of `logits`. Rows labelled `ignore_index`
    count for nothing, also in the mean. `weight` has one factor for each class.

    >>> loss = sg.cross_entropy(net(x), y, label_smoothing=0.1)
    """
    if is_bool(result_dtype(labels)):
        raise InvalidTypeError("expected integer labels or float probabilities, got bool")
    if is_float(result_dtype(labels)):
        logits, labels, weight = promote(logits, labels, optional=(weight,), floating=True)
    else:
        (logits, weight), labels = promote(logits, optional=(weight,), floating=True), as_value(labels)
        if labels.ndim == logits.ndim and labels.shape[-1:] == (1,):  # a column of labels
            labels = with_shape(labels, labels.shape[:-1])
    return _CROSS_ENTROPY(
        logits, labels, weight, ignore_index=as_int(ignore_index, "ignore_index"),
        label_smoothing=as_real(label_smoothing, "label_smoothing"), reduction=_as_reduction(reduction),
    )  # fmt: skip


def _pair(input: ValueLike, target: ValueLike) -> list[Value]:
    pair = promote(input, target, floating=True)
    shape = broadcast_shapes(*(x.shape for x in pair))
    padded = [(1,) * (len(shape) - x.ndim) + x.shape for x in pair]
    if all(any(n == 1 and (isinstance(m, Dim) or m > 1) for n, m in zip(own, shape)) for own in padded):
        shapes = " and ".join(format_shape(x.shape) for x in pair)
        warn(f"the loss broadcasts {shapes} to {format_shape(shape)}, so it compares every input with every target")
    return pair


@composite("mse_loss")
def _MSE_LOSS(x: Value, target: Value, reduction: str) -> Value:
    error = x - target
    if reduction == "mean":  # it may fit where a square does not
        return with_shape(MEAN_SQUARE(error, axis=tuple(range(error.ndim))), ())
    return reduced(MASKED_SQUARE(error), reduction)


_L1_LOSS = composite("l1_loss")(lambda x, target, reduction: reduced(MASKED_ABS(x - target), reduction))


@public
def mse_loss(input: ValueLike, target: ValueLike, reduction: str = "mean") -> Value:
    """The squared difference.

    >>> loss = sg.mse_loss(predicted, targets)
    """
    return _MSE_LOSS(*_pair(input, target), reduction=_as_reduction(reduction))


@public
def l1_loss(input: ValueLike, target: ValueLike, reduction: str = "mean") -> Value:
    """The absolute difference."""
    return _L1_LOSS(*_pair(input, target), reduction=_as_reduction(reduction))


@composite("huber_loss")
def _HUBER_LOSS(x: Value, target: Value, reduction: str, delta: float) -> Value:
    expect(delta > 0, "a positive delta", delta)
    error = x - target
    size = MASKED_ABS(error)
    is_near = size < delta
    return reduced(where(is_near, 0.5 * square(where(is_near, error, 0)), delta * (size - 0.5 * delta)), reduction)


@public
def huber_loss(input: ValueLike, target: ValueLike, reduction: str = "mean", delta: float = 1.0) -> Value:
    """Half the squared difference up to `delta`, continued linearly beyond.

    >>> loss = sg.huber_loss(predicted, targets, delta=0.5)
    """
    return _HUBER_LOSS(*_pair(input, target), reduction=_as_reduction(reduction), delta=as_real(delta, "delta"))


@composite("binary_cross_entropy_with_logits")
def _BINARY_CROSS_ENTROPY(logits: Value, target: Value, weight: Value, pos_weight: Value, reduction: str) -> Value:
    expect(shapes_may_equal(logits.shape, target.shape), f"a target of shape {format_shape(logits.shape)}", target)
    if weight is not None:
        weight = spread(weight, broadcast_shapes(logits.shape, target.shape))
        logits = masked(logits, weight)
    positive = target if pos_weight is None else weighted(target, spread(pos_weight, target.shape))
    losses = weighted(SOFTPLUS(-logits), positive) + weighted(SOFTPLUS(logits), 1 - target)
    return reduced(losses if weight is None else weighted(losses, weight), reduction)


@public
def binary_cross_entropy_with_logits(
    input: ValueLike,
    target: ValueLike,
    weight: ValueLike | None = None,
    reduction: str = "mean",
    pos_weight: ValueLike | None = None,
) -> Value:
    """The cross-entropy between `target` and `sigmoid(input)`. `pos_weight` scales the positive part only.

    >>> loss = sg.binary_cross_entropy_with_logits(logits, targets, pos_weight=3.0)
    """
    operands = promote(input, target, optional=(weight, pos_weight), floating=True)
    return _BINARY_CROSS_ENTROPY(*operands, reduction=_as_reduction(reduction))
