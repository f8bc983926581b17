"""How many tiles a group of ops is cut into, and which thread takes which."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from staticgraph.ir.extents import Extent, chosen, typical
from staticgraph.ir.graph import Op, Variable
from staticgraph.ops.axes import SUMMED
from staticgraph.ops.control_ops import SCAN
from staticgraph.ops.registry import Kind, flops
from staticgraph.passes.lower.step import Options
from staticgraph.passes.tiling.grouping import RowGroup, viewed
from staticgraph.passes.tiling.shares import MAX_SPARES, Shares, partition

_TILE_BYTES = 1 << 20  # of activations, so that those alive together fit a second-level cache
_SCAN_ROWS = 48
_SHORT_TILE_COST = 0.05  # of time that is worth losing in each step, to have only one body to compile
_MAX_SEARCH = 64  # counts of tiles to try on each side of the best
_OPEN_TILES_PER_SPARE = 4  # that a share typically has; at the smallest sizes its tiles are then still large enough
_SIZE_BITS = 5  # that an open tile's size is rounded up to, so that shapes share the calls of whole tiles
_MIN_FLOPS = 2_000_000
_FLOPS_PER_SPARE_BYTE = 400  # a spare piece has sums of its own, which must cost about a hundredth of a share

# Time is guessed in flops of one core, of which a microsecond has about 100,000.
_FORK_FLOPS, _FORK_FLOPS_PER_THREAD = 100_000, 8_000
_FLOPS_PER_BYTE = 4  # that is brought to a core
_FLOPS_PER_ELEMENT = 8  # of a pointwise op
_MAX_EXCESS = 4  # of all the threads' weights and sums over the rows, which bounds the memory for sums
_UNSHARED_SUM_BYTES = 16 << 10
_BENEFIT_OF_THE_DOUBT = 1.2  # the guess leaves out that tiles keep their temporaries in cache


def _bytes(value: Variable) -> int:
    return typical(value.size) * value.dtype.itemsize


def _flops(op: Op) -> int:
    return typical(flops(op))


def _kept_sums(group: RowGroup) -> list[Variable]:
    return [value for value, axis in group.axes.items() if axis == SUMMED and group.is_output(value)]


class Cut(NamedTuple):
    tiles: int
    threads: int
    relative_time: float  # a guess, against leaving the ops whole
    best_size: float  # of a tile, in units, for the caches


def best_cut(group: RowGroup, options: Options) -> Cut | None:
    """How the group is best tiled, or None if its ops are better left whole."""
    threads, units = options.threads, typical(group.units)
    if options.tuning.always_tiles:
        size = -(-units // min(units, threads + units % 11))
        count = -(-units // size)
        return Cut(count, min(threads, count), 0, size) if count > 1 else None
    wanted, most, swept_bytes = _demands(group)
    if most < min(threads, 2):
        return None
    # Beyond `most`, threads spend more on the weights than on their rows, but so would those of a whole product.
    work = sum(map(_work, group.splits))
    useful = min(_MAX_EXCESS * most, units, _threads_worth_their_sums(group, work))
    count, used = tile_count(min(math.ceil(wanted), most), units, min(threads, useful))
    tiled = work * busiest_rows(count, units, used) / units + _FLOPS_PER_BYTE * swept_bytes + _fork_flops(used)
    relative_time = tiled / _time_when_whole(group.splits, threads)
    is_worthwhile = threads <= most or relative_time < _BENEFIT_OF_THE_DOUBT
    return Cut(count, used, relative_time, units / wanted) if count > 1 and is_worthwhile else None


def _threads_worth_their_sums(group: RowGroup, work: int) -> int:
    """Each thread shortens the others' shares, but has sums of its own, and one thread adds up all the small ones."""
    small = min(sum(map(_bytes, _kept_sums(group))), _UNSHARED_SUM_BYTES)
    return max(2, math.isqrt(work // (_FLOPS_PER_BYTE * small + 1)))


def _demands(group: RowGroup) -> tuple[float, int, int]:
    """How many tiles suit the caches, the most that are cheap, and the bytes of weights and sums that each sweeps."""
    rows: dict[Variable, None] = {}
    shared = dict.fromkeys(_kept_sums(group))
    units, products, work = typical(group.units), 0, 0
    for op, split in group.splits.items():
        if op.definition is SCAN:
            work = _flops(op)
            weights = sum(_bytes(x) for x, axis in zip(op.operands, split.operands) if x is not None and axis is None)
            if work >= _MIN_FLOPS and weights <= _TILE_BYTES:
                return (
                    units // _SCAN_ROWS or units / _SCAN_ROWS,
                    units // 2,
                    weights + sum(map(_bytes, _kept_sums(group))),
                )
        elif op.definition.kind is Kind.PRODUCT:
            products, work = products + 1, work + _flops(op)
            for value, axis in zip([*op.operands, *op.outputs], [*split.operands, *split.outputs]):
                if axis != SUMMED:
                    (shared if axis is None else rows)[viewed(value)] = None
    row_bytes, shared_bytes = sum(map(_bytes, rows)), 1 + sum(map(_bytes, shared))
    # Every tile goes through all the weights and sums, which should not outweigh its own rows.
    most = min(row_bytes // shared_bytes, units) if products > 1 and work >= _MIN_FLOPS else 0
    return row_bytes / max(_TILE_BYTES, shared_bytes), most, shared_bytes


def _work(op: Op) -> int:
    if op.definition.kind is Kind.VIEW:
        return 0
    return max(_flops(op), _FLOPS_PER_ELEMENT * typical(op.outputs[0].size))


def _fork_flops(threads: int) -> int:
    return _FORK_FLOPS + _FORK_FLOPS_PER_THREAD * threads if threads > 1 else 0


def _time_when_whole(ops: Iterable[Op], threads: int) -> float:
    """In flops of one core, if each product, and the loop beside it, is split between threads by itself."""
    total = 1.0
    for op in ops:
        used = max(1, min(threads, _work(op) // (2 * _FORK_FLOPS)))
        if op.definition is SCAN:
            total += typical(op.attrs["length"]) * _time_when_whole(op.blocks[0].ops, threads)
        elif op.definition.kind is Kind.PRODUCT:
            moved = sum(_bytes(viewed(value)) for value in [*op.operands, *op.outputs]) / math.sqrt(used)
            total += _work(op) / used + _FLOPS_PER_BYTE * moved + 2 * _fork_flops(used)
        elif op.definition.kind is Kind.COMPOSITE:  # such a kernel's tasks are coarse
            total += _work(op) / max(1, used / 2) + 2 * _fork_flops(used)
        else:
            total += _work(op) / used
    return total


def busiest_rows(count: int, units: int, threads: int) -> int:
    """The units of the thread that has the most. The last thread has the last tile, which may be short."""
    size, (even, longer) = -(-units // count), divmod(count, threads)
    if longer == 1 or threads == 1:
        return max(even * size * (threads > 1), (even + longer) * size - (count * size - units))
    return (even + (longer > 0)) * size


@functools.lru_cache(1024)
def tile_count(wanted: int, units: int, threads: int) -> tuple[int, int]:
    """A number of tiles near `wanted`, and how many of the threads to use: as few as make the longest share least."""
    choices = [(_count_near(wanted, units, used), used) for used in range(1, threads + 1)]
    return min(choices, key=lambda choice: busiest_rows(choice[0], units, choice[1]))


def _count_near(wanted: int, units: int, threads: int) -> int:
    best = threads * max(1, wanted // threads)
    near = range(max(threads, best // 2, best - _MAX_SEARCH), min(2 * best, best + _MAX_SEARCH, units) + 1)

    def cost(size: int) -> float:
        """The rows of the busiest thread, and a little more for a second body and for an unwanted size."""
        count = -(-units // size)
        extra = _SHORT_TILE_COST * (units % size > 0) + abs(math.log(count / best)) / 50
        return busiest_rows(count, units, threads) * (1 + extra)

    return -(-units // min(sorted({-(-units // n) for n in near}), key=cost, default=1))


class Tiling(NamedTuple):
    size: int  # of a whole tile, in units
    whole_tiles: int
    rest: int  # the size of one more tile, or 0
    shares: Shares


def tiling(group: RowGroup, cut: Cut, options: Options) -> Tiling:
    sum_bytes, work = sum(map(_bytes, _kept_sums(group))), sum(map(_flops, group.splits)) // cut.threads
    spares = MAX_SPARES if options.tuning.always_tiles else work // (_FLOPS_PER_SPARE_BYTE * (sum_bytes + 1))
    threads = min(cut.threads, cut.tiles)
    if isinstance(group.units, Extent):
        return _open_tiling(group.units, cut, threads, spares)
    size = -(-group.units // cut.tiles)
    return Tiling(size, *divmod(group.units, size), partition(cut.tiles, threads, spares))


def _open_tiling(units: int, cut: Cut, threads: int, spares: int) -> Tiling:
    """The pieces and the two bodies are fixed, so at every size each must have a tile."""
    spares = min(spares, MAX_SPARES, cut.tiles // (threads * _OPEN_TILES_PER_SPARE)) if threads > 1 else 0
    while units < threads * (1 + spares):
        threads, spares = (threads, 0) if spares else (threads // 2, 0)
    best = 2 ** round(math.log2(cut.best_size))  # groups with equal tiles share their products' calls
    size = chosen(_tile_size, units, best, threads, max(2, threads * (1 + spares)))
    count = (units - 1) // size
    return Tiling(size, count, units - count * size, partition(count + 1, threads, spares))


def _tile_size(units: int, best: float, threads: int, least_tiles: int) -> int:
    tiles = max(least_tiles, threads * (math.ceil(units / best) // threads))
    size = -(-units // tiles)
    size += -size % (1 << max(size.bit_length() - _SIZE_BITS, 0))
    return size if size * (least_tiles - 1) < units else units // least_tiles
