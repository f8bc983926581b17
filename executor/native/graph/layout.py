"""Index maps. A layout takes a flat index, splits it into digits, and gives each digit a stride.

A reshape does not change a layout at all, and every other view composes with it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from staticgraph.ir.extents import by_divisibility, divides

Mode = tuple[int, int]  # a digit's size and its stride


class Layout(NamedTuple):
    """`modes` runs from the slowest digit to the fastest. None has size 1 and no two could be merged."""

    modes: tuple[Mode, ...]
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod([size for size, _ in self.modes])


def layout_of(modes: Iterable[Mode], offset: int = 0) -> Layout:
    merged: list[Mode] = []
    for size, stride in modes:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size != 1:
            merged.append((size, stride))
    return Layout(tuple(merged), offset)


def identity(size: int) -> Layout:
    return Layout(((size, 1),) if size != 1 else ())


def repeated(size: int) -> Layout:
    return Layout(((size, 0),) if size != 1 else ())


def dense_strides(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return strides


@functools.lru_cache(4096)
def broadcasting(small: tuple[int, ...], large: tuple[int, ...]) -> Layout:
    strides = [0 if size == 1 else stride for size, stride in zip(small, dense_strides(small))]
    return layout_of(zip(large, [0] * (len(large) - len(small)) + strides))


def permuting(shape: Sequence[int], order: Sequence[int]) -> Layout:
    """From an index of the transposed array to the index in the original."""
    strides = dense_strides(shape)
    return layout_of((shape[axis], strides[axis]) for axis in order)


def region(shape: Sequence[int], starts: Sequence[int], steps: Sequence[int], sizes: Sequence[int]) -> Layout:
    strides = dense_strides(shape)
    offset = sum(start * stride for start, stride in zip(starts, strides))
    return layout_of(((size, step * stride) for size, step, stride in zip(sizes, steps, strides)), offset)


@functools.lru_cache(16384)
def compose(outer: Layout, inner: Layout) -> Layout | None:
    """The layout of `outer(inner(index))`, or None where a carry between digits makes it no layout."""
    if len(outer.modes) <= 1:
        stride = outer.modes[0][1] if outer.modes else 0
        return layout_of([(size, step * stride) for size, step in inner.modes], outer.offset + inner.offset * stride)
    sizes = [size for size, _ in outer.modes]
    weights = dense_strides(sizes)
    digits = _digits(inner.offset, weights)
    low, high, modes = list(digits), list(digits), []
    for size, stride in inner.modes:
        pieces = []
        while size not in (0, 1) and stride:
            digit = next(i for i, weight in enumerate(weights) if divides(weight, stride))
            step = stride // weights[digit]
            count = _steps_within(size, abs(step), sizes[digit])
            if count in (0, 1):
                return None
            (high if step > 0 else low)[digit] += step * (count - 1)
            pieces.append((count, step * outer.modes[digit][1]))
            size, stride = size // count, stride * count
        modes += [(size, 0), *pieces[::-1]]
    if any(a < 0 or b >= size for a, b, size in zip(low, high, sizes)):
        return None
    return layout_of(modes, outer.offset + sum(digit * stride for digit, (_, stride) in zip(digits, outer.modes)))


def _digits(index: int, weights: Sequence[int]) -> list[int]:
    digits = []
    for weight in weights:
        digits.append(index // weight if divides(weight, index) or index >= weight else 0)
        index -= digits[-1] * weight
    return digits


def _steps_within(count: int, step: int, size: int) -> int:
    """How many of `count` steps stay within a digit of that size, or 0 if they leave it halfway."""
    if divides(step, size) and divides(size // step, count):
        return size // step
    return count if step * (count - 1) < size else 0


@functools.lru_cache(4096)
def cuts(layout: Layout) -> frozenset[int]:
    """The boundaries between its digits, each as the size of everything that runs faster."""
    return frozenset(dense_strides([size for size, _ in layout.modes])[:-1])


def nest(boundaries: Iterable[int]) -> bool:
    """Whether one loop nest can have all these cuts."""
    return all(itertools.starmap(divides, itertools.pairwise(sorted(boundaries, key=by_divisibility))))


def sizes_between(boundaries: Iterable[int], size: int) -> list[int]:
    """The loop nest with these cuts, outermost first."""
    chain = sorted({1, size, *boundaries}, key=by_divisibility, reverse=True)
    return [larger // smaller for larger, smaller in itertools.pairwise(chain)]


def split(layout: Layout, shape: Sequence[int]) -> list[list[Mode]] | None:
    """The modes of each axis of `shape`, or None if a digit straddles two axes."""
    modes, axes = list(layout.modes), []
    for length in reversed(shape):
        taken = []
        while length not in (0, 1):
            size, stride = modes.pop()
            if size != length and divides(length, size):
                modes.append((size // length, stride * length))
                size = length
            if not divides(size, length):
                return None
            taken.append((size, stride))
            length //= size
        axes.append(taken[::-1])
    return axes[::-1]


def strides_along(layout: Layout, shape: Sequence[int]) -> tuple[int, ...] | None:
    """One stride per axis, if that is enough."""
    axes = split(layout, shape)
    if axes is None or any(len(modes) > 1 for modes in axes):
        return None
    return tuple([modes[0][1] if modes else 0 for modes in axes])


@functools.lru_cache(4096)
def covers_once(layout: Layout, size: int) -> bool:
    """Whether it reaches each of `size` elements exactly once."""
    reach = 1
    for count, stride in sorted(layout.modes, key=lambda mode: by_divisibility(mode[1])):
        if abs(stride) != reach:
            return False
        reach *= count
    return reach == size
