"""The processor that code is generated for."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

from staticgraph.errors import InvalidValueError
from staticgraph.executor.system import SYSTEM


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    has_fma: bool
    is_sanitized: bool = False  # whether the sanitizer watches every load and store
    tuned_for: str = ""  # the processor that instructions are scheduled for, where it is not `cpu`

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_avx512(self) -> bool:
        """Whether masked loads and stores cost no more than plain ones."""
        return self.vector_bytes == 64

    @property
    def l2_bytes(self) -> int:
        """The second-level cache of a typical processor of this kind. The host's own would make bits depend on it."""
        return 512 << 10 if self.is_x86 and not self.has_avx512 else 1 << 20

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize


AARCH64 = Target("aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32, True)


def why_unsupported() -> str | None:
    """What keeps native code from running in this process, if anything."""
    try:
        import llvmlite.binding as llvm
    except (ImportError, OSError) as error:
        return f"native code needs llvmlite ({error})"
    architecture = llvm.get_process_triple().partition("-")[0]
    if architecture not in SYSTEM.architectures:
        return f"there is no native code for the processor {architecture!r} on this system"
    return None


def current_target() -> Target:
    """The host, or the narrower instruction set that STATICGRAPH_TARGET names."""
    target = _target_named(os.environ.get("STATICGRAPH_TARGET") or "host")
    return target._replace(is_sanitized=os.environ.get("STATICGRAPH_CHECK_MEMORY", "") not in ("", "0"))


@functools.cache
def _target_named(name: str) -> Target:
    import llvmlite.binding as llvm

    triple, cpu = llvm.get_process_triple() + SYSTEM.linking.triple_suffix, llvm.get_host_cpu_name()
    if not triple.startswith("x86_64"):
        # A processor's name would bring all that its model can have, though the system may have switched some off.
        neon = AARCH64._replace(triple=triple)
        extensions = ",".join(f"+{name}" for name in ("neon", *SYSTEM.arm_features()))
        runnable = {"neon": neon, "host": neon._replace(features=extensions, tuned_for=cpu)}
    else:
        features = llvm.get_host_cpu_features()
        runnable = {"sse2": Target(triple, "x86-64", "", 16, 16, False)}
        host = runnable["sse2"]
        if features.get("avx2") and features.get("fma"):
            runnable["avx2"] = Target(triple, "x86-64-v3", "", 32, 16, True)
            host = runnable["avx2"]._replace(cpu=cpu, features=features.flatten())
        if all(features.get(f"avx512{part}") for part in ("f", "dq", "vl", "bw")):
            host = Target(triple, cpu, features.flatten(), 64, 32, True)
        runnable["host"] = host
    if name not in runnable:
        raise InvalidValueError(f"STATICGRAPH_TARGET: expected one of {sorted(runnable)} on this machine, got {name!r}")
    return runnable[name]
