"""The layers between batch norms go through tiles, and give what they give whole."""

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.ops.state import create_state
from staticgraph.passes.pipeline import verify_stage
from staticgraph.passes.tuning import Tuning

TUNING = Tuning(min_tiled_layer_bytes=1 << 15, min_rematerialized_bytes=1 << 12, after_pass=verify_stage)


def tiled_products(step):
    bodies = [op.blocks[0] for op in step.block.ops if op.type == "tiles"]
    return [[op.type for op in body.ops if op.definition.is_costly] for body in bodies]


@pytest.mark.parametrize(("batch", "side", "threads"), [pytest.param(4, 12, 2, marks=pytest.mark.slow), (3, 13, 1)])
def test_an_inverted_residual_block_and_its_gradients(batch, side, threads):
    shapes = {"x": (batch, side, side, 8), "widen": (32, 8, 1, 1), "mix": (32, 1, 3, 3), "narrow": (8, 32, 1, 1)}
    program, rng = sg.Program(), np.random.default_rng(0)
    feed = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    with sg.program_guard(program):
        x, widen, mix, narrow = inputs = [sg.data(name, shape, "float64") for name, shape in shapes.items()]
        image = x.transpose(0, 3, 1, 2)
        wide = sg.relu(sg.batch_norm(sg.conv2d(image, widen)))
        mixed = sg.relu(sg.batch_norm(sg.conv2d(wide, mix, padding=1, groups=32)))
        y = sg.batch_norm(sg.conv2d(mixed, narrow)) + image
        run = program, feed, [y, *sg.gradients(sg.sin(y).sum(), inputs)]
    exe = sg.Executor(threads=threads, tuning=TUNING)
    products = tiled_products(exe.plan_info(*run).step)
    assert ["matmul", "matmul"] in products
    assert ["channels_last_conv_input_grad", "channels_last_conv_weight_grad"] in map(sorted, products)
    for got, expected in zip(exe.run(*run), sg.Executor("numpy").run(*run), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-9)


def test_tiles_sum_distances_from_the_first_row():
    """A spread of 1 around 2 ** 23 is lost in a plain sum of squares, and a constant column must give 0."""
    x = np.random.default_rng(0).integers(0, 3, (1021, 8)).astype("float32") + 2**23
    x[:, 0] = 2**23
    with sg.program_guard(program := sg.Program()):
        mean, variance = (create_state(name, [8], "float32") for name in ("mean", "variance"))
        y = sg.batch_norm(sg.data("x", x.shape) @ np.eye(8, dtype="float32"), mean, variance, training=True, momentum=1)
    exe = sg.Executor(threads=2, tuning=Tuning(min_tiled_layer_bytes=1 << 12))
    assert tiled_products(exe.plan_info(program, {"x": x}, [y]).step) == [["matmul"]]
    assert not exe.run(program, {"x": x}, [y])[0][:, 0].any()
    np.testing.assert_allclose(exe.scope["variance"], x.astype("float64").var(0, ddof=1), rtol=1e-6)
