"""Branches and loops on nested values. In a program they record sub-blocks; eagerly they are Python's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from staticgraph.errors import InvalidTypeError, InvalidValueError
from staticgraph.ir import nests
from staticgraph.ir.context import context, using
from staticgraph.ir.dims import Dim, as_size, check_shape, may_equal
from staticgraph.ir.dtypes import bool_, float32, float64, is_float
from staticgraph.ir.graph import Block
from staticgraph.ir.value import SizeLike, Value, ValueLike
from staticgraph.ops.apply import apply, localize, public
from staticgraph.ops.checkpointing import scan_in_segments
from staticgraph.ops.control_ops import COND, apply_scan, apply_while, trace_scan_body, trace_while_block
from staticgraph.ops.creation import zeros
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_int, as_value, given, result_dtype
from staticgraph.ops.shapes import stack, unstack
from staticgraph.ops.tracing import Replay, close, trace
from staticgraph.ops.views import with_shape

__all__ = ["cond", "scan", "while_loop"]


def _predicate(value: Any) -> Any:
    value = as_value(value)
    expect(may_equal(value.size, 1), "a condition with one element", value)
    return with_shape(as_value(value, bool_), ())


def _leaves_like(structure: Any, nest: Any, what: str) -> list[Any]:
    leaves = nests.flatten_like(structure, nest)
    if leaves is None:
        got = nests.describe(nests.flatten(nest)[1])
        raise InvalidValueError(f"expected {what} nested as {nests.describe(structure)}, got {got}")
    return leaves


def _beside(leaf: Any, other: Any) -> Any:
    """The leaf as a Value; a number takes the dtype of its counterpart where arithmetic would."""
    return leaf if isinstance(leaf, Value) else as_value(leaf, result_dtype(leaf, other))


def check_callable(**functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise InvalidTypeError(f"expected a function for {name}, got {type(function).__name__}")


@overload
def cond(pred: ValueLike, true_fn: Callable[[], Value], false_fn: Callable[[], ValueLike]) -> Value: ...
@overload
def cond(pred: ValueLike, true_fn: Callable[[], Any], false_fn: Callable[[], Any]) -> Any: ...
@public
def cond(pred: ValueLike, true_fn: Callable[[], Any], false_fn: Callable[[], Any]) -> Any:
    """The result of one of two functions. Only the chosen one runs, also in the gradient.

    >>> y = sg.cond(x.sum() > 0, lambda: x * x, lambda: 3 * x)
    """
    check_callable(true_fn=true_fn, false_fn=false_fn)
    if context.block is None:
        leaves, structure = nests.flatten(true_fn() if _predicate(pred) else false_fn())
        return nests.unflatten(structure, map(as_value, leaves))
    pred, results = _predicate(pred), []

    def branch(function: Callable[[], Any]) -> Block:
        return trace(lambda: results.append(function()) or [], [])  # type: ignore[func-returns-value]

    blocks = [branch(true_fn), branch(false_fn)]
    first, structure = nests.flatten(results[0])
    second = _leaves_like(structure, results[1], "the false branch's result, like the true branch's,")
    for block, leaves, others in zip(blocks, (first, second), (second, first)):
        _finish(block, leaves, others)
    return nests.unflatten(structure, apply_cond(pred, blocks))


def apply_cond(predicate: Value, blocks: Sequence[Block]) -> list[Value]:
    """The results of two traced branches, which may have none."""
    count = len(blocks[0].outputs)
    return apply(COND, [predicate, *close(*blocks)], {}, blocks)[:count] if _is_worth_keeping(blocks) else []


def _is_worth_keeping(blocks: Sequence[Block]) -> bool:
    """Every op has an output, so blocks that are there only for their effects get one. Idle ones are discarded."""
    if blocks[0].outputs:
        return True
    has_effects = any(op.has_effects for block in blocks for op in block.ops)
    for block in blocks:
        if has_effects:
            _finish(block, [True], [True])
        else:
            block.discard()
    return has_effects


def _finish(block: Block, leaves: Sequence[Any], others: Sequence[Any]) -> None:
    with using(block=block):
        block.outputs = [localize(_beside(leaf, other), block) for leaf, other in zip(leaves, others)]


def _in_loop_precision(initial: Sequence[Any], rows: Sequence[Value] = ()) -> list[Any]:
    """In a loop whose floats are all float64, a carry that starts as a Python float is float64 too."""
    dtypes = {leaf.dtype for leaf in (*initial, *rows) if isinstance(leaf, Value | np.ndarray) and is_float(leaf.dtype)}
    return [as_value(leaf, float64) if type(leaf) is float and dtypes == {float64} else leaf for leaf in initial]


def _mixes_floats(body: Block) -> bool:
    dtypes = {value.dtype for block in body.walk() for value in block.vars.values()}
    return float32 in dtypes and float64 in dtypes


def _starts(initial: Sequence[Any]) -> list[Value]:
    """The first carry in eager mode. A whole number such as 0.0 has lost no digit to the default dtype."""
    return [given(as_value(leaf)) if type(leaf) is float and leaf % 1 == 0 else as_value(leaf) for leaf in initial]


def _settle(initial: Sequence[Any], trace_body: Callable[[list[Any]], Block]) -> tuple[list[Any], Block]:
    """The carry and the loop's body. A carry that starts as a number takes the dtype that the body gives it."""
    carry = [as_value(leaf) for leaf in initial]
    is_trial = any(type(leaf) is float for leaf in initial)
    with using(is_trial=is_trial or context.is_trial):
        body = trace_body(carry)
    dtypes = [result_dtype(leaf, new) for leaf, new in zip(initial, body.outputs)]
    stale = [not isinstance(leaf, Value) and c.dtype is not dtype for leaf, c, dtype in zip(initial, carry, dtypes)]
    if not any(stale) and not (is_trial and _mixes_floats(body)):
        return carry, body
    body.discard()
    carry = [as_value(leaf, dtype) if again else c for leaf, c, dtype, again in zip(initial, carry, dtypes, stale)]
    return carry, trace_body(carry)


def _as_checkpoint(steps: Any) -> int | None:
    if steps is None:
        return None
    expect(not isinstance(steps, bool) and as_int(steps, "checkpoint") > 0, "a number of steps for checkpoint", steps)
    return as_int(steps, "checkpoint")


@public
def while_loop(
    cond: Callable[..., Any], body: Callable[..., Any], loop_vars: Sequence[Any], checkpoint: int | None = None
) -> list[Any]:
    """Run `loop_vars = body(*loop_vars)` while `cond(*loop_vars)`. It differentiates to any order, with no bound.

    With `checkpoint=k` the gradient keeps the loop variables of every k-th trip, and computes the others again.

    >>> (x,) = sg.while_loop(lambda x: x < 100, lambda x: [x * x], [x])
    """
    check_callable(cond=cond, body=body)
    checkpoint = _as_checkpoint(checkpoint)
    if not isinstance(loop_vars, tuple | list) or not loop_vars:
        raise InvalidTypeError(f"expected a list of loop variables, got {loop_vars!r}")
    initial, structure = nests.flatten(list(loop_vars))
    initial = _in_loop_precision(initial)

    def test(carry: list[Any]) -> Any:
        return _predicate(cond(*nests.unflatten(structure, carry)))

    def step(carry: list[Any]) -> list[Any]:
        result = body(*nests.unflatten(structure, carry))
        if len(loop_vars) == 1 and nests.flatten_like(structure, result) is None:
            result = [result]
        return list(map(_beside, _leaves_like(structure, result, "the body's result"), carry))

    if context.block is None:
        carry = _starts(initial)
        while test(carry):
            carry = step(carry)
        return nests.unflatten(structure, carry)
    carry, block = _settle(initial, lambda carry: trace_while_block(lambda i, c: step(c), carry))
    condition = trace_while_block(lambda i, c: [test(c)], carry)
    return nests.unflatten(structure, apply_while(condition, block, carry, checkpoint))


@public
def scan(
    fn: Callable[[Any, Any], Any],
    init: Any,
    xs: Any = None,
    length: SizeLike | None = None,
    reverse: bool = False,
    checkpoint: int | None = None,
) -> tuple[Any, Any]:
    """Run `carry, y = fn(carry, x)` over the rows of `xs`, and return the last carry and the stacked ys.

    With `reverse` the rows are visited last to first, and ys still line up with them. With `checkpoint=k` the
    gradient keeps every k-th carry, and computes the steps between them again.

    >>> total, running = sg.scan(lambda c, x: (c + x, c + x), 0.0, xs)
    """
    check_callable(fn=fn)
    checkpoint = _as_checkpoint(checkpoint)
    initial, carry_structure = nests.flatten(init)
    leaves, xs_structure = nests.flatten(xs)
    rows = [as_value(leaf) for leaf in leaves]
    initial = _in_loop_precision(initial, rows)
    expect(all(x.ndim for x in rows), "xs with at least one axis", *rows)
    lengths = [x.shape[0] for x in rows] + ([] if length is None else [as_size(length, "length")])
    expect(lengths, "xs or a length", "neither")
    (length,) = check_shape((min(lengths, key=lambda size: isinstance(size, Dim)),))
    expect(all(may_equal(size, length) for size in lengths), "one length", *lengths)
    ys_structure = None

    def step(carry: list[Any], x: list[Any]) -> list[Any]:
        nonlocal ys_structure
        result = fn(nests.unflatten(carry_structure, carry), nests.unflatten(xs_structure, x))
        expect(isinstance(result, tuple | list) and len(result) == 2, "fn to return (carry, y)", type(result).__name__)
        ys, ys_structure = nests.flatten(result[1])
        return [*map(_beside, _leaves_like(carry_structure, result[0], "the new carry"), carry), *map(as_value, ys)]

    if context.block is None:
        outputs = _scan_eagerly(step, _starts(initial), rows, length, reverse)
    else:
        carry, body = _settle(initial, lambda carry: trace_scan_body(lambda i, c, x: step(c, x), carry, rows))
        count = len(body.outputs)
        if not _is_worth_keeping([body]):
            outputs = []
        elif checkpoint is None:
            outputs = apply_scan(body, carry, rows, length, bool(reverse), None)
        else:
            captured = close(body)
            inline = lambda i, c, x: Replay().inline(body, [i, *c, *x, *captured])
            outputs = scan_in_segments(inline, carry, rows, length, bool(reverse), checkpoint)
            body.discard()
        outputs = outputs[:count]
    return nests.unflatten(carry_structure, outputs), nests.unflatten(ys_structure, outputs[len(initial) :])


def _scan_eagerly(
    step: Callable[..., list[Any]], carry: list[Any], xs: list[Any], length: int, reverse: bool
) -> list[Any]:
    count = len(carry)
    if length == 0:  # one step on zeros tells the types of ys
        ys = step(carry, [zeros(x.shape[1:], x.dtype) for x in xs])[count:]
        return [*carry, *(zeros((0, *y.shape), y.dtype) for y in ys)]
    columns, ys = [unstack(x) for x in xs], [[]] * length
    for index in reversed(range(length)) if reverse else range(length):
        outputs = step(carry, [column[index] for column in columns])
        carry, ys[index] = outputs[:count], outputs[count:]
    return [*carry, *(stack(list(column)) for column in zip(*ys))]
