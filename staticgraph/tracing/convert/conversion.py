"""One run of converted code: its hook and its log, and the choice of which called functions to convert."""

from __future__ import annotations

import functools
import itertools
import re
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from staticgraph.eager.tensor import Tensor, augment
from staticgraph.errors import Error, Source, UnsupportedError, user_source
from staticgraph.ir import nests
from staticgraph.ir.collector import without_collection
from staticgraph.ir.context import context, using
from staticgraph.ir.graph import Variable
from staticgraph.nn.layer import Layer
from staticgraph.ops import cond, scan, while_loop
from staticgraph.ops.state import create_slot
from staticgraph.optimizer.base import Optimizer
from staticgraph.tracing.convert import refusals, runtime
from staticgraph.tracing.convert.builtins import stand_in_for
from staticgraph.tracing.convert.flow import raised_at
from staticgraph.tracing.convert.kinds import eager_type
from staticgraph.tracing.convert.source import converted_code, with_code
from staticgraph.tracing.watch.hook import RUNTIME, Hook, module_of, users_frame
from staticgraph.tracing.watch.places import Fact, Place, is_users
from staticgraph.tracing.watch.reads import Reads, Use

_TAKE_FUNCTIONS = (cond, while_loop, scan, map, filter, functools.reduce)


class Conversion:
    def __init__(self, arguments: Sequence[Any] = ()) -> None:
        self.arguments = arguments  # what a program hands in, which its caller has names for
        self.reads = Reads()
        self.hook = Hook(self.reads, self._see_engine_call, self._see_unconverted)
        self.unbound: dict[str, str] = {}  # why a variable lost its value at a branch or loop
        self.frozen: list[tuple[Place, Any, Source]] = []  # containers, with the contents that they must keep
        self.alternatives: dict[Any, list[Any]] = {}  # the Values that a Variable may be, as a Tensor decides
        self.kinds: dict[int, tuple[Any, frozenset[type]]] = {}  # a traced value by its id, and its types in eager code
        self.assigned_in_loop: set[Any] = set()  # the results of item assignments since a loop last started
        self.failure: Error | None = None  # raised at the end even if the user's code caught it
        self.formatted: list[Error] = []  # the same, unless the text is only shown
        self.rebinds_a_leaf: Source | None = None  # a `w -= step`, which under `no_grad` would change `w` in place
        self._reads_mode: list[Layer] = []

    @without_collection  # a finalizer would pass for the function's own code
    def run(self, function: Callable[[], Any]) -> Any:
        """Call `function` with its code converted and watched."""
        try:
            with using(conversion=self):
                result = self.hook.watch(function)
        except Error:
            raise
        except Exception as error:
            if (explained := self.explain(error) or self.failure) is not None:
                raise explained from error
            raise
        if (failure := self.failure or next(iter(self.formatted), None)) is not None:
            raise failure
        for place, contents, source in self.frozen:
            if not place.holds_same(place.read(), contents):
                message = "to_static: a Tensor chooses here between lists or dicts that are changed later; copy them"
                raise UnsupportedError(message, source)
        return result

    def _see_engine_call(self, frame: types.FrameType) -> None:
        if (see := _SEEN_BY.get(id(frame.f_code))) is not None:
            see(self, frame)

    def _see_unconverted(self, frame: types.FrameType) -> None:
        self.reads.warnings.update(refusals.unseen_questions(frame, self.reads))

    def _see_flag(self, frame: types.FrameType) -> None:
        """Whether an outer Tensor takes a gradient is state too, even if no op uses the Tensor."""
        tensor, name, is_write = frame.f_locals["self"], frame.f_code.co_name, frame.f_code.co_argcount > 1
        if self.reads.is_outer(tensor) and (is_write or users_frame(frame.f_back) is not None):
            self.reads.note(Fact(tensor, name, functools.partial(getattr, tensor, name)), Use.READ)

    def _see_new_state(self, frame: types.FrameType) -> None:
        """An eager call would make it afresh each time. An outer optimizer makes its own only once."""
        callers = itertools.takewhile(lambda pair: not is_users(module_of(pair[0])), traceback.walk_stack(frame))
        owners = [caller.f_locals.get("self") for caller, _ in callers]
        if not any(isinstance(owner, Optimizer) and id(owner) not in self.reads.made for owner in owners):
            self.reads.unrepeatable = "it makes a layer, a parameter or an optimizer"

    def _see_augmented(self, frame: types.FrameType) -> None:
        old = frame.f_locals["old"]
        if old.op is None and not old.stop_gradient and context.is_grad_enabled:
            self.rebinds_a_leaf = self.rebinds_a_leaf or user_source()

    def _see_use(self, frame: types.FrameType) -> None:
        if (found := refusals.refusal(frame)) is not None:
            use, error = found
            if use is refusals.FORMATTED:
                self.formatted.append(error)
            else:
                self.failure = self.failure or error

    def explain(self, error: BaseException) -> Error | None:
        """Our own error for one of Python's that only tracing brought about."""
        name = re.search(r"variable '(\w+)'", str(error)) if isinstance(error, NameError) else None
        if name is not None and name[1] in self.unbound:
            return UnsupportedError(f"to_static: {self.unbound[name[1]]}", raised_at(error))
        return refusals.explained(error, raised_at(error))

    def note_attribute(self, holder: Any, name: str, use: Use) -> None:
        if name == "training" and use is Use.READ and isinstance(holder, Layer) and holder.training:
            self._reads_mode.append(holder)
        if name == "stop_gradient" and use is Use.WRITE and type(holder) is Variable and context.tracer is not None:
            context.tracer.flagged.add(holder)
        self.reads.note_attribute(holder, name, use)

    @property
    def reads_train_mode(self) -> bool:
        """Whether the user's own code may have seen a layer that is training."""
        layers = [item for item in self.reads.outer.values() if isinstance(item, Layer)]
        return bool(self._reads_mode) or ("training" in self.reads.names and any(layer.training for layer in layers))

    def call_outer(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.reads.reach(function, Use.READ, "the function")
        for item in nests.flatten([args, kwargs])[0]:
            self.reads.reach(item, Use.READ, "an argument")
        return self.convert(function)(*args, **kwargs)

    def convert(self, function: Any) -> Callable[..., Any]:
        """What to call in the place of `function`."""
        kind = type(function)
        if any(function is taker for taker in _TAKE_FUNCTIONS):
            return functools.partial(self._with_converted_arguments, function)
        if (stand_in := stand_in_for(function)) is not None:
            return stand_in
        if kind is types.FunctionType:
            return self._convert_function(function)
        if kind is types.MethodType:
            return types.MethodType(self.convert(function.__func__), function.__self__)
        if kind is functools.partial:
            return functools.partial(self.convert(function.func), *function.args, **function.keywords)
        call = next((vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base)), None)
        return types.MethodType(self.convert(call), function) if isinstance(call, types.FunctionType) else function

    def _with_converted_arguments(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        def each(item: Any) -> Any:
            return self.convert(item) if callable(item) else item

        return function(*map(each, args), **{name: each(item) for name, item in kwargs.items()})

    def _convert_function(self, function: types.FunctionType) -> Callable[..., Any]:
        code, module = function.__code__, function.__globals__.get("__name__")
        if module == "functools" and hasattr(function, "dispatch"):  # singledispatch
            self.reads.reach(getattr(function, "registry", None), Use.READ, function.__name__)
            return functools.partial(self._dispatch, function)
        is_decorator = hasattr(function, "__wrapped__") and module == "contextlib"  # as in `@no_grad()`
        if not (is_users(module) or is_decorator):
            return function
        if not is_decorator and not self.hook.is_made_by_trace(function):
            self.reads.reach(function, Use.READ, function.__name__)
        self.reads.run(code)
        new = None if RUNTIME in code.co_freevars else converted_code(code, code.co_filename)
        return function if new is None else with_code(function, new, runtime)

    def _dispatch(self, function: Any, first: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.convert(function.dispatch(eager_type(first)))(first, *args, **kwargs)


_FLAGS = [vars(Tensor)[name] for name in ("stop_gradient", "trainable", "is_leaf")]
_SEEN_BY: dict[int, Callable[[Conversion, types.FrameType], None]] = {
    **dict.fromkeys(refusals.WATCHED_CODE, Conversion._see_use),
    **{id(method.__code__): Conversion._see_flag for flag in _FLAGS for method in (flag.fget, flag.fset) if method},
    id(augment.__code__): Conversion._see_augmented,
    id(create_slot.__code__): Conversion._see_new_state,
}
