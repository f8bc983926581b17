"""Weights that a run does not change are packed once, held once, and noticed when they change."""

import copy
import tracemalloc

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.errors import InvalidValueError
from staticgraph.passes.tuning import MatmulTuning, Tuning

TUNING = Tuning(matmul=MatmulTuning(min_frozen_bytes=1 << 10, min_share=100))


class Layer:
    """`y = sin(x @ w)`, with `w` stored as PyTorch does if it is transposed."""

    def __init__(self, rows=3, depth=700, columns=101, is_transposed=True, dtype="float32", **options):
        self.rng, self.program, self.is_transposed = np.random.default_rng(0), sg.Program(), is_transposed
        self.x = (self.rng.normal(size=(rows, depth)) / depth**0.5).astype(dtype)
        with sg.program_guard(self.program, sg.Program()):
            self.w = sg.create_parameter([columns, depth] if is_transposed else [depth, columns], dtype, name="w")
            self.product = sg.data("x", ["rows", depth], dtype) @ (self.w.T if is_transposed else self.w)
            self.y = sg.sin(self.product)
        self.exe = sg.Executor(threads=2, tuning=TUNING, **options)
        self.exe.scope["w"] = self.weights()

    def weights(self):
        return self.rng.normal(size=self.w.shape).astype(self.w.dtype)

    def run(self, fetch=None):
        return self.exe.run(self.program, {"x": self.x}, [self.y if fetch is None else fetch])[0]

    def check(self, w):
        np.testing.assert_allclose(self.run(), np.sin(self.x @ (w.T if self.is_transposed else w)), atol=1e-5)

    def pack(self):
        for _ in range(200):
            self.run()
            if self.is_packed:
                return
        raise AssertionError("it was never packed")

    @property
    def is_packed(self):
        return "w" in self.exe.scope.packed.forms


def to_bfloat16(x):
    """Eight significant bits, to even at a tie."""
    exponent = np.maximum(np.frexp(x)[1], -125) - 8
    with np.errstate(over="ignore"):
        return np.ldexp(np.rint(np.ldexp(x.astype("float64"), -exponent)), exponent).astype("float32")


@pytest.mark.parametrize(
    ("rows", "is_transposed", "dtype"), [(1, True, "float32"), (200, True, "float64"), (13, False, "float32")]
)
def test_both_forms_give_the_same_bits(rows, is_transposed, dtype):
    layer = Layer(rows, is_transposed=is_transposed, dtype=dtype)
    w, first = layer.exe.scope["w"], layer.run()
    assert not layer.is_packed
    layer.pack()
    np.testing.assert_array_equal(layer.run(), first)
    layer.check(w)
    np.testing.assert_array_equal(layer.exe.scope["w"], w)
    np.testing.assert_array_equal(copy.deepcopy(layer.exe.scope)["w"], w)
    assert layer.is_packed


def test_a_wide_mlp_on_one_row_is_packed_and_not_tiled():
    with sg.program_guard(main := sg.Program(), startup := sg.Program()):
        up, down = sg.create_parameter([512, 2048]), sg.create_parameter([2048, 512])
        y = sg.relu(sg.data("x", [1, 512]) @ up) @ down
    exe = sg.Executor(threads=2)
    exe.run(startup)
    first, _, last = (exe.run(main, {"x": np.ones((1, 512))}, [y]) for _ in range(3))
    assert set(exe.scope.packed.forms) == {up.name, down.name}
    np.testing.assert_array_equal(first, last)


def test_the_weight_is_held_once():
    Layer().pack()
    tracemalloc.start()
    try:
        layer = Layer()
        layer.pack()
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    finally:
        tracemalloc.stop()
    assert sum(trace.size >= 4 * layer.w.size for trace in arrays.traces) == 1


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("how", ["set", "replace", "load", "assign", "in place"])
def test_every_change_is_noticed(how, precision, tmp_path):
    layer = Layer(matmul_precision=precision)
    scope, new = layer.exe.scope, to_bfloat16(layer.weights())
    with sg.program_guard(writer := sg.Program(), sg.Program()):
        w = sg.create_parameter(new.shape, name="w")
        sg.assign(0 * w + sg.data("new", new.shape), w)
    layer.exe.run(writer, {"new": new})  # so that its plan has met the array
    sg.save(layer.program, tmp_path / "saved", scope)
    scope["w"] = layer.weights()
    layer.pack()
    if how == "replace":
        del scope["w"]
    if how in ("set", "replace"):
        scope["w"] = new
    elif how == "load":
        sg.load(layer.program, tmp_path / "saved", scope)
    elif how == "assign":
        layer.exe.run(writer, {"new": new})
    else:
        scope.arrays["w"][...] = new
    for _ in range(10):
        layer.check(new)


def test_other_readers_get_the_array_back_and_seldom_have_to():
    layer, packings = Layer(), 0
    w = layer.exe.scope["w"]
    for _ in range(100):
        layer.run()
        packings += layer.is_packed
        np.testing.assert_array_equal(layer.run(layer.w), w)
    assert 0 < packings <= 4


@pytest.mark.parametrize("is_transposed", [True, False])
def test_bfloat16_rounds_the_weights_to_nearest_even_and_keeps_the_state(is_transposed):
    layer = Layer(rows=1, is_transposed=is_transposed, matmul_precision="bfloat16")
    w = layer.weights()
    matrix = w.T if is_transposed else w
    nan = np.array(0x7F800001, "uint32").view("float32")
    matrix[0, :8] = 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-23, -np.inf, nan, 3.4e38, 1e-39, -(2 - 2**-9)
    layer.exe.scope["w"] = w
    with np.errstate(invalid="ignore"):
        rounded = to_bfloat16(matrix)
        np.testing.assert_allclose(layer.run(layer.product), layer.x.astype("float64") @ rounded, atol=1e-5)
    layer.x = np.eye(1, 700, dtype="float32")
    np.testing.assert_array_equal(layer.run(layer.product), rounded[:1])
    np.testing.assert_array_equal(layer.exe.scope["w"], w)


def test_bfloat16_serves_a_loop_and_leaves_many_rows_and_float64_alone():
    layer = Layer(depth=101, is_transposed=False, matmul_precision="bfloat16")
    w, h = layer.exe.scope["w"], layer.x
    with sg.program_guard(layer.program):
        last, _ = sg.scan(lambda h, _: (sg.sin(h @ layer.w) / 10, None), layer.program.variables["x"], length=5)
    for _ in range(5):
        h = np.sin(h @ to_bfloat16(w)) / 10
    np.testing.assert_allclose(layer.run(last), h, atol=5e-6)
    for other in (Layer(rows=40, matmul_precision="bfloat16"), Layer(dtype="float64", matmul_precision="bfloat16")):
        other.check(other.exe.scope["w"])


def test_an_unknown_precision_is_refused():
    with pytest.raises(InvalidValueError, match="'float32' or 'bfloat16' for matmul_precision, got 'half'"):
        sg.Executor(matmul_precision="half")
