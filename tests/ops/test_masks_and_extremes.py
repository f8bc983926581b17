"""What is masked counts for nothing, and sums of squares keep their range."""

import math

import numpy as np
import pytest

import staticgraph as sg
from tests.support.evaluating import evaluate

INF = np.inf


@pytest.fixture(params=["eager", "native"])
def mode(request):
    return request.param


def orders(mode, function, x, count=1):
    """The function's value, the gradient of its sum, the gradient of the sum of that one's squares, and so on."""

    def all_orders(x):
        x.stop_gradient = False
        results = [function(x)]
        for order in range(count):
            target = results[-1] ** 2 if order else results[-1]
            (grad,) = sg.grad(target, x, create_graph=True, allow_unused=True)
            results.append(sg.zeros_like(x) if grad is None else grad)
        return results

    return [y.numpy() for y in all_orders(sg.to_tensor(x))] if mode == "eager" else evaluate(mode, all_orders, x)


# Each maps [rows, 3] to a value with one entry, or one row, for each row.
BY_ROW = {
    "logsumexp": lambda x: sg.logsumexp(x, 1),
    "logaddexp": lambda x: sg.logaddexp(x[:, 0], x[:, 1]),
    "softmax": lambda x: sg.softmax(x)[:, 0],
    "log_softmax": lambda x: sg.log_softmax(x)[:, 0],
    "prod": lambda x: sg.prod(x, 1),
    "cumprod": lambda x: sg.cumprod(x, 1),
    "max": lambda x: sg.max(x, 1),
    "mean": lambda x: sg.mean(x, 1),
    "var": lambda x: sg.var(x, 1),
    "std": lambda x: sg.std(x, 1),
    **{f"norm_{ord}": lambda x, ord=ord: sg.norm(x, ord, 1) for ord in (1, 2, 3, 4, -1, INF)},
    "classes": lambda x: sg.cross_entropy(x, np.zeros(x.shape[0], int), reduction="none", label_smoothing=0.1),
    "probabilities": lambda x: sg.cross_entropy(x, np.full(x.shape, 1 / 3), reduction="none"),
    "mse": lambda x: sg.mse_loss(x, x[:, ::-1], "none"),
    "l1": lambda x: sg.l1_loss(x, x[:, ::-1], "none"),
    "huber": lambda x: sg.huber_loss(x, x[:, ::-1], "none"),
    "binary": lambda x: sg.binary_cross_entropy_with_logits(x, x[:, ::-1], reduction="none"),
}
ROW = [0.3, -0.8, 0.6]
HIDDEN = [[-INF, -INF, -INF], [INF, 1, -INF], [1, -INF, 0], [INF, INF, 2], [0, 1, INF]]


@pytest.mark.parametrize("name", BY_ROW)
def test_a_masked_row_gets_no_gradient_at_any_order(name):
    alone = orders("eager", lambda x: BY_ROW[name](x)[0].sum(), np.array([ROW]), 3)
    together = orders("eager", lambda x: BY_ROW[name](x)[0].sum(), np.array([ROW, *HIDDEN]), 3)
    for expected, got in zip(alone[1:], together[1:]):
        np.testing.assert_allclose(got, np.pad(expected, [(0, len(HIDDEN)), (0, 0)]), rtol=1e-12, atol=1e-15)


def test_masked_rows_natively():
    def total(x):
        return sg.add_n([BY_ROW[name](x)[0].sum() for name in ("logsumexp", "std", "norm_2", "classes", "mse")])

    _, expected = orders("eager", total, np.array([ROW], "float32"))
    _, got = orders("native", total, np.array([ROW, *HIDDEN], "float32"))
    np.testing.assert_allclose(got, np.pad(expected, [(0, len(HIDDEN)), (0, 0)]), rtol=1e-5)


def test_a_column_of_minus_infinity_in_a_chain_of_logsumexp(mode):
    steps = np.array([[0.0, -INF], [1.0, -INF]], "float32")
    value, grad = orders(mode, lambda x: sg.logsumexp(sg.logsumexp(steps + x, axis=0)), np.float32(0.5))
    np.testing.assert_allclose([value, grad], [0.5 + math.log(1 + math.e), 1], rtol=1e-6)


@pytest.mark.parametrize(
    ("loss", "logits", "value", "grad"),
    [
        (lambda x: sg.cross_entropy(x, [[0.25, 0.75, 0]]), [[1, 1, -INF]], math.log(2), [[0.25, -0.25, 0]]),
        (lambda x: sg.cross_entropy(x, [[0.5, 0.25, 0.25]], [1, 2, 0]), [[1, 1, -INF]], math.log(2), [[0, 0, 0]]),
        (lambda x: sg.cross_entropy(x, [0, -100]), [[0, 0], [INF, -INF]], math.log(2), [[-0.5, 0.5], [0, 0]]),
        (lambda x: sg.cross_entropy(x, [0, 1], [3, 0]), [[0, 0], [0, -INF]], math.log(2), [[-0.5, 0.5], [0, 0]]),
        (lambda x: sg.binary_cross_entropy_with_logits(x, [1, 0, 1], reduction="sum"), [INF, -INF, 0], math.log(2),
         [0, 0, -0.5]),
        (lambda x: sg.binary_cross_entropy_with_logits(x, [0, 1], [0, 2]), [INF, 0], math.log(2), [0, -0.5]),
        (lambda x: sg.binary_cross_entropy_with_logits(x, [1], pos_weight=[0]), [-INF], 0, [0]),
    ],
)  # fmt: skip
def test_a_weight_of_zero_hides_an_infinity(loss, logits, value, grad):
    got = orders("eager", loss, np.array(logits, "float64"), 2)
    np.testing.assert_allclose(got[0], value)
    np.testing.assert_allclose(got[1], grad, atol=1e-15)
    assert np.isfinite(got[2]).all()


def test_an_infinity_that_counts_still_shows():
    for name in ("logsumexp", "var", "std", "norm_2", "norm_3", "classes", "mse"):
        value, grad = orders("eager", BY_ROW[name], np.array([[INF, 1, 0]]))
        assert not np.isfinite(value).all() and not np.isfinite(grad).all(), name


SCALES = [("float32", 1e21), ("float32", 1e-25), ("float64", 1e200), ("float64", 1e-200)]
# Each function of a row, how it scales with the row, and a formula for it at an ordinary scale.
HOMOGENEOUS = [
    (sg.norm, 1, np.linalg.norm),
    (lambda x: sg.norm(x, 3), 1, lambda x: np.linalg.norm(x[0], 3)),
    (lambda x: sg.norm(x, -2), 1, lambda x: np.linalg.norm(x[0], -2)),
    (sg.std, 1, np.std),
    (lambda x: sg.layer_norm(x, eps=0)[0, 0], 0, lambda x: (x[0, 0] - x.mean()) / x.std()),
    (lambda x: sg.rms_norm(x, eps=0)[0, 0], 0, lambda x: x[0, 0] / np.sqrt((x * x).mean())),
    (lambda x: sg.group_norm(x, 1, eps=0)[0, 0], 0, lambda x: (x[0, 0] - x.mean()) / x.std()),
    (lambda x: sg.batch_norm(x.T, eps=0)[0, 0], 0, lambda x: (x[0, 0] - x.mean()) / x.std()),
]


@pytest.mark.parametrize(("dtype", "scale"), SCALES)
def test_sums_of_squares_keep_their_range(dtype, scale):
    row = np.array([[3.0, 4.0, -12.0]])
    for function, degree, formula in HOMOGENEOUS:
        slopes = [(formula(row + step) - formula(row - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
        value, grad = orders("eager", function, (row * scale).astype(dtype))
        np.testing.assert_allclose(value / scale**degree, formula(row), rtol=1e-5)
        np.testing.assert_allclose(grad[0] / scale ** (degree - 1), slopes, rtol=1e-4)


def test_sums_of_squares_natively():
    rows = np.array([[3e21, 4e21], [3e-25, 4e-25]], "float32")
    value, grad = orders("native", lambda x: sg.norm(x, axis=1), rows)
    np.testing.assert_allclose(value, [5e21, 5e-25], rtol=1e-6)
    np.testing.assert_allclose(grad, [[0.6, 0.8]] * 2, rtol=1e-6)


@pytest.mark.parametrize(("dtype", "large"), [("float32", 1e20), ("float64", 1e155)])
def test_a_mean_fits_where_its_terms_do_not(dtype, large):
    x = np.zeros(1000, dtype)
    x[0] = large
    np.testing.assert_allclose(sg.mse_loss(x, np.zeros_like(x)).item(), large / 1000 * large, rtol=1e-6)
    np.testing.assert_allclose(sg.var(x).item(), large / 1000 * large * 0.999, rtol=1e-6)
    grads = [(None, sg.to_tensor(np.array([part * large], dtype))) for part in (3, 4)]
    np.testing.assert_allclose([g.item() for _, g in sg.nn.ClipGradByGlobalNorm(1)(grads)], [0.6, 0.8], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_normalising_a_constant_gives_zero(mode, dtype):
    def normalised(x):
        parts = sg.layer_norm(x), sg.group_norm(x, 1), sg.batch_norm(x.T), x[:, :37].std(1), x.var(1)
        return sg.concat([part.reshape(-1) for part in parts])

    (zeros,) = orders(mode, normalised, np.array([[101325.7], [0.1], [-3e30]], dtype).repeat(1000, 1), 0)
    assert not zeros.any()


@pytest.mark.parametrize(
    ("square", "hessian"),
    [
        (lambda x: sg.norm(x) ** 2, 2 * np.eye(2)),
        (lambda x: sg.square(sg.linalg.norm(x) / 2), 0.5 * np.eye(2)),
        (lambda x: 3 * (r := sg.norm(x)) * r, 6 * np.eye(2)),
        (lambda x: ((r := abs(x)) * r).sum(), 2 * np.eye(2)),
        (lambda x: sg.hypot(x[0], x[1]) ** 2.0, 2 * np.eye(2)),
        (lambda x: abs(x[0] + 1j * x[1]) ** 2, 2 * np.eye(2)),
        (lambda x: sg.norm(x * (1 + 1j)) ** 2, 4 * np.eye(2)),
        (lambda x: sg.std(x) ** 2, [[0.5, -0.5], [-0.5, 0.5]]),
    ],
)
def test_the_square_of_a_root_is_smooth_at_zero(square, hessian):
    def curvature(x):
        x.stop_gradient = False
        return sg.hessian(sg.exp(-0.5 * square(x)), x)

    for point in (0.0, 1e-9):
        x = np.array([point, -2 * point])
        for got in (curvature(sg.to_tensor(x)).numpy(), evaluate("numpy", curvature, x)):
            np.testing.assert_allclose(got, -0.5 * np.array(hessian), atol=1e-6)


@pytest.mark.parametrize(("even", "second", "fourth"), [(sg.cos, -1, 1), (sg.cosh, 1, 1), (sg.i0, 1 / 2, 3 / 8)])
def test_an_even_function_of_a_root_is_smooth_at_zero(even, second, fourth):
    def curvature(x):
        x.stop_gradient = False
        return sg.hessian(even(3 * sg.norm(x)), x)

    for point in (0.0, 1e-6):
        x = np.array([point, -2 * point])
        for got in (curvature(sg.to_tensor(x)).numpy(), evaluate("numpy", curvature, x)):
            np.testing.assert_allclose(got, 9 * second * np.eye(2), atol=1e-6)
    x = sg.to_tensor(np.zeros(1), stop_gradient=False)
    assert sg.derivative(even(abs(x)), x, order=4).item() == pytest.approx(fourth)


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("hiding", ["bool", "float", "causal"])
def test_a_key_and_value_that_no_query_sees_count_for_nothing(mode, hiding, queries):
    is_seen = np.arange(5) < queries if hiding == "causal" else np.array([True, False, True, True, False])
    mask = {"bool": is_seen, "float": np.where(is_seen, 0, -INF), "causal": None}[hiding]

    def attend(x):
        return sg.scaled_dot_product_attention(x[0, :queries], x[1], x[2], mask, hiding == "causal") ** 2

    def attend_to_the_seen(x):
        seen = np.flatnonzero(is_seen)
        return sg.scaled_dot_product_attention(x[0, :queries], x[1][seen], x[2][seen], None, hiding == "causal") ** 2

    clean = np.random.default_rng(0).normal(size=(3, 5, 4))
    dirty = clean.copy()
    dirty[1:, ~is_seen] = [INF, -INF, np.nan, INF]
    for got, expected in zip(orders(mode, attend, dirty), orders("eager", attend_to_the_seen, clean), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-12)


def test_a_fourth_power_of_a_root_is_smooth_at_zero():
    x = sg.to_tensor(np.zeros(1), stop_gradient=False)
    assert sg.derivative(sg.norm(x) ** 4, x, order=4).item() == 24


@pytest.mark.parametrize("scale", [1e21, 1e-25])
def test_the_slope_of_an_angle_keeps_its_range(scale):
    _, grad = orders("eager", lambda x: sg.arctan2(x[0], x[1]), np.float32([3 * scale, 4 * scale]))
    np.testing.assert_allclose(grad * scale, [4 / 25, -3 / 25], rtol=1e-6)


def test_a_derivative_with_no_path_warns():
    x = sg.to_tensor(np.ones((2, 2)), stop_gradient=False)
    with pytest.warns(UserWarning, match="derivative: there is no path"):
        assert not sg.derivative(sg.sin(x[:, :1]), x[:, :1]).numpy().any()


def test_masked_rows_in_a_list_are_refused():
    rows = [np.ma.array([1.0, 2.0], mask=[False, True]), np.ma.array([3.0, 4.0])]
    with sg.program_guard(main := sg.Program()):
        x = sg.data("x", [2, 2])
    for use in (lambda: sg.Executor("numpy").run(main, {x: rows}, [x]), lambda: sg.to_tensor([rows])):
        with pytest.raises(sg.Error, match="masked"):
            use()


@pytest.mark.parametrize("dtype, scale", [("float32", 1e30), ("float64", 1e200), ("float64", 1e-200)])
def test_a_determinant_fits_where_a_part_of_its_product_does_not(dtype, scale, backend):
    matrix = np.diag([scale, -scale, 2 / scale, 1 / scale]).astype(dtype)
    assert evaluate(backend, sg.linalg.det, matrix) == pytest.approx(-2, rel=1e-6)


def test_interpolating_beside_an_infinite_height(backend):
    x, knots, heights = np.arange(-1, 8) / 2, np.arange(4.0), np.array([-INF, 2, 3, INF])
    np.testing.assert_array_equal(evaluate(backend, sg.interp, x, knots, heights), np.interp(x, knots, heights))
