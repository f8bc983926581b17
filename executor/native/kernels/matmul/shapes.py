"""The shapes of register tiles, and which way their vectors run.

Vectors usually run along the rows of C. With swapped operands, C' = B' A' is computed instead: they run down C's
columns, and each tile is transposed as it is stored. With a transposed A, that fills the lanes that a narrow C would
waste, and spares a transposed B its packing.
"""

from __future__ import annotations

import functools

from staticgraph.executor.native.codegen.transposing import run_length
from staticgraph.executor.native.kernels.matmul.work import Work, total
from staticgraph.executor.native.target import Target
from staticgraph.ir.extents import chosen
from staticgraph.passes.tuning import MatmulTuning

_MAX_ROWS = 12  # each row's offset in A takes a general register
# Costs are in vector multiply-adds.
_PACKING_COST = 7  # of transposing one vector of B through memory
_STORING_COST = 2  # of one piece of a swapped tile
# By the number of vector registers, then by a tile's width in vectors: its time over that of the best width.
_SLOWDOWNS = {32: {4: 1.0, 3: 1.03, 5: 1.03, 2: 1.08, 1: 1.5}, 16: {3: 1.0, 2: 1.05, 1: 1.5}}
_MIN_GAIN = 1.1  # where swapping spares no packing, since it reads A in a worse order


def tallest_tile(target: Target, vectors: int) -> int:
    """The most rows whose sums fit in registers beside one row of B and one element of A."""
    spare = target.vector_registers - vectors - (1 if target.has_fma else 2)
    rows = min(spare // vectors, _MAX_ROWS)
    return 8 if rows == 9 else rows  # eight divides more sizes, so it needs fewer kernels


@functools.lru_cache(maxsize=1024)
def best_panel(target: Target, vectors: int, least_height: int = 1) -> tuple[int, float]:
    """How many vectors wide to cut B's panels when its rows are `vectors` long, and what one such row then costs."""
    slowdown = _SLOWDOWNS[target.vector_registers]

    def cost(width: int) -> float:
        whole, rest = divmod(vectors, width)
        return whole * width * slowdown[width] + rest * slowdown.get(rest, 0)

    widths = [width for width in slowdown if width <= vectors and tallest_tile(target, width) >= least_height]
    width = min(widths, key=cost)
    return width, cost(width)


def swapped_panel(target: Target, vectors: int, rows: int) -> tuple[int, float]:
    """As `best_panel`. Tall tiles are stored in fewer pieces, and one that takes all the rows reads B once."""
    tallest = tallest_tile(target, 2)
    return best_panel(target, vectors, rows if rows <= tallest else min(tallest, 8))


def tile_heights(rows: int, tallest: int) -> list[tuple[int, int]]:
    """(height, count) pairs that cover the rows with no short tile, and with few distinct heights."""
    tiles = -(-rows // tallest)
    missing = tiles * tallest - rows
    for drop in (tallest // 3, 1):
        if drop and missing % drop == 0 and missing // drop <= tiles:
            pairs = [(tallest, tiles - missing // drop), (tallest - drop, missing // drop)]
            break
    else:
        height, taller = divmod(rows, tiles)
        pairs = [(height + 1, taller), (height, tiles - taller)]
    return [pair for pair in pairs if pair[1]]


def open_heights(rows: int, tallest: int) -> list[tuple[int, int]]:
    """`tile_heights` for an open number of rows: always two pairs, of which the second may count no tile."""
    return [(chosen(_entry, rows, tallest, pair, 0), chosen(_entry, rows, tallest, pair, 1)) for pair in (0, 1)]


@functools.lru_cache(maxsize=4096)
def _entry(rows: int, tallest: int, pair: int, field: int) -> int:
    pairs = tile_heights(rows, tallest)
    return (pairs[pair] if pair < len(pairs) else (pairs[0][0], 0))[field]


def swapped_heights(rows: int, tallest: int) -> list[tuple[int, int]]:
    """(height, count) pairs that cover the rows, mostly with heights that are stored in one piece."""
    usual = 8 if tallest >= 8 else tallest
    count, rest = divmod(rows, usual)
    if count and 0 < rest <= tallest - usual:
        count, rest = count - 1, rest + usual
    return [(height, repeats) for height, repeats in ((usual, count), (rest, 1)) if height and repeats]


def row_pieces(length: int, target: Target, itemsize: int) -> list[int]:
    """The powers of two in which a row of C is stored."""
    longest = run_length(target, itemsize)
    return [longest] * (length // longest) + [piece for piece in (4, 2, 1) if length % longest & piece]


def is_worth_swapping(work: Work, target: Target, itemsize: int, tuning: MatmulTuning) -> bool:
    row, (column,), depth, lanes = work.rows[-1], work.columns, total(work.terms), target.lanes(itemsize)
    if row.a != itemsize or tuning.always_swaps:
        return row.a == itemsize
    across = -(-column.size // lanes)
    plain = row.size * best_panel(target, across)[1]
    if column.b != itemsize:
        plain += across * _PACKING_COST / total(work.rows[:-1])
    else:
        plain /= _MIN_GAIN
    vectors, cost = swapped_panel(target, -(-row.size // lanes), column.size)
    heights = swapped_heights(column.size, tallest_tile(target, vectors))
    pieces = sum(count * len(row_pieces(height, target, itemsize)) for height, count in heights)
    stores = row.size * pieces * -(-depth // tuning.slice_depth)
    return depth * column.size * cost + stores * _STORING_COST < depth * plain
