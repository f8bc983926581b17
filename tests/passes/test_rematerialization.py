"""An activation that follows cheaply from a norm's input is not kept for the backward pass."""

import numpy as np

import staticgraph as sg
from staticgraph.passes.tuning import Tuning


def test_each_normed_layer_keeps_one_array_and_the_gradients_stay():
    layers, program, rng = 8, sg.Program(), np.random.default_rng(0)
    feed = {"x": rng.normal(size=(512, 16)).astype("float32"), "w": rng.normal(size=(16, 16)).astype("float32")}
    with sg.program_guard(program):
        h, w = (sg.data(name, array.shape) for name, array in feed.items())
        for _ in range(layers):
            h = sg.relu(sg.batch_norm(h @ w))
        run = program, feed, sg.gradients(sg.square(h).mean(), w)
    kept, recomputed = (
        sg.Executor(threads=1, tuning=Tuning(min_rematerialized_bytes=least, skipped_passes=("row_tiling",)))
        for least in (1 << 30, 1 << 10)
    )
    arrays = [exe.plan_info(*run).arena_bytes / feed["x"].nbytes for exe in (kept, recomputed)]
    assert arrays[0] > 2 * layers - 1 and arrays[1] < layers + 5
    np.testing.assert_allclose(recomputed.run(*run), kept.run(*run), atol=1e-5)


def test_a_costly_activation_keeps_only_its_input():
    layers, program, rng = 8, sg.Program(), np.random.default_rng(0)
    feed = {"x": rng.normal(size=(512, 16)).astype("float32"), "w": rng.normal(size=(16, 16)).astype("float32") / 3}
    with sg.program_guard(program):
        h, w = (sg.data(name, array.shape) for name, array in feed.items())
        for _ in range(layers):
            h = sg.gelu(h @ w)
        run = program, feed, sg.gradients(sg.square(h).mean(), w)
    exe = sg.Executor(threads=1, tuning=Tuning(min_rematerialized_bytes=1 << 10, skipped_passes=("row_tiling",)))
    assert exe.plan_info(*run).arena_bytes < (layers + 5) * feed["x"].nbytes
    np.testing.assert_allclose(exe.run(*run), sg.Executor("numpy").run(*run), rtol=1e-4, atol=1e-5)
