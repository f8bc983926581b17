"""Interpolation and adaptive pooling: one axis after another, with the channels last inside."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from staticgraph.ir import dims
from staticgraph.ir.dims import Dim, Shape, Size, as_shape, as_size, check_shape, is_static
from staticgraph.ir.dtypes import float32, float64, int64, is_float
from staticgraph.ir.value import ShapeLike, SizeLike, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.convolution import batched
from staticgraph.ops.creation import IOTA
from staticgraph.ops.elementwise import ASSIGN
from staticgraph.ops.gathering import require_positive
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_choice, as_float, as_real, as_value
from staticgraph.ops.reductions import mean, sum
from staticgraph.ops.registry import composite, per_input
from staticgraph.ops.taps import Taps
from staticgraph.ops.views import move_axis, repeated, with_shape

__all__ = ["adaptive_avg_pool2d", "interpolate"]

_NEAREST = ("nearest", "nearest-exact")
_SPATIAL_AXES = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}  # of the modes that blend neighbours
_MODES = (*_NEAREST, *_SPATIAL_AXES, "area")


def linear_kernel(distance: Any) -> Any:
    return np.maximum(1 - distance, 0)


def cubic_kernel(distance: Any, a: float = -0.75) -> Any:
    """Keys' cubic convolution."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


class _Axis:
    """The resizing of one axis from `size` to `count` elements.

    Its formulas use NumPy's functions, which give arrays where both sizes are fixed and record ops otherwise.
    """

    def __init__(
        self, size: Size, count: Size, scale: float | None, mode: str, align_corners: bool, antialias: bool
    ) -> None:
        self.size, self.count, self.mode = size, count, mode
        self.scale = None if align_corners else scale
        self.align_corners, self.antialias = align_corners, antialias
        self.is_fixed = is_static((size, count))

    def apply(self, x: Value, axis: int) -> Value:
        if self._keeps():
            return x
        if repeats := self._repeats():
            return repeated(x, axis, repeats)
        if width := self._box_width():
            return mean(_in_boxes(x, axis, width), axis + 1)
        return self._taps().apply(x, axis)

    def add_back(self, g: Value, axis: int) -> Value:
        if self._keeps():
            return g
        if repeats := self._repeats():
            return sum(_in_boxes(g, axis, repeats), axis + 1)
        if width := self._box_width():
            return repeated(g / width, axis, width)
        return self._taps().add_back(g, axis, self.size)

    def _keeps(self) -> bool:
        return self.size == self.count and (self.scale in (None, 1) or self._ignores_scale_at_same_size())

    def _ignores_scale_at_same_size(self) -> bool:
        return self.antialias or self.mode not in ("nearest-exact", "bicubic")

    def _repeats(self) -> Any:
        """How often each element is repeated, if that is all that happens."""
        ratio = self.count // self.size
        is_whole = isinstance(ratio, int) and ratio * self.size == self.count and self.scale in (None, ratio)
        return ratio if is_whole and self.mode in (*_NEAREST, "area") else None

    def _box_width(self) -> Any:
        """The length of the windows, if they are averaged and lie side by side."""
        is_whole = self.mode == "area" and self.is_fixed and self.size % self.count == 0
        return self.size // self.count if is_whole else None

    def _number(self, size: Size, dtype: np.dtype = float64) -> Any:
        return dtype.type(size) if self.is_fixed else as_value(size, dtype)

    def _range(self, count: Any) -> Any:
        return np.arange(count) if self.is_fixed else IOTA(size=count)

    def _step(self, dtype: np.dtype = float64) -> Any:
        """How many input elements lie between two outputs."""
        if self.align_corners:
            gaps = self._number(self.count - 1)
            return np.where(gaps > 0, self._number(self.size - 1) / np.maximum(gaps, 1), 0)
        ratio = self._number(self.size, dtype) / self._number(self.count, dtype)
        if self.scale is None:
            return ratio
        is_exact = (ratio == 1) & self._ignores_scale_at_same_size() | (ratio == 0.5) & (self.mode == "nearest")
        return np.where(is_exact, ratio, dtype.type(1 / self.scale))

    def _clamped(self, places: Any) -> Any:
        return np.clip(places.astype(int64), 0, self._number(self.size - 1, int64))

    def _taps(self) -> Taps:
        if self.mode in _NEAREST:  # in float32, where PyTorch's ties fall
            index = self._range(self.count).astype(float32) + (0.5 if self.mode == "nearest-exact" else 0)
            return Taps(self._clamped(np.floor(index * self._step(float32)))[None])
        if self.mode == "area":
            return self._box_taps()
        return self._smoothing_taps() if self.antialias else self._blending_taps()

    def _box_taps(self) -> Taps:
        size, count = self._number(self.size, int64), self._number(self.count, int64)
        index = self._range(self.count)
        start, stop = index * size // count, ((index + 1) * size + count - 1) // count
        places = start + self._range((self.size + self.count - 1) // self.count + 1)[:, None]
        weights = np.where(places < stop, 1 / (stop - start).astype(float64), 0)
        return Taps(self._clamped(places), weights, skips_zeros=True)

    def _blending_taps(self) -> Taps:
        index, is_cubic = self._range(self.count).astype(float64), self.mode == "bicubic"
        source = index * self._step() if self.align_corners else (index + 0.5) * self._step() - 0.5
        places = np.floor(source) + np.array([[-1], [0], [1], [2]] if is_cubic else [[0], [1]])
        kernel = cubic_kernel if is_cubic else linear_kernel
        return Taps(self._clamped(places), kernel(abs(places - source)))

    def _smoothing_taps(self) -> Taps:
        """When shrinking, the kernel is stretched over all the elements that an output covers."""
        step, radius = self._step(), 2 if self.mode == "bicubic" else 1
        centre = (self._range(self.count).astype(float64) + 0.5) * step
        stretch = np.maximum(step, 1)
        most = math.ceil(stretch) if self.is_fixed else self.size // dims.maximum(self.count - 1, 1) + 1
        places = np.floor(centre - radius * stretch + 0.5) + self._range(2 * radius * most + 1)[:, None]
        distance = abs(places + 0.5 - centre) / stretch
        weights = cubic_kernel(distance, -0.5) if radius == 2 else linear_kernel(distance)
        weights = np.where((places >= 0) & (places < self._number(self.size)), weights, 0)
        return Taps(self._clamped(places), weights / weights.sum(0), skips_zeros=True)


def _in_boxes(x: Value, axis: int, width: int) -> Value:
    return with_shape(x, (*x.shape[:axis], x.shape[axis] // width, width, *x.shape[axis + 1 :]))


def _axes(old: Shape, new: Shape, scales: tuple[float, ...] | None, **how: Any) -> list[tuple[int, _Axis]]:
    """Each spatial axis of a channels-last image, and how it is resized."""
    per_axis = zip(old, new, scales or [None] * len(old), strict=True)
    return [(axis, _Axis(size, count, scale, **how)) for axis, (size, count, scale) in enumerate(per_axis, 1)]


@composite(
    "interpolate_grad",
    gradient=per_input(lambda h, out, g, size, **attrs: with_shape(INTERPOLATE(h, size=g.shape[2:], **attrs), g.shape)),
)
def _INTERPOLATE_GRAD(g: Value, size: Shape, **attrs: Any) -> Value:
    """The adjoint of resizing an input of that size."""
    image = move_axis(g, 1, -1)
    for axis, resizing in _axes(size, g.shape[2:], **attrs):
        image = resizing.add_back(image, axis)
    return ASSIGN(move_axis(image, -1, 1))


@composite(
    "interpolate", gradient=per_input(lambda g, out, x, size, **attrs: _INTERPOLATE_GRAD(g, size=x.shape[2:], **attrs))
)
def INTERPOLATE(
    x: Value, size: Shape, scales: tuple[float, ...] | None, mode: str, align_corners: bool, antialias: bool
) -> Value:
    """`scales`, where given, place the outputs in place of the ratio of the sizes."""
    rank = _SPATIAL_AXES.get(as_choice(mode, _MODES, "mode"), len(check_shape(size)))
    expect(x.ndim - 2 == len(size) == rank > 0, f"an input of [batch,channels] and {rank} more axes for {mode!r}", x)
    expect(0 not in (*x.shape[2:], *size), "elements along each spatial axis, before and after", x, size)
    expect(is_float(x.dtype) or mode in _NEAREST, f"floats for {mode!r}", x)
    image = require_positive(move_axis(x, 1, -1), (*x.shape[2:], *size), "expected elements along each spatial axis")
    axes = _axes(x.shape[2:], size, scales, mode=mode, align_corners=align_corners, antialias=antialias)
    for axis, resizing in reversed(axes):
        image = resizing.apply(image, axis)
    return ASSIGN(move_axis(with_shape(image, (x.shape[0], *size, x.shape[1])), -1, 1))


def _for_each_axis(value: Any, rank: int, what: str) -> list[Any]:
    entries = list(value) if isinstance(value, tuple | list | np.ndarray) else [value] * rank
    expect(len(entries) == rank, f"one {what}, or one for each of the {rank} spatial axes", value)
    return entries


def _scaled(size: Size, scale: float) -> Size:
    if isinstance(size, Dim):
        ratio = Fraction(scale).limit_denominator(10**6)
        return size * ratio.numerator // ratio.denominator
    return math.floor(size * scale)


@public
def interpolate(
    x: ValueLike,
    size: ShapeLike | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Value:
    """[batch, channels, *space] resized to `size`, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear" or "area". With `align_corners`
    the first and last elements keep their places, instead of the outer edges. `antialias` smooths what it shrinks.

    >>> larger = sg.interpolate(images, scale_factor=2, mode="bilinear")
    """
    mode = as_choice(mode, _MODES, "mode")
    x = as_value(x) if mode in _NEAREST else as_float(x)
    expect(x.ndim > 2, "an input of shape [batch,channels,...] with a spatial axis", x)
    expect((size is None) != (scale_factor is None), "either a size or a scale_factor", size, scale_factor)
    expect(align_corners is None or mode in _SPATIAL_AXES, "align_corners only with a mode that blends", repr(mode))
    expect(not antialias or mode in ("bilinear", "bicubic"), "antialias only with 'bilinear' or 'bicubic'", repr(mode))
    scales = None
    if size is None:
        scales = tuple(as_real(s, "scale_factor") for s in _for_each_axis(scale_factor, x.ndim - 2, "scale_factor"))
        expect(all(0 < scale < math.inf for scale in scales), "a positive scale_factor", scale_factor)
        size = list(map(_scaled, x.shape[2:], scales))
    else:
        expect(not recompute_scale_factor, "recompute_scale_factor only with a scale_factor", "a size")
    return INTERPOLATE(
        x,
        size=as_shape(_for_each_axis(size, x.ndim - 2, "size")),
        scales=None if recompute_scale_factor or mode == "area" else scales,
        mode=mode,
        align_corners=bool(align_corners),
        antialias=bool(antialias),
    )


@composite("adaptive_avg_pool2d")
def _ADAPTIVE_AVG_POOL(x: Value, output_size: Shape) -> Value:
    expect(x.ndim == 4, "an input of shape [batch,channels,height,width]", x)
    if output_size == (1, 1) and 0 not in x.shape[2:]:
        return mean(require_positive(x, x.shape[2:], "expected elements along each spatial axis"), (2, 3), True)
    return INTERPOLATE(x, size=output_size, scales=None, mode="area", align_corners=False, antialias=False)


@public
def adaptive_avg_pool2d(x: ValueLike, output_size: SizeLike | Sequence[SizeLike | None]) -> Value:
    """The means of windows that cover [batch, channels, height, width] in `output_size` steps. None keeps a size.

    >>> features = sg.adaptive_avg_pool2d(images, 1)
    """

    def pool(x: Value) -> Value:
        wanted = zip(_for_each_axis(output_size, 2, "output_size"), x.shape[2:])
        return _ADAPTIVE_AVG_POOL(x, output_size=tuple(old if new is None else as_size(new) for new, old in wanted))

    return batched(pool, as_float(x), 2)
