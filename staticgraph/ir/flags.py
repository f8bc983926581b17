"""A flag takes only a bool, so that an argument in the wrong place cannot turn something on or off in silence."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from staticgraph.errors import Error, InvalidTypeError, warn
from staticgraph.hints import explain_call
from staticgraph.ir.dtypes import bool_

P = ParamSpec("P")
R = TypeVar("R")


class Flag(NamedTuple):
    name: str
    position: int | None  # None if it is keyword-only
    may_be_none: bool


def flags_of(function: Callable[..., Any]) -> list[Flag]:
    """The parameters that are annotated `bool` or `bool | None`."""
    code = function.__code__
    positions = {name: position for position, name in enumerate(code.co_varnames[: code.co_argcount])}
    return [
        Flag(name, positions.get(name), annotation != "bool")
        for name, annotation in function.__annotations__.items()
        if annotation in ("bool", "bool | None") and name != "return"
    ]


def check_flags(flags: Sequence[Flag], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """0 and 1 pass too; by position, where they may have been meant as an axis or a size, with a warning."""
    for name, position, may_be_none in flags:
        is_named = position is None or position >= len(args)
        value = kwargs.get(name, False) if is_named else args[position or 0]
        if value is False or value is True or (value is None and may_be_none):
            continue
        if getattr(value, "shape", None) == () and getattr(value, "dtype", None) is bool_:
            continue
        if type(value) is not int or value not in (0, 1):
            raise InvalidTypeError(f"expected a bool for {name}, got {value!r:.80}")
        if not is_named:
            warn(f"the argument {value} is taken as {name}={bool(value)}; if that is meant, pass a bool")


def checks_flags(function: Callable[P, R]) -> Callable[P, R]:
    """Check the flags of a public function or method. `ops.apply.public` does so by itself."""
    flags = flags_of(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            check_flags(flags, args, kwargs)
        except Error as error:
            name = type(args[0]).__name__ if function.__name__ == "__init__" else function.__name__
            raise InvalidTypeError(f"{name}: {error.message}") from None
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            explain_call(error, function, args, kwargs)
            raise

    return call
