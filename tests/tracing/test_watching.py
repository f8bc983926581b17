"""The hook: what it warns of or refuses, and the tools that it leaves working."""

import concurrent.futures
import cProfile
import ctypes
import datetime
import gc
import importlib.util
import io
import itertools
import logging
import pathlib
import pstats
import random
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.tracing.convert import runtime
from staticgraph.tracing.watch.hook import Hook

X = sg.to_tensor([1.0, 2.0], "float64")


def convert(function):
    return sg.to_static(function, backend="numpy")


def warnings_of(function, calls=10):
    converted = convert(function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [converted(X).tolist() for _ in range(calls)]
    return results, [(warning.filename, warning.lineno) for warning in caught]


def _streams():
    np.random.seed(0)
    random.seed(0)
    rng, counter, items = np.random.default_rng(0), itertools.count(), iter([*range(20)])
    generated, pairs = (n * n for n in range(20)), enumerate(range(20))
    cycle, lines = itertools.cycle([1, 2]), io.StringIO("1\n2\n" * 9)

    class Noise:
        @property
        def value(self):
            return rng.normal()

    return [
        lambda x: x * np.random.rand(),
        lambda x: x * random.random(),
        lambda x: x * random.gauss(0, 1),
        lambda x: x * rng.normal(),
        lambda x: x * next(counter),
        lambda x: x * next(items),
        lambda x: x * next(generated),
        lambda x: x * next(pairs)[0],
        lambda x: x * Noise().value,
        lambda x: x * next(cycle),
        lambda x: x * int(next(lines)),
    ]


@pytest.mark.parametrize("place", range(len(_streams())))
def test_an_outer_iterator_or_random_generator_warns_once_and_is_followed(place):
    plain = _streams()[place]
    expected = [plain(X).tolist() for _ in range(10)]
    results, lines = warnings_of(_streams()[place])
    line = plain.__code__.co_firstlineno - (13 if "Noise" in plain.__code__.co_freevars else 0)
    assert results == expected and lines == [(__file__, line)]


def test_what_cannot_be_watched_warns_once_at_its_line():
    stream = io.StringIO("abc")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for function in [
            lambda x: x * time.time(),
            lambda x: x * datetime.datetime.now().second,
            lambda x: x * len(pathlib.Path(__file__).read_text()),
            lambda x: x * pathlib.Path(__file__).exists(),
            lambda x: x * len(stream.getvalue()),
            lambda x: x * np.random.default_rng().normal(),
            lambda x: x * sys.getrecursionlimit(),
            lambda x: x * pool.submit(int).result(),
            lambda x: threading.Thread().start() or x,
        ]:
            assert warnings_of(function)[1] == [(__file__, function.__code__.co_firstlineno)]


def test_a_class_may_get_other_bases():
    first, second = (type("Base", (), {"factor": factor}) for factor in (2, 3))
    kind = type("Kind", (first,), {})
    converted = convert(lambda x: x * kind.factor)
    assert converted(X).tolist() == [2, 4]
    kind.__bases__ = (second,)
    assert converted(X).tolist() == [3, 6]


def test_what_is_harmless_does_not_warn(tmp_path):
    lock, unused = threading.Lock(), [np.random.default_rng(0), iter([1])]
    with open(tmp_path / "log", "w") as log:

        def function(x):
            import colorsys

            with lock:
                print("tracing", x)
                print("tracing", file=log)
                logging.getLogger("model").warning("tracing")
            return x * np.random.default_rng(0).normal() * len(unused) * colorsys.ONE_THIRD * next(iter([1]))

        assert warnings_of(function)[1] == []


def load(path, text):
    path.write_text(text)
    spec = importlib.util.spec_from_file_location("edited", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


SOURCE = """
def f(x, on=True, name="a"):
    assert on
    y = x + 1
    if name == "a" and on:
        y = y * 2
        y = y * 3
    if not on:
        y = y * 5
        y = y * 7
    return y
"""


@pytest.mark.parametrize(
    "old, new",
    [("x + 1", "x - 1"), ("==", "!="), ('== "a"', '== "b"'), ("not on", "on"), ("        y = y * 7", "    y = y * 7"),
     ("y = y * 3", "y = x * 3"), ("return y", "return -y"), ("def f(", "def f((")],
)  # fmt: skip
def test_the_loaded_code_runs_whatever_its_file_says_now(tmp_path, old, new):
    module = load(tmp_path / "edited.py", SOURCE)
    (tmp_path / "edited.py").write_text(SOURCE.replace(old, new))
    assert convert(module.f)(X).tolist() == [12, 18]


def _second_names():
    class Box:
        pass

    def in_an_attribute(x):
        box = Box()
        box.keys = x * 2
        keys = box.keys
        keys[1] = 0
        return box.keys

    def in_an_outer_attribute(x):
        outer.keys = x * 2
        keys = outer.keys
        keys[1] = 0
        return outer.keys

    def deep_in_a_nest(x):
        y = x * 2
        nest = {"a": [(y,)]}
        y[1] = 0
        return nest

    def chosen_by_a_tensor(x):
        a, b = x * 2, x * 3
        y = a if x[0] > 0 else b
        y[1] = 0
        return a

    def maybe_the_argument(x):
        y = x if x[0] > 0 else x * 2
        y[1] = 0
        return y

    def in_a_loop(x):
        y = z = x * 2
        for i in range((x[0] > 0).astype("int64")):
            y[i] = 0
        return z

    def from_a_later_turn(x):
        y = x * 2
        for i in range(3):
            for j in range(2):
                y[j] = i
            kept = y if i == 1 else x
        return kept

    def kept_from_the_last_turn(x):
        y = last = x * 2
        while y[0] < 9:
            y = y * 2
            last = y
        y[0] = 0
        return last

    def class_attribute_in_a_branch(x):
        if x[0] < 0:
            module.k = 2
        return x * module.k

    def random_in_a_branch(x):
        return x * random.random() if x[0] < 0 else x

    def which_object(x):
        y = x if x[0] > 0 else x * 2
        return x * (y is x)

    def changes_its_argument_by_another_name(x):
        sg.assign(x * 2, X)
        return x + 1

    def formats_a_tensor(x):
        return f"loss {x.sum()}"

    def returns_a_closure(x):
        y = x * 2
        return lambda: y

    def returns_a_generator(x):
        return (x * i for i in range(2))

    def carries_in_a_dict(x):
        state["h"] = state["h"] + x

    outer, module, state = Box(), types.ModuleType("settings"), {"h": X * 1}
    module.k = 1
    return [item for item in locals().values() if isinstance(item, types.FunctionType)]


@pytest.mark.parametrize("function", _second_names(), ids=lambda function: function.__name__)
def test_what_a_program_cannot_repeat_is_refused(function):
    with pytest.raises(sg.Error, match="to_static"):
        convert(function)(X)
    assert X.tolist() == [1, 2]


def test_in_a_program_a_write_to_the_callers_variable_is_refused():
    def write(rows):
        row = rows.pop() if isinstance(rows, list) else rows
        rows = None
        row[0] = 1.0
        return row

    def write_to_a_copy(row):
        copy = row * 1
        copy[0] = 1.0
        return copy

    with sg.program_guard(main := sg.Program()):
        doubled = sg.data("x", [2]) * 2
        holder = [doubled]
        for call in (lambda: sg.to_static(write)(doubled), sg.to_static(lambda: write(holder[:]))):
            with pytest.raises(sg.Error, match="second name"):
                call()
        changed = sg.to_static(write_to_a_copy)(doubled)
    assert sg.Executor("numpy").run(main, {"x": [2.0, 3.0]}, [changed])[0].tolist() == [1, 6]


def test_a_long_unrolled_loop_looks_for_second_names_once(monkeypatch):
    def function(x):
        y = sg.zeros([20, 2], "float64")
        for t in range(20):
            y[t] = y[t - 1] + x
        return y

    searches = []
    monkeypatch.setattr(runtime, "has_second_name", lambda *_: searches.append(1))
    assert convert(function)(X).tolist() == function(X).tolist() and len(searches) == 1


def test_an_update_in_place_needs_its_no_grad_inside():
    def update(weights):
        for w in weights:
            w -= 1

    weights = [sg.create_parameter([], initializer=5.0)]
    with sg.no_grad(), pytest.raises(sg.Error, match="put that inside"):
        convert(update)(weights)
    convert(sg.no_grad()(update))(weights)
    assert weights[0].item() == 4


def test_a_call_that_fails_leaves_no_traced_value_behind():
    state = types.SimpleNamespace(last=None, log=[])

    def fails_in_the_trace(x):
        state.last = x * 2
        state.log.append(x)

    def fails_in_the_run(i):
        state.last = X * 2
        return X[i]

    for function, argument in [(fails_in_the_trace, X), (fails_in_the_run, sg.to_tensor(5))]:
        with pytest.raises(sg.Error):
            convert(function)(argument)
        assert vars(state) == {"last": None, "log": []}


class Scaled:
    k = 1
    scale = property(lambda self: self.k)


def follows_a_property():
    c = Scaled()
    f = convert(lambda x: x * c.scale)
    return [f(X).tolist() for c.k in (1, 2, 2)] == [[1, 2], [2, 4], [2, 4]], f.cache_info().misses


def test_a_fault_in_watching_costs_a_trace_and_no_wrong_result(monkeypatch):
    monkeypatch.setattr(Hook, "look_ahead", lambda *_: 1 / 0)
    assert follows_a_property() == (True, 3)


def test_a_buffer_that_numpy_cannot_read_is_watched():
    pointers = (ctypes.CFUNCTYPE(None) * 1)()
    f = convert(lambda x: x * bool(pointers[0]))
    assert f(X).tolist() == f(X).tolist() == [0, 0] and f.cache_info().misses == 1
    pointers[0] = ctypes.CFUNCTYPE(None)(1)
    assert f(X).tolist() == [1, 2]


def test_finalizers_are_not_taken_for_the_functions_code():
    class Garbage:
        def __del__(self):
            finalized.append(time.time())

    class Doubled(sg.autograd.PyLayer):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: [[] for _ in range(5000)] and g * 2)  # enough for a collection

    finalized, x = [], sg.to_tensor(1.0, stop_gradient=False)
    f = convert(Doubled.apply)
    y, garbage = f(x), Garbage()
    garbage.cycle, garbage = garbage, None
    with warnings.catch_warnings(action="error"):
        y.backward()
    gc.collect()
    assert f(x).item() == x.grad.item() == 2 and f.cache_info().misses == 1 and finalized


def test_a_debugger_still_sees_every_line():
    def function(x):
        y = x * 2
        if y[0] > 0:
            y = y + 1
        return y

    def debugger(frame, event, argument):
        if frame.f_code.co_filename == __file__:
            lines.add(frame.f_lineno - function.__code__.co_firstlineno)
            return debugger

    lines, before = set(), sys.gettrace()
    sys.settrace(debugger)
    try:
        convert(function)(X)
        outcome, after = follows_a_property(), sys.gettrace()
    finally:
        sys.settrace(before)
    assert lines >= {1, 2, 3, 4} and outcome == (True, 2) and after is debugger


def test_profilers_go_on_working():
    def profiler(frame, event, argument):
        names.add(frame.f_code.co_name)

    names = set()
    sys.setprofile(profiler)
    outcome, after = follows_a_property(), sys.getprofile()
    sys.setprofile(None)
    assert outcome == (True, 2) and after is profiler and "<lambda>" in names
    with cProfile.Profile() as profile:
        outcome = follows_a_property()
        sorted([])
    assert outcome == (True, 2) and any("sorted" in name for _, _, name in pstats.Stats(profile).stats)


def test_at_a_debuggers_prompt_each_call_is_traced():
    """Python calls no profile function from inside a trace function."""
    outcomes, before = [], sys.gettrace()
    sys.settrace(lambda *_: outcomes.append(follows_a_property()))
    (lambda: None)()
    sys.settrace(before)
    assert outcomes == [(True, 3)]
