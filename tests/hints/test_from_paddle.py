"""Each claim that docs/from-paddle.md makes about PaddlePaddle, and each formula in the hints, tried on PaddlePaddle.

CI does not install it. To run these: `pip install paddlepaddle==3.3.1 setuptools`, then `pytest tests/hints`.
"""

import functools
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import staticgraph as sg
from staticgraph.hints.table import NAMES

paddle = pytest.importorskip("paddle")
F, static = paddle.nn.functional, paddle.static
PAGE = (Path(__file__).parents[2] / "docs" / "from-paddle.md").read_text(encoding="utf-8")

_rng = np.random.default_rng(0)
ARRAYS = {
    name: _rng.standard_normal(shape).astype("float32")
    for name, shape in {
        "v": 4,
        "w": 3,
        "a": (3, 3),
        "b": (3, 3),
        "t": (2, 3, 4),
        "q": (2, 4, 6, 6),
        "grid": (2, 3, 3, 2),
    }.items()
} | {"ids": np.array([2, 0, 2])}


def evaluate(code, library, **names):
    """`paddle.` and `F.` stand for either library, so one text is the same call in both."""
    modules = {"paddle": library, "F": F if library is paddle else sg, "sg": sg}
    results = eval(code, modules | {name: library.to_tensor(array) for name, array in (ARRAYS | names).items()})
    return [np.asarray(result) for result in (results if isinstance(results, tuple | list) else [results])]


def agree(ours, theirs):
    return len(ours) == len(theirs) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and np.allclose(a, b, 1e-4, 1e-5) for a, b in zip(ours, theirs)
    )


# A call that both libraries take, and what gives PaddlePaddle's answer here.
SILENT = {
    "var": ("paddle.var(v)", "sg.var(v, ddof=1)"),
    "std": ("paddle.std(v)", "sg.std(v, ddof=1)"),
    "dot": ("paddle.dot(a, b)", "sg.sum(a * b, -1)"),
    "pad": ("F.pad(q, [1, 2])", "sg.pad(q, [(0, 0), (0, 0), (0, 0), (1, 2)])"),
    "split": ("paddle.split(v, [1, 3])", "sg.split(v, [1])"),
    "meshgrid": ("paddle.meshgrid(v, w)", "sg.meshgrid(v, w, indexing='ij')"),
    "cross": ("paddle.cross(a, b)", "sg.cross(a, b, axis=0)"),
    "softmax": ("paddle.softmax(q)", "sg.softmax(q, 1)"),
    "mean": ("paddle.mean(ids)", "sg.mean(ids).astype('int64')"),
    "full": ("paddle.full([2], 1)", "sg.full([2], 1.0)"),
    "one_hot": ("F.one_hot(ids, 3)", "sg.one_hot(ids, 3, 'float32')"),
    "sequence_mask": ("F.sequence_mask(ids)", "sg.sequence_mask(ids, dtype='int64')"),
    "normal": ("paddle.normal(0, 1, [3]) * 0", "sg.normal([3], 0, 1) * 0"),
    "linalg.norm": ("paddle.linalg.norm(a, 1)", "sg.linalg.norm(a.flatten(), 1)"),
    "linalg.svd": ("paddle.linalg.svd(t)[2].abs()", "sg.linalg.svd(t, full_matrices=False)[2].abs()"),
    "scaled_dot_product_attention": (
        "F.scaled_dot_product_attention(q, q, q)",
        "sg.scaled_dot_product_attention(*[q.swapaxes(1, 2)] * 3).swapaxes(1, 2)",
    ),
    "avg_pool2d": ("F.avg_pool2d(q, 3, 2, 1)", "sg.avg_pool2d(q, 3, 2, 1, count_include_pad=False)"),
    "AvgPool2D": ("paddle.nn.AvgPool2D(3, 2, 1)(q)", "sg.avg_pool2d(q, 3, 2, 1, count_include_pad=False)"),
    "grid_sample": ("F.grid_sample(q, grid)", "sg.grid_sample(q, grid, align_corners=True)"),
}


@pytest.mark.parametrize("name", SILENT)
def test_a_call_gives_another_answer_and_the_cure_gives_the_same(name):
    call, cure = SILENT[name]
    assert f"`{name}" in PAGE
    theirs = evaluate(call, paddle)
    assert not agree(evaluate(call, sg), theirs)
    assert agree(evaluate(cure, sg), theirs)


def test_the_starting_values():
    assert not sg.create_parameter([50], "float32").numpy().any()
    bound = np.sqrt(6 / 100)
    assert 0.8 * bound < np.abs(paddle.create_parameter([50], "float32").numpy()).max() <= bound
    assert 0.99 * bound < np.abs(paddle.nn.Embedding(50, 50).weight.numpy()).max() <= bound
    assert sg.nn.Embedding(50, 50).weight.numpy().std() == pytest.approx(1, 0.1)
    assert paddle.nn.Conv2D(8, 32, 3).weight.numpy().std() == pytest.approx(np.sqrt(2 / 72), 0.1)
    assert sg.nn.Conv2D(8, 32, 3).weight.numpy().std() == pytest.approx(np.sqrt(2 / 72), 0.1)


@pytest.mark.parametrize(("library", "slope"), [(paddle, 3), (sg, 1)])
def test_a_gradient_passes_assign_with_an_output_only_there(library, slope):
    x, output = library.to_tensor([1.0], stop_gradient=False), library.zeros([1])
    library.assign(x * 2, output)
    (output + x).sum().backward()
    assert x.grad.item() == slope


@pytest.mark.parametrize("library", [paddle, sg])
def test_views_state_dicts_and_cleared_gradients(library):
    is_theirs = library is paddle
    x = library.zeros([2, 2])
    row = x[0]
    row[1] = 5.0
    assert x.sum().item() == 5 * is_theirs
    layer = library.nn.Linear(1, 1)
    state = layer.state_dict()
    layer(library.ones([1, 1])).sum().backward()
    library.optimizer.SGD(1.0, parameters=layer.parameters()).step()
    assert state["bias"].item() == -1 * is_theirs
    layer.clear_gradients()
    assert layer.bias.grad.item() == 0 if is_theirs else layer.bias.grad is None


def test_batch_norm_statistics():
    x = ARRAYS["a"]
    theirs, ours = paddle.nn.BatchNorm1D(3, momentum=0.8), sg.nn.BatchNorm1D(3, momentum=0.2)
    theirs(paddle.to_tensor(x)), ours(x)
    assert_allclose(theirs._mean.numpy(), ours.running_mean.numpy(), 1e-5)
    assert_allclose(theirs._variance.numpy(), 0.8 + 0.2 * x.var(0), 1e-5)
    assert_allclose(ours.running_var.numpy(), 0.8 + 0.2 * x.var(0, ddof=1), 1e-5)


@pytest.mark.parametrize(
    ("name", "keyword", "theirs", "ours"),
    [
        ("nn.BatchNorm2D", "momentum", 0.9, 0.1),
        ("optimizer.RMSProp", "rho", 0.95, 0.99),
        ("optimizer.RMSProp", "epsilon", 1e-6, 1e-8),
        ("optimizer.Adagrad", "epsilon", 1e-6, 1e-10),
    ],
)
def test_defaults(name, keyword, theirs, ours):
    for library, default in [(paddle, theirs), (sg, ours)]:
        assert inspect.signature(member(library, name)).parameters[keyword].default == default


@pytest.mark.parametrize(("library", "step"), [(paddle, 1 / np.sqrt(0.25 + 1)), (sg, 1 / (np.sqrt(0.25) + 1))])
def test_rmsprop_adds_epsilon_inside_the_root_only_there(library, step):
    layer = library.nn.Linear(1, 1)
    layer.bias.sum().backward()
    library.optimizer.RMSProp(1.0, rho=0.75, epsilon=1.0, parameters=layer.parameters()).step()
    assert layer.bias.item() == pytest.approx(-step)


def rates(library, name, *arguments):
    """Those of the first five updates, with PaddlePaddle's schedule stepped after each."""
    schedule, found = getattr(library.optimizer.lr, name)(*arguments), []
    if library is sg:
        return [schedule(update) for update in range(5)]
    for _ in range(5):
        found.append(schedule())
        schedule.step()
    return found


def test_schedules():
    assert_allclose(rates(sg, "StepDecay", 1.0, 2), rates(paddle, "StepDecay", 1.0, 2))
    assert_allclose(rates(paddle, "CosineAnnealingDecay", 1.0, 2), [1, 0.5, 0, 0.5, 1], atol=1e-9)
    assert_allclose(rates(sg, "CosineAnnealingDecay", 1.0, 2), [1, 0.5, 0, 0, 0], atol=1e-9)
    assert rates(paddle, "NoamDecay", 4, 2)[0] == 0
    assert_allclose(rates(sg, "NoamDecay", 4, 2)[:4], rates(paddle, "NoamDecay", 4, 2)[1:])


def test_what_is_spelt_otherwise():
    for theirs, ours in [
        ("paddle.matmul(a, b, transpose_y=True)", "sg.matmul(a, b.mT)"),
        ("paddle.sum(a, 1, keepdim=True)", "sg.sum(a, 1, keepdims=True)"),
        ("F.cross_entropy(a, F.softmax(b), soft_label=True)", "sg.cross_entropy(a, sg.softmax(b))"),
        ("F.cross_entropy(a, ids[:, None])", "sg.cross_entropy(a, ids)"),
        ("paddle.reshape(t, [0, -1])", "sg.reshape(t, [t.shape[0], -1])"),
        ("paddle.gather(a, ids, 1)", "sg.take(a, ids, 1)"),
        ("F.softmax(q)", "sg.softmax(q)"),
    ]:
        assert agree(evaluate(ours, sg), evaluate(theirs, paddle)), theirs


def test_a_linear_layer_takes_their_weights():
    theirs, ours = paddle.nn.Linear(3, 2), sg.nn.Linear(3, 2)
    ours.set_state_dict({name: tensor.numpy() for name, tensor in theirs.state_dict().items()})
    assert_allclose(ours(ARRAYS["a"]), theirs(paddle.to_tensor(ARRAYS["a"])).numpy(), 1e-5)


@pytest.fixture
def their_programs():
    paddle.enable_static()
    with static.program_guard(main := static.Program(), startup := static.Program()):
        yield main, startup
    paddle.disable_static()


def test_their_programs(their_programs):
    main, startup = their_programs
    x = static.data("x", [None, 2], "float32")
    assert x.shape[0] == -1
    y = static.nn.fc(x, 1)
    updates, _ = paddle.optimizer.SGD(0.1).minimize(loss := y.sum())
    assert not any(isinstance(update, paddle.pir.Value) for update in updates)
    exe, feed = static.Executor(paddle.CPUPlace()), {"x": np.ones((1, 2), "float32")}
    exe.run(startup)
    assert len(exe.run(main, feed, [loss, [x, y]])) == 3
    other, weight = (
        static.Executor(paddle.CPUPlace()),
        next(p for p in main.global_block().all_parameters() if p.ndim == 2),
    )
    assert other.run(main, feed, [loss])  # with the first one's parameters
    assert np.array(static.global_scope().find_var(weight.name).get_tensor()).shape == (2, 1)


def member(root, path):
    return functools.reduce(getattr, path.split("."), root)


def test_each_name_that_the_page_gives_as_theirs_is_theirs():
    import paddle.decomposition
    import paddle.distributed.fleet
    import paddle.distributed.launch

    table = PAGE.partition("## Names")[2].partition("\n## ")[0]
    cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    names = [name.rstrip(".") for cell in cells for name in re.findall(r"`([\w.]+)", cell)]
    assert len(names) > 40
    roots = [paddle, static, static.nn, paddle.nn, paddle.optimizer, paddle.distributed, paddle.nn.Layer]

    def has(root, name):
        try:
            return member(root, name) is not None
        except AttributeError:
            return False

    keywords = inspect.signature(paddle.nn.Linear).parameters
    unknown = [name for name in names if name not in keywords and not any(has(root, name) for root in roots)]
    assert unknown == ["paddle2onnx"]  # a package of its own


def formulas():
    """The hints that are an expression in x and y alone, for a function that PaddlePaddle has."""
    for keys, hint in NAMES.items():
        try:
            variables = set(compile(hint, "", "eval").co_names) & {*re.findall(r"(?<![\w.])[a-z_]+\b(?!=)", hint)}
        except SyntaxError:
            continue
        if "x" in variables and variables <= {"x", "y", "sg"}:
            for name in keys.split():
                if function := getattr(F, name, None) or getattr(paddle, name, None):
                    yield pytest.param(function, hint, len(variables - {"sg"}), id=name)


UNCOMPARED = {
    "is_tensor", "in_dynamic_mode", "randn_like", "rand_like", "bernoulli", "empty_like",
    "increment", "shape", "rank", "numel", "mv",
    "bmm", "swapdims", "view_as_complex", "as_complex", "cholesky_inverse",
}  # fmt: skip


@pytest.mark.parametrize(("function", "hint", "count"), [row for row in formulas() if row.id not in UNCOMPARED])
def test_the_formula_of_a_hint(function, hint, count):
    x, y = ARRAYS["a"], ARRAYS["b"] if "**" not in hint else np.round(ARRAYS["b"])
    x = x + 1j * y if "real" in hint else np.abs(x) if "1j" in hint else x / 3 if "log" in hint else x
    (ours,) = evaluate(hint, sg, x=x, y=y)
    assert_allclose(ours, function(*map(paddle.to_tensor, [x, y][:count])).numpy(), 1e-4, 1e-6)
