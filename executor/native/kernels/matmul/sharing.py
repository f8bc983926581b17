"""Dividing a product among threads. Sums are not divided here, so threads need not meet."""

from __future__ import annotations

import functools
import itertools
import math

from staticgraph.executor.native.kernels.matmul.steps import Steps, repeat
from staticgraph.executor.native.kernels.matmul.work import Axis, Body, Work, total
from staticgraph.passes.tuning import MatmulTuning

_MIN_SPARE = 4  # in least shares, of a piece that is set aside for work stealing
_FETCH_COST = 8  # of bringing one vector of an operand to a core, in multiply-adds

Box = tuple[range, ...]  # along batch, rows and columns


def share(
    work: Work, threads: int, tile: tuple[int, int], lanes: int, body: Body, tuning: MatmulTuning
) -> tuple[list[list[Steps]], float]:
    """The pieces of each thread worth using, and the busiest one's part of the work.

    They form a grid over batch, rows and columns, cut at multiples of `tile`.
    """
    grid = _Grid(work, tile, lanes, tuning)
    threads = min(threads, grid.effort(grid.whole) // tuning.min_share)
    if threads <= 1:
        return [[body(work)]], 1.0
    plan = functools.cache(body)

    def steps(box: Box) -> Steps:
        axes, rows_at = tuple(map(_part, grid.axes, box)), len(work.batch)
        starts = [_position(axis, span.start) for axis, span in zip(grid.axes, box)]
        moves = [sum(start * axis.strides[operand] for start, axis in zip(starts, axes)) for operand in range(3)]
        return repeat(plan(work._replace(batch=axes[:rows_at], rows=axes[rows_at:-1], columns=axes[-1:])), moves, 1)

    boxes = grid.boxes(threads)
    pieces = [[steps(piece) for piece in (grid.pieces(box) if len(boxes) > 1 else [box])] for box in boxes]
    return pieces, max(map(grid.effort, boxes)) / grid.effort(grid.whole)


def _position(axis: Axis, planned: int) -> int:
    """An open axis shrinks evenly to its real size."""
    return planned if axis.open_size is None else axis.open_size * planned // axis.size


def _part(axis: Axis, span: range) -> Axis:
    is_open = axis.open_size is not None
    return axis.sized(len(span), _position(axis, span.stop) - _position(axis, span.start) if is_open else None)


class _Grid:
    def __init__(self, work: Work, tile: tuple[int, int], lanes: int, tuning: MatmulTuning) -> None:
        self.axes, self.rows_at = (*work.batch, *work.rows, *work.columns), len(work.batch)
        self.lanes, self.depth, self.tuning = lanes, total(work.terms), tuning
        units = [1] * (len(self.axes) - 2) + [*tile]
        units = [unit if axis.open_size is None else 2 for axis, unit in zip(self.axes, units)]  # none shrinks away
        self.units = [unit if axis.c else axis.size for axis, unit in zip(self.axes, units)]
        self.whole: Box = tuple(range(axis.size) for axis in self.axes)

    def effort(self, box: Box) -> int:
        return math.prod(map(len, box[:-1])) * -(-len(box[-1]) // self.lanes) * self.depth

    def cost(self, box: Box) -> float:
        """For each term of the sum."""
        rows, vectors = math.prod(map(len, box[self.rows_at : -1])), -(-len(box[-1]) // self.lanes)
        entries = math.prod(map(len, box[: self.rows_at]))
        return entries * (rows * vectors + _FETCH_COST * (vectors + rows / self.lanes))

    def boxes(self, threads: int) -> list[Box]:
        grains = [-(-len(span) // unit) for span, unit in zip(self.whole, self.units)]

        def largest(parts: list[int]) -> Box:
            spans = zip(self.whole, grains, self.units, parts)
            return tuple(span[: -(-grain // count) * unit] for span, grain, unit, count in spans)

        def refined(parts: list[int], factor: int) -> list[int]:
            choices = ([*parts[:i], min(parts[i] * factor, grain), *parts[i + 1 :]] for i, grain in enumerate(grains))
            return min(choices, key=lambda choice: self.cost(largest(choice)))

        # Some numbers of threads, such as a large prime, make a worse grid than a smaller number does.
        grids = {1: [1] * len(grains)}
        parts = grids[1]
        for count in range(2, threads + 1):
            factor = next(factor for factor in range(2, count + 1) if count % factor == 0)
            grids[count] = refined(grids[count // factor], factor)
            new, old = largest(grids[count]), largest(parts)
            if self.cost(new) < self.cost(old) and self.effort(new) <= self.effort(old):
                parts = grids[count]
        cuts = [
            [span[grain * i // count * unit : grain * (i + 1) // count * unit] for i in range(count)]
            for span, grain, unit, count in zip(self.whole, grains, self.units, parts)
        ]
        return list(itertools.product(*cuts))

    def pieces(self, box: Box) -> list[Box]:
        """About three quarters of the box and then two eighths, as far as such cuts are cheap."""
        pieces, least = [box], _MIN_SPARE * self.tuning.min_share
        allowance = self.tuning.max_cutting_cost * self.cost(box)
        for part in (4, 2):
            choices = [
                pair
                for axis in range(len(box))
                if (pair := self.cut(pieces[-1], axis, part)) and self.effort(pair[1]) >= least
            ]
            best = min(choices, key=lambda pair: sum(map(self.cost, pair)), default=None)
            if not best or sum(map(self.cost, best)) - self.cost(pieces[-1]) > allowance:
                break
            pieces[-1:] = best
        return pieces

    def cut(self, box: Box, axis: int, part: int) -> tuple[Box, Box] | None:
        """The box with about one `part`th of it cut off the end, if the axis allows that."""
        span, unit = box[axis], self.units[axis]
        kept = round(len(span) * (1 - 1 / part) / unit) * unit
        if not 0.6 < (len(span) - kept) * part / len(span) < 1.4:
            return None
        return (*box[:axis], span[:kept], *box[axis + 1 :]), (*box[:axis], span[kept:], *box[axis + 1 :])
