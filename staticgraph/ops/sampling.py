"""Reading an image or a volume at points that lie between its elements."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import NamedTuple

from staticgraph.ir.dims import Size, may_equal
from staticgraph.ir.dtypes import int64
from staticgraph.ir.value import Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.creation import iota_along
from staticgraph.ops.elementwise import add_n, clip, maximum, where
from staticgraph.ops.gathering import GATHER
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_choice, as_value, promote
from staticgraph.ops.registry import composite
from staticgraph.ops.resizing import cubic_kernel
from staticgraph.ops.rounding import floor, round
from staticgraph.ops.views import move_axis, with_last_axis, with_shape

__all__ = ["grid_sample"]

_MODES = ("bilinear", "nearest", "bicubic")
_PADDING_MODES = ("zeros", "border", "reflection")


class _Neighbour(NamedTuple):
    """For each point, one of the elements around it along one axis."""

    place: Value  # a whole number, which may lie outside
    weight: Value


def _brought_inside(place: Value, size: Value, padding_mode: str, align_corners: bool) -> Value:
    if padding_mode == "zeros":
        return place
    if padding_mode == "reflection":
        low, span = (0, maximum(size - 1, 1)) if align_corners else (-0.5, size)
        phase = (place - low) % (2 * span)
        place = where(phase < span, phase, 2 * span - phase) + low
    return where(place <= 0, 0, where(place >= size - 1, size - 1, place))


def _neighbours(coordinate: Value, length: Size, mode: str, padding_mode: str, align_corners: bool) -> list[_Neighbour]:
    size = as_value(length, coordinate.dtype)
    place = (coordinate + 1) / 2 * (size - 1) if align_corners else ((coordinate + 1) * size - 1) / 2
    inside = functools.partial(_brought_inside, size=size, padding_mode=padding_mode, align_corners=align_corners)
    if mode == "bicubic":
        first = floor(place)
        part = place - first
        distances = (1 + part, part, 1 - part, 2 - part)
        return [_Neighbour(inside(first + i), cubic_kernel(d)) for i, d in enumerate(distances, -1)]
    place = inside(place)
    if mode == "nearest":
        return [_Neighbour(round(place), as_value(1, place.dtype))]
    first = floor(place)
    return [_Neighbour(first, 1 - (place - first)), _Neighbour(first + 1, place - first)]


@composite("grid_sample")
def _GRID_SAMPLE(x: Value, grid: Value, mode: str, padding_mode: str, align_corners: bool) -> Value:
    as_choice(mode, _MODES, "mode")
    as_choice(padding_mode, _PADDING_MODES, "padding_mode")
    rank, sizes = x.ndim - 2, x.shape[2:]
    expect(rank > 0 and 0 not in sizes, "an input of shape [batch,channels,...] with elements along each axis", x)
    fits = grid.ndim == x.ndim and may_equal(grid.shape[0], x.shape[0]) and may_equal(grid.shape[-1], rank)
    expect(fits, f"a grid of shape [batch,...,{rank}] with {x.ndim} axes for {x.spec}", grid)
    grid = with_shape(grid, (x.shape[0], *grid.shape[1:-1], rank))
    image, sample = move_axis(x, 1, -1), iota_along(grid.shape[:-1], 0)
    along_each_axis = [
        _neighbours(grid[..., rank - 1 - axis], size, mode, padding_mode, align_corners)
        for axis, size in enumerate(sizes)
    ]
    terms = []
    for corner in itertools.product(*along_each_axis):
        places = [clip(as_value(neighbour.place, int64), 0, size - 1) for neighbour, size in zip(corner, sizes)]
        is_inside = functools.reduce(operator.and_, (n.place == place for n, place in zip(corner, places)))
        weight = functools.reduce(operator.mul, (neighbour.weight for neighbour in corner))
        element = where(with_last_axis(is_inside), GATHER(image, sample, *places), 0)
        terms.append(element * with_last_axis(weight))
    return move_axis(add_n(terms), -1, 1)


@public
def grid_sample(
    x: ValueLike, grid: ValueLike, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = False
) -> Value:
    """[batch, channels, height, width] read at a grid of [batch, rows, columns, 2] points (x, y) from -1 to 1.

    A volume takes points (x, y, z). `mode` is "bilinear", "nearest" or "bicubic". Outside the input it reads "zeros",
    the "border" or a "reflection". Both the input and the grid have gradients.

    >>> warped = sg.grid_sample(images, identity + flow, padding_mode="border")
    """
    x, grid = promote(x, grid, floating=True)
    return _GRID_SAMPLE(x, grid, mode=mode, padding_mode=padding_mode, align_corners=bool(align_corners))
