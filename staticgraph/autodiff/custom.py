"""Users' own ops: NumPy code that a run calls back, and functions of ops with a gradient rule of their own."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph.autodiff.backward import as_seed
from staticgraph.autodiff.custom_lists import wants_stacks
from staticgraph.autodiff.residuals import Recompute
from staticgraph.autodiff.walk import pull_back
from staticgraph.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from staticgraph.ir import nests
from staticgraph.ir.context import context
from staticgraph.ir.dims import as_shape, check_shape, format_shape, shapes_may_equal
from staticgraph.ir.dtypes import as_dtype, common_dtype, is_inexact, is_integer, is_numeric
from staticgraph.ir.names import check_user_name
from staticgraph.ir.value import Spec, Value
from staticgraph.ops.apply import apply, public
from staticgraph.ops.control import check_callable
from staticgraph.ops.control_ops import CUSTOM_VJP, present, record_call
from staticgraph.ops.elementwise import STOP_GRADIENT
from staticgraph.ops.operands import as_value, result_dtype, to_array
from staticgraph.ops.registry import REGISTRY, GradientRule, Kind, OpDef
from staticgraph.ops.verification import is_plain

Backward = Callable[..., Any]  # (inputs, outputs, output_grads, **attrs) -> a gradient or None for each input


def in_program(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as a public op, which enters the program of its Variables. `name` prefixes its errors."""
    function.__name__ = name
    return public(function)


class _Inputs:
    """The positional arguments of a user's op, as flat operands. A list that holds Values gives one for each item."""

    def __init__(self, items: Sequence[Any], takes_lists: bool = True) -> None:
        self.lengths = [len(item) if takes_lists and _is_value_list(item) else None for item in items]
        flat = [leaf for item, n in zip(items, self.lengths) for leaf in ([item] if n is None else item)]
        floats = [item for item in flat if isinstance(item, Value) and is_inexact(item.dtype)]

        def convert(item: Any) -> Any:
            """A float number or array takes the dtype of the float Values beside it."""
            is_weak = not isinstance(item, Value) and is_inexact(result_dtype(item))
            return as_value(item, result_dtype(item, *floats) if is_weak else None)

        self.operands = [None if item is None else convert(item) for item in flat]

    def types(self) -> tuple[Spec | None, ...]:
        return tuple(None if operand is None else operand.spec for operand in self.operands)

    def can_stack(self) -> bool:
        """Whether there are lists, each with values of one shape."""
        lists = [item for item in _grouped(self.lengths, self.types()) if type(item) is list]
        return bool(lists) and all(
            None not in types and all(shapes_may_equal(t.shape, types[0].shape) for t in types) for types in lists
        )


def _stack_type(types: Sequence[Spec]) -> Spec:
    return Spec((len(types), *types[0].shape), functools.reduce(common_dtype, [t.dtype for t in types]))


def _is_value_list(item: Any) -> bool:
    return isinstance(item, list | tuple) and any(isinstance(part, Value) for part in item)


def _grouped(lengths: Sequence[int | None], flat: Sequence[Any]) -> list[Any]:
    """Something for each operand, arranged as the arguments were."""
    items = iter(flat)
    return [next(items) if n is None else [next(items) for _ in range(n)] for n in lengths]


def as_attrs(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword arguments as plain data that cannot change."""

    def frozen(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return tuple(map(frozen, item))
        return to_array(item) if isinstance(item, np.ndarray) else item.item() if isinstance(item, np.generic) else item

    attrs = {name: frozen(value) for name, value in settings.items()}
    for name, value in attrs.items():
        if name == "blocks":
            raise InvalidValueError("an attr cannot be named 'blocks'")
        if not is_plain(value):
            hint = "pass a value by position" if isinstance(value, Value) else "close over anything else"
            raise InvalidTypeError(
                f"expected a number, string, None, dtype, dim, array or list of those for the attr {name!r}, "
                f"got {type(value).__name__}; {hint}"
            )
    return attrs


def _flat_gradients(returned: Any, lengths: Sequence[int | None]) -> list[Any]:
    returned = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(returned) != len(lengths):
        raise InvalidValueError(
            f"expected backward to return {len(lengths)} gradients, one for each input, got {len(returned)}"
        )
    flat: list[Any] = []
    for place, (grad, n) in enumerate(zip(returned, lengths)):
        if n is not None and grad is not None and not (isinstance(grad, list | tuple) and len(grad) == n):
            raise InvalidValueError(f"expected backward to return a list of {n} gradients for input {place}")
        flat += [grad] if n is None else [None] * n if grad is None else grad
    return flat


def _call_backward(
    name: str, backward: Backward, lengths: Sequence[int | None], op: Any, cotangents: Sequence[Any],
    wanted: Sequence[bool],
) -> list[Any]:  # fmt: skip
    """The wanted gradients of the arguments from a user's rule, checked, and with no op left for the others."""
    block = context.block
    start = 0 if block is None else len(block.ops)
    source = context.origin and context.origin.source
    returned = backward(_grouped(lengths, op.operands), list(op.outputs), list(cotangents))
    try:
        returned = _flat_gradients(returned, lengths)
    except InvalidValueError as error:
        raise InvalidValueError(f"{name}: {error.message}", source) from None
    grads = []
    for place, (grad, x, want) in enumerate(zip(returned, op.operands, wanted)):
        grad = as_value(grad, x.dtype) if want and grad is not None else None
        if grad is not None and not shapes_may_equal(grad.shape, x.shape):
            expected = f"a gradient of shape {format_shape(x.shape)} for input {place}"
            raise InvalidValueError(f"{name}: expected backward to return {expected}, got {grad.spec}", source)
        grads.append(as_seed(grad, x))
    if block is not None:
        block.remove_unused([grad for grad in grads if grad is not None], start)
    return grads


def _output_specs(
    name: str,
    infer: Callable[..., Any] | None,
    lengths: Sequence[int | None],
    inputs: Sequence[Any],
    attrs: Mapping[str, Any],
) -> tuple[list[Spec], bool]:
    """The types of a custom op's outputs, and whether they are a list and not just one."""
    pairs = [None if x is None else (x.shape, as_dtype(x.dtype)) for x in inputs]
    if infer is None and (not pairs or pairs[0] is None):
        raise InvalidValueError(f"{name}: expected a first input for the output to be like, or an infer function")
    declared = pairs[0] if infer is None else infer(*_grouped(lengths, pairs), **attrs)

    def is_pair(item: Any) -> bool:
        return isinstance(item, tuple | list) and len(item) == 2 and not isinstance(item[1], tuple | list)

    is_list = not is_pair(declared)
    if is_list and not (isinstance(declared, tuple | list) and declared and all(map(is_pair, declared))):
        raise InvalidTypeError(f"{name}: expected infer to return (shape, dtype) or a list of those, got {declared!r}")
    outputs: Any = declared if is_list else [declared]
    return [Spec(check_shape(as_shape(shape)), as_dtype(dtype)) for shape, dtype in outputs], is_list


def _checked_results(name: str, results: Any, specs: Sequence[Spec]) -> list[np.ndarray]:
    """What `forward` returned, in exactly the declared types: native code trusts them."""
    is_sequence = isinstance(results, tuple | list)
    is_wrapped = is_sequence and len(results) == 1 and np.shape(results[0]) == specs[0].shape
    results = list(results) if is_sequence and (len(specs) > 1 or is_wrapped) else [results]
    if len(results) != len(specs):
        raise InvalidValueError(f"{name}: expected forward to return {len(specs)} arrays, got {len(results)}")
    arrays = []
    for result, spec in zip(results, specs):
        array = np.asarray(result)
        if not is_numeric(array.dtype) or not np.can_cast(array.dtype, spec.dtype, "same_kind"):
            got = "None" if result is None else array.dtype
            raise InvalidTypeError(f"{name}: expected forward to return {spec}, got {got}")
        if array.shape != spec.shape:
            raise InvalidValueError(f"{name}: expected forward to return {spec}, got shape {format_shape(array.shape)}")
        arrays.append(array.astype(spec.dtype, copy=False))
        if is_integer(spec.dtype) and not np.array_equal(arrays[-1], array):
            raise InvalidValueError(f"{name}: expected forward to return {spec}, got values that do not fit")
    return arrays


def own_type(name: str) -> str:
    """Passes know ops by their type, so a user's must not pass for one of ours."""
    return f"custom:{name}" if name in REGISTRY else name


def custom_op(
    name: str, forward: Callable[..., Any], infer: Callable[..., Any] | None = None, backward: Backward | None = None
) -> Callable[..., Any]:
    """The function of a new op that runs `forward` on NumPy arrays.

    `infer` gets one `(shape, dtype)` argument for each input, and returns one such pair or a list of them; by default
    there is one output like the first input. `backward(inputs, outputs, output_grads)` is written in ops and returns
    a gradient or None for each input; an absent cotangent is None. Without it, differentiating the op is an error.

    A list of values is one input, and all three functions get a list in its place. Keyword arguments are the op's
    attrs, and all three get them as keywords. An op with no attrs whose functions work on the stack of a list's values
    gets that, as any other op does.

    >>> gammaln = sg.custom_op("gammaln", scipy.special.gammaln, backward=lambda xs, ys, gs: [gs[0] * digamma(xs[0])])
    """
    check_user_name(check_user_name(name) + "_")
    check_callable(
        forward=forward, **{k: f for k, f in {"infer": infer, "backward": backward}.items() if f is not None}
    )

    def definition(lengths: Sequence[int | None]) -> OpDef:
        def infer_types(*specs: Any, **attrs: Any) -> list[Spec]:
            return _output_specs(name, infer, lengths, specs, attrs)[0]

        def compute(*arrays: Any, **attrs: Any) -> list[np.ndarray]:
            specs = infer_types(*arrays, **attrs)
            return _checked_results(name, forward(*_grouped(lengths, arrays), **attrs), specs)

        def gradient(op: Any, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
            if backward is None:
                message = f"{name}: it has no gradient; give custom_op a backward, or put sg.stop_gradient around it"
                raise UnsupportedError(message, context.origin and context.origin.source)
            return _call_backward(name, functools.partial(backward, **op.attrs), lengths, op, cotangents, wanted)

        return OpDef(
            own_type(name), Kind.CALLBACK, infer_types, compute, gradient, has_many_outputs=True, may_fail=True
        )

    @functools.lru_cache(maxsize=64)
    def stacks(lengths: tuple[int | None, ...], types: tuple[Spec | None, ...]) -> bool:
        stack_types = [_stack_type(item) if type(item) is list else item for item in _grouped(lengths, types)]
        return wants_stacks(definition([None] * len(lengths)), stack_types, definition(lengths), types)

    def call(*items: Any, **settings: Any) -> Any:
        inputs, attrs = _Inputs(items), as_attrs(settings)
        if not attrs and inputs.can_stack() and stacks(tuple(inputs.lengths), inputs.types()):
            inputs = _Inputs(items, takes_lists=False)
        outputs = apply(definition(inputs.lengths), inputs.operands, attrs)
        return outputs if _output_specs(name, infer, inputs.lengths, inputs.operands, attrs)[1] else outputs[0]

    function = in_program("custom_op", call)
    function.__name__ = function.__qualname__ = name
    return function


def gradient_as_written(op: Any, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    """The gradient of an op that calls its block."""
    return pull_back(lambda *values: Recompute().inline(op.blocks[0], present(values)), op.operands, cotangents, wanted)


def _with_captures(rule: GradientRule, count: int) -> GradientRule:
    """The rule knows nothing of what the function captured, so that is differentiated as written."""

    def gradient(op: Any, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        grads = list(rule(op, cotangents, wanted[:count])) if any(wanted[:count]) else [None] * count
        if not any(wanted[count:]):
            return grads + [None] * (len(wanted) - count)
        return grads + gradient_as_written(op, cotangents, [False] * count + list(wanted[count:]))[count:]

    return gradient


def _run_with_rule(name: str, body: Callable[..., list[Any]], rule: GradientRule, inputs: list[Any]) -> list[Any]:
    """The function runs on detached inputs, so the graph behind its results leads only to what it captured."""
    count = len(inputs)

    def gradient(op: Any, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        if any(wanted[count:]) and context.is_grad_enabled:
            raise UnsupportedError(f"{name}: for higher orders in eager mode, pass captured Tensors as arguments")
        return [*(rule(op, cotangents, wanted[:count]) if any(wanted[:count]) else [None] * count), *cotangents]

    definition = OpDef(name, Kind.COMPOSITE, body=lambda *xs: xs[count:], gradient=gradient, has_many_outputs=True)
    return definition(*inputs, *body(*map(STOP_GRADIENT, present(inputs))))


def call_as_op(
    name: str, function: Callable[..., Any], backward: Backward | None, items: Sequence[Any],
    define: Callable[[GradientRule], OpDef], attrs: Mapping[str, Any], takes_lists: bool = True,
) -> Any:  # fmt: skip
    """What `function` returns for the items. In a program, that is the result of one op, which `define` defines."""
    inputs, structure = _Inputs(items, takes_lists), None
    lengths, is_absent = inputs.lengths, [operand is None for operand in inputs.operands]

    def body(*values: Any) -> list[Any]:
        nonlocal structure
        given = iter(values)
        result = function(*_grouped(lengths, [None if absent else next(given) for absent in is_absent]))
        leaves, structure = nests.flatten(result)
        if not leaves:
            raise InvalidValueError("expected fn to return at least one value, got none")
        return [as_value(leaf) for leaf in leaves]

    rule = backward and functools.partial(_call_backward, name, backward, lengths)
    if context.block is not None:
        gradient = gradient_as_written if rule is None else _with_captures(rule, len(is_absent))
        outputs = record_call(define(gradient), body, inputs.operands, attrs)
    elif rule is None:
        outputs = body(*present(inputs.operands))
    else:
        outputs = _run_with_rule(name, body, rule, inputs.operands)
    return nests.unflatten(structure, outputs)


def custom_vjp(fn: Callable[..., Any], backward: Backward) -> Callable[..., Any]:
    """`fn`, which is written in ops and so compiles natively, with `backward` as its gradient.

    `backward(inputs, outputs, output_grads)` is written in ops too, and returns a gradient or None for each input.
    An absent cotangent is None. Keyword arguments go to `fn` as they are.

    >>> straight_through = sg.custom_vjp(sg.round, lambda inputs, outputs, grads: [grads[0]])
    """
    check_callable(fn=fn, backward=backward)

    def define(gradient: GradientRule) -> OpDef:
        return dataclasses.replace(CUSTOM_VJP, gradient=gradient)

    def call(*items: Any, **settings: Any) -> Any:
        return call_as_op(
            "custom_vjp", functools.partial(fn, **settings), backward, items, define, {}, takes_lists=False
        )

    return functools.wraps(fn, updated=())(in_program("custom_vjp", call))
