"""Checkpoints, inference models and weights."""

import errno
import json
import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import staticgraph as sg
from staticgraph.io import layout
from staticgraph.io.opening import open_file
from tests.support.saved_files import batch, classifier, state_of, trained


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def python(code, *arguments):
    prelude = f"import sys; sys.path[:0] = {sys.path}\nfrom tests.support.saved_files import *\n"
    return subprocess.run([sys.executable, "-c", prelude + code, *map(str, arguments)], capture_output=True, text=True)


RESUME = """
for path, seed in zip(sys.argv[2:], (None, 3, None)):
    model, exe = classifier(seed), sg.Executor(sys.argv[1])
    for step in range(sg.load(model.main, path, exe)["step"], 6):
        exe.run(model.main, batch(step))
    np.savez(path + ".npz", **state_of(exe))
"""


def test_a_new_process_resumes_bit_for_bit(backend, tmp_path):
    expected = {}
    for name, seed in (("unseeded", None), ("seeded", 3), ("seeded only at first", 3)):
        model = classifier(seed)
        exe = trained(model, 3, backend)
        sg.save(model.main, tmp_path / name, exe, extra={"step": 3})
        for step in range(3, 6):
            exe.run(model.main, batch(step))
        expected[tmp_path / name] = {v.name: exe.scope[v] for v in model.main.declared() if v.persistable}
    job = python(RESUME, backend, *expected)
    assert job.returncode == 0, job.stderr
    for path, state in expected.items():
        resumed = np.load(f"{path}.npz")
        np.testing.assert_equal({name: resumed[name] for name in state}, state)


@pytest.mark.parametrize("steps", [0, 2])
def test_loading_rolls_a_running_executor_back(backend, path, steps):
    model = classifier()
    exe = trained(model, steps, backend)
    sg.save(model.main, path, exe)
    losses = [exe.run(model.main, batch(step), [model.loss]) for step in range(3)]
    assert sg.load(model.main, path, exe) is None
    assert [exe.run(model.main, batch(step), [model.loss]) for step in range(3)] == losses


def test_state_that_starts_by_itself_is_saved_and_a_parameter_is_not_invented(path):
    model, exe = classifier(), sg.Executor("numpy")
    with pytest.raises(RuntimeError, match="run the startup program"):
        sg.save(model.main, path, exe)
    exe.scope.update({p.name: np.ones(p.shape) for p in model.main.declared() if p.persistable and p.initial is None})
    sg.save(model.main, path, exe)
    state = open_file(path).arrays
    for variable in model.main.declared():
        if variable.initial is not None:
            assert state[variable.name].shape == variable.shape and (state[variable.name] == variable.initial).all()


def test_extra_comes_back_as_it_went(path):
    model = classifier()
    exe = trained(model)
    extra = {
        "numpy": np.random.default_rng(0).bit_generator.state, "legacy": np.random.RandomState(0).get_state(),
        "python": random.Random(0).getstate(), "best": np.inf, "floats": [np.nan, -0.0, 1.0, 1, True, None],
        "keys": {1: "a", (2, 3): "b", "$tuple": []}, "arrays": [np.arange(6).reshape(2, 3).T, np.array(0.5)],
        "text": "\ud800 é", "empty": [np.zeros((0, 2), "bool"), {}, ()],
    }  # fmt: skip
    sg.save(model.main, path, exe, extra)
    assert repr(sg.load(model.main, path, exe)) == repr(extra)
    loop = []
    loop.append(loop)
    for bad, message in (({"f": print}, "got builtin_function"), (np.array([None]), "of object"), (loop, "itself")):
        with pytest.raises(sg.Error, match=message):
            sg.save(model.main, path, exe, bad)


def parameters(**shapes):
    main, startup, exe = sg.Program(), sg.Program(), sg.Executor("numpy")
    with sg.program_guard(main, startup):
        for name, shape in shapes.items():
            sg.create_parameter(shape, name=name, initializer=sg.nn.initializer.Normal())
    exe.run(startup)
    return main, exe


def test_a_mismatch_lists_every_name_and_loads_nothing(path):
    (saved, source), (main, exe) = parameters(same=[2], old=[1], wide=[3]), parameters(same=[2], new=[1], wide=[4])
    sg.save(saved, path, source)
    before = state_of(exe)
    listing = r"missing from the file: 'new'; unexpected in the file: 'old'; misshapen: 'wide' \(expected float32\[4\]"
    with pytest.raises(ValueError, match=f"run.safetensors.*{listing}"):
        sg.load(main, path, exe)
    np.testing.assert_equal(state_of(exe), before)
    with pytest.warns(UserWarning, match="skipped.*'wide'"):
        sg.load(main, path, exe, strict=False)
    assert "old" not in exe.scope
    np.testing.assert_equal([exe.scope["same"], exe.scope["wide"]], [source.scope["same"], before["wide"]])


def test_any_name_and_shape_is_saved(path):
    shapes = {"__metadata__": [2], "\ud800": [], 'a "b"\n\0/..': [0, 3]}
    (main, source), exe = parameters(**shapes), sg.Executor("numpy")
    sg.save(main, path, source)
    sg.load(main, path, exe)
    np.testing.assert_equal(state_of(exe), state_of(source))


def test_other_tools_read_a_checkpoint(path):
    model = classifier()
    exe = trained(model)
    sg.save(model.main, path, exe)
    np.testing.assert_equal(safetensors.numpy.load_file(path), state_of(exe))
    assert set(sg.load_weights(path)) == {v.name for v in model.main.declared() if v.persistable}


LIMITED_SAVE = """
import resource, signal
model = classifier()
exe = trained(model)
sg.load(model.main, sys.argv[1], exe)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
sys.dont_write_bytecode = True  # a .pyc that the limit cut short would break later imports
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
sg.save(model.main, sys.argv[1], exe, extra=np.zeros(100_000))
"""


@pytest.mark.parametrize("handler", ["SIG_DFL", "SIG_IGN"], ids=["killed", "refused"])
@pytest.mark.posix
def test_a_save_that_stops_partway_leaves_the_earlier_checkpoint(path, handler):
    model = classifier()
    sg.save(model.main, path, trained(model))
    before = path.read_bytes()
    job = python(LIMITED_SAVE, path, handler)
    if handler == "SIG_DFL":
        assert job.returncode == -signal.SIGXFSZ
    else:
        assert f"FileError: cannot write '{path}'" in job.stderr and list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


def test_a_full_disk_is_an_error_and_leaves_nothing_behind(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = classifier()
    exe = trained(model)
    path.write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="run.safetensors': No space left") as caught:
        sg.save(model.main, path, exe)
    assert isinstance(caught.value, sg.Error) and caught.value.errno == errno.ENOSPC
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"earlier"


@pytest.mark.posix
def test_paths(tmp_path):
    main, exe = parameters(w=[1])
    real, link, pipe = tmp_path / "new" / "folder" / "file", tmp_path / "link", tmp_path / "pipe"
    sg.save(main, real, exe)
    real.chmod(0o600)
    link.symlink_to(real)
    sg.save(main, str(link), exe, extra=2)
    assert link.is_symlink() and sg.load(main, real, exe) == 2 and real.stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileNotFoundError, match="absent"):
        sg.load(main, tmp_path / "absent", exe)
    os.mkfifo(pipe)
    for function in (sg.save, sg.load):
        for place in (tmp_path, pipe):
            with pytest.raises(OSError, match="not a regular file"):
                function(main, place, exe)
        with pytest.raises(TypeError, match="expected a Program"):
            function(real, main, exe)


def test_an_inference_model_is_the_forward_part_in_test_mode(backend, path):
    model, exe = classifier(), sg.Executor(backend)
    source = trained(model)
    sg.save_inference_model(path, [model.x], [model.logits], source)
    program, feed_names, fetch_targets = sg.load_inference_model(path, exe)
    assert feed_names == ["x"] and {op.role for op in program.global_block().ops} == {"forward"}
    w1, b1, gain, shift, w2, b2 = (source.scope[p] for p in model.main.all_parameters())
    mean, variance = (source.scope[v] for v in program.declared() if v.kind == "state")
    assert len(exe.scope) == 8
    for rows in (1, 5):
        x = batch(9)["x"][:rows]
        expected = np.tanh((x @ w1 + b1 - mean) / np.sqrt(variance + 1e-5) * gain + shift) @ w2 + b2
        np.testing.assert_allclose(exe.run(program, {"x": x}, fetch_targets)[0], expected, atol=1e-5)


def test_loading_a_model_overwrites_nothing(path):
    model = classifier()
    exe = trained(model)
    expected = exe.run(model.main.clone(for_test=True), batch(0), [model.logits])
    sg.save_inference_model(path, model.x, model.logits, exe)
    exe.run(model.main, batch(0))
    before = {v.name: exe.scope[v] for v in model.main.declared() if v.persistable}
    for _ in range(2):
        program, _, fetches = sg.load_inference_model(path, exe)
        np.testing.assert_equal(exe.run(program, {"x": batch(0)["x"]}, fetches), expected)
    np.testing.assert_equal({name: exe.scope[name] for name in before}, before)
    fresh = sg.Executor("numpy")
    sg.load_inference_model(path, fresh)
    with pytest.raises(RuntimeError, match="would overwrite"):
        fresh.run(model.startup)


def test_an_inner_value_can_be_a_feed_and_a_loaded_model_can_be_trained(path):
    model, exe = classifier(), sg.Executor("numpy")
    sg.save_inference_model(path, [model.hidden], [model.logits], trained(model))
    program, (name,), (logits,) = sg.load_inference_model(path, exe)
    weight, bias = program.all_parameters()
    before = exe.scope[bias]
    with sg.program_guard(program, sg.Program()):
        sg.optimizer.SGD(0.5).minimize(logits.sum())
    exe.run(program, {name: np.ones((2, 8))})
    np.testing.assert_equal(exe.scope[bias], before - 1)


def test_a_model_keeps_gradients_large_constants_and_the_body_of_a_custom_vjp(path):
    main, exe, table = sg.Program(), sg.Executor("numpy"), np.arange(100.0)
    with sg.program_guard(main):
        x = sg.data("x", [], "float64")
        y = sg.custom_vjp(lambda a: a * a, lambda inputs, outputs, grads: [grads[0] * 7])(x)
        fetches = [y * table, *sg.gradients(y, x), x]
        opaque = sg.custom_op("double", lambda a: a * 2)(x)
    sg.save_inference_model(path, [x], fetches, exe)
    program, _, targets = sg.load_inference_model(path, exe)
    np.testing.assert_equal(exe.run(program, {"x": 3}, targets), [9 * table, 7, 3])
    with pytest.raises(NotImplementedError, match="custom op 'double'"):
        sg.save_inference_model(path, [x], [opaque], exe)


def test_feeds_that_do_not_suffice_are_refused(path):
    model = classifier()
    exe = trained(model)
    with sg.program_guard(model.main):
        sized = sg.ones([sg.data("z", ["n"]).shape[0]])
    for feeds, fetches, message in (
        ([model.x], [model.loss], r"also need the feeds \['y'\]"),
        ([model.x], [sized], r"no feed gives the dims \['n'\]; add one of \['z'\]"),
        ([model.x, model.x], [model.logits], "distinct feeds"),
        ([model.x], [], "at least one fetch"),
        ([model.x], [None], "expected Variables"),
        ([classifier().x], [model.logits], "another program"),
    ):
        with pytest.raises(sg.Error, match=message):
            sg.save_inference_model(path, feeds, fetches, exe)
    assert not path.exists()


def test_files_are_told_apart_by_content(tmp_path):
    model = classifier()
    exe, kinds = trained(model), ("program", "checkpoint", "inference model", "weights")
    program, checkpoint, inference, weights = paths = [tmp_path / str(i) for i in range(4)]
    program.write_text(model.main.to_json())
    sg.save(model.main, checkpoint, exe)
    sg.save_inference_model(inference, [model.x], [model.logits], exe)
    safetensors.numpy.save_file({"w": np.ones(2)}, weights)
    assert tuple(open_file(path).kind for path in paths) == kinds
    for path, advice in ((program, "from_json"), (inference, "load_inference_model"), (weights, "load_weights")):
        with pytest.raises(ValueError, match=advice):
            sg.load(model.main, path, exe)


def write_safetensors(path, **entries):
    header, data = {}, b""
    for name, (dtype, shape, content) in entries.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(content)]}
        data += content
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def test_weights_from_any_safetensors_file(path):
    write_safetensors(
        path, brain=("BF16", [2, 2], bytes.fromhex("803f 20c0 807f 0100")), half=("F16", [], bytes.fromhex("003e")),
        flags=("BOOL", [2], b"\0\7"), ids=("I64", [1], b"\xff" * 8), tiny=("F8_E4M3", [1], b"\0"),
    )  # fmt: skip
    weights = sg.load_weights(path, ["brain", "half", "flags", "ids"])
    assert [array.dtype for array in weights.values()] == ["float32", "float32", "bool", "int64"]
    assert [array.tolist() for array in weights.values()] == [
        [[1, -2.5], [np.inf, 2.0**-133]],
        1.5,
        [False, True],
        [-1],
    ]
    assert weights["flags"].tobytes() == b"\0\1"
    with pytest.raises(ValueError, match="'tiny' has the dtype F8_E4M3"):
        sg.load_weights(path)
    with pytest.raises(KeyError, match="did you mean 'brain'"):
        sg.load_weights(path, "brian")


@pytest.mark.parametrize("shape", [[10**12], [2**62, 2**62], [2**63, 0], [-1], [1] * 99 + [0]], ids=range(5))
def test_a_header_that_lies_about_a_size_is_refused(path, shape):
    write_safetensors(path, w=("F32", shape, b""))
    with pytest.raises(ValueError, match="run.safetensors"):
        sg.load_weights(path)


def test_the_header_has_a_limit(path, monkeypatch):
    path.write_bytes((layout.MAX_HEADER_BYTES + 1).to_bytes(8, "little") + b"{")
    with pytest.raises(ValueError, match="the limit is 33554432"):
        sg.load_weights(path)
    monkeypatch.setattr(layout, "MAX_HEADER_BYTES", 1000)
    main, exe = parameters(w=[1])
    with pytest.raises(ValueError, match="above the limit"):
        sg.save(main, path, exe, extra="a" * 850)
