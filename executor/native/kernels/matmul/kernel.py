"""From a matmul on views to a strided product. Operands are read where they lie whenever that is possible."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from staticgraph.executor.native.graph import layout as layouts
from staticgraph.executor.native.graph.kernel import Argument, Call, NativeKernel, Rule, Use
from staticgraph.executor.native.graph.layout import Mode, broadcasting, cuts, dense_strides, layout_of, permuting
from staticgraph.executor.native.graph.nodes import Node, View
from staticgraph.executor.native.graph.region import Region
from staticgraph.executor.native.graph.splitting import added_up, combined
from staticgraph.executor.native.kernels.linalg.products import TINY_MATMUL, is_tiny
from staticgraph.executor.native.kernels.matmul import open_sizes
from staticgraph.executor.native.kernels.matmul.deep import Part, split_depth
from staticgraph.executor.native.kernels.matmul.plan import plan_packing, plan_product
from staticgraph.executor.native.kernels.matmul.product import Product, Routine
from staticgraph.ir.dtypes import is_float
from staticgraph.ir.extents import Sizes, holds_extents, replace_extents, typical
from staticgraph.ir.graph import Op
from staticgraph.ir.value import Spec
from staticgraph.passes.tuning import MatmulTuning

_REPEATS_WORTH_PACKING = 4  # for an operand that could be read in place
_SIZE_WORTH_COPYING = 256
_MAX_ROWS_OF_A_NARROW_B = 16

_planned = functools.lru_cache(256)(plan_product)  # layers repeat


def routine_call(routine: Routine, *arguments: Argument) -> Call:
    call = Call(routine.code, [routine.descriptor, *arguments], routine.shares, routine.scratch_bytes)
    return call._replace(longest_share=routine.longest_share)


@dataclass(frozen=True)
class Matmul(NativeKernel):
    product: Product
    offsets: tuple[int, int]  # of A and B in their nodes, in bytes

    can_accumulate = True

    def calls(self, use: Use) -> list[Call]:
        product = self.product._replace(accumulate=use.accumulates, epilogue=bool(use.epilogue))
        a, b = (start.moved(offset) for start, offset in zip(use.inputs, self.offsets))
        routine = _planned(product, use.target, use.threads, use.tuning.matmul)
        return [routine_call(routine, a, b, *(use.epilogue or use.outputs))]

    def sized(self, sizes: Sizes) -> Matmul:
        capacities = self._capacities(sizes)
        return replace(
            self, product=open_sizes.bounded(self.product, capacities) if capacities else sizes(self.product)
        )

    def sizes_key(self, sizes: Sizes) -> Hashable:
        return self._capacities(sizes) or sizes(self.product)

    @property
    def serves_ranges(self) -> bool:
        return type(self.product.n[0]) is int

    def _capacities(self, sizes: Sizes) -> tuple[int, ...]:
        """Of its open sizes, if it can be planned for a range of each."""
        found = tuple(map(open_sizes.capacity, map(sizes, open_sizes.open_sizes(self.product))))
        return found if self.serves_ranges and all(found) else ()

    @property
    def flops(self) -> int:
        product = self.product
        return 2 * math.prod(level[0] for level in (*product.batch, product.m, product.n, *product.k))

    @property
    def epilogue_columns(self) -> int:
        return self.product.n[0]


@dataclass(frozen=True, eq=False)
class Pack(NativeKernel):
    """Copies B into the panels that a packed product reads."""

    routine: Routine
    offset: int  # of B in its node, in bytes

    def calls(self, use: Use) -> list[Call]:
        return [routine_call(self.routine, use.inputs[0].moved(self.offset), use.outputs[0])]


def _shared(a: list[Mode], b: list[Mode]) -> list[tuple[int, int, int]] | None:
    """One axis of two operands as common digits, each with its size and both strides."""
    first, second = layout_of(a), layout_of(b)
    all_cuts = cuts(first) | cuts(second)
    if not layouts.nest(all_cuts):
        return None
    sizes = layouts.sizes_between(all_cuts, first.size)
    return list(zip(sizes, layouts.strides_along(first, sizes) or (), layouts.strides_along(second, sizes) or ()))


def _product(a: View, b: View, batch: tuple[int, ...], m: int, n: int, k: int) -> Product | None:
    left, right = layouts.split(a.layout, (math.prod(batch), m, k)), layouts.split(b.layout, (math.prod(batch), k, n))
    if left is None or right is None or len(right[2]) > 1:
        return None
    entries, terms = _shared(left[0], right[0]), _shared(left[2], right[1])
    if entries is None or terms is None:
        return None
    outer = entries + [(size, stride, 0) for size, stride in left[1] or [(1, 0)]]
    *levels, (rows, a_stride, _, c_stride) = [
        (*level, stride * n) for level, stride in zip(outer, dense_strides([level[0] for level in outer]))
    ]
    columns = right[2][0] if right[2] else (1, 1)
    return Product(a.node.dtype.name, tuple(levels), (rows, a_stride, c_stride), columns, tuple(terms or [(1, 0, 0)]))


def _is_scattered(product: Product, a: View, b: View) -> bool:
    """Whether a large, transposed A has several strides along one axis, as a weight's gradient after attention does.

    It would be read where it lies, a few elements to a cache line. Windows that overlap are too large to copy.
    """
    rows, depth = math.prod(level[0] for level in (*product.batch, product.m)), b.layout.size // product.n[0]
    is_large = min(map(typical, (rows, depth, product.n[0]))) >= _SIZE_WORTH_COPYING
    has_levels = bool(product.batch) or len(product.k) > 1
    return is_large and has_levels and product.m[1] == 1 and typical(a.layout.size) <= typical(a.node.size)


def is_worth_narrowing(product: Product, tuning: MatmulTuning) -> bool:
    """Whether a packed B may be in bfloat16, and so few rows use it that reading it is what takes the time."""
    if not tuning.may_narrow or product.dtype != "float32":
        return False
    rows = math.prod(level[0] for level in (*product.batch, product.m))
    b_bytes = 4 * product.n[0] * math.prod(level[0] for level in product.k)
    return typical(rows) <= _MAX_ROWS_OF_A_NARROW_B and typical(b_bytes) >= tuning.min_frozen_bytes


def _is_plain(view: View, rows: int, columns: int) -> bool:
    return layouts.strides_along(view.layout, (rows, columns)) is not None


def _translate(region: Region, op: Op, operands: list[View]) -> View | Sequence[View]:
    (output,), k = op.outputs, op.operands[0].shape[-1]
    if k == 0:
        return region.literal(0, output.dtype, output.size)
    if is_tiny(op):
        return TINY_MATMUL.translate(region, op, operands)
    batch, (m, n) = output.shape[:-2], output.shape[-2:]

    def spread(view: View, shape: tuple[int, ...]) -> View:
        return region.look(view, broadcasting(shape, batch + shape[-2:]))

    (a, b), (a_shape, b_shape) = operands, (x.shape for x in op.operands)
    for attempt in range(3):
        left, right = spread(a, a_shape), spread(b, b_shape)
        product = _product(left, right, batch, m, n, k)
        if product is not None:
            break
        a, b = (a, region.copy(b)) if attempt == 0 else (region.copy(a), b)
    assert product is not None
    if not batch and _is_scattered(product, a, b):
        if not _is_plain(a, m, k):
            left = region.look(region.copy(region.look(a, permuting((m, k), (1, 0)))), permuting((k, m), (1, 0)))
        right = b if _is_plain(b, k, n) else region.copy(b)
        product = _product(left, right, batch, m, n, k)
        assert product is not None
    as_packed = product._replace(packed=True, narrow=is_worth_narrowing(product, region.tuning.matmul))
    packed = _packed_outside(region, as_packed, right, 1)
    if packed is not None:
        product, right = as_packed, packed.whole
    elif parts := split_depth(product, region.threads, region.tuning.matmul):
        return _in_parts(region, parts, left, right, output.size)
    itemsize = output.dtype.itemsize
    kernel = Matmul(product, (left.layout.offset * itemsize, right.layout.offset * itemsize))
    return region.call("matmul", kernel, [left.node, right.node], [output.spec])[0]


def _in_parts(region: Region, parts: list[Part], a: View, b: View, size: int) -> View:
    totals, dtype = [], a.node.dtype
    for product, (a_start, b_start), copies in parts:
        offsets = ((a.layout.offset + a_start) * dtype.itemsize, (b.layout.offset + b_start) * dtype.itemsize)
        (result,) = region.call("matmul", Matmul(product, offsets), [a.node, b.node], [Spec((copies * size,), dtype)])
        totals.append(added_up(region, "sum", result.node, size) if copies > 1 else result.node)
    return functools.reduce(functools.partial(combined, region, "sum"), totals).whole


def _packed_outside(region: Region, product: Product, b: View, repeats: int) -> Node | None:
    """B, packed once outside the loops that do not change it, if that pays."""
    if b.node.outside is not None and region.parent is not None and region.repeats > 1:
        outer = _packed_outside(region.parent, product, View(b.node.outside, b.layout), repeats * region.repeats)
        return outer and region.import_view(outer.whole).node
    if repeats < (_REPEATS_WORTH_PACKING if product.n[1] == 1 else 2):
        return None
    depths = tuple(size for size, _, _ in product.k)
    key = (b.node, b.layout, product.n, depths, product.batch and product.batch[0][2], product.narrow)
    if holds_extents(key[1:]):
        return None
    if key not in region.packed:
        plan = plan_packing(replace_extents(product, typical), region.target, region.threads, region.tuning.matmul)
        if plan is None:
            return None
        (routine, size), dtype = plan, b.node.dtype
        kernel, panels = Pack(routine, b.layout.offset * dtype.itemsize), Spec((size // dtype.itemsize,), dtype)
        region.packed[key] = region.call("pack", kernel, [b.node], [panels])[0].node
    return region.packed[key]


# The passes turn a product of integers into a sum.
MATMUL = Rule(_translate, accepts=lambda operands, attrs: all(x and is_float(x.dtype) for x in operands))
