"""Dividing a product among threads. Sums are never divided, so threads need not meet."""

from __future__ import annotations

import functools
import itertools
import math

from staticgraph.executor.native.matmul.steps import Steps, repeat
from staticgraph.executor.native.matmul.work import Body, Work, total

_LEAST_SHARE = 12_000  # vector multiply-adds: about two microseconds, where waking a thread costs one
_FETCH_COST = 8  # of bringing one vector of an operand to a core, in multiply-adds


def share(work: Work, threads: int, tile: tuple[int, int], lanes: int, body: Body) -> list[Steps]:
    """At most one task for each thread: a grid over batch, rows and columns, cut at multiples of `tile`."""
    axes = (*work.batch, *work.rows, *work.columns)
    rows_at = len(work.batch)
    units = [1] * (len(axes) - 2) + [*tile]
    grains = [-(-axis.size // unit) if axis.c else 1 for axis, unit in zip(axes, units)]
    depth = total(work.terms)
    effort = total(axes[:-1]) * -(-axes[-1].size // lanes) * depth
    threads = min(threads, effort // _LEAST_SHARE)
    if threads <= 1:
        return [body(work)]

    def cost(parts: list[int]) -> float:
        sizes = [
            min(-(-grain // count) * unit, axis.size) if count > 1 else axis.size
            for axis, grain, unit, count in zip(axes, grains, units, parts)
        ]
        rows, vectors = math.prod(sizes[rows_at:-1]), -(-sizes[-1] // lanes)
        return math.prod(sizes[:rows_at]) * (rows * vectors + _FETCH_COST * (vectors + rows / lanes))

    parts = [1] * len(axes)
    for factor in _prime_factors(threads):
        choices = ([*parts[:i], min(parts[i] * factor, grains[i]), *parts[i + 1 :]] for i in range(len(axes)))
        parts = min(choices, key=cost)

    plan = functools.cache(body)
    tasks = []
    for position in itertools.product(*map(range, parts)):
        starts, box = [], []
        for axis, grain, unit, count, index in zip(axes, grains, units, parts, position):
            start, stop = (grain * i // count * unit for i in (index, index + 1))
            starts.append(start)
            box.append(axis.sized((axis.size if index == count - 1 else stop) - start))
        steps = plan(work._replace(batch=tuple(box[:rows_at]), rows=tuple(box[rows_at:-1]), columns=(box[-1],)))
        moves = [sum(start * axis[operand] for start, axis in zip(starts, axes)) for operand in (1, 2, 3)]
        tasks.append(repeat(steps, moves, 1))
    return tasks


def _prime_factors(number: int) -> list[int]:
    """Largest first."""
    for factor in range(2, math.isqrt(number) + 1):
        if number % factor == 0:
            return [*_prime_factors(number // factor), factor]
    return [number]
