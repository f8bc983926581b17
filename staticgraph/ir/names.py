"""The names of variables and gradients. They are labels: no meaning is ever worked out from one."""

from __future__ import annotations

import re

from staticgraph.errors import InvalidTypeError, InvalidValueError

_TRAILING_MARKER = re.compile(r"@GRAD(@\d+)?(@RENAME(@block\d+)?(@\d+)?)*\Z")


def grad_var_name(name: str) -> str:
    """The name of the first gradient recorded for `name`.

    >>> grad_var_name("x")
    'x@GRAD'
    """
    return f"{_check_text(name)}@GRAD"


def strip_grad_suffix(name: str) -> str:
    """The name without its gradient markers, in this library's spellings or PaddlePaddle's.

    >>> strip_grad_suffix("grad/x@GRAD@2@GRAD@RENAME@0")
    'x'
    """
    _check_text(name)
    while (start := name.rfind("@GRAD")) >= 0 and _TRAILING_MARKER.match(name, start):
        name = name[:start]
    while name.startswith("grad/"):
        name = name.removeprefix("grad/")
    return name


def _check_text(name: object) -> str:
    if not isinstance(name, str):
        raise InvalidTypeError(f"expected a string for a name, got {name!r}")
    return name


def check_user_name(name: object) -> str:
    name = _check_text(name)
    if not name or "@GRAD" in name or name.startswith("grad/"):
        raise InvalidValueError(f"a name may not be empty, hold '@GRAD' or start with 'grad/', got {name!r}")
    return name
