"""Programs that were written against the first release keep working. tests/io/test_file_compatibility.py has its files.

tests/data/release_0_1 holds its signatures, the code of its docs and programs that it saved. None is written again.
"""

import json
import lzma
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import staticgraph as sg
from tests.support.evaluating import evaluate
from tests.support.public_surface import current
from tests.system.test_docs import run_page

RELEASE = Path(__file__).parents[1] / "data" / "release_0_1"
SIGNATURES = json.loads((RELEASE / "signatures.json").read_text(encoding="utf-8"))


def takes_every_call(new, old):
    """Each parameter keeps its place, name and default, and what is added has a default."""

    def name(parameter):
        return parameter.lstrip(":").partition("=")[0]

    old = [
        parameter.replace("dtype='float32'", "dtype=None") for parameter in old
    ]  # the default dtype, until it is set
    by_position = [name(parameter) for parameter in old if parameter[0] not in ":*"]
    texts = {name(parameter): parameter.lstrip(":") for parameter in new}
    return (
        [parameter.partition("=")[0] for parameter in new[: len(by_position)]] == by_position
        and all(name(p) in texts and ("=" not in p or texts[name(p)] == p.lstrip(":")) for p in old)
        and all("=" in p or p[0] == "*" or name(p) in map(name, old) for p in new)
    )


def test_the_comparison_of_signatures():
    old = ["x", "axis=0", ":eps=1"]
    assert takes_every_call(["x=None", "axis=0", "more=2", "eps=1"], old)
    for new in (
        ["a", "axis=0", ":eps=1"],
        ["x", ":axis=0", ":eps=1"],
        ["x", "axis=1", ":eps=1"],
        old[:2],
        [*old, ":b"],
    ):
        assert not takes_every_call(new, old)


def test_every_released_name_takes_every_released_call():
    broken = []
    for path, old in SIGNATURES.items():
        new = current(path)
        if old == ["self", "*args", "**kwargs"] and path.startswith(("Tensor.", "Variable.")):  # it called the op
            old = ["self", *SIGNATURES[path.partition(".")[2].replace("astype", "cast")][1:]]
        elif path == "Program.to_dot":  # it passed its options on
            old = ["self", *SIGNATURES["viz.to_dot"][1:]]
        if old is not None and not takes_every_call(new, old):
            broken.append((path, old, new))
    assert len(SIGNATURES) > 600 and not broken


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(RELEASE.glob("*_page.txt")), ids=lambda page: page.stem)
def test_the_released_docs_run(page, tmp_path):
    run_page(page.read_text(encoding="utf-8"), page.stem, tmp_path)


X = np.array([1.0, 2.0, 3.0])
STACK = np.stack([X, X * X])


@pytest.mark.parametrize(
    ("forward", "infer", "expected"),
    [
        (lambda stack: stack * 2, None, STACK * 2),
        (lambda stack: stack.T, lambda x: (x[0][::-1], x[1]), STACK.T),
        (lambda stack: stack.cumsum(0), lambda x: x, STACK.cumsum(0)),
        (lambda stack: stack.sum(), lambda x: ((), "float64"), STACK.sum()),
        # and these are written for a list
        (lambda parts: parts[0] + parts[1], None, X + X * X),
        (lambda parts: sum(parts), lambda parts: parts[0], X + X * X),
        (np.concatenate, lambda parts: (sum(shape[0] for shape, _ in parts), "float64"), STACK.ravel()),
        (lambda parts: parts.pop(), lambda parts: (parts[0][0], "float64"), X * X),
    ],
)
def test_a_custom_op_that_is_written_for_the_stack_of_a_list_still_gets_that(forward, infer, expected):
    op = sg.custom_op("mine", forward, infer)
    assert_allclose(evaluate("numpy", lambda x: [op([x, x * x])], X)[0], expected)
    x = sg.to_tensor(X)
    assert_allclose(op([x, x * x]), expected)


def test_its_backward_gets_the_stack_too():
    op = sg.custom_op("cube", lambda stack: stack**3, backward=lambda xs, ys, gs: [3 * gs[0] * xs[0] ** 2])
    x = sg.to_tensor(X, stop_gradient=False)
    op([x, 2 * x]).sum().backward()
    assert_allclose(x.grad, 27 * X**2)


def as_arrays(items):
    return {name: np.array(elements, dtype).reshape(shape) for name, (dtype, shape, elements) in items.items()}


def check_saved_program(name, saved):
    program, expected = sg.Program.from_json(json.dumps(saved["program"])), as_arrays(saved["results"])
    for got, want in zip(
        sg.Executor("numpy").run(program, as_arrays(saved["feed"]), list(expected)), expected.values()
    ):
        assert_allclose(got, want, 1e-6, 1e-9, err_msg=name, strict=True)


@pytest.mark.slow
def test_its_saved_programs_of_every_op_type_give_its_results():
    """Rows of its op table with their gradients, as recorded or decomposed, and its NumPy back end's results."""
    rows = json.loads(lzma.decompress((RELEASE / "op_programs.json.xz").read_bytes()))
    assert len(rows) > 100
    for name, saved in rows.items():
        check_saved_program(name, saved)
