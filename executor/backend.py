"""What the executor asks of a back end. A new one is a class like this, and a row in `BACKENDS`."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from staticgraph.errors import warn
from staticgraph.executor.device import DeviceCopies
from staticgraph.executor.native.target import why_unsupported
from staticgraph.executor.packed import Packing
from staticgraph.executor.profiling import Site, Timing
from staticgraph.ir.extents import Sizes
from staticgraph.ir.value import Spec
from staticgraph.ops.registry import OpDef
from staticgraph.passes.lower.step import Step
from staticgraph.passes.tuning import Tuning

# Each is imported when it is first asked for.
BACKENDS = {
    "native": "staticgraph.executor.native.backend:NativeBackend",
    "numpy": "staticgraph.executor.numpy_backend:NumpyBackend",
    "xla": "staticgraph.executor.xla.backend:XlaBackend",
}


class Settings(NamedTuple):
    """What the user chose for an Executor, and its back end must honour."""

    threads: int = 1
    tuning: Tuning = Tuning()
    device: str | None = None
    matmul_precision: str = "float32"  # with "bfloat16", it may round the operands of float32 products


class Runner(Protocol):
    """A compiled step."""

    def run(self, feeds: Sequence[np.ndarray], state: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The fetches, as new arrays. The state arrays are updated in place, all or none."""

    @property
    def kernels(self) -> Sequence[Site]:
        """What it is made of, in order."""

    @property
    def arena_bytes(self) -> int:
        """The memory that is set aside for a run's temporaries."""

    def timing(self) -> AbstractContextManager[Timing]:
        """Time each kernel in the runs made meanwhile."""


@runtime_checkable
class DeviceRunner(Protocol):
    """A runner that can also leave the state on its device."""

    def run_on_device(self, feeds: Sequence[np.ndarray], copies: DeviceCopies) -> list[np.ndarray]:
        """As `run`, but the state is read from `copies` and written only to them."""


@runtime_checkable
class PackingRunner(Protocol):
    """A runner that reads some of the state faster in a packed form, and takes either."""

    @property
    def packings(self) -> Mapping[int, Packing]:
        """By place in the state."""


class Backend(Protocol):
    """It is made from `Settings`, and lives as long as its executor's plans."""

    @property
    def passes(self) -> Sequence[str]:
        """The names of the passes that it wants. `compile` runs the last of them, through `pipeline.finish`."""

    def claims(self, definition: OpDef, operands: Sequence[Spec | None], attrs: Mapping[str, Any]) -> bool:
        """Whether it runs this use of a composite whole, so that it must not be decomposed."""

    def compile(self, step: Step, seconds: dict[str, float]) -> Runner:
        """It may change the step, and notes the time of each of its stages in `seconds`."""

    def compile_checking_nan(self, step: Step, lower: Lower, seconds: dict[str, float]) -> Runner:
        """As `compile`, for a runner that raises NonFiniteError. `nan.check.AlarmedRunner` serves any compiler."""


class SizedRunner(Runner, Protocol):
    @property
    def own_bytes(self) -> int:
        """About how much memory it holds that the runners for other sizes do not share."""


@runtime_checkable
class OpenBackend(Backend, Protocol):
    """One that can also compile a step whose sizes are open, so that a new shape need not be planned."""

    def compile_open(self, step: Step, seconds: dict[str, float]) -> Callable[[Sizes], SizedRunner]:
        """As `compile`, for a step whose shapes hold extents. What it returns should be quick."""


Lower = Callable[[Backend], Step]  # lowers the same run again, for any back end


@functools.cache
def runnable(name: str) -> str:
    """The back end that stands for this one in this process."""
    if name == "native" and (reason := why_unsupported()):
        warn(f"{reason}, so programs run on the much slower NumPy back end")
        return "numpy"
    return name


def new_backend(name: str, settings: Settings) -> Backend:
    module, _, class_name = BACKENDS[name].partition(":")
    return getattr(importlib.import_module(module), class_name)(settings)
