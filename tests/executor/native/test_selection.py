"""The kernels that sort and select, against NumPy."""

import numpy as np
import pytest

import staticgraph as sg
from tests.support.evaluating import evaluate


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("largest", [True, False])
def test_ties_nan_and_every_length(dtype, largest):
    rng, feed, fetches, expected = np.random.default_rng(0), {}, [], []
    with sg.program_guard(main := sg.Program()):
        for length, k in [(2, 1), (7, 3), (9, 1), (64, 32), (333, 5)]:
            array = rng.integers(-9, 9, (length, 20)).astype(dtype)
            if dtype == "float32":
                array[array == 8], array[array == -9], array[:, 0] = np.nan, -np.inf, np.nan
            feed[x := sg.data(f"x{length}", array.shape, dtype)] = array
            fetches += sg.topk(x, k, axis=0, largest=largest)
            ranks = np.nan_to_num(array.astype("float64"), nan=99)
            order = np.argsort(-ranks if largest else ranks, 0, "stable")[:k]
            expected += [np.take_along_axis(array, order, 0), order]
    exe = sg.Executor()
    assert [site.kind for site in exe.plan_info(main, feed, fetches).kernels].count("topk") == 5
    for got, wanted in zip(exe.run(main, feed, fetches), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


def awkward_rows(length, dtype):
    """Ties, extremes, all bits at random, one value, and rows in order and in reverse."""
    rng, info = np.random.default_rng(length), np.finfo(dtype) if "float" in dtype else np.iinfo(dtype)
    special = [info.min, info.max, 0, 1, -1] + ([-0.0, np.inf, -np.inf, np.nan, -np.nan] if "float" in dtype else [])
    bits = np.frombuffer(rng.bytes(length * np.dtype(dtype).itemsize), dtype)
    ramp, last = np.arange(length) - 5, np.arange(length) == length - 1
    rows = [rng.integers(-9, 9, length), bits, np.zeros(length), ramp, -ramp, last, last * -1]
    return np.stack([rng.choice(np.array(special, dtype), length), *(row.astype(dtype) for row in rows)])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_argsort_is_stable_at_every_length(dtype):
    for length in [1, 7, 112, 224, 225, 1000] + [1 << 17] * (dtype == "float64"):
        rows = awkward_rows(length, dtype)[: 3 if length > 1000 else None]
        np.testing.assert_array_equal(evaluate("native", sg.argsort, rows), np.argsort(rows, -1, "stable"))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_long_rows_give_the_first_extreme_or_the_first_nan(dtype):
    rows = awkward_rows(1029, dtype)
    if dtype == "float32":
        rows[3, -1] = np.nan
    got = evaluate("native", lambda x: [sg.argmax(x, 1), sg.argmin(x, 1, keepdims=True), sg.argmin(x[4:])], rows)
    for positions, expected in zip(got, [rows.argmax(1), rows.argmin(1, keepdims=True), rows[4:].argmin()]):
        np.testing.assert_array_equal(positions, expected, strict=True)
