"""What each of the executor's passes makes. Every stage is verified, and gives the values of the plain interpreter."""

from collections import Counter

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.executor.interpreter import Interpreter
from staticgraph.passes.pipeline import PASS_NAMES, PIPELINE, verify_stage
from staticgraph.passes.tuning import Tuning

MADE = {}


def makes(name, **shapes):
    """The decorated function records a program and returns its fetches, with a test of the pass's mark on a step."""
    return lambda function: MADE.setdefault(name, (function, shapes))


def counts(block):
    return Counter(op.type for op in block.ops)


def _activations(step):
    return sum(op.type == "where" and op.origin[2:4] == ("relu", "forward") for op in step.block.ops)


def body_of(step, index=0):
    return [op for op in step.block.ops if op.blocks][index].blocks[0]


def lowered(function, shapes, **tuning):
    rng = np.random.default_rng(0)
    feed = {name: rng.integers(0, 3, s) if name == "ids" else rng.standard_normal(s) for name, s in shapes.items()}
    with sg.program_guard(main := sg.Program()):
        fetches, has_mark = function(*(sg.data(name, a.shape, a.dtype) for name, a in feed.items()))
    exe = sg.Executor(threads=2, tuning=Tuning(after_pass=verify_stage, **tuning))
    step, expected = exe.plan_info(main, feed, fetches).step, sg.Executor("numpy").run(main, feed, fetches)
    for got in (exe.run(main, feed, fetches), Interpreter(step).run([feed[x.name] for x in step.feeds], [])):
        for a, b in zip(got, expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-10)
    return has_mark(step)


@makes("cse", x=(4,), y=(4,))
def _(x, y):
    return [sg.sin(x * y) - sg.cos(y * x)], lambda step: counts(step.block)["multiply"] == 1


@makes("complex_pairs", x=(4,))
def _(x):
    def is_real(step):
        return not any(y.dtype.kind == "c" for op in step.block.ops for y in op.outputs)

    return [abs(sg.exp(x * 1j) + 2)], is_real


@makes("pruned_transforms", x=(8, 16))
def _(x):
    def transforms_two_columns(step):
        return [op.outputs[0].shape for op in step.block.ops if op.type == "dft"] == [(3, 2)]

    return [sg.fft.rfft2(x)[:3, :2]], transforms_two_columns


@makes("fft_lengths", x=(101,))
def _(x):
    def has_longer_transforms(step):  # a prime length becomes a convolution
        return any(y.ndim and y.shape[-1] > 200 for op in step.block.ops for y in op.outputs)

    return [sg.fft.fft(x).real], has_longer_transforms


@makes("lazy_broadcasts", x=(4,))
def _(x):
    def exp_is_small(step):
        return [op.outputs[0].shape for op in step.block.ops if op.type == "exp"] == [(4,)]

    return [sg.exp(sg.broadcast_to(x, (5, 4)))], exp_is_small


@makes("legalize", x=(3, 2), ids=(2, 2))
def _(x, ids):
    def is_legal(step):
        return counts(step.block)["check_index"] > 0 and not counts(step.block)["matmul"] and step.fetches[2].op.type

    return [x[ids], ids @ ids, x[:0].prod(0)], is_legal


@makes("memory_order", x=(2, 3, 4), bias=(4, 1))
def _(x, bias):
    y = sg.relu(x.transpose(0, 2, 1) + bias)[:, 1:].cumsum(1).transpose(0, 2, 1)
    return [y], lambda step: not any(op.type == "transpose" and op.outputs[0].size > 4 for op in step.block.ops)


@makes("algebra", x=(4,))
def _(x):
    return [x**3 / 4], lambda step: set(counts(step.block)) == {"multiply", "constant"}


@makes("constant_folding", x=(4,))
def _(x):
    return [x + sg.exp(sg.constant(1.0, "float64"))], lambda step: not counts(step.block)["exp"]


@makes("licm", x=(4,))
def _(x):
    return [sg.scan(lambda c, _: (c * sg.exp(x), None), x, length=3)[0]], lambda step: counts(step.block)["exp"] == 1


@makes("remove_barriers", x=(4,))
def _(x):
    x.stop_gradient = False
    kept = sg.sin(sg.exp(x))
    sg.append_backward(sg.sin(kept).sum(), checkpoints=[kept])
    return ["x@GRAD"], lambda step: counts(step.block)["exp"] == 2 and not counts(step.block)["barrier"]


@makes("dce", x=(4,))
def _(x):
    (first, _), _ = sg.scan(lambda c, _: ((sg.sin(c[0]), sg.exp(c[1])), c[1]), (x, -abs(x)), length=2)
    return [first], lambda step: list(counts(body_of(step))) == ["sin"]


@makes("loop_products", h=(3, 4), weight=(4, 4))
def _(h, weight):
    last, _ = sg.scan(lambda c, _: (sg.tanh(c @ weight), None), h, length=5)
    return sg.gradients(last, weight), lambda step: counts(step.block)["matmul"] == 1


@makes("absorb_transposes", x=(5, 3), weight=(4, 3))
def _(x, weight):
    return sg.gradients(sg.sin(x @ weight.T), weight), lambda step: step.fetches[0].op.type == "matmul"


@makes("shared_padding", x=(20,))
def _(x):
    return sg.gradients(sg.sin(x[2:] + x[:-2]), x), lambda step: counts(step.block)["unslice"] == 1


@makes("accumulate_in_place", table=(100, 4), ids=(5,))
def _(table, ids):
    last, _ = sg.scan(lambda h, i: (sg.sin(h + table[i]), None), table[0], ids)
    return sg.gradients(last, table), lambda step: body_of(step, 1).outputs[1].op.type == "scatter"


@makes("long_sums", x=(4,))
def _(x):
    total, _ = sg.scan(lambda total, _: (total + x.astype("float32"), None), sg.zeros([4]), length=512)
    return [total], lambda step: body_of(step).outputs[0].dtype == "float64"


@makes("reads_first", x=(3, 4), ids=(2,))
def _(x, ids):
    def gather_is_first(step):
        return [op.type for op in step.block.ops if op.type in ("gather", "scatter")] == ["gather", "scatter"]

    return [sg.index_put(x, ids, 0.0), x[2 - ids]], gather_is_first


@makes("row_tiling", x=(2053, 16), first=(16, 16), second=(16, 16))
def _(x, first, second):
    y = sg.tanh(x @ first) @ second
    grads = sg.gradients((y * y).sum(), [first, second])
    return [y, *grads], lambda step: counts(step.block)["tiles"] == 1 and not counts(step.block)["matmul"]


@makes("rematerialization", x=(4096, 32), weight=(32, 32))
def _(x, weight):
    y = sg.relu(sg.batch_norm(x)) @ weight
    return [y, *sg.gradients(y.sum(0).max(), [x, weight])], lambda step: _activations(step) > 1


@makes("layer_tiling", x=(8192, 4), weight=(4, 48))
def _(x, weight):
    y = x @ weight
    return [y - y.mean(0)], lambda step: counts(step.block)["tiles"] == 1 and counts(body_of(step))["sum"] == 1


def test_every_pass_has_a_case():
    assert set(MADE) == set(PASS_NAMES)


@pytest.mark.parametrize("each", [each for each in PIPELINE if each.name in MADE], ids=lambda each: each.name)
def test_a_pass_leaves_its_mark_and_nothing_else_does(each):
    assert lowered(*MADE[each.name])
    skipped = (each.name, "loop_products") if each.name == "dce" else (each.name,)  # which clears up after itself
    assert bool(lowered(*MADE[each.name], skipped_passes=skipped)) == each.is_required


def test_a_fault_is_laid_at_the_pass_that_made_it(monkeypatch):
    monkeypatch.setattr("staticgraph.passes.pipeline.absorb_transposes", lambda block: block.set_ops(block.ops[::-1]))
    with pytest.raises(sg.Error, match="after the pass 'absorb_transposes'"):
        lowered(*MADE["cse"])
    with pytest.raises(sg.Error, match="no pass 'cs'; did you mean 'cse'"):
        lowered(*MADE["cse"], skipped_passes=("cs",))


def test_einsum_in_a_loop_costs_what_matmul_does():
    def products(multiply):
        def function(h, weight):
            last, _ = sg.scan(lambda c, _: (sg.sin(multiply(c, weight)), None), h, length=5)
            return sg.gradients(last, h), lambda step: sum(counts(block)["matmul"] for block in step.block.walk())

        return lowered(function, {"h": (3, 4), "weight": (4, 4)})

    assert products(lambda a, b: sg.einsum("ij,jk->ik", a, b)) == products(sg.matmul) == 2
