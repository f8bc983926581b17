"""Special functions and their gradients far out in the tails, against mpmath."""

import mpmath as mp
import numpy as np
import pytest

import staticgraph as sg
from tests.support.evaluating import evaluate


def tanh_gelu(x):
    return x / (1 + mp.exp(-mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3)))


@pytest.mark.parametrize(
    "function, exact, points, dtype, tolerance",
    [
        (sg.gelu, lambda x: x * mp.ncdf(x), [-12.5, -8, -5.5, 3], "float32", 2e-5),
        (sg.gelu, lambda x: x * mp.ncdf(x), [-35, -9], "float64", 1e-12),
        (lambda x: sg.gelu(x, "tanh"), tanh_gelu, [-9, -5.5, 1], "float32", 2e-5),
        (sg.log_ndtr, lambda x: mp.log(mp.ncdf(x)), [-1e7, -300, -8.5, -7.5, 2, 9], "float64", 1e-12),
        (sg.arcsinh, mp.asinh, [-1e12, 1e-3], "float64", 1e-14),
    ],
)
def test_two_derivatives_keep_their_relative_accuracy(function, exact, points, dtype, tolerance, backend):
    def derivatives(x):
        y = function(x)
        (slope,) = sg.gradients(y, x)
        return [y, slope, *sg.gradients(slope, x)]

    with mp.workdps(60):
        wanted = [[float(mp.diff(exact, x, order)) for x in points] for order in range(3)]
    np.testing.assert_allclose(evaluate(backend, derivatives, np.array(points, dtype)), wanted, rtol=tolerance)


def test_zero_times_any_logarithm_is_zero(backend):
    def with_gradients(x, y):
        z = sg.xlogy(x, y)
        return [z, *sg.gradients(z, [x, y])]

    got = evaluate(backend, with_gradients, np.zeros(4), np.array([0, np.inf, 2, np.nan]))
    np.testing.assert_array_equal(got, [[0, 0, 0, np.nan], [0, 0, np.log(2), np.nan], [0, 0, 0, np.nan]])


def test_searching_and_interpolating_at_knots_repeats_and_nan(backend):
    knots, heights = np.array([0.0, 1, 1, 2, 4, 4]), np.array([5.0, 3, 7, 1, 2, 9])
    x, table = np.array([-np.inf, 0, 0.5, 1, 2, 3, 4, 5, np.inf, np.nan]), np.append(knots, np.nan)

    def results(xp, x):
        sides = [xp.searchsorted(table, x, side) for side in ("left", "right")]
        return [*sides, xp.interp(x, knots, heights), xp.interp(x[:-1], knots[:1], heights[:1], -1.0)]

    np.testing.assert_equal(evaluate(backend, lambda x: results(sg, x), x), results(np, x))


@pytest.mark.parametrize(
    ("function", "exact", "centres"), [(sg.lgamma, mp.loggamma, [1, 2]), (sg.digamma, mp.digamma, [0, -1, -7])]
)
def test_digits_are_kept_beside_zeros_and_poles(function, exact, centres, backend):
    steps = np.geomspace(1e-12, 0.2, 20)
    points = np.add.outer(centres, [*steps, *-steps]).ravel()
    with mp.workdps(60):
        wanted = [float(exact(mp.mpf(x))) for x in points]
    np.testing.assert_allclose(evaluate(backend, lambda x: [function(x)], points)[0], wanted, rtol=1e-15)
