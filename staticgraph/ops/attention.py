"""Attention."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from staticgraph.errors import InvalidTypeError
from staticgraph.ir.dims import broadcast_shapes, may_equal, shapes_may_equal
from staticgraph.ir.dtypes import bool_, is_integer
from staticgraph.ir.graph import Op
from staticgraph.ir.value import Value, ValueLike
from staticgraph.ops.activations import MASKED_SOFTMAX, softmax, softmax_gradient
from staticgraph.ops.apply import public
from staticgraph.ops.axes import AxisRule, Split, over_leading_axes
from staticgraph.ops.creation import arange, diagonal_offsets, ones_like
from staticgraph.ops.dropout import DROPOUT
from staticgraph.ops.elementwise import where
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_real, as_value, promote, result_dtype
from staticgraph.ops.products import MATMUL
from staticgraph.ops.random import next_key
from staticgraph.ops.registry import OpLike, composite
from staticgraph.ops.state import TRAIN_MODE
from staticgraph.ops.views import check_broadcast, spread, sum_to, with_shape

__all__ = ["scaled_dot_product_attention"]


def scale_of(q: Value, scale: Any) -> Any:
    return scale if scale is not None else 1 if q.shape[-1] == 0 else q.shape[-1] ** -0.5


def _check_shapes(q: Value, k: Value, v: Value) -> None:
    fits = min(q.ndim, k.ndim, v.ndim) >= 2
    fits = fits and may_equal(q.shape[-1], k.shape[-1]) and may_equal(k.shape[-2], v.shape[-2])
    expect(fits, "q, k and v of shapes [...,L,E], [...,S,E] and [...,S,V]", q, k, v)


def _product(a: Value, b: Value, attn_mask: Value | None) -> Value:
    """For one query, as in decoding, a sum fuses with the clearing of hidden rows. A matmul would need a copy."""
    if attn_mask is None or a.shape[-2] != 1:
        return MATMUL(a, b)
    return (a.mT * b).sum(-2, keepdims=True)


def _weights(q: Value, k: Value, attn_mask: Value | None, is_causal: bool, scale: Any) -> Value:
    scores = _product(q, k.mT, attn_mask) * scale_of(q, scale)
    if is_causal:
        scores = where(diagonal_offsets(*scores.shape[-2:]) <= 0, scores, -float("inf"))
    if attn_mask is None:
        return softmax(scores)
    check_broadcast(attn_mask.shape, scores.shape)
    scores = where(attn_mask, scores, -float("inf")) if attn_mask.dtype is bool_ else scores + attn_mask
    return MASKED_SOFTMAX(scores, axis=scores.ndim - 1)


def _dropped(x: Value, key: Value | None, training: Value, p: float) -> Value:
    """By a product, so that the NaN of a query stays one even if all its keys are dropped."""
    return x if key is None else x * DROPOUT(ones_like(x), key, training, p=p)


def _gradient_splits(op: Op) -> Iterator[Split]:
    """Along the batch, unless draws depend on an element's place in it, or a gradient is summed over it."""
    q, k, v, attn_mask, key = op.operands[:5]
    if key is None and 3 not in op.attrs["wanted"] and q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        yield from over_leading_axes(2, 2, 2, 2, None, None, 2, 2).splits(op)


@composite("attention_grad", has_many_outputs=True, axes=AxisRule(_gradient_splits))
def _ATTENTION_GRAD(
    q: Value, k: Value, v: Value, attn_mask: Value, key: Value, training: Value, out: Value, g: Value,
    is_causal: bool, dropout_p: float, scale: Any, wanted: tuple[int, ...],
) -> list[Value]:  # fmt: skip
    """The gradients of the operands at the positions `wanted`. Only a kernel that claims this op reads `out`."""
    expect(shapes_may_equal(g.shape, out.shape) and wanted and set(wanted) <= {0, 1, 2, 3}, "a result's cotangent", g)

    def dropped(x: Value) -> Value:
        return _dropped(x, key, training, dropout_p)

    weights, grads = _weights(q, k, attn_mask, is_causal, scale), {}
    if 2 in wanted:
        grads[2] = sum_to(MATMUL(dropped(weights).mT, g), v.shape)
    if wanted != (2,):
        slopes = softmax_gradient(dropped(sum_to(MATMUL(g, v.mT), weights.shape)), weights, -1)
        if 3 in wanted:
            grads[3] = sum_to(slopes, attn_mask.shape)
        slopes = slopes * scale_of(q, scale)
        if 0 in wanted:
            grads[0] = sum_to(MATMUL(slopes, k), q.shape)
        if 1 in wanted:
            grads[1] = sum_to(MATMUL(q.mT, slopes).mT, k.shape)
    return [grads[place] for place in wanted]


def _attention_gradient(op: OpLike, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    places = tuple(place for place, is_wanted in enumerate(wanted) if is_wanted)
    grads = dict(zip(places, _ATTENTION_GRAD(*op.operands, op.outputs[0], *cotangents, **op.attrs, wanted=places)))
    return [grads.get(place) for place in range(len(wanted))]


@composite("scaled_dot_product_attention", gradient=_attention_gradient, axes=over_leading_axes(2, 2, 2, 2))
def _ATTENTION(
    q: Value, k: Value, v: Value, attn_mask: Value, key: Value, training: Value,
    is_causal: bool, dropout_p: float, scale: Any,
) -> Value:  # fmt: skip
    _check_shapes(q, k, v)
    weights = _weights(q, k, attn_mask, is_causal, scale)
    return _product(_dropped(weights, key, training, dropout_p), v, attn_mask)


def _for_each_query_head(x: Value, q: Value) -> Value:
    fits = x.ndim >= 3 and q.ndim >= 3 and x.shape[-3] != 0 and may_equal(q.shape[-3] % x.shape[-3], 0)
    expect(fits, "a number of key and value heads (axis -3) that divides the query's", x, q)
    *batch, heads, length, width = x.shape
    copies = spread(
        with_shape(x, (*batch, heads, 1, length, width)), (*batch, heads, q.shape[-3] // heads, length, width)
    )
    return with_shape(copies, (*batch, q.shape[-3], length, width))


def _without_hidden_rows(q: Value, k: Value, v: Value, attn_mask: Value | None, is_causal: bool) -> list[Value]:
    """The keys and values, with zeros for those that no query may see: a weight of 0 would turn an inf into NaN."""
    _check_shapes(q, k, v)
    rows, queries, keys = [k, v], q.shape[-2], k.shape[-2]
    if is_causal and keys != queries:
        rows = [where(arange(keys)[:, None] < queries, x, 0) for x in rows]
    if attn_mask is not None:
        check_broadcast(attn_mask.shape, (*broadcast_shapes(q.shape[:-2], k.shape[:-2]), queries, keys))
        is_seen = attn_mask if attn_mask.dtype is bool_ else attn_mask != -float("inf")
        is_seen = is_seen.any(-2) if is_seen.ndim > 1 else is_seen
        rows = [where(is_seen[..., None], x, 0) for x in rows]
    return rows


@public
def scaled_dot_product_attention(
    q: ValueLike,
    k: ValueLike,
    v: ValueLike,
    attn_mask: ValueLike | None = None,
    is_causal: bool = False,
    *,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    """`softmax(q @ k.mT * scale + mask) @ v`, where `scale` is by default one over the root of the width.

    A bool mask is true where a query may look, and a float one is added. A query that may look nowhere gives zeros,
    and a key or value that no query may see counts for nothing, even if it is infinite.
    With `enable_gqa`, neighbouring query heads (axis -3) share a key and value head.

    >>> mixed = sg.scaled_dot_product_attention(q, k, v, is_causal=True)
    """
    q, k, v = promote(q, k, v, floating=True)
    if enable_gqa:
        k, v = _for_each_query_head(k, q), _for_each_query_head(v, q)
    if attn_mask is not None:
        dtype = result_dtype(attn_mask)
        if is_integer(dtype):
            raise InvalidTypeError(f"expected a bool or float attn_mask, got {dtype}")
        attn_mask = as_value(attn_mask, bool_ if dtype is bool_ else q.dtype)
    dropout_p, scale = as_real(dropout_p, "dropout_p"), None if scale is None else as_real(scale, "scale")
    randomness = (next_key(), TRAIN_MODE()) if dropout_p else (None, None)
    k, v = _without_hidden_rows(q, k, v, attn_mask, is_causal)
    return _ATTENTION(q, k, v, attn_mask, *randomness, is_causal=bool(is_causal), dropout_p=dropout_p, scale=scale)
