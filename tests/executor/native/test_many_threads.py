"""More threads never lengthen the longest one, and what is one sequence in itself is split too."""

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.passes.tuning import MatmulTuning, Tuning
from tools.bench.models import MODELS
from tools.bench.threads import growths, longest_share, longest_shares

EAGER = Tuning(
    min_work_per_thread=1,
    min_chunked_size=1,
    max_chunks=4,
    min_writes_per_thread=1,
    matmul=MatmulTuning(min_share=1, min_part_depth=4),
)
COUNTS = range(1, 65)
random = np.random.default_rng(0)


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return random.integers(-4, 5, shape).astype("float32")


def on_threads(threads, function, *arrays, tuning=EAGER):
    """The result, and the longest thread's share of the work."""
    with sg.program_guard(main := sg.Program()):
        feed = {sg.data(f"x{i}", array.shape, array.dtype): array for i, array in enumerate(arrays)}
        y = function(*feed)
    exe = sg.Executor(threads=threads, tuning=tuning)
    return exe.run(main, feed, [y])[0], longest_share(exe.plan_info(main, feed, [y]).kernels)


@pytest.mark.parametrize(("rows", "width", "count"), [(5, 1, 1009), (7, 3, 600), (300, 48, 101)])
def test_additions_at_indices_are_split(rows, width, count):
    table, ids, values = whole_numbers(rows, width), random.integers(rows, size=count), whole_numbers(count, width)
    got, share = on_threads(3, lambda t, i, v: sg.index_put(t, (i,), v, True), table, ids, values)
    np.add.at(table, ids, values)
    assert np.array_equal(got, table) and share < 0.45


def test_the_last_write_wins_when_threads_share_the_columns():
    table, ids, values = whole_numbers(4, 48), random.integers(4, size=101), whole_numbers(101, 48)
    got, share = on_threads(3, lambda t, i, v: sg.index_put(t, (i,), v), table, ids, values)
    for index, row in zip(ids, values):
        table[index] = row
    assert np.array_equal(got, table) and share < 0.45


@pytest.mark.parametrize("place", [0, 500, 1008])
def test_a_split_scatter_reports_a_bad_index(place):
    ids = np.zeros(1009, "int64")
    ids[place] = 9
    with pytest.raises(IndexError, match="index 9 "):
        on_threads(3, lambda t, i, v: sg.index_put(t, (i,), v, True), whole_numbers(5, 1), ids, whole_numbers(1009, 1))


@pytest.mark.parametrize(("op", "shape", "axis"), [("sum", (1009,), 0), ("max", (1009, 3), 0), ("sum", (2, 1009), 1)])
def test_a_reduction_of_prime_length_is_split(op, shape, axis):
    x = whole_numbers(*shape)
    x.reshape(-1)[-1] = 7
    got, share = on_threads(5, lambda x: getattr(sg, op)(x, axis=axis), x)
    assert np.array_equal(got, getattr(np, op)(x, axis)) and share < 0.3


@pytest.mark.parametrize("shape", [(2, 1280), (3, 5, 300)])
def test_threads_share_the_second_loop_if_the_first_is_short(shape):
    x, column = whole_numbers(*shape), whole_numbers(*shape[:-1], 1)
    row = x.reshape(-1, shape[-1])[0] if len(shape) == 2 else x[:, :1]
    got, share = on_threads(5, lambda x, column, row: x * column + row, x, column, row)
    assert np.array_equal(got, x * column + row) and share < 0.21


@pytest.mark.parametrize("depth", [1009, 600])
def test_a_deep_product_is_split_along_its_sum(depth):
    a, b = whole_numbers(depth, 1), whole_numbers(depth, 7)
    got, share = on_threads(5, lambda a, b: a[1:].T @ b[1:] + a.T @ b, a, b)
    assert np.array_equal(got, a[1:].T @ b[1:] + a.T @ b) and share < 0.3


@pytest.mark.parametrize("threads", [2, 7, 12])
def test_a_filters_gradient_is_split_over_images_and_rows(threads):
    x, w, g = whole_numbers(3, 2, 13, 9), whole_numbers(3, 2, 2, 2), whole_numbers(3, 3, 12, 8)
    got, _ = on_threads(threads, lambda x, w, g: sg.gradients((sg.conv2d(x, w) * g).sum(), w)[0], x, w, g)
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 2), (2, 3))
    assert np.array_equal(got, np.einsum("nchwij,nohw->ocij", windows, g))


def test_a_transformer_is_tiled_on_more_threads_than_it_has_sequences():
    shares = longest_shares("gpt", [11, 12, 16], depth=1)
    assert not growths(shares) and shares[12] < 1 / 11


def test_tiles_are_cut_along_a_later_axis_if_the_first_is_short():
    with sg.program_guard(main := sg.Program()):
        q, k, v = (sg.data(name, shape) for name, shape in zip("qkv", [(3, 2048, 32), (3, 32, 64), (3, 64, 32)]))
        y = sg.tanh(q @ k) @ v
    feed = {x: whole_numbers(*x.shape) / 8 for x in (q, k, v)}
    exe = sg.Executor(threads=8)
    tiles = exe.plan_info(main, feed, [y]).kernels[0]
    assert (tiles.kind, tiles.longest_share) == ("tiles", 1 / 8)
    np.testing.assert_allclose(exe.run(main, feed, [y])[0], np.tanh(feed[q] @ feed[k]) @ feed[v], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_longest_share_of_a_small_model_never_grows(name):
    shares = longest_shares(name, COUNTS)
    assert not growths(shares) and (name == "tiny" or shares[64] < 1 / 16)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "mobilenet", "unet", "bert", "lora", "long"])
def test_the_longest_share_of_a_real_size_model_never_grows(name):
    pytest.importorskip("torch")
    shares = longest_shares(name, COUNTS, depth=2 if name in ("mobilenet", "unet") else 1)
    assert not growths(shares) and shares[64] < 1 / 16
