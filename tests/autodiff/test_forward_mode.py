"""jvp, hvp, jacobian, hessian and derivative against formulas, in programs and in eager mode."""

import math

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.autodiff import jacobians
from tests.support.evaluating import assert_all_close, evaluate

X, V = np.array([0.3, -0.8, 1.1]), np.array([1.0, 2.0, -0.5])
A = np.random.default_rng(0).normal(size=(4, 3))


@pytest.fixture(params=["numpy", "native", "dynamic", "eager"])
def compute(request):
    def eagerly(function, *inputs):
        return [y.numpy() for y in function(*(sg.to_tensor(np.array(x), stop_gradient=False) for x in inputs))]

    if request.param == "eager":
        return eagerly
    backend = "native" if request.param == "native" else "numpy"
    return lambda function, *inputs: evaluate(backend, function, *inputs, dynamic=request.param == "dynamic")


def test_jvp(compute):
    def function(x, a, v):
        y = sg.sin(a @ x)
        return sg.jvp([y, x, x, a * a], [x, a], [v, None]) + sg.jvp(y, [x, a], [v, a])

    slope = np.cos(A @ X)
    assert_all_close(compute(function, X, A, V), [slope * (A @ V), V, V, 0 * A, slope * (A @ V + A @ X)])


def test_jvp_differentiates_for_its_point_and_its_tangent(compute):
    function = lambda x, v: sg.grad(sg.jvp(sg.sin(x), x, v), [x, v])
    assert_all_close(compute(function, X, V), [-np.sin(X) * V, np.cos(X)])


def test_derivative(compute):
    def function(x):
        u = sg.concat([sg.sin(2 * x), x * x], 1)
        return [*(sg.derivative(u, x, order) for order in (0, 1, 3)), sg.derivative(x * x, x, 4)]

    x = X[:, None]
    expected = [[np.sin(2 * x), x * x], [2 * np.cos(2 * x), 2 * x], [-8 * np.cos(2 * x), 0 * x], [0 * x]]
    assert_all_close(compute(function, x), list(map(np.hstack, expected)))


@pytest.mark.filterwarnings("ignore:jacobian. there is no path")
def test_jacobians_tall_and_wide(compute):
    def function(x, a):
        y = sg.sin(a @ x)
        return [sg.jacobian(y, x), sg.jacobian(y, a), sg.jacobian(x, a), sg.jacobian(x[:0], x)]

    slope = np.diag(np.cos(A @ X))
    assert_all_close(compute(function, X, A), [slope @ A, slope[..., None] * X, np.zeros((3, 4, 3)), np.zeros((0, 3))])


def test_hessian_and_hvp(compute):
    def function(x, v):
        y = sg.sin(A @ x)
        return [sg.hessian(y, x), sg.hessian(y.sum(), x), sg.hvp(y, x, v), sg.hessian(x.sum(), x), sg.hvp(x, x, v)]

    each = np.einsum("k,ki,kj->kij", -np.sin(A @ X), A, A)
    assert_all_close(compute(function, X, V), [each, each.sum(0), each.sum(0) @ V, np.zeros((3, 3)), 0 * X])


def test_through_loops_and_once_more(compute):
    def function(x):
        _, y = sg.while_loop(lambda i, y: i < 2, lambda i, y: [i + 1, y * x], [0, x])
        z, _ = sg.scan(lambda c, _: (c * x, None), y, length=1)
        return [*sg.jvp(z, x, V), sg.jacobian(z, x), *sg.grad(sg.hessian(z.sum(), x), x)]

    assert_all_close(compute(function, X), [4 * X**3 * V, np.diag(4 * X**3), 24 * X])


def test_the_size_of_a_jacobians_program_does_not_grow_with_the_output():
    def count(size):
        with sg.program_guard(main := sg.Program()):
            x = sg.data("x", [size])
            sg.hessian(sg.softmax(x), x)
        return sum(len(block.ops) for block in main.blocks)

    assert count(3) == count(30) > count(3000) / 2  # the larger ones go through in pieces


def test_forward_mode_leaves_no_unused_op():
    with sg.program_guard(main := sg.Program()):
        x = sg.data("x", [3])
        result = sg.derivative(sg.tanh(x * x), x, 2)
    assert len(sg.passes.prune(main, [result]).global_block().ops) == len(main.global_block().ops)


def test_an_eager_input_that_takes_no_gradient_is_an_error():
    x = sg.to_tensor(X)
    with pytest.raises(ValueError, match="stop_gradient"):
        sg.jacobian(x * x, x)


def test_jacobians_of_lists_and_of_each_row(compute):
    def function(a, x):
        y = sg.sin(a * x)
        (ya, yx), (sa, sx) = sg.jacobian([y, y.sum(1)], [a, x])
        (aa, ax), (xa, xx) = sg.hessian(y.sum(), [a, x])
        return [
            yx,
            sa,
            ax,
            xx,
            sg.jacobian(y[:, :2], a, 0),
            sg.jacobian(y, a, 0),
            sg.hessian(y.sum(1), a, batch_axis=0),
        ]

    cos, sin, eye = np.cos(A * X), np.sin(A * X), np.eye(3)
    diagonal = lambda rows: rows[..., None] * eye
    expected = [diagonal(cos * A), np.eye(4)[..., None] * cos * X, diagonal(cos - sin * A * X)]
    expected += [np.diag((-sin * A * A).sum(0)), diagonal(cos * X)[:, :2], diagonal(cos * X), diagonal(-sin * X * X)]
    assert_all_close(compute(function, A, X), expected)


def test_a_jacobian_in_pieces(compute, monkeypatch):
    monkeypatch.setattr(jacobians, "_PIECE_BYTES", 700)
    function = lambda x: [jacobian := sg.jacobian(sg.sin(x).cumsum(), x), *sg.grad(jacobian, x)]
    x = np.linspace(0, 1, 7)
    assert_all_close(compute(function, x), [np.tri(7) * np.cos(x), -np.sin(x) * np.arange(7, 0, -1)])


def test_high_orders_through_loops_and_branches(compute):
    def function(x):
        _, y = sg.while_loop(lambda i, y: i < 2, lambda i, y: [i + 1, y * x], [0, x])
        z, _ = sg.scan(lambda c, row: (c * row, None), y, sg.stack([x, x]))
        u = sg.cond(x[0] > 0, lambda: z * x, lambda: x)
        return [sg.derivative(u, x, 4), sg.derivative(1 / (2 - x), x, 8), sg.derivative(sg.sin(x), x, 30)]

    assert_all_close(compute(function, X), [360 * X**2, math.factorial(8) / (2 - X) ** 9, -np.sin(X)])


def test_the_laplacian_and_its_gradient(compute):
    def function(x, w):
        radius = sg.scan(lambda total, column: (total + column**2, None), 0 * x[:, 0], x.T)[0]
        u = sg.stack([sg.sin(x @ w), x[:, 0] * sg.exp(x[:, 1]), radius * radius, x[:, 2]], 1)
        return [laplacian := sg.laplacian(u, x), *sg.grad(laplacian, w)]

    columns = [-np.sin(A @ V) * (V @ V), A[:, 0] * np.exp(A[:, 1]), 20 * (A * A).sum(1), np.zeros(4)]
    slope = -np.cos(A @ V) @ A * (V @ V) - 2 * np.sin(A @ V).sum() * V
    assert_all_close(compute(function, A, V), [np.stack(columns, 1), slope])


def test_users_rules_are_followed_at_every_order(compute):
    doubled = sg.custom_vjp(sg.exp, lambda xs, ys, gs: [2 * gs[0] * ys[0]])
    sine = sg.custom_op("sine", np.sin, backward=lambda xs, ys, gs: [gs[0] * sg.cos(xs[0])])

    def function(x):
        u = doubled(x) + sine(x)
        return [sg.derivative(u, x, 3), sg.laplacian(u, x), sg.jacobian(u, x, 0)[:, 0, 0]]

    expected = [8 * np.exp(A) - np.cos(A), 4 * np.exp(A) - np.sin(A), (2 * np.exp(A) + np.cos(A))[:, 0]]
    assert_all_close(compute(function, A), expected)


def test_eagerly_through_a_converted_function():
    x = sg.to_tensor(A[:, :2], stop_gradient=False)
    u = sg.to_static(lambda x: sg.exp(2 * x.sum(1)), backend="numpy")(x)
    got = [sg.derivative(u, x, 2), sg.laplacian(u, x), sg.jacobian(u, x, 0)[:, 0]]
    assert_all_close([y.numpy() for y in got], [n * u.numpy() for n in (16, 8, 2)])


def test_the_tenth_derivative_of_a_net_is_a_small_program():
    with sg.program_guard(main := sg.Program(), sg.Program()):
        h = x = sg.data("x", ["points", 1])
        for inputs in (1, 32, 32):
            h = sg.tanh(sg.nn.Linear(inputs, 32)(h))
        sg.derivative(sg.nn.Linear(32, 1)(h), x, 10)
    assert len(sg.passes.decompose(main).global_block().ops) < 1500


def test_forward_mode_keeps_no_history_of_a_loop():
    with sg.program_guard(main := sg.Program()):
        x = sg.data("x", [1000])
        y, _ = sg.scan(lambda c, _: (sg.sin(c), None), x, length=10_000)
        (change,) = sg.jvp(y, x, x)
    assert sg.Executor().plan_info(main, {"x": np.ones(1000, "float32")}, [change]).arena_bytes < 100_000


def per_example_losses(images, ids, table, kernel, weight):
    features = sg.max_pool2d(sg.relu(sg.conv2d(images, kernel)), 2).flatten(1) + sg.embedding(ids, table)
    return sg.cross_entropy(sg.layer_norm(features) @ weight, ids, reduction="none")


@pytest.mark.parametrize("rows_interact", [False, True])
def test_a_jacobian_for_weights_has_each_examples_gradient(rows_interact):
    def function(images, ids, *weights):
        losses = per_example_losses(images, ids, *weights)
        losses = losses - losses.mean() if rows_interact else losses
        inputs = [images, *weights]
        return sg.jacobian(losses, inputs), [sg.stack(g) for g in zip(*(sg.gradients(y, inputs) for y in losses))]

    rng = np.random.default_rng(1)
    images, *weights = (rng.normal(size=shape) for shape in [(3, 1, 4, 4), (5, 3), (3, 1, 3, 3), (3, 5)])
    assert_all_close(*evaluate("numpy", function, images, [4, 0, 4], *weights))


def test_per_example_gradients_cost_one_backward_pass():
    with sg.program_guard(main := sg.Program()):
        images, ids = sg.data("images", ["batch", 1, 4, 4]), sg.data("ids", ["batch"], "int64")
        weights = [sg.data(f"w{i}", shape) for i, shape in enumerate([(5, 3), (3, 1, 3, 3), (3, 5)])]
        sg.jacobian(per_example_losses(images, ids, *weights), weights)
    assert not [v for v in main.list_vars() if "batch*batch" in str(v.size)] and len(main.blocks) == 1


@pytest.mark.parametrize("differentiate", [sg.derivative, sg.laplacian, sg.jacobian, sg.hessian])
@pytest.mark.parametrize("compute", ["numpy", "eager"], indirect=True)
def test_another_slice_of_the_input_gets_a_warning(compute, differentiate):
    with pytest.warns(UserWarning, match="no path"):
        (zeros,) = compute(lambda x: [differentiate(sg.sin(x[:, :1]), x[:, :1])], A)
    assert not zeros.any()


def test_a_complex_target_of_a_real_input(compute):
    def function(x):
        wave = sg.exp(1j * (x @ V))
        with pytest.raises(sg.Error, match="a real input"):
            sg.jacobian(wave * wave, wave)
        return [sg.jacobian(wave, x, 0), sg.hessian(wave, x, 0), sg.laplacian(wave, x), sg.derivative(wave, x, 3)]

    wave = np.exp(1j * A @ V)
    expected = [1j * np.outer(wave, V), -np.multiply.outer(wave, np.outer(V, V)), -wave * (V @ V)]
    assert_all_close(compute(function, A), [*expected, -1j * wave * V.sum() ** 3])


def test_derivatives_of_one_net_share_their_tangents_and_keep_their_own_gradients():
    def function(x, a):
        u, v = sg.unstack(sg.sin(x @ a), 1)
        first, again, other, second = (sg.derivative(y, x, order) for y, order in [(u, 1), (u, 1), (v, 1), (v, 2)])
        assert sum(op.type == "matmul" for op in x.block.ops) == 2
        return [first, other, second, *sg.gradients(again + second, first, unconnected="zero")]

    x, a = X[:, None], A[:1, :2]
    slopes, bends = a * np.cos(x @ a), -a * a * np.sin(x @ a)
    assert_all_close(evaluate("numpy", function, x, a), [*slopes.T, bends[:, 1], 0 * X])


def test_a_parameter_before_and_after_an_update_has_one_tangent_and_two_values():
    def function():
        w = sg.create_parameter([], "float64", initializer=2.0)
        before = sg.exp(w)
        sg.assign(w + 1, w)
        u = before * sg.exp(w)
        return [sg.derivative(u, w, 2), sg.gradients(sg.gradients(u, w), w)[0]]

    assert_all_close(evaluate("numpy", function), [4 * np.exp(5)] * 2)


def test_a_derivative_does_not_go_round_a_broadcast_that_the_user_holds():
    with sg.program_guard(main := sg.Program()):
        x, z = sg.broadcast_to(sg.data("t", [1, 2]), [3, 2]), sg.data("z", [3, 2])
        slope, direction = sg.derivative(3 * z, z), sg.broadcast_to(sg.data("v", [2]), [3, 2])
        grads = [
            *sg.gradients(sg.derivative(x * x, x), x),
            *sg.gradients(sg.derivative(slope * z, z), slope),
            *sg.gradients(sg.jvp(5 * z, z, direction), direction),
        ]
    got = sg.Executor("numpy").run(main, {"t": np.ones((1, 2)), "z": np.ones((3, 2)), "v": np.ones(2)}, grads)
    np.testing.assert_array_equal(got, [np.full((3, 2), value) for value in (2, 1, 5)])
