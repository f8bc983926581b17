"""Whether a `custom_op` wants a list of like values as a list, or as the one array that any other op makes of it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from staticgraph.ir.value import Spec
from staticgraph.ops.registry import OpDef

_ANY_SIZE = 3  # for a dynamic dim


def wants_stacks(
    stacked: OpDef, stack_types: Sequence[Spec | None], listed: OpDef, list_types: Sequence[Spec | None]
) -> bool:
    """It gets stacks if its functions work on them. Where `infer` takes both, a call of `forward` on ones decides."""
    if not _infers(stacked, stack_types):
        return False
    return not _infers(listed, list_types) or _runs(stacked, stack_types) or not _runs(listed, list_types)


def _infers(definition: OpDef, types: Sequence[Spec | None]) -> bool:
    assert definition.infer is not None
    try:
        definition.infer(*types)
    except Exception:  # the user's code, on what it may not be written for
        return False
    return True


def _runs(definition: OpDef, types: Sequence[Spec | None]) -> bool:
    assert definition.compute is not None
    ones = [t and np.ones([n if isinstance(n, int) else _ANY_SIZE for n in t.shape], t.dtype) for t in types]
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            definition.compute(*ones)
    except Exception:
        return False
    return True
