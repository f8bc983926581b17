"""The op table and random programs, on the XLA back end against the reference interpreter."""

import contextlib
import itertools

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.ir.dtypes import is_inexact
from staticgraph.ops.random import THREEFRY
from staticgraph.ops.registry import REGISTRY, Kind
from tests.support.op_table import CASES, leaves
from tests.support.op_table.base import values
from tests.support.op_table.checks import assert_close, floats, new_program
from tools.fuzz.compare import check
from tools.fuzz.generate import generate

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.slow


def with_gradients(case, outputs, arguments):
    sources = [arguments[i] for i in floats(case)]
    parts = [((y.real + y.imag) * values(*y.shape, seed=5)).sum() for y in outputs if is_inexact(y.dtype)]
    return outputs + (sg.gradients(sg.add_n(parts), sources, unconnected="zero") if parts and sources else [])


@pytest.fixture
def quick_compiles():
    """Without LLVM's optimisations. The other tests have them."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_values_and_gradients(case, quick_compiles):
    """Compiling is what takes time, so one step has every dtype, and the gradients in float64."""
    dtypes = [name for name in ("float64", "float32", "int32", "int64", "bool") if name[0] in case.kinds]
    program, feed, fetches = new_program(), {}, []
    with sg.program_guard(program):
        for dtype in dtypes if floats(case) else dtypes[:1]:
            arguments, fed = case.declare(arrays=case.cast(dtype))
            outputs = leaves(case.function(*arguments))
            fetches += with_gradients(case, outputs, arguments) if dtype == "float64" else outputs
            feed |= fed
    results = (sg.Executor(backend).run(program, feed, fetches) for backend in ("xla", "numpy"))
    for got, expected in zip(*results, strict=True):
        assert got.dtype == expected.dtype
        assert_close([got], [expected], 2e-6 if got.dtype in ("float32", "complex64") else 1e-12)


@pytest.mark.parametrize("seed", range(20))
def test_a_random_program(seed):
    script = generate(seed).on("xla")
    assert check(script.function(), script.settings._replace(variants=()))["xla"] == 1


EXTREMES = {
    "f": [0.0, -0.0, 1, -1, 0.5, -2.5, 3, -7, 1e-12, 0.999, 20, -20, 80, -80, 1e30, -1e30, np.inf, -np.inf, np.nan],
    "i": [0, 1, -1, 2, -3, 7, 65, 2**31 - 1, -(2**31)],
}
WITH_ATTRS = {
    "cast": [{"dtype": np.dtype(name)} for name in ("int32", "int64", "bool")],
    "bessel_i": [{"order": order, "scaled": order != 3} for order in (0, 2, 3, 12)],
    "polygamma": [{"order": order} for order in (0, 1, 2)],
}


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_pointwise_primitives_at_extremes(dtype):
    row = np.array(EXTREMES[dtype[0]], dtype)
    with sg.program_guard(program := sg.Program()):
        x, y, fetches = sg.data("x", [len(row)], dtype), sg.data("y", [len(row), 1], dtype), {}
        for op in (
            op for op in REGISTRY.values() if op.kind is Kind.POINTWISE and not op.may_fail and op is not THREEFRY
        ):
            for operands, attrs in itertools.product([[x], [x, y]], WITH_ATTRS.get(op.name, [{}])):
                with contextlib.suppress(TypeError, ValueError):  # another arity or dtype
                    fetches[f"{op.name} {attrs}"] = op(*operands, **attrs)
    results = (
        sg.Executor(name).run(program, {x: row, y: row[:, None]}, [*fetches.values()]) for name in ("xla", "numpy")
    )
    assert len(fetches) > 15
    for name, got, expected in zip(fetches, *results, strict=True):
        if is_inexact(got.dtype):
            limits = np.finfo(got.dtype)  # XLA flushes subnormal results to zero
            np.testing.assert_allclose(got, expected, limits.eps**0.7, limits.tiny, err_msg=name)
        else:
            np.testing.assert_array_equal(got, expected, name)
