"""Dropout."""

from __future__ import annotations

from staticgraph.ir.dtypes import int32
from staticgraph.ir.value import Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.elementwise import ASSIGN, where
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_float, as_real, as_value
from staticgraph.ops.random import next_key, random_bits
from staticgraph.ops.registry import composite, per_input
from staticgraph.ops.state import TRAIN_MODE

__all__ = ["dropout"]

MASK_BITS = 30


@composite("dropout", gradient=per_input(lambda g, out, x, key, training, p: DROPOUT(g, key, training, p=p)))
def DROPOUT(x: Value, key: Value, training: Value, p: float) -> Value:
    expect(0 <= p <= 1, "a probability from 0 to 1", p)
    kept = as_value(random_bits(key, x.shape, MASK_BITS), int32) >= round(p * 2**MASK_BITS)
    return where(training, where(kept, x * (1 / (1 - p) if p < 1 else 0), 0), x)


@public
def dropout(x: ValueLike, p: float = 0.5, training: bool = True) -> Value:
    """`x` with each element zeroed with probability `p` and the rest scaled by `1 / (1 - p)`.

    It is `x` itself without `training`, and in a test clone.

    >>> hidden = sg.dropout(x, 0.1)
    """
    x, p = as_float(x), as_real(p, "p")
    expect(0 <= p <= 1, "a probability from 0 to 1", p)
    return DROPOUT(x, next_key(), TRAIN_MODE(), p=p) if training and p else ASSIGN(x)
