"""A box of the product's index space, and ways to cut it into smaller boxes. Strides here are in bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

from staticgraph.executor.native.kernels.matmul.steps import Steps, repeat
from staticgraph.ir.extents import chosen


class Axis(NamedTuple):
    size: int
    a: int
    b: int
    c: int
    open_size: int | None = None  # an extent that is the real size; `size` is then the most that it can be

    @property
    def strides(self) -> tuple[int, int, int]:
        return self.a, self.b, self.c

    @property
    def real_size(self) -> int:
        return self.size if self.open_size is None else self.open_size

    def sized(self, size: int, open_size: int | None = None) -> Axis:
        return Axis(size, self.a, self.b, self.c, open_size)


Levels = tuple[Axis, ...]  # outermost first


class Work(NamedTuple):
    batch: Levels  # along which B varies
    rows: Levels  # which share B
    columns: Levels  # always one level
    terms: Levels
    accumulate: bool
    packed: bool  # B is in panels, and its column stride holds only from one panel's start to another's
    far: bool  # B may be outside the core's own caches
    a_tile: int = 0  # if not zero, A was copied tile by tile, and this stride takes the place of the rows'

    def along(self, field: int, levels: Levels) -> Work:
        return Work(*self[:field], levels, *self[field + 1 :])  # type: ignore[call-arg, arg-type]


BATCH, ROWS, COLUMNS, TERMS = range(4)
Body = Callable[[Work], Steps]


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def total(levels: Levels) -> int:
    size = 1
    for level in levels:
        size *= level.size
    return size


def merged(levels: Iterable[Axis]) -> Levels:
    """The same positions in the same order, in as few levels as can be, but at least one."""
    result: list[Axis] = []
    for level in levels:
        outer, size = result[-1] if result else None, level.real_size
        if outer and outer.strides == (size * level.a, size * level.b, size * level.c) and level.open_size is None:
            result[-1] = level.sized(outer.size * size, outer.open_size and outer.open_size * size)
        elif level.size > 1:
            result.append(level)
    return tuple(result) or (Axis(1, 0, 0, 0),)


def dense(levels: Levels, operand: str, stride: int) -> Levels:
    """The levels, with one operand laid out anew: its positions in order, `stride` apart."""
    result = []
    for level in reversed(levels):
        result.append(level._replace(**{operand: stride}))
        stride *= level.real_size
    return tuple(reversed(result))


def exchanged(work: Work) -> Work:
    """The same work with A and B trading places."""

    def trade(levels: Levels) -> Levels:
        return tuple(level._replace(a=level.b, b=level.a) for level in levels)

    return Work(trade(work.batch), trade(work.rows), trade(work.columns), trade(work.terms), *work[4:])


def loop_over(levels: Levels, steps: Steps) -> Steps:
    for level in reversed(levels):
        steps = repeat(steps, level.strides, 0, level.real_size)
    return steps


def cut(work: Work, field: int, limit: int, body: Body, unit: int = 1, last: Body | None = None) -> Steps:
    """Run `body` on even blocks of at most `limit` positions, or `last` on the final one if it is given.

    The innermost level is cut at multiples of `unit`.
    """
    levels: Levels = work[field]  # type: ignore[assignment]
    limit = max(limit, unit)
    if total(levels) <= limit:
        return (last or body)(work)
    outer, inner = levels[0], levels[1:]
    grain = 1 if inner else unit
    most = max(limit // total(inner) // grain, 1) * grain
    block = round_up(-(-outer.size // -(-outer.size // most)), grain)
    if outer.open_size is not None:
        return _cut_open(work, field, block, lambda part: cut(part, field, limit, body, unit))
    count = -(-outer.size // block)
    adds = field == TERMS and not work.accumulate  # the first block of a sum overwrites C, and the others add to it
    bounds = sorted({0, int(adds), count - 1 if last or outer.size % block else count, count})
    steps = []
    for start, stop in pairwise(bounds):
        size = min(block, outer.size - start * block)
        part = work.along(field, inner if inner and size == 1 else (outer.sized(size), *inner))
        if adds and start:
            part = part._replace(accumulate=True)
        inside = cut(part, field, limit, body, unit, last if stop == count else None)
        steps += repeat(inside, outer.strides, start * block, stop - start, block)
    return steps


def _cut_open(work: Work, field: int, block: int, body: Body) -> Steps:
    """Any number of whole blocks, and one more that is never empty. In a sum that one comes first, to overwrite C."""
    levels: Levels = work[field]  # type: ignore[assignment]
    level, inner = levels[0], levels[1:]
    count = chosen(_whole_blocks, level.open_size, block)
    rest = level.real_size - count * block
    whole = work.along(field, inner if inner and block == 1 else (level.sized(block), *inner))
    part = whole if block == 1 else work.along(field, (level.sized(block, rest), *inner))
    if field == TERMS:
        return body(part) + repeat(body(whole._replace(accumulate=True)), level.strides, rest, count, block)
    return repeat(body(whole), level.strides, 0, count, block) + repeat(body(part), level.strides, count * block)


def _whole_blocks(size: int, block: int) -> int:
    return (size - 1) // block
