"""The Winograd, depthwise and pooling kernels give what the interpreter gives, and are claimed only where they pay."""

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.errors import NonFiniteError
from staticgraph.passes.tuning import Tuning

EVERYWHERE = Tuning(min_winograd_gain=0, min_work_per_thread=1, skipped_passes=("row_tiling",))
rng = np.random.default_rng(0)


def with_gradients(function, *arrays):
    """A program, its feed, and as fetches the function's result and its gradients."""
    program, feed = sg.Program(), {f"x{i}": array for i, array in enumerate(arrays)}
    with sg.program_guard(program):
        inputs = [sg.data(name, array.shape, array.dtype) for name, array in feed.items()]
        y = function(*inputs)
        fetches = [y, *sg.gradients((y * rng.normal(size=y.shape)).sum(), inputs)]
    return program, feed, fetches


def kinds(exe, run):
    return [kernel.kind for kernel in exe.plan_info(*run).kernels]


def check(kind, count, function, *arrays, threads=2):
    run, exe = with_gradients(function, *arrays), sg.Executor(threads=threads, tuning=EVERYWHERE)
    assert kinds(exe, run).count(kind) == count
    for got, expected in zip(exe.run(*run), sg.Executor("numpy").run(*run), strict=True):
        scale = np.abs(expected[np.isfinite(expected)]).max()
        np.testing.assert_allclose(got, expected, 0, scale * (1e-5 if got.dtype == "float32" else 1e-13))


def normal(*shape, dtype="float32"):
    return rng.normal(size=shape).astype(dtype)


@pytest.mark.parametrize(
    ("image", "outputs", "padding", "threads"),
    [
        ((3, 8, 21, 18), 16, 1, 2),  # many tiles: the filters are kept, and each thread has its own sums
        ((5, 16, 30, 33), 8, (0, 3), 3),
        ((1, 40, 5, 3), 96, 1, 2),  # few tiles: they are kept, and the filters come in blocks
        ((2, 96, 3, 9), 24, [(0, 1), (2, 0)], 1),
    ],
)
def test_winograd(image, outputs, padding, threads):
    convolve = lambda x, w: sg.conv2d(x, w, padding=padding)
    check("winograd", 3, convolve, normal(*image), normal(outputs, image[1], 3, 3), threads=threads)


@pytest.mark.parametrize(
    ("image", "kernel", "options", "dtype"),
    [
        ((2, 8, 9, 22), (3, 3), {"padding": 1}, "float32"),
        ((1, 12, 10, 19), (3, 5), {"stride": (2, 3), "padding": (3, 2), "dilation": (2, 1)}, "float64"),
        ((3, 16, 37), (4,), {"stride": 2, "padding": "same", "dilation": 2}, "float32"),
    ],
)
def test_depthwise_with_an_epilogue(image, kernel, options, dtype):
    convolve = sg.conv2d if len(kernel) == 2 else sg.conv1d
    function = lambda x, w, b: sg.tanh(convolve(x, w, b, groups=image[1], **options))
    shapes = image, (image[1], 1, *kernel), image[1:2]
    check("depthwise", 3, function, *(normal(*shape, dtype=dtype) / 2 for shape in shapes))


@pytest.mark.slow
def test_the_kernels_stay_inside_their_buffers(monkeypatch):
    monkeypatch.setenv("STATICGRAPH_CHECK_MEMORY", "1")
    block = lambda x, w, d: sg.max_pool2d(sg.conv2d(sg.conv2d(x, w, padding=1), d, None, 2, 1, groups=8), 3, 2, 1)
    check("winograd", 3, block, normal(3, 8, 9, 14), normal(8, 8, 3, 3), normal(8, 1, 3, 3))


@pytest.mark.parametrize("options", [{"stride": 2, "padding": 1}, {"stride": (2, 3), "padding": (4, 0), "dilation": 2}])
def test_a_strided_input_gradient(options):
    check("strided", 1, lambda x, w: sg.conv2d(x, w, **options), normal(2, 19, 2, 9), normal(64, 19, 3, 3))


def test_a_first_layer_reads_its_few_channels_side_by_side():
    arrays = normal(2, 3, 12, 11), normal(16, 3, 5, 5)
    check("winograd", 0, lambda x, w: sg.conv2d(x, w, padding=2), *arrays)
    plan = sg.Executor(threads=1).plan_info(*with_gradients(lambda x, w: sg.conv2d(x, w, padding=2), *arrays))
    forward = next(kernel for kernel in plan.kernels if kernel.kind == "matmul")
    assert [level[:2] for level in forward.details.product.k[-2:]] == [(5, 3), (3, 1)]


def test_an_overlapping_average_pool_is_a_depthwise_convolution():
    check("depthwise", 2, lambda x: sg.avg_pool2d(x, 3, 2, 1, True, False), normal(2, 8, 8, 11))


@pytest.mark.parametrize("options", [{"stride": 2, "padding": 1}, {"stride": 1, "dilation": (2, 1), "ceil_mode": True}])
def test_max_pooling_picks_the_first_of_a_tie_and_keeps_nan(options):
    x = np.round(normal(2, 8, 37, 10))
    x[0, :, :4], x[1, 3, 20, 4:6] = -np.inf, np.nan
    check("max_pool", 2, lambda x: sg.max_pool2d(x, 3, **options), x)


def test_winograd_is_used_only_where_it_gains_and_can_be_turned_off(monkeypatch):
    convolve = lambda x, w: sg.conv2d(x, w, padding=1)
    large, small = (
        with_gradients(convolve, normal(*image), normal(32, 32, 3, 3)) for image in [(2, 32, 16, 16), (1, 32, 2, 2)]
    )
    assert "winograd" in kinds(sg.Executor(), large) and "winograd" not in kinds(sg.Executor(), small)
    assert "winograd" not in kinds(sg.Executor(tuning=Tuning(winograd=False)), large)
    monkeypatch.setenv("STATICGRAPH_WINOGRAD", "0")
    assert "winograd" not in kinds(sg.Executor(), large)


def test_a_nan_spreads_no_further_than_the_tiles_that_read_it():
    x = normal(2, 8, 16, 16)
    x[0, 0, 7, 5] = np.nan
    run = with_gradients(lambda x, w: sg.conv2d(x, w, padding=1), x, normal(8, 8, 3, 3))
    spoilt = np.isnan(sg.Executor(tuning=EVERYWHERE).run(*run)[0])
    assert spoilt[0, :, 6:9, 4:7].all() and spoilt.sum() == spoilt[0, :, 4:12, 4:8].sum()


def test_check_nan_names_the_convolution_that_overflows():
    run = with_gradients(lambda x, w: sg.conv2d(x, w), normal(1, 8, 8, 8) * 1e30, normal(8, 8, 3, 3) * 1e30)
    with pytest.raises(NonFiniteError, match=r"in conv2d, test_convolution_kernels\.py"):
        sg.Executor(check_nan=True, tuning=EVERYWHERE).run(*run)
