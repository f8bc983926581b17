"""Norms and padding between two convolutions go through an image no more often than they must."""

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.passes.tuning import Tuning
from tests.support.op_table.checks import assert_close

SHAPE = (2, 16, 16, 8)  # channels last, as a convolution leaves it
IMAGE = np.random.default_rng(0).standard_normal(SHAPE, "float32")
TUNING = Tuning(min_chunked_size=1, max_chunks=4)


def passes_over_the_image(function):
    """The ops of each kernel that goes through all of it. The result is checked on the way."""
    with sg.program_guard(main := sg.Program()):
        y = function(sg.data("x", SHAPE).transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
    exe, feed = sg.Executor(threads=1, tuning=TUNING), {"x": IMAGE}
    assert_close(exe.run(main, feed, [y]), sg.Executor("numpy").run(main, feed, [y]), 1e-5)
    return [kernel.ops for kernel in exe.plan_info(main, feed, [y]).kernels if kernel.work >= 20 * IMAGE.size]


def test_group_norm_takes_both_moments_in_one_pass_and_its_activation_in_another():
    moments, result = passes_over_the_image(lambda x: sg.tanh(sg.group_norm(x, 2)))
    assert moments.count("sum") == 2 and "tanh" in result


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_padding_is_written_by_the_kernel_before_it(mode):
    (only,) = passes_over_the_image(lambda x: sg.pad(sg.tanh(x), [(0, 0), (0, 0), (1, 2), (2, 1)], mode))
    assert "tanh" in only


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "edge", "wrap"])
def test_padding_along_many_axes_is_numpys(mode):
    widths = [(1, 0), (0, 3), (2, 2), (1, 1)]
    with sg.program_guard(main := sg.Program()):
        y = sg.pad(sg.data("x", SHAPE), widths, mode)
    np.testing.assert_array_equal(sg.Executor().run(main, {"x": IMAGE}, [y])[0], np.pad(IMAGE, widths, mode))
