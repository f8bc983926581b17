"""One plan serves many sizes of the dynamic dims, and gives the same bits whichever came first."""

import itertools
import math
import operator
import random

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.executor.formulas import Formulas
from staticgraph.ir.extents import Family, NeedsFixedSize, Sizes, common_divisor, divides
from staticgraph.passes.pipeline import verify_stage
from staticgraph.passes.tuning import MatmulTuning, Tuning
from tests.support.op_table import CASES, first_rows, leaves
from tests.support.op_table.checks import assert_close, floats, new_program

LOW = {
    "min_work_per_thread": 1,
    "min_chunked_size": 1,
    "max_chunks": 3,
    "min_writes_per_thread": 1,
    "min_blocked_size": 1,
    "min_attention_keys": 4,
    "matmul": MatmulTuning(min_share=1, min_part_depth=3),
}
SMALL_BLOCKS = MatmulTuning(
    slice_bytes=2048, slice_depth=32, kept_bytes=8192, shared_bytes=16384, block_rows=24, epilogue_bytes=2048,
    far_b_bytes=1024, far_c_bytes=1024, page_bytes=288, min_share=1, min_part_depth=40,
)  # fmt: skip


class Counting:
    """An executor that counts how often it lowers a step."""

    def __init__(self, threads=2, cache_bytes=1 << 30, **tuning):
        self.lowerings = 0
        self.exe = sg.Executor(threads=threads, cache_bytes=cache_bytes, tuning=Tuning(after_pass=self.see, **tuning))

    def see(self, name, program):
        self.lowerings += name == "lower"
        verify_stage(name, program)


def normal(rng, *shape):
    return rng.standard_normal(shape, "float32")


def mlp():
    x, y = sg.data("x", [None, 12]), sg.data("y", [None], "int64")
    loss = sg.cross_entropy(sg.nn.Linear(24, 5)(sg.tanh(sg.nn.Linear(12, 24)(x))), y)
    return loss, lambda rng, n, _: {"x": normal(rng, n, 12), "y": rng.integers(0, 5, n)}


def encoder():
    ids, y = sg.data("ids", [4, "length"], "int64"), sg.data("y", [4], "int64")
    h = sg.nn.Embedding(30, 8)(ids) + sg.create_parameter([256, 8])[: ids.shape[1]]
    h = sg.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1)(h)
    loss = sg.cross_entropy(sg.nn.Linear(8, 3)(h.mean(1)), y)
    return loss, lambda rng, n, _: {"ids": rng.integers(0, 30, (4, n)), "y": rng.integers(0, 3, 4)}


def graph_net():
    x, ends = sg.data("x", ["nodes", 6]), sg.data("ends", [2, "edges"], "int64")
    h = sg.nn.Linear(6, 16)(x)
    messages = sg.nn.Linear(16, 16)(sg.tanh(sg.nn.Linear(32, 16)(sg.concat([h[ends[0]], h[ends[1]]], 1))))
    loss = (sg.nn.Linear(16, 1)(h + sg.segment_sum(messages, ends[1], x.shape[0])) ** 2).mean()
    return loss, lambda rng, n, m: {"x": normal(rng, n, 6), "ends": rng.integers(0, n, (2, m))}


def recurrent():
    x = sg.data("x", ["batch", "steps", 5])
    return (sg.nn.GRU(5, 8)(x)[0] ** 2).mean(), lambda rng, n, m: {"x": normal(rng, n, m, 5)}


def convolutional():
    x = sg.data("x", [None, 8, 8, 8])
    h = sg.tanh(sg.nn.BatchNorm2D(8)(sg.nn.Conv2D(8, 8, 3, padding=1, groups=8)(x)))
    h = sg.max_pool2d(sg.nn.Conv2D(8, 16, 3, padding=1)(h), 3, 2, 1)
    return (h**2).mean(), lambda rng, n, _: {"x": normal(rng, n, 8, 8, 8)}


def scientific():
    x = sg.data("x", [None, 16])
    low = sg.fft.irfft(sg.fft.rfft(sg.nn.Linear(16, 16)(x))[:, :3], 9).reshape(-1, 3, 3)
    loss = sg.linalg.solve(low @ low.mT + np.eye(3), low[..., :1]).mean()
    return loss, lambda rng, n, _: {"x": normal(rng, 64 + n, 16)}


def training(model):
    main, startup = new_program(), new_program()
    with sg.program_guard(main, startup):
        loss, batch = model()
        _, pairs = sg.optimizer.SGD(0.01).minimize(loss)
    return main, startup, [loss, *(gradient for _, gradient in pairs)], batch


SIZES = [(17, 23), (9, 64), (32, 11), (101, 16), (64, 33)]
slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("model", "tuning"),
    [
        (mlp, {"always_tiles": True, **LOW}),
        (graph_net, LOW),
        (encoder, {}),
        slow(mlp, LOW),
        slow(scientific, {}),
        slow(graph_net, {"always_tiles": True}),
        slow(encoder, {"always_tiles": True, **LOW}),
        slow(recurrent, {"always_tiles": True}),
        slow(convolutional, {"min_winograd_gain": 0}),
    ],
)
def test_a_model_is_planned_once_for_all_its_sizes(model, tuning):
    main, startup, fetches, batch = training(model)
    ours, reference, rng = Counting(**tuning), sg.Executor("numpy"), np.random.default_rng(0)
    reference.run(startup)
    ours.exe.scope.update(reference.scope)
    for sizes in SIZES:
        feed = batch(rng, *sizes)
        assert_close(ours.exe.run(main, feed, fetches), reference.run(main, feed, fetches), 1e-4)
    assert ours.lowerings == 1


@pytest.mark.parametrize("tuning", [{"always_tiles": True, **LOW}, slow({})])
def test_no_bit_depends_on_the_shapes_that_came_before(tuning):
    main, startup, fetches, batch = training(mlp)
    feeds = [batch(np.random.default_rng(n), n, 0) for n in (100, 9, 256, 37)]

    def results(order, **options):
        exe = Counting(**tuning).exe
        exe.run(startup)
        found = {i: exe.run(main, feeds[i], fetches, updates=[], **options) for i in order}
        return [array.tobytes() for i in range(len(feeds)) for array in found[i]]

    assert results([0, 1, 2, 3]) == results([3, 2, 1, 0]) == results([1, 3, 0, 2], use_program_cache=False)


def test_repeated_layers_share_what_each_shape_must_plan():
    def planned(layers):
        with sg.program_guard(main := sg.Program()):
            x, w = sg.data("x", [None, 16]), sg.data("w", [16, 16])
            for _ in range(layers):
                x = sg.tanh(x @ w)
        feed = {"x": np.ones((20, 16), "float32"), "w": np.ones((16, 16), "float32")}
        return sum(
            len(library.subroutines) for library in sg.Executor().prepare(main, feed, [x], None)[2].runner.bodies
        )

    assert planned(2) == planned(12) == 1


@pytest.mark.parametrize(
    ("threads", "blocking", "sizes"),
    [
        (3, SMALL_BLOCKS, [9, 12, 13, 25, 47, 97, 128, 131]),
        slow(1, SMALL_BLOCKS, range(2, 130)),
        slow(2, MatmulTuning(), [9, 100, 255, 257, 300, 321, 700, 1025, 2100]),
    ],
)
def test_products_with_open_rows_or_terms_are_exact(threads, blocking, sizes):
    with sg.program_guard(main := sg.Program()):
        x, g, w = sg.data("x", ["n", 72]), sg.data("g", ["n", 68]), sg.data("w", [72, 68])
        fetches = [x @ w, (g @ w.T) * 2, x.T @ g, w - g.T[:5].sum() * (x[:, ::-1].T @ g), x.T @ g[:, :3]]
    counting, rng = Counting(threads, matmul=blocking, skipped_passes=("row_tiling",)), np.random.default_rng(0)
    for n in sizes:
        a, b, c = (rng.integers(-2, 3, shape).astype("float32") for shape in [(n, 72), (n, 68), (72, 68)])
        expected = [a @ c, (b @ c.T) * 2, a.T @ b, c - b.T[:5].sum() * (a[:, ::-1].T @ b), a.T @ b[:, :3]]
        for got, want in zip(counting.exe.run(main, {x: a, g: b, w: c}, fetches), expected):
            np.testing.assert_array_equal(got, want)
    assert counting.lowerings <= 2


@pytest.mark.parametrize(
    ("threads", "sizes"), [(3, [(9, 14), (33, 20), (50, 49)]), slow(2, [(n, 140 - n) for n in range(5, 135, 7)])]
)
def test_products_with_open_strides_and_batches_are_exact(threads, sizes):
    def products(t, p, g, w):
        """`t` is time-major, so its rows and terms have two levels each."""
        rows, cotangents = t.transpose(1, 0, 2).reshape(-1, 24), g.reshape(-1, 40)
        return [
            rows @ w,
            rows @ w + 1,
            rows.T @ cotangents,
            w - rows.T @ cotangents,
            p @ g,
            p.mT @ (p @ g) * 2,
            g @ g.mT,
        ]

    with sg.program_guard(main := sg.Program()):
        shapes = {"t": ["n", "b", 24], "p": ["b", "n", "n"], "g": ["b", "n", 40], "w": [24, 40]}
        fetches = products(*(sg.data(name, shape, "float64") for name, shape in shapes.items()))
    counting, rng = Counting(threads, matmul=SMALL_BLOCKS, skipped_passes=("row_tiling",)), np.random.default_rng(0)
    for n, b in sizes:
        sized = {name: [{"n": n, "b": b}.get(size, size) for size in shape] for name, shape in shapes.items()}
        feed = {name: rng.integers(-2, 3, shape).astype("float64") for name, shape in sized.items()}
        for got, want in zip(counting.exe.run(main, feed, fetches), products(*feed.values())):
            np.testing.assert_array_equal(got, want)
    assert counting.lowerings <= 2


def test_errors_and_profiles_give_the_sizes_of_the_run():
    with sg.program_guard(main := sg.Program()):
        table, ids = sg.data("table", ["rows", 4]), sg.data("ids", [None], "int64")
        picked = table[ids] @ np.ones((4, 8), "float32")
    counting = Counting()
    feed = lambda rows, *indices: {table: np.ones((rows, 4), "float32"), ids: np.array(indices)}
    counting.exe.run(main, feed(50, 40, 41, 42), [picked])
    with pytest.raises(IndexError, match="index 41 is out of range for an axis of size 20"):
        counting.exe.run(main, feed(20, 0, 41), [picked])
    (product,) = [k for k in counting.exe.plan_info(main, feed(20, *range(5)), [picked]).kernels if k.kind == "matmul"]
    assert (product.flops, product.output, counting.lowerings) == (2 * 5 * 4 * 8, "f32[40]", 1)


def test_a_size_that_an_op_forbids_is_still_refused():
    with sg.program_guard(main := sg.Program()):
        x = sg.data("x", ["n"])
        y = x + sg.constant(np.arange(20, dtype="float32"))[: x.shape[0]]
    exe = sg.Executor()
    for n in (12, 20):
        np.testing.assert_array_equal(exe.run(main, {x: np.zeros(n, "float32")}, [y])[0], np.arange(n))
    with pytest.raises(sg.Error, match=r"\[21\] and \[20\]"):
        exe.run(main, {x: np.zeros(21, "float32")}, [y])


def test_only_the_size_that_an_op_needs_is_fixed():
    with sg.program_guard(main := sg.Program()):
        x = sg.data("x", [None, None])
        y = x @ np.ones((12, 3), "float32")
    counting = Counting()
    for rows in (10, 11, 13, 200):
        assert (counting.exe.run(main, {x: np.ones((rows, 12), "float32")}, [y])[0] == np.full((rows, 3), 12)).all()
    assert counting.lowerings == 1


def test_a_failed_run_puts_back_state_that_it_wrote_at_an_open_size():
    main, startup = sg.Program(), sg.Program()
    with sg.program_guard(main, startup):
        cache, rows = (
            sg.create_parameter([64, 8], initializer=0.0),
            sg.data("rows", ["n", 8]),
        )
        written = sg.index_put(cache, (sg.arange(rows.shape[0]),), rows)
        sg.assign(written, output=cache)
        read = written[sg.data("at", [], "int64")]
    exe = sg.Executor()
    exe.run(startup)
    exe.run(main, {rows: np.ones((10, 8), "float32"), "at": 0}, [read])
    with pytest.raises(IndexError):
        exe.run(main, {rows: np.full((30, 8), 2, "float32"), "at": 64}, [read])
    np.testing.assert_array_equal(exe.scope[cache][:, 0], np.arange(64) < 10)


def test_python_callbacks_get_each_runs_shapes(capsys):
    with sg.program_guard(main := sg.Program()):
        x = sg.data("x", [None], "int64")
        y = sg.Print(x + 1, "seen") * 2
    counting = Counting()
    for n in (3, 5):
        assert counting.exe.run(main, {x: np.arange(n)}, [y])[0].tolist() == [2 * i + 2 for i in range(n)]
    assert "[1 2 3 4 5]" in capsys.readouterr().out and counting.lowerings == 1


def test_many_shapes_stay_within_the_caches_bound():
    with sg.program_guard(main := sg.Program()):
        y = (sg.data("x", [None]) * 2).sum()
    counting = Counting(cache_bytes=200_000)
    for n in range(9, 257):
        assert counting.exe.run(main, {"x": np.ones(n, "float32")}, [y])[0] == 2 * n
    assert counting.exe.cache_info().size < 100 and counting.lowerings == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    first_rows([case for case in CASES if floats(case) and "linalg" not in case.op])[::5],
    ids=lambda case: case.id,
)
def test_ops_agree_with_numpy_at_other_sizes(case):
    with sg.program_guard(program := new_program()):
        arguments, feed = case.declare(dynamic=True)
        outputs = leaves(case.function(*arguments))
        total = sg.add_n([sg.sin(y).sum() for y in outputs if y.dtype.kind == "f"] or [sg.zeros([])])
        fetches = outputs + sg.gradients(total, [arguments[i] for i in floats(case)], unconnected="zero")
    ours, reference = sg.Executor(), sg.Executor("numpy")
    for grow in (lambda n: n, lambda n: n + 1, lambda n: n + 3):
        resized = {
            name: np.resize(
                array, [n if type(dim) is int or n == 1 else grow(n) for dim, n in zip(declared, array.shape)]
            )
            for name, array in feed.items()
            for declared in [program.find(name).shape]
        }
        try:
            expected = reference.run(program, resized, fetches)
        except sg.Error as error:
            with pytest.raises(type(error)):
                ours.run(program, resized, fetches)
        else:
            assert_close(ours.run(program, resized, fetches), expected, 1e-8)


def test_arithmetic_on_extents_agrees_with_ints():
    rng = random.Random(0)
    operations = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
    for _ in range(200):
        family, other = Family("ab", [5, 7], [4, 4]), [rng.randint(2, 50), rng.randint(2, 50)]
        pairs = [*zip(family.symbols, other), (3, 3), (8, 8)]
        for _ in range(6):
            (a, x), (b, y), operation = rng.choice(pairs), rng.choice(pairs), rng.choice(operations)
            if y:
                pairs.append((operation(a, b), operation(x, y)))
        sizes, open_ones = Sizes(family, other), [pair for pair in pairs if type(pair[0]) is not int]
        assert [sizes(a) for a, _ in pairs] == [x for _, x in pairs]
        assert Formulas([a for a, _ in open_ones])(sizes).tolist() == [x for _, x in open_ones]
        for (a, x), (b, y) in itertools.permutations(pairs, 2):
            assert not (y and divides(b, a)) or x % y == 0
        assert math.gcd(pairs[-1][1], pairs[0][1]) % sizes(common_divisor(pairs[-1][0], pairs[0][0])) == 0


def test_a_comparison_leaves_a_guard_and_an_int_is_refused():
    family = Family("n", [10], [64])
    (n,) = family.symbols
    assert 3 * n < 100 and n != 10 and (n + 1) * n // n is n + 1
    guards = family.seal()
    assert [size for size in range(2, 50) if min(map(Sizes(family, [size]), guards)) < 0] == list(range(34, 50))
    for use in (range, float, np.zeros, lambda size: size > 5):
        with pytest.raises(NeedsFixedSize):
            use(n)
