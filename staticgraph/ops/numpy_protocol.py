"""NumPy's own functions on Variables and Tensors."""

from __future__ import annotations

from typing import Any

from staticgraph.errors import UnsupportedError
from staticgraph.ir.value import FUNCTIONS


def numpy_ufunc(ufunc: Any, method: str, args: Any, kwargs: Any) -> Any:
    if method != "__call__" or kwargs or ufunc.__name__ not in FUNCTIONS:
        raise UnsupportedError(f"numpy.{ufunc.__name__} does not work on Variables and Tensors")
    return FUNCTIONS[ufunc.__name__](*args)


def numpy_function(function: Any, args: Any, kwargs: Any) -> Any:
    raise UnsupportedError(f"numpy.{function.__name__} does not work on Variables and Tensors")


FUNCTIONS["numpy_ufunc"], FUNCTIONS["numpy_function"] = numpy_ufunc, numpy_function
