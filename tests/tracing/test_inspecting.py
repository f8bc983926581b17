"""`check_nan` and `profile` for converted functions."""

import pickle

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.errors import NonFiniteError


def roots(x):
    while x.sum() > 0:
        x = sg.sqrt(x) - 1
    return x


class Norm(sg.nn.Layer):
    @sg.to_static(backend="numpy", check_nan=True)
    def forward(self, x):
        return sg.sqrt((x * x).sum() * 1)


def test_check_nan_names_the_line_and_the_iteration(backend):
    checked = pickle.loads(pickle.dumps(sg.to_static(roots, backend=backend, check_nan=True)))
    assert checked(sg.to_tensor([4.0])).tolist() == [0]
    with pytest.raises(NonFiniteError, match=r"NaN in sqrt, .*its input was -0.5 at \[1\]; in iteration 1 ") as caught:
        checked(sg.to_tensor([100, 0.25]))
    assert caught.value.source == f"{__file__}:{roots.__code__.co_firstlineno + 2}"
    assert np.isnan(sg.to_static(roots, backend=backend)(sg.to_tensor([100, 0.25])).numpy()[1])


def test_check_nan_covers_a_gradient_from_outside():
    length = Norm()(sg.to_tensor([0.0, 0.0], stop_gradient=False))
    with pytest.raises(NonFiniteError, match="inf in the gradient of sqrt"):
        length.backward()


def trainer(backend):
    sg.seed(0)
    net = sg.nn.Sequential(sg.nn.Linear(3, 2), sg.nn.Dropout(0.25))
    optimizer = sg.optimizer.Adam(0.1, parameters=net.parameters())

    @sg.to_static(backend=backend, check_nan=True)
    def step(x, scale):
        loss = sg.Print(net(x).sum() * scale, "loss")
        loss.backward()
        optimizer.step()
        return loss

    return net, step


def test_neither_a_profile_nor_a_nan_changes_the_training(backend, capsys):
    x = sg.ones([4, 3])
    net, step = trainer(backend)
    expected = [step(x, 2).item() for _ in range(3)], net.state_dict()
    net, step = trainer(backend)
    capsys.readouterr()
    losses = []
    for _ in range(3):
        report = step.profile(x, scale=2, runs=3)
        losses.append(step(x, 2).item())
    assert capsys.readouterr().out.count("loss") == 6
    with pytest.raises(NonFiniteError, match="NaN in the feed 'x'"):
        step(x * np.nan, 2)
    np.testing.assert_equal((losses, net.state_dict()), expected)
    assert {"linear", "the gradient of linear", "the optimizer's adam"} <= set(report.seconds_by("op"))


def test_a_converted_layer_has_a_profile():
    layer = sg.to_static(sg.nn.Linear(3, 2), backend="numpy")
    assert list(layer.profile(sg.ones([4, 3]), runs=1).seconds_by("op")) == ["linear"]
    with pytest.raises(sg.Error, match=r"has \.profile\("):
        sg.profile(layer, sg.ones([4, 3]))
    with sg.program_guard(sg.Program()), pytest.raises(sg.Error, match="give that to sg.profile"):
        layer.profile(sg.data("x", [4, 3]))
