"""A loop costs what it touches: ten times the length is about ten times the work and memory, gradients included."""

import contextlib
import functools
import os
import random
import re

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.passes.pipeline import verify_stage
from staticgraph.passes.tuning import Tuning
from tests.support.evaluating import assert_all_close, evaluate, orders

WIDTH = 4


def loop(step, start, n, **options):
    return sg.scan(lambda carry, t: (step(carry, t), None), start, sg.arange(1, n), **options)[0]


def read_a_table(x, n):
    return loop(lambda h, t: sg.sin(h + x[t] * x[t // 2, 1:2]), x[0], n)


def look_up_embeddings(x, n):
    return loop(lambda h, t: sg.tanh(h + sg.embedding(sg.stack([t, t // 3]), x).sum(0)), x[0], n)


def slide_a_window(x, n):
    return loop(lambda h, t: sg.sin(h * sg.dynamic_slice(x.T, t - 1, 2, axis=1).sum(1)), x[0], n)


def recur_on_the_past(x, n):
    return loop(lambda a, t: sg.index_put(a, t, sg.sin(a[t - 1]) + a[t // 2] * x[t]), x * 1, n)


def write_an_inner_axis(x, n):
    start = sg.zeros([2, n, WIDTH], x.dtype)
    return loop(lambda a, t: sg.index_put(a, (slice(None), t), sg.cos(a[:, t - 1] + x[t])), start, n)


def write_part_of_a_row(x, n):
    return loop(lambda a, t: sg.index_put(a, (t, slice(1, 3)), sg.sin(a[t - 1, :2] * a[0, 3])), x * 1, n)


def write_several_rows(x, n):
    return loop(lambda a, t: sg.index_put(a, sg.stack([t, t // 2, t // 3]), sg.sin(a[t - 1])), x * 1, n)


def swap_two_rows(x, n):
    return loop(lambda a, t: sg.index_put(sg.index_put(a, t, a[t // 2]), t // 2, a[t]), x * 1, n)


def write_in_a_branch(x, n):
    def step(a, t):
        return sg.cond(t % 3 > 0, lambda: sg.index_put(a, t, sg.sin(a[t - 1] * x[t])), lambda: a)

    return loop(step, x * 1, n)


def fill_a_table_by_two_loops(x, n):
    def row(a, i):
        return loop(lambda a, j: sg.index_put(a, (i, j), sg.sin(a[i - 1, j] * a[i, j - 1]) + x[i, j]), a, WIDTH)

    return loop(row, x * 1, n)


def write_in_a_while_loop(x, n):
    def body(t, a):
        return t + 1, sg.index_put(a, t, sg.sin(a[t - 1] + x[t]))

    return sg.while_loop(lambda t, a: t < n, body, [1, x * 1])[1]


def write_in_converted_code(x, n):
    def fill(x):
        out, h = sg.zeros_like(x), x[0]
        for t in range(sg.constant(n)):
            h = sg.sin(h + x[t])
            out[t] = h
        return out

    return sg.to_static(fill)(x)


LOOPS = [
    read_a_table, look_up_embeddings, slide_a_window, recur_on_the_past, write_an_inner_axis, write_part_of_a_row,
    write_several_rows, swap_two_rows, write_in_a_branch, fill_a_table_by_two_loops, write_in_a_while_loop,
    write_in_converted_code,
]  # fmt: skip
each_loop = pytest.mark.parametrize("function", LOOPS, ids=lambda function: function.__name__)


def table(n):
    return np.random.default_rng(0).uniform(-1, 1, (n, WIDTH))


def work(exe, main, feed, fetches):
    """The elements that one run's kernels go through."""
    exe.run(main, feed, fetches)
    report, info = sg.profile(main, exe, feed, fetches, runs=1), exe.plan_info(main, feed, fetches)
    sizes = [int(re.search(r"\[(\d+)", site.output)[1]) if site.output else 0 for site in info.kernels]
    return sum(size * kernel.calls for size, kernel in zip(sizes, report.kernels, strict=True)), info.arena_bytes


def recorded(function, n, order=1):
    with sg.program_guard(main := sg.Program()):
        y = function(x := sg.data("x", [n, WIDTH], "float64"), n)
        fetches = [y]
        for _ in range(order):
            fetches += sg.gradients(sg.sin(fetches[-1]), x)
    return main, {x: table(n)}, fetches


@pytest.mark.slow
@each_loop
def test_values_and_gradients_are_those_of_eager_mode(function):
    n = 40
    main, feed, fetches = recorded(function, n, order=2)
    expected = [function(x := sg.to_tensor(table(n), "float64", stop_gradient=False), n)]
    for _ in range(2):
        expected += sg.grad(sg.sin(expected[-1]), x, create_graph=True)
    exe = sg.Executor(tuning=Tuning(min_in_place_size=8, after_pass=verify_stage))
    assert_all_close(exe.run(main, feed, fetches), [y.numpy() for y in expected])


@each_loop
def test_cost_grows_as_the_length_does(function):
    (little, small), (much, large) = (work(sg.Executor(), *recorded(function, n)) for n in (256, 2048))
    assert much < 10 * little and large < 10 * small


def random_loop(seed):
    """Reads and writes of two arrays, mixed with branches and inner loops, as a function of Variables or Tensors."""
    rng = random.Random(seed)

    def index():
        rows = rng.choice(
            [lambda t: t, lambda t: t // 2, lambda t: -1 - t, lambda t: 3, lambda t: sg.stack([t, t // 2])]
        )
        columns = rng.choice([lambda t: slice(None), lambda t: t % WIDTH, lambda t: slice(1, 3), lambda t: 0])
        return lambda t: (rows(t), columns(t))

    def statements(depth):
        parts = [statement(depth) for _ in range(rng.randint(1, 3))]
        return lambda state, t, x: functools.reduce(lambda state, part: part(state, t, x), parts, state)

    def statement(depth):
        kind, at, source, adds = rng.randrange(8 if depth else 5), index(), index(), rng.random() < 0.3
        inner, other = (statements(depth - 1) if kind > 4 else None for _ in range(2))

        def run(state, t, x):
            a, b, h = state
            if kind == 0:
                return a, b, sg.sin(h + a[at(t)].sum() * x[source(t)].sum())
            if kind == 1:
                return sg.index_put(a, at(t), sg.sin(a[source(t)].sum() + h), adds), b, h
            if kind == 2:  # the old array is read after the write
                return a, sg.index_put(b, at(t), h, adds), h * sg.cos(b[source(t)].sum())
            if kind == 3:
                return b, a, h
            if kind == 4:
                return a, b, sg.sin(h + (x if adds else b).mean())
            if kind == 7:
                return sg.scan(lambda s, u: (inner(s, u + t // 2, x), None), state, sg.arange(2))[0]
            return sg.cond(t % 2 == 0, lambda: inner(state, t, x), lambda: other(state, t, x) if adds else state)

        return run

    body = statements(2)

    def function(x, n):
        a, b, h = loop(lambda state, t: body(state, t, x), (x * 1, sg.cos(x), x[0, 0]), 4)
        return a * b + h

    return function


@pytest.mark.parametrize("seed", range(int(os.environ.get("STATICGRAPH_LOOPS", 4))))
def test_a_random_loop_matches_eager_mode(seed):
    function, n = random_loop(seed), 40
    main, feed, fetches = recorded(function, n)
    y = function(x := sg.to_tensor(table(n), "float64", stop_gradient=False), n)
    exe = sg.Executor(tuning=Tuning(min_in_place_size=8, after_pass=verify_stage))
    assert_all_close(exe.run(main, feed, fetches), [y.numpy(), sg.grad(sg.sin(y), x)[0].numpy()])


def test_an_inner_loop_starts_from_only_one_total():
    def function(x):
        before, after = sg.sin(x), sg.cos(x)
        counts = loop(lambda total, t: total + sg.index_put(sg.zeros_like(x), t, 1.0, True), sg.zeros_like(x), 100)
        return [before + counts + after]

    x = table(100)
    assert_all_close(evaluate("native", function, x), [np.sin(x) + np.cos(x) + (np.arange(100) > 0)[:, None]])


def cache_program(slots):
    main, startup = sg.Program(), sg.Program()
    with sg.program_guard(main, startup):
        cache = sg.create_parameter([2, 3, slots, WIDTH], "float32", "cache", 0.0, trainable=False)
        t, token, other = sg.data("t", [], "int64"), sg.data("token", [3, WIDTH]), sg.data("other", [], "int64")
        for layer in range(2):
            sg.assign(sg.index_put(cache, (layer, slice(None), t), token + layer), cache)
        seen = cache[1, :, other + cache[0, 0, t, 0].astype("int64")]
    exe = sg.Executor()
    exe.run(startup)
    return exe, main, {"t": 5, "token": np.ones((3, WIDTH)), "other": 4}, [seen]


def test_writing_a_token_costs_the_same_in_any_cache():
    assert work(*cache_program(256)) == work(*cache_program(4096))


def test_a_failure_after_state_was_written_in_place_puts_it_back():
    exe, main, feed, fetches = cache_program(64)
    assert (exe.run(main, feed, fetches)[0] == 2).all()
    before = exe.scope["cache"]
    assert before.sum() == 3 * WIDTH * 3
    for failing in ({"token": np.full((3, WIDTH), 99)}, {"t": 6, "other": 64}, {"t": 64}):
        with pytest.raises(IndexError):
            exe.run(main, feed | failing, fetches)
        assert (exe.scope["cache"] == before).all()


def write_a_row(cache, t):
    return sg.index_put(cache, t, cache[t - 1] + 1)


def write_in_an_inner_branch(cache, t):
    return sg.cond(t % 2 == 1, lambda: write_a_row(write_a_row(cache, t), t + 1), lambda: cache)


def write_in_an_inner_loop(cache, t):
    return loop(lambda a, i: write_a_row(a, t + i), cache, 3)


def write_and_read_the_old_array(cache, t):
    written = write_a_row(cache, t)
    return sg.index_put(written, 0, (cache[::-1] * written).sum(0) + 1)


def branching_cache_program(write, slots):
    main, startup = sg.Program(), sg.Program()
    with sg.program_guard(main, startup):
        cache = sg.create_parameter([slots, WIDTH], "float32", "cache", 1.0, trainable=False)
        t, other = sg.data("t", [], "int64"), sg.data("other", [], "int64")
        sg.assign(sg.cond(t > 0, lambda: write(cache, t), lambda: cache), cache)
        seen = cache[other]
    return main, startup, [seen]


@pytest.mark.parametrize("write", [write_a_row, write_in_an_inner_branch])
def test_state_that_a_branch_writes_a_row_of_is_not_copied(write):
    def cost(slots):
        main, startup, fetches = branching_cache_program(write, slots)
        (exe := sg.Executor()).run(startup)
        return work(exe, main, {"t": 5, "other": 4}, fetches)

    assert cost(256) == cost(4096)


@pytest.mark.parametrize(
    "write", [write_a_row, write_in_an_inner_branch, write_in_an_inner_loop, write_and_read_the_old_array]
)
def test_a_failure_puts_back_state_that_a_branch_wrote(write):
    main, startup, fetches = branching_cache_program(write, 64)
    ours, reference = sg.Executor(), sg.Executor("numpy")
    for exe in (ours, reference):
        exe.run(startup)
        for t, other in [(5, 5), (7, 64), (0, 64), (63, 99), (0, 1), (9, 9), (64, 0)]:
            with contextlib.suppress(IndexError):
                exe.run(main, {"t": t, "other": other}, fetches)
    assert reference.scope["cache"].sum() > 64 * WIDTH
    np.testing.assert_array_equal(ours.scope["cache"], reference.scope["cache"])


def squarings(count):
    with sg.program_guard(main := sg.Program()):
        x, weight, trips = sg.data("x", [2, WIDTH]), sg.data("weight", [WIDTH, WIDTH]), sg.data("trips", [], "int64")
        y = x
        for _ in range(count):
            y = sg.while_loop(lambda t, h: t < trips, lambda t, h: (t + 1, sg.sin(h @ weight)), [0, y])[1]
        return main, {x: table(2), weight: table(WIDTH)}, sg.gradients(y, [x, weight])


def test_a_while_loops_gradient_costs_this_runs_trips():
    (main, feed, fetches), exe = squarings(1), sg.Executor()
    short = feed | {"trips": 3}
    before, results = work(exe, main, short, fetches)[0], exe.run(main, short, fetches)
    exe.run(main, feed | {"trips": 100_000}, fetches)
    assert work(exe, main, short, fetches)[0] == before
    assert all((a == b).all() for a, b in zip(exe.run(main, short, fetches), results))


def test_many_loops_grow_in_one_new_plan(caplog):
    main, feed, fetches = squarings(10)
    with caplog.at_level("INFO", "staticgraph"):
        sg.Executor("numpy").run(main, feed | {"trips": 100}, fetches)
    assert len(caplog.records) == 2


@pytest.mark.parametrize(
    ("length", "reverse", "dynamic"), [(7, False, False), (6, True, False), (7, True, True), (2, False, True)]
)
def test_checkpoints_change_no_value(backend, length, reverse, dynamic):
    def function(xs):
        results = []
        for checkpoint in (None, 3):
            step = lambda h, x: (sg.sin(h * x + 1), h * h)
            last, ys = sg.scan(step, xs[0], xs, reverse=reverse, checkpoint=checkpoint)
            body = lambda t, h: (t + 1, sg.sin(h * xs[t]))
            looped = sg.while_loop(lambda t, h: t < length, body, [0, last], checkpoint=checkpoint)[1]
            results.append([ys, looped, *orders(looped.sum() + ys.sum(), xs, 2 if backend == "numpy" else 1)])
        return results

    assert_all_close(*evaluate(backend, function, table(length), dynamic=dynamic))


def test_checkpoints_keep_the_draws():
    def draws(checkpoint):
        (main := sg.Program()).random_seed = 0
        with sg.program_guard(main):
            _, ys = sg.scan(lambda c, _: (c, sg.uniform([2])), 0.0, length=7, checkpoint=checkpoint)
        return sg.Executor("numpy").run(main, {}, [ys])[0]

    assert (draws(3) == draws(None)).all() and len(np.unique(draws(3))) == 14


@pytest.mark.parametrize("kind", ["scan", "while_loop"])
def test_checkpoints_save_memory(kind):
    def arena_bytes(checkpoint):
        with sg.program_guard(main := sg.Program()):
            x = sg.data("x", [256])
            if kind == "scan":
                y = sg.scan(lambda h, _: (sg.sin(h), None), x, length=1000, checkpoint=checkpoint)[0]
            else:
                y = sg.while_loop(lambda t, h: t < 1000, lambda t, h: (t + 1, sg.sin(h)), [0, x], checkpoint)[1]
            return work(sg.Executor(), main, {x: np.ones(256)}, sg.gradients(y, x))[1]

    assert arena_bytes(32) < arena_bytes(None) / 8


@pytest.mark.parametrize("steps", [0, 1.5, True])
def test_a_checkpoint_is_a_positive_int(steps):
    with pytest.raises(sg.Error, match="checkpoint"):
        sg.scan(lambda c, _: (c, None), 0.0, length=2, checkpoint=steps)


def test_a_long_sum_through_a_loop_keeps_its_digits(backend):
    steps = 1_000_000 if backend == "native" else 10_000

    def function(scale):
        return sg.gradients(sg.scan(lambda total, _: (total + 0.1 * scale, None), 0.0, length=steps)[0], scale)

    assert_all_close(evaluate(backend, function, np.float32(1)), [steps / 10], rtol=1e-6)
