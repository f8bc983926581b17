"""Where this thread's ops go, and what they are labelled with."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import ContextDecorator
from functools import partial
from typing import TYPE_CHECKING, Any

from staticgraph.errors import InvalidTypeError, InvalidValueError
from staticgraph.hints import hints_keywords
from staticgraph.ir.graph import Block, Origin
from staticgraph.ir.names import check_user_name
from staticgraph.ir.program import Program
from staticgraph.ir.scopes import within


class Context(threading.local):
    block: Block | None = None
    scope = ""
    name_of_sublayer: Callable[[Any], str | None] | None = None  # set while a layer is being called
    role = "forward"
    origin: Origin | None = None  # set while ops are recorded on another op's behalf
    reads_latest = True  # off while ops are replayed or differentiated: they keep the state that they read
    rewrite: Callable[..., Any] | None = None  # a pass that sees each op before it is recorded
    is_grad_enabled = True  # off under `no_grad`
    is_unguarded = False  # the block is that of an op's Variables, and no guard's
    is_trial = False  # what is recorded may be thrown away, so it warns of nothing
    tracer: Any = None  # set while `to_static` traces
    conversion: Any = None  # set while Python control flow is being converted


context = Context()
_AFRESH = {
    "origin": None, "reads_latest": True, "rewrite": None, "is_grad_enabled": True, "is_unguarded": False,
    "tracer": None,
}  # fmt: skip


class _Restore:
    """An `__exit__` that runs no Python code. Ctrl-C can raise as any Python function starts, and would then leave the
    context changed for good.

    Of the functions written in C, `str.format` takes any arguments and can return something false. Its field looks up a
    missing key, whose factory puts the saved fields back.
    """

    def __get__(self, changer: using | None, owner: type) -> Callable[..., Any]:
        if changer is None:  # as ExitStack calls it
            return lambda changer, *error: changer.__exit__(*error)
        restore = partial(next, map(vars(context).update, iter(changer.saved.pop, None)))
        return partial("{[0]!s:.0}".format, defaultdict(restore))


class using:
    """Change fields of the context for the length of a `with` block."""

    __slots__ = ("fields", "saved")

    def __init__(self, **fields: Any) -> None:
        self.fields = fields
        self.saved: list[dict[str, Any]] = []

    def __enter__(self) -> None:
        before = {name: getattr(context, name) for name in self.fields}
        try:
            vars(context).update(self.fields)
            self.saved.append(before)
        except BaseException:
            vars(context).update(before)
            raise

    if TYPE_CHECKING:

        def __exit__(self, *error: object) -> None: ...

    else:
        __exit__ = _Restore()


class Guard(using, ContextDecorator):
    """A `using` for users, and so a decorator too. `choose` gives the fields each time that it is entered."""

    def __init__(self, choose: Callable[[], using]) -> None:
        super().__init__()
        self._choose = choose

    def _recreate_cm(self) -> Guard:
        return Guard(self._choose)

    def __enter__(self) -> None:
        self.fields = self._choose().fields
        super().__enter__()


def entering(program: Program, **fields: Any) -> using:
    """Record into the global block of `program`, free of any pass or backward walk under way."""
    return using(**{"block": program.global_block(), **_AFRESH, **fields})


def eagerly() -> using:
    """Run ops now, even while `to_static` traces."""
    return using(block=None, **_AFRESH)


def converted(function: Callable[..., Any]) -> Callable[..., Any]:
    """The user's function as it is to be called here: under `to_static`, with its control flow converted."""
    return function if context.conversion is None else context.conversion.convert(function)


class _Defaults:
    main = Program()
    is_static = False


def current_block() -> Block | None:
    """The block that every op records into, or None where ops on arrays and Tensors run eagerly."""
    block = context.block
    return _Defaults.main.global_block() if block is None and _Defaults.is_static else block


def default_main_program() -> Program:
    """The program under the current guard, or the process's own."""
    return _Defaults.main if context.block is None else context.block.program


def default_startup_program() -> Program:
    """The program that initialises the parameters of `default_main_program()`."""
    return startup_of(default_main_program())


def startup_of(main: Program) -> Program:
    """A program that was given no startup program shares the default one."""
    if main.startup is None:
        _pair(main, Program() if main is _Defaults.main else startup_of(_Defaults.main))
    assert main.startup is not None
    return main.startup


def _pair(main: Program, startup: Program) -> None:
    main.startup = startup
    if startup.stream != "startup":
        startup.stream = "startup"
        startup.version += 1


def enable_static() -> None:
    """Record every op, also outside a guard, into the default programs."""
    _Defaults.is_static = True


@hints_keywords
def disable_static() -> None:
    """Undo `enable_static`."""
    _Defaults.is_static = False


@hints_keywords
def program_guard(main: Program, startup: Program | None = None) -> Guard:
    """Record this thread's ops into `main`, and parameter initialisation into `startup`.

    >>> with program_guard(main, startup):
    ...     x = sg.data("x", ["batch", 3])
    """
    for program in (main,) if startup is None else (main, startup):
        if not isinstance(program, Program):
            raise InvalidTypeError(f"program_guard: expected a Program, got {type(program).__name__}")
    if startup is main:
        raise InvalidValueError("program_guard: the main and startup programs must be two programs")

    def enter() -> using:
        if startup is not None:
            _pair(main, startup)
        return entering(main)

    return Guard(enter)


@hints_keywords
def name_scope(name: str) -> Guard:
    """Prefix generated names with `name/`, and group the ops in pictures."""
    check_user_name(name)

    def enter() -> using:
        scope = within(context.scope, name)
        check_user_name(scope + "/")
        return using(scope=scope)

    return Guard(enter)
