"""Moving transposes past the ops that do not care about order, until they cancel.

A convolution works channels-last between two transposes. This keeps the activations, norms and sums between two
convolutions channels-last too, forward and backward.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from staticgraph.ir.context import context
from staticgraph.ops.inference import infer
from staticgraph.ops.registry import Kind, OpDef
from staticgraph.ops.views import TRANSPOSE, inverse_permutation, with_leading_axes, with_shape
from staticgraph.passes.rewriter.recorders import Recorder
from staticgraph.passes.rewriter.rules import made_by

_MIN_RANK = 3  # a matmul reads a transposed matrix as it lies


def sink_transposes(following: Recorder) -> Recorder:
    is_moving = False

    def recorder(definition: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any]) -> list[Any]:
        nonlocal is_moving
        # An update is better done in the order in which its state is stored.
        is_update = context.origin is None or context.origin.role == "optimize"
        if definition.axes is not None and definition.axes.permutes and not is_update and not is_moving:
            is_moving = True  # or the other operands, now transposed, would move it back
            moved = _before_transpose(definition, operands, attrs)
            is_moving = False
            if moved is not None:
                return moved
        return following(definition, operands, attrs)

    return recorder


def _before_transpose(definition: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any]) -> list[Any] | None:
    """The op's results as transposes of the same op in an operand's own order, or None."""
    flips = [op for x in operands if x.ndim >= _MIN_RANK and (op := made_by(x, "transpose"))]
    if not flips:
        return None
    shape = infer(definition, operands, attrs)[0].shape
    if definition.kind is Kind.POINTWISE:
        flips = [op for op in flips if op.outputs[0].shape == shape]
    if not flips:
        return None
    axes = flips[0].attrs["axes"]
    order = inverse_permutation(axes)

    def reordered(x: Any) -> Any:
        return x if x.ndim == 0 else TRANSPOSE(with_leading_axes(x, len(axes) - x.ndim), axes=order)

    if definition.kind is Kind.REDUCTION:
        attrs = {**attrs, "keepdims": True}
    (full, _), *_ = infer(definition, operands, attrs)
    assert definition.axes is not None
    restated = definition.axes.restate(attrs, order, tuple(full[axis] for axis in order))
    results = definition.listed(definition(*map(reordered, operands), **restated))
    return [with_shape(TRANSPOSE(result, axes=axes), shape) for result in results]
