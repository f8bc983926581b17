"""Finding the ops of one layer that lie between two batch norms' sums, and seeing their values as rows of channels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from staticgraph.ir.extents import typical
from staticgraph.ir.graph import Op, Variable
from staticgraph.ops.axes import SUMMED, splits
from staticgraph.ops.reductions import SUM
from staticgraph.ops.registry import Kind, flops
from staticgraph.passes.rewriter.rules import made_by

_MAX_PRODUCTS = 2  # a layer's two gradients
_MAX_FLOPS_PER_BYTE = 32  # of its rows; a product with more is not held up by memory
_MAX_WEIGHT_BYTES = 256 << 10  # that every tile goes through
_NARROWEST = 16  # the widest value of a run is at most about this many times the size of the others
_BY_IMAGE = {0, None, SUMMED}


def typical_bytes(value: Variable) -> int:
    return typical(value.size) * value.dtype.itemsize


def _keeps_order(op: Op) -> bool:
    """Whether it is a view with the same elements in the same order."""
    if op.type == "transpose":
        moved = [axis for axis in op.attrs["axes"] if op.operands[0].shape[axis] != 1]
        return moved == sorted(moved)
    return op.type == "reshape" or (op.type == "windows" and {*op.attrs["sizes"], *op.attrs["strides"]} == {1})


def source(value: Variable) -> Variable:
    while value.op is not None and _keeps_order(value.op):
        value = value.op.operands[0]
    return value


def _is_view(op: Op | None) -> bool:
    return op is not None and op.definition.kind is Kind.VIEW


def is_convolution(op: Op) -> bool:
    """Whether it is a claimed product of images, which can only be cut between one image and the next."""
    return op.definition.body is not None and len(op.definition.linear_in) == 2 and op.operands[0].ndim > 2


def _rows_of(op: Op) -> tuple[list[Variable | None], bool] | None:
    """If the op works row by row: for each operand its rows, or None if it is read whole; and whether it sums them."""
    if len(op.outputs) != 1 or op.definition.may_fail or not op.operands or None in op.operands:
        return None
    (y,), x = op.outputs, op.operands[0]
    if any(0 in value.shape for value in (*op.operands, y)):
        return None
    if op.definition.kind is Kind.POINTWISE and y.ndim > 1:
        is_plain = all(x.shape == y.shape or math.prod(x.shape[:-1]) == 1 for x in op.operands)
        return ([x if x.shape == y.shape else None for x in op.operands], False) if is_plain else None
    if op.definition is SUM:
        return ([x], True) if x.ndim > 1 and op.attrs["axis"] == tuple(range(x.ndim - 1)) else None
    if op.type == "matmul" and x.ndim == op.operands[1].ndim == 2:
        turned = made_by(x, "transpose")
        if turned is not None and turned.attrs["axes"] == (1, 0):
            return [turned.operands[0], op.operands[1]], True
        return [x, None], False
    if is_convolution(op) and (split := next(splits(op), None)) and {*split.operands, *split.outputs} <= _BY_IMAGE:
        return [None if axis is None else x for x, axis in zip(op.operands, split.operands)], split.outputs == (SUMMED,)
    return None


class Run:
    """Consecutive ops, sorted into those that go through a tile together and those that come before and after."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.members: dict[Op, list[Variable | None]] = {}  # with the rows of their operands
        self.sums: set[Variable] = set()
        self.products: list[Op] = []
        self.first_rows: set[Op] = set()  # slices of members, which are computed again beforehand
        self.after: set[Op] = set()
        self.results: set[Variable] = set()  # of its products and sums, and what follows from them
        self.settled = 0  # how many ops it had when it took the last of those

    def admit(self, op: Op) -> bool:
        if (found := _rows_of(op)) is None:
            return False
        rows, is_summed = found
        cut = [source(x) for x in rows if x is not None]
        whole = [x for x, own in zip(op.operands, rows) if own is None]
        if any(_is_view(x.op) or x.op in self.after or x in self.sums for x in cut) or any(map(self.makes, whole)):
            return False
        if op.definition is not SUM and op.definition.kind is not Kind.POINTWISE:
            (y,) = op.outputs
            moved, weights = (cut, [y]) if is_summed else ([*cut, y], whole)
            is_light = sum(map(typical_bytes, weights)) <= _MAX_WEIGHT_BYTES
            is_light &= typical(flops(op)) <= _MAX_FLOPS_PER_BYTE * sum(map(typical_bytes, moved))
            if not is_light or len(self.products) == _MAX_PRODUCTS:
                return False
            self.products.append(op)
        self.members[op] = rows
        if op.definition.kind is not Kind.POINTWISE or not self.results.isdisjoint(cut):
            self.results.update(op.outputs)
            self.settled = len(self.ops) + 1
        self.sums.update(op.outputs if is_summed else ())
        return True

    def makes(self, value: Variable) -> bool:
        return value.op in self.members or value.op in self.after

    def take(self, op: Op, is_large: bool) -> bool:
        """False if the run ends before this op."""
        if is_large and not _is_view(op):
            if not self.admit(op):
                return False
        elif self.is_first_row(op):
            self.first_rows.add(op)
        elif any(map(self.makes, op.inputs)):
            self.after.add(op)
        self.ops.append(op)
        return True

    def is_first_row(self, op: Op) -> bool:
        """A variance is summed as distances from the first row, so every tile needs that."""
        if op.type != "slice" or any(map(is_convolution, self.products)):
            return False
        (x,), (y,) = op.operands, op.outputs
        is_first = not any(op.attrs["starts"]) and op.attrs["steps"][-1] == 1 and y.size == y.shape[-1] == x.shape[-1]
        is_member = source(x).op in self.members and source(x) not in self.sums
        return is_first and is_member and all(v.size // v.shape[-1] == x.size // y.size for v in self.matrices())

    def matrices(self) -> Iterator[Variable]:
        """Every value that is cut, in each shape that it is used in."""
        for op, rows in self.members.items():
            yield from (x for x in [*rows, *op.outputs] if x is not None and x not in self.sums)


def runs_of(ops: Sequence[Op], least_bytes: int) -> Iterator[Run]:
    """Every op is in one of them, in order."""
    is_large = [any(_NARROWEST * typical_bytes(x) >= least_bytes for x in [*op.inputs, *op.outputs]) for op in ops]

    def longest(start: int, stop: int) -> Run:
        run = Run()
        for i in range(start, stop):
            if not run.take(ops[i], is_large[i]):
                break
        return run

    start = 0
    while start < len(ops):
        run = longest(start, len(ops))
        if 0 < run.settled < len(run.ops):  # the rest prepares the next layer
            run = longest(start, start + run.settled)
        run.ops = run.ops or [ops[start]]
        start += len(run.ops)
        yield run
