"""Taking complex numbers apart, and putting them together.

The gradient of a real loss for z = x + i y is dL/dx + i dL/dy, so a step against it descends.
"""

from __future__ import annotations

import math

import numpy as np

from staticgraph.ir import dtypes
from staticgraph.ir.dims import broadcast_shapes
from staticgraph.ir.dtypes import FLOAT, complex_dtype, is_complex, real_dtype
from staticgraph.ir.value import Spec, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.creation import zeros_like
from staticgraph.ops.elementwise import ASSIGN, where
from staticgraph.ops.maths import arctan2
from staticgraph.ops.operands import as_inexact, as_value, check_dtypes
from staticgraph.ops.pointwise import define_pointwise, pointwise, unbroadcasting
from staticgraph.ops.registry import EVERY, KEEPS_FINITE, MIRRORS, composite, per_input
from staticgraph.ops.shapes import stack

__all__ = ["angle", "conj", "imag", "real"]


def compute_complex(re: np.ndarray, im: np.ndarray) -> np.ndarray:
    """Not `re + 1j * im`, which turns an infinite `im` into NaN."""
    z = np.empty(np.broadcast_shapes(re.shape, im.shape), complex_dtype(re.dtype))
    z.real, z.imag = re, im
    return z


def _infer_complex(re: Spec, im: Spec) -> Spec:
    return Spec(broadcast_shapes(re.shape, im.shape), complex_dtype(check_dtypes(FLOAT, re, im)))


def _infer_part(z: Spec) -> Spec:
    return Spec(z.shape, real_dtype(check_dtypes(dtypes.COMPLEX, z)))


COMPLEX = define_pointwise(
    "complex", infer=_infer_complex, compute=compute_complex, linear_in=(EVERY,), finiteness=MIRRORS,
    gradient=unbroadcasting(lambda g, out, re, im: REAL(g), lambda g, out, re, im: IMAG(g)),
)  # fmt: skip
REAL = define_pointwise(
    "real", infer=_infer_part, compute=lambda z: z.real, linear_in=(EVERY,), finiteness=KEEPS_FINITE,
    gradient=per_input(lambda g, out, z: COMPLEX(g, as_value(0, g.dtype))),
)  # fmt: skip
IMAG = define_pointwise(
    "imag", infer=_infer_part, compute=lambda z: z.imag, linear_in=(EVERY,), finiteness=KEEPS_FINITE,
    gradient=per_input(lambda g, out, z: COMPLEX(as_value(0, g.dtype), g)),
)  # fmt: skip
CONJ = pointwise("conj", 1, dtypes.COMPLEX, np.conj, lambda g, out, z: CONJ(g), linear_in=(EVERY,), finiteness=MIRRORS)


@public
def real(x: ValueLike) -> Value:
    """The real part, which is also `x.real`."""
    x = as_value(x)
    return (REAL if is_complex(x.dtype) else ASSIGN)(x)


@public
def imag(x: ValueLike) -> Value:
    """The imaginary part, which is also `x.imag`."""
    x = as_value(x)
    return IMAG(x) if is_complex(x.dtype) else zeros_like(x)


@public
def conj(x: ValueLike) -> Value:
    """The complex conjugate.

    >>> overlap = (sg.conj(u) * v).sum()
    """
    x = as_value(x)
    return (CONJ if is_complex(x.dtype) else ASSIGN)(x)


@composite("angle")
def _ANGLE(z: Value) -> Value:
    re, im, is_origin = real(z), imag(z), z == 0
    # At the origin only the signs of the zeros count, and 1 or -1 in their place leaves no gradient.
    return arctan2(where(is_origin, im.detach(), im), where(is_origin, (1 / re.detach()).clip(-1, 1), re))


@public
def angle(z: ValueLike, deg: bool = False) -> Value:
    """The angle from the positive real axis, in [-pi, pi] or in degrees. Its gradient at 0 is 0.

    >>> phase = sg.angle(sg.fft.rfft(signal))
    """
    radians = _ANGLE(as_inexact(z))
    return radians * (180 / math.pi) if deg else radians


def as_pairs(z: Value) -> Value:
    """The real and imaginary parts along a new last axis, as they lie in memory."""
    return stack([REAL(z), IMAG(z)], -1)


def from_pairs(pairs: Value) -> Value:
    return COMPLEX(pairs[..., 0], pairs[..., 1])
