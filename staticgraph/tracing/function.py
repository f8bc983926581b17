"""Converted functions and layers, with their cache of programs."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

from staticgraph.errors import (
    InvalidStateError,
    InvalidTypeError,
    InvalidValueError,
    Source,
    UnsupportedError,
    user_source,
)
from staticgraph.executor import Executor
from staticgraph.executor.cache import CacheInfo
from staticgraph.executor.locks import Guarded
from staticgraph.hints import hints_keywords
from staticgraph.ir import nests
from staticgraph.ir.collector import without_collection
from staticgraph.ir.context import context, converted, current_block, entering, using
from staticgraph.ir.dtypes import get_default_dtype
from staticgraph.ir.flags import checks_flags
from staticgraph.ir.graph import Variable
from staticgraph.ir.program import Program
from staticgraph.ir.seeds import Seeds
from staticgraph.nn.layer import Layer
from staticgraph.ops.apply import block_of
from staticgraph.tracing.arguments import Arguments, InputSpec, show, substitute
from staticgraph.tracing.convert.conversion import Conversion
from staticgraph.tracing.convert.numbers import TracedInt
from staticgraph.tracing.traced import Traced
from staticgraph.tracing.tracer import Tracer
from staticgraph.tracing.watch.guards import remove_traced_values, warn_once

if TYPE_CHECKING:
    from staticgraph.profiler import Profile

MAX_PROGRAMS = 32
_TRACES_BEFORE_WARNING = 8


P = ParamSpec("P")
R = TypeVar("R")


class StaticFunction(Guarded, Generic[P, R]):
    """What `to_static` makes of a function."""

    def __init__(
        self, function: Callable[P, R], input_spec: Sequence[Any] | None, backend: str, check_nan: bool = False
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__()
        self._function: Any = function
        self._specs, self._executor = tuple(input_spec or ()), Executor(backend, check_nan=check_nan)
        self._name = getattr(function, "__name__", type(function).__name__)
        self._parameters = _positional_names(function.forward if isinstance(function, Layer) else function)
        self._variants: dict[Hashable, list[Traced]] = {}  # those of one key differ in what they assume
        self._keys: dict[Traced, Any] = {}  # least recently used first
        self._latest: Any = None  # traced
        self._hits = self._misses = 0
        self._warned: set[Source] = set()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or not inspect.isfunction(self._function):
            return self
        name = f"<converted {self._function.__qualname__}>"
        if name not in vars(instance):
            method = self._function.__get__(instance)
            vars(instance)[name] = StaticFunction(method, *self._options())
        return vars(instance)[name]

    def __reduce__(self) -> Any:
        return StaticFunction, (self._function, *self._options())

    def _options(self) -> tuple[Sequence[Any], str, bool]:
        return self._specs, self._executor.backend, self._executor.check_nan

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        block = current_block() or block_of((*args, *kwargs.values()))
        if block is not None:  # part of a program, or of another converted function
            with using(block=block):
                if context.conversion is not None:
                    return converted(self._function)(*args, **kwargs)
                conversion = Conversion([*args, *kwargs.values()])
                return _for_program(conversion.run(lambda: converted(self._function)(*args, **kwargs)))
        traced, arguments = self._traced_for(args, kwargs)
        return traced(arguments)

    def _traced_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Traced, Arguments]:
        while kwargs and len(args) < len(self._parameters) and self._parameters[len(args)] in kwargs:
            args = (*args, kwargs.pop(self._parameters[len(args)]))
        arguments = Arguments((*args, *kwargs.values()), self._specs_for(len(args), kwargs))
        key = (tuple(kwargs), arguments.keys, get_default_dtype())
        with self.lock:
            for traced in self._variants.get(key, ()):
                if traced.why_stale(arguments) is None:
                    self._hits += 1
                    self._keys[traced] = self._keys.pop(traced)
                    break
            else:
                traced = self._add(key, arguments, args, kwargs)
        return traced, arguments

    def _specs_for(self, count: int, kwargs: Mapping[str, Any]) -> Sequence[Any]:
        if not kwargs or not self._specs:
            return self._specs
        by_name = dict(zip(self._parameters, self._specs))
        return [*(*self._specs, *[None] * count)[:count], *map(by_name.get, kwargs)]

    def _names(self, count: int, keywords: Sequence[str]) -> list[str]:
        return [*(self._parameters[i] if i < len(self._parameters) else f"input_{i}" for i in range(count)), *keywords]

    @without_collection
    def _trace(self, arguments: Arguments, names: list[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Traced:
        tracer, conversion, settings = Tracer(arguments.tensors), Conversion(), _settings()
        try:
            with entering(tracer.program, tracer=tracer, scope="", role="forward"):
                items = zip([*args, *kwargs.values()], arguments.keys, names)
                values = [substitute(item, part, tracer.declare_argument, name) for item, part, name in items]
                before, given = nests.flatten(values), dict(zip(kwargs, values[len(args) :]))
                result = conversion.run(lambda: conversion.call_outer(self._function, values[: len(args)], given))
            _check_unchanged(before, nests.flatten(values))
            for name, value in _settings().items():
                if value != settings[name]:
                    message = f"{self._name} calls sg.{name}, which later calls would not; do that outside it"
                    raise UnsupportedError(f"to_static: {message}")
            return Traced(self._name, tracer, arguments, result, conversion, self._executor)
        except BaseException:
            remove_traced_values(conversion.reads)
            raise

    def _add(self, key: Any, arguments: Arguments, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Traced:
        names = self._names(len(args), list(kwargs))
        if self._misses + 1 == _TRACES_BEFORE_WARNING and not self._latest.has_warned_of_tracing:
            self._warn(key, names, arguments)
        traced = self._trace(arguments, names, args, kwargs)
        warn_once(traced.warnings, self._warned)
        self._misses += 1
        self._latest, self._keys[traced] = traced, key
        self._variants.setdefault(key, []).insert(0, traced)
        if len(self._keys) > MAX_PROGRAMS:
            oldest = next(iter(self._keys))
            stale = self._keys.pop(oldest)
            self._variants[stale].remove(oldest)
            if not self._variants[stale]:
                del self._variants[stale]
        return traced

    def _warn(self, key: Any, names: Sequence[str], arguments: Arguments) -> None:
        last = self._keys[next(reversed(self._keys))]
        if key in self._variants:
            reason = self._variants[key][0].why_stale(arguments)
        elif last[2] != key[2]:
            reason = "the default dtype changed"
        elif last[0] != key[0] or len(last[1]) != len(key[1]):
            reason = "it was given other arguments"
        else:
            changes = [f"{n} was {show(a)} and is {show(b)}" for n, a, b in zip(names, last[1], key[1]) if a != b]
            reason = f"{', '.join(changes)}; pass changing numbers as Tensors, and give input_spec for changing shapes"
        source = user_source()
        message = f"to_static: {self._name} is being traced for the {_TRACES_BEFORE_WARNING}th time, because {reason}"
        warnings.warn_explicit(message, RuntimeWarning, source.file, source.line)

    def cache_info(self) -> CacheInfo:
        """How many calls found their program, how many traced one, and how many programs are kept."""
        return CacheInfo(self._hits, self._misses, len(self._keys))

    def profile(self, *args: Any, runs: int = 20, **kwargs: Any) -> Profile:
        """`sg.profile` of a call with these arguments. It changes no weight, gradient or random state.

        >>> print(converted.profile(batch))
        """
        if current_block() or block_of((*args, *kwargs.values())):
            raise InvalidStateError(f"to_static: in a program, {self._name} is a part of it; give that to sg.profile")
        traced, arguments = self._traced_for(args, kwargs)
        return traced.profile(arguments, runs)

    def _require_called(self) -> None:
        if self._latest is None:
            raise InvalidStateError(f"to_static: {self._name} has no program until it is first called")

    @property
    def program(self) -> Program:
        """The program that was traced last."""
        self._require_called()
        return self._latest.program

    def exported(self) -> tuple[list[Variable], list[Variable], Executor]:
        """The feeds and fetches of the last call's program, and an Executor with a copy of the weights as they are now.

        >>> sg.save_inference_model("model", *converted.exported())
        """
        self._require_called()
        traced = next(reversed(self._keys))
        if (reason := traced.why_stale(None)) is not None:
            raise InvalidStateError(
                f"to_static: {reason} since {self._name} was traced; call it again before exporting"
            )
        if traced.reads_train_mode:
            raise InvalidStateError(
                f"to_static: {self._name} read a layer's `training` while it was True, and models are saved in test "
                "mode; call eval() on the layer, and the function once more, before exporting"
            )
        return (
            list(traced.feeds),
            traced.outputs[: traced.template.returned],
            Executor(self._executor.backend, traced.copy_of_state()),
        )


def _settings() -> dict[str, object]:
    """The library's own state, by the function that changes it."""
    return {"seed": Seeds.epoch, "set_default_dtype": get_default_dtype()}


def _for_program(result: Any) -> Any:
    """The result with a Variable for each traced int."""
    leaves, structure = nests.flatten(result)
    if not any(type(leaf) is TracedInt for leaf in leaves):
        return result
    return nests.unflatten(structure, [leaf.held if type(leaf) is TracedInt else leaf for leaf in leaves])


def _positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _check_unchanged(before: tuple[list[Any], Any], after: tuple[list[Any], Any]) -> None:
    if before[1] != after[1] or any(a is not b for a, b in zip(before[0], after[0])):
        raise InvalidValueError(
            "to_static: the function changed a list or dict that it was given, which its caller would not see; "
            "change a copy, and return that"
        )


class StaticLayer(Layer):
    """What `to_static` makes of a layer. Weights, mode and every other attribute are the layer's own."""

    _layer: Layer
    _converted: StaticFunction

    def __init__(self, layer: Layer, input_spec: Sequence[Any] | None, backend: str, check_nan: bool) -> None:
        vars(self).update(_layer=layer, _converted=StaticFunction(layer, input_spec, backend, check_nan))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._converted(*args, **kwargs)

    forward = __call__

    def _attributes(self) -> Mapping[str, Any]:
        return self._layer._attributes()

    @property
    def training(self) -> bool:  # type: ignore[override]
        return self._layer.training

    def train(self) -> Any:
        self._layer.train()
        return self

    def eval(self) -> Any:
        self._layer.eval()
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_layer" not in vars(self):
            raise AttributeError(name)
        is_own = name in ("cache_info", "program", "exported") or (name == "profile" and not hasattr(self._layer, name))
        return getattr(self._converted if is_own else self._layer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._layer, name, value)

    def __getitem__(self, index: Any) -> Any:
        return self._layer[index]  # type: ignore[index]

    def __repr__(self) -> str:
        return f"to_static({self._layer!r})"


@overload
def to_static(  # type: ignore[overload-overlap]
    function: Layer, input_spec: Sequence[Any] | None = None, *, backend: str = "native", check_nan: bool = False
) -> StaticLayer: ...
@overload
def to_static(
    function: Callable[P, R],
    input_spec: Sequence[Any] | None = None,
    *,
    backend: str = "native",
    check_nan: bool = False,
) -> StaticFunction[P, R]: ...
@overload
def to_static(
    function: None = None, input_spec: Sequence[Any] | None = None, *, backend: str = "native", check_nan: bool = False
) -> Callable[[Callable[P, R]], StaticFunction[P, R]]: ...
@hints_keywords
@checks_flags
def to_static(
    function: Any = None, input_spec: Sequence[Any] | None = None, *, backend: str = "native", check_nan: bool = False
) -> Any:
    """Convert a function, a method or a Layer: each new kind of call is traced to a Program, which runs compiled.

    Python `if`, `while` and `for` on Tensors become `cond` and `while_loop`. Gradients flow through the result, and
    the function may itself call `backward` and `optimizer.step()`. `input_spec` has an `InputSpec`, a nest of them
    or None for each positional argument. The result has `cache_info()`, `program`, `profile()` and `exported()`.
    `backend` and `check_nan` are those of `Executor`.

    >>> @sg.to_static
    ... def halve_until_small(x):
    ...     while sg.sum(x * x) > 1:
    ...         x = x / 2
    ...     return x
    """
    if input_spec is not None:
        leaves = nests.flatten(input_spec)[0]
        if not isinstance(input_spec, tuple | list) or not all(isinstance(leaf, InputSpec) for leaf in leaves):
            raise InvalidTypeError(f"to_static: expected a list of InputSpec for input_spec, got {input_spec!r}")
    if function is None:
        return functools.partial(to_static, input_spec=input_spec, backend=backend, check_nan=check_nan)
    if not callable(function) or isinstance(function, type):
        raise InvalidTypeError(f"to_static: expected a function or a Layer, got {function!r:.80}")
    return (StaticLayer if isinstance(function, Layer) else StaticFunction)(function, input_spec, backend, check_nan)
