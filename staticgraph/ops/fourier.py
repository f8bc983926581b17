"""The primitives behind `sg.fft`: discrete Fourier transforms along one axis, on real and imaginary parts kept apart.

Each takes its operand to be padded with zeros to the transform's `length`, keeps the first `count` results, and
multiplies them by `length ** -scaling`. So the adjoint of each is one of the three, with the two sizes exchanged.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.ir.dims import Dim, Size, check_shape, minimum, shapes_may_equal
from staticgraph.ir.dtypes import FLOAT, complex_dtype
from staticgraph.ir.graph import Op
from staticgraph.ir.value import Spec, Value
from staticgraph.ops.axes import ALONG_AXIS
from staticgraph.ops.complex_numbers import COMPLEX, compute_complex, imag, real
from staticgraph.ops.creation import or_zeros
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import check_axes, check_dtypes
from staticgraph.ops.registry import EVERY, Kind, OpDef, composite, define
from staticgraph.ops.views import replaced, slice_axis


def _result(
    parts: Sequence[Spec], axis: int, length: Size, count: Size, scaling: float, room: tuple[Size, Size]
) -> Spec:
    """`room` is the most that the operand and the result may have along the axis."""
    x = parts[0]
    check_axes((axis,), x.ndim)
    check_shape((length, count))
    expect(length != 0, "at least one point to transform", x)
    expect(scaling in (0, 0.5, 1), "a scaling of 0, 0.5 or 1", scaling)
    expect(shapes_may_equal(x.shape, parts[-1].shape), "parts of one shape", *parts)
    for spare in (room[0] - x.shape[axis], room[1] - count):
        expect(isinstance(spare, Dim) or spare >= 0, f"sizes that fit a transform of length {length}", x, count)
    return Spec(replaced(x.shape, axis, count), check_dtypes(FLOAT, *parts))


def _infer_dft(re: Spec, im: Spec, axis: int, length: Size, count: Size, scaling: float) -> list[Spec]:
    return [_result([re, im], axis, length, count, scaling, (length, length))] * 2


def _infer_rdft(x: Spec, axis: int, length: Size, count: Size, scaling: float, mirrored: bool) -> list[Spec]:
    return [_result([x], axis, length, count, scaling, (length, length // 2 + 1))] * 2


def _infer_irdft(re: Spec, im: Spec, axis: int, length: Size, count: Size, scaling: float, mirrored: bool) -> Spec:
    return _result([re, im], axis, length, count, scaling, (length // 2 + 1, length))


def weights(length: int, count: int, scaling: float, mirrored: bool) -> np.ndarray:
    """A factor for each of a real signal's first frequencies. If `mirrored`, one with a negative twin counts twice."""
    frequencies = np.arange(count)
    return np.where(mirrored & (frequencies > 0) & (2 * frequencies < length), 2.0, 1.0) * length**-scaling


def _first(x: np.ndarray, count: int, factors: Any, axis: int) -> np.ndarray:
    """The first entries along the axis, times a factor or a factor for each."""
    x, factors = x[(slice(None),) * axis + (slice(count),)], np.asarray(factors, x.real.dtype)
    return x if (factors == 1).all() else x * factors.reshape(-1, *[1] * (x.ndim - axis - 1))


def _compute_dft(
    re: np.ndarray, im: np.ndarray, axis: int, length: int, count: int, scaling: float
) -> list[np.ndarray]:
    spectrum = np.fft.fft(compute_complex(re, im), length, axis).astype(complex_dtype(re.dtype), copy=False)
    return [_first(part, count, length**-scaling, axis) for part in (spectrum.real, spectrum.imag)]


def _compute_rdft(
    x: np.ndarray, axis: int, length: int, count: int, scaling: float, mirrored: bool
) -> list[np.ndarray]:
    spectrum = np.fft.rfft(x, length, axis).astype(complex_dtype(x.dtype), copy=False)
    factors = weights(length, count, scaling, mirrored)
    return [_first(part, count, factors, axis) for part in (spectrum.real, spectrum.imag)]


def _compute_irdft(
    re: np.ndarray, im: np.ndarray, axis: int, length: int, count: int, scaling: float, mirrored: bool
) -> np.ndarray:
    size = re.shape[axis]
    if size == 0:
        return np.zeros(replaced(re.shape, axis, count), re.dtype)
    factors = weights(length, size, scaling, mirrored) / weights(length, size, 0, True)  # NumPy mirrors them all
    spectrum = compute_complex(*(_first(part, size, factors, axis) for part in (re, im)))
    return _first(np.fft.irfft(spectrum, length, axis, "forward").astype(re.dtype, copy=False), count, 1, axis)


def _adjoint_attrs(op: Op) -> dict[str, Any]:
    return {**op.attrs, "count": op.operands[0].shape[op.attrs["axis"]]}


def _flops(op: Op) -> int:
    length, lines = op.attrs["length"], op.outputs[0].size // max(op.attrs["count"], 1)
    return lines * round(length * math.log2(length) * (5 if op.definition is DFT else 2.5))


def _transform(name: str, **fields: Any) -> OpDef:
    return define(name, Kind.ROUTINE, axes=ALONG_AXIS, linear_in=(EVERY,), flops=_flops, is_costly=True, **fields)


# The sum over j of (re[j] + i im[j]) exp(-2 pi i j k / length). Exchanging the parts, in and out, gives the other sign.
DFT = _transform(
    "dft", infer=_infer_dft, compute=_compute_dft, has_many_outputs=True,
    gradient=lambda op, cotangents, wanted: DFT(*or_zeros(cotangents, op.outputs)[::-1], **_adjoint_attrs(op))[::-1],
)  # fmt: skip
# The same sum for a real x, times `weights`.
RDFT = _transform(
    "rdft", infer=_infer_rdft, compute=_compute_rdft, has_many_outputs=True,
    gradient=lambda op, cotangents, wanted: [IRDFT(*or_zeros(cotangents, op.outputs), **_adjoint_attrs(op))],
)  # fmt: skip
# The real part of the sum over k of weights[k] (re[k] + i im[k]) exp(2 pi i j k / length).
IRDFT = _transform(
    "irdft", infer=_infer_irdft, compute=_compute_irdft,
    gradient=lambda op, cotangents, wanted: RDFT(cotangents[0], **_adjoint_attrs(op)),
)  # fmt: skip
TRANSFORMS = (DFT, RDFT, IRDFT)


def _cropped(x: Value, axis: int, size: Size) -> Value:
    kept = minimum(x.shape[axis], size)
    return x if kept == x.shape[axis] else slice_axis(x, axis, 0, kept)


@composite("fft")
def FFT(x: Value, axis: int, length: Size, scaling: float) -> Value:
    x = _cropped(x, axis, length)
    return COMPLEX(*DFT(real(x), imag(x), axis=axis, length=length, count=length, scaling=scaling))


@composite("ifft")
def IFFT(x: Value, axis: int, length: Size, scaling: float) -> Value:
    x = _cropped(x, axis, length)
    return COMPLEX(*DFT(imag(x), real(x), axis=axis, length=length, count=length, scaling=scaling)[::-1])


@composite("rfft")
def RFFT(x: Value, axis: int, length: Size, scaling: float) -> Value:
    x = _cropped(x, axis, length)
    return COMPLEX(*RDFT(x, axis=axis, length=length, count=length // 2 + 1, scaling=scaling, mirrored=False))


@composite("irfft")
def IRFFT(x: Value, axis: int, length: Size, scaling: float) -> Value:
    x = _cropped(x, axis, length // 2 + 1)
    return IRDFT(real(x), imag(x), axis=axis, length=length, count=length, scaling=scaling, mirrored=True)
