"""From a generator of LLVM text to machine code in this process."""

from __future__ import annotations

import functools
import hashlib
import itertools
import mmap
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

from staticgraph.executor.native.codegen import compiler, disk_cache
from staticgraph.executor.native.codegen.compiler import compile_object, map_on_threads
from staticgraph.executor.native.codegen.llvm import Function
from staticgraph.executor.native.sanitizer import hooks
from staticgraph.executor.native.target import Target
from staticgraph.executor.system import SYSTEM, at_fork
from staticgraph.ir.extents import NeedsFixedSize, extents_in

Generator = Callable[..., Function]

_KERNELS_PER_THREAD = 2  # a thread's first kernel also pays for a target machine
_MAX_THREADS = 6  # a fifth of the work is Python's, which only one thread does at a time
_BYTES_PER_THREAD = 128 << 20  # of address space, for its stack and heap; LLVM aborts if it runs out


class _Engine:
    """LLVM keeps a little for every library that an engine has ever linked, so engines are used up and replaced."""

    def __init__(self) -> None:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self.jit = llvm.create_lljit_compiler(use_jit_link=SYSTEM.linking.uses_jitlink)
        self.symbols = {hooks.SYMBOL: hooks.table().ctypes.data, **SYSTEM.maths_functions()}
        self.linked = 0
        self.unloaded: list[int] = []  # appended to by any thread, with no lock


class _Loaded:
    """One function in memory. Its memory is given back when the last reference goes."""

    def __init__(self, library: Any, engine: _Engine) -> None:
        self._library, self._engine = library, engine
        self.address: int = library[Function.NAME]

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self._library.close()
            self._engine.unloaded.append(self.address)


class Code:
    """What `generate(target, *description)` gives. It is compiled when `compile_all` or its address asks for that."""

    def __init__(self, generate: Generator, target: Target, description: tuple[Hashable, ...]) -> None:
        self.generate, self.target, self.description = generate, target, description
        self.loaded: _Loaded | None = None

    @property
    def address(self) -> int:
        if self.loaded is None:
            compile_all([self], threads=1)
        assert self.loaded is not None
        return self.loaded.address


class Clock(threading.local):
    """Seconds that this thread has spent getting machine code."""

    seconds = 0.0


clock = Clock()
_lock = threading.RLock()
_known: weakref.WeakValueDictionary[Hashable, Code] = weakref.WeakValueDictionary()
_recent: deque[Code] = deque(maxlen=256)  # so that short-lived programs still share their kernels
_engines: list[_Engine] = []
_LINKS_PER_ENGINE = 256
_library_numbers = itertools.count()

at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def load(generate: Generator, target: Target, *description: Hashable) -> Code:
    """The one `Code` for these. The description is plain data whose `repr` tells it from every other."""
    with _lock:
        code = _known.get((generate, target, description))
        if code is None:
            for size in extents_in(description):
                raise NeedsFixedSize(size)
            code = _known[generate, target, description] = Code(generate, target, description)
        return code


def compile_all(codes: Iterable[Code], threads: int) -> None:
    """Bring them into memory: from disk, or compiled now on several threads."""
    with _lock:
        if missing := [code for code in dict.fromkeys(codes) if code.loaded is None]:
            started = time.perf_counter()
            for code, image in _images(missing, threads).items():
                code.loaded = _link(image)
                _recent.append(code)
            clock.seconds += time.perf_counter() - started


def _images(codes: Sequence[Code], threads: int) -> dict[Code, bytes]:
    def name_of(code: Code) -> str:
        generator = f"{code.generate.__module__}.{code.generate.__qualname__}"
        return _name(f"{_generator_version()} {generator} {code.target} {code.description}")

    def compiled(code: Code) -> bytes:
        function = code.generate(code.target, *code.description)
        # Few kernels change when the generator does, so the code is kept under its text too.
        name = _name(f"{_compiler_version()} {code.target} {function.text()}")
        if (image := disk_cache.read(name)) is None:
            image = compile_object(function)
            disk_cache.write(name, image)
        disk_cache.write(names[code], image)
        return image

    names = {code: name_of(code) for code in codes}
    images = {code: image for code, name in names.items() if (image := disk_cache.read(name))}
    new = [code for code in codes if code not in images]
    threads = min(threads, _MAX_THREADS, len(new) // _KERNELS_PER_THREAD)
    if threads > 1 and not _has_room(threads * _BYTES_PER_THREAD):
        threads = 1
    return images | dict(zip(new, map_on_threads(compiled, new, threads)))


def _has_room(size: int) -> bool:
    try:
        mmap.mmap(-1, size).close()
    except OSError:
        return False
    return True


def _name(identity: str) -> str:
    return hashlib.sha256(identity.encode()).hexdigest()[:40]


def _link(image: bytes) -> _Loaded:
    import llvmlite.binding as llvm

    if not _engines or _engines[-1].linked == _LINKS_PER_ENGINE:
        for engine in [engine for engine in _engines if len(engine.unloaded) == engine.linked]:
            _engines.remove(engine)
            engine.jit.close()
        _engines.append(_Engine())
    engine = _engines[-1]
    builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process().export_symbol(Function.NAME)
    for name, address in engine.symbols.items():
        builder.import_symbol(name, address)
    library = builder.link(engine.jit, f"kernel{next(_library_numbers)}")
    engine.linked += 1
    return _Loaded(library, engine)


@functools.cache
def _compiler_version() -> str:
    """Changes whenever the same text would give another object file."""
    import llvmlite.binding as llvm

    return _digest((llvm.llvm_version_info, SYSTEM.linking), [Path(compiler.__file__)])


@functools.cache
def _generator_version() -> str:
    """Changes whenever the code generator, LLVM, or the system's or the interpreter's part in the code does."""
    object_header = object.__basicsize__  # the entry reads arrays; a free-threaded Python's header is longer
    return _digest((_compiler_version(), SYSTEM.clock(), object_header), Path(__file__).parents[1].rglob("*.py"))


def _digest(facts: object, sources: Iterable[Path]) -> str:
    digest = hashlib.sha256(repr(facts).encode())
    for path in sorted(sources):
        digest.update(path.read_bytes())
    return digest.hexdigest()
