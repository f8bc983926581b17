"""Convolutions, with PyTorch's layouts outside and the channels last inside.

A convolution, its input's gradient and its weight's gradient are three faces of one trilinear form, so each one's
gradients are the other two.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from staticgraph.ir import dims
from staticgraph.ir.dims import Dim, Shape, as_shape, is_static, may_equal, shapes_may_equal
from staticgraph.ir.value import Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.axes import BATCH_FIRST
from staticgraph.ops.channels_last import CONVOLUTION, INPUT_GRADIENT, WEIGHT_GRADIENT, check_rank
from staticgraph.ops.gathering import require_positive
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_choice, as_int, promote
from staticgraph.ops.reductions import sum
from staticgraph.ops.registry import OpDef, OpLike, composite, per_input
from staticgraph.ops.shapes import pad, pad_with_zeros
from staticgraph.ops.views import move_axis, with_shape

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose2d"]

Padding = int | Sequence[int] | Sequence[Sequence[int]] | str
SPATIAL_AXES = {1: "length", 2: "height,width", 3: "depth,height,width"}
# Each padding mode of a convolution, and what `pad` calls it.
PADDING_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def per_axis(value: Any, count: int, what: str, least: int = 1) -> tuple[int, ...]:
    """One int for each spatial axis, from one int or a sequence."""
    numbers = as_shape(value)
    fits = len(numbers) in (1, count) and is_static(numbers) and min(numbers) >= least
    expect(fits, f"an int of at least {least}, or {count} of them, for {what}", value)
    return numbers * count if len(numbers) == 1 else numbers


def batched(function: Callable[[Any], Any], x: Value, rank: int) -> Value:
    """`function` of an input with `rank` spatial axes, which may lack its batch axis."""
    expect(x.ndim in (rank + 1, rank + 2), f"an input of shape [batch,channels,{SPATIAL_AXES[rank]}]", x)
    if x.ndim == rank + 2:
        return function(x)
    y = function(with_shape(x, (1, *x.shape)))
    return with_shape(y, y.shape[1:])


def check_room(x: Value, kernel: Shape, padding: Shape, dilation: Shape) -> None:
    """Each spatial axis, with its (before, after) padding, holds at least one window."""
    for size, taps, (before, after), gap in zip(x.shape[2:], kernel, padding, dilation, strict=True):
        room = before + size + after - gap * (taps - 1)
        fits = size != 0 and (isinstance(room, Dim) or room > 0)
        expect(fits, f"an input that, once padded, holds a kernel of {kernel} with dilation {dilation}", x)


def _check_weight(weight: Value, rank: int, groups: int) -> None:
    kernel = weight.shape[2:]
    fits = len(kernel) == rank and is_static(kernel) and 0 not in kernel
    expect(fits, f"a weight with two channel axes and a fixed kernel of {rank}", weight)
    expect(groups > 0 and may_equal(weight.shape[0] % groups, 0), f"groups that divide {weight.shape[0]}", groups)


def _with_bias(y: Value, bias: Value) -> Value:
    """From channels last back to channels first, with the bias added on the way."""
    expect(bias is None or shapes_may_equal(bias.shape, y.shape[-1:]), f"a bias of shape [{y.shape[-1]}]", bias)
    return move_axis(y if bias is None else y + bias, -1, 1)


def _convolve(
    x: Value, weight: Value, bias: Value, stride: Shape, padding: Shape, dilation: Shape, groups: int
) -> Value:
    check_rank(stride, x)
    _check_weight(weight, x.ndim - 2, groups)
    channels = weight.shape[1] * groups
    expect(may_equal(x.shape[1], channels), f"{channels} input channels for the weight {weight.spec}", x)
    check_room(x, weight.shape[2:], padding, dilation)
    y = CONVOLUTION(move_axis(x, 1, -1), weight, stride=stride, padding=padding, dilation=dilation, groups=groups)
    return _with_bias(y, bias)


def _convolution(x: Value, weight: Value, **attrs: Any) -> Value:
    return _CONVOLUTIONS[x.ndim - 2](x, weight, None, **attrs)


@composite(
    "conv_input_grad",
    axes=BATCH_FIRST,
    gradient=per_input(
        lambda h, out, g, weight, size, **attrs: with_shape(_convolution(h, weight, **attrs), g.shape),
        lambda h, out, g, weight, size, **attrs: _WEIGHT_GRAD(h, g, shape=weight.shape, **attrs),
    ),
)
def _INPUT_GRAD(
    g: Value, weight: Value, size: Shape, stride: Shape, padding: Shape, dilation: Shape, groups: int
) -> Value:
    attrs = {"size": size, "stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return move_axis(INPUT_GRADIENT(move_axis(g, 1, -1), weight, **attrs), -1, 1)


@composite(
    "conv_weight_grad",
    gradient=per_input(
        lambda h, out, x, g, shape, **attrs: _input_gradient(g, x, h, **attrs),
        lambda h, out, x, g, shape, **attrs: with_shape(_convolution(x, h, **attrs), g.shape),
    ),
)
def _WEIGHT_GRAD(
    x: Value, g: Value, shape: Shape, stride: Shape, padding: Shape, dilation: Shape, groups: int
) -> Value:
    attrs = {"shape": shape, "stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return WEIGHT_GRADIENT(move_axis(x, 1, -1), move_axis(g, 1, -1), **attrs)


def _input_gradient(g: Value, x: Value, weight: Value, **attrs: Any) -> Value:
    return with_shape(_INPUT_GRAD(g, weight, size=x.shape[2:], **attrs), x.shape)


def _convolution_gradient(op: OpLike, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Value | None]:
    """The weight's comes first: after it the input may go, and make room for its own gradient."""
    (g,), (x, weight, bias) = cotangents, op.operands
    for_weight = _WEIGHT_GRAD(x, g, shape=weight.shape, **op.attrs) if wanted[1] else None
    for_bias = with_shape(sum(move_axis(g, 1, -1), range(g.ndim - 1)), bias.shape) if wanted[2] else None
    return [_input_gradient(g, x, weight, **op.attrs) if wanted[0] else None, for_weight, for_bias]


_CONVOLUTIONS: dict[int, OpDef] = {
    rank: composite(f"conv{rank}d", axes=BATCH_FIRST, gradient=_convolution_gradient)(_convolve) for rank in (1, 2, 3)
}


def _padding_pairs(padding: Any, sizes: Shape, kernel: Shape, stride: Shape, dilation: Shape) -> Shape:
    if isinstance(padding, tuple | list) and padding and all(isinstance(pair, tuple | list) for pair in padding):
        expect(len(padding) == len(sizes), f"(before, after) for each of {len(sizes)} axes for padding", padding)
        return tuple(per_axis(pair, 2, "padding", least=0) for pair in padding)
    if not isinstance(padding, str):
        return tuple((n, n) for n in per_axis(padding, len(sizes), "padding", least=0))
    expect(padding.lower() in ("same", "valid"), "ints, 'same' or 'valid' for padding", repr(padding))
    totals = [
        dims.maximum(gap * (taps - 1) - (size - 1) % step, 0) if padding.lower() == "same" else 0
        for size, taps, step, gap in zip(sizes, kernel, stride, dilation)
    ]
    return tuple((total // 2, total - total // 2) for total in totals)


def _record(
    rank: int, operands: tuple[Any, ...], stride: Any, padding: Any, dilation: Any, groups: int, padding_mode: str
) -> Value:
    x, weight, bias = promote(*operands[:2], optional=operands[2:], floating=True)
    stride, dilation = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    groups, mode = as_int(groups, "groups"), as_choice(padding_mode, tuple(PADDING_MODES), "padding_mode")
    _check_weight(weight, rank, groups)

    def convolve(x: Value) -> Value:
        pairs = _padding_pairs(padding, x.shape[2:], weight.shape[2:], stride, dilation)
        if mode != "zeros" or not all(map(is_static, pairs)):
            x, pairs = pad(x, [(0, 0), (0, 0), *pairs], PADDING_MODES[mode]), ((0, 0),) * rank
        return _CONVOLUTIONS[rank](x, weight, bias, stride=stride, padding=pairs, dilation=dilation, groups=groups)

    return batched(convolve, x, rank)


@public
def conv1d(
    x: ValueLike,
    weight: ValueLike,
    bias: ValueLike | None = None,
    stride: int | Sequence[int] = 1,
    padding: Padding = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
) -> Value:
    """`conv2d` along one axis: [batch, in, length] with a weight of [out, in / groups, kernel].

    >>> filtered = sg.conv1d(signals, taps, padding="same")
    """
    return _record(1, (x, weight, bias), stride, padding, dilation, groups, padding_mode)


@public
def conv2d(
    x: ValueLike,
    weight: ValueLike,
    bias: ValueLike | None = None,
    stride: int | Sequence[int] = 1,
    padding: Padding = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
) -> Value:
    """The cross-correlation of [batch, in, height, width] with a weight of [out, in / groups, height, width].

    `stride`, `padding` and `dilation` are ints or pairs. `padding` may also be (before, after) for each axis, "valid"
    (none) or "same", which gives `ceil(size / stride)` outputs and puts an odd element at the end. `padding_mode` is
    "zeros", "reflect", "replicate" or "circular".

    >>> y = sg.conv2d(images, weight, padding="same", padding_mode="reflect")
    """
    return _record(2, (x, weight, bias), stride, padding, dilation, groups, padding_mode)


@public
def conv3d(
    x: ValueLike,
    weight: ValueLike,
    bias: ValueLike | None = None,
    stride: int | Sequence[int] = 1,
    padding: Padding = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
) -> Value:
    """`conv2d` of volumes: [batch, in, depth, height, width] with a weight of [out, in / groups, *kernel]."""
    return _record(3, (x, weight, bias), stride, padding, dilation, groups, padding_mode)


def transposed_convolution(
    x: Value,
    weight: Value,
    bias: Value,
    stride: Shape,
    padding: Shape,
    output_padding: Shape,
    groups: int,
    dilation: Shape,
) -> Value:
    check_rank(stride, x)
    _check_weight(weight, len(stride), groups)
    expect(may_equal(x.shape[1], weight.shape[0]), f"{weight.shape[0]} input channels for the weight {weight.spec}", x)
    fits = all(extra < max(pair) for extra, *pair in zip(output_padding, stride, dilation))
    expect(fits, "an output_padding below the stride or the dilation", output_padding)
    per_side = zip(x.shape[2:], weight.shape[2:], stride, padding, output_padding, dilation)
    size = tuple((n - 1) * s - 2 * p + d * (taps - 1) + extra + 1 for n, taps, s, p, extra, d in per_side)
    expect(all(isinstance(n, Dim) or n > 0 for n in size), "a result with a positive height and width", size)
    x = require_positive(x, size, "expected a result with a positive height and width")
    # Make x exactly as large as the convolution of the result would be.
    x = pad_with_zeros(x, [(0, 0), (0, 0), *((0, extra // s) for extra, s in zip(output_padding, stride))])
    pairs = tuple((n, n) for n in padding)
    y = _INPUT_GRAD(x, weight, size=size, stride=stride, padding=pairs, dilation=dilation, groups=groups)
    return _with_bias(move_axis(y, 1, -1), bias)


_CONV_TRANSPOSE = composite("conv_transpose2d", axes=BATCH_FIRST)(transposed_convolution)


@public
def conv_transpose2d(
    x: ValueLike,
    weight: ValueLike,
    bias: ValueLike | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
) -> Value:
    """The adjoint of `conv2d`, with a weight of [in, out / groups, height, width]. It upsamples by the stride.

    >>> larger = sg.conv_transpose2d(images, weight, stride=2)
    """
    x, weight, bias = promote(x, weight, optional=(bias,), floating=True)
    attrs = {
        "stride": per_axis(stride, 2, "stride"),
        "padding": per_axis(padding, 2, "padding", least=0),
        "output_padding": per_axis(output_padding, 2, "output_padding", least=0),
        "groups": as_int(groups, "groups"),
        "dilation": per_axis(dilation, 2, "dilation"),
    }
    return batched(lambda x: _CONV_TRANSPOSE(x, weight, bias, **attrs), x, 2)
