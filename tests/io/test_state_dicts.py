"""`save(state_dict, path)` and `load(path)`, and the other small things that PaddlePaddle's eager code uses."""

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_equal

import staticgraph as sg
from tests.support.saved_files import DATA

STATE = {
    "a.b": np.arange(3.0), "a": {"b": np.array([1 + 2j]), 3: [np.zeros((0, 2), "int32"), None, "a.b"]},
    "grad/extra/0": np.array(True), "__metadata__": np.arange(2, dtype="uint8"), "best": (np.inf, 2**70),
}  # fmt: skip


def trainer():
    net = sg.nn.Sequential(sg.nn.Linear(2, 3), sg.nn.BatchNorm(3), sg.nn.Linear(3, 1))
    optimizer = sg.optimizer.Adam(0.1, parameters=net.parameters())

    def step():
        (net(np.eye(3, 2, dtype="float32")) ** 2).sum().backward()
        optimizer.step()
        net.clear_gradients()
        assert all(parameter.grad is None for parameter in net.parameters())

    return net, optimizer, step


def test_eager_training_resumes_bit_for_bit(tmp_path):
    (net, optimizer, step), (other, other_optimizer, other_step) = trainer(), trainer()
    step()
    sg.save({"net": net.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "run")
    state = sg.load(tmp_path / "run")
    other.set_state_dict(state["net"]), other_optimizer.set_state_dict(state["optimizer"])
    step(), other_step()
    assert_equal(other.state_dict(), net.state_dict())


def test_a_flat_state_dict_is_a_plain_safetensors_file(tmp_path):
    net, path = sg.nn.Linear(2, 3), tmp_path / "net.pdparams"
    sg.save(dict(net.named_parameters()), path)
    for loaded in (sg.load(path=path), sg.load_weights(path), safetensors.numpy.load_file(path)):
        assert_equal(loaded, net.state_dict())


def test_any_nest_comes_back_as_it_went_and_version_1_still_opens(tmp_path):
    sg.save(STATE, tmp_path / "state")
    assert repr(sg.load(tmp_path / "state")) == repr(sg.load(DATA / "state_dict_v1.safetensors")) == repr(STATE)


def test_mistakes_leave_the_file_as_it_was(tmp_path):
    path, loop = tmp_path / "state", {}
    loop["self"] = loop
    sg.save({"w": np.ones(4)}, path)
    for call, message in [
        (lambda: sg.save(sg.nn.Linear(1, 1), path), r"state_dict\(\)"),
        (lambda: sg.save({"a": {"b": object()}}, path), "for 'a.b', got object"),
        (lambda: sg.save({"a": np.array(["text"])}, path), "expected"),
        (lambda: sg.save(loop, path), "holds itself"),
        (lambda: sg.save({}, path, sg.Scope()), "only a path"),
        (lambda: sg.save(sg.Program(), path), "Executor"),
        (lambda: sg.load(sg.Program(), path, sg.Scope()), r"sg.load\(path\)"),
        (lambda: sg.load(DATA / "checkpoint_v1.safetensors"), r"sg.load\(program, path, exe\)"),
        (lambda: sg.load(tmp_path / "none"), "cannot load"),
    ]:
        with pytest.raises(sg.Error, match=message):
            call()
    assert sg.load(path)["w"].tolist() == [1] * 4
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    with pytest.raises(OSError, match="damaged"):
        sg.load(path)


def test_a_clone_is_a_copy_that_passes_gradients():
    x = sg.to_tensor([1.0, 2.0], stop_gradient=False)
    copy = x.clone()
    copy[0] = 5.0
    (copy * copy).sum().backward()
    assert (x.tolist(), x.grad.tolist()) == ([1, 2], [0, 4])


def test_grad_name_fetches_the_gradient():
    with sg.program_guard(main := sg.Program()):
        x = sg.data("x", [])
        sg.gradients(x.clone() ** 2, x)
    assert sg.Executor("numpy").run(main, {x: 3}, x.grad_name) == [6]


def test_sequence_mask_finds_its_length_only_in_eager_mode():
    assert sg.sequence_mask([1, 2]).tolist() == [[True, False], [True, True]]
    assert sg.sequence_mask(np.zeros(0, "int64")).shape == (0, 0)
    with sg.program_guard(sg.Program()), pytest.raises(TypeError, match="give maxlen"):
        sg.sequence_mask(sg.data("lengths", [2], "int64"))
