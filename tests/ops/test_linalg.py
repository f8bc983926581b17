"""Linear algebra beyond the op table: every native path, hard matrices, failures, and gradients at ties."""

import itertools

import mpmath
import numpy as np
import pytest
import threadpoolctl

import staticgraph as sg
from staticgraph import linalg

# In registers; in scratch; one matrix at a time; and in blocks, on two threads.
PATHS = [((5,), 3, "float64"), ((9,), 6, "float32"), ((2,), 35, "float32")]
LARGE = pytest.param((), 330, "float64", marks=pytest.mark.slow)


def planned(function, *arrays, backend="native"):
    with sg.program_guard(program := sg.Program()):
        fetches = function(*(sg.data(f"x{i}", x.shape, x.dtype) for i, x in enumerate(arrays)))
    fetches = list(fetches) if isinstance(fetches, tuple | list) else [fetches]
    return sg.Executor(backend, threads=2), (program, {f"x{i}": x for i, x in enumerate(arrays)}, fetches)


def run(function, *arrays, backend="native"):
    exe, arguments = planned(function, *arrays, backend=backend)
    if backend == "native" and all(x.size for x in arrays):
        assert "callback" not in [kernel.kind for kernel in exe.plan_info(*arguments).kernels]
    return exe.run(*arguments)


def normal(*shape, dtype="float64", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def with_singular_values(values, rows=None, batch=()):
    u, v = (
        np.linalg.qr(normal(*batch, n, len(values), seed=i))[0]
        for i, n in enumerate([rows or len(values), len(values)])
    )
    return u * values @ v.mT


def assert_near(got, expected, roundings=100):
    """Within some roundings of the largest element."""
    assert got.shape == np.shape(expected)
    tolerance = roundings * np.finfo(got.dtype).eps * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance)


def assert_orthonormal(q):
    assert_near(q.mT @ q, np.broadcast_to(np.eye(q.shape[-1]), (q.mT @ q).shape))


@pytest.mark.parametrize("batch, size, dtype", [*PATHS, LARGE])
def test_systems(batch, size, dtype):
    a = with_singular_values(np.linspace(0.7, 1.4, size), batch=batch).astype(dtype)
    spd, b, many = a @ a.mT, normal(*batch, size, size + 1, dtype=dtype), normal(2, *batch, size, 1, dtype=dtype)
    factor = np.linalg.cholesky(spd)

    def build(a, spd, factor, b, many):
        x, found = linalg.solve(a, b), linalg.cholesky(spd)
        halves = [linalg.solve_triangular(factor, b, lower=True), linalg.solve_triangular(factor.mT, many)]
        (for_spd,) = sg.gradients(sg.log(sg.diagonal(found, 0, -2, -1)), spd)
        return [x, *sg.gradients(x * x / 2, b), linalg.solve(a, many), found, for_spd, *halves, *linalg.slogdet(2 * a)]

    # What lies in the other triangle is never read.
    junk = np.triu(np.full_like(a, np.nan), 1)
    x = np.linalg.solve(a, b)
    expected = [x, np.linalg.solve(a.mT, x), np.linalg.solve(a, many), factor, np.linalg.inv(spd) / 2]
    expected += [np.linalg.solve(factor, b), np.linalg.solve(factor.mT, many), *np.linalg.slogdet(2 * a)]
    for got, wanted in zip(run(build, a, spd + junk, factor + junk, b, many), expected, strict=True):
        assert_near(got, wanted, 100 + size)  # the bounds on both sides grow with the rows


@pytest.mark.parametrize("batch, size, dtype", [*PATHS, LARGE])
def test_factorisations_of_matrices_that_lack_rank(batch, size, dtype):
    values = np.append(np.logspace(0, -20, size - 1), 0)
    tall = with_singular_values(values, size + 1, batch).astype(dtype)
    gram = tall.mT @ tall
    q, r, u, s, vh, w, v = run(
        lambda a, gram: [*linalg.qr(a, "complete"), *linalg.svd(a.mT), *linalg.eigh(gram)], tall, np.tril(gram)
    )
    for basis in (q, u, vh, v):
        assert_orthonormal(basis)
    assert not np.tril(r, -1).any() and (np.diff(s) <= 0).all() and (np.diff(w) >= 0).all()
    assert_near(q @ r, tall)
    assert_near(u * s[..., None, :] @ vh[..., :size, :], tall.mT)
    assert_near(s, np.broadcast_to(values, s.shape))
    assert_near(v * w[..., None, :] @ v.mT, gram)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e30])
def test_small_factorisations_neither_overflow_nor_underflow(scale):
    a = scale * normal(8, 3, 3, dtype="float32")
    r, s, w = run(lambda a: [linalg.qr(a).R, linalg.svd(a).S, linalg.eigh(a).eigenvalues], a)
    for got, expected in ((r, np.linalg.qr(a).R), (s, np.linalg.svd(a).S), (w, np.linalg.eigvalsh(a))):
        assert_near(got, expected)


@pytest.mark.parametrize("sizes", [(1e25, 1e25, 1e-30), (1e-25, 1e-25, 1e30)])
def test_a_small_determinant_fits_though_its_products_do_not(sizes):
    a = ((np.eye(3) + 0.1) * sizes).astype("float32")
    assert_near(run(linalg.det, a)[0], np.linalg.det(a.astype("float64")))


@pytest.mark.parametrize("scale", [2.0**80, 2.0**-80])
def test_the_gradient_of_least_squares_neither_overflows_nor_underflows(scale):
    a, b = normal(5, 2), normal(5)
    x, inverse = np.linalg.lstsq(a, b)[0], np.linalg.inv(a.T @ a).sum(0)
    expected = np.outer(b - a @ x, inverse) - np.outer(a @ inverse, x)
    given = [(scale * array).astype("float32") for array in (a, b)]
    assert_near(run(lambda a, b: sg.gradients(linalg.lstsq(a, b)[0], a), *given)[0], expected / scale)


def test_a_matrix_does_not_depend_on_those_beside_it():
    a = normal(7, 3, 3)
    changed = np.concatenate([a[:1], np.broadcast_to(np.eye(3), (6, 3, 3))])
    first, second = (run(lambda a: [*linalg.eigh(a), *linalg.svd(a)], x) for x in (a, changed))
    assert [x[0].tolist() for x in first] == [x[0].tolist() for x in second]


@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2), (2, 0, 0), (1, 1)])
def test_empty_and_least_matrices(shape, backend):
    def build(xp, a):
        la = xp.linalg
        return [
            la.cholesky(a),
            la.inv(a),
            la.solve(a, a),
            la.det(a),
            *la.slogdet(a),
            *la.eigh(a),
            *la.qr(a),
            *la.svd(a),
        ]

    a = np.full(shape, 4.0)
    *results, exponential, gradient = run(
        lambda a: [*(ys := [*build(sg, a), linalg.expm(a)]), *sg.gradients(ys, a)], a, backend=backend
    )
    for got, expected in zip([*results, exponential], [*build(np, a), np.exp(a)], strict=True):
        assert_near(got, expected)
    assert gradient.shape == shape and np.isfinite(gradient).all()


FAILURES = {
    "not positive definite": lambda a: linalg.cholesky(a),
    "solve: the matrix is singular": lambda a: linalg.inv(a),
    "solve_triangular: the matrix is singular": lambda a: linalg.solve_triangular(a, a),
    "eigh: the matrix holds NaN or inf": lambda a: linalg.eigh(sg.sqrt(a.sum(-1, keepdims=True) - 0.5) * a)[0],
    "svd: the matrix holds NaN or inf": lambda a: linalg.svd(a / a.sum(-1, keepdims=True)).S,
}


@pytest.mark.parametrize("message", FAILURES)
@pytest.mark.parametrize("shape", [(5, 3, 3), (2, 40, 40)])
def test_a_bad_matrix_names_its_line_and_changes_no_state(message, shape, backend):
    with sg.program_guard(main := sg.Program(), sg.Program()):
        count, total = (sg.create_parameter([], "float64", name=name) for name in ("count", "total"))
        sg.assign(count + 1, output=count)
        sg.assign(FAILURES[message](sg.data("a", shape, "float64")).sum(), output=total)
    exe, a = sg.Executor(backend), np.broadcast_to(np.eye(shape[-1]), shape).copy()
    exe.scope.update(count=0.0, total=0.0)
    a[-1, -1, -1] = 0
    with pytest.raises(np.linalg.LinAlgError, match=message) as caught:
        exe.run(main, {"a": a})
    assert isinstance(caught.value, sg.Error)
    assert caught.value.source == f"{__file__}:{FAILURES[message].__code__.co_firstlineno}"
    assert exe.scope["count"] == exe.scope["total"] == 0


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: linalg.inv(np.ones((2, 3))), "inv: expected a square matrix"),
        (lambda: linalg.qr(np.ones(3)), "qr: expected a matrix"),
        (lambda: linalg.solve(np.ones((5, 3, 3)), np.ones((5, 3))), r"a batch of vectors is b\[..., None\]"),
        (lambda: linalg.lstsq(np.ones((3, 2)), np.ones(2)), "as many rows"),
        (lambda: linalg.qr(np.eye(2), "raw"), "mode"),
        (lambda: linalg.norm(np.eye(2), 3), "for ord"),
    ],
)
def test_wrong_arguments(call, message):
    with pytest.raises(sg.Error, match=message):
        call()


def derivatives_along(function, a, direction, orders, backend="native"):
    def build(x):
        results = [function(x)]
        for _ in range(orders):
            results.append((sg.gradients(results[-1], x)[0] * direction).sum())
        return results

    return np.array(run(build, a, backend=backend))


SINGULAR = [(4, True, 3, "numpy"), (3, False, 3, "numpy"), (0, True, 2, "numpy"), (5, False, 2, "numpy")]
SINGULAR += [
    pytest.param(rank, is_exact, 3, "native", marks=pytest.mark.slow) for rank, is_exact in [(4, False), (2, True)]
]


@pytest.mark.parametrize("rank, is_exact, orders, backend", SINGULAR)
def test_the_determinant_is_smooth_at_singular_matrices(rank, is_exact, orders, backend):
    values = np.arange(5) < rank
    a, direction = np.diag(values)[::-1] * 1.0 if is_exact else with_singular_values(values), normal(5, 5)
    points = np.exp(2j * np.pi * np.arange(6) / 6)  # along a line it is a polynomial, which these determine
    coefficients = np.fft.fft(np.linalg.det(a + points[:, None, None] * direction)).real / 6
    got = derivatives_along(linalg.det, a, direction, orders, backend)
    np.testing.assert_allclose(got, (coefficients * [1, 1, 2, 6, 24, 120])[: orders + 1], atol=1e-10)


def test_gradients_where_values_repeat(backend):
    turn, target = np.linalg.qr(normal(3, 3))[0], normal(3, 3, seed=1)
    a = np.stack([np.eye(3), turn * [2, 2, 5] @ turn.T])

    def build(a):
        (w, v), (u, s, vh) = linalg.eigh(a), linalg.svd(a)
        top = v[1, :, 2]
        losses = [sg.log(w), s * s, top @ target @ top, (u @ vh)[0] * target, linalg.lstsq(a, target)[0]]
        return [sg.gradients(loss, a)[0] for loss in losses]

    logs, squares, subspace, rotation, fit = run(build, a, backend=backend)
    top, inverse = turn[:, 2:], np.linalg.inv(a)
    pull = (np.eye(3) - top @ top.T) @ (target + target.T) @ top @ top.T / (5 - 2)
    assert_near(logs, inverse)
    assert_near(squares, 2 * a)
    assert_near(subspace[1], (pull + pull.T) / 2)
    assert_near(rotation[0], (target - target.T) / 2)
    assert_near(fit, -inverse.mT @ np.ones((3, 3)) @ (inverse @ target).mT)


@pytest.mark.parametrize("shape", [(2, 4), (4, 2)])
def test_gradients_of_rectangular_factorisations(shape):
    a, direction = normal(*shape), normal(*shape, seed=1)

    def loss(a):
        u, _, vh = linalg.svd(a)
        spare = u[:, 2:] @ u[:, 2:].mT if shape[0] > 2 else vh[2:].mT @ vh[2:]
        parts = [*linalg.qr(a), *linalg.svd(a, False), spare, linalg.lstsq(a, a[:, 0] ** 2)[0]]
        return sg.add_n([sg.sin(part + 1).sum() for part in parts])

    lower, middle, upper = (derivatives_along(loss, a + t * direction, direction, 2, "numpy") for t in (-1e-5, 0, 1e-5))
    np.testing.assert_allclose(middle[1:], (upper - lower)[:-1] / 2e-5, rtol=1e-6)


@pytest.mark.parametrize("values, rows", [([3, 2, 1e-9], 5), ([3, 2, 0], 5), ([3, 2, 1], 3)])
@pytest.mark.parametrize("is_wide", [False, True])
def test_least_squares(values, rows, is_wide):
    a = with_singular_values(values, rows).T if is_wide else with_singular_values(values, rows)
    b = normal(len(a), 2)
    (x, residuals, rank, s), expected = linalg.lstsq(sg.to_tensor(a), b, 1e-6), np.linalg.lstsq(a, b, 1e-6)
    assert_near(x.numpy(), expected[0])
    assert_near(s.numpy(), expected[3])
    assert rank == expected[2]
    assert_near(residuals.numpy(), ((b - a @ expected[0]) ** 2).sum(0) if len(a) > len(a.T) else np.zeros(0))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exponentials_of_all_sizes_in_one_batch(dtype):
    a = np.stack([*(scale * normal(2, 2) for scale in (0, 1e-3, 1, 8)), [[0, 30], [-30, 0]], [[1, 1e6], [0, -1]]])
    a = a.astype(dtype)
    (got,) = run(linalg.expm, a)
    for one, matrix in zip(got, a):
        with mpmath.workdps(40):
            assert_near(one, np.array(mpmath.expm(mpmath.matrix(matrix.tolist())).tolist(), float), 300)


def test_a_long_qr_goes_by_panels():
    a = normal(200, 35)
    for matrix in (a, a.T.copy()):
        for got, expected in zip(run(linalg.qr, matrix), np.linalg.qr(matrix), strict=True):
            assert_near(got, expected, 1000)


def test_values_alone_skip_the_vectors():
    a = normal(30, 30)
    alone, both = (lambda a: [linalg.eigh(a)[0], linalg.svd(a).S]), (lambda a: [*linalg.eigh(a), *linalg.svd(a)])
    for got, expected in zip(run(alone, a), [np.linalg.eigvalsh(a), np.linalg.svd(a).S], strict=True):
        assert_near(got, expected)
    flops = [sum(k.flops for k in exe.plan_info(*rest).kernels) for exe, rest in (planned(f, a) for f in (alone, both))]
    assert 4 * flops[0] < flops[1]


def test_a_gram_product_computes_less_than_the_whole():
    a = normal(262, 300, dtype="float32")
    exe, arguments = planned(lambda a: [a @ a.T, a.T @ a], a)
    for got, expected in zip(exe.run(*arguments), [a @ a.T, a.T @ a], strict=True):
        assert_near(got, expected)
    assert sum(kernel.flops for kernel in exe.plan_info(*arguments).kernels) < 0.8 * 2 * a.size * sum(a.shape)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_many_tiny_products_and_solves_in_a_row(dtype):
    a, b = normal(67, 3, 2, dtype=dtype), normal(2, 67, 3, 4, dtype=dtype)

    def build(xp, a, b):
        gram = a.mT @ a + np.eye(2, dtype=dtype)
        return [xp.linalg.solve(gram, a.mT @ b), xp.linalg.det(gram)]

    for got, expected in zip(run(lambda a, b: build(sg, a, b), a, b), build(np, a, b), strict=True):
        assert_near(got, expected)


def test_norms():
    x = normal(2, 3, 4)
    orders = [None, "fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf]
    cases = [
        *itertools.product(orders, [(1, 2), (2, 0)]),
        *itertools.product([None, 0, 1, 3, -np.inf], [1]),
        (None, None),
    ]
    for (ord, axis), keepdims in itertools.product(cases, [False, True]):
        assert_near(linalg.norm(sg.to_tensor(x), ord, axis, keepdims).numpy(), np.linalg.norm(x, ord, axis, keepdims))


def test_a_matrix_norm_takes_its_axes_as_a_range():
    x = normal(3, 4, 5)
    np.testing.assert_allclose(sg.linalg.norm(x, 1, range(1, 3)), np.linalg.norm(x, 1, (1, 2)))


def test_a_gradient_reuses_the_factorisation_even_in_a_loop():
    def build(a, b):
        x, _ = sg.scan(lambda x, _: (linalg.solve(a + x, x), None), b, length=3)
        return sg.gradients(sg.gradients(x, b)[0] ** 2, b)

    exe, arguments = planned(build, normal(3, 3), normal(3))
    assert [kernel.kind for kernel in exe.plan_info(*arguments).kernels].count("lu_factor") == 1


def test_blas_has_one_thread_during_a_run_and_its_own_again_after():
    def counts():
        return [library["num_threads"] for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"]

    during = []
    spy = sg.custom_op("spy", lambda x: during.extend(counts()) or x)
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = counts()
        exe, arguments = planned(lambda a: spy(linalg.cholesky(a)), np.eye(50))
        exe.run(*arguments)
        assert set(during) == {1} and counts() == before


@pytest.mark.parametrize("shape", [(5, 5, 5), (2, 33, 33)])
def test_under_the_sanitizer(shape, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_CHECK_MEMORY", "1")
    a = normal(*shape)
    (inverse,) = run(lambda a: linalg.inv(linalg.qr(a).R), a)
    assert_near(inverse, np.linalg.inv(np.linalg.qr(a).R), 1e4)
