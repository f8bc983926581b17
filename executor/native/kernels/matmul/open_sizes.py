"""Planning a product once for a range of each open size. Only the length of C's rows has to be known.

The nest is planned for the top of each range. Its counts and offsets are extents, so a new shape only fills in a table.
"""

from __future__ import annotations

import operator

from staticgraph.executor.native.kernels.matmul.product import Product
from staticgraph.ir.extents import chosen, common_factor, replace_extents

_MIN_SIZE = 9  # smaller ones are few, and each is planned by itself


def open_sizes(product: Product) -> list[int]:
    return [level[0] for level in (*product.batch, product.m, *product.k) if type(level[0]) is not int]


def capacity(size: int) -> int:
    """The next power of two; 0 for a size that is too small to have a range."""
    return 0 if size < _MIN_SIZE else 1 << (size - 1).bit_length()


def bounded(product: Product, capacities: tuple[int, ...]) -> Product:
    """The product as the planner takes it, given a capacity for each of its `open_sizes`."""
    product = replace_extents(product, _as_choice)
    return product._replace(capacities=tuple(zip(open_sizes(product), capacities)))


def _as_choice(size: int) -> int:
    """The same number, which the planner can then compare with 0 and 1 without asking for its value."""
    factor = common_factor(size)
    return factor * chosen(operator.pos, size // factor)
