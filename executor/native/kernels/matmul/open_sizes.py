"""Planning a product once for a range of sizes, when only its rows or only its terms are open.

The nest is planned for the top of the range. Its counts and offsets are extents, so a new size only fills in a table.
"""

from __future__ import annotations

import operator

from staticgraph.executor.native.kernels.matmul.product import Product
from staticgraph.ir.extents import Extent, chosen, holds_extents, replace_extents

LEAST_SIZE = 9  # smaller ones are few, and each is planned by itself


def open_size(product: Product) -> int | None:
    """The extent, if a product is of that kind. Strides between the entries of a batch may be open too."""
    (m, *row_strides), ((k, *term_strides), *more) = product.m, product.k
    if holds_extents([[level[0] for level in product.batch], row_strides, product.n, term_strides, more]):
        return None
    if isinstance(m, Extent) and not isinstance(k, Extent):
        is_transposed = row_strides[0] == 1  # such an A is swapped or copied, in ways that depend on its rows
        return None if product.batch or is_transposed else m
    return k if isinstance(k, Extent) and not isinstance(m, Extent) and not (more or product.packed) else None


def capacity(size: int) -> int:
    """The next of 12, 16, 24, 32, 48 and so on."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


def bounded(product: Product, most: int) -> Product:
    """The product as the planner takes it."""
    product = replace_extents(product, lambda size: chosen(operator.pos, size))  # none is compared by value
    if isinstance(product.m[0], Extent):
        return product._replace(m=(most, *product.m[1:]), open_m=product.m[0])
    return product._replace(k=((most, *product.k[0][1:]),), open_k=product.k[0][0])
