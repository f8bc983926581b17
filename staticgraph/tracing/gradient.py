"""A program as one eager op. Its gradient is another such op, so there is one for every order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from staticgraph.autodiff.backward import gradients
from staticgraph.autodiff.walk import ReverseWalk
from staticgraph.eager.graph import Node
from staticgraph.eager.mode import link
from staticgraph.eager.tensor import Tensor
from staticgraph.errors import Source, UnsupportedError
from staticgraph.executor import Executor
from staticgraph.ir.context import context, entering
from staticgraph.ir.dtypes import int64
from staticgraph.ir.graph import Op, Variable
from staticgraph.ir.program import Program
from staticgraph.ir.value import Spec
from staticgraph.ops.elementwise import STOP_GRADIENT
from staticgraph.ops.random import THREEFRY
from staticgraph.ops.registry import Kind, OpDef
from staticgraph.ops.state import declare
from staticgraph.ops.tracing import Replay
from staticgraph.tracing.convert.conversion import Conversion
from staticgraph.tracing.watch.guards import Guards, Outcome, warn_once

DRAWS = ("grad/draws/root", "grad/draws/before")  # no user's name can clash with these


class FedDraws(Replay):
    """A copy of a program whose random keys come from the eager sequence, through the two feeds `DRAWS`.

    With `is_pure` its state is fed too, and never written, and it has no effects.
    """

    def __init__(self, program: Program, is_pure: bool) -> None:
        super().__init__()
        self.program, self.is_pure = Program(), is_pure
        self.repeats_effects = not is_pure
        self.program.name_counts = dict(program.name_counts)
        for old in program.declared():
            self.values[old] = declare(self.program, old.name, old.spec, "data" if is_pure else old.kind)
        self.draws = [declare(self.program, name, Spec((), int64), "data") for name in DRAWS]
        with entering(self.program):
            self.run(program.global_block().ops)

    def record(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        if op.type == "random_key":
            return [THREEFRY(self.draws[0], self.draws[1] + op.attrs["stream"])]
        if op.type == "update" and self.is_pure:
            return [STOP_GRADIENT(operands[1])]
        return super().record(op, operands)


def reached_outputs(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> list[bool]:
    """Which outputs a gradient can flow back from, to one of the inputs."""
    _, active = ReverseWalk(inputs).find_path(outputs)
    return [output.primary in active for output in outputs]


def check_independent(sources: Sequence[Tensor], others: Sequence[Tensor], at: Source) -> None:
    """A program cannot see that one of its inputs is another, or how one was computed."""
    vertices = [vertex for vertex in links_of(sources) if vertex is not None]
    read = [vertex for vertex in links_of(others) if vertex is not None]
    if any(vertex.op and vertex.hooks for vertex in vertices):
        raise UnsupportedError("to_static: this gradient would skip the hook of an outer Tensor that is no leaf", at)
    is_hidden = not set(vertices).isdisjoint(read)
    if computed := [x for vertex in vertices + read if vertex.op for x in vertex.op.operands if x is not None]:
        is_hidden |= not ReverseWalk(vertices).find_path(computed)[1].isdisjoint(computed)
    if is_hidden:
        raise UnsupportedError(
            "to_static: this gradient is for a Tensor that also reaches the function through another argument or "
            "outer Tensor, which its program cannot see; compute that one inside the function, or detach() it",
            at,
        )


def attach(node: Node, results: Sequence[np.ndarray], reached: Sequence[bool]) -> list[Tensor]:
    """The results as Tensors that `node` produced, apart from those that no gradient flows back from."""
    linked = link(node, results)
    return [tensor if flows else Tensor(tensor.array) for tensor, flows in zip(linked, reached)]


def links_of(tensors: Sequence[Tensor]) -> list[Any]:
    return [None if tensor.stop_gradient else tensor.vertex for tensor in tensors]


def define_call(name: str, pure: Callable[[], Pure]) -> OpDef:
    """The op for calls of `pure()`, which is built only if a gradient is taken."""

    def gradient(op: Any, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        pullback, places = pure().pullback(tuple(g is not None for g in cotangents), tuple(wanted))
        grads = dict(zip(places, pullback([*op.operands, *(g for g in cotangents if g is not None)])))
        return [grads.get(place) for place in range(len(wanted))]

    return OpDef(name, Kind.CALLBACK, gradient=gradient, has_many_outputs=True)


class Pure:
    """A program with no state. A gradient computes what it needs again from the inputs, which each call saves."""

    def __init__(self, name: str, program: Program, inputs: list[Any], outputs: list[Any], executor: Executor) -> None:
        self.name, self.program, self.inputs, self.outputs, self.executor = name, program, inputs, outputs, executor
        self.definition = define_call(name, lambda: self)
        self.pullbacks: dict[Any, tuple[Pure, list[int], Guards]] = {}
        self.warned: set[Source] = set()
        self.reached: dict[tuple[bool, ...], list[bool]] = {}

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        arrays, links = [tensor.share() for tensor in tensors], links_of(tensors)
        results = self.executor.run(self.program, dict(zip(self.inputs, arrays)), self.outputs)
        wanted = tuple(vertex is not None for vertex in links)
        if not context.is_grad_enabled or not any(wanted):
            return list(map(Tensor, results))
        if wanted not in self.reached:
            self.reached[wanted] = reached_outputs([x for x, want in zip(self.inputs, wanted) if want], self.outputs)
        return attach(Node(self.definition, {}, links, arrays, results), results, self.reached[wanted])

    def pullback(self, present: tuple[bool, ...], wanted: tuple[bool, ...]) -> tuple[Pure, list[int]]:
        """From the inputs and the cotangents that are present to gradients, and the input that each is for."""
        known = self.pullbacks.get((present, wanted))
        if known is None or known[2].why_stale() is not None:  # a rule of the user's may read Python state
            program = self.program.clone()
            inputs = [program.find(x) for x in self.inputs]
            targets = [program.find(y) for y, is_present in zip(self.outputs, present) if is_present]
            seeds = [declare(program, program.fresh_name("cotangent"), y.spec, "data") for y in targets]
            places = [place for place, want in enumerate(wanted) if want]
            conversion = Conversion()
            with entering(program):
                grads = conversion.run(lambda: gradients(targets, [inputs[place] for place in places], seeds))
            outcome = Outcome(conversion.reads, conversion.hook.is_complete)
            warn_once(outcome.warnings, self.warned)
            found = {place: grad for place, grad in zip(places, grads) if grad is not None}
            pure = Pure(self.name, program, inputs + seeds, list(found.values()), self.executor)
            known = self.pullbacks[present, wanted] = (pure, list(found), outcome.guards)
        return known[:2]
