"""Random numbers, as a pure hash of the run's key, the op's stream, the loop iteration and the element.

So both back ends agree, and sharing or recomputing a random op is safe.
"""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from staticgraph.ir.context import context
from staticgraph.ir.dims import Shape, as_shape, check_shape
from staticgraph.ir.dtypes import (
    INT,
    as_dtype,
    float32,
    get_default_dtype,
    int64,
    is_complex,
    is_float,
    is_integer,
    real_dtype,
)
from staticgraph.ir.seeds import chosen_seed
from staticgraph.ir.value import DTypeLike, ShapeLike, Spec, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.complex_numbers import COMPLEX
from staticgraph.ops.creation import IOTA
from staticgraph.ops.elementwise import BITWISE_AND
from staticgraph.ops.gathering import REQUIRE
from staticgraph.ops.inference import expect
from staticgraph.ops.maths import cos, log, sqrt
from staticgraph.ops.operands import as_value, result_dtype
from staticgraph.ops.pointwise import piecewise_constant
from staticgraph.ops.registry import (
    composite,
    source,
)
from staticgraph.ops.views import spread, with_shape

__all__ = ["normal", "randint", "uniform"]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def threefry(key: Any, counter: Any) -> np.ndarray:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011) on pairs of words packed into int64, low word first."""

    def words(packed: Any) -> list[np.ndarray]:
        return [(np.asarray(packed, int64) >> shift).astype("uint32") for shift in (0, 32)]

    with np.errstate(over="ignore"):
        schedule = words(key)
        schedule.append(schedule[0] ^ schedule[1] ^ np.uint32(0x1BD11BDA))
        x, y = (word + k for word, k in zip(words(counter), schedule))
        for group in range(1, 6):
            for turn in _ROTATIONS[(group - 1) % 2]:
                x = x + y
                y = ((y << turn) | (y >> (32 - turn))) ^ x
            x, y = x + schedule[group % 3], y + schedule[(group + 1) % 3] + np.uint32(group)
    return np.asarray(x.astype(int64) | (y.astype(int64) << 32))


THREEFRY = piecewise_constant("threefry", 2, INT, threefry)
# Fresh at each successful run. `stream` tells one random op of a program from another.
RANDOM_KEY = source("random_key", infer=lambda stream: Spec((), int64))


def next_key() -> Value:
    """A key that no other op, run or loop iteration has."""
    block = context.block
    if block is None:
        return RANDOM_KEY(stream=0)
    program = block.program
    chosen_seed(program)
    stream = program.name_counts["<random>"] = program.name_counts.get("<random>", 0) + 1
    key = RANDOM_KEY(stream=stream)
    while block is not None:
        if block.is_loop:
            key = THREEFRY(key, block.inputs[0])
        block = block.parent
    return key


def random_bits(key: Value, shape: Shape, count: int) -> Value:
    """Integers in [0, 2**count), for a count up to 63."""
    bits = THREEFRY(key, with_shape(IOTA(size=math.prod(check_shape(shape))), shape))
    return BITWISE_AND(bits, as_value(2**count - 1))


def unit_interval(key: Value, shape: Shape, dtype: np.dtype) -> Value:
    """Floats in [0, 1), each exactly representable."""
    count = np.finfo(dtype).nmant + 1
    bits = random_bits(key, shape, count)
    return as_value(bits.astype("int32") if dtype is float32 else bits, dtype) * 2.0**-count


@composite("uniform")
def _UNIFORM(key: Value, low: Value, high: Value, shape: Shape) -> Value:
    return spread(low + unit_interval(key, shape, low.dtype) * (high - low), shape)


@composite("normal")
def _NORMAL(key: Value, mean: Value, std: Value, shape: Shape) -> Value:
    radius, angle = (unit_interval(THREEFRY(key, as_value(-i)), shape, mean.dtype) for i in (1, 2))
    return spread(mean + std * (sqrt(-2 * log(1 - radius)) * cos(2 * math.pi * angle)), shape)


@composite("randint")
def _RANDINT(key: Value, low: Value, high: Value, shape: Shape) -> Value:
    return spread(low + random_bits(key, shape, 63) % (high - low), shape)


def float_arguments(dtype: Any, *items: Any) -> list[Any]:
    if dtype is None:
        given = result_dtype(*(item for item in items if not np.isscalar(item)))
        dtype = given if is_float(given) else get_default_dtype()
    expect(is_float(as_dtype(dtype)), "a float dtype", dtype)
    return [as_value(item, as_dtype(dtype)) for item in items]


@public
def uniform(shape: ShapeLike, low: ValueLike = 0, high: ValueLike = 1, dtype: DTypeLike | None = None) -> Value:
    """Draws from [low, high), afresh at each run. As in NumPy, rounding can reach `high` unless the range is [0, 1).

    With a complex dtype, each part is such a draw.

    >>> points = sg.uniform([128, 2], -1, 1)
    """
    if dtype is not None and is_complex(chosen := as_dtype(dtype)):
        return COMPLEX(*(uniform(shape, low, high, real_dtype(chosen)) for _ in range(2)))
    return _UNIFORM(next_key(), *float_arguments(dtype, low, high), shape=as_shape(shape))


@public
def normal(shape: ShapeLike, mean: ValueLike = 0, std: ValueLike = 1, dtype: DTypeLike | None = None) -> Value:
    """Gaussian draws, afresh at each run. With a complex dtype, each part has half of the variance.

    >>> noise = sg.normal(x.shape, std=0.1)
    """
    expect(not isinstance(std, numbers.Real) or float(std) >= 0, "a std of at least 0", std)
    if dtype is not None and is_complex(chosen := as_dtype(dtype)):
        parts = (normal(shape, 0, std, real_dtype(chosen)) * math.sqrt(0.5) for _ in range(2))
        return spread(as_value(mean, chosen) + COMPLEX(*parts), as_shape(shape))
    return _NORMAL(next_key(), *float_arguments(dtype, mean, std), shape=as_shape(shape))


@public
def randint(low: ValueLike, high: ValueLike, shape: ShapeLike, dtype: DTypeLike = "int64") -> Value:
    """Integers from [low, high), afresh at each run.

    >>> rows = sg.randint(0, x.shape[0], [32])
    """
    dtype = as_dtype(dtype)
    expect(is_integer(dtype) and is_integer(result_dtype(low, high)), "int bounds and an int dtype", low, high, dtype)
    fixed = [int(bound) for bound in (low, high) if isinstance(bound, int | np.integer)]
    is_fixed = len(fixed) == 2
    limits, wanted = np.iinfo(dtype), f"low < high, both within {dtype} and less than 2**63 apart"
    if is_fixed:
        fits = limits.min <= fixed[0] < fixed[1] <= limits.max + 1 and fixed[1] - fixed[0] < 2**63
        expect(fits, wanted, low, high)
    key, first, end = next_key(), as_value(low, int64), as_value(high, int64)
    draws = _RANDINT(key, first, end, shape=as_shape(shape))
    if not is_fixed:
        holds = (first < end) & (first >= limits.min) & (end - 1 <= limits.max) & (end - first > 0)
        draws = REQUIRE(draws, spread(holds, draws.shape), message=f"expected {wanted}")
    return as_value(draws, dtype)
