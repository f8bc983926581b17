"""Weighted sums of a few neighbours along one axis: what resizing and adaptive pooling are made of."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from staticgraph.ir.dims import Size
from staticgraph.ir.value import Value
from staticgraph.ops.creation import iota_along, zeros
from staticgraph.ops.elementwise import add_n, where
from staticgraph.ops.gathering import GATHER, SCATTER
from staticgraph.ops.operands import as_value
from staticgraph.ops.reductions import sum
from staticgraph.ops.views import move_axis, replaced, spread, with_trailing_axes

_MAX_UNROLLED = 6


class Taps(NamedTuple):
    """Output `j` is the sum over `t` of `weights[t, j] * x[places[t, j]]`.

    The tables are NumPy arrays where the sizes are fixed, and values otherwise.
    """

    places: Any
    weights: Any | None = None  # None: there is one tap, which is copied
    skips_zeros: bool = False  # a weight of zero only fills the table, so it must not meet an infinity

    def apply(self, x: Value, axis: int) -> Value:
        if self.weights is None:
            return _read(x, self.places[0], axis)
        count = self.places.shape[0]
        if isinstance(count, int) and count <= _MAX_UNROLLED:
            return add_n([self._weighted(_read(x, self.places[t], axis), self.weights[t], axis) for t in range(count)])
        return sum(self._weighted(_read(x, self.places, axis), self.weights, axis), axis)

    def add_back(self, g: Value, axis: int, size: Size) -> Value:
        """The adjoint of `apply`, for an input of that size."""
        if isinstance(self.places, np.ndarray) and isinstance(size, int):
            return self._transposed(size).apply(g, axis)
        rows = move_axis(g, axis, 0)
        terms = spread(rows, (self.places.shape[0], *rows.shape))
        if self.weights is not None:
            terms = self._weighted(terms, self.weights, 0)
        total = SCATTER(zeros(replaced(rows.shape, 0, size), g.dtype), terms, as_value(self.places), accumulate=True)
        return move_axis(total, 0, axis)

    def _weighted(self, terms: Value, weights: Any, axis: int) -> Value:
        trailing = terms.ndim - axis - weights.ndim
        factors = with_trailing_axes(as_value(weights, terms.dtype), trailing)
        return where(factors == 0, 0, terms * factors) if self.skips_zeros else terms * factors

    def _transposed(self, size: int) -> Taps:
        """The taps by which each input collects from the outputs that read it. So the gradient needs no scatter."""
        count = self.places.shape[1]
        pairs, pair_of = np.unique(self.places * count + np.arange(count), return_inverse=True)
        totals = np.bincount(pair_of.ravel(), None if self.weights is None else self.weights.ravel())
        pairs, totals = pairs[totals != 0], totals[totals != 0]
        inputs, outputs = np.divmod(pairs, count)
        turns = np.arange(len(pairs)) - np.searchsorted(inputs, inputs)
        places = np.zeros((turns.max() + 1, size), "int64")
        weights = np.zeros(places.shape)
        places[turns, inputs], weights[turns, inputs] = outputs, totals
        return Taps(places, weights, skips_zeros=not weights.all())


def _read(x: Value, places: Any, axis: int) -> Value:
    """`x` at `places` along an axis. The axes before it are indexed too, so that the result keeps their order."""
    leading = (*x.shape[:axis], *places.shape)
    return GATHER(x, *(iota_along(leading, i) for i in range(axis)), as_value(places))
