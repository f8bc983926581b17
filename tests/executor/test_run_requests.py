"""Nested fetches, fed results, and what `run` says to a beginner."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import staticgraph as sg


@pytest.fixture
def model(backend):
    with sg.program_guard(main := sg.Program(), startup := sg.Program()):
        x, y = sg.data("x", ["n", 2]), sg.data("y", ["n", 2])
        w = sg.create_parameter([2], name="w", initializer=3)
        hidden = sg.tanh(x)
        prediction = hidden * w
        loss = sg.sum((prediction - y) ** 2)
        step = sg.optimizer.SGD(0.5).minimize(loss)
    exe = sg.Executor(backend)
    exe.run(startup)
    return SimpleNamespace(**locals())


def test_nested_fetches_give_one_flat_list(model):
    feed = {"x": [[0, 0]], "y": [[1, 2]]}
    nested = [model.loss, ["x", (model.y, [])], model.step.params_grads]
    for _ in range(2):
        assert [a.tolist() for a in model.exe.run(model.main, feed, nested)] == [5, [[0, 0]], [[1, 2]], [3, 3], [0, 0]]
    assert model.exe.cache_info().hits == 1
    with pytest.raises(TypeError, match=r"updates=\["):
        model.exe.run(model.main, feed, [model.loss, model.step])


def test_a_fed_result_stands_in_for_its_op_in_fetches_gradients_and_updates(model):
    text = str(model.main)
    feed = {model.hidden: [[1, 2]], "y": [[2, 2]]}
    loss, hidden, grad = model.exe.run(model.main, feed, [model.loss, model.hidden, "w@GRAD"])
    assert (loss, hidden.tolist(), grad.tolist()) == (17, [[1, 2]], [2, 16])
    assert model.exe.scope["w"].tolist() == [2, -5]
    model.exe.run(model.main, {"w@GRAD": [2, 2]})
    assert model.exe.scope["w"].tolist() == [1, -6]
    test = model.main.clone(for_test=True)
    assert model.exe.run(test, {model.hidden.name: np.ones((3, 2))}, model.prediction)[0].tolist() == [[1, -6]] * 3
    assert str(model.main) == text


def test_one_output_of_an_op_is_fed_and_a_loop_captures_it(backend):
    with sg.program_guard(main := sg.Program()):
        values, places = sg.topk(sg.data("x", [3]), 2)
        total, _ = sg.scan(lambda carry, row: (carry + values, None), sg.zeros([2]), sg.zeros([3]))
    found = sg.Executor(backend).run(main, {"x": [1, 3, 2], values: [1, 2]}, [total, places])
    assert_allclose(found, [[3, 6], [1, 2]])


def test_a_fed_result_is_checked_as_a_feed_is(model):
    with sg.program_guard(test := model.main.clone(for_test=True)):
        flat = sg.reshape(model.x, [-1])
        doubled = flat * 2
    for feed, message in [
        ({model.hidden: np.ones((1, 3))}, r"expected shape \[n,2\]"),
        ({flat: np.ones(4)}, "missing feed: this run needs 'x'"),  # which alone says what n is
        ({flat: np.ones(4), "x": np.ones((3, 2))}, "with n = 3"),
        ({model.w: [1, 1]}, r"exe.scope\['w'\] = array"),
    ]:
        with pytest.raises(sg.Error, match=message):
            model.exe.run(test, feed, [model.prediction if model.hidden in feed else doubled])


def test_predicting_with_the_training_program_names_the_update_and_the_test_clone(model):
    with pytest.raises(
        sg.Error, match=r"needs 'y'.*update of 'w', recorded at .*requests.py:\d+.*clone\(for_test=True\)"
    ):
        model.exe.run(model.main, {"x": [[0, 0]]}, [model.prediction])
    for feed, fetches in [({"x": [[0, 0]]}, [model.loss]), ({"x": [[0, 0]]}, []), ({}, [model.prediction])]:
        with pytest.raises(sg.Error, match="missing feed") as caught:
            model.exe.run(model.main, feed, fetches)
        assert "for_test" not in str(caught.value)


def test_a_run_with_no_program_says_to_pass_one(model):
    feed = {"x": [[0, 0]]}
    with sg.program_guard(sg.Program()):
        for arguments in [{"feed": feed}, {"fetch_list": [model.hidden]}, {"fetch_list": "x"}, {"program": feed}]:
            with pytest.raises(sg.Error, match="pass the program first"):
                model.exe.run(**arguments)
        with pytest.warns(UserWarning, match="default main program is empty"):
            assert model.exe.run() == []
