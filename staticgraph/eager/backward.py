"""Backward passes from Tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from staticgraph.autodiff.backward import as_list, as_seed, gradients, require_real_loss
from staticgraph.autodiff.rows import RowSparse
from staticgraph.autodiff.walk import ReverseWalk
from staticgraph.eager.graph import hidden_path_error
from staticgraph.eager.tensor import Tensor
from staticgraph.errors import InvalidStateError, InvalidTypeError, InvalidValueError
from staticgraph.ir.context import Guard, context, using
from staticgraph.ir.dims import format_shape
from staticgraph.ir.dtypes import int64, is_differentiable
from staticgraph.ir.value import Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.elementwise import STOP_GRADIENT, where
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_value
from staticgraph.ops.views import with_shape


class no_grad(Guard):
    """Within it, on this thread, results have `stop_gradient=True` and no graph is kept. Also a decorator.

    >>> with sg.no_grad():
    ...     scores = model(x)
    """

    def __init__(self) -> None:
        super().__init__(lambda: using(is_grad_enabled=False))


def accumulate(total: Any, part: Any) -> Any:
    """The sum of two gradients, either of which may be None or row-sparse."""
    if total is None or part is None:
        return part if total is None else total
    return part + total if isinstance(part, RowSparse) else total + part


class HookedWalk(ReverseWalk):
    """Calls hooks, and can leave the gradients of sparse embeddings as rows. `kept` gets the retained gradients."""

    def __init__(self, sources: Iterable[Any], blocked: Collection[Any] = frozenset(), sparse: bool = False) -> None:
        super().__init__(sources, blocked)
        self.keeps_rows = sparse
        self.rows: dict[Any, Any] = {}
        self.kept: dict[Any, Any] = {}

    def notes(self, value: Any) -> Any:
        """What has the value's `hooks` and `keeps_grad`."""
        return value

    def step(self, op: Any, cotangents: list[Any], wanted: list[bool]) -> None:
        if self.keeps_rows and op.definition.name == "embedding" and op.attrs.get("sparse") and wanted[1]:
            table = op.operands[1].primary
            if table.op is None and not self.notes(table).hooks:
                self.rows[table] = accumulate(self.rows.get(table), self.touched_rows(op, cotangents[0]))
                return
        super().step(op, cotangents, wanted)

    def touched_rows(self, op: Any, cotangent: Any) -> RowSparse:
        ids, table = op.operands
        ids, rows = as_value(with_shape(ids, (ids.size,)), int64), with_shape(cotangent, (ids.size, table.shape[1]))
        if op.attrs["padding_idx"] is not None:
            rows = where(with_shape(ids == op.attrs["padding_idx"], (ids.size, 1)), 0, rows)
        return RowSparse(ids, rows, table.shape)

    def total(self, value: Any) -> Any:
        total = super().total(value)
        if self.rows:
            total = accumulate(total, self.rows.pop(value, None))
        if total is not None:
            notes = self.notes(value)
            for hook in notes.hooks:
                total = _call_hook(hook, total)
            if notes.keeps_grad:
                self.kept[value] = total
        return total


def _call_hook(hook: Callable[[Any], Any], grad: Any) -> Any:
    grad = grad.to_dense() if isinstance(grad, RowSparse) else grad
    grad = Tensor(grad.share(), grad.vertex) if type(grad) is Tensor else grad  # other values may have the same one
    result = hook(grad)
    if result is None:
        return grad
    result = as_value(result, grad.dtype)
    expect(result.shape == grad.shape, f"a hook to return shape {format_shape(grad.shape)}", result)
    return result


class EagerWalk(HookedWalk):
    """The walk over eager ops. With no graph to create, rules run as their kernels' flattened routines."""

    def __init__(self, sources: Iterable[Any] | None, blocked: Collection[Any], retains: bool) -> None:
        """Without sources, the walk goes to every leaf."""
        super().__init__(sources or (), blocked, sparse=sources is None)
        self.finds_leaves, self.retains = sources is None, retains

    def find_path(self, targets: Sequence[Any]) -> tuple[list[Any], set[Any]]:
        path, active = self.path_to_leaves(targets) if self.finds_leaves else super().find_path(targets)
        for node in path:
            if node.arrays is None and not active.isdisjoint(node.outputs):
                node.check_alive()
        return path, active

    def path_to_leaves(self, targets: Sequence[Any]) -> tuple[list[Any], set[Any]]:
        """An op is recorded only if it leads to a leaf, so one search finds both the path and the sources."""
        nodes, active, pending = {}, set(), list(targets)
        while pending:
            vertex = pending.pop()
            if vertex is not None and not vertex.stop_gradient and vertex not in active:
                active.add(vertex)
                if vertex.op is None:
                    self.sources.append(vertex)
                else:
                    nodes[vertex.op.serial] = vertex.op
                    pending += vertex.op.operands
        return [nodes[serial] for serial in sorted(nodes)], active

    def enter(self, op: Any) -> None:
        pass

    def seed(self, target: Any, seed: Any) -> None:
        self.add(target, Tensor(np.ones(target.shape, target.dtype)) if seed is None else seed)

    def step(self, op: Any, cotangents: list[Any], wanted: list[bool]) -> None:
        super().step(op, cotangents, wanted)
        if not self.retains:
            op.free()

    def touched_rows(self, op: Any, cotangent: Any) -> RowSparse:
        return super().touched_rows(op.recall(), cotangent)

    def differentiate(self, op: Any, cotangents: list[Any], wanted: list[bool]) -> Sequence[Any]:
        if op.kernel is not None and not context.is_grad_enabled:
            grads = _run_rule(op, cotangents, wanted)
            if grads is not None:
                return [None if grad is None else Tensor(grad) for grad in grads]
        return super().differentiate(op, cotangents, wanted)


@np.errstate(all="ignore")
def _run_rule(op: Any, cotangents: list[Any], wanted: list[bool]) -> list[Any] | None:
    routine = op.kernel.gradient(tuple([g is not None for g in cotangents]), tuple(wanted))
    return routine and routine(*op.arrays, *op.results, *[None if g is None else g.share() for g in cotangents])


def _values(items: Any, what: str) -> list[Any]:
    values = as_list(items)
    for value in values:
        if not isinstance(value, Value) or not is_differentiable(value.dtype):
            got = value.dtype if isinstance(value, Value) else type(value).__name__
            raise InvalidTypeError(f"expected float Tensors for {what}, got {got}")
    return values


def _seeds(seeds: Any, targets: Sequence[Any]) -> list[Any]:
    if seeds is None:
        return [None] * len(targets)
    seeds = as_list(seeds)
    if len(targets) == 1 and targets[0].ndim and all(isinstance(seed, int | float) for seed in seeds):
        seeds = [seeds]
    expect(len(seeds) == len(targets), f"{len(targets)} seeds", len(seeds))
    return list(map(as_seed, seeds, targets))


def check_visible(targets: Sequence[Any], tensors: Sequence[Any]) -> None:
    if readers := [reader for tensor in tensors for reader in tensor.own_vertex().hidden_readers()]:
        _, active = ReverseWalk(readers).find_path(targets)
        if any(target.primary in active for target in targets):
            raise hidden_path_error()


def _detached(grad: Any) -> Any:
    return grad if isinstance(grad, RowSparse) else Tensor(grad.share())


@public
def backward(
    tensors: Value | Iterable[Value], grad_tensors: ValueLike | None = None, retain_graph: bool = False
) -> None:
    """Add the gradient of the sum of `tensors`, weighted by `grad_tensors`, to the `grad` of each leaf.

    The graph is then freed, unless `retain_graph` is set. A pass that raises changes no `grad`.

    >>> sg.autograd.backward([y, z], [None, seed])
    """
    targets = _values(tensors, "the targets")
    seeds = _seeds(grad_tensors, targets)
    for target, seed in zip(targets, seeds):
        if seed is None:
            require_real_loss(target)
    if context.tracer is not None:
        has_leaves = context.tracer.backward(targets, seeds, retain_graph)
    elif context.block is not None:
        raise InvalidTypeError("expected eager Tensors; in a program use sg.append_backward or sg.gradients")
    elif has_leaves := not all(target.stop_gradient for target in targets):
        propagate(targets, seeds, retain_graph)
    if not has_leaves:
        raise InvalidStateError(
            "nothing here takes a gradient: every input has stop_gradient=True, or it was computed under no_grad, or "
            "its path passes through detach, an int or a bool, as after argmax or a comparison"
        )


def propagate(targets: Sequence[Any], seeds: Sequence[Any], retain_graph: bool) -> None:
    walk = EagerWalk(None, (), retain_graph)
    with no_grad():
        walk.run(targets, seeds)
    for vertex, total in walk.kept.items():
        vertex.grad = accumulate(vertex.grad, _detached(total))


@public
def grad(
    outputs: Value | Iterable[Value],
    inputs: Value | Iterable[Value],
    grad_outputs: ValueLike | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    allow_unused: bool = False,
    no_grad_vars: Value | Iterable[Value] | None = None,
) -> list[Value]:
    """The gradient of the sum of `outputs` for each input, as a list. No Tensor's `grad` changes.

    With `create_graph` the results can be differentiated again, and the graph is retained by default. An input
    that the outputs do not depend on is an error, or gets None with `allow_unused`.

    >>> (slope,) = sg.grad(sg.tanh(x), x, create_graph=True)
    """
    targets, sources = _values(outputs, "outputs"), _values(inputs, "inputs")
    seeds, blocked = _seeds(grad_outputs, targets), _values(no_grad_vars, "no_grad_vars")
    if context.block is not None:
        if context.tracer is not None:
            grads = context.tracer.grad(targets, sources, seeds, blocked)
        else:
            grads = gradients(targets, sources, seeds, blocked)
        grads = grads if create_graph else [None if g is None else STOP_GRADIENT(g) for g in grads]
    else:
        check_visible(targets, [*sources, *blocked])
        retains = create_graph if retain_graph is None else retain_graph
        walk = EagerWalk([source.own_vertex() for source in sources], {value.primary for value in blocked}, retains)
        with using(is_grad_enabled=bool(create_graph)):
            grads = walk.run(targets, seeds)
        grads = [None if g is None else Tensor(g.share(), g.vertex if create_graph else None) for g in grads]
    for place, (source, found) in enumerate(zip(sources, grads)):
        if found is None and not allow_unused:
            why = "has stop_gradient=True" if source.stop_gradient else "is not used to compute the outputs"
            raise InvalidValueError(f"input {place} {why}; pass allow_unused=True to get None for it")
    return grads
