"""Taking weight gradients out of loops: `total += a.T @ b` at each step becomes one product of stacked operands."""

from __future__ import annotations

from collections import Counter

from staticgraph.ir.context import using
from staticgraph.ir.dataflow import use_counts
from staticgraph.ir.extents import typical
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ops.control_ops import SCAN, scan_parts, stack_in_scan
from staticgraph.ops.elementwise import ADD
from staticgraph.ops.products import MATMUL, as_rows
from staticgraph.passes.optimize.algebra import is_zeros
from staticgraph.passes.optimize.dead_code import eliminate_dead_code
from staticgraph.passes.rewriter.in_place import rewrite_in_place
from staticgraph.passes.rewriter.rules import made_by

# Stacking a product's operands must not cost more memory than this many copies of the sum that it replaces.
_MAX_STACKED_PER_SUM = 64


def hoist_product_sums(block: Block) -> None:
    if any(op.blocks for op in block.ops):
        rewrite_in_place(block, _after_the_loop)
        eliminate_dead_code(block)
        for inner in [inner for op in block.ops for inner in op.blocks]:
            hoist_product_sums(inner)


def _after_the_loop(op: Op, inputs: list[Variable]) -> list[Variable] | None:
    if op.definition is not SCAN or inputs[0] is not None:  # a product over all its capacity would cost too much
        return None
    uses, hoisted = use_counts(op.blocks[0]), {}
    for place, start in enumerate(scan_parts(inputs, op.attrs).carry):
        found = _summed_product(added_to_carry(op, place, uses), uses)
        if found is None:
            continue
        product, a, b = found
        if typical(op.attrs["length"] * (a.size + b.size)) <= _MAX_STACKED_PER_SUM * max(typical(start.size), 1 << 16):
            with using(origin=product.origin):
                whole = MATMUL(as_rows(_stacked(op, a)).mT, as_rows(_stacked(op, b)))
                hoisted[op.outputs[place]] = whole if is_zeros(start) else ADD(start, whole)
    return [hoisted.get(output, output) for output in op.outputs] if hoisted else None


def added_to_carry(op: Op, place: int, uses: Counter[Variable]) -> Variable | None:
    """What each step of a scan adds to a carry that it does nothing else with. `uses` are those of its body."""
    (body,) = op.blocks
    carry, result = body.inputs[1 + place], body.outputs[place]
    addition = made_by(result, "add")
    if addition is None or uses[carry] != 1 or uses[result] != 1 or addition.operands[0] is not carry:
        return None
    return addition.operands[1] if addition.operands[1].shape == carry.shape else None


def _summed_product(term: Variable | None, uses: Counter[Variable]) -> tuple[Op, Variable, Variable] | None:
    """The matmul and its `a` and `b`, if the term is `a.T @ b` and nothing else reads any of them.

    The term may also be `(b.T @ a).T`, as it is for a weight that the body transposes.
    """
    if term is None or term.ndim != 2 or uses[term] != 1:
        return None
    turned = made_by(term, "transpose")
    product = made_by(turned.operands[0] if turned else term, "matmul")
    flip = product and made_by(product.operands[0], "transpose")
    if not flip or uses[product.outputs[0]] != 1:
        return None
    a, b = flip.operands[0], product.operands[1]
    return (product, b, a) if turned else (product, a, b)


def _stacked(op: Op, value: Variable) -> Variable:
    """A value of the scan's body at every step."""
    (body,), count = op.blocks, op.attrs["num_carry"]
    known = dict(zip(body.outputs[count:], op.outputs[count:]))
    known.update(zip(scan_parts(body.inputs, op.attrs).xs, scan_parts(op.operands, op.attrs).xs))
    return known[value] if value in known else stack_in_scan(op, value)
