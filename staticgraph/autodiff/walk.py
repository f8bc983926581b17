"""The reverse walk that serves every order, in programs and in eager mode.

It follows `value.op` links. An op has `definition`, `operands`, `outputs`, `attrs` and a `serial` that grows
along the data flow. Rules are written in ops, so what the walk makes can be walked again.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from staticgraph.ir.context import context, using
from staticgraph.ir.dtypes import is_differentiable
from staticgraph.ir.graph import serials
from staticgraph.ops.creation import ones_like
from staticgraph.ops.edits import settle
from staticgraph.ops.elementwise import add_n
from staticgraph.ops.expansion import expand


class ReverseWalk:
    """Gradients of the sum of some targets. An absent gradient is None throughout.

    A source gets its gradient whatever its own `stop_gradient`. No gradient reaches a value in `blocked`,
    and ops with a serial below `first` are not entered. Subclasses override the steps that they care about.
    """

    def __init__(self, sources: Iterable[Any], blocked: Collection[Any] = frozenset(), first: int = -1) -> None:
        self.sources = [source.primary for source in sources]
        self.blocked, self.first = blocked, first
        self.parts: dict[Any, list[Any]] = {}
        self.order = 1

    def run(self, targets: Sequence[Any], seeds: Sequence[Any]) -> list[Any]:
        """One gradient or None per source. A seed of None stands for ones."""
        if context.block is not None and self.first < 0:
            settle(context.block.program)
        targets = [target.primary for target in targets]
        path, active = self.find_path(targets)
        self.order = 1 + max([0] + [op.origin.order for op in path if op.origin is not None])
        sources, totals = set(self.sources), {}
        with using(reads_latest=False, origin=context.origin):
            for target, seed in zip(targets, seeds, strict=True):
                if target in active:
                    self.enter(target.op)
                    self.seed(target, seed)
            for op in reversed(path):
                self.enter(op)
                cotangents, is_reached = [], False
                for output in op.outputs:
                    cotangent = self.total(output)
                    if output in sources:
                        totals[output], cotangent = cotangent, None if output.stop_gradient else cotangent
                    cotangents.append(cotangent)
                    is_reached |= cotangent is not None
                if is_reached:
                    self.step(op, cotangents, [x is not None and x.primary in active for x in op.operands])
            for source in self.sources:
                if source not in totals:
                    totals[source] = self.total(source)
        return [totals[source] for source in self.sources]

    def find_path(self, targets: Sequence[Any]) -> tuple[list[Any], set[Any]]:
        """The ops between the sources and the targets, in order, and the values that carry a gradient."""
        ops = ancestors(targets, self.first)
        active = {source for source in self.sources if is_differentiable(source.dtype) and source not in self.blocked}
        path = []
        for op in ops:
            for operand in op.operands:
                if operand is not None and operand.primary in active:
                    path.append(op)
                    active.update(y for y in op.outputs if carries_gradient(y) and y not in self.blocked)
                    break
        return path, active

    def enter(self, op: Any) -> None:
        """Label what is recorded next as part of the gradient of `op`."""
        origin = None if op is None else op.origin
        if origin is not None:  # a nested walk's ops were recorded for this gradient, so they are labelled already
            context.origin = origin if self.first >= 0 else origin._replace(role="backward", order=self.order)

    def seed(self, target: Any, seed: Any) -> None:
        self.add(target, ones_like(target) if seed is None else seed)

    def step(self, op: Any, cotangents: list[Any], wanted: list[bool]) -> None:
        for operand, grad, want in zip(op.operands, self.differentiate(op, cotangents, wanted), wanted, strict=True):
            if want and grad is not None:
                self.add(operand.primary, grad)

    def differentiate(self, op: Any, cotangents: list[Any], wanted: list[bool]) -> Sequence[Any]:
        if hasattr(op, "recall"):  # an eager op keeps its values apart from its links
            op = op.recall()
        definition = op.definition
        if definition.gradient is not None:
            return definition.gradient(op, cotangents, wanted)
        if definition.body is not None:
            return pull_back(lambda *operands: expand(definition, operands, op.attrs), op.operands, cotangents, wanted)
        from staticgraph.autodiff.control import CONTROL_GRADIENTS  # which walk the op's blocks in their turn

        return CONTROL_GRADIENTS[definition](op, cotangents, wanted)

    def add(self, value: Any, part: Any) -> None:
        self.parts.setdefault(value, []).append(part)

    def total(self, value: Any) -> Any:
        parts = self.parts.pop(value, None)
        return None if parts is None else parts[0] if len(parts) == 1 else add_n(parts)


def carries_gradient(value: Any) -> bool:
    return is_differentiable(value.dtype) and not value.stop_gradient


def ancestors(values: Iterable[Any], first: int = -1) -> list[Any]:
    """The differentiable ops that the values come from, in the order they were made."""
    found: dict[int, Any] = {}
    pending = list(values)
    while pending:
        op = pending.pop().primary.op
        if op is not None and op.serial > first and op.serial not in found and op.definition.is_differentiable:
            found[op.serial] = op
            pending += [operand for operand in op.operands if operand is not None and is_differentiable(operand.dtype)]
    return [found[serial] for serial in sorted(found)]


def pull_back(
    function: Callable[..., Sequence[Any]], operands: Sequence[Any], cotangents: Sequence[Any], wanted: Sequence[bool]
) -> list[Any]:
    """A gradient rule from a forward function: record it again, walk it back, and drop what is left unused."""
    block, first = context.block, next(serials)
    start = 0 if block is None else len(block.ops)
    with using(is_grad_enabled=True):
        outputs = function(*operands)
    # A value that is passed twice gets its whole gradient at its first place.
    places = {operands[i].primary: i for i in reversed(range(len(operands))) if wanted[i]}
    seeded = [(y, g) for y, g in zip(outputs, cotangents, strict=True) if g is not None]
    found = ReverseWalk(places, first=first).run([y for y, _ in seeded], [g for _, g in seeded])
    grads: list[Any] = [None] * len(operands)
    for place, grad in zip(places.values(), found):
        grads[place] = grad
    if block is not None:
        block.remove_unused(grads, start)
    return grads
