"""A layer on rows looked up in a small table is computed once for each row of the table, not for each lookup.

Forward, `table[ids] @ w` becomes `(table @ w)[ids]`. Backward, the gradients of equal ids are added first, so the
products for `w` and for the table shrink in the same way. That takes a factor out of a sum, which is wrong for NaN
and inf, so the original product stays as a branch for when the factor is not finite.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

from staticgraph.ir.dataflow import use_counts
from staticgraph.ir.dtypes import float64, is_float
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ops.comparisons import LESS
from staticgraph.ops.control import cond
from staticgraph.ops.elementwise import ABS
from staticgraph.ops.gathering import GATHER, SCATTER
from staticgraph.ops.operands import as_value
from staticgraph.ops.products import MATMUL
from staticgraph.ops.reductions import MAX
from staticgraph.ops.views import TRANSPOSE, inverse_permutation, spread, with_shape
from staticgraph.passes.optimize.algebra import is_zeros
from staticgraph.passes.rewriter.in_place import rewrite_in_place
from staticgraph.passes.rewriter.recorders import Wrapper, applying
from staticgraph.passes.rewriter.rules import made_by
from staticgraph.passes.tuning import Tuning

_MAX_FLOAT32_TERMS = 2048  # they are added one by one, and may all have the same id


def _is_small(table: Variable, ids: Variable, tuning: Tuning) -> bool:
    if table.ndim != 2 or not is_float(table.dtype):
        return False
    rows, width = table.shape
    return 2 <= rows <= ids.size // 2 and (ids.size - rows) * width >= tuning.lookup_cost * ids.size


def _unshaped(value: Variable) -> Variable:
    """The value before a reshape that kept its rows."""
    op = made_by(value, "reshape")
    return op.operands[0] if op and op.operands[0].shape[-1:] == value.shape[-1:] else value


def _lookup(value: Variable, tuning: Tuning) -> tuple[Variable, Variable] | None:
    """The table and the ids, if the value is rows of a small table."""
    op = made_by(_unshaped(value), "gather")
    if op is None or len(op.operands) != 2:
        return None
    table, ids = op.operands
    return (table, ids) if _is_small(table, ids, tuning) else None


def multiply_tables_first(tuning: Tuning) -> Wrapper:
    """The forward half, while ops are recorded."""

    def matmul(rows: Any, weight: Any) -> Any:
        found = _lookup(rows, tuning) if weight.ndim == 2 else None
        return found and with_shape(GATHER(MATMUL(found[0], weight), found[1]), (*rows.shape[:-1], weight.shape[1]))

    def transpose(rows: Any, axes: tuple[int, ...]) -> Any:
        """The rows in another order, such as time first, as a lookup of their own."""
        moves_only_ids = axes[-1:] == (rows.ndim - 1,) and axes != tuple(sorted(axes))
        found = _lookup(rows, tuning) if moves_only_ids and made_by(rows, "gather") else None
        return found and GATHER(found[0], TRANSPOSE(found[1], axes=axes[:-1]))

    return applying({"matmul": matmul, "transpose": transpose})


def add_equal_ids_first(block: Block, tuning: Tuning) -> None:
    """The backward half."""
    backward = _Backward(block, tuning)
    rules = {MATMUL: backward.for_weight, SCATTER: backward.for_table}

    def rule(op: Op, inputs: list[Variable]) -> Variable | None:
        return rules[op.definition](op) if op.definition in rules and op.outputs[0].ndim == 2 else None

    rewrite_in_place(block, rule)


def _positions(ids: Variable) -> Hashable:
    """What is equal for ids that differ only in how often they were checked and transposed."""
    axes = tuple(range(ids.ndim))
    while op := made_by(ids, "transpose") or made_by(ids, "check_index"):
        if op.definition is TRANSPOSE:
            axes = tuple(op.attrs["axes"][axis] for axis in axes)
        ids = op.operands[0]
    return ids, axes


def _if_finite(factor: Variable, short: Callable[[], Any], original: Callable[[], Any]) -> Variable:
    largest = MAX(MAX(ABS(factor), axis=(1,), keepdims=False), axis=(0,), keepdims=False)
    return cond(LESS(largest, as_value(math.inf, factor.dtype)), short, original)


class _Backward:
    def __init__(self, block: Block, tuning: Tuning) -> None:
        self.uses, self.tuning = use_counts(block), tuning
        self.totals: dict[Hashable, Variable] = {}

    def by_id(self, gradient: Variable, table: Variable, ids: Variable) -> Variable:
        """For each row of the table, the sum of the gradient's rows that have its id."""
        width = gradient.shape[1]
        key = (_unshaped(gradient), _positions(ids), table.shape[0])
        if key not in self.totals:
            dtype = float64 if ids.size > _MAX_FLOAT32_TERMS else gradient.dtype
            terms = as_value(with_shape(_unshaped(gradient), (*ids.shape, width)), dtype)
            totals = SCATTER(spread(as_value(0, dtype), (table.shape[0], width)), terms, ids, accumulate=True)
            self.totals[key] = as_value(totals, gradient.dtype)
        return self.totals[key]

    def for_weight(self, op: Op) -> Variable | None:
        """`rows.T @ gradient`, or `gradient.T @ rows` for a weight that is stored transposed."""
        flip = made_by(op.operands[0], "transpose")
        if flip is None or flip.attrs["axes"] != (1, 0):
            return None
        factors = [flip.operands[0], op.operands[1]]
        first = _lookup(factors[0], self.tuning)
        side, found = (0, first) if first else (1, _lookup(factors[1], self.tuning))
        if found is None:
            return None
        (table, ids), shape = found, factors[side].shape
        totals = self.by_id(factors[1 - side], table, ids)

        def product(rows: Variable, gradient: Variable) -> Variable:
            return MATMUL(gradient.mT, rows) if side else MATMUL(rows.mT, gradient)

        return _if_finite(
            table,
            lambda: product(table, totals),
            lambda: product(with_shape(GATHER(table, ids), shape), factors[1 - side]),
        )

    def for_table(self, op: Op) -> Variable | None:
        """The rows of `gradient @ weight`, added up by id."""
        if len(op.operands) != 3 or not op.attrs["accumulate"]:
            return None
        start, given, given_ids = op.operands
        moved, axes = made_by(given, "transpose"), tuple(range(given.ndim))
        rows, axes = (moved.operands[0], moved.attrs["axes"]) if moved else (given, axes)
        product = made_by(_unshaped(rows), "matmul")
        is_table_gradient = is_zeros(start) and _is_small(start, given_ids, self.tuning)
        if product is None or product.outputs[0].ndim != 2 or not is_table_gradient:
            return None
        if axes[-1] != rows.ndim - 1 or any(self.uses[value] > 1 for value in (given, rows, product.outputs[0])):
            return None
        gradient, weight = product.operands
        ids = TRANSPOSE(given_ids, axes=inverse_permutation(axes[:-1])) if moved else given_ids
        totals, flip = self.by_id(gradient, start, ids), made_by(weight, "transpose")
        return _if_finite(
            flip.operands[0] if flip else weight,
            lambda: MATMUL(totals, weight),
            lambda: SCATTER(start, with_shape(MATMUL(gradient, weight), rows.shape), ids, accumulate=True),
        )
