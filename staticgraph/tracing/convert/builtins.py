"""Stand-ins for the builtins that would take a traced value for some other object, or read attributes unseen."""

from __future__ import annotations

import functools
import logging
import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from staticgraph.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from staticgraph.ir.context import context
from staticgraph.ir.dtypes import int64, is_integer
from staticgraph.ir.graph import Variable
from staticgraph.ir.value import Value
from staticgraph.ops.gathering import REQUIRE
from staticgraph.ops.operands import as_value
from staticgraph.tracing.convert import kinds, numbers
from staticgraph.tracing.watch.reads import Use


@dataclass
class TracedRange:
    start: Any
    stop: Any
    step: Any

    def _refuse(self, *_: Any) -> NoReturn:
        raise UnsupportedError("to_static: a range of a Tensor can only be the subject of a `for` statement")

    __iter__ = __len__ = __getitem__ = __contains__ = __reversed__ = _refuse


def _range(*bounds: Any) -> Any:
    if not any(numbers.is_traced_number(bound) or isinstance(bound, Value) for bound in bounds):
        return range(*bounds)
    for bound in bounds:
        is_scalar = issubclass(type(bound), Value | np.integer) and is_integer(bound.dtype) and not bound.shape
        if not (is_scalar or numbers.is_int(bound)):
            raise InvalidTypeError(f"range: expected ints and 0-d int Tensors, got {getattr(bound, 'spec', bound)}")
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1) if len(bounds) == 2 else bounds
    message = "range: expected a step that is not 0"
    if not issubclass(type(step), int | np.integer):
        step = REQUIRE(as_value(step, int64), as_value(step) != 0, message=message)
    elif step == 0:
        raise InvalidValueError(message)
    return TracedRange(start, stop, step)


def _len(item: Any) -> Any:
    return item.shape[0] if isinstance(item, Value) and item.shape else len(item)


def _isinstance(item: Any, classes: Any) -> bool:
    if kinds.stands_in(item):
        answer = kinds.ask(item, lambda kind: issubclass(kind, classes))
        return answer or (type(item) is Variable and isinstance(item, classes))  # code for both modes may ask for that
    return isinstance(item, classes)


def _id(item: Any) -> int:
    """An argument has its Tensor's, which the program then takes as given."""
    is_input = type(item) is Variable and context.tracer is not None and item in context.tracer.inputs
    return context.tracer.probe(item, id) if is_input else id(item)


def _type(*arguments: Any, **options: Any) -> Any:
    return kinds.eager_type(*arguments) if len(arguments) == 1 else type(*arguments, **options)


def _by_name(function: Any, use: Use, item: Any, name: Any, *rest: Any) -> Any:
    if isinstance(name, str):
        context.conversion.note_attribute(item, name, use)
    if function is hasattr and kinds.stands_in(item):
        return kinds.ask(item, lambda kind: hasattr(kind, name))
    if function is getattr and rest and kinds.stands_in(item):
        return getattr(item, name) if kinds.ask(item, lambda kind: hasattr(kind, name)) else rest[0]
    return function(item, name, *rest)


def _of_all_attributes(function: Any, item: Any) -> Any:
    if context.conversion.reads.is_outer(item):
        context.conversion.reads.note_all_attributes(item)
    return function(item)


def _with_names_in_text(function: Any, /, *arguments: Any, **options: Any) -> Any:
    texts = [text for text in (getattr(function, "__self__", None), *arguments) if type(text) is str]
    context.conversion.reads.note_names_in(" ".join(texts))
    return function(*arguments, **options)


def _only_showing(function: Any, refusals: int, /, *arguments: Any, **options: Any) -> Any:
    """A traced number may be formatted for a message, which is shown only while tracing anyway."""
    del context.conversion.formatted[refusals:]
    return function(*arguments, **options)


def _of_numbers(function: Any, traced: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    given = (*arguments, *options.values()) if function is round else arguments
    if function in (min, max) and len(arguments) == 1 and type(arguments[0]) in (tuple, list):
        given = arguments[0]
    if (options and function is not round) or not numbers.are_numbers(*given):
        return function(*arguments, **options)
    return kinds.result_of(function, given, traced(*map(numbers.as_python, given)))


_STAND_INS: dict[Any, Callable[..., Any]] = {
    range: _range,
    len: _len,
    isinstance: _isinstance,
    type: _type,
    id: _id,
    getattr: functools.partial(_by_name, getattr, Use.READ),
    hasattr: functools.partial(_by_name, hasattr, Use.READ),
    setattr: functools.partial(_by_name, setattr, Use.WRITE),
    delattr: functools.partial(_by_name, delattr, Use.READ),
    vars: functools.partial(_of_all_attributes, vars),
    dir: functools.partial(_of_all_attributes, dir),
    object.__getattribute__: functools.partial(_by_name, object.__getattribute__, Use.READ),
    object.__setattr__: functools.partial(_by_name, object.__setattr__, Use.WRITE),
    operator.attrgetter: functools.partial(_with_names_in_text, operator.attrgetter),
    operator.methodcaller: functools.partial(_with_names_in_text, operator.methodcaller),
}
_BUILT_IN = (type, type(len), type(object.__setattr__), np.ufunc)


def stand_in_for(function: Any) -> Callable[..., Any] | None:
    """What converted code calls in the place of `function`, if anything."""
    owner = getattr(function, "__self__", None) if type(function) in (type(len), type(logging.root.info)) else None
    if function is print or function is warnings.warn or isinstance(owner, logging.Logger):
        return functools.partial(_only_showing, function, len(context.conversion.formatted))
    if type(function) not in _BUILT_IN:
        return None
    if type(owner) is str and function.__name__ in ("format", "format_map"):
        return functools.partial(_with_names_in_text, function)
    if (traced := numbers.for_traced_numbers(function)) is not None:
        return functools.partial(_of_numbers, function, traced)
    return _STAND_INS.get(function)
