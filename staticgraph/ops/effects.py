"""Making an effect, such as a `Print`, happen once in a run that may have to start again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from staticgraph.ops.registry import OpDef


class EffectLog:
    """A run starts again when a loop outgrows its capacity. It then meets the same effects in the same order."""

    def __init__(self) -> None:
        self.met = self.done = 0  # by this attempt, and by the earlier ones

    def start(self) -> None:
        self.met = self.done = 0

    def start_again(self) -> None:
        self.met, self.done = 0, max(self.done, self.met)

    def perform(self, definition: OpDef, x: np.ndarray, attrs: Mapping[str, Any]) -> None:
        assert definition.compute is not None
        self.met += 1
        if self.met > self.done:
            definition.compute(x, **attrs)
