"""`Print` writes what Python's own `print` would, line for line, whatever transforms or runs the program."""

import numpy as np
import pytest

import staticgraph as sg

X = np.array([1.0, 2.0, 3.0])


def printed(capsys):
    """Each line's message and numbers."""
    lines = [line.partition(":")[::2] for line in capsys.readouterr().out.splitlines()]
    return [(name, *map(float, text.partition("=")[2].strip(" []").split())) for name, text in lines]


def record(function, x=X):
    with sg.program_guard(main := sg.Program(), sg.Program()):
        return main, function(sg.data("x", ["n", *x.shape[1:]], x.dtype))


def run(function, backend="numpy", x=X, **options):
    main, fetches = record(function, x)
    return sg.Executor(backend, **options).run(main, {"x": x}, fetches)


def everywhere(x):
    sg.Print(x.sum(), "unused")
    twice = sg.Print(x[0], "twice") + sg.Print(x[0], "twice")

    def step(total, row):
        sg.Print(7, "invariant")
        sg.cond(row > 2.5, lambda: say(row, "large"), lambda: None)
        return sg.Print(total * row, "product"), None

    product, _ = sg.scan(step, twice, x)
    sg.scan(lambda _, row: (say(row, "reversed"), None), None, x, reverse=True)
    (power,) = sg.while_loop(lambda v: sg.Print(v, "tested") < 100, lambda v: [sg.Print(v * v, "squared")], [product])
    say(1, "last")
    return power


def say(x, message):
    sg.Print(x, message)


EVERYWHERE = [
    ("unused", 6), ("twice", 1), ("twice", 1),
    ("invariant", 7), ("product", 2), ("invariant", 7), ("product", 4), ("invariant", 7), ("large", 3), ("product", 12),
    ("reversed", 3), ("reversed", 2), ("reversed", 1), ("tested", 12), ("squared", 144), ("tested", 144), ("last", 1),
]  # fmt: skip


def test_the_text(capsys):
    assert sg.Print(sg.to_tensor([[1, 2], [3, 4]]), "m").numpy().tolist() == [[1, 2], [3, 4]]
    run(lambda x: [sg.Print(x * 1j), sg.Print(x[:0] > 0, "none")], "native")
    expected = "m: i64[2,2] =\n[[1 2]\n [3 4]]\nc128[3] = [0.+1.j 0.+2.j 0.+3.j]\nnone: bool[0] = []\n"
    assert capsys.readouterr().out == expected
    with pytest.raises(sg.errors.InvalidTypeError, match="Print: expected a string for the message"):
        sg.Print(X, X)


@pytest.mark.parametrize("backend", ["numpy", "native", pytest.param("xla", marks=pytest.mark.slow)])
def test_every_run_prints_everything_once_and_in_order(backend, capsys):
    if backend == "xla":
        pytest.importorskip("jax")
    main, y = record(everywhere)
    exe = sg.Executor(backend)
    assert exe.run(main, {"x": X}, y) == [144] and printed(capsys) == EVERYWHERE
    assert exe.run(main, {"x": X}) == [] and printed(capsys) == EVERYWHERE


def test_eager_and_converted_functions_print_alike(capsys):
    converted = sg.to_static(everywhere, backend="numpy")
    for function in (everywhere, converted, converted):
        x = sg.to_tensor(X, stop_gradient=False)
        function(x).backward()
        assert printed(capsys) == EVERYWHERE
        np.testing.assert_allclose(x.grad.numpy(), [576, 144, 96])  # of (2 * x0**2 * x1 * x2) ** 2


def test_pythons_own_branches_and_loops_are_kept_for_their_prints(capsys):
    @sg.to_static(backend="numpy")
    def function(x):
        for row in x:
            if row > 1.5:
                sg.Print(row, "row")

    function(sg.to_tensor(X))
    assert printed(capsys) == [("row", 2), ("row", 3)]


def second_order(x):
    (slope,) = sg.gradients(everywhere(x), x)
    return sg.gradients(slope[2], x)[0][2]


def recomputed(x):
    x.stop_gradient = False
    kept = everywhere(x) * 1
    sg.append_backward(kept * 1, checkpoints=[kept])
    return x.block.var("x@GRAD")[2]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (second_order, 32),
        (recomputed, 96),
        (lambda x: sg.jvp(everywhere(x), x, np.array([0.0, 0, 1]))[0], 96),
        (lambda x: sg.hessian(everywhere(x), x)[2, 2], 32),
        (lambda x: sg.gradients(sg.composite("inside")(everywhere)(x), x)[0][2], 96),
        (lambda x: sg.custom_vjp(everywhere, lambda xs, ys, gs: xs)(x), 144),
    ],
)
def test_derivatives_print_nothing_more(function, expected, capsys):
    assert run(function) == [expected] and printed(capsys) == EVERYWHERE


@pytest.mark.parametrize("options", [{}, {"check_nan": True}])
def test_a_run_that_starts_again_does_not_print_again(backend, options, capsys):
    def function(x):
        (y,) = sg.while_loop(lambda v: v < 40, lambda v: [sg.Print(v + x[0], "v")], [x[0]])
        return sg.gradients(y + sg.softmax(sg.where(x > 1, x, -np.inf)).sum(), x)[0][0]

    assert run(function, backend, **options) == [40]
    assert printed(capsys) == [("v", n) for n in range(2, 41)]


def test_a_checkpointed_or_widened_scan_prints_each_step_once(backend, capsys):
    def total(x, checkpoint):
        y, _ = sg.scan(lambda total, row: (total + sg.Print(row, "row"), None), 0.0, x, checkpoint=checkpoint)
        return [y, *sg.gradients(y, x)]

    for checkpoint in (None, 7):
        run(lambda x, checkpoint=checkpoint: total(x, checkpoint), backend, np.arange(300, dtype="float32"))
        assert printed(capsys) == [("row", n) for n in range(300)]


def test_vmap_prints_each_row_where_that_row_gets(capsys):
    def row(x):
        sg.Print(5, "shared")
        y = sg.cond(x > 1.5, lambda: sg.Print(x, "large"), lambda: sg.Print(-x, "small"))
        return sg.while_loop(lambda v: v < 3, lambda v: [sg.Print(v + 2, "raised")], [y])[0]

    expected = [("shared", 5), ("large", 2), ("large", 3), ("small", -1), ("raised", 1), ("raised", 4), ("raised", 3)]
    assert run(sg.vmap(row))[0].tolist() == [3, 4, 3] and printed(capsys) == expected
    assert sg.vmap(row)(sg.to_tensor(X)).tolist() == [3, 4, 3] and printed(capsys) == expected


def test_tiles_keep_the_order(capsys):
    with sg.program_guard(main := sg.Program()):
        hidden = sg.tanh(sg.data("x", [4096, 16]) @ np.eye(16))
        say(hidden.sum(), "first"), say(2, "second")
        y = hidden @ np.ones((16, 16))
    exe, feed = sg.Executor(threads=2), {"x": np.zeros((4096, 16))}
    assert "tiles" in [kernel.kind for kernel in exe.plan_info(main, feed, y).kernels]
    exe.run(main, feed, y)
    assert printed(capsys) == [("first", 0), ("second", 2)]


def test_a_print_asks_for_no_feed(capsys):
    with sg.program_guard(main := sg.Program()):
        x, label = sg.data("x", ["n"], "float64"), sg.data("label", ["m"])
        y = sg.Print(x, "x") * 2
        say(label.sum(), "label"), say(sg.zeros(label.shape), "sized")
    sg.Executor("numpy").run(main, {x: X}, y)
    assert printed(capsys) == [("x", 1, 2, 3)]


def test_passes_and_files_keep_it(capsys):
    main, y = record(everywhere)
    copies = [sg.passes.simplify(main), sg.passes.decompose(main), main.clone(for_test=True)]
    for program in [*copies, sg.Program.from_json(main.to_json())]:
        assert sg.Executor("numpy").run(program, {"x": X}, y.name) == [144] and printed(capsys) == EVERYWHERE


def test_onnx_leaves_it_out(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    main, y = record(everywhere)
    sg.onnx.export(tmp_path / "model.onnx", [main.find("x")], [y], sg.Executor())
    assert runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": X}) == [144]
