"""Gradients in a program, with their names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence, Set, ValuesView
from typing import Any

from staticgraph.autodiff.breaks import why_unconnected
from staticgraph.autodiff.recompute import Recomputation
from staticgraph.autodiff.walk import ReverseWalk
from staticgraph.errors import InvalidTypeError, InvalidValueError, user_source, warn
from staticgraph.ir.context import context, default_main_program, using
from staticgraph.ir.dims import format_shape, shapes_may_equal
from staticgraph.ir.dtypes import is_complex, is_differentiable
from staticgraph.ir.graph import Block, Op, Origin, Variable, serials
from staticgraph.ir.names import grad_var_name
from staticgraph.ir.value import Refs, Value, ValueLike
from staticgraph.ops.apply import Hooks, public, resolve
from staticgraph.ops.creation import zeros_like
from staticgraph.ops.elementwise import ASSIGN
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_value
from staticgraph.ops.views import CONCAT, RESHAPE, slice_axis

Callback = Callable[[Block, Op], Any]
_MANY = (list, tuple, Set, ValuesView, Iterator)


class NamingWalk(ReverseWalk):
    """Gives every gradient, and every part of a fan-out, a Variable of its own with a name."""

    def __init__(self, sources: Iterable[Variable], blocked: set[Variable], callbacks: Sequence[Callback] = ()) -> None:
        super().__init__(sources, blocked)
        assert context.block is not None
        self.block, self.callbacks = context.block, callbacks
        self.names: dict[Variable, str] = {}
        self.named: set[Variable] = set()
        self.started, self.reported = next(serials), len(self.block.ops)

    def name_for(self, value: Variable) -> str:
        if value not in self.names:
            name = first = grad_var_name(value.name)
            program = self.block.program
            # Counted, and not just looked up, so that a name is not given twice after a pass has pruned its holder.
            count = program.name_counts.get(first, 0)
            while (count := count + 1) and (name := first if count == 1 else f"{first}@{count}") in program.variables:
                pass
            program.name_counts[first], self.names[value] = count, name
        return self.names[value]

    def add(self, value: Variable, part: Variable) -> None:
        is_own = part.serial > self.started and part.block is self.block and part.op is not None
        if not is_own or part in self.named or part.stop_gradient:
            part = ASSIGN(part)
        self.named.add(part)
        super().add(value, part)
        name, parts = self.name_for(value), self.parts[value]
        if len(parts) == 2:
            parts[0].rename(f"{name}@RENAME@0")
        part.rename(name if len(parts) == 1 else f"{name}@RENAME@{len(parts) - 1}")

    def total(self, value: Variable) -> Any:
        total = super().total(value)
        if total is not None and total not in self.named:
            self.named.add(total)
            total.rename(self.names[value])
        self.report()
        return total

    def step(self, op: Op, cotangents: list[Any], wanted: list[bool]) -> None:
        self.started = next(serials)
        super().step(op, cotangents, wanted)
        self.report()

    def report(self) -> None:
        if not self.callbacks:
            return
        for op in self.block.ops[self.reported :]:
            inner = [(b, o) for child in op.blocks for b in child.walk() for o in b.ops]
            for block, recorded in [*inner, (self.block, op)]:
                for callback in self.callbacks:
                    with using(origin=None, role="backward"):
                        callback(block, recorded)
        self.reported = len(self.block.ops)


class RecomputingWalk(NamingWalk):
    def __init__(self, checkpoints: Iterable[Variable], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.recomputation = Recomputation(checkpoints)

    def differentiate(self, op: Op, cotangents: list[Any], wanted: list[bool]) -> Sequence[Any]:
        return self.recomputation.differentiate(super().differentiate, op, cotangents, wanted)


def as_list(items: Any) -> list[Any]:
    return [] if items is None else list(items) if isinstance(items, _MANY) else [items]


def find_variables(items: Any, what: str) -> list[Variable]:
    """The current program's variables for one or many Variables or names, each visible from the current block."""
    program = default_main_program()
    block = context.block or program.global_block()
    variables = []
    for item in as_list(items):
        if what == "input" and isinstance(item, Value) and not isinstance(item, Variable):
            Hooks.eager.prepare_gradient(item, block)
        variable = (resolve(item, block) if isinstance(item, Value) else program.find(item, what)).primary
        if not block.is_within(variable.block):
            raise InvalidValueError(f"the {what} {variable.name!r} is inside a cond, scan or while_loop")
        if what != "target" and what != "loss" and getattr(item, "name", item) in program.bypassed:
            raise InvalidValueError(f"simplify merged or bypassed the {what} {variable.name!r}; differentiate first")
        variables.append(variable)
    return variables


def require_float(variables: Sequence[Variable], what: str) -> None:
    for variable in variables:
        if not is_differentiable(variable.dtype):
            raise InvalidTypeError(f"expected a float {what}, got {variable.name!r} of {variable.dtype}")


def require_real_loss(loss: Value) -> None:
    if is_complex(loss.dtype):
        raise InvalidTypeError(f"expected a real loss, got {loss.spec}; take sg.real or sg.abs of it")


def as_seed(seed: Any, target: Any) -> Any:
    """A cotangent or tangent for `target`, in its dtype and checked against its shape."""
    if seed is None:
        return None
    seed = as_value(seed, target.dtype)
    if context.block is not None:
        seed = resolve(seed, context.block)
    expect(shapes_may_equal(seed.shape, target.shape), f"a seed of shape {format_shape(target.shape)}", seed)
    if seed.shape != target.shape:  # dynamic dims: joining the two fails at run time unless they are equal
        pair = CONCAT(*(RESHAPE(v, shape=(1, *v.shape)) for v in (seed, zeros_like(target))), axis=0)
        seed = RESHAPE(slice_axis(pair, 0, 0, 1), shape=target.shape)
    return seed


def _in_backward_role(op_type: str) -> using:
    return using(origin=Origin(user_source(), context.scope, op_type, "backward", 1))


@public
def gradients(
    targets: Refs,
    inputs: Refs,
    target_gradients: ValueLike | None = None,
    no_grad_set: Refs | None = None,
    unconnected: str = "none",
) -> list[Value]:
    """The gradient of the sum of the targets for each input. Differentiate the results again for higher orders.

    An input with no path to a target gets None, or zeros with `unconnected="zero"`.

    >>> (slope,) = sg.gradients(sg.tanh(x), x)
    """
    expect(unconnected in ("none", "zero"), "'none' or 'zero' for unconnected", repr(unconnected))
    if context.block is None:
        if any(isinstance(item, Value) for item in as_list(targets)):
            raise InvalidTypeError("expected Variables, got eager Tensors; sg.grad differentiates those")
        with using(block=default_main_program().global_block()):
            return gradients(targets, inputs, target_gradients, no_grad_set, unconnected)
    ys, xs = find_variables(targets, "target"), find_variables(inputs, "input")
    require_float(ys, "target")
    require_float(xs, "input")
    blocked = set(find_variables(no_grad_set, "no_grad_set entry"))
    seeds = as_list(target_gradients) or [None] * len(ys)
    if len(ys) == 1 and seeds and all(isinstance(seed, int | float) for seed in seeds) and ys[0].ndim:
        seeds = [seeds]
    expect(len(seeds) == len(ys), f"{len(ys)} target_gradients", len(seeds))
    if context.tracer is not None:
        context.tracer.note_gradient(ys, xs)
    with _in_backward_role("gradients"):
        grads = NamingWalk(xs, blocked).run(ys, list(map(as_seed, seeds, ys)))
        if len(ys) == 1 and seeds[0] is None and not blocked:
            from staticgraph.autodiff.repeated import cheapest_forms  # which builds on this module

            grads = cheapest_forms(grads, ys[0], xs)
        return [zeros_like(x) if grad is None and unconnected == "zero" else grad for x, grad in zip(xs, grads)]


@public
def append_backward(
    loss: Refs,
    parameter_list: Refs | None = None,
    no_grad_set: Refs | None = None,
    callbacks: Callback | Iterable[Callback] | None = None,
    checkpoints: Refs | None = None,
) -> list[tuple[Value, Value]]:
    """Record the gradients of a one-element loss, and return (parameter, gradient) for each trainable one it reads.

    A `data` with `stop_gradient = False` gets its gradient too, under the name `name@GRAD`.
    Each callback is called as `callback(block, op)` for each gradient op.
    With `checkpoints`, a list of activations, those are kept and the ones between them are computed again.
    """
    pairs, fault = record_backward(loss, parameter_list, no_grad_set, callbacks, checkpoints)
    if fault:
        warn(f"append_backward: {fault}")
    return pairs


def record_backward(
    loss: Any, parameter_list: Any, no_grad_set: Any, callbacks: Any, checkpoints: Any
) -> tuple[list[tuple[Value, Value]], str]:
    """What `append_backward` returns; and if nothing gets a gradient, why not."""
    if context.block is None:
        raise InvalidTypeError(f"expected a Variable for the loss, got {type(loss).__name__}")
    expect(len(as_list(loss)) == 1, "one loss", loss)
    (loss,) = find_variables(loss, "loss")
    require_float([loss], "loss")
    require_real_loss(loss)
    expect(loss.size == 1, "a loss with one element (take its mean or sum)", loss)
    callbacks = as_list(callbacks)
    if not all(map(callable, callbacks)):
        raise InvalidTypeError(f"expected functions for callbacks, got {callbacks!r}")
    declared = loss.block.program.declared()
    chosen = declared if parameter_list is None else find_variables(parameter_list, "parameter")
    if parameter_list is not None:
        expect(all(v.kind == "parameter" for v in chosen), "parameters in parameter_list", [v.name for v in chosen])
    parameters = [variable for variable in dict.fromkeys(chosen) if variable.trainable]
    feeds = [variable for variable in declared if variable.kind == "data" and not variable.stop_gradient]
    blocked = set(find_variables(no_grad_set, "no_grad_set entry"))
    kept = find_variables(checkpoints, "checkpoint")
    with _in_backward_role("append_backward"):
        grads = RecomputingWalk(kept, parameters + feeds, blocked, callbacks).run([loss], [None])
    if any(grad is not None for grad in grads):
        return [(parameter, grad) for parameter, grad in zip(parameters, grads) if grad is not None], ""
    reason = why_unconnected(loss, parameters, blocked)
    return [], f"the loss {loss.name!r} depends on none of the trainable parameters{reason}"
