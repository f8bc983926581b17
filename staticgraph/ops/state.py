"""What a program is fed, what it keeps between runs, and how it changes that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from staticgraph.ir import dims
from staticgraph.ir.context import context, current_block, default_main_program, eagerly, entering, startup_of
from staticgraph.ir.dtypes import bool_, dtype_or_default, is_differentiable, is_inexact
from staticgraph.ir.graph import Variable
from staticgraph.ir.names import check_user_name
from staticgraph.ir.program import Program
from staticgraph.ir.value import DTypeLike, Initializer, ShapeLike, SizeLike, Spec, Value, ValueLike
from staticgraph.ops.apply import Hooks, public, resolve
from staticgraph.ops.elementwise import ASSIGN
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_value, given, to_array
from staticgraph.ops.random import uniform
from staticgraph.ops.registry import (
    Kind,
    define,
    no_gradient,
    source,
)
from staticgraph.ops.views import spread

__all__ = ["assign", "train_mode"]


def _infer_update(old: Spec, new: Spec) -> Spec:
    expect(dims.shapes_may_equal(old.shape, new.shape), f"a value of shape {dims.format_shape(old.shape)}", new)
    if new.dtype is not old.dtype:
        raise InvalidTypeError(f"expected a value of dtype {old.dtype}, got {new}; sg.cast converts it")
    return old


# A slot's next value, from its previous one and the new one. Left out of a run, it passes the previous one on.
UPDATE = define("update", Kind.STATE, infer=_infer_update, gradient=no_gradient)
# Whether the program is in train mode.
TRAIN_MODE = source("train_mode", infer=lambda: Spec((), bool_))


@public
def train_mode() -> Value:
    """A bool that is True in a program and eagerly, and False in a test clone and in a saved or exported model.

    A layer's `eval()` does not change it: that sets the layer's own `training`.

    >>> noisy = sg.where(sg.train_mode(), x + sg.normal(x.shape, std=0.1), x)
    """
    return TRAIN_MODE()


def declare(program: Program, name: str, spec: Spec, kind: str) -> Variable:
    variable = Variable(program.global_block(), program.check_free(name), spec, kind)
    variable.has_generated_name = False
    program.version += 1
    return variable


@public
def data(name: str, shape: Sequence[SizeLike | str | None], dtype: DTypeLike | None = None) -> Value:
    """Declare a feed. A dim is an int, None or -1 (any size), or a name (one name, one size).

    >>> x = sg.data("x", ["batch", 64])
    """
    check_user_name(name)
    if not isinstance(shape, tuple | list):
        raise InvalidTypeError(f"expected a list of dims for the shape of {name!r}, got {shape!r}")
    sizes = []
    for axis, entry in enumerate(shape):
        size = dims.symbol(entry) if isinstance(entry, str) else -1 if entry is None else dims.as_size(entry, "a dim")
        sizes.append(dims.symbol(f"{name}.{axis}", "unnamed") if size == -1 else size)
    feed = declare(default_main_program(), name, Spec(dims.check_shape(tuple(sizes)), dtype_or_default(dtype)), "data")
    return given(feed, dtype is not None)


def _initial_value(initializer: Any, spec: Spec) -> Any:
    if isinstance(initializer, type):
        raise InvalidTypeError(f"expected an initializer such as {initializer.__name__}(), got the class itself")
    value = initializer(spec.shape, spec.dtype) if callable(initializer) else initializer
    if not callable(initializer) or not isinstance(value, Value):
        value = to_array(value, spec.dtype)
    expect(value.shape in ((), spec.shape), f"an initial value of shape {dims.format_shape(spec.shape)}", value.shape)
    return spread(as_value(value, spec.dtype), spec.shape)


def create_slot(kind: str, shape: Any, dtype: Any, name: str | None, initializer: Any, stem: str) -> Value:
    """Make a parameter or other state.

    In a program it is a Variable that the startup program initialises. Eagerly, and while `to_static` traces,
    it is a persistable Tensor.
    `initializer` is a number, an array, or a function of (shape, dtype) that is written in ops.
    Without a name, one is generated from `stem`.
    """
    spec = Spec(dims.check_shape(dims.as_shape(shape)), dtype_or_default(dtype))
    expect(dims.is_static(spec.shape), "a fixed shape", spec)
    if current_block() is None or context.tracer is not None:
        with eagerly():
            return Hooks.eager.create_slot(kind, _initial_value(initializer, spec), name, stem)
    main = default_main_program()
    startup = startup_of(main)
    is_generated = name is None
    name = (
        main.fresh_name(f"{context.scope}/{stem}" if context.scope else stem) if name is None else check_user_name(name)
    )
    main.check_free(name)
    twin = startup.variables.get(name)
    if twin is not None and twin.persistable and (is_generated or twin.has_generated_name or twin.spec != spec):
        raise InvalidValueError(
            f"the startup program already initialises another program's {name!r}; give each program its own "
            "startup program, or use name_scope"
        )
    if twin is None or not twin.persistable:  # otherwise the two programs share the slot by name
        with entering(startup, role="forward"):
            value = _initial_value(initializer, spec)
            twin = declare(startup, name, spec, kind)
            twin.has_generated_name = is_generated
            UPDATE(twin, value)
    slot = declare(main, name, spec, kind)
    slot.has_generated_name = is_generated
    return slot


def _default_initializer(shape: dims.Shape, dtype: np.dtype) -> Any:
    if len(shape) < 2 or not is_inexact(dtype) or 0 in shape:
        return np.zeros((), dtype)
    limit = float(np.sqrt(6 / ((shape[0] + shape[1]) * np.prod(shape[2:]))))
    return uniform(shape, -limit, limit, dtype)


def create_parameter_slot(
    shape: Any, dtype: Any, name: str | None, initializer: Any, trainable: bool, stem: str
) -> Value:
    start = _default_initializer if initializer is None else initializer
    parameter = create_slot("parameter", shape, dtype, name, start, stem)
    parameter.stop_gradient = not trainable or not is_differentiable(parameter.dtype)
    return given(parameter, dtype is not None)


@public
def create_parameter(
    shape: ShapeLike,
    dtype: DTypeLike | None = None,
    name: str | None = None,
    initializer: Initializer | None = None,
    trainable: bool = True,
) -> Value:
    """Declare a parameter, which the startup program initialises. Outside any program it is an eager Tensor.

    `initializer` is an array, a number or one of `nn.initializer`; by default Xavier-uniform, or zeros for a vector.

    >>> weight = sg.create_parameter([3, 4], name="weight")
    """
    return create_parameter_slot(shape, dtype, name, initializer, trainable, "param")


def create_state(name: str | None, shape: Any, dtype: Any, initial: Any = 0, stem: str = "state") -> Any:
    """Declare state that is no parameter. The startup program resets it, and it also starts by itself on first use."""
    state = create_slot("state", shape, dtype, name, initial, stem)
    if type(state) is Variable:
        state.initial = to_array(initial, state.dtype)
    return state


@public
def assign(x: ValueLike, output: Value | None = None) -> Value:
    """A copy of `x`; or, with a parameter as `output`, a state update that later ops see.

    An update returns the parameter's new value, which `Executor.run` takes in `updates=`.
    Eagerly, `output` is a Tensor, which changes in place. No gradient flows through an update.

    >>> sg.assign(0.9 * average + 0.1 * x.mean(), output=average)
    """
    if output is None:
        return ASSIGN(as_value(x))
    block = context.block
    if block is None:
        if not isinstance(output, Value):
            raise InvalidTypeError(f"expected a parameter or a Tensor as the output, got {type(output).__name__}")
        return output.set_value(x)
    slot = resolve(output, block).primary
    if not slot.persistable:
        raise InvalidValueError(f"expected a parameter as the output, got {slot.name!r}; Variables are written once")
    if block.parent is not None:
        raise UnsupportedError(
            f"{slot.name!r} cannot be updated inside control flow or vmap; return the value and assign it outside"
        )
    if not isinstance(x, Value):
        x = as_value(x, slot.dtype)
        x = x if x.ndim else spread(x, slot.shape)
    return UPDATE(block.program.latest.get(slot, slot), x)
