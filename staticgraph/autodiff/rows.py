"""The gradient of a table of which only some rows were read."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.ir.dims import Shape, format_shape
from staticgraph.ops.creation import zeros_like
from staticgraph.ops.gathering import SCATTER
from staticgraph.ops.views import broadcast_to, concat


class RowSparse:
    """Zeros of `shape`, with `rows[i]` added to row `ids[i]`. An id may come more than once."""

    __slots__ = ("ids", "rows", "shape")
    __array_ufunc__ = None

    def __init__(self, ids: Any, rows: Any, shape: Shape) -> None:
        self.ids, self.rows, self.shape = ids, rows, shape

    @property
    def dtype(self) -> np.dtype:
        return self.rows.dtype

    def to_dense(self) -> Any:
        """The gradient as an ordinary value of the table's shape."""
        return self + broadcast_to(zeros_like(self.rows.sum()), self.shape)

    def numpy(self) -> np.ndarray:
        """The dense gradient as an array."""
        return self.to_dense().numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, RowSparse):
            return RowSparse(concat([self.ids, other.ids]), concat([self.rows, other.rows]), self.shape)
        return SCATTER(other, self.rows, self.ids, accumulate=True)

    def __repr__(self) -> str:
        return f"RowSparse({self.rows.shape[0]} rows of {format_shape(self.shape)})"
