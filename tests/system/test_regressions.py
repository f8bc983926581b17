"""Faults that the random programs found, each shrunk to a few ops."""

import numpy as np
import pytest

import staticgraph as sg
from tools.fuzz.compare import Settings, check


def test_a_matmul_with_an_epilogue_in_tiles_of_one_column():
    def build(inputs):
        a, b = inputs.feed(1, (1, 16), "float64", "normal"), inputs.feed(2, (16, 2), "float64", "normal")
        return [sg.tanh(a @ b)]

    assert check(build, Settings(threads=2, splits_everything=True))["with tiles"]


def test_moving_a_transpose_past_an_op_whose_other_operand_has_none_ends():
    def build(inputs):
        x, y = inputs.feed(1, (2, 3, 4), "float32", "normal"), inputs.feed(2, (3, 4, 2), "float32", "normal")
        return [sg.transpose(x, [1, 2, 0]) * y]

    check(build, Settings())


def test_a_gradient_summed_over_a_dynamic_dim_of_one_keeps_negative_zeros(backend):
    main = sg.Program()
    with sg.program_guard(main, sg.Program()):
        w, x = sg.data("w", [1]), sg.data("x", [None])
        grads = sg.gradients(w * x, w)
    assert np.signbit(sg.Executor(backend).run(main, {"w": [1.0], "x": [-0.0]}, grads)[0]).all()


@pytest.mark.parametrize("shape", [[3, 4], [None, None]])
def test_a_diagonals_gradient_keeps_negative_zeros_whatever_dims_are_known(backend, shape):
    main = sg.Program()
    with sg.program_guard(main, sg.Program()):
        x = sg.data("x", shape)
        grads = sg.gradients(sg.diagonal(x, 1) * -0.0, x)
    (grad,) = sg.Executor(backend).run(main, {"x": np.ones((3, 4))}, grads)
    np.testing.assert_array_equal(np.signbit(grad), np.eye(3, 4, 1))


def test_a_scan_of_no_steps_is_not_tiled():
    def build(inputs):
        x = inputs.feed(1, (6,), "float64", "normal")
        return [sg.scan(lambda carry, _: (carry, carry), x, None, length=0)[1]]

    assert not check(build, Settings(splits_everything=True))["with tiles"]


def test_a_short_float32_sum_may_cancel_onto_a_narrow_peak():
    def build(inputs):
        x = inputs.state(2, (9, 4, 129, 5), "int32", "special") / (
            abs(inputs.feed(4, (9, 4, 129, 1), "int64", "normal")) + 1
        )
        return [sg.exp(-abs(x - sg.sum(x, axis=3, keepdims=True)))]

    assert check(build, Settings(runs=1))["estimated"]


def test_a_loops_gradient_gives_zeros_to_a_carry_that_eager_mode_never_reaches():
    def build(inputs):
        x = inputs.feed(1, (40,), "float32", "special")
        (last, _), _ = sg.scan(lambda c, row: ([c[1], row], row), [x, x / x], sg.ones([3, 40]))
        return inputs.gradients(last + x, [x])

    assert check(build, Settings(variants=("eager",)))["eager"]


def test_two_slices_gradients_that_are_added_in_place_clear_each_others_negative_zeros():
    def build(inputs):
        x = inputs.feed(1, (4096,), "float64", "normal")
        return inputs.gradients(x[5:9] * -0.0 + x[20:24] * -0.0, [x])

    check(build, Settings())
