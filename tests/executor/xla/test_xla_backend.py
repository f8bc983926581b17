"""The XLA back end behaves as the others do. It runs on JAX's default device."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
from staticgraph.ops.registry import REGISTRY, Kind, OpDef, no_gradient
from tests.ops.test_linalg import FAILURES
from tests.support.evaluating import evaluate
from tools.bench.kits import Staticgraph
from tools.bench.models import MODELS

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.slow

NOT_TRANSLATED = set()  # docs/xla.md names the ops that these are part of
LOWERED_AWAY = {"dim_value", "random_key", "train_mode", "sum_to", "update"}
SIZES = {
    "burgers": {"batch": 9, "width": 5, "depth": 2},
    "cnn": {"batch": 3, "side": 8, "channels": (3, 4, 2)},
    "gpt": {"batch": 2, "length": 5, "width": 8, "heads": 2, "depth": 1, "vocab": 11},
    "lstm": {"batch": 2, "length": 4, "width": 5, "vocab": 13},
}


def test_every_primitive_has_a_translation():
    from staticgraph.executor.xla.translate import is_translated

    primitives = [op for op in REGISTRY.values() if op.body is None and not op.is_identity and not op.is_call]
    assert {op.name for op in primitives if not is_translated(op)} - LOWERED_AWAY == NOT_TRANSLATED


def test_a_primitive_with_no_translation_is_refused_by_name():
    strange = OpDef("strange", Kind.ROUTINE, infer=lambda x: x, compute=np.negative, gradient=no_gradient)
    with pytest.raises(
        sg.errors.UnsupportedError, match="XLA back end cannot run the primitive 'strange'.*evaluating.py"
    ):
        evaluate("xla", strange, np.ones(2))


@pytest.mark.parametrize(("name", "dtype"), [*((name, "float64") for name in SIZES), ("gpt", "float32")])
def test_gradients_match_the_reference(name, dtype):
    model = MODELS[name](dtype, **SIZES[name])
    main, startup, loss = Staticgraph().build(model)
    fetches, results = [loss, *map(sg.grad_var_name, model.weights)], []
    for exe in (sg.Executor("xla"), sg.Executor("numpy")):
        exe.scope.update(model.weights)
        results.append(exe.run(main, model.batch, fetches, updates=[]))
    for got, expected in zip(*results, strict=True):
        assert got.dtype == dtype
        assert_allclose(got, expected, rtol=0, atol=100 * np.finfo(dtype).eps * np.abs(expected).max(initial=1))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_products_ask_for_full_precision_unless_the_executor_allows_less(precision):
    with sg.program_guard(main := sg.Program()):
        x = sg.data("x", [8, 8])
        y = x @ x
    _, _, plan = sg.Executor("xla", matmul_precision=precision).prepare(main, {x: np.eye(8)}, [y], None)
    assert ("highest" in plan.runner.compiled.as_text()) == (precision == "float32")


def test_convolution_and_attention_stay_whole():
    with sg.program_guard(program := sg.Program()):
        x, w = sg.data("x", [1, 2, 4, 4]), sg.data("w", [2, 2, 3, 3])
        fetches = [sg.scaled_dot_product_attention(x, x, x), *sg.gradients(sg.conv2d(x, w) ** 2, [x, w])]
    step = sg.Executor("xla").plan_info(program, {x: np.ones(x.shape), w: np.ones(w.shape)}, fetches).step
    types = {op.type for op in step.block.ops}
    assert {"conv2d", "conv_input_grad", "conv_weight_grad", "scaled_dot_product_attention"} <= types


@pytest.fixture(scope="module")
def regression():
    """Its ids can be out of range, and its dropout draws."""
    main, startup = sg.Program(), sg.Program()
    main.random_seed = 3
    with sg.program_guard(main, startup):
        table = sg.create_parameter([5, 2000], "float64", "table", np.arange(1e4).reshape(5, 2000) / 1e3)
        loss = sg.mean(sg.dropout(table[sg.data("ids", [None], "int64")], 0.25) ** 2)
        sg.optimizer.Momentum(0.1, 0.9).minimize(loss)

    def start(backend, **options):
        exe = sg.Executor(backend, **options)
        exe.run(startup)
        return exe, lambda ids=(0, -1, 2): exe.run(main, {"ids": list(ids)}, [loss])[0]

    start.program = main
    return start


def test_state_stays_on_the_device_until_it_is_looked_at(regression):
    (exe, step), (reference, reference_step) = regression("xla"), regression("numpy")
    for _ in range(3):
        assert_allclose(step(), reference_step(), rtol=1e-12)
    value = exe.scope.device_copies.values["table"]
    assert isinstance(value, jax.Array) and not np.allclose(exe.scope._arrays["table"], reference.scope["table"])
    assert_allclose(exe.scope["table"], reference.scope["table"], rtol=1e-12)
    assert exe.scope.device_copies.values["table"] is value
    for scope in (exe.scope, reference.scope):
        scope["table"] = np.ones((5, 2000))
    for ids in [(0, 1, 2), (4,), (4,), (3, 3, 3)]:
        assert_allclose(step(ids), reference_step(ids), rtol=1e-12)
    for name, array in pickle.loads(pickle.dumps(exe.scope)).items():
        assert_allclose(array, reference.scope[name], rtol=1e-12)


def test_back_ends_take_turns_on_one_scope(regression):
    (exe, step), (_, expected) = regression("xla"), regression("numpy")
    native = sg.Executor(scope=exe.scope)
    for _ in range(3):
        assert_allclose([step(), step()], [expected(), expected()], rtol=1e-12)
        native.run(regression.program, {"ids": [0, -1, 2]})
        expected()


@pytest.mark.parametrize("backends", [("xla", "native"), ("native", "xla")])
def test_a_checkpoint_moves_between_back_ends(regression, backends, tmp_path):
    (first, step), (second, resumed) = map(regression, backends)
    step(), step(), resumed(), resumed(), resumed()
    sg.save(regression.program, tmp_path / "checkpoint", first)
    sg.load(regression.program, tmp_path / "checkpoint", second)
    assert_allclose([resumed(), resumed()], [step(), step()], rtol=1e-12)


def test_a_failed_step_changes_nothing(regression):
    (_, step), (_, expected) = regression("xla"), regression("numpy")
    for _ in range(3):
        with pytest.raises(IndexError, match="index 7 is out of range for an axis of size 5.*test_xla_backend"):
            step([1, 7, -9])
        assert_allclose(step(), expected(), rtol=1e-12)


def test_state_shares_no_memory_with_feeds_fetches_or_other_state():
    with sg.program_guard(program := sg.Program(), sg.Program()):
        x, (a, b, c) = sg.data("x", [8192]), (sg.create_parameter([8192], name=name) for name in "abc")
        old = sg.assign(a)
        sg.assign(b, output=a), sg.assign(old, output=b), sg.assign(x, output=c)
    exe, feed = sg.Executor("xla"), sg.executor.arrays.aligned_copy(np.zeros(8192, "float32"))
    exe.scope.update({"a": feed + 1, "b": feed + 2, "c": feed})
    for turn in range(4):
        feed[:] = turn
        (fetched,) = exe.run(program, {x: feed}, [c])
        feed[:] = fetched[:] = -1
        assert [exe.scope[name][0] for name in "abc"] == [2 - turn % 2, 1 + turn % 2, turn]


def test_a_loop_grows_its_history_and_stops_at_a_failure():
    with sg.program_guard(program := sg.Program()):
        x, table, trips = sg.data("x", [], "float64"), sg.data("table", [40], "float64"), sg.data("trips", [], "int64")
        _, y = sg.while_loop(lambda i, y: i != trips, lambda i, y: (i + 1, y * x + table[i]), (0, x))
        (slope,) = sg.gradients(y, x)
    exe, feed = sg.Executor("xla"), {x: 1.0, table: np.zeros(40)}
    assert [exe.run(program, feed | {trips: n}, [slope])[0] for n in (0, 3, 40)] == [1, 4, 41]
    with pytest.raises(IndexError, match="index 40"):
        exe.run(program, feed | {trips: -1}, [y])


def test_python_ops_run_in_order_in_full_precision_and_their_errors_pass_through():
    seen = []

    def note(x):
        seen.append(x.item())
        if x > 5:
            raise ZeroDivisionError("too much")
        return x * 2

    double = sg.custom_op("double", note)
    twice = lambda x: sg.scan(lambda y, _: (double(y), ()), x, sg.arange(3))[0]
    assert evaluate("xla", twice, 1 + 2.0**-50) == 8 + 2.0**-47
    with pytest.raises(ZeroDivisionError, match="too much"):
        evaluate("xla", twice, 3.0)
    assert seen[3:] == [3, 6]


@pytest.mark.parametrize("dtype", ["bool", "int32", "int64", "float32", "complex128"])
def test_python_ops_take_every_dtype(dtype):
    x = np.arange(6).reshape(2, 3).astype(dtype) * (1 + 2j if dtype == "complex128" else True)
    assert_array_equal(evaluate("xla", sg.custom_op("turn", np.flip), x), np.flip(x), strict=True)


@pytest.mark.parametrize("message", FAILURES)
def test_a_bad_matrix_is_named(message):
    with pytest.raises(np.linalg.LinAlgError, match=message):
        evaluate("xla", FAILURES[message], np.stack([np.eye(3), np.diag([1.0, 1, 0])]))


def test_check_nan_and_the_profiler_work():
    with sg.program_guard(program := sg.Program()):
        y = sg.log(sg.data("x", [2]))
    exe = sg.Executor("xla", check_nan=True)
    assert_array_equal(exe.run(program, {"x": [1, 1]}, [y])[0], 0)
    with pytest.raises(FloatingPointError, match="log"):
        exe.run(program, {"x": [1, -1]}, [y])
    assert "xla" in str(sg.profile(program, exe, {"x": [1, 1]}, [y], runs=1))


def test_a_value_that_cannot_fit_is_named():
    with pytest.raises(MemoryError, match="cumsum.* 8000000000000 bytes"):
        evaluate("xla", lambda x: sg.cumsum(sg.broadcast_to(x, [10**12]))[-1], 1.0)


def test_jaxs_settings_and_ours_leave_each_other_alone():
    before = dict(jax.config.values)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.enable_x64(False):
        y = evaluate("xla", lambda x, row: x[sg.constant([1, 0])] + row, np.eye(2), np.full(2, 2.0**-40))
        assert jax.numpy.ones(1).dtype == "float32"
    assert y[0, 1] == 1 + 2.0**-40 and dict(jax.config.values) == before


def test_a_device_is_chosen_by_name():
    assert sg.Executor("xla", device="cpu").backend == sg.Executor("xla", device="cpu:0").backend == "xla"
    for name in ("abacus", "cpu:999", "cpu:x", ""):
        with pytest.raises(sg.Error, match="JAX has no device .*; it has '"):
            sg.Executor("xla", device=name)
    with pytest.raises(ValueError, match="needs backend='xla'"):
        sg.Executor(device="gpu")


def test_a_missing_jax_is_named():
    script = "import sys, staticgraph; sys.modules['jax'] = None; staticgraph.Executor('xla')"
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "MissingDependencyError: the XLA back end needs JAX" in errors


def test_a_converted_step_leaves_the_eager_weights_current():
    w = sg.create_parameter([], initializer=1.0)
    double = sg.to_static(lambda: sg.assign(w * 2, w), backend="xla")
    for expected in (2, 4, 8, 16):
        double()
        assert w.item() == expected
