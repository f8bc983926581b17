"""What a translation is: a function of JAX arrays with the signature of the op's NumPy rule."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax import Array

from staticgraph.errors import Error
from staticgraph.ir.value import Spec

Ints = tuple[int, ...]
Rule = Callable[..., Any]  # (*arrays, **attrs) -> an array, a sequence of them, or either in a `Checked`


class Checked(NamedTuple):
    """The result of an op that may fail. The step goes on with it regardless, so it must be safe to use."""

    result: Any
    has_failed: Array  # a scalar
    error: Callable[[int], Error]  # from the `detail`
    detail: Array | int = 0


class Claim(NamedTuple):
    """A composite that XLA runs whole, in the uses that it `accepts`."""

    rule: Rule
    accepts: Callable[[Sequence[Spec | None], Mapping[str, Any]], bool]
