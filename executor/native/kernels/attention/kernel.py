"""Which uses of attention the back end claims, and the calls that they become."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.graph.kernel import Argument, Call, NativeKernel, Rule, Use
from staticgraph.executor.native.graph.layout import Mode, dense_strides, permuting
from staticgraph.executor.native.graph.nodes import Node, View
from staticgraph.executor.native.graph.region import Region
from staticgraph.executor.native.kernels.attention import backward, forward
from staticgraph.executor.native.kernels.attention.blocks import QUERIES, Variant
from staticgraph.ir.dtypes import bool_, is_float
from staticgraph.ir.extents import chosen, typical
from staticgraph.ir.graph import Op
from staticgraph.ir.value import Spec
from staticgraph.ops.attention import scale_of
from staticgraph.passes.tuning import Tuning

_WIDTH_UNIT = 4
_HEADS_PER_THREAD = 6  # from which whole heads are even enough shares


@dataclass(frozen=True)
class Attention(NativeKernel):
    """Its inputs are the mask, the key and the train mode, of which any may be a stand-in, and then the arrays."""

    variant: Variant
    heads: int
    queries: int
    keys: int
    mask_heads: tuple[Mode, ...]  # where each head's mask starts
    mask_strides: tuple[int, int]
    parts: int = 0  # of a head, in the gradient; 0 for the forward pass

    @property
    def blocks(self) -> int:
        return -(-self.queries // QUERIES)

    @property
    def flops(self) -> int:
        variant, seen = self.variant, chosen(min, self.queries, self.keys)
        pairs = self.queries * self.keys
        if variant.is_causal:
            pairs = seen * (seen + 1) // 2 + (self.queries - seen) * self.keys
        terms = 3 * variant.width + 2 * variant.value_width if self.parts else variant.width + variant.value_width
        return 2 * self.heads * pairs * terms

    def calls(self, use: Use) -> list[Call]:
        itemsize = np.dtype(self.variant.dtype).itemsize
        generate = backward.generate_backward if self.parts else forward.generate_forward
        scratch = (backward if self.parts else forward).scratch_size(self.variant) * itemsize
        shares = use.shares(self.heads * (self.parts or self.blocks), self.flops // (2 * use.target.lanes(itemsize)))
        numbers = [self.queries, self.keys, self.parts, *self.mask_strides]
        starts = np.zeros(1, np.int64)
        for size, stride in self.mask_heads:
            starts = np.add.outer(starts, stride * np.arange(size)).ravel()
        arguments: list[Argument] = [*numbers, starts, *use.inputs, *use.outputs]
        return [Call(jit.load(generate, use.target, self.variant), arguments, shares, scratch)]


def _pays(operands: Sequence[Spec | None], attrs: Mapping[str, Any], tuning: Tuning) -> bool:
    """Short sequences are better left as products around a softmax, which row tiling keeps in cache."""
    q, k, v = operands[:3]
    assert q is not None and k is not None and v is not None
    if min(q.ndim, k.ndim, v.ndim) < 2 or not is_float(q.dtype) or 0 in (*q.shape, *k.shape, *v.shape):
        return False
    is_regular = q.shape[-1] % _WIDTH_UNIT == v.shape[-1] % _WIDTH_UNIT == 0
    least = tuning.min_attention_keys // (2 if attrs["is_causal"] else 1)  # it then skips half the work
    is_long = k.shape[-2] >= least and 4 * q.shape[-2] >= least
    return is_regular and is_long and q.shape[:-2] == k.shape[:-2] == v.shape[:-2]


def _gradient_pays(operands: Sequence[Spec | None], attrs: Mapping[str, Any], tuning: Tuning) -> bool:
    """A mask's own gradient is as large as the scores, so blocks would save nothing."""
    return 3 not in attrs["wanted"] and _pays(operands, attrs, tuning)


def _plan(region: Region, op: Op, operands: list[View]) -> tuple[Attention, list[Node]]:
    """The forward kernel, and its inputs."""
    (q, k, v, mask), attrs = op.operands[:4], op.attrs
    batch, scores = q.shape[:-2], (*q.shape[:-1], k.shape[-2])
    outer, strides = [], (0, 0)
    if mask is not None:
        shape = (1,) * (len(scores) - mask.ndim) + mask.shape
        *outer, row, column = (stride * (size != 1) for size, stride in zip(shape, dense_strides(shape)))
        strides = (row, column)
    variant = Variant(
        q.dtype.name,
        width=q.shape[-1],
        value_width=v.shape[-1],
        scale=float(scale_of(q, attrs["scale"])),
        is_causal=attrs["is_causal"],
        mask="" if mask is None else "bool" if mask.dtype is bool_ else "float",
        mask_has_rows=strides[0] != 0,
        dropout_p=0.0 if operands[4] is None else attrs["dropout_p"],
    )
    arrays = [_stored(region, view) for view in operands[:3]]
    extras = [arrays[0] if view is None else _stored(region, view) for view in operands[3:6]]
    kernel = Attention(variant, math.prod(batch), q.shape[-2], k.shape[-2], tuple(zip(batch, outer)), strides)
    return kernel, [*extras, *arrays]


def _stored(region: Region, view: View) -> Node:
    """`region.dense`, with one copy for both directions."""
    if ("dense", view) not in region.packed:
        region.packed["dense", view] = region.dense(view)
    return region.packed["dense", view]


def _run_forward(region: Region, kernel: Attention, inputs: list[Node], result: Spec) -> list[View]:
    statistics = Spec((kernel.heads, kernel.blocks, 2, QUERIES), result.dtype)
    return region.call("attention", kernel, inputs, [result, statistics])


def _translate(region: Region, op: Op, operands: list[View]) -> View:
    out, statistics = _run_forward(region, *_plan(region, op, operands), op.outputs[0].spec)
    region.packed["statistics", out] = statistics.node
    return out


def _part_count(heads: int, blocks: int, threads: int) -> int:
    """The fewest parts of a head that make the longest share least."""
    return min(range(1, min(blocks, threads) + 1), key=lambda parts: -(-heads * parts // threads) / parts)


def _translate_gradient(region: Region, op: Op, operands: list[View]) -> list[View]:
    (kernel, inputs), (q, k, v), (out, g) = _plan(region, op, operands), op.operands[:3], operands[6:]
    statistics = region.packed.get(("statistics", out))
    if statistics is None:  # the forward pass ran in another block, and only its result came here
        out, view = _run_forward(region, kernel, inputs, op.operands[6].spec)
        statistics = view.node
    is_even = typical(kernel.heads) >= _HEADS_PER_THREAD * region.threads
    parts = 1 if is_even else chosen(_part_count, kernel.heads, kernel.blocks, region.threads)
    sums = [Spec((kernel.heads, parts, math.prod(x.shape[-2:])), x.dtype) for x in (k, v)]
    inputs += [region.dense(g), out.node, statistics]
    grads = region.call("attention", replace(kernel, parts=parts), inputs, [q.spec, *sums])
    for place, (shape, dtype) in enumerate(sums, 1) if parts != 1 else ():
        total = region.add("sum", shape[0] * shape[2], dtype, [region.look(grads[place], permuting(shape, (0, 2, 1)))])
        total.inner, grads[place] = parts, total.whole
    return [grads[place] for place in op.attrs["wanted"]]


RULES = {
    "scaled_dot_product_attention": Rule(_translate, pays=_pays),
    "attention_grad": Rule(_translate_gradient, pays=_gradient_pays),
}
