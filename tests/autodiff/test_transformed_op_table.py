"""Every row of the op table under `vmap`, against a loop; and in forward and Taylor mode, against reverse mode."""

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.ir.context import eagerly
from tests.support.evaluating import assert_all_close
from tests.support.op_table import CASES, first_rows, leaves
from tests.support.op_table.base import values

ORDERS = 4
pytestmark = pytest.mark.filterwarnings("ignore:.*there is no path")  # through a rounding, say


def floats(case):
    return [i for i, x in enumerate(case.inputs) if x is not None and x.dtype.kind in "fc" and np.isfinite(x).all()]


def present(case):
    return [i for i, x in enumerate(case.inputs) if x is not None]


def each_of(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)


def other_row(case, places):
    """Inputs that differ at `places`: nearby floats, and the same integers in another order where the op takes that."""
    row = list(case.inputs)
    for i in places:
        row[i] = row[i] * 1.01 if row[i].dtype.kind in "fc" else np.roll(row[i], 1, 0) if row[i].ndim else row[i]
        try:
            with eagerly():
                case.function(*(x if x is None else sg.to_tensor(x) for x in row))
        except sg.Error:
            row[i] = case.inputs[i]
    return row


class Comparison:
    """Pairs of values that must be equal, all from one program."""

    def __init__(self):
        self.program, self.feed, self.pairs = sg.Program(), {}, []

    def data(self, array, dynamic=False):
        variable = sg.data(f"input{len(self.feed)}", [None] * array.ndim if dynamic else array.shape, array.dtype)
        self.feed[variable.name] = array
        return variable

    def add(self, what, got, expected):
        self.pairs += [(what, a, b) for a, b in zip(leaves(got), leaves(expected), strict=True)]

    def check(self, backend="numpy", tolerance=1e-9):
        results = sg.Executor(backend).run(self.program, self.feed, [v for _, *pair in self.pairs for v in pair])
        for (what, *_), got, expected in zip(self.pairs, results[::2], results[1::2]):
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype), what
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1) if expected.dtype.kind in "fc" else 0
            rtol = max(tolerance, 1e-5 * (expected.dtype in ("float32", "complex64")))
            assert np.allclose(got, expected, rtol, rtol * scale, equal_nan=True), what


def looped(function, in_axes):
    def loop(*arguments):
        count = next(x.shape[axis] for x, axis in zip(arguments, in_axes) if axis is not None)
        columns = [[x] * count if axis is None else sg.unstack(x, axis) for x, axis in zip(arguments, in_axes)]
        return [sg.stack(list(ys)) for ys in zip(*(leaves(function(*row)) for row in zip(*columns)))]

    return loop


def scanned(function):
    return lambda rows: sg.scan(lambda _, row: (None, function(row)), None, rows)[1]


def real_parts(outputs):
    """The float outputs, and a mix of each complex one's two parts."""
    inexact = [y for y in leaves(outputs) if y.dtype.kind in "fc"]
    return [(y * (1 + 2j)).real if y.dtype.kind == "c" else y for y in inexact]


def mixed(outputs):
    """A number that depends on every output, and not linearly."""
    return sg.add_n([sg.sin(y + 0.3).sum() for y in real_parts(outputs)] or [sg.zeros([])])


def mapped_arguments(comparison, case, places, last=False):
    """The arguments, with those at `places` batched along their first or last axis; and those axes."""
    axes = [x.ndim * last if i in places else None for i, x in enumerate(case.inputs)]
    pairs = zip(case.inputs, other_row(case, places), axes)
    arrays = [x if axis is None else np.stack([x, other], axis) for x, other, axis in pairs]
    return [None if x is None else comparison.data(x) for x in arrays], tuple(axes)


deterministic = [case for case in CASES if case.reference is not None and present(case)]


def check_vmap(case, choices):
    """Each choice is the places of the inputs to batch, and whether along their last axis."""
    comparison = Comparison()
    with sg.program_guard(comparison.program):
        for places, last in choices:
            arguments, axes = mapped_arguments(comparison, case, places, last)
            comparison.add(axes, sg.vmap(case.function, axes)(*arguments), looped(case.function, axes)(*arguments))
    comparison.check()


@each_of(first_rows(deterministic))
def test_vmap(case):
    check_vmap(case, [([i], True) for i in present(case)])


@pytest.mark.slow
@each_of(deterministic)
def test_vmap_with_each_input_and_all_batched(case):
    places = {(i,) for i in present(case)} | {tuple(present(case))}
    check_vmap(case, [(some, last) for some in sorted(places) for last in (False, True)])


@pytest.mark.slow
@each_of(deterministic)
def test_vmap_nested_and_under_and_over_gradients(case):
    comparison, first, last = Comparison(), present(case)[0], present(case)[-1]
    with sg.program_guard(comparison.program):
        arguments, axes = mapped_arguments(comparison, case, [last])
        sources = [arguments[i] for i in floats(case)]
        gradients = lambda *xs: sg.gradients(
            mixed(case.function(*xs)), [xs[i] for i in floats(case)], None, None, "zero"
        )
        if sources:
            comparison.add("over", sg.vmap(gradients, axes)(*arguments), looped(gradients, axes)(*arguments))
            totals = [mixed(transform(case.function, axes)(*arguments)) for transform in (sg.vmap, looped)]
            comparison.add("under", *(sg.gradients(total, sources, unconnected="zero") for total in totals))
        array = comparison.feed[arguments[first].name]
        arguments[first] = comparison.data(
            np.stack([array, array[::-1] if first == last else other_row(case, [first])[first]], -1)
        )
        outer = tuple(array.ndim if i == first else None for i in range(len(axes)))
        nested = [transform(transform(case.function, axes), outer)(*arguments) for transform in (sg.vmap, looped)]
        comparison.add("nested", *nested)
    comparison.check()


@each_of([case for case in CASES if case not in deterministic])
def test_vmap_of_random_and_creating_ops_is_a_scan(case):
    results = []
    for transform in (sg.vmap, scanned):
        comparison = Comparison()
        comparison.program.random_seed = 0
        with sg.program_guard(comparison.program):
            rows = [None if x is None else comparison.data(np.stack([x, x])) for x in case.inputs]
            outputs = transform(lambda row: leaves(case.function(*row[1:])))([sg.arange(2), *rows])
        results.append(sg.Executor("numpy").run(comparison.program, comparison.feed, outputs))
    assert_all_close(*results)


def along_a_curve(comparison, case):
    """The case's float outputs as its float inputs move along a curve, and the curve's parameter."""
    t = comparison.data(np.zeros(()))
    arguments = [None if x is None else comparison.data(x) for x in case.inputs]
    for i in floats(case):
        direction = values(*case.inputs[i].shape, seed=i + 7) * (1 - 0.5j if arguments[i].dtype.kind == "c" else 1)
        arguments[i] = arguments[i] + sg.expm1(t) * direction
    return real_parts(case.function(*arguments)), t


def check_derivatives(case, orders):
    comparison = Comparison()
    with sg.program_guard(comparison.program):
        outputs, t = along_a_curve(comparison, case)
        total = sg.add_n([(y * values(*y.shape, seed=3)).sum() for y in outputs] or [t])
        expected = total
        for order in range(1, orders + 1):
            (expected,) = sg.gradients(expected, t, unconnected="zero")
            found = sg.jvp(total, t, 1.0)[0] if order == 1 else sg.derivative(total, t, order)
            comparison.add(f"order {order}", found.astype("float64"), expected)
    comparison.check(tolerance=1e-8 if all(y.dtype == "float64" for y in outputs) else 1e-5)


differentiable = [case for case in CASES if floats(case)]


@each_of(first_rows(differentiable))
def test_forward_mode_to_second_order(case):
    check_derivatives(case, 2)


@pytest.mark.slow
@each_of(differentiable)
def test_taylor_mode_to_fourth_order(case):
    check_derivatives(case, ORDERS)


@pytest.mark.slow
@each_of([case for case in deterministic if floats(case)])
def test_repeated_gradients_in_one_coordinate(case):
    """They go by Taylor mode if the op keeps the coordinate's rows apart. A seed keeps them in reverse mode."""
    comparison, place = Comparison(), floats(case)[0]
    shape = case.inputs[place].shape
    with sg.program_guard(comparison.program):
        inputs = [None if x is None else comparison.data(x) for x in case.inputs]
        for axis in {0, len(shape) - 1} if shape else ():
            x = comparison.data(np.zeros((shape[axis], 1)))
            change = sg.sin(x @ np.array([[0.1, 0.2]])).sum(1).reshape([-1, *[1] * (len(shape) - 1 - axis)])
            moved = inputs[place] * (1 + change).astype(inputs[place].dtype)
            for y in real_parts(case.function(*inputs[:place], moved, *inputs[place + 1 :]))[:1]:
                plain = seeded = sg.sin(y + 0.3)
                for _ in range(3):
                    (plain,) = sg.gradients(plain, x, unconnected="zero")
                    (seeded,) = sg.gradients(seeded, x, sg.ones_like(seeded), unconnected="zero")
                comparison.add(axis, plain, seeded)
    comparison.check()
