"""Every row of the op table: values, dtypes, dynamic dims, and gradients to third order."""

import functools

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.passes import PRIMITIVES, decompose
from tests.support.op_table import CASES, first_rows, leaves
from tests.support.op_table.base import values
from tests.support.op_table.checks import assert_close, floats, new_program
from tools import op_docs

ORDERS = 3
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)


def each_of(cases):
    quick = {case.id for case in first_rows(cases)}
    rows = [pytest.param(case, id=case.id, marks=() if case.id in quick else pytest.mark.slow) for case in cases]
    return pytest.mark.parametrize("case", rows)


each_float_case = each_of([case for case in CASES if floats(case)])


def run(backend, program, feed, fetches):
    return sg.Executor(backend).run(program, feed, fetches) if fetches else []


def has_composites(program):
    return any(op.type not in PRIMITIVES for block in program.blocks for op in block.ops)


def fully_decomposed(program):
    decomposed = decompose(program)
    assert not has_composites(decomposed)
    return decomposed


def test_the_table_covers_every_public_op():
    assert {case.op for case in CASES} == set(op_docs.FUNCTIONS)


def test_the_list_of_ops_in_the_docs_is_current():
    assert op_docs.PAGE.read_text() == op_docs.render(), "run `python -m tools.op_docs`"


@each_case
def test_values(case, backend):
    dtypes = [name for name in ("float64", "float32", "int32", "int64", "bool") if name[0] in case.kinds]
    program, feed, outputs = new_program(), {}, {}
    with sg.program_guard(program):
        for dtype in dtypes if floats(case) else dtypes[:1]:
            arguments, fed = case.declare(arrays=case.cast(dtype))
            outputs[dtype] = leaves(case.function(*arguments))
            feed |= fed
    fetches = [y for ys in outputs.values() for y in ys]
    results = dict(zip(fetches, run(backend, program, feed, fetches)))
    assert [(y.shape, y.dtype) for y in fetches] == [(results[y].shape, results[y].dtype) for y in fetches]
    if has_composites(program):
        assert_close(run(backend, fully_decomposed(program), feed, fetches), [results[y] for y in fetches], 1e-6)
    if case.reference is None:  # a random op: the back ends draw the same
        assert_close([results[y] for y in fetches], run("numpy", program, feed, fetches), 1e-5)
        return
    for dtype, ys in outputs.items():
        with np.errstate(all="ignore"):
            expected = [np.asarray(y) for y in leaves(case.reference(*case.cast(dtype)))]
        assert [y.dtype.kind for y in ys] == [y.dtype.kind for y in expected]
        if case.op != "cast":
            assert {y.dtype.name for y in ys if y.dtype.kind == "f"} <= {dtype if dtype == "float64" else "float32"}
        assert_close([results[y] for y in ys], expected, 1e-12 if dtype == "float64" else 2e-6)


class Derivatives:
    """A case's gradients of each order. `totals[k]` is a random projection of order k, and `grads[k]` its gradients."""

    def __init__(
        self, case, unwanted=None, unused=None, dynamic=False, decompose_first=False, arrays=None, orders=ORDERS
    ):
        self.program = new_program()
        with sg.program_guard(self.program):
            arguments, self.feed = case.declare(dynamic, arrays)
            self.outputs = leaves(case.function(*arguments))
        self.sources = [arguments[i] for i in floats(case) if i != unwanted]
        self.is_composite = has_composites(self.program)
        if decompose_first:
            self.program = fully_decomposed(self.program)
        self.totals, self.grads = [], []
        with sg.program_guard(self.program):
            # The sine makes cotangents depend on the inputs, so a linear op's rule is differentiated too.
            used = [y for i, y in enumerate(self.outputs) if y.dtype.kind == "f" and i != unused]
            parts = [sg.sin(y + values(*shape, seed=5)) for y, shape in zip(used, output_shapes(case, unused))]
            for order in range(orders if used else 0):
                self.totals.append(sg.add_n([part.sum() for part in parts]))
                self.grads.append(sg.gradients(self.totals[-1], self.sources, unconnected="zero"))
                shapes = [self.feed[x.name].shape for x in self.sources]
                parts = [g * values(*shape, seed=order) for g, shape in zip(self.grads[-1], shapes)]

    @property
    def all_grads(self):
        return [g for grads in self.grads for g in grads]

    def run(self, backend="numpy", program=None):
        return run(backend, program or self.program, self.feed, self.all_grads)

    def check_against_finite_differences(self, case):
        executor, step = sg.Executor("numpy"), 1e-4

        def totals(x, shift):
            feed = self.feed | {x.name: self.feed[x.name] + shift}
            # A random op repeats its draws only in a fresh scope.
            return np.array(executor.run(self.program, feed, self.totals, scope=None if case.reference else sg.Scope()))

        results = self.run()
        for i, x in enumerate(self.sources if self.totals else []):
            direction = values(*x.shape, seed=9)
            near, far = (totals(x, n * step * direction) - totals(x, -n * step * direction) for n in (1, 2))
            slopes = [np.sum(grad * direction) for grad in results[i :: len(self.sources)]]
            expected = np.zeros(ORDERS) if case.op == "stop_gradient" else (8 * near - far) / (12 * step)
            np.testing.assert_allclose(slopes, expected, rtol=1e-7, atol=1e-8)
        return results


@functools.cache
def output_shapes(case, unused=None):
    with sg.program_guard(sg.Program()):
        outputs = leaves(case.function(*case.declare()[0]))
    return [y.shape for i, y in enumerate(outputs) if y.dtype.kind == "f" and i != unused]


def variants(case):
    """All gradients; then each input's gradient unwanted, and each output's cotangent absent, in turn."""
    yield {}
    yield from ({"unwanted": i} for i in floats(case) if len(floats(case)) > 1)
    yield from ({"unused": i} for i in range(len(output_shapes(case))) if len(output_shapes(case)) > 1)


@each_float_case
def test_gradients(case):
    is_first = case is next(other for other in CASES if other.op == case.op and floats(other))
    for variant in variants(case):
        if variant and not is_first:  # the rules are what varies, so the op's first case stands for the back ends
            Derivatives(case, **variant).check_against_finite_differences(case)
            continue
        plain = Derivatives(case, **variant)
        expected = plain.check_against_finite_differences(case)
        assert_close(plain.run("native"), expected)
        if plain.is_composite:
            decomposed = Derivatives(case, **variant, decompose_first=True)
            assert_close(decomposed.run("numpy"), expected)
            assert_close(decomposed.run("native"), expected)
        if not variant:
            assert_close(plain.run("numpy", fully_decomposed(plain.program)), expected)


@each_float_case
def test_dynamic_dims(case):
    fixed, dynamic = Derivatives(case, orders=2), Derivatives(case, dynamic=True, orders=2)
    expected = run("numpy", fixed.program, fixed.feed, fixed.outputs + fixed.all_grads)
    fetches = dynamic.outputs + dynamic.all_grads
    assert_close(run("numpy", dynamic.program, dynamic.feed, fetches), expected)
    assert_close(run("numpy", fully_decomposed(dynamic.program), dynamic.feed, fetches), expected)


@pytest.mark.slow
@each_float_case
def test_decomposing_first_keeps_the_gradients_at_kinks(case):
    ties = tuple(np.round(x) if i in floats(case) else x for i, x in enumerate(case.inputs))
    plain = Derivatives(case, arrays=ties)
    expected = plain.run()
    if plain.is_composite and all(np.isfinite(grad).all() for grad in expected):  # otherwise the ties are poles
        assert_close(Derivatives(case, arrays=ties, decompose_first=True).run(), expected, 1e-7)
