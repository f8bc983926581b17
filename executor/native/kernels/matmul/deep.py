"""A product with a long sum and a small result, such as a narrow layer's weight gradient, is split along the sum.

Threads that shared the result would each read all of one operand or both. Here each reads its own part of them, and
their results are added up afterwards.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from staticgraph.executor.native.kernels.matmul.product import Product
from staticgraph.ir.extents import typical
from staticgraph.passes.tiling.shares import divided, part_count
from staticgraph.passes.tuning import MatmulTuning

_SIDE_PER_THREAD = 64  # rows or columns, from which a thread reads little that the others read too


class Part(NamedTuple):
    product: Product
    offsets: tuple[int, int]  # in A and B, in elements
    copies: int  # of the result that it writes, one after another


def split_depth(product: Product, threads: int, tuning: MatmulTuning) -> list[Part]:
    """Products whose results add up to this one's: even parts of its terms, then any left over. Or none."""
    size = math.prod(level[0] for level in (*product.batch, product.m, product.n))
    wanted = min(threads, typical(math.prod(level[0] for level in product.k)) // tuning.min_part_depth)
    longer_side = max(typical(size // product.n[0]), typical(product.n[0]))
    is_large = typical(size) >= threads * tuning.min_result_per_thread or longer_side >= threads * _SIDE_PER_THREAD
    if wanted < 2 or is_large:
        return []
    outer: list[tuple[int, int, int]] = []
    level, *inner = product.k
    while inner and type(level[0]) is int and level[0] <= wanted:
        outer, wanted, (level, *inner) = [*outer, level], wanted // level[0], inner
    length, a, b = level
    count = part_count(length, wanted, wanted)
    each, rest = divided(length, count)
    batch, copies = product.batch, 1
    for number, a_stride, b_stride in reversed([*outer, (count, a * each, b * each)]):
        batch, copies = ((number, a_stride, b_stride, size * copies), *batch), copies * number
    parts = [Part(product._replace(batch=batch, k=((each, a, b), *inner)), (0, 0), copies)]
    if rest:
        done = length - rest
        parts.append(Part(product._replace(k=(*outer, (rest, a, b), *inner)), (a * done, b * done), 1))
    return parts if copies > 1 else []
