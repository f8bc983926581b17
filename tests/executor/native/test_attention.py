"""The blockwise attention kernel, against the formula in NumPy and against the composite that it stands in for."""

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.passes.tuning import Tuning

ALWAYS = Tuning(min_attention_keys=1, min_work_per_thread=1)
RANDOM = np.random.default_rng(0)


def by_formula(q, k, v, g, mask, is_causal):
    scores = q @ k.mT / np.sqrt(q.shape[-1])
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), -1e300))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    slopes = g @ v.mT
    slopes = weights * (slopes - (weights * slopes).sum(-1, keepdims=True)) / np.sqrt(q.shape[-1])
    return [weights @ v, slopes @ k, slopes.mT @ q, weights.mT @ g]


def arrays(batch, queries, keys, width, value_width):
    shapes = {"q": (queries, width), "k": (keys, width), "v": (keys, value_width), "g": (queries, value_width)}
    return {name: RANDOM.standard_normal((*batch, *shape)) for name, shape in shapes.items()}


def recorded(feed, dtype="float64", mask=None, **options):
    (main := sg.Program()).random_seed = 0
    with sg.program_guard(main):
        q, k, v, g = (sg.data(name, array.shape, dtype) for name, array in feed.items())
        out = sg.scaled_dot_product_attention(q, k, v, mask, **options)
        return main, [out, *sg.gradients(out, [q, k, v], g)]


def natively(main, feed, fetches, kernels=2, threads=2):
    exe = sg.Executor(threads=threads, tuning=ALWAYS)
    assert [site.kind for site in exe.plan_info(main, feed, fetches).kernels].count("attention") == kernels
    return exe.run(main, feed, fetches)


def assert_close(got, expected, tolerance=1e-12):
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


@pytest.mark.parametrize(
    ("sizes", "dtype", "mask", "is_causal"),
    [
        (((2, 3), 131, 200, 12, 20), "float64", None, True),
        (((), 200, 70, 12, 20), "float64", None, True),
        (((3,), 65, 193, 32, 32), "float32", RANDOM.random((65, 193)) > np.linspace(0, 1.2, 65)[:, None], False),
        (((2, 2), 3, 100, 8, 8), "float64", np.where(np.arange(100) < [[[[0]]], [[[60]]]], -np.inf, 0.5), False),
    ],
    ids=["causal", "more queries than keys", "rows that see nothing", "left padding"],
)
def test_values_and_gradients(monkeypatch, sizes, dtype, mask, is_causal):
    monkeypatch.setenv("STATICGRAPH_CHECK_MEMORY", "1" * (sizes[1] == 3))
    main, fetches = recorded(feed := arrays(*sizes), dtype, mask, is_causal=is_causal)
    expected = by_formula(**feed, mask=mask, is_causal=is_causal)
    assert_close(natively(main, feed, fetches), expected, 1e-12 if dtype == "float64" else 1e-5)


def test_dropout_and_grouped_heads_draw_and_sum_as_the_composite_does():
    feed = arrays((2, 4), 70, 100, 8, 8)
    feed |= {name: feed[name][:, :2] for name in "kv"}
    main, fetches = recorded(feed, dropout_p=0.3, enable_gqa=True)
    for program in (main, main.clone(for_test=True)):
        assert_close(natively(program, feed, fetches), sg.Executor("numpy").run(program, feed, fetches))


def test_in_a_loop_and_at_a_higher_order():
    feed = arrays((2,), 70, 70, 8, 8)
    with sg.program_guard(main := sg.Program()):
        q, k, v, _ = (sg.data(name, array.shape, "float64") for name, array in feed.items())
        last, _ = sg.scan(lambda h, _: (sg.scaled_dot_product_attention(h, k, v), None), q, length=2)
        fetches = sg.gradients(sg.sin(last), [q, k])
        second = sg.gradients(fetches[0] ** 2, v)
    assert_close(natively(main, feed, fetches, kernels=3), sg.Executor("numpy").run(main, feed, fetches))
    assert_close(sg.Executor(tuning=ALWAYS).run(main, feed, second), sg.Executor("numpy").run(main, feed, second))


def test_both_directions_go_into_a_tile_of_rows():
    feed = {"x": RANDOM.standard_normal((6, 20, 8)), "weight": RANDOM.standard_normal((8, 8))}
    with sg.program_guard(main := sg.Program()):
        x, weight = (sg.data(name, array.shape, "float64") for name, array in feed.items())
        fetches = sg.gradients(sg.sin(sg.scaled_dot_product_attention(x @ weight, x, x, is_causal=True)), weight)
    exe = sg.Executor(threads=2, tuning=Tuning(min_attention_keys=1, always_tiles=True))
    assert [site.depth for site in exe.plan_info(main, feed, fetches).kernels if site.kind == "attention"] == [1, 1]
    assert_close(exe.run(main, feed, fetches), sg.Executor("numpy").run(main, feed, fetches))


def test_memory_is_linear_in_the_length():
    def arena_bytes(length):
        main, fetches = recorded(feed := arrays((1, 2), length, length, 32, 32), "float32", is_causal=True)
        return sg.Executor().plan_info(main, feed, [fetch.sum() for fetch in fetches]).arena_bytes

    assert arena_bytes(8192) < 8.1 * arena_bytes(1024)


def test_a_nan_query_gives_nan_even_where_all_its_keys_are_dropped():
    feed = arrays((), 40, 2, 8, 8)
    feed["q"][:, 0] = np.nan
    main, fetches = recorded(feed, dropout_p=0.75)
    for results in (natively(main, feed, fetches), sg.Executor("numpy").run(main, feed, fetches)):
        assert np.isnan(results[0]).all()
