"""An op for given attrs and operand types, checked once and reduced to plain NumPy calls.

A composite's body and an op's gradient rule are traced once and flattened to primitives, so that later calls
skip the checks and conversions of the public functions. The arithmetic is the same as op by op.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph.autodiff.calls import Call
from staticgraph.autodiff.walk import ReverseWalk
from staticgraph.ir.context import entering
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ir.program import Program
from staticgraph.ir.value import Spec
from staticgraph.ops.apply import localize
from staticgraph.ops.expansion import expand
from staticgraph.ops.inference import attrs_key, infer
from staticgraph.ops.registry import Kind, OpDef
from staticgraph.ops.state import TRAIN_MODE

Routine = Callable[..., Any]
MAX_KERNELS = 4096
_MAX_FOLDED_SIZE = 4096


class _NotFlatError(Exception):
    """The traced ops need more than NumPy calls in a row."""


class _Flattener:
    """Writes a Python function with one line per primitive. Only names made here appear in its text."""

    def __init__(self) -> None:
        self.known: dict[str, Any] = {"__name__": __name__, "asarray": np.asarray, "none": None}
        self.steps: list[tuple[str, str, list[str]]] = []
        self.computed: dict[Hashable, list[str]] = {}
        self.count = 0

    def fresh(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def hold(self, item: Any) -> str:
        self.known[name := self.fresh()] = item
        return name

    def call(self, function: Callable[..., Sequence[Any]], specs: Sequence[Any], names: Sequence[str]) -> list[str]:
        block = Block(program := Program())
        with entering(program, block=block):
            arguments = [spec and block.add_argument(spec) for spec in specs]
            outputs = [None if output is None else localize(output, block) for output in function(*arguments)]
        block.remove_unused(outputs)  # type: ignore[arg-type]
        local: dict[Variable | None, str] = {**dict(zip(arguments, names)), None: "none"}
        for op in block.ops:
            operands = [local[operand] for operand in op.operands]
            if op.blocks or op.definition.kind is Kind.CALLBACK:
                raise _NotFlatError
            if op.definition.body is None:
                key = (op.definition, attrs_key(op.attrs), *operands)
                if key not in self.computed:
                    self.computed[key] = self.primitive(op, operands)
                local.update(zip(op.outputs, self.computed[key]))
            else:
                inner = self.call(value_function(op.definition, op.attrs), specs_of(op.operands), operands)
                local.update(zip(op.outputs, inner))
        return [local[output] for output in outputs]

    def primitive(self, op: Op, operands: list[str]) -> list[str]:
        definition = op.definition
        if definition.is_identity:
            return operands[:1]
        if definition is TRAIN_MODE:
            return [self.hold(np.array(True))]
        if definition.compute is None:
            raise _NotFlatError
        compute = functools.partial(definition.compute, **op.attrs) if op.attrs else definition.compute
        is_small = all(output.size <= _MAX_FOLDED_SIZE for output in op.outputs)
        if is_small and not definition.may_fail and all(name in self.known for name in operands):
            results = definition.listed(compute(*(self.known[name] for name in operands)))
            return [self.hold(np.asarray(result)) for result in results]
        call = f"{self.hold(compute)}({', '.join(operands)})"
        if not definition.has_many_outputs:
            return [self.step(call, op.outputs[0], operands)]
        self.steps.append((results_name := self.fresh(), call, operands))
        return [self.step(f"{results_name}[{i}]", output, [results_name]) for i, output in enumerate(op.outputs)]

    def step(self, expression: str, output: Variable, operands: list[str]) -> str:
        self.steps.append((name := self.fresh(), expression if output.shape else f"asarray({expression})", operands))
        return name

    def finish(self, arguments: Sequence[str], results: Sequence[str]) -> Routine:
        lines, seen = [f"return [{', '.join(results)}]"], {*results, *self.known}
        for name, call, operands in reversed(self.steps):
            if name in seen:
                if last_used := set(operands) - seen:
                    lines.append(f"del {', '.join(sorted(last_used))}")
                lines.append(f"{name} = {call}")
                seen.update(operands)
        exec("\n    ".join([f"def routine({', '.join(arguments)}):", *reversed(lines)]), self.known)
        return self.known.pop("routine")


def flatten(function: Callable[..., Sequence[Any]], specs: Sequence[Spec | None]) -> Routine | None:
    """`function`, which is written in ops, as one on arrays; None if it holds control flow or a callback."""
    flattener = _Flattener()
    arguments = [flattener.fresh() for _ in specs]
    try:
        return flattener.finish(arguments, flattener.call(function, specs, arguments))
    except _NotFlatError:
        return None


def value_function(definition: OpDef, attrs: Mapping[str, Any]) -> Callable[..., Sequence[Any]]:
    return lambda *operands: expand(definition, operands, attrs, definition.value_body)  # nothing differentiates it


def specs_of(values: Sequence[Any]) -> list[Spec | None]:
    return [None if value is None else value.spec for value in values]


class Kernel:
    """`run` maps the operands' arrays to a list of results. It is None for a composite that cannot be flattened."""

    __slots__ = ("definition", "attrs", "specs", "results", "run", "gradients")

    def __init__(self, definition: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any]) -> None:
        self.definition, self.attrs, self.specs = definition, attrs, specs_of(operands)
        self.results = infer(definition, operands, attrs)
        self.gradients: dict[Hashable, Routine | None] = {}
        self.run: Routine | None
        if definition.body is not None:
            self.run = flatten(value_function(definition, attrs), self.specs)
        else:
            compute: Any = definition.compute
            if definition.has_many_outputs:
                self.run = lambda *arrays: list(map(np.asarray, compute(*arrays, **attrs)))
            else:
                self.run = lambda *arrays: [np.asarray(compute(*arrays, **attrs))]

    def gradient(self, present: tuple[bool, ...], wanted: tuple[bool, ...]) -> Routine | None:
        """From the arrays of the operands, outputs and cotangents to the wanted gradients."""
        key = (present, wanted)
        if key not in self.gradients:
            a, b = len(self.specs), len(self.specs) + len(self.results)

            def rule(*values: Any) -> list[Any]:
                call = Call(self.definition, list(values[:a]), list(values[a:b]), self.attrs)
                grads = ReverseWalk([]).differentiate(call, list(values[b:]), list(wanted))
                return [grad if want else None for grad, want in zip(grads, wanted, strict=True)]

            cotangents = [spec if is_present else None for spec, is_present in zip(self.results, present)]
            self.gradients[key] = flatten(rule, [*self.specs, *self.results, *cotangents])
        return self.gradients[key]
