"""The composites that XLA has kernels for, on a GPU above all: convolutions and attention."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax, nn

from staticgraph.executor.xla.rule import Claim, Ints
from staticgraph.ir.dtypes import float32
from staticgraph.ir.value import Spec

Pairs = tuple[tuple[int, int], ...]


def _correlate(x: Array, filters: Array, strides: Ints, padding: Sequence[tuple[int, int]], **options: Any) -> Array:
    """[N, *space, in] with filters of [*kernel, in, out] gives [N, *positions, out]: the order that suits a CPU."""
    space = "XYZ"[: x.ndim - 2]
    layouts = (f"N{space}C", f"{space}IO", f"N{space}C")
    return lax.conv_general_dilated(x, filters, strides, padding, dimension_numbers=layouts, **options)


def _convolution(
    x: Array, weight: Array, bias: Array | None, stride: Ints, padding: Pairs, dilation: Ints, groups: int
) -> Array:
    filters = jnp.moveaxis(weight, (0, 1), (-1, -2))
    y = _correlate(jnp.moveaxis(x, 1, -1), filters, stride, padding, rhs_dilation=dilation, feature_group_count=groups)
    return jnp.moveaxis(y if bias is None else y + bias, -1, 1)


def _input_gradient(
    g: Array, weight: Array, size: Ints, stride: Ints, padding: Pairs, dilation: Ints, groups: int
) -> Array:
    """The cotangent, spread out by the stride, correlated with the flipped weight."""
    outputs, inputs, *kernel = weight.shape
    by_group = weight.reshape(groups, outputs // groups, inputs, *kernel).swapaxes(0, 1)
    filters = jnp.moveaxis(by_group.reshape(outputs // groups, groups * inputs, *kernel), (0, 1), (-2, -1))
    margins = [
        (gap * (taps - 1) - before, n + before - (positions - 1) * step - 1)
        for n, positions, taps, step, (before, _), gap in zip(size, g.shape[2:], kernel, stride, padding, dilation)
    ]
    y = _correlate(
        jnp.moveaxis(g, 1, -1), lax.rev(filters, range(len(kernel))), (1,) * len(kernel), margins,
        lhs_dilation=stride, rhs_dilation=dilation, feature_group_count=groups,
    )  # fmt: skip
    return jnp.moveaxis(y, -1, 1)


def _weight_gradient(
    x: Array, g: Array, shape: Ints, stride: Ints, padding: Pairs, dilation: Ints, groups: int
) -> Array:
    """The input correlated with the cotangent, with the batch in the place of the channels."""
    margins = [
        (before, (positions - 1) * step + gap * (taps - 1) + 1 - n - before)
        for n, positions, taps, step, (before, _), gap in zip(
            x.shape[2:], g.shape[2:], shape[2:], stride, padding, dilation
        )
    ]
    space = "XYZ"[: x.ndim - 2]
    filters = lax.conv_general_dilated(
        jnp.moveaxis(x, 1, -1), jnp.moveaxis(g, 1, -1), dilation, margins, rhs_dilation=stride,
        dimension_numbers=(f"C{space}N", f"I{space}O", f"{space}NC"), batch_group_count=groups,
    )  # fmt: skip
    return jnp.moveaxis(filters, (-1, -2), (0, 1))


def _has_elements(operands: Sequence[Spec | None], attrs: Mapping[str, Any]) -> bool:
    return all(x is None or 0 not in x.shape for x in operands)


def _attention(
    q: Array, k: Array, v: Array, *absent: None, is_causal: bool, dropout_p: float, scale: float | None
) -> Array:
    heads_second = (x.swapaxes(1, 2) for x in (q, k, v))
    return nn.dot_product_attention(*heads_second, scale=scale, is_causal=is_causal).swapaxes(1, 2)


def _is_plain_attention(operands: Sequence[Spec | None], attrs: Mapping[str, Any]) -> bool:
    """JAX's takes its softmax in float32, has no dropout, and does not give zeros to a query that is all masked."""
    q, k, v, *others = operands
    assert q is not None and k is not None and v is not None
    is_regular = q.ndim == 4 and k.shape == v.shape and k.shape[:2] == q.shape[:2] and _has_elements(operands, attrs)
    return is_regular and q.dtype is float32 and not any(others)


CLAIMS = {
    **{f"conv{rank}d": Claim(_convolution, _has_elements) for rank in (1, 2, 3)},
    "conv_input_grad": Claim(_input_gradient, _has_elements),
    "conv_weight_grad": Claim(_weight_gradient, _has_elements),
    "scaled_dot_product_attention": Claim(_attention, _is_plain_attention),
}
