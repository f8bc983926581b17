"""How far rounding can move each element of a result, by Monte Carlo arithmetic (Parker, 1997).

The reference is run again with each inexact op's result moved by about the error that an implementation may make.
Cancellation, ill-conditioning and flipped comparisons then show in just the elements that they affect.
"""

import math
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import numpy as np

from staticgraph.executor.interpreter import Interpreter, compute
from staticgraph.ir.dtypes import is_complex, is_float, is_inexact
from staticgraph.ops.registry import Kind
from tools.fuzz import convolution

_ARITHMETIC = {"add", "subtract", "multiply", "divide", "sqrt"}
_FUNCTIONS = {
    *"exp expm1 log log1p log2 power erf sigmoid softplus".split(),
    *"sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh".split(),
    *"arcsinh arccosh arctanh log10 hypot erfc erfinv ndtr log_ndtr inverse_mills lgamma polygamma".split(),
}
_ULPS = {**dict.fromkeys(_ARITHMETIC, 1), **dict.fromkeys(_FUNCTIONS, 4), "bessel_i": 16}
_SUMS = {"sum", "cumsum", "matmul", "scatter", *convolution.OPS}
_PRODUCTS = {"prod", "cumprod"}
_ANY_ZERO = _SUMS - {"cumsum"} | {"max", "min", "maximum", "minimum"}  # whose zeros may have either sign
_SCALING_FIRST = {"ndtr", "log_ndtr", "inverse_mills"}  # SciPy rounds x / sqrt(2), which a tail magnifies
_CANCELLING_BELOW_ZERO = {"lgamma", "polygamma"}  # where docs/accuracy.md counts a result below 4 in the ULP of 4
_SATURATING = {"tanh", "sigmoid", "erf"}  # which may reach 1 a little early, and never pass it
_MAX_FLOAT32_TERMS = 256  # a longer sum must not lose more than one of this length
_SVD_ULPS = 8  # the reference's own error: LAPACK stops iterating with a residual of tens of epsilons
_MAX_SAMPLES = 61
_MARGIN = 2  # on the largest deviation seen
_CLOSE_ULPS = 4
_NOISE = np.random.default_rng(0).uniform(-2, 2, 1 << 18).astype("float32")


def _is_short(x):
    """Whether it has so few digits that sums and products of such numbers are exact."""
    return (x * 8 == np.rint(x * 8)) & (np.abs(x) < 2**17)


def _are_short(*arrays):
    """Whether all their elements are. A look at the first few mostly settles it."""
    return all(_is_short(x.flat[:8]).all() for x in arrays) and all(_is_short(x).all() for x in arrays)


def _error_bound(op, operands, result):
    """In units of the dtype's epsilon, for each element."""
    if op.type in _ULPS:
        bound = _ULPS[op.type] * np.abs(result)
        if op.type in _CANCELLING_BELOW_ZERO and op.attrs.get("order", 0) % 2 == 0:
            bound = np.where(operands[0] < 0, np.maximum(bound, 4), bound)
        if op.type in _ARITHMETIC and (is_exact := _is_short(result)).any():
            for operand in operands:
                is_exact = is_exact & _is_short(operand)
            bound = np.where(is_exact, 0, bound)
        return bound
    terms = operands[0].shape[op.attrs["axis"]] if op.type.startswith("cum") else operands[0].size / result.size
    if op.type in _PRODUCTS:
        return math.sqrt(terms) * np.abs(result)
    if op.type == "scatter" and not op.attrs["accumulate"]:
        return 0
    if op.type in ("matmul", "scatter"):
        terms = operands[0].shape[-1] if op.type == "matmul" else 1 + operands[1].size / result.size
    elif op.type in convolution.OPS:
        terms = convolution.term_count(op, operands, result)
    (total,) = compute(op, [np.abs(x) if is_float(x.dtype) else x for x in operands])
    if _are_short(result, *operands, total):
        return 0
    # Any order of summing is right. The partial sums' errors add like a random walk, but equal terms round alike:
    # up to terms / 4 in all, which the noise's range and the margin make of terms / 16.
    in_a_row = min(terms, _MAX_FLOAT32_TERMS) if op.type == "sum" and result.dtype == "float32" else terms
    return total + max(math.sqrt(terms) / 2, in_a_row / 16) * np.abs(result)


def _complex_error_bound(op, operands, result):
    """Each part's error is relative to the modulus."""
    if op.type in _SUMS:
        return _error_bound(op, [np.abs(x) if is_inexact(x.dtype) else x for x in operands], np.abs(result))
    return 2 * _ULPS.get(op.type, 0) * np.abs(result)


def _may_overflow(op, operands):
    """Where finite numbers overflow on the way in some order of evaluation, and so leave anything at all."""
    if op.type in ("divide", "sqrt"):
        return False
    if op.type not in _PRODUCTS and all(np.abs(x).max(initial=0) < 1e15 for x in operands):
        return False
    sizes = [np.where(np.isfinite(x), np.abs(x), 0).astype(x.dtype) if is_float(x.dtype) else x for x in operands]
    if op.type in _PRODUCTS:
        sizes = [np.maximum(sizes[0], 1 / np.where(sizes[0] == 0, 1, sizes[0]))]
    return np.isinf(compute(op, sizes)[0])


def _summed_in_order(op, x, result):
    """A short sum added term by term in its own dtype. Random errors can jump over a narrow peak that this hits."""
    terms, axes = x.size // result.size, op.attrs["axis"]
    if not 1 < terms <= _MAX_FLOAT32_TERMS:
        return result
    rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(-1, terms)
    return np.cumsum(rows, 1)[:, -1].reshape(result.shape)


@contextmanager
def perturbed(seed):
    """Odd seeds move all the elements of a result alike, as rounding does when they are equal.

    The last adds no noise, and only sums in order.
    """
    rng, evaluate = np.random.default_rng(seed), Interpreter.evaluate

    def draw(shape):
        size, start = math.prod(shape), rng.integers(_NOISE.size // 2)
        if seed % 2 and seed > 2:
            return _NOISE[start]
        return (_NOISE[start:][:size] if size < _NOISE.size // 2 else np.resize(_NOISE[start:], size)).reshape(shape)

    def either_zero(result):
        signs = draw(result.shape)
        return result if result.all() else np.where(result == 0, np.copysign(0, signs), result).astype(result.dtype)

    def moved_as_a_whole(op, arrays, ulps=1):
        """A routine's error is relative to the largest element of a matrix, or of a line that is transformed."""
        moved_arrays, is_transform = [], "axis" in op.attrs
        for x in arrays:
            if is_inexact(x.dtype) and x.size:
                axes = (op.attrs["axis"],) if is_transform else tuple(range(x.ndim))[-2:]
                sizes = np.abs(arrays).max(0) if is_transform else np.abs(x)  # of the real and the imaginary part
                length = max([x.shape[axis] for axis in axes], default=1)
                x = moved(x, ulps * math.sqrt(length) * sizes.max(axes, keepdims=True))
            moved_arrays.append(x)
        return moved_arrays

    def moved(x, bound):
        if is_complex(x.dtype):
            return np.stack([moved(x.real, bound), moved(x.imag, bound)], -1).view(x.dtype)[..., 0]
        shift = bound * np.finfo(x.dtype).eps * draw(x.shape)
        return np.asarray(either_zero(np.where(np.isfinite(shift), x + shift, x).astype(x.dtype)))

    def as_by_a_kernel(op, operands, result):
        bound = convolution.winograd_error(op, operands, result)
        if seed % 4 == 1:
            return np.where(np.isfinite(bound), moved(result, bound), np.nan)
        return np.where(convolution.meets_padding(op, operands), 0, result) if seed % 4 == 3 else moved(result, bound)

    def noisy(interpreter, op, operands):
        if op.definition.kind is Kind.ROUTINE and op.type != "argsort_last" and seed < _MAX_SAMPLES:
            ulps = _SVD_ULPS if op.type == "svd" and operands[0].dtype == "float64" else 1
            return moved_as_a_whole(op, evaluate(interpreter, op, moved_as_a_whole(op, operands, ulps)))
        if op.type in _SCALING_FIRST and seed < _MAX_SAMPLES:
            operands = [np.where(operands[0] == 0, operands[0], moved(operands[0], np.abs(operands[0])))]
        results = evaluate(interpreter, op, operands)
        if op.blocks and op.role == "backward" and seed > 2:  # zeros stand in for what eager mode leaves absent
            return [either_zero(result) if is_float(result.dtype) else result for result in results]
        if not op.blocks and is_complex(results[0].dtype) and results[0].size and seed < _MAX_SAMPLES:
            return [moved(results[0], _complex_error_bound(op, operands, results[0]))]
        if op.blocks or not is_float(results[0].dtype) or not results[0].size:
            return results
        result, limits = results[0], np.finfo(results[0].dtype)
        if seed == _MAX_SAMPLES:
            return [_summed_in_order(op, operands[0], result)] if op.type == "sum" else results
        if op.type in _ULPS or op.type in _SUMS or op.type in _PRODUCTS:
            shift = _error_bound(op, operands, result) * limits.eps * draw(result.shape)
            is_moved = np.isfinite(shift) & (shift != 0)
            result = result + shift if is_moved.all() else np.where(is_moved, result + shift, result)
            if seed % 4 == 0 and op.type not in _FUNCTIONS:
                result = np.where(_may_overflow(op, operands), rng.choice([np.nan, 0, 1, limits.min]), result)
        if op.type in convolution.OPS:
            result = as_by_a_kernel(op, operands, result.astype(limits.dtype))
        if op.type in _ANY_ZERO and seed > 2:
            result = either_zero(result)
        if op.type in _SATURATING:
            result = np.clip(result, -1, 1)
        return [np.asarray(result, limits.dtype), *results[1:]]

    with mock.patch.object(Interpreter, "evaluate", noisy):
        yield


def _distance(a, b):
    """Zero between equal bits or two NaNs, and the least there is between the two zeros."""
    if not is_float(a.dtype):
        return np.where(a == b, 0, np.maximum(np.abs(a.astype("float64") - b), 1))
    gap = np.abs(a.astype("float64") - b)
    gap = np.where(a == b, (np.signbit(a) != np.signbit(b)) * 5e-324, np.where(np.isnan(gap), np.inf, gap))
    return np.where(np.isnan(a) & np.isnan(b), 0, gap)


class _Suspects:
    """The elements of one array that are too far from the reference's, until rounding is seen to move them as far."""

    def __init__(self, got, expected):
        self.shape, got, expected = got.shape, got.ravel(), expected.ravel()
        bits = f"u{got.itemsize}"
        places = np.flatnonzero(got.view(bits) != expected.view(bits))
        got, expected = got[places], expected[places]
        distance, size = _distance(got, expected), np.abs(expected.astype("float64"))
        is_far = distance > 0
        self.unequal = int(is_far.sum())
        if is_float(got.dtype):
            limits = np.finfo(got.dtype)
            is_close = (distance <= _CLOSE_ULPS * limits.eps * size + limits.tiny) & (got != expected)
            is_far &= ~(is_close & np.isfinite(size))
        self.places, self.got, self.expected, self.spread = places, got, expected, np.zeros(places.size)
        self._keep(is_far)

    def _keep(self, is_kept):
        columns = (self.places, self.got, self.expected, self.spread)
        self.places, self.got, self.expected, self.spread = (column[is_kept] for column in columns)

    def explain(self, sample):
        """Drop those that this noisy run accounts for. Returns how many of them it left without one good digit."""
        spread = self.spread = np.maximum(self.spread, _distance(sample.ravel()[self.places], self.expected))
        size = np.abs(self.expected.astype("float64"))
        has_no_digit = (spread >= size / 2) & (spread > 5e-324) & (np.isfinite(size) | np.isinf(spread))
        # One that rounding alone can cancel to nothing can also be divided by, so it may be as large as it likes.
        is_wrong = (_distance(self.got, self.expected) > _MARGIN * spread) & ~(has_no_digit & ~np.isfinite(self.got))
        self._keep(is_wrong)
        return int((has_no_digit & ~is_wrong).sum())

    def __str__(self):
        at = tuple(map(int, np.unravel_index(self.places[0], self.shape)))
        return (
            f"{self.places.size} of {math.prod(self.shape)} elements differ; at {at} expected {self.expected[0]!r} "
            f"± {_MARGIN * self.spread[0]:.3g}, got {self.got[0]!r}"
        )


class Reference:
    """The expected arrays. `run()` computes them, and is called again only as often as a comparison needs."""

    def __init__(self, run):
        self.run, self.arrays, self.counts = run, run(), Counter()

    @np.errstate(all="ignore")
    def first_difference(self, arrays):
        """The number of the first array that rounding cannot explain and how it differs, or None."""
        suspects = {}
        for i, (got, expected) in enumerate(zip(arrays, self.arrays, strict=True)):
            if (got.shape, got.dtype) != (expected.shape, expected.dtype):
                return i, f"expected {expected.dtype}{list(expected.shape)}, got {got.dtype}{list(got.shape)}"
            found = suspects[i] = _Suspects(got, expected)
            self.counts.update(elements=got.size, identical=got.size - found.unequal, estimated=found.places.size)
        seeds = iter(range(1, _MAX_SAMPLES + 1))
        while suspects := {i: found for i, found in suspects.items() if found.places.size}:
            if (seed := next(seeds, None)) is None:
                return min(suspects), str(suspects[min(suspects)])
            with perturbed(seed):
                samples = self.run()
            self.counts["unstable"] += sum(found.explain(samples[i]) for i, found in suspects.items())
        return None
