"""From the third order on, `gradients` in one coordinate goes by Taylor mode where that gives the same."""

import mpmath
import numpy as np
import pytest

import staticgraph as sg
from tests.support.evaluating import evaluate

random = np.random.default_rng(0)
X, T = random.normal(size=(2, 4, 1))
FIRST, SECOND, LAST = random.normal(size=(2, 3)), random.normal(size=(3, 3)), random.normal(size=(3, 2))
MIXING = random.normal(size=(4, 4))


def repeated(u, x, order):
    for _ in range(order):
        (u,) = sg.gradients(u, x)
    return u


def net(x, t=T, between=lambda h: h, second=SECOND):
    return sg.tanh(between(sg.tanh(sg.concat([x, sg.zeros_like(x) + t], 1) @ FIRST)) @ second) @ LAST


def exact(order, second=SECOND):
    """Each row's derivative of the sum of the net's two outputs."""
    tanh = np.vectorize(mpmath.tanh)

    def row(x, t):
        return mpmath.diff(lambda x: (tanh(tanh(np.array([x, t]) @ FIRST) @ second) @ LAST).sum(), x, order)

    return np.array([[row(x, t)] for x, t in zip(X[:, 0], T[:, 0])])


def by_reverse_passes(u, x, order):
    """A seed hides that the calls belong together."""
    for _ in range(order):
        (u,) = sg.gradients(u, x, sg.ones_like(u))
    return u


def products(function):
    with sg.program_guard(main := sg.Program()):
        y = function(sg.data("x", X.shape, "float64"))
    return sum(op.type == "matmul" for op in sg.passes.prune(main, [y]).global_block().ops)


@pytest.mark.parametrize("order", [3, 4, 7])
@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_values(order, backend):
    (got,) = evaluate(backend, lambda x: [repeated(net(x), x, order)], X)
    np.testing.assert_allclose(got, exact(order).astype(float), rtol=1e-9)


def test_the_products_grow_with_the_order_and_do_not_double():
    assert products(lambda x: repeated(net(x), x, 6)) <= 3 * 7
    assert products(lambda x: repeated(repeated(net(x).sum(), x, 3).sum(), x, 3)) <= 3 * 7


def test_a_weight_is_trained_through_it():
    def function(x, second):
        return sg.gradients(repeated(net(x, second=second), x, 3), second)

    step, nudge = mpmath.mpf(10) ** -15, np.zeros((3, 3), int)
    nudge[1, 2] = 1
    with mpmath.workdps(50):
        expected = (exact(3, SECOND + step * nudge) - exact(3, SECOND - step * nudge)).sum() / (2 * step)
    assert evaluate("native", function, X, SECOND)[0][1, 2] == pytest.approx(float(expected), rel=1e-9)


BETWEEN = {
    "a mean over the rows": lambda h: h - h.mean(0),
    "a softmax over the rows": lambda h: sg.softmax(h, 0),
    "a softmax in each row": lambda h: sg.softmax(h, 1),
    "a layer norm": lambda h: sg.layer_norm(h),
    "a product from the left": lambda h: MIXING @ h,
    "a product with itself": lambda h: h @ h.T @ h,
    "rows in reverse": lambda h: sg.flip(h, [0]),
    "rows moved on": lambda h: sg.roll(h, 1, 0),
    "rows picked": lambda h: h[[1, 0, 3, 2]],
    "rows joined anew": lambda h: sg.concat([h[2:], h[:2]]),
    "rows cut anew": lambda h: h.T.reshape([4, 3]),
    "rows as columns and back": lambda h: sg.sin(h.T).T,
    "a running sum": lambda h: sg.cumsum(h, 0),
    "a stopped factor": lambda h: h * sg.stop_gradient(h.mean(0)),
    "a rule of the user's": sg.custom_vjp(sg.sin, lambda inputs, outputs, grads: [grads[0] * grads[0]]),
    "a branch": lambda h: sg.cond(h.sum() > 0, lambda: h * h.sum(), lambda: h - h.sum()),
}


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_it_equals_reverse_passes_whatever_the_net_does(between):
    def function(x):
        u = net(x, between=between)
        return [repeated(u, x, 3), by_reverse_passes(u, x, 3)]

    np.testing.assert_allclose(*evaluate("numpy", function, X), rtol=1e-9)


def test_a_gradient_that_is_switched_off_between_the_calls_counts():
    def function(x, differentiate):
        hidden = []
        first = differentiate(net(x, between=lambda h: hidden.append(h) or h + x), x, 1)
        hidden[0].stop_gradient = True
        return [differentiate(first, x, 2)]

    got, expected = (evaluate("numpy", lambda x, f=f: function(x, f), X) for f in (repeated, by_reverse_passes))
    np.testing.assert_allclose(got, expected, rtol=1e-9)


def test_another_coordinate_starts_the_count_again():
    def function(x, t):
        u = net(x, t)
        return [f(f(u, x, 2), t, 3) for f in (repeated, by_reverse_passes)]

    np.testing.assert_allclose(*evaluate("numpy", function, X, T), rtol=1e-9)


def test_the_names_stay_and_the_rows_may_be_dynamic():
    with sg.program_guard(main := sg.Program()):
        x = sg.data("x", [None, 1], "float64")
        hidden = x @ FIRST[:1]
        third = repeated(sg.sin(hidden), x, 3)
    assert third.name == "x@GRAD@3" and third in main.global_block().derivatives
    got, inner = sg.Executor().run(main, {x: X}, ["x@GRAD@3", f"{hidden.name}@GRAD@3"])
    np.testing.assert_allclose(inner, -np.cos(X * FIRST[0]) * FIRST[0] ** 2)
    np.testing.assert_allclose(got, inner @ FIRST[:1].T)
