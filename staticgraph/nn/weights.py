"""What layers and optimizers share to move their state in and out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from staticgraph.errors import InvalidStateError, InvalidTypeError, InvalidValueError
from staticgraph.executor.arrays import convert
from staticgraph.executor.scope import Scope
from staticgraph.ir.dims import format_shape


def require_scope(scope: Any, caller: str) -> Scope:
    if scope is None:
        raise InvalidStateError(f"{caller}: a program's state lives in a Scope; pass scope=exe.scope")
    if not isinstance(scope, Scope):
        raise InvalidTypeError(f"{caller}: expected a Scope, such as exe.scope, got {type(scope).__name__}")
    return scope


def matching_arrays(state: Any, slots: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """An array of each slot's type, or an error that lists every mismatch."""
    if not isinstance(state, Mapping):
        raise InvalidTypeError(f"set_state_dict: expected a dict of arrays, got {type(state).__name__}")
    arrays = {n: convert(state[n], slot.dtype, f"set_state_dict: {n!r}") for n, slot in slots.items() if n in state}
    problems = {
        "missing": [repr(name) for name in slots if name not in state],
        "unexpected": [repr(name) for name in state if name not in slots],
        "misshapen": [
            f"{name!r} (expected {format_shape(slots[name].shape)}, got {format_shape(array.shape)})"
            for name, array in arrays.items()
            if array.shape != slots[name].shape
        ],
    }
    if any(problems.values()):
        listed = "; ".join(f"{kind}: {', '.join(names)}" for kind, names in problems.items() if names)
        raise InvalidValueError(f"set_state_dict: the state does not match; {listed}")
    return arrays
