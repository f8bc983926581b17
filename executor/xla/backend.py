"""The XLA back end, as the executor sees it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from staticgraph.errors import InvalidValueError, MissingDependencyError
from staticgraph.executor.backend import Lower, Runner, Settings
from staticgraph.executor.nan.check import AlarmedRunner
from staticgraph.ir.value import Spec
from staticgraph.ops.registry import OpDef
from staticgraph.passes.lower.step import Step

try:
    import jax
except ImportError as error:
    raise MissingDependencyError(f"the XLA back end needs JAX: pip install jax ({error})") from None

from staticgraph.executor.xla.networks import CLAIMS
from staticgraph.executor.xla.runner import XlaRunner


class XlaBackend:
    # Those that spare work which XLA would not. It tiles, fuses and orders memory by itself.
    passes: Sequence[str] = (
        "cse", "complex_pairs", "lazy_broadcasts", "legalize", "memory_order", "algebra", "constant_folding", "licm",
        "dce", "loop_products", "accumulate_in_place", "long_sums",
    )  # fmt: skip

    def __init__(self, settings: Settings) -> None:
        self.device, self.matmul_precision = _device_named(settings.device), settings.matmul_precision

    def claims(self, definition: OpDef, operands: Sequence[Spec | None], attrs: Mapping[str, Any]) -> bool:
        return definition.name in CLAIMS and CLAIMS[definition.name].accepts(operands, attrs)

    def compile(self, step: Step, seconds: dict[str, float]) -> Runner:
        return XlaRunner(step, self.device, self.matmul_precision, seconds)

    def compile_checking_nan(self, step: Step, lower: Lower, seconds: dict[str, float]) -> Runner:
        return AlarmedRunner(step, lower, self, seconds)


def _device_named(name: str | None) -> Any:
    """A platform such as "gpu", with a number after a colon for any but its first device. None is JAX's default."""
    if name is None:
        default = jax.config.jax_default_device
        return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
    platform, _, number = name.partition(":")
    try:
        devices = jax.local_devices(backend=platform) if platform else []
    except RuntimeError:
        devices = []
    if not (number or "0").isdecimal() or int(number or 0) >= len(devices):
        known = ", ".join(f"'{device.platform}:{i}'" for i, device in enumerate(jax.local_devices()))
        raise InvalidValueError(f"Executor: JAX has no device {name!r}; it has {known}")
    return devices[int(number or 0)]
