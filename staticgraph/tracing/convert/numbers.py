"""Python numbers whose value only a run knows: a dynamic size, a loop's counter, a number that a branch set.

An int or bool is a `Dim` or a `TracedInt`, and a float or a complex number is a `RealDim`. Their arithmetic is
Python's: in 64 bits, with an error at run time where Python would raise, or would need more bits.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from staticgraph import ops
from staticgraph.autodiff.custom import custom_op
from staticgraph.errors import InvalidTypeError
from staticgraph.ir import dims, dtypes
from staticgraph.ir.dims import Dim, RealDim
from staticgraph.ir.dtypes import bool_, complex128, float64, int64, is_bool, is_inexact, is_integer
from staticgraph.ir.value import Value
from staticgraph.ops.gathering import REQUIRE
from staticgraph.ops.operands import as_value

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BITWISE = ("and_", "or_", "xor")
_DIVISIONS = ("truediv", "floordiv", "mod")
OPERATORS = ("add", "sub", "mul", *_DIVISIONS, "pow", "lshift", "rshift", *_BITWISE)
_EXACT = 2.0**53  # float64 holds every int below it
_SMALL = 2**31  # a counter that moves by less at each turn does not overflow in a lifetime


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: TracedInt, other: Any) -> Any:
        return operate(name, *((other, self) if is_reflected else (self, other)))

    return method


class TracedInt(Value):
    """A Python int or bool, held by a 0-d Variable, which ops take it for.

    `2 ** n` is a float for a negative `n`. Such a number `may_be_float`, is held in float64, and is checked wherever
    an int is needed.
    """

    __slots__ = ("held", "may_be_float", "shape", "dtype")
    stop_gradient, op = True, None

    def __init__(self, held: Any) -> None:
        self.held, self.may_be_float, self.shape = held, held.dtype is float64, ()
        self.dtype = int64 if self.may_be_float else held.dtype

    @property
    def variable(self) -> Any:
        if not self.may_be_float:
            return self.held
        is_exact = (ops.floor(self.held) == self.held) & (abs(self.held) < _EXACT)
        return ops.cast(_require(self.held, is_exact, "needs a power to be an int below 2**53; write 2.0 for 2"), int64)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # `isinstance` asks; `conversion` refuses that, and the next two, to unconverted code
        return TracedInt

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"<{'bool' if self.dtype is bool_ else 'int'} {self.held.name}>"

    def _refuse(self, *_: Any, **options: Any) -> NoReturn:
        raise InvalidTypeError(
            "to_static: this number is known only at run time; use it in arithmetic, in ops, or in an `if`, "
            "`while` or `range` of a plain function"
        )

    __bool__ = __int__ = __float__ = __index__ = __array__ = _refuse

    def __neg__(self) -> Any:
        return operate("mul", self, -1)

    def __pos__(self) -> Any:
        return operate("add", self, 0)

    def __invert__(self) -> Any:
        return operate("sub", -1, self)

    def __abs__(self) -> Any:
        return absolute(self)


for _name in (*OPERATORS, *COMPARISONS):
    setattr(TracedInt, f"__{_name.rstrip('_')}__", _operator(_name))
    if _name not in COMPARISONS:
        setattr(TracedInt, f"__r{_name.rstrip('_')}__", _operator(_name, is_reflected=True))
        setattr(TracedInt, f"__i{_name.rstrip('_')}__", _operator(_name))


def is_traced_number(item: Any) -> bool:
    return type(item) in (Dim, RealDim, TracedInt)


def is_flag(item: Any) -> bool:
    """Whether it is a Python bool, or stands for one."""
    return type(item) is bool or (type(item) is TracedInt and item.dtype is bool_)


def is_int(item: Any) -> bool:
    """Whether it is a Python int or bool, or stands for one."""
    return issubclass(type(item), int | Dim | TracedInt)


def is_number(item: Any) -> bool:
    return issubclass(type(item), float | complex | RealDim) or is_int(item)


def is_complex(item: Any) -> bool:
    return issubclass(type(item), complex) or (type(item) is RealDim and item.is_complex)


def python_type(item: Any) -> type:
    return bool if is_flag(item) else int if is_int(item) else complex if is_complex(item) else float


def holding_dtype(*numbers: Any) -> np.dtype:
    """The one in which Python's arithmetic on them is done."""
    return int64 if all(map(is_surely_int, numbers)) else complex128 if any(map(is_complex, numbers)) else float64


def number_of(variable: Any) -> Any:
    """The Python number that a 0-d Variable of bool, int64, float64 or complex128 stands for."""
    return RealDim("assign", variable) if is_inexact(variable.dtype) else TracedInt(variable)


def value_of(number: Any, dtype: np.dtype) -> Any:
    if type(number) is TracedInt:
        number = number.held if is_inexact(dtype) else number.variable
    if is_complex(number) and not dtypes.is_complex(dtype):
        raise InvalidTypeError("to_static: expected a real number here, got a complex one")
    return as_value(number, dtype)


def plain_value(item: Any) -> Any:
    """The Variable for a traced number, in 64 bits. Any other Value as it is."""
    if type(item) is TracedInt:
        return item.held
    return as_value(item, holding_dtype(item) if type(item) is RealDim else None)


def as_python(item: Any) -> Any:
    return item.item() if issubclass(type(item), np.number | np.bool_) else item


def are_numbers(*items: Any) -> bool:
    """Whether all are numbers, and at least one is traced."""
    return any(map(is_traced_number, items)) and all(is_number(as_python(item)) for item in items)


def operate(name: str, a: Any, b: Any) -> Any:
    """`operator.<name>(a, b)`, where one of them is a traced number."""
    if not are_numbers(a, b):
        return _with_other(name, a, b)
    a, b = as_python(a), as_python(b)
    if is_complex(a) or is_complex(b):
        return _complex_result(name, a, b)
    if name in COMPARISONS:
        if type(a) is Dim is type(b) and a == b:
            return getattr(operator, name)(0, 0)
        dtype = holding_dtype(a, b)
        return TracedInt(getattr(operator, name)(value_of(a, dtype), value_of(b, dtype)))
    if name in _BITWISE and is_flag(a) and is_flag(b):
        return TracedInt(getattr(operator, name)(value_of(a, bool_), value_of(b, bool_)))
    if name in ("lshift", "rshift") and is_int(a) and type(b) is int and 0 <= b < 63:
        return operate("mul" if name == "lshift" else "floordiv", a, 2**b)
    if name in (*_BITWISE, "lshift", "rshift"):
        return at_run_time(getattr(operator, name), a, b)
    is_negative_power = name == "pow" and type(b) is int and b < 0
    if name == "truediv" or is_negative_power or not (is_int(a) and is_int(b)):
        return number_of(_float_result(name, a, b))
    if TracedInt not in (type(a), type(b)) and (name != "pow" or type(b) is int):
        return getattr(operator, name)(a, b)  # a Dim, which can still be a size
    return _int_result(name, a, b)


def is_surely_int(number: Any) -> bool:
    return is_int(number) and not (type(number) is TracedInt and number.may_be_float)


def beside(item: Any, value: Any) -> Any:
    """Beside a Value, a Python int takes that one's dtype."""
    if type(item) is TracedInt or (type(item) is Dim and is_integer(value.dtype)):
        return plain_value(item) if is_bool(value.dtype) else value_of(item, value.dtype)
    return item


def _with_other(name: str, a: Any, b: Any) -> Any:
    number, other = (a, b) if type(a) is TracedInt else (b, a)
    if isinstance(other, Value | np.ndarray):
        other = as_value(other)
        return getattr(operator, name)(*((beside(a, other), other) if number is a else (other, beside(b, other))))
    return NotImplemented if name not in COMPARISONS or not hasattr(type(other), "__float__") else number._refuse()


def _require(result: Any, holds: Any, problem: str) -> Any:
    return REQUIRE(result, holds, message=f"to_static: arithmetic on a Python number {problem}")


def _divisor(b: Any, dtype: np.dtype) -> Any:
    value = value_of(b, dtype)
    return value if not is_traced_number(b) and b != 0 else _require(value, value != 0, "divides by zero")


def _finite_if(result: Any, *operands: Any) -> Any:
    """Python raises where finite floats give inf or NaN in anything but +, -, * and /."""
    holds = functools.reduce(operator.or_, [~ops.isfinite(operand) for operand in operands], ops.isfinite(result))
    return _require(result, holds, "has no finite real result")


def _float_result(name: str, a: Any, b: Any) -> Any:
    x, y = value_of(a, float64), _divisor(b, float64) if name in _DIVISIONS else value_of(b, float64)
    result = getattr(operator, name)(x, y)
    return _finite_if(result, x, y) if name == "pow" else result


def _complex_result(name: str, a: Any, b: Any) -> Any:
    getattr(operator, name)(1j, 1j)  # Python's own TypeError, if it has no such operation
    y = _divisor(b, complex128) if name == "truediv" else value_of(b, complex128)
    return number_of(getattr(operator, name)(value_of(a, complex128), y))


def _int_result(name: str, a: Any, b: Any) -> TracedInt:
    if name in _DIVISIONS:
        return TracedInt(getattr(operator, name)(value_of(a, int64), _divisor(b, int64)))
    if not (is_surely_int(a) and is_surely_int(b)):
        return TracedInt(_float_result(name, a, b))
    x, y = value_of(a, int64), value_of(b, int64)
    if name in ("add", "sub") and any(type(n) is int and abs(n) < _SMALL for n in (a, b)):
        return TracedInt(getattr(operator, name)(x, y))
    real = _float_result(name, a, b)
    if name == "pow" and type(b) is not int:
        exact = ops.cast(x ** ops.maximum(y, 0), float64)
        return TracedInt(ops.where((y >= 0) & (abs(real) < _EXACT), exact, real))
    return TracedInt(_require(getattr(operator, name)(x, y), abs(real) < 2.0**63, "does not fit int64; use a float"))


def at_run_time(function: Callable[..., Any], *numbers: Any) -> Any:
    """What has no op that is exactly Python's is left to Python itself, at each run."""
    kinds = [python_type(number) for number in numbers]
    samples = [kind(1) if is_traced_number(number) else number for number, kind in zip(numbers, kinds)]
    try:
        result = type(function(*samples))
    except (ValueError, ArithmeticError):
        result = float
    if result not in (bool, int, float, complex):
        raise InvalidTypeError(f"to_static: {function.__name__} cannot take a number that only a run knows")
    call = custom_op(function.__name__, lambda *arrays: function(*(x.item() for x in arrays)), lambda *_: ((), result))
    return number_of(call(*(ops.stop_gradient(value_of(n, np.dtype(kind))) for n, kind in zip(numbers, kinds))))


def absolute(number: Any) -> Any:
    if type(number) is Dim:
        return dims.maximum(number, -number)
    return number_of(abs(value_of(number, holding_dtype(number))))


def _extreme(name: str, of_dims: Callable[..., Any], *numbers: Any) -> Any:
    def pick(a: Any, b: Any) -> Any:
        if all(type(number) in (int, Dim) for number in (a, b)):
            return of_dims(a, b)
        x, y = (value_of(number, holding_dtype(a, b)) for number in (a, b))
        return number_of(ops.where(getattr(operator, name)(y, x), y, x))

    return functools.reduce(pick, numbers)


def _to_int(rounding: Callable[[Any], Any], number: Any) -> Any:
    if is_surely_int(number):
        return operate("add", number, 0)
    value = rounding(value_of(number, float64))
    return TracedInt(ops.cast(_require(value, abs(value) < 2.0**63, "does not fit int64"), int64))


def _truncate(value: Any) -> Any:
    return ops.where(value < 0, ops.ceil(value), ops.floor(value))


def _round(number: Any, digits: Any = None) -> Any:
    return _to_int(ops.round, number) if digits is None else at_run_time(round, number, digits)


def _of_math(function: Any, op: Callable[[Any], Any], *numbers: Any) -> Any:
    if len(numbers) != 1:
        return at_run_time(function, *numbers)
    value = value_of(numbers[0], float64)
    return number_of(_finite_if(op(value), value))


def _of_numpy(ufunc: np.ufunc, *numbers: Any) -> Any:
    with np.errstate(all="ignore"):
        sample = ufunc(*(python_type(number)(1) for number in numbers))
    dtype = holding_dtype(*numbers, sample.item())
    return number_of(ufunc(*(value_of(number, dtype) for number in numbers)))


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    abs: absolute,
    bool: lambda number: TracedInt(value_of(number, holding_dtype(number, 0.0)) != 0),
    complex: lambda real, imag=0: operate("add", real, imag * 1j),
    divmod: lambda a, b: (operate("floordiv", a, b), operate("mod", a, b)),
    float: lambda number: number_of(value_of(number, float64)),
    int: functools.partial(_to_int, _truncate),
    max: functools.partial(_extreme, "gt", dims.maximum),
    min: functools.partial(_extreme, "lt", dims.minimum),
    pow: lambda *numbers: operate("pow", *numbers) if len(numbers) == 2 else at_run_time(pow, *numbers),
    round: _round,
    math.ceil: functools.partial(_to_int, ops.ceil),
    math.floor: functools.partial(_to_int, ops.floor),
    math.trunc: functools.partial(_to_int, _truncate),
    **{
        getattr(math, name): functools.partial(_of_math, getattr(math, name), getattr(ops, name))
        for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")
    },
}


def for_traced_numbers(function: Any) -> Callable[..., Any] | None:
    """What takes the place of a function of numbers when one of them is traced, or None for any other function."""
    if type(function) is np.ufunc:
        return functools.partial(_of_numpy, function) if function.nout == 1 else None
    if type(function) not in (type(abs), type):
        return None
    is_math = function.__module__ in ("math", "math.integer", "cmath")  # Python 3.15 moved the functions of ints
    return _FUNCTIONS.get(function) or (functools.partial(at_run_time, function) if is_math else None)
