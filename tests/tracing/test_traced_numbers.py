"""Python numbers that only a run knows. Each use gives what Python gives, or an error at the user's line."""

# ruff: noqa: UP031, UP032, SIM210
import collections
import contextlib
import fractions
import functools
import json
import logging
import math
import numbers
import operator

import numpy as np
import pytest

import staticgraph as sg
from tests.support.conversion import count, plain, real

pytestmark = pytest.mark.filterwarnings("error")
SIZES = (1, 2, 3, 5)
Pair = collections.namedtuple("Pair", "a b")


def size(x):
    return x.shape[0]


def flag(x):
    return True if x.sum() > 2 else False


def halvings(n):
    total, i = 0, 0
    while i < n:
        total, i = total + 2**-i, i + 1
    return total


# Each takes an int, a float or a bool, and must work.
ARITHMETIC = [
    lambda n: -n // 2, lambda n: -n % 3, lambda n: 7 % (n + 1), lambda n: n / 3, lambda n: 1 / (n + 1), lambda n: +n,
    lambda n: 2**-n, lambda n: 2**n, lambda n: 1 - 3 ** (n - 2), lambda n: (n + 1) ** -2, lambda n: n**0.5,
    lambda n: n * n * n, lambda n: n + n, lambda n: abs(2 - n), lambda n: round(n / 2), lambda n: round(n, 1),
    lambda n: round(n, ndigits=-1), lambda n: int(n * -0.7), lambda n: float(n), lambda n: bool(n - 1),
    lambda n: divmod(n, 2)[1], lambda n: pow(n, 2), lambda n: max(n, 2), lambda n: min([n, 2.5, 4]),
    lambda n: sum([n, n]), lambda n: halvings(n // 1),
    lambda n: math.sqrt(n), lambda n: math.ceil(n / 2), lambda n: math.floor(-n / 2), lambda n: math.log(n + 1, 2),
    lambda n: math.log2(n + 1), lambda n: math.isclose(n, 2), lambda n: np.sqrt(n * 1.0), lambda n: np.maximum(n, 2),
    lambda n: n * np.int64(3), lambda n: n == np.int64(3), lambda n: n == 1, lambda n: n != 0.3, lambda n: 1 < n <= 3,
    lambda n: not n, lambda n: n and 7, lambda n: n in (1, 3), lambda n: n not in {1, 3}, lambda n: (n, 3) in [(1, 3)],
    lambda n: [n, [n]] == [1, [1]], lambda n: (n, 1) == (1,), lambda n: n == "auto", lambda n: n is None,
    lambda n: isinstance(n, int), lambda n: isinstance(n, numbers.Real), lambda n: type(n) is float,
    lambda n: hasattr(n, "shape"), lambda n: (n > 1) + (n > 2), lambda n: (n > 1) & (n < 5) ^ True,
]  # fmt: skip
ON_INTS = [
    lambda n: n << 2, lambda n: 1 << n, lambda n: n >> 1, lambda n: n & 1, lambda n: n | 4, lambda n: ~(n + 0),
    lambda n: math.factorial(n), lambda n: math.gcd(n, 6), lambda n: pow(3, n, 5), lambda n: np.sqrt(n + 0),
]  # fmt: skip


def convert(function, backend="numpy"):
    return sg.to_static(function, [sg.InputSpec([None], "float64")], backend=backend)


def compare(function, backend="numpy"):
    converted = convert(function, backend)
    for n in SIZES:
        x = sg.ones([n], "float64")
        assert plain(converted(x)) == plain(function(x))
    assert converted.cache_info().misses == 1


@pytest.mark.parametrize("number", [size, count, *(pytest.param(n, marks=pytest.mark.slow) for n in (real, flag))])
@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.slow)])
def test_arithmetic_is_pythons(number, backend):
    uses = ARITHMETIC + ON_INTS * (number is not real)

    def function(x):
        n = number(x)
        return [x[0] * use(n) for use in uses]

    compare(function, backend)


def test_halving_weights_over_a_dynamic_length(backend):
    def function(x):
        total = 0
        for i in range(len(x)):
            total = total + x[i] * 2**-i
        return total

    assert convert(function, backend)(np.ones(4)).item() == 1.875


@pytest.mark.parametrize("number", [size, count])
def test_an_int_takes_the_dtype_of_a_tensor_and_can_index(number):
    def function(x):
        n, ids = number(x), sg.arange(40, dtype="int32")
        return ids + n, n * ids, ids * 2**n, x.astype("float32") / n, ids[n], ids[2**n], ids == n

    compare(function)


@pytest.mark.parametrize("number", [size, real])
def test_a_number_may_turn_complex(number):
    compare(lambda x: x * (number(x) * 1j))


def test_sizes_stay_sizes():
    compare(lambda x: (x[: min(len(x), 2)], sg.ones([max(len(x) // 2, 1), abs(len(x) - 3), int(len(x))])))


def factorial(n):
    product = 1
    for i in range(n * 5):
        product *= i + 1
    return product


@pytest.mark.parametrize("number", [size, count])
@pytest.mark.parametrize(
    "use",
    [
        lambda n: 1 / (n - 5), lambda n: 1 // (n - 5), lambda n: 1.5 % (n - 5), lambda n: (4 - n) ** 0.5,
        lambda n: math.sqrt(4 - n), lambda n: math.log(5 - n), lambda n: 2 ** (4 - n) // 1, lambda n: 10 ** (4 * n) % 7,
        lambda n: 10.0 ** (70 * n), factorial,
    ],
)  # fmt: skip
def test_where_python_raises_or_needs_more_bits_the_run_fails(number, use):
    def function(x):
        return x * use(number(x))

    converted = convert(function)
    assert plain(converted(np.ones(2))) == plain(function(sg.ones([2], "float64")))
    with pytest.raises(sg.Error, match="Python number|by zero"):
        converted(np.ones(5))


class Unconverted:
    """A constructor is watched, but not converted."""

    def __init__(self, use, n):
        self.result = use(n)


def is_one(n):
    return 1 if n == 1 else 0


def is_number(n):
    return isinstance(n, int | float)


def is_fine(shape):
    return shape == shape[:] and shape[0] != "auto"


def suppressed(n):
    with contextlib.suppress(TypeError):
        return [0, 1, 2, 3, 4, 5][n]
    return 0


def caught(n):
    try:
        return n.bit_length()
    except AttributeError:
        return 0


def matched(n):
    match n:
        case 1:
            return 10
    return 0


def matched_by_type(n):
    match n:
        case int() | float():
            return 10
    return 0


REFUSED = [
    lambda n: {1: 5}.get(n, 0), lambda n: {(1, 3): 5}.get((n, 3), 0), lambda n: n in {1: 5}, lambda n: len({n, 1}),
    lambda n: collections.defaultdict(int, {1: 5})[n], lambda n: hash(n), lambda n: functools.cache(lambda k: k)(n),
    lambda n: [1, 2].count(n), lambda n: (1, 2, n).index(n * 1), lambda n: {"a": n} == {"a": 1},
    lambda n: Pair(n, 1) == Pair(1, 1), lambda n: operator.eq(n, 1) is True or [n] < [2], lambda n: n in range(3),
    lambda n: len(str(n)), lambda n: len(f"{n}"), lambda n: len(f"{n:3}"), lambda n: len("%s" % (n,)),
    lambda n: len("%d" % (n,)), lambda n: len("{}".format([n])), lambda n: len(json.dumps(n)), lambda n: len([0] * n),
    lambda n: sorted([n, 2])[0], lambda n: n == fractions.Fraction(1),

    lambda n: np.zeros(n).size, lambda n: np.arange(9)[n], lambda n: sum(i for i in range(n)),
    lambda n: Unconverted(is_one, n).result,
    lambda n: Unconverted(is_number, n).result, suppressed, caught, matched, matched_by_type,
]  # fmt: skip


@pytest.mark.parametrize("number", [size, count, real])
def test_a_use_that_cannot_be_kept_right_is_refused(number):
    for place, use in enumerate(REFUSED):
        try:
            result = convert(lambda x: x * use(number(x)))(np.ones(1))  # noqa: B023
        except sg.Error as error:
            result = error.source.file
        assert (place, result) == (place, __file__)


def test_a_size_may_be_shown(capsys, caplog):
    def function(x):
        print(x.shape, f"{len(x)} rows")
        logging.getLogger("model").warning(f"{x.shape}")
        if x.ndim != 1:
            raise ValueError(f"got {x.shape}")
        return x * Unconverted(is_fine, x.shape).result

    assert convert(function)(np.ones(1)).item() == 1
    assert "rows" in capsys.readouterr().out and caplog.records
    with pytest.raises(ValueError, match="got"):
        sg.to_static(function, [sg.InputSpec([None, 1])])(np.ones((1, 1)))


def test_squeeze_refuses_a_dynamic_size_of_one(backend):
    f = sg.to_static(lambda x: x.squeeze(), [sg.InputSpec([None, 1])], backend=backend)
    assert f(np.ones((3, 1))).shape == (3,)
    with pytest.raises(sg.Error, match="which axes"):
        f(np.ones((1, 1)))


def test_a_number_in_a_program_is_a_variable():
    main = sg.Program()
    with sg.program_guard(main):
        n = sg.to_static(lambda x: count(x) * 2)(sg.data("x", [None]))
    assert sg.Executor("numpy").run(main, {"x": np.ones(3)}, [n]) == [6]
