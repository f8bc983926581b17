"""From LLVM text to an object file, on any number of threads at once."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from staticgraph.executor.native.codegen.llvm import Function
from staticgraph.executor.native.target import Target
from staticgraph.executor.system import SYSTEM

Item = TypeVar("Item")
Result = TypeVar("Result")

_STACK_BYTES = 8 << 20  # LLVM recurses, and the program may have asked for threads with small stacks
_idle_machines: defaultdict[Target, list[Any]] = defaultdict(list)


def compile_object(function: Function) -> bytes:
    """An object file for the function's target, which need not be this machine.

    Generators hoist and vectorise by themselves, so LLVM only promotes cells and generates code.
    """
    import llvmlite.binding as llvm

    with (
        _machine(function.target) as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(function.text(), context) as module,
    ):
        module.triple, module.data_layout = function.target.triple, str(machine.target_data)
        module.verify()
        # A pass builder keeps pointers into each run's stack frame, so it serves one run only.
        with llvm.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=0)))
        return _emit_object(machine, module)


@contextlib.contextmanager
def _machine(target: Target) -> Iterator[Any]:
    """A target machine that no other thread uses meanwhile."""
    idle = _idle_machines[target]
    try:
        machine = idle.pop()
    except IndexError:
        linking, effort = SYSTEM.linking, 0 if target.is_sanitized else 2  # its time goes into the checks anyway
        machine = _llvm_target(target.triple).create_target_machine(
            cpu=target.cpu, features=target.features, opt=effort, reloc=linking.relocation, codemodel=linking.code_model
        )
    yield machine
    idle.append(machine)


@functools.cache
def _llvm_target(triple: str) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple)


def unlocked_emitter() -> Callable[..., Any] | None:
    """llvmlite takes one lock around every call. LLVM needs none where each thread has its own context and machine."""
    from llvmlite.binding import ffi

    return getattr(ffi.lib.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)


def _emit_object(machine: Any, module: Any) -> bytes:
    from llvmlite.binding import ffi

    if (emit := unlocked_emitter()) is None:
        return machine.emit_object(module)
    with ffi.OutputString() as error:
        buffer = emit(machine, module, True, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def map_on_threads(function: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """The calling thread is one of `threads`. The others have ended when this returns or raises."""
    pending, results = deque(range(len(items))), {}

    def work() -> None:
        while True:
            try:
                index = pending.popleft()
            except IndexError:
                return
            results[index] = function(items[index])

    def help_out() -> None:
        with contextlib.suppress(Exception):  # the caller does that item again, and raises
            work()

    helpers = []
    try:
        for _ in range(min(threads, len(items)) - 1):
            helpers += _started(help_out)
        work()
    finally:
        pending.clear()
        for helper in helpers:
            helper.join()
    return [results[index] if index in results else function(item) for index, item in enumerate(items)]


def _started(function: Callable[[], None]) -> list[threading.Thread]:
    """The thread, or none if the system refuses one."""
    thread, stack_bytes = threading.Thread(target=function, name="staticgraph compiler"), threading.stack_size()
    try:
        threading.stack_size(_STACK_BYTES)
        thread.start()
    except RuntimeError:
        return []
    finally:
        threading.stack_size(stack_bytes)
    return [thread]
