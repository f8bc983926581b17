"""The profile function through which a trace sees each Python function start, whoever calls it.

Converted code reports its own reads, object by object. For any other code the hook reports, before it runs, all
that its bytecode could read. Debuggers and coverage tools use the trace function, which is left alone.
"""

from __future__ import annotations

import gc
import io
import random
import sys
import types
from collections.abc import Callable
from typing import Any

from staticgraph.errors import Source
from staticgraph.nn.layer import Layer, members_of
from staticgraph.tracing.watch.mentions import inner_code, mentions_of
from staticgraph.tracing.watch.places import IMMUTABLE_TYPE, is_users
from staticgraph.tracing.watch.reads import Reads, Use

Handler = Callable[[types.FrameType], None]
RUNTIME = "_sg_runtime"  # the free variable by which converted code is known

# Ops and the machinery around them read no attribute of the user's objects.
_ENGINE = ("ir", "ops", "autodiff", "eager", "executor", "passes", "tracing", "errors")
# Nothing that runs under these can reach a result.
_MUTED = ("logging", "warnings", "_py_warnings", "importlib", "_frozen_importlib", "pdb", "bdb", "traceback", "pprint")
_OWN_MUTED = ("staticgraph.tracing.watch.", "staticgraph.tracing.convert.source")
_FOR_THE_USER = ("staticgraph.tracing.convert.runtime", "staticgraph.tracing.convert.builtins")
_OUR_EXTRAS = ("torch", "jax", "onnx", "llvmlite")
_ELSEWHERE = ("concurrent", "multiprocessing", "subprocess", "socket", "sqlite3")
_OUTSIDE = {
    "the clock": "time time_ns monotonic monotonic_ns perf_counter perf_counter_ns process_time process_time_ns "
    "thread_time localtime gmtime datetime.now datetime.utcnow datetime.today date.today",
    "a file": "fromfile open stat lstat listdir scandir access input",
    "the system's random source": "urandom",
    "a setting of the interpreter": "getcontext getrecursionlimit getswitchinterval",
    "another thread": "start_new_thread start_joinable_thread lock.locked",
}
_READS_OUTSIDE = {name: what for what, names in _OUTSIDE.items() for name in names.split()}
_FILE_METHODS = ("read", "readline", "readlines", "readinto", "getvalue", "write", "writelines")
_C_FUNCTIONS = frozenset({*_FILE_METHODS, *(name.rpartition(".")[2] for name in _READS_OUTSIDE)})
_SYSTEM_MODULES = ("time", "io", "_io", "posix", "nt", "builtins", "_thread", "numpy", "sys", "decimal", None)


def module_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def source_of(frame: types.FrameType, line: int | None = None) -> Source:
    return Source(f"{frame.f_code.co_filename}:{line or frame.f_lineno}")


def users_frame(frame: types.FrameType | None, through: tuple[str, ...] = ()) -> types.FrameType | None:
    """The user's frame for which `frame` runs, unless staticgraph, `through` aside, made the call for itself."""
    while frame is not None and not is_users(module := module_of(frame)):
        if module.startswith("staticgraph") and module not in (*through, *_FOR_THE_USER):
            return None
        frame = frame.f_back
    return frame


class Hook:
    """Watches this thread for the length of `watch`."""

    def __init__(self, reads: Reads, on_engine_call: Handler, on_unconverted_call: Handler) -> None:
        self.reads, self._on_engine_call, self._on_unconverted_call = reads, on_engine_call, on_unconverted_call
        self.is_complete = False  # whether the hook ran, and stayed in place to the end
        self._handlers: dict[Any, Handler] = {}
        self._muted_by: Any = None  # the frame whose return, or whose call of `print`, is awaited
        self._inner: dict[int, types.CodeType] = {}  # code whose functions, and so whose cells, the trace may make
        self._followed: set[Any] = set()
        self._imports: list[tuple[str, Any]] = []
        self._previous: Any = None

    def watch(self, function: Callable[[], Any]) -> Any:
        previous = self._previous = sys.getprofile()
        restored = previous if callable(previous) else None
        try:
            sys.setprofile(self._chained if isinstance(previous, types.FunctionType | types.MethodType) else self._see)
            result = function()
            self._check_in()
        finally:
            sys.setprofile(restored)
            if hasattr(previous, "enable"):  # cProfile, before Python 3.12
                previous.enable()  # type: ignore[union-attr]
        self._reach_imports()
        return result

    def _check_in(self) -> None:
        self.is_complete = self._muted_by is sys._getframe()  # the hook saw this very call, as it cannot in a debugger

    def _chained(self, frame: types.FrameType, event: str, argument: Any) -> None:
        self._see(frame, event, argument)
        self._previous(frame, event, argument)

    def _see(self, frame: types.FrameType, event: str, argument: Any) -> None:
        try:
            if self._muted_by is not None:
                if frame is self._muted_by and (event == "return" or (argument is print and event != "c_call")):
                    self._unmute(argument)
            elif event == "call":
                module = frame.f_globals.get("__name__")
                (self._handlers.get(module) or self._handler_for(module))(frame)
            elif event == "c_call":
                if argument is print:
                    self._muted_by = frame
                elif argument.__name__ in _C_FUNCTIONS:
                    self._see_builtin(frame, argument)
                elif self._handlers.get(frame.f_globals.get("__name__")) is not self._on_engine_call:
                    self._see_extension(frame, argument)
        except Exception as error:  # Python would drop the hook, and raise it in the watched code
            self.reads.line, self.reads.unrepeatable = None, f"its code could not be watched ({error!r})"

    def _unmute(self, result: Any) -> None:
        self._muted_by = None
        if type(result) is types.ModuleType:  # from `import_module`
            self.reads.reach(result, Use.NONE)

    def _see_extension(self, frame: types.FrameType, function: Any) -> None:
        """`pickle`, and C code that is not Python's or NumPy's, may look into any object unseen."""
        owner = type(function.__self__)
        module = function.__module__ or (owner.__module__ if owner.__flags__ & IMMUTABLE_TYPE else "builtins")
        is_foreign = is_users(module) and module.partition(".")[0] not in _OUR_EXTRAS
        if (is_foreign or module == "_pickle") and users_frame(frame) is not None:
            self.reads.note_everything()

    def _handler_for(self, module: Any) -> Handler:
        package, _, rest = str(module).partition(".")
        if package in _MUTED or str(module).startswith(_OWN_MUTED):
            handler: Handler = self._mute
        elif package == "staticgraph":
            handler = self._on_engine_call if rest.partition(".")[0] in _ENGINE else self._see_layer_code
        elif package in _OUR_EXTRAS:
            handler = self._see_extra
        elif package in _ELSEWHERE:
            handler = self._see_other_process
        else:
            handler = self._see_users_code if is_users(module) else self._see_library_code
        self._handlers[module] = handler
        return handler

    def _mute(self, frame: types.FrameType) -> None:
        self._muted_by = frame

    def _see_extra(self, frame: types.FrameType) -> None:
        """It is the user's code, unless staticgraph called it for itself."""
        (self._mute if users_frame(frame.f_back) is None else self._see_users_code)(frame)

    def _see_other_process(self, frame: types.FrameType) -> None:
        self._muted_by = frame
        self._cannot_watch("another thread or process", frame)

    def _cannot_watch(self, what: str, frame: types.FrameType) -> None:
        if (caller := users_frame(frame)) is not None:
            self.reads.cannot_watch(what, source_of(caller))

    def _see_builtin(self, frame: types.FrameType, function: Any) -> None:
        owner = getattr(function, "__self__", None)
        if isinstance(owner, io.IOBase):
            is_shown = owner in (sys.stdout, sys.stderr)  # as by `print`
            what = "a file" if function.__name__ in _FILE_METHODS and not is_shown else None
        else:
            what = _READS_OUTSIDE.get(function.__qualname__) if function.__module__ in _SYSTEM_MODULES else None
        if what is not None:
            self._cannot_watch(what, frame)

    def _outer_variables(self, frame: types.FrameType) -> list[Any]:
        """The outer objects among the frame's variables, each only once for this code."""
        values = list(frame.f_locals.values())
        values += [part for value in values if type(value) is tuple for part in value]
        found = [v for v in values if self.reads.is_outer(v) and (id(v), id(frame.f_code)) not in self._followed]
        self._followed.update((id(value), id(frame.f_code)) for value in found)
        return found

    def _see_layer_code(self, frame: types.FrameType) -> None:
        """Our own layers, optimizers and schedules read only what they name, of the objects that they are given."""
        self._see_constructor(frame)
        for item in self._outer_variables(frame):
            self.reads.follow([item], {name: use for name, (use, _) in mentions_of(frame.f_code).attributes.items()})
            if frame.f_code is Layer._own.__code__ and isinstance(item, Layer):
                self._see_members(item)

    def _see_members(self, layer: Layer) -> None:
        """`parameters()` and the like look at every attribute, but only for weights and layers."""
        self.reads.note_size(layer)
        for name, item in list(vars(layer).items()):
            is_empty = item is None or (type(item) in (list, dict) and not item)
            if is_empty or any(True for _ in members_of(name, item)):
                self.reads.note_attribute(layer, name, Use.READ)

    def _see_library_code(self, frame: types.FrameType) -> None:
        self._see_constructor(frame)
        if frame.f_code is random.Random.seed.__code__ and frame.f_locals["a"] is None:
            self._cannot_watch("the system's random source", frame)
        if given := self._outer_variables(frame):
            mentions = mentions_of(frame.f_code)
            uses = {name: use for name, (use, _) in mentions.attributes.items()}
            self.reads.follow(given, uses, mentions.is_reflective)

    def _see_constructor(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if code.co_name == "__init__" and code.co_argcount:
            instance = frame.f_locals.get(code.co_varnames[0])
            if not self.reads.is_outer(instance):
                self.reads.made[id(instance)] = instance

    def _see_users_code(self, frame: types.FrameType) -> None:
        code = frame.f_code
        self._see_constructor(frame)
        if RUNTIME not in code.co_freevars:
            self.look_ahead(frame)
            self._on_unconverted_call(frame)
        if id(code) not in self._inner:
            self._inner.update((id(part), part) for part in inner_code(code))

    def is_made_by_trace(self, function: types.FunctionType) -> bool:
        return id(function.__code__) in self._inner and not self.reads.is_outer(function)

    def look_ahead(self, frame: types.FrameType) -> None:
        """Log all that the frame's code could read."""
        reads, code, mentions = self.reads, frame.f_code, mentions_of(frame.f_code)
        reads.line = source_of(frame)
        roots = [*self._outer_variables(frame), *self._cell_values(frame)]
        if id(code) not in reads.has_run or (id(frame.f_globals), id(code)) not in self._followed:
            self._followed.add((id(frame.f_globals), id(code)))
            reads.run(code)
            for name, (use, line) in mentions.globals.items():
                reads.line = source_of(frame, line)
                roots.append(reads.note_global(frame.f_globals, name, use))
            least = Use.READ if code.co_name == "__init__" else Use.WRITE  # a constructor writes its own object
            reads.note_names(
                {name: source_of(frame, at) for name, (use, at) in mentions.attributes.items() if use >= least}
            )
            self._imports += [(name, frame.f_globals.get("__package__")) for name in mentions.modules]
            self._reach_imports()
            if "globals" in code.co_names:
                reads.reach(frame.f_globals, Use.READ, "globals()")
        reads.follow(roots, {name: use for name, (use, _) in mentions.attributes.items()}, mentions.is_reflective)
        if "AttributeError" in code.co_names or "Exception" in code.co_names:
            for item in roots:  # it may catch the AttributeError for an attribute that is added later
                reads.note_size(item)
        reads.line = None

    def _cell_values(self, frame: types.FrameType) -> list[Any]:
        """A frame does not tell which function it runs, so every outer function with its code counts."""
        reads, code = self.reads, frame.f_code
        is_unknown = id(code) not in self._inner and id(code) not in reads.functions and id(code) not in reads.has_run
        if is_unknown and code.co_freevars not in ((), ("__class__",)):
            for function in gc.get_referrers(code):  # it came by a way that was not seen
                if isinstance(function, types.FunctionType):
                    reads.reach(function, Use.READ, code.co_name)
        # A function that the trace made has those of the functions around it.
        around = [other for other in reads.has_run.values() if other.co_filename == code.co_filename]
        codes = around if id(code) in self._inner and code.co_freevars else []
        return [
            reads.note_cell(cell, name, Use.READ)
            for function in [function for other in (code, *codes) for function in reads.functions.get(id(other), ())]
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ())
            if name in code.co_freevars
        ]

    def _reach_imports(self) -> None:
        """Done again at the end, for the modules that the trace was the first to import."""
        for name, package in self._imports:
            for full in (name, f"{package}.{name}".rstrip(".")):
                if full in sys.modules:
                    self.reads.reach(sys.modules[full], Use.READ, full)
