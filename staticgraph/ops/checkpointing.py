"""A scan as a scan of short scans. Its gradient then keeps the outer one's carries, and runs each inner one again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from staticgraph.ir.context import context, using
from staticgraph.ir.dims import Size
from staticgraph.ir.graph import Op
from staticgraph.ir.scopes import Level, levels_of, within
from staticgraph.ops.control_ops import apply_scan, trace_scan_body
from staticgraph.ops.operands import as_value
from staticgraph.ops.views import CONCAT, slice_axis, with_shape

Step = Callable[[Any, list[Any], list[Any]], Sequence[Any]]  # (index, carry, x) -> the new carry, and then the ys


SEGMENTS, REST = "segments", "last steps"
_CHECKPOINT = "checkpoint"


def _parts() -> tuple[Level, Level]:
    """The levels that the two outer scans of one loop get in their scopes, for pictures and `check_nan`."""
    assert context.block is not None
    call = context.block.program.fresh_call()
    return Level(SEGMENTS, _CHECKPOINT, call), Level(REST, _CHECKPOINT, call)


def part_of(loop: Op) -> Level | None:
    """Which part of a checkpointed loop this is, if it is one."""
    return next((level for level in levels_of(loop.origin.scope)[-1:] if level.kind == _CHECKPOINT), None)


def _as_part(level: Level | None) -> using:
    origin, levels = context.origin, [] if level is None else [level]
    if origin is None:
        return using(scope=within(context.scope, "", levels))
    return using(origin=origin._replace(scope=within(origin.scope, "", levels)))


def _run(
    step: Step, first: Any, carry: list[Any], xs: list[Any], length: Size, reverse: bool, steps: Any,
    part: Level | None = None,
) -> list[Any]:  # fmt: skip
    """A part of the whole scan. Each step gets its index in the whole, on which its random draws depend."""
    body = trace_scan_body(lambda i, c, x: step(first + i, c, x), carry, xs)
    with _as_part(part):
        return apply_scan(body, carry, xs, length, reverse, steps)


def scan_in_segments(step: Step, carry: list[Any], xs: list[Any], length: Size, reverse: bool, size: int) -> list[Any]:
    """The outputs of a scan, from whole segments of `size` steps and then the rest."""
    count, segments, rest = len(carry), length // size, length % size
    whole, (of_segments, of_rest) = segments * size, _parts()

    def run_segments(carry: list[Any]) -> list[Any]:
        rows = [with_shape(slice_axis(x, 0, 0, whole), (segments, size, *x.shape[1:])) for x in xs]
        body = trace_scan_body(lambda i, c, x: _run(step, i * size, c, x, size, reverse, None), carry, rows)
        with _as_part(of_segments):
            outputs = apply_scan(body, carry, rows, segments, reverse, None)
        return [*outputs[:count], *(with_shape(ys, (whole, *ys.shape[2:])) for ys in outputs[count:])]

    def run_rest(carry: list[Any]) -> list[Any]:
        rows = [slice_axis(x, 0, whole, rest) for x in xs]
        return _run(step, as_value(whole), carry, rows, rest, reverse, None, of_rest)

    if rest == 0 or segments == 0:
        return run_segments(carry) if rest == 0 else run_rest(carry)
    earlier = (run_rest if reverse else run_segments)(carry)
    later = (run_segments if reverse else run_rest)(earlier[:count])
    pairs = zip(later[count:], earlier[count:]) if reverse else zip(earlier[count:], later[count:])
    return [*later[:count], *(with_shape(CONCAT(a, b, axis=0), (length, *a.shape[1:])) for a, b in pairs)]


def count_in_segments(step: Step, carry: list[Any], capacity: Size, steps: Any, size: int) -> list[Any]:
    """The carry after `steps` steps, which only a run knows. There is room for `capacity` segments."""
    segments, (of_segments, of_rest) = steps // size, _parts()
    body = trace_scan_body(lambda i, c, x: _run(step, i * size, c, [], size, False, None), carry, [])
    with _as_part(of_segments):
        carry = apply_scan(body, carry, [], capacity, False, segments)
    return _run(step, segments * size, carry, [], size, False, steps % size, of_rest)
