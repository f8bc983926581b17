"""Errors for the names and keywords that other libraries spell otherwise."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypedDict

from staticgraph.errors import InvalidTypeError


class NoKeywords(TypedDict):
    """For `**keywords` that are taken only to be refused with a hint, where a wrapper would cost too much."""


def refuse_keywords(function: Callable[..., Any], keywords: Iterable[str]) -> NoReturn:
    raise InvalidTypeError(f"{function.__name__}: unexpected keyword argument {next(iter(keywords))!r}")
