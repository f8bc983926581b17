"""Transforming only the lines that matter: those that are read afterwards, and that are not known to be zeros.

A spectral layer keeps a few low frequencies of `rfft2`. Its second transform then needs only those columns, and so
does its gradient, which starts from the same few frequencies among zeros.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from staticgraph.ir.extents import holds_extents
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ir.value import Value
from staticgraph.ops.creation import zeros
from staticgraph.ops.fourier import TRANSFORMS
from staticgraph.ops.views import SLICE, UNSLICE, replaced
from staticgraph.passes.rewriter.in_place import rewrite_in_place
from staticgraph.passes.rewriter.rules import made_by

Box: TypeAlias = tuple[range, ...]  # the indices along each axis

_MAX_TERMS_DEEP = 4  # of sums, in the search for zeros


def prune_transforms(outermost: Block) -> None:
    for block in list(outermost.walk()):
        has_transforms = any(op.definition in TRANSFORMS for op in block.ops)
        if has_transforms and not holds_extents([y.shape for op in block.ops for y in op.outputs]):
            _prune(block)


def _prune(block: Block) -> None:
    needed, padded = _needed(block), set()

    def rule(op: Op, inputs: list[Variable]) -> Value | list[Value] | None:
        if op.definition is SLICE and inputs[0] in padded:
            return _part(inputs[0], _region(op)) if _has_unit_steps(op) else None
        if op.definition not in TRANSFORMS or op not in needed:
            return None
        axis, whole = op.attrs["axis"], op.outputs[0].shape
        nonzero = _around(map(_support, inputs))
        lines = _common(needed[op], nonzero)
        given, wanted = (replaced(lines, axis, range(box[axis].stop)) for box in (nonzero, needed[op]))
        if (given == _all_of(inputs[0]) and wanted == _all_of(op.outputs[0])) or not all((*given, *wanted)):
            return None
        results = op.definition(*(_part(x, given) for x in inputs), **op.attrs | {"count": len(wanted[axis])})
        outputs = [_placed(result, [r.start for r in wanted], whole) for result in op.definition.listed(results)]
        padded.update(outputs)
        return outputs

    rewrite_in_place(block, rule)


def _needed(block: Block) -> dict[Op, Box]:
    """For each transform, a box around all that is read of its results."""
    read: dict[Variable, list[Box]] = {y: [_all_of(y)] for y in block.outputs}
    needed = {}
    for op in reversed(block.ops):
        if op.definition in TRANSFORMS and (boxes := [box for y in op.outputs for box in read.get(y, ())]):
            needed[op] = _around(boxes)
        for x in op.inputs:
            if x.op is not None and x.op.definition in TRANSFORMS:
                box = _region(op) if op.definition is SLICE and _has_unit_steps(op) else _all_of(x)
                if op in needed:
                    box = replaced(needed[op], op.attrs["axis"], box[op.attrs["axis"]])
                read.setdefault(x, []).append(box)
    return needed


def _support(x: Value, depth: int = _MAX_TERMS_DEEP) -> Box:
    """A box outside of which it is zero."""
    if (op := made_by(x, "unslice")) and _has_unit_steps(op):
        return _region(op)
    if depth and (op := made_by(x, "add")) and all(term.shape == x.shape for term in op.operands):
        return _around(_support(term, depth - 1) for term in op.operands)
    return _all_of(x)


def _part(x: Value, box: Box) -> Value:
    """`x[box]`, without making the zeros around its support."""
    sizes = tuple(map(len, box))
    if box == _all_of(x):
        return x
    if _support(x) == _all_of(x):
        return SLICE(x, starts=tuple(r.start for r in box), steps=(1,) * x.ndim, sizes=sizes)
    if op := made_by(x, "add"):
        return _part(op.operands[0], box) + _part(op.operands[1], box)
    region = _region(x.op)
    shared = _common(region, box)
    if not all(shared):
        return zeros(sizes, x.dtype)
    inside = _part(x.op.operands[0], tuple(range(r.start - o.start, r.stop - o.start) for r, o in zip(shared, region)))
    return _placed(inside, [r.start - origin.start for r, origin in zip(shared, box)], sizes)


def _placed(x: Value, starts: list[int], shape: tuple[int, ...]) -> Value:
    return x if x.shape == shape else UNSLICE(x, starts=tuple(starts), steps=(1,) * x.ndim, shape=shape)


def _has_unit_steps(op: Op) -> bool:
    return all(step == 1 for step in op.attrs["steps"])


def _region(op: Op) -> Box:
    """What a slice reads, or an unslice writes."""
    small = op.outputs[0] if op.definition is SLICE else op.operands[0]
    return tuple(range(start, start + size) for start, size in zip(op.attrs["starts"], small.shape))


def _all_of(x: Value) -> Box:
    return tuple(map(range, x.shape))


def _around(boxes: Iterable[Box]) -> Box:
    return tuple(range(min(r.start for r in ranges), max(r.stop for r in ranges)) for ranges in zip(*boxes))


def _common(a: Box, b: Box) -> Box:
    return tuple(range(max(r.start, s.start), min(r.stop, s.stop)) for r, s in zip(a, b))
