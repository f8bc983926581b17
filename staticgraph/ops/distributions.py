"""Draws from other distributions, made of uniform and normal ones."""

from __future__ import annotations

import numpy as np

from staticgraph.ir.dims import as_shape, as_size, check_shape, is_size
from staticgraph.ir.value import ShapeLike, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.comparisons import isfinite
from staticgraph.ops.elementwise import maximum
from staticgraph.ops.gathering import REQUIRE, gather_axis
from staticgraph.ops.inference import expect
from staticgraph.ops.maths import log
from staticgraph.ops.operands import as_axis, as_float, as_value
from staticgraph.ops.random import randint, uniform
from staticgraph.ops.reductions import max
from staticgraph.ops.sorting import argsort
from staticgraph.ops.statistics import argmax
from staticgraph.ops.views import check_broadcast, move_axis

__all__ = ["categorical", "permutation"]


@public
def categorical(logits: ValueLike, shape: ShapeLike | None = None, axis: int = -1) -> Value:
    """Indices drawn with the probabilities `softmax(logits, axis)`, afresh at each run. A logit of -inf is never drawn.

    There is one for each row of `logits`, or as many as a `shape` that the rows broadcast to.

    >>> token = sg.categorical(logits / temperature)
    """
    logits = move_axis(as_float(logits), axis, -1)
    shape = logits.shape[:-1] if shape is None else check_shape(as_shape(shape))
    check_broadcast(logits.shape[:-1], shape)
    top = max(logits, -1, keepdims=True)
    top = REQUIRE(top, isfinite(top), message="expected logits with no NaN or inf, and one above -inf in each row")
    draws = maximum(uniform((*shape, logits.shape[-1]), dtype=logits.dtype), np.finfo(logits.dtype).tiny)
    return argmax(logits - top - log(-log(draws)), -1)  # the Gumbel-max trick


@public
def permutation(x: ValueLike, axis: int = 0) -> Value:
    """`x` shuffled along an axis, afresh at each run; for a size, the numbers below it in a random order.

    >>> order = sg.permutation(x.shape[0])
    """
    if is_size(x):
        return argsort(randint(0, 2**62, (as_size(x),)))
    x = as_value(x)
    expect(x.ndim > 0, "a size, or a value with at least one axis", x)
    axis = as_axis(axis, x.ndim)
    return gather_axis(x, permutation(x.shape[axis]), axis)
