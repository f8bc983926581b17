"""The primitives that make, move, reduce and multiply whole arrays."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from staticgraph.executor.xla.rule import Ints, Rule

_MAX_SLICED_WINDOW = 16  # longer windows are gathered


def _ascending(starts: Ints, steps: Ints, sizes: Ints) -> tuple[list[int], list[int], list[int], list[int]]:
    """A region's first and last indices and its steps, from low to high, and the axes where it runs the other way."""
    ends = [start + step * (size - 1) for start, step, size in zip(starts, steps, sizes)]
    flipped = [axis for axis, step in enumerate(steps) if step < 0]
    return list(map(min, starts, ends)), list(map(max, starts, ends)), list(map(abs, steps)), flipped


def _slice(x: Array, starts: Ints, steps: Ints, sizes: Ints) -> Array:
    firsts, lasts, strides, flipped = _ascending(starts, steps, sizes)
    return lax.rev(lax.slice(x, firsts, [last + 1 for last in lasts], strides), flipped)


def _unslice(x: Array, starts: Ints, steps: Ints, shape: Ints) -> Array:
    if not x.size:
        return jnp.zeros(shape, x.dtype)
    firsts, lasts, strides, flipped = _ascending(starts, steps, x.shape)
    padding = [(first, n - 1 - last, stride - 1) for first, last, stride, n in zip(firsts, lasts, strides, shape)]
    return lax.pad(lax.rev(x, flipped), np.zeros((), x.dtype), padding)


def _windows(x: Array, axes: Ints, sizes: Ints, strides: Ints, dilations: Ints) -> Array:
    for axis, size, stride, dilation in zip(axes, sizes, strides, dilations):
        count = (x.shape[axis] - dilation * (size - 1) - 1) // stride + 1
        if (stride, dilation) == (size, 1):  # they tile the axis
            tiles = lax.slice_in_dim(x, 0, count * size, axis=axis)
            x = tiles.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])
        elif size <= _MAX_SLICED_WINDOW:
            span = (count - 1) * stride + 1
            x = jnp.stack(
                [lax.slice_in_dim(x, k * dilation, k * dilation + span, stride, axis) for k in range(size)], axis + 1
            )
        else:
            x = jnp.take(x, jnp.arange(count)[:, None] * stride + jnp.arange(size) * dilation, axis, mode="clip")
        x = jnp.moveaxis(x, axis + 1, -1)
    return x


def _gather(x: Array, *indices: Array) -> Array:
    if not x.size:  # an index was out of range, and the run will fail
        return jnp.zeros(jnp.broadcast_shapes(*(i.shape for i in indices)) + x.shape[len(indices) :], x.dtype)
    return x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _scatter(x: Array, value: Array, *indices: Array, accumulate: bool) -> Array:
    if not value.size:
        return x
    if accumulate:
        return x.at[indices].add(value, mode="promise_in_bounds", wrap_negative_indices=False)
    if not any(index.ndim for index in indices):
        rest = [np.int64(0)] * value.ndim
        return lax.dynamic_update_slice(x, value.reshape((1,) * len(indices) + value.shape), [*indices, *rest])
    # Of the writes to one place the last must win. XLA promises no order, so the others are sent out of range.
    leading, row = x.shape[: len(indices)], x.shape[len(indices) :]
    places = jnp.ravel_multi_index(indices, leading, mode="clip").ravel()
    order = jnp.argsort(places, stable=True)
    places = places[order]
    places = jnp.where(jnp.append(places[:-1] != places[1:], True), places, math.prod(leading))
    return x.reshape(-1, *row).at[places].set(value.reshape(-1, *row)[order], mode="drop").reshape(x.shape)


RULES: dict[str, Rule] = {
    "constant": lambda value: jnp.asarray(value),
    "iota": lambda size: jnp.arange(size, dtype="int64"),
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, axes: x.transpose(axes),
    "broadcast_to": jnp.broadcast_to,
    "slice": _slice,
    "unslice": _unslice,
    "windows": _windows,
    "concat": lambda *parts, axis: lax.concatenate(parts, axis),
    "gather": _gather,
    "scatter": _scatter,
    "barrier": lambda x, after: lax.optimization_barrier((x, after))[0],
    "sum": lambda x, axis, keepdims: x.sum(axis, x.dtype, keepdims=keepdims),
    "prod": lambda x, axis, keepdims: x.prod(axis, x.dtype, keepdims=keepdims),
    "max": jnp.max,
    "min": jnp.min,
    "cumsum": lax.cumsum,
    "cumprod": lax.cumprod,
    "matmul": jnp.matmul,
    "argsort_last": lambda x: jnp.argsort(x, stable=True, dtype="int64"),
}
