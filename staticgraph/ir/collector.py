"""Keeping Python's cycle collector out of work on a whole program."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def without_collection(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Such work makes many objects and frees few, so the collector would only scan them again and again."""

    @functools.wraps(function)
    def paused(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if not gc.isenabled():
            return function(*arguments, **options)
        try:
            gc.disable()
            return function(*arguments, **options)
        finally:
            gc.enable()

    return paused
