"""A step that XLA has compiled."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from staticgraph.errors import OutOfMemoryError
from staticgraph.executor.device import DeviceCopies
from staticgraph.executor.interpreter import check_sizes, commit
from staticgraph.executor.limits import max_bytes, out_of_memory
from staticgraph.executor.profiling import Site, Timing
from staticgraph.executor.xla.failures import Failures
from staticgraph.executor.xla.translate import Translator, check_translated
from staticgraph.ir.graph import Op
from staticgraph.ir.value import size_in_bytes
from staticgraph.ops.control_ops import block_flops
from staticgraph.passes.lower.step import Step

_MIN_RECYCLED_SIZE = 1 << 13  # a smaller array costs more as an argument than it does to allocate


@contextlib.contextmanager
def _our_settings(matmul_precision: str) -> Iterator[None]:
    """For this thread and this trace only, so that JAX's settings and ours do not disturb each other."""
    with (
        jax.enable_x64(True),
        # By default a GPU would round float32 operands to ten bits.
        jax.default_matmul_precision("highest" if matmul_precision == "float32" else matmul_precision),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
    ):
        yield


class XlaRunner:
    """The current state is never donated to XLA, so a run that fails or is interrupted leaves it whole.

    The state before that is, which spares allocating the new state: the two sets of buffers take turns.
    """

    def __init__(self, step: Step, device: Any, matmul_precision: str, seconds: dict[str, float]) -> None:
        self.step, self.device = step, device
        self.record: Timing | None = None
        self.reads = [slot.name for slot in step.slots if slot in step.reads]
        self.writes, self.fetch_count = [slot.name for slot in step.writes], len(step.fetches)
        self.recycled = [slot for slot in step.writes if slot in step.reads and slot.size >= _MIN_RECYCLED_SIZE]
        check_translated(step.block)
        is_on_host = device.platform == "cpu"
        check_sizes(step, max_bytes() if is_on_host else 2**56)
        started = time.perf_counter()
        with _our_settings(matmul_precision):
            lowered = self._trace()
            seconds["trace"] = time.perf_counter() - started
            self.compiled = lowered.compile()
        seconds["machine code"] = time.perf_counter() - started - seconds["trace"]
        memory = self.compiled.memory_analysis()
        self.arena_bytes = memory.temp_size_in_bytes
        if is_on_host and (total := self.arena_bytes + memory.output_size_in_bytes) > max_bytes():
            raise self._out_of_memory(total)

    def _trace(self) -> Any:
        step, translator = self.step, Translator()
        self.failures: Failures = translator.failures
        inputs = [*step.feeds, *(slot for slot in step.slots if slot in step.reads)]
        spares = len(self.recycled)

        def staticgraph_step(*arguments: Array) -> list[Array]:
            results, status = translator.block(step.block, inputs, arguments[spares:], jnp.asarray(Failures.NONE))
            return [*results, status] if self.failures.explanations else results

        sharding = jax.sharding.SingleDeviceSharding(self.device)
        specs = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in [*self.recycled, *inputs]]
        jitted = jax.jit(staticgraph_step, out_shardings=sharding, donate_argnums=range(spares), keep_unused=True)
        return jitted.lower(*specs)

    def run(self, feeds: Sequence[np.ndarray], state: Sequence[np.ndarray]) -> list[np.ndarray]:
        arrays = {slot.name: array for slot, array in zip(self.step.slots, state)}
        fetches, written = self._execute(feeds, [arrays[name] for name in self.reads], {})
        commit([(arrays[name], np.asarray(value)) for name, value in zip(self.writes, written)])
        return fetches

    def run_on_device(self, feeds: Sequence[np.ndarray], copies: DeviceCopies) -> list[np.ndarray]:
        fetches, written = self._execute(feeds, copies.read(self.device, self.reads, self._upload), copies.spares)
        copies.write(self.writes, written, [slot.name for slot in self.recycled])
        return fetches

    def _upload(self, array: np.ndarray) -> Array:
        with jax.enable_x64(True):
            return jax.device_put(array.copy(), self.device)  # JAX's CPU device would share the array's memory

    def _execute(
        self, feeds: Sequence[np.ndarray], state: Sequence[Any], spares: dict[str, Array]
    ) -> tuple[list[np.ndarray], list[Array]]:
        """The fetches and the new state, once the step is known to have succeeded."""
        started, count = time.perf_counter(), self.fetch_count
        donated = [spares.pop(slot.name) if slot.name in spares else np.empty(*slot.spec) for slot in self.recycled]
        try:
            with jax.enable_x64(True):
                results = self.compiled(*donated, *feeds, *state)
            if self.failures.explanations:
                self.failures.raise_first(results.pop())
            fetches = [np.array(result) for result in results[:count]]
            if results and not fetches:
                results[-1].block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
                raise
            raise self._out_of_memory() from None
        if self.record is not None:
            self._note_time(self.record, started)
        return fetches, results[count:]

    def _ops(self) -> list[Op]:
        return [op for block in self.step.block.walk() for op in block.ops]

    def _out_of_memory(self, total: int | None = None) -> OutOfMemoryError:
        sizes = [(size_in_bytes(y), op.origin) for op in self._ops() for y in op.outputs]
        size, origin = max(sizes, key=lambda pair: pair[0], default=(0, None))
        return out_of_memory(size, origin, total)

    @property
    def kernels(self) -> list[Site]:
        """XLA does not say what it made of the ops, so the step is one kernel."""
        ops = self._ops()
        origins, types = tuple(dict.fromkeys(op.origin for op in ops)), tuple(op.type for op in ops)
        return [Site("xla", origins, types, (), (), "", 0, block_flops(self.step.block))]

    @contextlib.contextmanager
    def timing(self) -> Iterator[Timing]:
        self.record = Timing([0.0], [0])
        try:
            yield self.record
        finally:
            self.record = None

    @staticmethod
    def _note_time(record: Timing, started: float) -> None:
        ended = time.perf_counter()
        record.seconds[0] += ended - started
        record.calls[0] += 1
        record.events[:] = [(0, 0, started, ended)]
