"""What converted code calls. On Python values each function does just what the syntax it replaces would."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Sized
from typing import Any

import numpy as np

from staticgraph.eager.tensor import Tensor, with_item
from staticgraph.errors import InvalidStateError, InvalidTypeError, UnsupportedError, user_source
from staticgraph.ir.context import context
from staticgraph.ir.dims import Dim, RealDim
from staticgraph.ir.dtypes import bool_, int64, is_inexact
from staticgraph.ir.graph import Variable
from staticgraph.ir.value import Value
from staticgraph.tracing.convert import flow, kinds, numbers
from staticgraph.tracing.convert.aliases import has_second_name
from staticgraph.tracing.convert.builtins import TracedRange
from staticgraph.tracing.convert.numbers import TracedInt, is_number, is_traced_number
from staticgraph.tracing.watch.reads import Use

Block = Callable[[], Any]
_MAX_UNROLLED_TURNS = 32  # of a range that a Tensor may break out of
_MAX_GUARDED_TURNS = 1000  # of an iterator that may be endless
_PLAIN_OPERATORS = {f"i{name.rstrip('_')}": name for name in numbers.OPERATORS}
index = np.s_


def _is_traced(value: Any) -> bool:
    is_symbolic = issubclass(type(value), Value | Dim | RealDim)
    return is_symbolic and context.block is not None and context.conversion is not None


def callee(function: Any) -> Any:
    return function if context.conversion is None else context.conversion.convert(function)


def touch(getter: Any, use: int) -> None:
    """Report a use of the global or outer variable that `getter`, a `lambda: name`, would read."""
    if context.conversion is None:
        return
    if getter.__closure__:
        context.conversion.reads.note_cell(getter.__closure__[0], getter.__code__.co_freevars[0], Use(use))
    else:
        context.conversion.reads.note_global(getter.__globals__, getter.__code__.co_names[0], Use(use))


def holder(item: Any, name: str, use: int) -> Any:
    if context.conversion is not None:
        context.conversion.note_attribute(item, name, Use(use))
    return item


def container(item: Any, key: Any, use: int) -> Any:
    if context.conversion is not None:
        context.conversion.reads.note_item(item, key, Use(use))
    return item


def eager_attribute(item: Any, name: str, use: int) -> Any:
    """`item.__class__` or `item.stop_gradient`, which a traced value has with another meaning."""
    if not _is_traced(item) or not kinds.stands_in(item):
        return getattr(holder(item, name, use), name)
    if name == "__class__":
        return kinds.eager_type(item)
    return context.tracer.stops_gradient(item) if type(item) is Variable else getattr(item, name)


def unreported() -> None:
    """Before a statement that reads attributes in ways that converted code cannot report, such as `match`."""
    if context.conversion is not None:
        context.conversion.hook.look_ahead(sys._getframe(1))


def choose(condition: Any, if_true: Block, if_false: Block) -> Any:
    if _is_traced(condition):
        return flow.branch(condition, if_true, if_false)
    return if_true() if condition else if_false()


def not_(value: Any) -> Any:
    return TracedInt(~flow.truth(value)) if _is_traced(value) else not value


def _short_circuit(goes_on_if: bool, first: Any, rest: tuple[Block, ...]) -> Any:
    if not rest:
        return first
    if not _is_traced(first):
        return _short_circuit(goes_on_if, rest[0](), rest[1:]) if bool(first) is goes_on_if else first

    def go_on() -> Any:
        return _short_circuit(goes_on_if, rest[0](), rest[1:])

    def as_truth() -> Any:
        value = go_on()
        return flow.truth(value) if type(value) is Variable and value.dtype is bool_ else value

    is_bool = issubclass(type(first), Value) and first.dtype is bool_
    blocks = (as_truth, lambda: not goes_on_if) if is_bool else (go_on, lambda: first)
    return flow.branch(first, *(blocks if goes_on_if else blocks[::-1]))


def and_(first: Any, *rest: Block) -> Any:
    return _short_circuit(True, first, rest)


def or_(first: Any, *rest: Block) -> Any:
    return _short_circuit(False, first, rest)


def _holds_number(item: Any) -> bool:
    """Whether it is a traced number, or a tuple or list with one."""
    return any(map(_holds_number, item)) if type(item) in (tuple, list) else is_traced_number(item) and _is_traced(item)


def _any(flags: list[Any]) -> Any:
    if any(flag is True for flag in flags):
        return True
    traced = [flag for flag in flags if flag is not False]
    return functools.reduce(operator.or_, traced) if traced else False


def _differs(a: Any, b: Any) -> Any:
    """`a != b`, for the items of two sequences."""
    return a is not b and not_(_compare(a, "eq", b))


def _compare(a: Any, name: str, b: Any) -> Any:
    if name in ("eq", "ne") and type(a) is type(b) in (tuple, list) and (_holds_number(a) or _holds_number(b)):
        differs = len(a) != len(b) or _any(list(map(_differs, a, b)))
        return differs if name == "ne" else not_(differs)
    return arithmetic(name, a, b)


def compare(a: Any, name: str, b: Any, *rest: Any) -> Any:
    result = _compare(a, name, b)
    return and_(result, lambda: compare(b, rest[0], rest[1](), *rest[2:])) if rest else result


def in_(item: Any, items: Any) -> Any:
    if type(items) in (tuple, list, set, frozenset) and (_holds_number(item) or _holds_number(items)):
        return _any([not_(_differs(item, other)) for other in items])
    return item in items


def is_(a: Any, b: Any) -> Any:
    if a is b or not (_is_traced(a) or _is_traced(b)):
        return a is b
    if numbers.is_flag(a) and numbers.is_flag(b):
        return numbers.operate("eq", a, b)
    return flow.is_same_object(a, b)


def negative(item: Any) -> Any:
    return arithmetic("mul", item, -1) if is_traced_number(item) and _is_traced(item) else -item


def invert(item: Any) -> Any:
    return numbers.operate("sub", -1, item) if type(item) is Dim and _is_traced(item) else ~item


def handling() -> None:
    """An `except` clause may not turn what cannot be traced into a branch that is always taken."""
    error = sys.exception()
    if context.conversion is not None and isinstance(error, Exception):
        is_refusal = isinstance(error, InvalidTypeError | InvalidStateError | UnsupportedError)
        refusal = error if is_refusal else context.conversion.explain(error)
        context.conversion.failure = context.conversion.failure or refusal


def asserted(condition: Any) -> Any:
    if _is_traced(condition):
        raise UnsupportedError("to_static: an assert on a Tensor's value or on a dynamic size cannot be converted")
    return condition


def arithmetic(name: str, a: Any, b: Any) -> Any:
    if context.conversion is None or not (is_number(a) or is_number(b) or context.conversion.kinds):
        return getattr(operator, name)(a, b)
    return kinds.result_of(getattr(operator, name), (a, b), _with_numbers(name, a, b))


def _with_numbers(name: str, a: Any, b: Any) -> Any:
    if numbers.are_numbers(a, b):
        return numbers.operate(_PLAIN_OPERATORS.get(name, name), a, b)
    if type(a) is Variable or type(a) is Tensor:
        b = _beside(b, a)
    elif type(b) is Variable or type(b) is Tensor:
        a = _beside(a, b)
    return getattr(operator, name)(a, b)


def _beside(item: Any, value: Value) -> Any:
    """Beside a Value of ints, a number's own type decides the result's dtype."""
    if is_traced_number(item) and not is_inexact(value.dtype):
        if (possible := kinds.kinds_of(item)) == {np.int64}:
            return numbers.plain_value(item)
        if type(item) is RealDim and int in possible:
            message = "this number is an int on some paths, but the result is a float on all; give it one type"
            context.conversion.reads.warnings.setdefault(user_source(), message)
    return numbers.beside(item, value)


def set_item(value: Any, target: Any, key: Any, operation: str | None, is_only_indexed: bool) -> Any:
    """`is_only_indexed` says that the loop around does nothing else with the name, and so gives it no second one."""
    value = value if operation is None else arithmetic(operation, target[key], value)
    if type(target) is not Variable:
        target[key] = value
        return target
    is_checked = is_only_indexed and target in context.conversion.assigned_in_loop
    if not is_checked and has_second_name(target, sys._getframe(1)):
        raise UnsupportedError(
            "to_static: item assignment cannot change an argument, or a value with a second name; "
            "assign into a copy, as in `y = sg.assign(x)`"
        )
    changed = with_item(target, key, numbers.beside(value, target))
    context.conversion.assigned_in_loop.add(changed)
    return changed


def _start_loop() -> None:
    if context.conversion is not None:
        context.conversion.assigned_in_loop.clear()


def while_(stops: Block, test: Block, body: Block) -> None:
    def goes_on() -> Any:
        stopped = _any(stops())
        return test() if stopped is False else and_(not_(stopped), lambda: _condition(test()))

    _start_loop()
    while True:
        stopped = _any(stops())
        condition = stopped if _is_traced(stopped) else not stopped and test()
        if _is_traced(condition):
            return flow.loop(goes_on, body)
        if not condition:
            return None
        body()


def _condition(value: Any) -> Any:
    return flow.truth(value) if _is_traced(value) else bool(value)


def for_(items: Any, stops: Block, body: Callable[[Any], Any]) -> None:
    _start_loop()
    if type(items) is Variable and items.shape and type(items.shape[0]) is Dim:
        return _for_range(TracedRange(0, items.shape[0], 1), stops, lambda i: body(items[i]))
    if type(items) is TracedRange:
        return _for_range(items, stops, body)
    stopped: Any = False
    guarded = 0
    for turn, item in enumerate(items):
        if stopped is False:
            body(item)
        elif type(items) is range and len(items) - turn > _MAX_UNROLLED_TURNS:
            return _for_range(TracedRange(item, items.stop, items.step), stops, body)
        elif (guarded := guarded + 1) > _MAX_GUARDED_TURNS and not isinstance(items, Sized):
            raise UnsupportedError("to_static: only a Tensor ends this loop over an iterator; write it with `while`")
        else:
            flow.branch(stopped, lambda: None, lambda: body(item))  # noqa: B023
        if (stopped := _any(stops())) is True:
            break
    return None


def _for_range(bounds: TracedRange, stops: Block, body: Callable[[Any], Any]) -> None:
    start, stop, step = (numbers.value_of(bound, int64) for bound in (bounds.start, bounds.stop, bounds.step))
    counter = [TracedInt(start + 0)]

    def test() -> Any:
        position = counter[0].variable
        inside = (position < stop) & (step > 0) | (position > stop) & (step < 0)
        return inside & not_(_any(stops()))

    def turn() -> None:
        body(counter[0])
        counter[0] = TracedInt(counter[0].variable + step)

    flow.loop(test, turn)
