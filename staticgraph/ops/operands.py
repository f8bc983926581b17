"""From what users pass (numbers, arrays, dims, axes) to what ops take."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import Any, overload

import numpy as np

import staticgraph as sg
from staticgraph.errors import InvalidAxisError, InvalidTypeError, InvalidValueError, TooLargeError, warn
from staticgraph.ir.context import context
from staticgraph.ir.dims import RealDim, Symbolic, is_plain_size
from staticgraph.ir.dtypes import (
    DTYPES,
    REAL,
    Category,
    as_dtype,
    bool_,
    category_of,
    common_dtype,
    complex64,
    complex128,
    complex_dtype,
    float32,
    float64,
    get_default_dtype,
    holder_of,
    int64,
    is_complex,
    is_float,
    is_inexact,
    is_integer,
    is_numeric,
    real_dtype,
    widest,
)
from staticgraph.ir.graph import Op, Variable
from staticgraph.ir.value import DTypeLike, Spec, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.axes import POINTWISE
from staticgraph.ops.inference import expect
from staticgraph.ops.registry import (
    EVERY,
    MIRRORS,
    PASSES_ON,
    Finiteness,
    Kind,
    define,
    one_per_output,
    per_input,
    source,
)

__all__ = ["cast", "constant"]


def _infer_constant(value: np.ndarray) -> Spec:
    expect(type(value) is np.ndarray and value.dtype in DTYPES, "an array of a supported dtype", type(value).__name__)
    return Spec(value.shape, as_dtype(value.dtype))


def _infer_dim_value(dim: Any) -> Spec:
    expect(is_plain_size(dim), "a size", dim)
    return Spec((), int64)


def _infer_cast(x: Spec, dtype: np.dtype) -> Spec:
    expect(isinstance(dtype, np.dtype), "a dtype", dtype)
    if is_complex(x.dtype) and category_of(dtype) in REAL:
        raise _not_real(x)
    return Spec(x.shape, as_dtype(dtype))


def _not_real(got: object) -> InvalidTypeError:
    return InvalidTypeError(f"expected real numbers, got {got}; take sg.real or sg.abs of complex ones")


def _cast_gradient(g: Value, out: Value, x: Value, dtype: np.dtype) -> Value:
    return CAST(g.real if is_complex(dtype) and not is_complex(x.dtype) else g, dtype=x.dtype)


def _compute_cast(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if not is_float(x.dtype) or not is_integer(dtype):
        return x.astype(dtype)
    # NumPy leaves out-of-range values to the processor; both back ends saturate, and NaN gives 0.
    limits, bound = np.iinfo(dtype), 2.0 ** (8 * dtype.itemsize - 1)
    inside = np.where(np.abs(x) < bound, x, 0).astype(dtype)
    return np.where(x >= bound, dtype.type(limits.max), np.where(x <= -bound, dtype.type(limits.min), inside))


def _constant_finiteness(op: Op) -> Finiteness:
    return Finiteness(keeps_finite=bool(np.isfinite(op.attrs["value"]).all()))


def _cast_finiteness(op: Op) -> Finiteness:
    old, new = op.operands[0].dtype, op.outputs[0].dtype
    return PASSES_ON if is_inexact(old) and real_dtype(old).itemsize > real_dtype(new).itemsize else MIRRORS


CONSTANT = source(
    "constant", infer=_infer_constant, compute=lambda value: value, finiteness=_constant_finiteness, stops_gradient=True
)
DIM_VALUE = source("dim_value", infer=_infer_dim_value, compute=lambda dim: np.array(dim, int64))
CAST = define(
    "cast", Kind.POINTWISE, infer=_infer_cast, compute=_compute_cast, axes=POINTWISE, flops=one_per_output,
    gradient=per_input(_cast_gradient), finiteness=_cast_finiteness,
    linear_in=(EVERY,),
)  # fmt: skip


def has_masked_elements(value: Any) -> bool:
    """Whether it is, or a list holds, a `numpy.ma` array that hides something. Converting it would show that."""
    if isinstance(value, list | tuple):
        return not set(map(type, value)) <= {int, float} and any(map(has_masked_elements, value))
    return type(value) is not np.ndarray and isinstance(value, np.ndarray) and bool(np.ma.is_masked(value))


def to_array(value: Any, dtype: np.dtype | None = None) -> np.ndarray:
    """A read-only copy in a dtype of the table. Python floats get the default float; arrays keep their dtype."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InvalidValueError(f"expected a rectangular array of numbers: {error}") from None
    if has_masked_elements(value):
        raise InvalidValueError("expected an array with no masked elements; fill them first")
    if not is_numeric(array.dtype):
        if isinstance(value, int) and dtype is not None and is_inexact(dtype):
            return to_array(float(value), dtype)
        if isinstance(value, int):
            raise TooLargeError(f"{value} does not fit {dtype or int64}")
        raise InvalidTypeError(f"expected a Variable, a Tensor, a number or an array of numbers, got {value!r:.80}")
    dtype = dtype or _natural_dtype(value, array)
    if array.dtype == dtype:
        converted = np.array(array, dtype, order="C")
    elif is_complex(array.dtype) and category_of(dtype) in REAL:
        raise _not_real(f"{value!r:.80}")
    else:
        with np.errstate(all="ignore"):
            converted = np.array(array, dtype, order="C")
        if is_integer(dtype) and not np.array_equal(converted, np.trunc(array) if is_float(array.dtype) else array):
            raise TooLargeError(f"{value!r:.80} does not fit {dtype}")
    converted.flags.writeable = False
    return converted


def _natural_dtype(value: Any, array: np.ndarray) -> np.dtype:
    is_python = not hasattr(value, "dtype") and not (isinstance(value, list | tuple) and _holds_array(value))
    if is_python and is_inexact(array.dtype):
        return complex_dtype(get_default_dtype()) if is_complex(array.dtype) else get_default_dtype()
    return holder_of(array.dtype)


def _holds(items: Any, kinds: tuple[type, ...]) -> bool:
    """Whether a list has one of these, at any depth."""
    return any(_holds(part, kinds) if isinstance(part, list | tuple) else isinstance(part, kinds) for part in items)


def _holds_array(items: Any) -> bool:
    return len(items) > 0 and isinstance(items[0], np.ndarray)


def given(value: Value, is_given: bool = True) -> Value:
    value.is_given = is_given
    return value


_KEEPING_DIGITS = "call sg.set_default_dtype('float64') first, or sg.cast it if that is meant"


def _warn_of_lost_digits(items: Iterable[Any]) -> None:
    """For items that meet in double precision: was one of them computed, or rounded by default, in single?"""
    for item in items:
        if isinstance(item, list | tuple):
            _warn_of_lost_digits(item)
        elif isinstance(item, Value) and item.dtype in (float32, complex64) and not item.is_given:
            warn(f"a value of {item.dtype}, with 7 good digits, meets one of double precision; {_KEEPING_DIGITS}")


def as_part_of(whole: Value, item: Any) -> Value:
    """`item` in the dtype of the value that it is written into."""
    if isinstance(item, Value) and real_dtype(item.dtype) is float64 and real_dtype(whole.dtype) is float32:
        warn(f"a value of double precision is written into one of {whole.dtype}; {_KEEPING_DIGITS}")
    return as_value(item, whole.dtype)


@public
def constant(value: ValueLike, dtype: DTypeLike | None = None) -> Value:
    """A copy of `value`. An array keeps its dtype; Python floats get the default float and ints int64.

    >>> third = sg.constant(1 / 3, "float64")
    """
    dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(value, Symbolic | RealDim):
        return as_value(value, dtype)
    return given(CONSTANT(value=to_array(value, dtype)), dtype is not None or hasattr(value, "dtype"))


@public
def cast(x: ValueLike, dtype: DTypeLike) -> Value:
    """`x` in another dtype. Floats become ints by truncation, saturating, with NaN as 0.

    >>> accuracy = sg.cast(logits.argmax(-1) == labels, "float32").mean()
    """
    dtype = as_dtype(dtype)
    is_python = isinstance(x, float | complex | RealDim | list | tuple) and is_inexact(result_dtype(x))
    x = as_value(x, widest(result_dtype(x)) if is_python else None)  # so it is rounded only once
    return given(CAST(x, dtype=dtype))


@overload
def as_value(item: Variable, dtype: np.dtype | None = None) -> Variable: ...
@overload
def as_value(item: ValueLike, dtype: np.dtype | None = None) -> Value: ...
def as_value(item: ValueLike, dtype: np.dtype | None = None) -> Value:
    """`item` as a Variable or Tensor, of `dtype` if one is given."""
    if isinstance(item, Value):
        return item if dtype is None or item.dtype is dtype else CAST(item, dtype=dtype)
    if isinstance(item, Symbolic):
        return as_value(DIM_VALUE(dim=item), dtype)
    if isinstance(item, RealDim):
        function = getattr(sg, item.function)
        arguments = [as_value(a, common_dtype(result_dtype(a), float64)) for a in item.arguments]
        return as_value(function(*arguments), result_dtype(item) if dtype is None else dtype)
    if isinstance(item, list | tuple) and _holds(item, (Value, Symbolic, RealDim)):
        is_wide = dtype is not None and real_dtype(dtype) is float64
        parts = [as_value(part, dtype) for part in item] if is_wide else item  # so no number is rounded
        return as_value(sg.stack(parts), dtype)
    block = context.block
    if block is None or context.rewrite is not None or not isinstance(item, int | float):
        return CONSTANT(value=to_array(item, dtype))
    key = (type(item), repr(item), dtype or get_default_dtype().name)
    scalar = block.shared.get(key)
    if scalar is None or block.vars.get(scalar.name) is not scalar:
        scalar = block.shared[key] = CONSTANT(value=to_array(item, dtype))
    return scalar


def result_dtype(*items: Any) -> np.dtype:
    """The dtype that the items share in arithmetic. Numbers, dims and float arrays follow the Value beside them."""
    of_values: list[np.dtype] = []
    of_arrays: list[np.dtype] = []
    of_numbers: list[np.dtype] = [bool_]
    for item in items:
        if isinstance(item, Value):
            of_values.append(item.dtype)
        elif isinstance(item, list | tuple):
            has_values = _holds(item, (Value,))
            if has_values or any(isinstance(part, Symbolic | RealDim | list | tuple) for part in item):
                (of_values if has_values else of_numbers).append(result_dtype(*item))
            else:
                (of_arrays if _holds_array(item) else of_numbers).append(as_dtype(to_array(item).dtype))
        elif type(item) in (bool, int) or isinstance(item, Symbolic):
            of_numbers.append(bool_ if type(item) is bool else int64)
        elif type(item) is complex or (type(item) is RealDim and item.is_complex):
            of_numbers.append(complex_dtype(get_default_dtype()))
        elif type(item) in (float, RealDim):
            of_numbers.append(get_default_dtype())
        elif item is not None:
            of_arrays.append(as_dtype(to_array(item).dtype))
    dtype = functools.reduce(common_dtype, of_values, bool_)
    if is_inexact(dtype):
        of_numbers += of_arrays
    else:
        dtype = functools.reduce(common_dtype, of_arrays, dtype)
    weak = functools.reduce(common_dtype, of_numbers)
    if is_inexact(dtype):
        return complex_dtype(dtype) if is_complex(weak) else dtype
    return weak if category_of(weak).value > category_of(dtype).value else dtype


def promote(
    *required: Any, optional: tuple[Any, ...] = (), floating: bool = False, or_complex: bool = False
) -> list[Any]:
    """All the items as Values of one dtype. An optional None stays None.

    With `floating` that is a float dtype, and complex items are refused unless `or_complex` is set too.
    """
    first, items = required[0], required + optional
    if isinstance(first, Value) and (is_float(first.dtype) or not floating):
        for item in items:  # the usual case, which eager mode meets at every op
            if not isinstance(item, Value) or item.dtype is not first.dtype:
                break
        else:
            return list(items)
    if isinstance(first, Value) and is_float(first.dtype):
        dtype = first.dtype
        for item in items:
            if isinstance(item, Value):
                dtype = common_dtype(dtype, item.dtype)
            elif type(item) is np.ndarray:
                dtype = complex_dtype(dtype) if is_complex(item.dtype) else dtype
            elif type(item) not in (int, float):
                dtype = common_dtype(dtype, result_dtype(first, item))
    else:
        dtype = result_dtype(*items)
    if floating and not is_float(dtype):
        if is_complex(dtype) and not or_complex:
            raise _not_real(dtype)
        dtype = dtype if is_complex(dtype) else get_default_dtype()
    if (dtype is float64 or dtype is complex128) and context.origin is None and not context.is_trial:
        _warn_of_lost_digits(items)
    values = [as_value(item, dtype) for item in required]
    return values + [None if item is None else as_value(item, dtype) for item in optional] if optional else values


def promote_list(items: Any) -> list[Value]:
    """`promote` of an argument that lists one or more values."""
    if not isinstance(items, Iterable):
        raise InvalidTypeError(f"expected a list of values, got {items!r:.80}")
    items = list(items)
    expect(items, "at least one value", "none")
    return promote(*items)


def as_float(item: ValueLike) -> Value:
    return promote(item, floating=True)[0]


def as_inexact(item: ValueLike) -> Value:
    return promote(item, floating=True, or_complex=True)[0]


def as_int(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidTypeError(f"expected an int for {what}, got {value!r}") from None


def as_real(value: Any, what: str) -> float:
    """A setting such as `eps`, which is fixed when the op is recorded."""
    if not isinstance(value, int | float | np.integer | np.floating):
        raise InvalidTypeError(f"expected a number for {what}, got {value!r}")
    return float(value)


def as_choice(value: Any, choices: tuple[str, ...], what: str) -> str:
    if not (isinstance(value, str) and value in choices):
        expect(False, f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r} for {what}", repr(value))
    return value


def as_axis(axis: Any, ndim: int) -> int:
    """An axis in [0, ndim)."""
    index = as_int(axis, "an axis")
    if not -ndim <= index < ndim:
        raise InvalidAxisError(f"expected an axis of a value with {ndim} axes, got axis {index}")
    return index % ndim


def as_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """Distinct axes in the order given, from None (all), an int or a sequence."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple([as_axis(a, ndim) for a in (axis if isinstance(axis, tuple | list | range) else [axis])])
    expect(len(set(axes)) == len(axes), "distinct axes", axis)
    return axes


def check_axes(axes: Any, ndim: int) -> None:
    """For `infer`: the attr is what `as_axes` makes."""
    expect(
        type(axes) is tuple and all(type(a) is int for a in axes) and as_axes(axes, ndim) == axes,
        "a tuple of axes",
        axes,
    )


def check_dtypes(accepts: Category, *specs: Any) -> np.dtype:
    """For `infer`: the one dtype of the operands, which is of a category that the op `accepts`."""
    dtype = specs[0].dtype
    if category_of(dtype) not in accepts or any(spec.dtype is not dtype for spec in specs):
        got = " and ".join(str(spec.dtype) for spec in specs)
        raise InvalidTypeError(f"expected operands of one {accepts} dtype, got {got}")
    return dtype
