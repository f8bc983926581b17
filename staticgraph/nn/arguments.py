"""Checks of what layers, optimizers and schedules are constructed with. Errors name the owner's class."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from typing import Any

from staticgraph.errors import InvalidTypeError, InvalidValueError


def count(owner: object, name: str, value: Any, least: int = 1) -> int:
    """An int of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidTypeError(f"{type(owner).__name__}: expected an int for {name}, got {value!r:.80}")
    require(owner, int(value) >= least, f"at least {least} for {name}", value)
    return int(value)


def number(owner: object, name: str, value: Any, low: float = 0, below: float = math.inf) -> float:
    """A float in [low, below)."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        are_parameters = isinstance(value, list) and any(getattr(item, "persistable", False) for item in value)
        got = (
            "parameters; give them by keyword, as parameters=layer.parameters()" if are_parameters else f"{value!r:.80}"
        )
        raise InvalidTypeError(f"{type(owner).__name__}: expected a number for {name}, got {got}")
    require(owner, low <= float(value) < below, f"{name} in [{low}, {below})", value)
    return float(value)


def listed(owner: object, name: str, items: Any) -> list[Any]:
    if not isinstance(items, Iterable) or isinstance(items, str):
        raise InvalidTypeError(f"{type(owner).__name__}: expected a list for {name}, got {items!r:.80}")
    return list(items)


def require(owner: object, holds: object, expected: str, got: Any) -> None:
    if not holds:
        raise InvalidValueError(f"{type(owner).__name__}: expected {expected}, got {getattr(got, 'spec', got)}")


def probability(owner: object, name: str, value: Any) -> float:
    require(owner, number(owner, name, value, low=-math.inf) <= 1 and value >= 0, f"{name} in [0, 1]", value)
    return float(value)
