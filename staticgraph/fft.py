"""Discrete Fourier transforms, with NumPy's names, arguments and results. Any length takes n log n operations.

`n` or `s` crops the input or pads it with zeros. `norm` says which direction divides by the length: "backward" (the
default), "forward", or both by its root with "ortho". float32 gives complex64, and float64 complex128.
"""

from __future__ import annotations

from collections.abc import Sequence

from staticgraph.hints import hint_module
from staticgraph.ir.dims import Dim, Size, as_shape, as_size
from staticgraph.ir.dtypes import dtype_or_default, float64, is_float
from staticgraph.ir.value import Axes, DTypeLike, ShapeLike, SizeLike, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.creation import IOTA
from staticgraph.ops.elementwise import where
from staticgraph.ops.fourier import FFT, IFFT, IRFFT, RFFT
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_axes, as_axis, as_choice, as_float, as_inexact, as_value
from staticgraph.ops.registry import OpDef
from staticgraph.ops.shapes import roll

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "ifft", "ifft2", "ifftn", "ifftshift", "irfft", "irfft2", "irfftn",
    "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

_FORWARD_SCALINGS = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}


def _along(transform: OpDef, x: Value, n: SizeLike | None, axis: int, norm: str | None) -> Value:
    axis = as_axis(axis, x.ndim)
    natural = 2 * (x.shape[axis] - 1) if transform is IRFFT else x.shape[axis]
    length = natural if n is None else as_size(n, "the length")
    expect(isinstance(length, Dim) or length > 0, "at least one point to transform", length)
    scaling = _FORWARD_SCALINGS[as_choice("backward" if norm is None else norm, tuple(_FORWARD_SCALINGS), "norm")]
    return transform(x, axis=axis, length=length, scaling=1 - scaling if transform in (IFFT, IRFFT) else scaling)


def _stages(x: Value, s: ShapeLike | None, axes: Axes | None) -> list[tuple[Size | None, int]]:
    """The length, or None for the natural one, and the axis of each transform."""
    lengths = None if s is None else as_shape(s)
    if axes is None:
        axes = range(-(x.ndim if lengths is None else len(lengths)), 0)
    chosen = [as_axis(axis, x.ndim) for axis in (axes if isinstance(axes, Sequence) else [axes])]
    if lengths is None:
        return [(None, axis) for axis in chosen]
    expect(len(lengths) == len(chosen), f"a length in s for each of the axes {chosen}", s)
    return [(x.shape[axis] if n == -1 else n, axis) for n, axis in zip(lengths, chosen)]


def _through(transform: OpDef, x: Value, stages: Sequence[tuple[Size | None, int]], norm: str | None) -> Value:
    for length, axis in stages:
        x = _along(transform, x, length, axis, norm)
    return x


@public
def fft(a: ValueLike, n: SizeLike | None = None, axis: int = -1, norm: str | None = None) -> Value:
    """The transform along one axis.

    >>> derivative = sg.fft.ifft(1j * wavenumbers * sg.fft.fft(u)).real
    """
    return _along(FFT, as_inexact(a), n, axis, norm)


@public
def ifft(a: ValueLike, n: SizeLike | None = None, axis: int = -1, norm: str | None = None) -> Value:
    """The inverse of `fft`."""
    return _along(IFFT, as_inexact(a), n, axis, norm)


@public
def rfft(a: ValueLike, n: SizeLike | None = None, axis: int = -1, norm: str | None = None) -> Value:
    """The first `n // 2 + 1` frequencies of a real signal. The others are their conjugates.

    >>> power = sg.abs(sg.fft.rfft(frames * window)) ** 2
    """
    return _along(RFFT, as_float(a), n, axis, norm)


@public
def irfft(a: ValueLike, n: SizeLike | None = None, axis: int = -1, norm: str | None = None) -> Value:
    """The inverse of `rfft`: a real signal of length `n`, which by default is even."""
    return _along(IRFFT, as_inexact(a), n, axis, norm)


@public
def fftn(a: ValueLike, s: ShapeLike | None = None, axes: Axes | None = None, norm: str | None = None) -> Value:
    """`fft` along several axes: by default the last `len(s)`, or all."""
    x = as_inexact(a)
    return _through(FFT, x, _stages(x, s, axes)[::-1], norm)


@public
def ifftn(a: ValueLike, s: ShapeLike | None = None, axes: Axes | None = None, norm: str | None = None) -> Value:
    """The inverse of `fftn`."""
    x = as_inexact(a)
    return _through(IFFT, x, _stages(x, s, axes)[::-1], norm)


@public
def rfftn(a: ValueLike, s: ShapeLike | None = None, axes: Axes | None = None, norm: str | None = None) -> Value:
    """`rfft` along the last of the axes, and `fft` along the others."""
    x = as_float(a)
    stages = _stages(x, s, axes)
    expect(stages, "at least one axis", x)
    return _through(FFT, _along(RFFT, x, *stages[-1], norm), stages[-2::-1], norm)


@public
def irfftn(a: ValueLike, s: ShapeLike | None = None, axes: Axes | None = None, norm: str | None = None) -> Value:
    """The inverse of `rfftn`. `s` is the shape of the result along the axes."""
    x = as_inexact(a)
    stages = _stages(x, s, axes)
    expect(stages, "at least one axis", x)
    return _along(IRFFT, _through(IFFT, x, stages[:-1], norm), *stages[-1], norm)


@public
def fft2(a: ValueLike, s: ShapeLike | None = None, axes: Axes | None = (-2, -1), norm: str | None = None) -> Value:
    """`fftn`, by default along the last two axes."""
    return fftn(a, s, axes, norm)


@public
def ifft2(a: ValueLike, s: ShapeLike | None = None, axes: Axes | None = (-2, -1), norm: str | None = None) -> Value:
    """The inverse of `fft2`."""
    return ifftn(a, s, axes, norm)


@public
def rfft2(a: ValueLike, s: ShapeLike | None = None, axes: Axes | None = (-2, -1), norm: str | None = None) -> Value:
    """`rfftn`, by default along the last two axes.

    >>> low_modes = sg.fft.rfft2(images)[..., :12, :12]
    """
    return rfftn(a, s, axes, norm)


@public
def irfft2(a: ValueLike, s: ShapeLike | None = None, axes: Axes | None = (-2, -1), norm: str | None = None) -> Value:
    """The inverse of `rfft2`."""
    return irfftn(a, s, axes, norm)


def _frequencies(cycles: Value, n: Size, d: ValueLike, dtype: DTypeLike | None) -> Value:
    expect(isinstance(n, Dim) or n > 0, "a positive n", n)
    if dtype is None and isinstance(d, Value) and is_float(d.dtype):
        dtype = d.dtype
    return as_value(as_value(cycles, float64) / (as_value(d, float64) * n), dtype_or_default(dtype))


@public
def fftfreq(n: SizeLike, d: ValueLike = 1.0, dtype: DTypeLike | None = None) -> Value:
    """The frequency of each entry of an `fft` of `n` points that lie `d` apart.

    >>> wavenumbers = 2 * np.pi * sg.fft.fftfreq(256, length / 256)
    """
    size = as_size(n, "n")
    index = IOTA(size=size)
    return _frequencies(where(2 * index < size, index, index - size), size, d, dtype)


@public
def rfftfreq(n: SizeLike, d: ValueLike = 1.0, dtype: DTypeLike | None = None) -> Value:
    """The frequency of each entry of an `rfft` of `n` points that lie `d` apart."""
    size = as_size(n, "n")
    return _frequencies(IOTA(size=size // 2 + 1), size, d, dtype)


def _shifted(x: Value, axes: Axes | None, direction: int) -> Value:
    chosen = as_axes(axes, x.ndim)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in chosen], chosen)


@public
def fftshift(x: ValueLike, axes: Axes | None = None) -> Value:
    """`x` with the zero frequency moved to the middle of the axes; by default, of all."""
    return _shifted(as_value(x), axes, 1)


@public
def ifftshift(x: ValueLike, axes: Axes | None = None) -> Value:
    """The inverse of `fftshift`."""
    return _shifted(as_value(x), axes, -1)


hint_module(__name__)
