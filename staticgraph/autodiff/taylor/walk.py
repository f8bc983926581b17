"""The forward walk: the derivatives of every order along one direction, in programs and in eager mode.

An op that is linear takes each order straight through, and a product follows Leibniz's rule. Any other op has a first
derivative that is written in ops, whose own derivatives are the higher ones. For `y = tanh(x)` that is
`y' = x' * (1 - y * y)`, which needs only lower orders of `y`. Nothing is expanded twice, so the program grows
polynomially with the order, where differentiating over and over would double it each time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from staticgraph.autodiff.calls import Call, call_of, expand_call, has_users_rule, traits
from staticgraph.autodiff.taylor.first_order import (
    Tangents,
    apply_linear,
    apply_once_for_all_rows,
    has_diagonal_jacobian,
    push_forward,
    sum_present,
)
from staticgraph.autodiff.taylor.numbering import Numbering
from staticgraph.autodiff.walk import ReverseWalk, ancestors, carries_gradient
from staticgraph.ir.context import context, using
from staticgraph.ir.dtypes import is_differentiable
from staticgraph.ir.graph import serials
from staticgraph.ir.value import Value
from staticgraph.ops.elementwise import ASSIGN
from staticgraph.ops.operands import as_value
from staticgraph.ops.views import replaced

Jet: TypeAlias = list[Value | None]  # the derivatives of order 1, 2, ..., with None for zeros


def path_between(sources: Sequence[Value], targets: Sequence[Value], first: int = -1) -> Iterator[tuple[Call, Any]]:
    """The ops from the sources to the targets, in order, each with its origin. Those before `first` are not entered."""
    ops, _ = ReverseWalk(sources, first=first).find_path([target.primary for target in targets])
    for op in ops:
        origin = op.origin
        with labelled(origin, 1):
            parts = list(parts_in_order(call_of(op)))
        yield from ((part, origin) for part in parts)


def follows_its_body(call: Call) -> bool:
    """Whether a composite is differentiated as its parts, and not by its own rule."""
    definition = call.definition
    if definition.is_call:
        return not has_users_rule(definition)
    if definition.body is None or definition.gradient is None:
        return definition.body is not None
    return traits(call).is_multilinear and not definition.linear_in


def parts_in_order(call: Call) -> Iterator[Call]:
    """The op itself; or its body, recorded again, and then a copy from each of the body's results to the op's."""
    if not follows_its_body(call):
        yield call
        return
    first = next(serials)
    results = expand_call(call)
    for op in ancestors(results, first):
        yield from parts_in_order(call_of(op))
    yield from (Call(ASSIGN, [result], [output], {}) for result, output in zip(results, call.outputs))


def labelled(origin: Any, order: int) -> using:
    """Label what is recorded next as part of a derivative of the op from `origin`."""
    label = context.origin if origin is None else origin._replace(role="backward", order=origin.order + order)
    return using(origin=label, reads_latest=False, is_grad_enabled=True)


class TaylorWalk:
    """Derivatives up to `order`. A value from before the walk is constant unless it is seeded or stepped to."""

    def __init__(self, order: int, own_since: int | None = None) -> None:
        """What is recorded after the serial number `own_since`, by default from now on, is out of the user's sight."""
        self.order, self.number = order, Numbering(merges=order > 1)
        self.own_since = self.number.first if own_since is None else own_since
        self.jets: dict[int, Jet] = {}  # by the value's number
        self.lineage: dict[int, tuple[Value, int]] = {}  # which derivative of which value this one is
        self.continued: dict[int, tuple[Value | None, int]] = {}  # whose derivatives this one's are, and the lag
        self.seeds: dict[Any, Jet] = {}

    def run(self, seeds: Mapping[Any, Jet], targets: Sequence[Value], first: int = -1) -> list[Jet]:
        """Each target's derivatives, from those of some sources."""
        for source, jet in seeds.items():
            self.seed(source, jet)
        for call, origin in path_between(list(seeds), targets, first):
            self.step(call, origin)
        return [self.jet(target) for target in targets]

    def seed(self, source: Value, jet: Jet) -> None:
        """Give a source its derivatives. If an op on the way makes it, they are added to that op's."""
        self.seeds[source.primary] = jet = [*jet, *[None] * (self.order - len(jet))]
        self.jets[self.number.own(source)] = list(jet)
        for order, derivative in enumerate(jet, 1):
            if derivative is not None and self.order > 1:
                self.lineage.setdefault(self.number.own(derivative), (source, order))

    def step(self, call: Call, origin: Any = None) -> None:
        """Take every order through an op on the path."""
        for y in call.outputs:
            if y.primary in self.seeds and carries_gradient(y):
                self.jets[self.number(y)] = []
        self.number.add(call)
        for order in range(1, self.order + 1):
            with labelled(origin, order):
                self.extend(call, order, self.order)

    def jet(self, value: Value) -> Jet:
        return [self.derivative(value, order) for order in range(1, self.order + 1)]

    def derivative(self, value: Value | None, order: int) -> Value | None:
        if value is None or order == 0:
            return value
        number = self.number(value)
        if number in self.lineage and len(self.jets.get(number, ())) < order:
            base, lower = self.lineage[number]
            return self.derivative(base, lower + order)
        for call in self.number.new_ops_behind(value, lambda x: self.lacks(x, order)):
            for k in range(1, order + 1):
                self.extend(call, k, order)
        jet = self.jets.get(number, [])
        return jet[order - 1] if jet else None

    def lacks(self, value: Value, order: int) -> bool:
        number, is_moved = self.number(value), carries_gradient(value) and value.op.definition.is_differentiable
        return is_moved and number not in self.lineage and len(self.jets.get(number, ())) < order

    def extend(self, call: Call, order: int, highest: int) -> None:
        """Add the derivatives of one order to the jets of an op's outputs, which have the lower ones."""
        outputs = {i: y for i, y in enumerate(call.outputs) if carries_gradient(y)}
        jets = {i: self.jets.setdefault(self.number(y), []) for i, y in outputs.items()}
        if all(len(jet) >= order for jet in jets.values()):
            return
        for found in self.derivatives_of(call, order, highest):
            for i, jet in jets.items():
                if len(jet) == order - 1:
                    own = self.seeds.get(outputs[i].primary)
                    jet.append(found[i] if own is None else sum_present([found[i], own[order - 1]]))
            order += 1

    def derivatives_of(self, call: Call, order: int, highest: int) -> Sequence[Tangents]:
        """The outputs' derivatives of this order. One branch or loop gives all of them up to the `highest`."""
        definition, key = call.definition, self.number(call.outputs[0])
        moving = [i for i, x in enumerate(call.operands) if self.moves(x, order)]
        if not moving:
            return [[None] * len(call.outputs)]
        if definition is ASSIGN:
            return [[self.derivative(call.operands[0], order)]]
        if definition.gradient is None and definition.body is None:
            from staticgraph.autodiff.taylor.control import CONTROL_RULES  # which walk the op's blocks in their turn

            jets = [[self.derivative(x, k) for k in range(1, highest + 1)] for x in call.operands]
            return list(zip(*CONTROL_RULES[definition](call, jets)))[order - 1 :]
        if key not in self.continued and not follows_its_body(call):
            if (found := self.multilinear(call, moving, order)) is not None:
                return [found]
            if order == 1:
                return [push_forward(call, [self.derivative(x, 1) for x in call.operands])]
        if key not in self.continued:
            stand_ins, lag = self.stand_ins(call, moving)
            self.continued.update((self.number(y), (other, lag)) for y, other in zip(call.outputs, stand_ins))
        continued = [self.continued[self.number(y)] for y in call.outputs]
        return [[self.derivative(other, order - lag) for other, lag in continued]]

    def moves(self, value: Value | None, order: int) -> bool:
        return value is not None and any(self.derivative(value, k) is not None for k in range(1, order + 1))

    def stand_ins(self, call: Call, moving: Sequence[int]) -> tuple[Tangents, int]:
        """Values whose derivatives are the outputs', and by how many orders they are ahead."""
        if follows_its_body(call):
            return expand_call(call), 0
        scaled = [i for i in moving if _linear_group(call, i) == [i]]
        if scaled and has_diagonal_jacobian(call):  # x / y as x * (1 / y): all the quotients by y share one series
            x = call.operands[scaled[0]]
            return [x * call.definition(*replaced(call.operands, scaled[0], as_value(1, x.dtype)), **call.attrs)], 0
        return [self.derivative(y, 1) for y in call.outputs], 1

    def multilinear(self, call: Call, moving: Sequence[int], order: int) -> Tangents | None:
        """The derivatives of an op that is linear or bilinear in the operands that move, or None if it is not."""
        group = _linear_group(call, moving[0])
        rest = [i for i in moving if i not in group]
        other = _linear_group(call, rest[0]) if rest else []
        is_bilinear = len(group) == len(other) == len(rest) == len(call.outputs) == 1
        if not group or (rest and not is_bilinear):
            return None
        mark = next(serials)
        if rest:
            found: Tangents = [self.leibniz(call, group[0], other[0], order)]
        else:
            found = apply_linear(call, group, [self.derivative(x, order) for x in call.operands], self.own_since)
        for y, derivative in zip(call.outputs, found):
            if derivative is not None and derivative.op is not None and derivative.op.serial > mark:
                self.lineage[self.number.own(derivative)] = (y, order)
        return found

    def leibniz(self, call: Call, left: int, right: int, order: int) -> Value | None:
        a, b = call.operands[left], call.operands[right]
        is_square = call.definition.is_commutative and self.number.identity(a) == self.number.identity(b)
        terms = []
        for k in range(order // 2 + 1 if is_square else order + 1):
            first, second = self.derivative(a, k), self.derivative(b, order - k)
            if first is not None and second is not None:
                operands = replaced(replaced(call.operands, left, first), right, second)
                (term,) = apply_once_for_all_rows(call, operands, self.own_since)
                count = math.comb(order, k) * (2 if is_square and 2 * k != order else 1)
                terms.append(term if count == 1 else term * float(count))
        return sum_present(terms)


def _linear_group(call: Call, place: int) -> list[int]:
    """The operands, among them the one at `place`, in which the op is linear together; or none."""
    group = next((group for group in call.definition.linear_in if place in group), ())
    return [i for i, x in enumerate(call.operands) if i in group and x is not None and is_differentiable(x.dtype)]
