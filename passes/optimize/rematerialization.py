"""Computing a large value again where the backward pass needs it, instead of keeping it.

A norm's output, after its activation, is read by the next layer and again by that layer's gradient. It follows in one
cheap loop from the norm's input, which the norm's own gradient keeps anyway. So only the input need stay. The same
holds for what only spreads such values out, as an upsampling or a concatenation does. One costly function on the way,
as in GELU or a softmax, still takes no longer than writing its result to memory and reading it back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from staticgraph.ir.extents import typical
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ops.registry import Kind
from staticgraph.passes.tuning import Tuning

_MAX_DEPTH = 24  # in ops, from a root to a value
_SMALL = 8  # an operand this many times smaller than the result, such as a bias, is simply kept
_COSTLY_DEPTH = 13  # that a costly function counts for, so that there is room for only one
_MAX_COSTLY_READERS = 4  # in the backward pass, each of which may compute it again

Roots = dict[Variable, frozenset[Variable]]


def rematerialize(block: Block, tuning: Tuning) -> None:
    roots = _roots(block.ops, tuning.min_rematerialized_bytes)
    backward = [op for op in block.ops if op.origin.role == "backward"]
    wanted = {operand for op in backward for operand in op.inputs if operand in roots}
    # A root is worth keeping where it takes the place of two or more arrays.
    served: dict[frozenset[Variable], set[Variable]] = defaultdict(set)
    for value in wanted:
        served[roots[value]].add(_viewed(value))
    kept = {root for group, values in served.items() if len(group) == 1 and len(values) > 1 for root in group}
    recomputed = {value for value, own in roots.items() if own <= kept and value not in own}
    if recomputed.isdisjoint(wanted):
        return
    # A loop gets copies of its own, which fuse with it and are never stored. Products share one.
    in_this_loop: dict[Variable, Variable] = {}
    stored: dict[Variable, Variable] = {}

    def copy_of(value: Variable, copies: dict[Variable, Variable]) -> Variable:
        if value not in recomputed:
            return value
        if value not in copies:
            op = value.op
            operands = [copy_of(operand, copies) for operand in op.operands]
            (copies[value],) = block.add_op(Op(op.definition, operands, op.attrs, (), op.origin), [value.spec])
        return copies[value]

    ops = list(block.ops)
    block.set_ops([])
    for op in ops:
        kind = op.definition.kind
        if op.origin.role == "backward" and not recomputed.isdisjoint(op.operands):
            if kind in (Kind.POINTWISE, Kind.REDUCTION):
                op.restate([copy_of(x, in_this_loop) for x in op.operands])
            else:
                stored.update((x, copy_of(x, {})) for x in op.operands if x not in stored)
                op.restate([stored[x] for x in op.operands])
        block.add_op(op, ())
        if kind not in (Kind.POINTWISE, Kind.VIEW, Kind.SOURCE):
            in_this_loop.clear()
    block.remove_unused(block.outputs)


def _roots(ops: Iterable[Op], least_bytes: int) -> Roots:
    """For each large value of the forward pass, the large values that it cheaply follows from: maybe only itself."""
    roots: Roots = {}
    depths: dict[Variable, int] = defaultdict(int)
    for op in ops:
        for output in op.outputs if op.origin.role == "forward" else ():
            if typical(output.size) * output.dtype.itemsize < least_bytes and roots.keys().isdisjoint(op.inputs):
                continue
            large = [operand for operand in op.inputs if typical(operand.size) * _SMALL > typical(output.size)]
            sources = frozenset[Variable]().union(*(roots.setdefault(x, frozenset([x])) for x in large))
            depth = max((depths[x] for x in large), default=0) + (_COSTLY_DEPTH if op.definition.is_costly else 1)
            is_spread = len(sources) == 1 or 0 < sum(typical(source.size) for source in sources) <= typical(output.size)
            if _is_cheap(op) and is_spread and depth <= _MAX_DEPTH:
                roots[output], depths[output] = sources, depth
            else:
                roots[output] = frozenset([output])
    return roots


def _is_cheap(op: Op) -> bool:
    definition = op.definition
    if definition.kind is Kind.POINTWISE:
        readers = sum(user.origin.role == "backward" for user in op.outputs[0].users) if definition.is_costly else 0
        return len(op.outputs) == 1 and not definition.may_fail and readers <= _MAX_COSTLY_READERS
    is_widening = definition.kind is Kind.INDEXING and all(
        typical(x.size) < typical(op.outputs[0].size) for x in op.inputs
    )
    return is_widening or definition.kind is Kind.VIEW


def _viewed(value: Variable) -> Variable:
    while value.op is not None and value.op.definition.kind is Kind.VIEW:
        value = value.op.operands[0]
    return value
