import logging
import re
import sys

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.errors import NonFiniteError
from staticgraph.ops.registry import REGISTRY, Kind


def here():
    return sys._getframe(1).f_lineno


@pytest.fixture
def main():
    program = sg.Program()
    with sg.program_guard(program, sg.Program()):
        yield program


@pytest.fixture
def exe(backend):
    return sg.Executor(backend, check_nan=True)


@pytest.fixture
def replays(caplog):
    caplog.set_level(logging.INFO, "staticgraph")
    return lambda: sum("replaying" in message for message in caplog.messages)


def failure(exe, main, feed, fetch_list, line=None):
    before = dict(exe.scope)
    with pytest.raises(NonFiniteError) as caught:
        exe.run(main, feed=feed, fetch_list=fetch_list)
    np.testing.assert_equal(dict(exe.scope), before)
    if line is not None:
        assert caught.value.source == f"{__file__}:{line}"
    return caught.value.message.replace(f"test_check_nan.py:{line}", "HERE")


def test_forward_op(exe, main):
    x = sg.data("x", [2, 2])
    y, line = sg.log(x - 1), here()
    total = sg.sum(sg.exp(y) * 2)
    assert failure(exe, main, {x: [[2, 3], [-1, 4]]}, [total], line) == "NaN in log, HERE; its input was -2 at [1, 0]"
    assert exe.run(main, {x: [[2, 3], [4, 5]]}, [total])[0] == pytest.approx(20)


@pytest.mark.parametrize("decomposed", [False, True])
def test_gradient(exe, main, decomposed):
    x, w = sg.data("x", []), sg.create_parameter([], initializer=1.0)
    with sg.name_scope("critic"):
        y, line = sg.sqrt(w * x), here()
    sg.optimizer.SGD(0.1).minimize(3 * y)
    exe.run(main.startup)
    program = sg.passes.decompose(main) if decomposed else main
    message = failure(exe, program, {x: 0}, [y], line)
    assert message == "inf in the gradient of sqrt, HERE, scope critic; its input was 0"


def test_second_derivative(exe, main):
    x = sg.data("x", [])
    y, line = x**1.5, here()
    (slope,) = sg.gradients(y, x)
    (curvature,) = sg.gradients(slope, x)
    assert exe.run(main, {x: 0}, [slope])[0] == 0
    assert failure(exe, main, {x: 0}, [curvature], line).startswith("inf in the gradient of power (order 2), HERE")


def test_scan_body_and_its_gradient(exe, main):
    xs, lines = sg.data("xs", [4]), []

    def step(total, x):
        root, line = sg.sqrt(total + x), here()
        lines.append(line)
        return sg.tanh(root), None

    (last, _), loop = sg.scan(step, sg.zeros([]), xs), f"the loop at test_check_nan.py:{here()}"
    (grad,) = sg.gradients(last, xs)
    message = failure(exe, main, {xs: [0, 0, -4, 1]}, [last], lines[0])
    assert message == f"NaN in sqrt, HERE; its input was -4; in iteration 2 of {loop}"
    message = failure(exe, main, {xs: [0, 1, 1, 1]}, [grad], lines[0])
    assert message == f"inf in the gradient of sqrt, HERE; its input was 0; in iteration 0 of {loop}"


@pytest.mark.parametrize("checkpoint", [None, 4])
@pytest.mark.parametrize("kind", ["scan", "reversed", "while_loop"])
def test_the_iteration_is_the_users_own(kind, checkpoint, main):
    xs, exe = sg.data("xs", ["n", 2]), sg.Executor("numpy", check_nan=True)

    def step(total, row):
        return sg.scan(lambda total, x: (total / 2 + sg.sqrt(x), None), total, row)

    if kind == "while_loop":
        body = lambda i, total: [i + 1, step(total, xs[i])[0]]
        _, y = sg.while_loop(lambda i, total: i < xs.shape[0], body, [0, 0.0], checkpoint)
    else:
        y, _ = sg.scan(step, 0.0, xs, reverse=kind == "reversed", checkpoint=checkpoint)
    (grad,) = sg.gradients(y, xs)
    for fetch, spoilt in ((y, -1), (grad, 0)):
        for row in (2, 7, 9):
            feed = np.ones((11, 2))
            feed[row, 1] = spoilt
            assert re.findall(r"iteration (\d+)", failure(exe, main, {xs: feed}, [fetch])) == ["1", str(row)]


def test_a_loop_that_a_nan_would_never_end(exe, main):
    x = sg.data("x", [])
    (y,), line = sg.while_loop(lambda v: ~(v > 100), lambda v: [sg.log(v)], [x]), here()
    assert failure(exe, main, {x: 0.5}, [y], line).startswith("NaN in log, HERE; its input was -0.693")


def test_only_the_branch_that_runs(exe, main):
    x = sg.data("x", [])
    y, line = sg.cond(x > -5, lambda: sg.log(x), lambda: x), here()
    assert exe.run(main, {x: -9}, [y])[0] == -9
    assert failure(exe, main, {x: 0}, [y], line) == "-inf in log, HERE; its input was 0"


@pytest.mark.parametrize("shape", [[2], [40_001], [201, 199]])  # large updates are checked in another way
@pytest.mark.parametrize(("optimizer", "rate", "move"), [("SGD", 1e20, -2e20), ("Adam", 0.5, -0.5)])
def test_optimizer_update(exe, main, optimizer, rate, move, shape):
    x, w = sg.data("x", shape), sg.create_parameter(shape, initializer=0.0)
    loss = sg.sum(w * x)
    _, line = getattr(sg.optimizer, optimizer)(rate).minimize(loss), here()
    exe.run(main.startup)
    feed = np.ones(shape)
    feed.flat[-1] = 1e30
    message = failure(exe, main, {x: feed}, [], line)
    assert "inf in the optimizer's " in message and "1e+30" in message
    exe.run(main, {x: np.full(shape, 2)})
    np.testing.assert_allclose(exe.scope[w], move, rtol=1e-5)


def test_large_state_that_holds_inf_on_purpose(exe, main, replays):
    x, best = sg.data("x", [40_000]), sg.create_parameter([40_000], initializer=-np.inf)
    _, line = sg.assign(best + x, best), here()
    exe.run(main.startup)
    earlier = replays()
    for _ in range(3):
        exe.run(main, {x: np.ones(40_000)})
    assert replays() - earlier <= 1
    assert failure(exe, main, {x: np.full(40_000, np.inf)}, [], line).startswith("NaN in add")


def test_sparse_update(exe, main):
    ids, scale = sg.data("ids", [2], "int64"), sg.data("scale", [])
    loss = sg.sum(sg.nn.Embedding(50, 2, sparse=True)(ids)) * scale
    _, line = sg.optimizer.SGD(1e20).minimize(loss), here()
    exe.run(main.startup)
    assert "inf in the optimizer's " in failure(exe, main, {ids: [3, 7], scale: 1e30}, [], line)


HIDERS = {
    "tanh": sg.tanh, "reciprocal": lambda v: 1 / v, "exp": lambda v: sg.exp(-v), "compare": lambda v: v > 0,
    "where": lambda v: sg.where(v < 10, v, 0), "minimum": lambda v: sg.minimum(v, 1), "min": sg.min,
    "slice": lambda v: v[:1], "take": lambda v: v[[0]], "int": lambda v: v.astype("int32"),
    "index": lambda v: sg.constant([1.0, 2.0])[v.astype("int64") - 1], "argsort": sg.argsort, "power": lambda v: v**0,
}  # fmt: skip


@pytest.mark.parametrize("hide", HIDERS.values(), ids=HIDERS)
def test_an_inf_that_never_reaches_a_result(exe, main, hide):
    x = sg.data("x", [2])
    y, line = sg.exp(x), here()
    assert failure(exe, main, {x: [0, 100]}, [hide(y * 2)], line) == "inf in exp, HERE; its input was 100 at [1]"


def test_overflow_in_a_product_and_a_cast(exe, main):
    a, wide = sg.data("a", [2, 2]), sg.data("wide", [], "float64")
    y, line = sg.tanh(a @ (2 * a)), here()
    message = failure(exe, main, {a: [[1e30, 0], [0, 1]]}, [y], line)
    assert message == "inf in matmul, HERE; its inputs were f32[2,2] from 0 to 1e+30 and f32[2,2] from 0 to 2e+30"
    y, line = sg.tanh(wide.astype("float32")), here()
    assert failure(exe, main, {wide: 1e300}, [y], line) == "inf in cast, HERE; its input was 1e+300"


@pytest.mark.parametrize("how", ["constant", "fed", "where"])
def test_a_mask_is_no_alarm_and_hides_no_fault(exe, main, replays, how):
    mask = np.array([[0, -np.inf], [0, 0]], "float32")
    x, fed = sg.data("x", [2, 2]), sg.data("mask", [2, 2])
    scores, line = x * x * x, here()
    masked = sg.where(fed == 0, scores, -np.inf) if how == "where" else scores + (fed if how == "fed" else mask)
    weights = sg.softmax(masked)
    fetches = [weights, masked, *sg.gradients(weights[1, 0], x)]
    for _ in range(4):
        values = exe.run(main, {x: np.ones((2, 2)), fed: mask}, fetches)
        np.testing.assert_allclose(values[0], [[1, 0], [0.5, 0.5]])
        np.testing.assert_allclose(values[2], [[0, 0], [0.75, -0.75]])
    assert replays() <= 1
    assert failure(exe, main, {x: [[1, 1], [1, -1e15]], fed: mask}, fetches, line).startswith("-inf in multiply")


def test_a_row_that_is_all_mask(exe, main):
    x = sg.data("x", [2])
    total = sg.logsumexp(x)
    weights, line = sg.softmax(x), here()
    assert exe.run(main, {x: [-np.inf, -np.inf]}, [total])[0] == -np.inf
    assert exe.run(main, {x: [0, -np.inf]}, [weights])[0].tolist() == [1, 0]
    assert failure(exe, main, {x: [-np.inf, -np.inf]}, [weights], line).startswith("NaN in softmax, HERE")


@pytest.mark.parametrize("decomposed", [False, True])
def test_a_composite_that_ends_finite(exe, main, replays, decomposed):
    x, steps = sg.data("x", [2]), sg.create_parameter([], "int64", initializer=0)
    y = sg.softmax(x)
    sg.assign(steps + 1, steps)
    program = sg.passes.decompose(main) if decomposed else main
    exe.run(main.startup)
    for _ in range(3):
        assert exe.run(program, {x: [3e38, -3e38]}, [y])[0].tolist() == [1, 0]
    assert exe.scope[steps] == 3 and replays() <= 1


def test_a_fed_nan_is_an_error_only_if_it_gets_out(exe, main, replays):
    x = sg.data("x", [2])
    doubled = x * 2
    filled = sg.where(sg.isnan(doubled), 0, doubled)
    for _ in range(3):
        assert exe.run(main, {x: [np.nan, 1]}, [filled])[0].tolist() == [0, 2]
    assert replays() <= 1
    assert failure(exe, main, {x: [np.nan, 1]}, [sg.maximum(x, 0)]).startswith("NaN in the feed 'x'")


def test_a_replay_calls_no_python_op_twice(exe, main):
    calls = []
    noted = sg.custom_op("noted", lambda x: calls.append(1) or x - np.float32(1))
    x = sg.data("x", [2])
    y = noted(x)
    z, line = sg.log(y), here()
    assert exe.run(main, {x: [2, np.inf]}, [z])[0].tolist() == [0, np.inf]
    assert failure(exe, main, {x: [2, 1]}, [z], line) == "-inf in log, HERE; its input was 0 at [1]"
    assert len(calls) == 2


def test_collectives_are_checked_too(exe, main):
    x = sg.data("x", [2])
    y, line = sg.log(sg.distributed.all_reduce(x)), here()
    assert exe.run(main, {x: [1, 1]}, [y])[0].tolist() == [0, 0]
    assert failure(exe, main, {x: [1, 0]}, [y], line).startswith("-inf in log")


def test_other_errors_stay_as_they_are(exe, main):
    x, i = sg.data("x", [2]), sg.data("i", [], "int64")
    with pytest.raises(IndexError, match="index 5"):
        exe.run(main, {x: [1, 2], i: 5}, [sg.exp(x)[i]])


def test_healthy_training_is_unchanged(backend, main, replays):
    main.random_seed = main.startup.random_seed = 0
    x, y = sg.data("x", [8, 4]), sg.data("y", [8], "int64")
    net = sg.nn.Sequential(sg.nn.Linear(4, 8), sg.nn.ReLU(), sg.nn.Dropout(0.2), sg.nn.Linear(8, 3))
    loss = sg.cross_entropy(net(x), y)
    sg.optimizer.Adam(0.1).minimize(loss)
    feed, losses = {x: np.random.default_rng(0).normal(size=(8, 4)), y: np.arange(8) % 3}, []
    for check_nan in (False, True):
        exe = sg.Executor(backend, check_nan=check_nan)
        exe.run(main.startup)
        losses.append([exe.run(main, feed, [loss])[0] for _ in range(4)])
    np.testing.assert_allclose(*losses, rtol=1e-5)
    assert replays() == 0


def test_what_pointwise_primitives_say_of_their_finiteness_is_true():
    """A wrong claim would leave a fault unwatched."""
    largest = np.finfo("float32").max
    finite, others = np.float32([-largest, -1, 0, 1e-45, 1, largest]), np.float32([np.nan, np.inf, -np.inf])
    for name, definition in REGISTRY.items():
        if definition.kind is not Kind.POINTWISE or not isinstance(definition.compute, np.ufunc):
            continue
        compute, claims = definition.compute, definition.finiteness
        if "f" * compute.nin + "->f" not in compute.types:
            continue
        with np.errstate(all="ignore"):
            results = compute(*[finite[:, None], finite][: compute.nin])
            assert not claims.keeps_finite or np.isfinite(results).all(), name
            for position in (i for i in range(compute.nin) if i in claims.passes_on):
                operands = [others[:, None] if i == position else finite for i in range(compute.nin)]
                assert not np.isfinite(compute(*operands)).any(), name
