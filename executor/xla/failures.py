"""Errors in code that cannot raise. A step carries its first failure along as a value, and Python raises it after."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

Explanation = Callable[[int], BaseException]


class Failures:
    """A status is two int64s: the number of the check that failed, or 0, and a detail for its message."""

    NONE = np.zeros(2, "int64")

    def __init__(self) -> None:
        self.explanations: list[Explanation] = []
        self._raised: dict[int, BaseException] = {}
        self._tickets = itertools.count(1)

    def check(self, status: Array, has_failed: Array, detail: Array | int, explain: Explanation) -> Array:
        """The status after one more check."""
        self.explanations.append(explain)
        failure = jnp.stack([len(self.explanations), detail], dtype="int64")
        return jnp.where(has_failed & is_ok(status), failure, status)

    def keep(self, error: BaseException) -> int:
        """Hold what a callback raised, until `collect` gets the ticket."""
        ticket = next(self._tickets)
        self._raised[ticket] = error
        return ticket

    def collect(self, ticket: int) -> BaseException:
        return self._raised.pop(ticket)

    def raise_first(self, status: Array) -> None:
        number, detail = np.asarray(status).tolist()
        if number:
            raise self.explanations[number - 1](detail)


def is_ok(status: Array) -> Array:
    return status[0] == 0
