"""Every row of the op table, eagerly and through to_static, to third order.

The expected derivatives are those of a static program, which test_op_table.py holds to finite differences.
"""

import numpy as np
import pytest

import staticgraph as sg
from tests.support.op_table import CASES, leaves
from tests.support.op_table.base import values
from tests.support.op_table.checks import assert_close, floats

ORDERS = 3
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)


def tensors(case, arrays=None):
    sources = floats(case) if arrays is None else ()
    arrays = case.inputs if arrays is None else arrays
    return [None if x is None else sg.to_tensor(x, stop_gradient=i not in sources) for i, x in enumerate(arrays)]


def derivatives(case, function, arguments, gradients):
    """The outputs, and then the gradients of a random projection of each order."""
    results, sources = leaves(function(*arguments)), [arguments[i] for i in floats(case)]
    parts = [sg.sin(y + values(*y.shape, seed=5)) for y in results if y.dtype.kind == "f"]
    for order in range(ORDERS if parts and sources else 0):
        grads = gradients(sg.add_n([part.sum() for part in parts]), sources, order + 1 < ORDERS)
        grads = [sg.zeros_like(x) if g is None else g for x, g in zip(sources, grads)]
        parts = [g * values(*g.shape, seed=order) for g in grads]
        results += grads
    return results


def eager_gradients(total, sources, create_graph):
    return sg.grad(total, sources, create_graph=create_graph, allow_unused=True)


def from_a_program(case):
    with sg.program_guard(program := sg.Program()):
        arguments, feed = case.declare()
        fetches = derivatives(case, case.function, arguments, lambda total, sources, _: sg.gradients(total, sources))
    return sg.Executor("numpy").run(program, feed, fetches)


@each_case
def test_eager_values(case):
    for dtype in [name for name in ("float64", "float32", "int32", "bool") if name[0] in case.kinds]:
        got = leaves(case.function(*tensors(case, case.cast(dtype))))
        with sg.program_guard(sg.Program()):
            declared = leaves(case.function(*case.declare(arrays=case.cast(dtype))[0]))
        assert [(type(y), y.spec) for y in got] == [(sg.Tensor, y.spec) for y in declared]
        if case.reference is not None:
            with np.errstate(all="ignore"):
                assert_close(got, leaves(case.reference(*case.cast(dtype))), 1e-12 if dtype == "float64" else 2e-6)


@pytest.mark.slow
@each_case
def test_three_orders_eagerly_and_converted(case):
    def seeded(function, *arguments):
        sg.seed(1)
        return function(*arguments)

    def run(function, arguments):
        return derivatives(case, function, arguments, eager_gradients)

    eager = seeded(run, case.function, tensors(case))
    expected = eager if case.reference is None else from_a_program(case)
    assert_close(eager, expected)
    outside = sg.to_static(case.function, backend="numpy")
    assert_close(seeded(run, outside, tensors(case)), expected)
    inside = sg.to_static(lambda *arguments: run(case.function, arguments), backend="numpy")
    assert_close(seeded(inside, *tensors(case)), expected)


@pytest.mark.parametrize("op", ["tanh", "matmul", "softmax", "layer_norm", "getitem", "dropout"])
def test_three_orders_through_a_natively_compiled_function(op):
    case, results = next(case for case in CASES if case.op == op), []
    for function in (case.function, sg.to_static(case.function)):
        sg.seed(1)
        results.append(derivatives(case, function, tensors(case), eager_gradients))
    assert_close(*results)
