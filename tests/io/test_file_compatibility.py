"""A file of each format and version, which every later release must read. They are never written again."""

import json

import numpy as np
import safetensors.numpy

import staticgraph as sg
from tests.support.saved_files import (
    DATA,
    LOOPS_FEED,
    SIGNATURES,
    batch,
    classifier,
    loops,
    loops_formulas,
    signatures,
    state_of,
)


def test_program_version_1(backend):
    program, exe = sg.Program.from_json((DATA / "program_v1.json").read_bytes()), sg.Executor(backend)
    exe.scope["w"], expected = [0.5, -2], loops_formulas()
    *results, noise = exe.run(program, LOOPS_FEED, [*expected, "noise"])
    np.testing.assert_equal(results, list(expected.values()))
    assert exe.scope["w"].tolist() == [1, -4]
    np.testing.assert_equal([noise], exe.run(loops().main, LOOPS_FEED, ["noise"], fresh_scope()))


def test_program_version_2_has_the_calls_of_layers():
    program = sg.Program.from_json((DATA / "program_v2.json").read_bytes())
    levels = [[tuple(level) for level in op.origin.scope.levels] for op in program.global_block().ops]
    assert levels == [[("sequential_0", "Sequential", 1), ("0", "Tanh", call)] for call in (2, 3)]
    np.testing.assert_allclose(sg.Executor("numpy").run(program, {"x": 1}, "y"), [np.tanh(np.tanh(1))], 1e-6)


def fresh_scope():
    scope = sg.Scope()
    scope["w"] = [0.5, -2]
    return scope


def test_checkpoint_version_1():
    """This also fixes the names that layers and optimizers give their state."""
    path, model, exe = DATA / "checkpoint_v1.safetensors", classifier(1), sg.Executor("numpy")
    extra = sg.load(model.main, path, exe)
    assert repr(extra) == repr({"epoch": 2, "best": (np.inf, 0.5), "order": np.arange(3), "by": {1: None}})
    stored = safetensors.numpy.load_file(path)
    del stored["grad/extra/0"]
    np.testing.assert_equal(state_of(exe), stored)
    exe.run(model.main, batch(2))
    assert exe.scope["grad/random/main"][1] == 3


def test_inference_model_version_1(backend):
    path, exe, x = DATA / "model_v1.safetensors", sg.Executor(backend), batch(0)["x"]
    program, feed_names, fetch_targets = sg.load_inference_model(path, exe)
    stored = safetensors.numpy.load_file(path)
    w1, b1, gain, shift, w2, b2 = (stored[p.name] for p in program.all_parameters())
    mean, variance = (stored[v.name] for v in program.declared() if v.kind == "state")
    logits = np.tanh((x @ w1 + b1 - mean) / np.sqrt(variance + 1e-5) * gain + shift) @ w2 + b2
    (result,) = exe.run(program, {feed_names[0]: x}, fetch_targets)
    np.testing.assert_allclose(result, logits @ np.linspace(-1, 1, 90).reshape(3, 30), atol=1e-5)


def test_op_types_keep_their_operands_and_attrs():
    """Saved programs name these. An op may gain an attr with a default; any other change needs a new op type."""
    pinned, current = json.loads(SIGNATURES.read_text()), signatures()
    for name, signature in pinned.items():
        assert name in current, f"saved programs may hold the op type {name!r}"
        old, new = signature.split(), current[name].split()
        assert new[: len(old)] == old and all(added.endswith("=") for added in new[len(old) :]), name
    assert not current.keys() - pinned.keys(), "pin the new op types with: python -m tests.support.saved_files"
