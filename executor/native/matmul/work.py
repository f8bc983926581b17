"""A box of the product's index space, and ways to cut it into smaller boxes. Strides here are in bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from staticgraph.executor.native.matmul.steps import Steps, repeat


class Axis(NamedTuple):
    size: int
    a: int
    b: int
    c: int

    def sized(self, size: int) -> Axis:
        return Axis(size, self.a, self.b, self.c)


Levels = tuple[Axis, ...]  # outermost first


class Work(NamedTuple):
    batch: Levels  # along which B varies
    rows: Levels  # which share B
    columns: Levels  # always one level
    terms: Levels
    accumulate: bool
    packed: bool  # B is in panels, and its column stride holds only from one panel's start to another's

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
        size, a, b, c = level
        if result and result[-1][1:] == (size * a, size * b, size * c):
            result[-1] = level.sized(result[-1].size * size)
        elif size > 1:
            result.append(level)
    return tuple(result) or (Axis(1, 0, 0, 0),)


def dense(levels: Levels, operand: str, stride: int) -> Levels:
    """The levels, with one operand laid out anew: its positions in order, `stride` apart."""
    result = []
    for level in reversed(levels):
        result.append(level._replace(**{operand: stride}))
        stride *= level.size
    return tuple(reversed(result))


def loop_over(levels: Levels, steps: Steps) -> Steps:
    for level in reversed(levels):
        steps = repeat(steps, level[1:], 0, level.size)
    return steps


def cut(work: Work, field: int, limit: int, body: Body, unit: int = 1) -> Steps:
    """Run `body` on even blocks of at most `limit` positions. The innermost level is cut at multiples of `unit`."""
    levels: Levels = work[field]  # type: ignore[assignment]
    limit = max(limit, unit)
    if total(levels) <= limit:
        return body(work)
    outer, inner = levels[0], levels[1:]
    grain = 1 if inner else unit
    most = max(limit // total(inner) // grain, 1) * grain
    block = round_up(-(-outer.size // -(-outer.size // most)), grain)

    def part(size: int, later: bool) -> Steps:
        smaller = work.along(field, inner if inner and size == 1 else (outer.sized(size), *inner))
        return cut(smaller._replace(accumulate=True) if later else smaller, field, limit, body, unit)

    count, rest = divmod(outer.size, block)
    first = int(field == TERMS and not work.accumulate)  # the first block of a sum overwrites C
    steps = part(block, False) if first else []
    if count > first:
        steps = steps + repeat(part(block, bool(first)), outer[1:], first * block, count - first, block)
    return steps + repeat(part(rest, bool(first)), outer[1:], count * block) if rest else steps
