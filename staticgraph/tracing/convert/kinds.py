"""The type that a traced value would have in eager code. Where a Tensor decided, there may be several."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from staticgraph.eager.tensor import Tensor
from staticgraph.errors import InvalidTypeError
from staticgraph.ir.context import context
from staticgraph.ir.dims import RealDim
from staticgraph.ir.graph import Variable
from staticgraph.tracing.convert.numbers import TracedInt, is_number, is_traced_number, python_type

Answer = TypeVar("Answer")


def kinds_of(item: Any) -> frozenset[type]:
    if (noted := context.conversion.kinds.get(id(item))) is not None:
        return noted[1]
    if type(item) is TracedInt and item.may_be_float:
        return frozenset({int, float})
    if type(item) is RealDim and item.function != "divide":  # from arithmetic in unconverted code
        unsure = [kinds for kinds in map(kinds_of, item.arguments) if len(kinds) > 1 and Tensor not in kinds]
        return frozenset({python_type(item)}).union(*unsure)
    if is_traced_number(item):
        return frozenset({python_type(item)})
    return frozenset({Tensor if type(item) is Variable and context.tracer is not None else type(item)})


def with_kinds(item: Any, kinds: Iterable[type]) -> Any:
    context.conversion.kinds[id(item)] = item, frozenset(kinds)
    return item


def result_of(function: Callable[..., Any], operands: Iterable[Any], result: Any) -> Any:
    """Note the types that `function` gives for those of its operands, by trying it on ones."""
    if not is_traced_number(result) and type(result) is not Variable:
        return result
    choices = [kinds_of(operand) for operand in operands]
    may_be_numbers = all(kinds - {Tensor} and kinds <= {*np.ScalarType, Tensor} for kinds in choices)
    if not may_be_numbers or (type(result) is TracedInt and result.may_be_float):
        return result
    if function in (min, max):
        return with_kinds(result, itertools.chain(*choices))
    with contextlib.suppress(ArithmeticError, TypeError, ValueError):
        rows = list(itertools.product(*choices))
        with_kinds(result, [Tensor if Tensor in row else type(function(*(kind(1) for kind in row))) for row in rows])
    return result


def ask(item: Any, question: Callable[[type], Answer]) -> Answer:
    """The answer for the item's type, if it does not depend on the run."""
    answer, *others = {question(kind) for kind in kinds_of(item)}
    if others:
        names = " or ".join(sorted(kind.__name__ for kind in kinds_of(item)))
        raise InvalidTypeError(f"to_static: only a run knows whether this is {names}; give it one type on every path")
    return answer


def eager_type(item: Any) -> type:
    return ask(item, lambda kind: kind) if context.conversion is not None else type(item)


def stands_in(item: Any) -> bool:
    """Whether eager code would have an object of another type."""
    return (is_number(item) or type(item) is Variable) and kinds_of(item) != {type(item)}
