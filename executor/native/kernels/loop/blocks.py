"""Reading and writing an array across the way it lies, through a small block on the stack.

Gathering a vector at a time would touch a cache line for each lane, and with a stride of a power of two those lines
evict each other before the next vector comes back for them.
"""

from __future__ import annotations

from collections.abc import Callable

from staticgraph.executor.native.codegen.llvm import I32, I64, Function, Type, Val
from staticgraph.executor.native.codegen.transposing import run_length, runs_to_vectors, vectors_to_runs

BLOCK_ROWS = 16


def lane_offsets(fn: Function, stride: Val | int, lanes: int) -> Val:
    """Each lane's distance from the first, in as few bits as surely hold it."""
    if isinstance(stride, Val):
        return fn.vector(I64, range(lanes)) * stride
    return fn.vector(I32 if abs(stride) * lanes < 2**27 else I64, [lane * stride for lane in range(lanes)])


class Block:
    """Lane `l` of row `r` stands for the element `r + l * stride` from `start`."""

    def __init__(self, vector: Type, start: Val, stride: Val | int, rows: Val, mask: Val | None) -> None:
        self.fn: Function = start.fn
        self.vector, self.start, self.stride, self.rows, self.mask = vector, start, stride, rows, mask
        self.run = vector.times(min(vector.lanes, run_length(self.fn.target, vector.bits // 8)))
        self.memory = self.fn.stack(vector, BLOCK_ROWS)

    def row(self, index: Val) -> Val:
        return self.memory.offset(self.vector, index * self.vector.lanes)

    def fill(self) -> None:
        fn = self.fn

        def by_runs(first: Val, places: list[Val]) -> None:
            for index, vector in enumerate(runs_to_vectors([fn.load(self.run, place) for place in places])):
                fn.store(vector, self.row(first + index))

        self.visit(by_runs, lambda row, places: fn.store(fn.load(self.vector, places, self.mask), self.row(row)))

    def flush(self, accumulates: bool) -> None:
        fn = self.fn

        def put(value: Val, place: Val, mask: Val | None = None) -> None:
            fn.store(fn.load(value.type, place, mask) + value if accumulates else value, place, mask)

        def by_runs(first: Val, places: list[Val]) -> None:
            vectors = [fn.load(self.vector, self.row(first + index)) for index in range(self.run.lanes)]
            for run, place in zip(vectors_to_runs(vectors), places):
                put(run, place)

        self.visit(by_runs, lambda row, places: put(fn.load(self.vector, self.row(row)), places, self.mask))

    def visit(self, by_runs: Callable[[Val, list[Val]], None], by_lanes: Callable[[Val, Val], None]) -> None:
        """Whole runs of rows where every lane is real, and then the other rows one at a time."""
        fn, vector = self.fn, self.vector
        offsets, whole = [lane * self.stride for lane in range(vector.lanes)], self.rows & -self.run.lanes
        if self.mask is not None:
            whole = self.mask.lane(vector.lanes - 1).select(whole, 0)
        with fn.loop(0, whole, self.run.lanes) as first:
            start = self.start.offset(vector, first)
            by_runs(first, [start.offset(vector, offset) for offset in offsets])
        with fn.loop(whole, self.rows) as row:
            by_lanes(row, self.start.offset(vector, row).offset(vector, lane_offsets(fn, self.stride, vector.lanes)))
