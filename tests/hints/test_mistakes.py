"""What beginners are told. tests/executor/test_run_requests.py has their mistakes in `run`."""

import warnings

import numpy as np
import pytest

import staticgraph as sg
from staticgraph import nn

pytestmark = pytest.mark.filterwarnings("error")


class Net(nn.Layer):
    def __init__(self, width=4):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.5), nn.Linear(width, 1))

    def forward(self, x):
        return self.body(x)


@pytest.fixture
def guard():
    return sg.program_guard(sg.Program(), sg.Program())


def run(loss):
    exe, main = sg.Executor("numpy"), loss.block.program
    exe.run(main.startup)
    exe.run(main, {"x": np.ones((3, 2))}, [loss])


def test_a_second_minimize_of_one_loss_warns_unless_it_trains_other_parameters(guard):
    with guard:
        net = Net()
        loss = net(sg.data("x", [None, 2])).sum()
        sg.optimizer.SGD().minimize(loss, net.body[0].parameters())
        sg.optimizer.SGD().minimize(loss, net.body[2].parameters())
        sg.optimizer.SGD().minimize(loss * 2)
        with pytest.warns(UserWarning, match=r"already minimized at .*test_mistakes.py:\d+.*'linear_0.w_0' twice"):
            sg.optimizer.Adam().minimize(loss)


@pytest.mark.parametrize(("change", "advice"), [("eval", r"clone\(for_test=True\)"), ("freeze", "before minimize")])
@pytest.mark.parametrize("is_guarded", [False, True])
def test_a_change_of_mode_after_recording_warns_once_at_its_line(guard, change, advice, is_guarded):
    with pytest.warns(UserWarning, match=advice) as caught:
        with guard:
            net = Net()
            sg.optimizer.SGD().minimize(loss := net(sg.data("x", [None, 2])).sum())
            if is_guarded:
                getattr(net, change)()
        if not is_guarded:
            getattr(net, change)()
        run(loss), run(loss)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_change_of_mode_that_is_in_time_is_silent(guard):
    with guard:
        x, net, plain = sg.data("x", [None, 2]), Net(), nn.Linear(2, 1)
        plain.freeze().freeze(False)
        sg.optimizer.SGD().minimize(loss := net(x).sum())
        scores = net.eval().freeze()(x) + plain(x)  # as a GAN's critic is frozen for the generator's step
        sg.optimizer.SGD().minimize(scores.sum())
        net.train()
    plain.eval()
    run(loss)
    eager = Net()
    sg.vmap(eager)(sg.ones([3, 2]))
    eager.eval().freeze()


def under_no_grad(y):
    with sg.no_grad():
        return sg.tanh(y)


@pytest.mark.parametrize(
    ("cut", "reason"),
    [
        (lambda y: sg.argmax(y, 1).astype("float32"), "argmax, recorded at .*test_mistakes.py:.*int64"),
        (lambda y: sg.where(y > 0, 1.0, 0.0), "greater, recorded at .*bool"),
        (lambda y: sg.tanh(sg.round(y)), "round, recorded at .*no gradient"),
        (lambda y: y.detach() * 2, "stop_gradient, recorded at"),
        (under_no_grad, "tanh, recorded at .*no_grad"),
        (lambda y: sg.ones([2]), "reads no parameter"),
    ],
)
def test_a_loss_whose_path_breaks_names_the_op(guard, cut, reason):
    with guard:
        loss = cut(Net()(sg.data("x", [None, 2]))).sum()
        with pytest.raises(ValueError, match=f"minimize: .*none of the trainable parameters.*{reason}"):
            sg.optimizer.SGD().minimize(loss)
        with pytest.warns(UserWarning, match=reason):
            assert sg.append_backward(loss) == []


def test_a_loss_of_frozen_or_blocked_parameters_says_so(guard):
    with guard:
        net = Net()
        loss = (y := net(sg.data("x", [None, 2]))).sum()
        with pytest.raises(ValueError, match="breaks at linear.*no_grad_set"):
            sg.optimizer.SGD().minimize(loss, no_grad_set=[y])
        net.freeze()
        with pytest.raises(ValueError, match="'linear_0.b_0', are frozen"):
            sg.optimizer.SGD().minimize(loss)


def test_a_wrong_width_names_the_layer(guard):
    expected = r"width 5.*; in the Linear layer linear_\d+, which is 'body.2' of Net \(at .*test_mistakes.py"
    with guard, pytest.raises(ValueError, match=expected):
        Net(5)(sg.data("x", [None, 2]))
    for net in (Net(5), sg.to_static(Net(5), backend="numpy")):
        with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="linear_.*'body.2'"):
            net(sg.ones([3, 2]))
    with pytest.raises(ValueError, match=r"; in the Conv2D layer conv2d_\d+ \(at"):
        nn.Conv2D(3, 4, 1)(sg.ones([1, 2, 4, 4]))
    with guard:  # a width that only a run knows
        y = Net()(sg.data("wide", [None, None]))
    with pytest.raises(ValueError, match="width 2.*; in the Linear layer 'body.0' of Net"):
        sg.Executor("numpy").run(y.block.program, {"wide": np.ones((1, 3))}, [y])
