"""The default dtype, and what keeps a float64 program from dropping to float32 in silence."""

import math
import warnings

import numpy as np
import pytest

import staticgraph as sg
from tests.support.evaluating import evaluate

MAKERS = [
    lambda: sg.log(2 * np.pi), lambda: sg.arange(3) / 7, lambda: sg.linspace(0, 1, 3), lambda: sg.to_tensor([0.1]),
    lambda: sg.full([3], 0.1), lambda: sg.uniform([3]), lambda: sg.where(sg.arange(3) > 0, 0.1, 0.2),
    lambda: sg.mean(sg.arange(3)), lambda: sg.nn.Linear(1, 3).bias, lambda: sg.create_parameter([3]),
]  # fmt: skip


@pytest.fixture
def double():
    sg.set_default_dtype("float64")
    yield
    sg.set_default_dtype("float32")


@pytest.mark.parametrize("make", MAKERS)
def test_a_default_float32_warns_where_it_meets_float64(make):
    with pytest.warns(UserWarning, match="set_default_dtype") as caught:
        sg.to_tensor(np.ones(3)) + make()
    with sg.program_guard(sg.Program(), sg.Program()), pytest.warns(UserWarning, match="set_default_dtype"):
        sg.stack([sg.data("y", [], "float64"), make().sum()])
    assert caught[0].filename == __file__


def test_a_chosen_float32_does_not():
    y = sg.to_tensor(np.ones(3))
    with warnings.catch_warnings(action="error"):
        y + sg.to_tensor(np.ones(3, "float32")) + sg.cast(y, "float32") + sg.zeros([3]) + sg.to_tensor(0.1, "float32")
        with sg.program_guard(sg.Program()):
            sg.data("x", [3], "float32") * sg.data("y", [3], "float64")


def test_everything_follows_the_default_dtype(double):
    assert sg.get_default_dtype() == np.float64
    assert {make().dtype for make in [*MAKERS, lambda: sg.zeros([1]), lambda: sg.eye(2)]} == {np.dtype("float64")}
    assert sg.log(2 * np.pi).item() == pytest.approx(math.log(2 * np.pi), rel=1e-15)
    assert (sg.to_tensor(np.ones(1, "float32")) * 0.1).dtype == np.float32
    with sg.program_guard(sg.Program()):
        assert sg.data("x", [1]).dtype == np.float64


@pytest.mark.parametrize("wrong", ["int32", "complex64", "float16", None])
def test_the_default_is_a_real_float(wrong):
    with pytest.raises(sg.Error, match="expected"):
        sg.set_default_dtype(wrong)


def test_a_python_float_in_a_float64_loop_is_float64():
    def integrate(y):
        return sg.scan(lambda c, _: ((c[0] + 0.001, c[1] + 0.001 * sg.cos(c[0])), None), (0.0, y), length=100_000)[0]

    t, y = evaluate("native", integrate, np.float64(0))
    np.testing.assert_allclose([t, y], [100, 0.001 * np.cos(np.arange(100_000) / 1000).sum()], rtol=1e-8)


def test_many_equal_ids_keep_their_digits(backend):
    total = lambda x: sg.segment_sum(x, sg.arange(100_000) % 1, 1)
    terms = np.full(100_000, 0.1, "float32")
    np.testing.assert_allclose([evaluate(backend, total, terms), total(terms).numpy()], 10_000, rtol=1e-6)


def test_a_python_loop_keeps_the_digits_of_a_gradient():
    x = sg.to_tensor(1.0, stop_gradient=False)
    sum(0.1 * x for _ in range(3000)).backward()
    assert x.grad.item() == pytest.approx(300, rel=2e-6)


def test_a_carry_warns_only_if_it_stays_float32():
    with sg.program_guard(sg.Program()):
        x = sg.data("x", [], "float64")
        with warnings.catch_warnings(action="error"):
            assert sg.scan(lambda c, _: (c * x, None), 1.0, length=3)[0].dtype == np.float64
        with pytest.warns(UserWarning, match="set_default_dtype"):
            sg.scan(lambda t, _: (t + 0.1, t * x), 0.0, length=3)


def test_writing_a_double_into_float32_warns():
    doubles, out = sg.to_tensor(np.array([0.1, 0.2])), sg.zeros([2])
    with pytest.warns(UserWarning, match="set_default_dtype"):
        out[0] = doubles[0]
    with warnings.catch_warnings(action="error"):
        out[0], out[1:] = doubles[0].astype("float32"), np.array([0.2])


def test_a_long_product_with_a_broadcast_operand_keeps_its_digits():
    assert (sg.to_tensor(np.full(10**6, 0.1, "float32")) @ sg.ones([10**6])).item() == pytest.approx(1e5, rel=1e-3)


@pytest.mark.filterwarnings("error")
def test_a_table_of_large_integers_is_not_rounded_to_float32(backend):
    times, heights = 2**30 + np.arange(4), np.float32([0, 1, 4, 9])

    def look_up(times, heights):
        single = sg.cast(times, "float32")
        return (
            sg.searchsorted(times, 2**30 + 1.5),
            sg.searchsorted(single, times),
            sg.interp(2**30 + 1.5, times, heights),
        )

    place, places, height = evaluate(backend, look_up, times, heights)
    assert (place, places.tolist(), height, height.dtype) == (2, [0, 4, 4, 4], 2.5, "float32")
