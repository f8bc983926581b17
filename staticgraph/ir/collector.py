"""Keeping Python's cycle collector out of work on a whole program."""

from __future__ import annotations

import functools
import gc
import importlib
import sys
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


@without_collection
def import_large(*names: str) -> None:
    """Their objects are there to stay, so they go straight to the oldest generation, and are scanned only once."""
    if not sys.modules.keys() >= set(names):
        gc.collect(1)
        for name in names:
            importlib.import_module(name)
        gc.collect(0)  # an import's garbage holds its callers' frames, and with them the user's tensors
        if not gc.get_freeze_count():  # what the program has frozen must stay so
            gc.freeze()
            gc.unfreeze()
