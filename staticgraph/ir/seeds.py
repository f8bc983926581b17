"""Where a program's random numbers start."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

from staticgraph.errors import InvalidTypeError
from staticgraph.hints import hints_keywords

if TYPE_CHECKING:
    from staticgraph.ir.program import Program


class Seeds:
    """The process-wide settings. `epoch` counts the calls of `seed`, so eager draws know when to start over."""

    seed: int | None = None
    epoch = 0
    rank: Callable[[], int] = staticmethod(lambda: 0)


def check_seed(value: int) -> int:
    """The seed as a signed 64-bit integer."""
    try:
        return (operator.index(value) + 2**63) % 2**64 - 2**63
    except TypeError:
        raise InvalidTypeError(f"expected an int for a seed, got {value!r}") from None


@hints_keywords
def seed(n: int) -> None:
    """Seed eager random ops, and the programs that do not have a seed yet."""
    Seeds.seed = check_seed(n)
    Seeds.epoch += 1


def chosen_seed(program: Program) -> int | None:
    """The seed that the user chose, or None. A program keeps the first `seed(n)` that it sees."""
    if program.recorded_seed is None:
        program.recorded_seed = Seeds.seed
    return program.recorded_seed if program.random_seed is None else program.random_seed
