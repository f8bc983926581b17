"""The uses of a traced value that would give a wrong answer, which the hook sees whoever makes them.

The builder itself compares, hashes and prints dims all the time, so those methods cannot raise. And the ones that do
raise could be caught, which would bake in the `except` clause. So the trace goes on, and fails at its end.
"""

from __future__ import annotations

import re
import types
from collections.abc import Iterator
from typing import Any

from staticgraph.eager.tensor import Tensor
from staticgraph.errors import Error, InvalidTypeError, Source
from staticgraph.ir.context import context
from staticgraph.ir.dims import Dim, RealDim
from staticgraph.ir.graph import Variable
from staticgraph.tracing.convert.numbers import TracedInt
from staticgraph.tracing.watch.guards import AS_KEY
from staticgraph.tracing.watch.hook import source_of, users_frame
from staticgraph.tracing.watch.mentions import mentions_of
from staticgraph.tracing.watch.reads import Reads
from staticgraph.tracing.watch.snapshots import is_traced, objects_in

FORMATTED = "formatted, other than in a call of print or of a logger"
_USES = {
    "__eq__": "compared inside a container, or outside a plain function",
    "__hash__": "a key of a dict, a set or a cache",
    "__repr__": FORMATTED,
    "__class__": "asked for its type outside a plain function",
}
_USE_OF_CODE = {
    id(getattr(method, "fget", method).__code__): use
    for kind in (Dim, RealDim, TracedInt)
    for name, use in _USES.items()
    if (kind, name) != (TracedInt, "__eq__")
    for method in [next(vars(base)[name] for base in kind.__mro__ if name in vars(base))]
}
_SHOWING = (Variable.__repr__, Variable.__format__, Tensor.__repr__, Tensor.__format__)
_USE_OF_CODE |= {id(method.__code__): FORMATTED for method in _SHOWING}
_RAISERS = (Dim._refuse, TracedInt._refuse, Variable.__bool__, Variable._refuse_value, Tensor._read)
_RAISING_CODE = frozenset(id(method.__code__) for method in _RAISERS)
_VALUE_MODULES = ("staticgraph.ir.value", "staticgraph.ir.graph", "staticgraph.ir.dims", "staticgraph.eager.tensor")
_TRACED_TYPE = re.compile(r"\b(Dim|RealDim|TracedInt|Variable)\b")
WATCHED_CODE = frozenset({*_USE_OF_CODE, *_RAISING_CODE})


def refusal(frame: types.FrameType) -> tuple[str | None, Error] | None:
    """The use that this call of a traced value's method is, and its error, if the user's code made the call."""
    use = _USE_OF_CODE.get(id(frame.f_code))
    caller = users_frame(frame.f_back, through=() if use else _VALUE_MODULES)
    if caller is None or (frame.f_code.co_name == "__eq__" and _is_decided(*frame.f_locals.values())):
        return None
    if use is None:
        message = "this needs a value that only a run knows; use ops, or an `if` or `while` in a plain function"
    else:
        message = f"a value that only a run knows cannot be {use}; use it in arithmetic, in ops or in an `if`"
    return use, InvalidTypeError(f"to_static: {message}", source_of(caller))


def _is_decided(number: Any, other: Any, *_: Any) -> bool:
    """Whether the two are surely equal, or surely not."""
    return (type(other) is Dim and type(number) is Dim and number == other) or not hasattr(type(other), "__float__")


def unseen_questions(frame: types.FrameType, reads: Reads) -> Iterator[tuple[Source, str]]:
    """Warnings for unconverted code that may ask a traced value what Python answers without calling anything."""
    variables, inputs = frame.f_locals, context.tracer.inputs if context.tracer else ()
    for question, subject, line in mentions_of(frame.f_code).questions:
        suspects = [variables[subject]] if subject in variables else objects_in(variables.values(), reads.outer)
        if question == "type" and any(map(is_traced, suspects)):
            yield source_of(frame, line), "here `type` cannot give a traced value's eager type; use `isinstance`"
        if question == "id" and any(type(item) is Variable and item in inputs for item in suspects):
            yield source_of(frame, line), "here `id` cannot give an argument's eager id; ask in a plain function"


def explained(error: BaseException, source: Source) -> Error | None:
    """The error for Python's own complaint about the type of a traced value."""
    if isinstance(error, KeyError) and any(map(is_traced, objects_in(error.args))):
        return InvalidTypeError(f"to_static: {AS_KEY}", source)
    if isinstance(error, TypeError | AttributeError) and _TRACED_TYPE.search(str(error)):
        message = f"to_static: a value that only a run knows cannot be used so ({error}); use ops, or return the value"
        return InvalidTypeError(message, source)
    return None
