"""The sizes of a convolution or a pooling over one or two spatial axes, as its kernels want them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph.executor.native.target import Target
from staticgraph.ir.dims import Shape
from staticgraph.ir.dtypes import is_float
from staticgraph.ir.value import Spec


class Geometry(NamedTuple):
    """A signal is an image of one row."""

    dtype: str
    batch: int
    inputs: int  # channels
    outputs: int
    groups: int
    size: tuple[int, int]  # of the input
    positions: tuple[int, int]  # the size of the result
    kernel: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    padding: tuple[int, int]  # before the input; what comes after it follows from the positions


def geometry_of(x: Spec, weight: Shape, y: Shape | None, attrs: Mapping[str, Any]) -> Geometry | None:
    """From the channels-last input and, if it is given, the result. None unless there is a kernel for such sizes."""
    stride, dilation, padding, groups = (attrs[name] for name in ("stride", "dilation", "padding", "groups"))
    (batch, *size, inputs), rank = x.shape, x.ndim - 2
    if rank not in (1, 2) or not len(weight) - 2 == len(stride) == len(dilation) == len(padding) == rank:
        return None
    if not is_float(x.dtype) or any(n < 1 for n in (*x.shape, *weight, *stride, *dilation)):
        return None
    if any(n < 0 for pair in padding for n in pair):
        return None
    per_axis = zip(size, padding, dilation, weight[2:], stride)
    positions = [(n + sum(pads) - gap * (taps - 1) - 1) // step + 1 for n, pads, gap, taps, step in per_axis]
    if inputs != weight[1] * groups or any(n < 1 for n in positions) or y not in (None, (batch, *positions, weight[0])):
        return None
    pairs = [*(_pair(n, 1) for n in (size, positions, weight[2:], stride, dilation)), _pair([p[0] for p in padding], 0)]
    return Geometry(x.dtype.name, batch, inputs, weight[0], groups, *pairs)


def _pair(sizes: Sequence[int], of_one_row: int) -> Any:
    return (of_one_row, *sizes)[-2:]


def channel_lanes(target: Target, dtype: str, channels: int) -> int:
    """The widest vectors that cover the channels with no mask."""
    return math.gcd(target.lanes(np.dtype(dtype).itemsize), channels)
