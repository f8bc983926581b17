"""The steps that the importer adds itself: constants, writes through views, modes, control flow and gradient rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from staticgraph import ops
from staticgraph.autodiff import custom_vjp
from staticgraph.ir.value import Spec
from staticgraph.ops.creation import or_zeros
from staticgraph.ops.gathering import REQUIRE
from staticgraph.ops.views import inverse_permutation
from staticgraph.pytorch.converters.shapes import with_gradient_of
from staticgraph.pytorch.converters.table import converts

converts("constant")(lambda array: ops.constant(array))
converts("detach")(lambda x: ops.stop_gradient(x))


@converts("wrap_around")
def _wrap_around(x: Any, least: int, count: int) -> Any:
    """Overflow as the narrow integer would that `x` stands for."""
    return (x - least) % count + least


@converts("by_mode")
def _by_mode(in_train: Any, in_eval: Any, *, is_training: bool) -> Any:
    if not is_training:
        return in_eval
    return in_train if in_eval is None else ops.where(ops.train_mode(), in_train, in_eval)


@converts("train_only")
def _train_only(x: Any) -> Any:
    message = "the module has no such result in eval mode; for a test program, call the layer after eval()"
    return REQUIRE(x, ops.train_mode(), message=message)


@converts("positions")
def _positions(*, result: Spec) -> Any:
    return ops.arange(math.prod(result.shape))


@converts("put_at_positions")
def _put_at_positions(old: Any, new: Any, positions: Any) -> Any:
    return ops.index_put(old.reshape([old.size]), (positions,), new)


converts("put_detached")(with_gradient_of)
converts("put_reshaped")(lambda old, new, *arguments: new)
converts("put_transposed")(lambda old, new, first, second: new.swapaxes(first, second) if new.ndim else new)
converts("put_permuted")(lambda old, new, axes: new.transpose(inverse_permutation([a % new.ndim for a in axes])))


@converts("branch")
def _branch(condition: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any]) -> Any:
    return ops.cond(condition, lambda: if_true(*operands), lambda: if_false(*operands))


@converts("loop")
def _loop(goes_on: Callable[..., Any], body: Callable[..., Any], carry: Sequence[Any], operands: Sequence[Any]) -> Any:
    return ops.while_loop(lambda *c: goes_on(*c, *operands)[0], lambda *c: body(*c, *operands), carry)


@converts("custom_gradient")
def _custom_gradient(values: list[Any], inputs: list[Any], saved: list[Any], rule: Callable[..., Any]) -> Any:
    """`values`, with `rule(*cotangents, *values, *saved)` as their gradient for `inputs`."""

    def backward(operands: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        grads = rule(*or_zeros(cotangents, outputs), *outputs, *operands[len(values) + len(inputs) :])
        return [*[None] * len(values), *grads, *[None] * len(saved)]

    count = len(values)
    return custom_vjp(lambda *operands: [ops.assign(y) for y in operands[:count]], backward)(*values, *inputs, *saved)
