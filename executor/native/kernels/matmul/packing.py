"""Kernels that copy a strided matrix into panels: rows of whole vectors, one row for each term of k."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.codegen.llvm import F32, F64, I8, I64, Function, Val
from staticgraph.executor.native.codegen.transposing import run_length, runs_to_vectors
from staticgraph.executor.native.kernels.matmul.bfloat16 import narrowed
from staticgraph.executor.native.kernels.matmul.steps import NULL, A, C, Step, new_kernel
from staticgraph.executor.native.target import Target


class PackTable(NamedTuple):
    """What a packing kernel reads at run time. Strides are in bytes."""

    depth: int
    source_term: int
    panel_term: int
    columns: int
    source_column: int


class PackATable(NamedTuple):
    """What the kernel that copies A tile by tile reads at run time. Strides are in bytes."""

    depth: int
    source_term: int
    tile_term: int
    tiles: int
    tile_stride: int


def packing_step(target: Target, itemsize: int, source: int, table: PackTable, narrow: bool = False) -> Step:
    """Fill the panel at C from the matrix at `source`. Spare lanes get zeros or copies of the last column."""
    if table.source_column == itemsize:
        return Step(jit.load(generate_copy, target, itemsize, narrow), table, (source, C, NULL, NULL))
    lanes = target.lanes(itemsize)
    # Where each lane's column starts: in a full vector, then in the last one.
    offsets = [
        min(lane, last) * table.source_column for last in (lanes, (table.columns - 1) % lanes) for lane in range(lanes)
    ]
    piece = run_length(target, itemsize)
    in_pieces = table.source_term == itemsize and type(table.depth) is int and table.depth >= piece
    code = jit.load(generate_transpose, target, itemsize, piece if in_pieces else 1, narrow)
    return Step(code, (*table, *offsets), (source, C, NULL, NULL))


def _begin(target: Target, fields: Sequence[str]) -> tuple[Function, SimpleNamespace, Val, Val]:
    """A kernel, its table's words by name, what it reads and what it writes."""
    fn = new_kernel(target)
    words, source, packed = fn.parameters[:3]
    return fn, SimpleNamespace(**{name: fn.word(words, index) for index, name in enumerate(fields)}), source, packed


def _put(row: Val, panel: Val, column: Val, narrow: bool) -> None:
    stored = narrowed(row) if narrow else row
    row.fn.store(stored, panel.offset(stored.type, column))


def generate_copy(target: Target, itemsize: int, narrow: bool = False) -> Function:
    fn, table, source, panel = _begin(target, PackTable._fields)
    element, lanes = F32 if itemsize == 4 else F64, target.lanes(itemsize)
    vector = element.times(lanes)
    whole = table.columns & -lanes
    mask = fn.first_lanes(table.columns - whole, lanes)
    with fn.loop(0, table.depth, at_least_once=True) as term:
        old, new = source.offset(I8, term * table.source_term), panel.offset(I8, term * table.panel_term)
        with fn.loop(0, whole, lanes) as column:
            _put(fn.load(vector, old.offset(element, column)), new, column, narrow)
        with fn.when(whole < table.columns):
            _put(fn.load(vector, old.offset(element, whole), mask), new, whole, narrow)
    return fn


def packing_a_step(target: Target, itemsize: int, height: int, table: PackATable) -> Step:
    """Fill tiles at C from the transposed matrix at A. Each takes `height` consecutive elements of every term."""
    return Step(jit.load(generate_pack_a, target, itemsize, height), table, (A, C, NULL, NULL))


def generate_pack_a(target: Target, itemsize: int, height: int) -> Function:
    fn, table, source, tiles = _begin(target, PackATable._fields)
    piece = (F32 if itemsize == 4 else F64).times(height)
    with fn.loop(0, table.depth, at_least_once=True) as term:
        row, new = source.offset(I8, term * table.source_term), tiles.offset(I8, term * table.tile_term)
        with fn.loop(0, table.tiles, at_least_once=True) as tile:
            old = row.offset(piece, tile * height)
            fn.prefetch(old.offset(I8, table.source_term * 2))
            fn.store(fn.load(piece, old), new.offset(I8, tile * table.tile_stride))
    return fn


def generate_transpose(target: Target, itemsize: int, piece: int, narrow: bool = False) -> Function:
    """Read `piece` consecutive terms of each column at a time. With a piece of 1, any strides will do."""
    fn, table, source, panel = _begin(target, PackTable._fields)
    element, lanes = F32 if itemsize == 4 else F64, target.lanes(itemsize)
    with fn.loop(0, table.columns, lanes, at_least_once=True) as first:
        offsets = fn.parameters[0].offset(
            I64, (first + lanes < table.columns).select(fn.const(I64, 0), lanes) + len(PackTable._fields)
        )
        group = source.offset(I8, first * table.source_column)
        with fn.loop(0, table.depth, piece, at_least_once=True) as start:
            term = fn.intrinsic("smin", start, table.depth - piece)  # the last piece overlaps the one before
            old = group.offset(I8, term * table.source_term)
            pieces = [fn.load(element.times(piece), old.offset(I8, fn.word(offsets, lane))) for lane in range(lanes)]
            new = panel.offset(I8, term * table.panel_term)
            for row in runs_to_vectors(pieces):
                _put(row, new, first, narrow)
                new = new.offset(I8, table.panel_term)
    return fn
