"""Every error is an `Error` and also the builtin that fits it, and names the user's line."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any

__all__ = [
    "Error", "FileError", "GradientMismatchError", "InvalidAxisError", "InvalidStateError", "InvalidTypeError",
    "InvalidValueError", "MissingDependencyError", "MissingFileError", "NonFiniteError", "OutOfMemoryError",
    "OutOfRangeError", "TooLargeError", "UnknownNameError", "UnsupportedError",
]  # fmt: skip


class Source(str):
    """A place in the user's code. It reads as `file:line`."""

    __slots__ = ()

    @property
    def file(self) -> str:
        return self.rpartition(":")[0]

    @property
    def line(self) -> int:
        return int(self.rpartition(":")[2])

    @property
    def brief(self) -> str:
        """Without the file's folder."""
        return os.path.basename(self)


UNKNOWN_SOURCE = Source("<unknown>:0")
_NOT_THE_USER = frozenset({"staticgraph", "contextlib", "functools", "importlib", "numpy"})
_warned: dict[str, dict[Any, Any]] = {}  # by file, what `warnings` remembers having shown


def user_source() -> Source:
    """The innermost line on the stack that is not this library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USER:
            return Source(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        frame = frame.f_back
    return UNKNOWN_SOURCE


def warn(message: str, source: Source | None = None) -> None:
    """Warn at the user's line; under Python's default filters, once for each line."""
    source = source or user_source()
    warnings.warn_explicit(message, UserWarning, source.file, source.line, registry=_warned.setdefault(source.file, {}))


def suggest(name: str, known: Iterable[str], cutoff: float = 0.5) -> str:
    """A clause to append to a message: the near spellings of `name`, or nothing."""
    import difflib

    near = difflib.get_close_matches(str(name), list(known), n=3, cutoff=cutoff)
    return f"; did you mean {' or '.join(map(repr, near))}?" if near else ""


class Error(Exception):
    """The base of every error that staticgraph raises. `source` is the user's line."""

    within = ""  # a clause that names the layer under way

    def __init__(self, message: str, source: Source | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.source = source or user_source()

    def __str__(self) -> str:
        return self.message + self.within + ("" if self.source == UNKNOWN_SOURCE else f" (at {self.source})")


class InvalidValueError(Error, ValueError):
    """A wrong shape, argument or content."""


class InvalidTypeError(Error, TypeError):
    """A wrong dtype or kind of object."""


class OutOfRangeError(Error, IndexError):
    """An index outside what it indexes."""


class InvalidAxisError(OutOfRangeError, ValueError):
    """An axis that the value does not have; like NumPy's, both an IndexError and a ValueError."""


class UnknownNameError(Error, KeyError, ValueError):
    """A name that is not declared."""


class TooLargeError(Error, OverflowError, ValueError):
    """A number that does not fit its dtype."""


class InvalidStateError(Error, RuntimeError):
    """A call made at the wrong time."""


class UnsupportedError(Error, NotImplementedError):
    """Something that staticgraph cannot do."""


class OutOfMemoryError(Error, MemoryError):
    """A run that needs more memory than it may have."""


class NonFiniteError(Error, FloatingPointError):
    """An op turned finite inputs into NaN or inf."""


class GradientMismatchError(Error, AssertionError):
    """A gradient that differs from finite differences."""


class FileError(Error, OSError):
    """A file that cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file that is not there."""


class MissingDependencyError(Error, ImportError):
    """An optional package or program that is not installed."""
