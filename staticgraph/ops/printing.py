"""Seeing a value while a program runs."""

from __future__ import annotations

import numpy as np

from staticgraph.errors import InvalidTypeError
from staticgraph.ir.value import Spec, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_value
from staticgraph.ops.registry import MIRRORS, Kind, define, per_input

__all__ = ["Print"]


def _infer_print(x: Spec, message: str) -> Spec:
    expect(isinstance(message, str), "a string for the message", message)
    return Spec(x.shape, x.dtype)


def _print(x: np.ndarray, message: str) -> np.ndarray:
    start = f"{message}: " * bool(message) + f"{Spec(x.shape, x.dtype)} ="
    separator = "\n" if x.ndim > 1 else " "
    print(start + separator + np.array2string(x), flush=True)
    return x


PRINT = define(
    "print", Kind.CALLBACK, infer=_infer_print, compute=_print, gradient=per_input(lambda g, out, x, message: g),
    may_fail=True, finiteness=MIRRORS, has_effect=True,
)  # fmt: skip


@public
def Print(x: ValueLike, message: str = "") -> Value:
    """`x`, which is printed each time that it is computed: at every run, and at every step of a loop.

    It prints even if its result is not used. Gradients pass through it, and print nothing.

    >>> hidden = sg.Print(hidden, "hidden")
    """
    if not isinstance(message, str):
        raise InvalidTypeError(
            f"expected a string for the message, got {type(message).__name__}; print one value a call"
        )
    return PRINT(as_value(x), message=message)
