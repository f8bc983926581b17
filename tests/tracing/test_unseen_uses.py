"""Uses of a value for which Python calls nothing that a trace could see: its type, its identity, a read from C."""

import cmath
import collections
import copy
import functools
import hashlib
import pickle
import random
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pytest

import staticgraph as sg
from tests.support.conversion import count, plain, real

pytestmark = pytest.mark.filterwarnings("error")


def convert(function, *specs):
    return sg.to_static(function, specs or None, backend="numpy")


def vector(*items):
    return sg.to_tensor(items, "float64")


def warned_lines(function, *arguments):
    converted = convert(function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            converted(*arguments)
    return [warning.lineno - function.__code__.co_firstlineno for warning in caught]


def test_a_tally_that_nothing_reads_warns_once_at_its_line():
    state, log, count = types.SimpleNamespace(calls=0), [], 0

    def step(x):
        nonlocal count
        count += 1
        state.calls += 1
        log.append("step")
        own = [0]
        own.append(1)
        return x * 2

    assert sorted(warned_lines(step, vector(1))) == [2, 3, 4]


class Box:
    def __init__(self, content):
        self.content = content


def test_asking_unconverted_code_for_a_type_or_an_id_warns():
    def asking(x):
        class Asker:
            def __init__(self, value, box, other):
                self.a = type(value) is sg.Tensor
                self.b = value.__class__ is sg.Tensor
                self.c = type(box.content) is sg.Tensor
                self.d = id(value)
                self.e = type(self).__name__, type(other), id(self), isinstance(other, type)

        Asker(x, Box(x), 3)

    assert warned_lines(asking, vector(1)) == [3, 4, 5, 6]


def test_converted_code_gets_eager_types_and_ids():
    a, b = vector(1), vector(2)
    factors = {id(a): 10}

    def scaled(x, y):
        return x * factors.get(id(x), 1) * len({id(x), id(y)}) * (x.__class__ is type(x * 2) is sg.Tensor)

    converted = convert(scaled)
    for pair in [(a, b), (b, a), (a, a), (a, b)]:
        assert plain(converted(*pair)) == plain(scaled(*pair))


@pytest.mark.parametrize("first", ["key", "other"])
def test_an_argument_is_refused_as_a_key(first):
    key, other, memo = vector(1), vector(2), {}
    table, members, pairs, weak = {key: 5}, {key}, {(key, 1): 5}, weakref.WeakKeyDictionary({key: 5})
    uses = [lambda x: table.get(x, 1), lambda x: x in members, lambda x: pairs.get((x, 1), 1), lambda x: weak.get(x, 1)]
    for use in uses:
        converted = convert(lambda x: x * use(x))  # noqa: B023
        with pytest.raises(sg.Error):
            if first == "other":
                assert converted(other).item() == (other * use(other)).item()
            converted(key)
    for use in (lambda x: table[x], lambda x: memo.update({x: 1}), lambda x: {x: 1}):
        with pytest.raises(sg.Error, match="key"):
            convert(use)(key)
    assert not memo and convert(lambda x: x * table[key] * {x: 2}[x])(other).item() == 20


def test_state_that_c_code_reads_whole_is_watched():
    box, space = Box(Box(1)), types.SimpleNamespace(inner=types.SimpleNamespace(k=1))
    frozen = copy.deepcopy(space)
    reads = [
        lambda: pickle.loads(pickle.dumps(box)).content.content,
        lambda: len(pickle.dumps([space])),
        lambda: copy.deepcopy(box).content.content,
        lambda: len(repr(space)),
        lambda: len(f"{space}"),
        lambda: 1 + (space == frozen),
        lambda: len(space.__repr__()),
    ]
    for read in reads:
        converted = convert(lambda x: x * read())  # noqa: B023
        for box.content.content in (1, 1, 70_000):
            space.inner.k = box.content.content
            assert converted(vector(1)).item() == read()
        assert converted.cache_info().misses == 2


def int_or_float(x):
    return 1 if x.sum() > 0 else 0.5


def number_or_tensor(x):
    result = 0
    for item in x:
        result = result + item
    return result


ANY_LENGTH = sg.InputSpec([None], "float64")
UNSURE = [
    int_or_float, lambda x: real(x) if x.sum() > 0 else 0, number_or_tensor,
    lambda x: -int_or_float(x) * 2 + 1, lambda x: abs(int_or_float(x)),
    lambda x: max(len(x), 1.5), lambda x: 2 ** (count(x) - 2), lambda x: number_or_tensor(x) * 2,
]  # fmt: skip
SURE = [
    lambda x: int_or_float(x) * 1.0, lambda x: real(x) / 2, lambda x: int(real(x)), lambda x: max(len(x), 2),
    lambda x: np.add(len(x), 1), lambda x: np.sqrt(len(x)), lambda x: count(x) * 1j, lambda x: count(x) > 1,
    lambda x: real(x) * x,
]  # fmt: skip


@pytest.mark.parametrize("number", UNSURE)
def test_a_type_that_depends_on_the_run_is_refused(number):
    for question in (lambda k: isinstance(k, int), lambda k: type(k) is float, lambda k: k.__class__ is int):
        with pytest.raises(sg.Error, match="only a run knows"):
            convert(lambda x: question(number(x)), ANY_LENGTH)(vector(1))  # noqa: B023
    assert convert(lambda x: isinstance(number(x), int | float | sg.Tensor), ANY_LENGTH)(vector(1)) is True


@pytest.mark.parametrize("number", SURE)
def test_any_other_type_is_pythons(number):
    def function(x):
        return type(number(x)), isinstance(number(x), int), isinstance(number(x), float)

    assert convert(function, ANY_LENGTH)(vector(1)) == function(vector(1))


def phase(x):
    z = 1
    for _ in x:
        z = z * (0.6 + 0.8j)
    return z


@pytest.mark.parametrize("number", [len, count, real])
def test_complex_arithmetic_is_pythons(number):
    def function(x):
        n = number(x)
        z = n * 1j
        values = [z, 1j * n + 2, (1 + z) / (z - 2), z**2, -z, abs(z + 1), z == 2j, np.exp(z), cmath.exp(z), phase(x)]
        return [x[0] * value * (1 + 0j) for value in (*values, complex(n, 2), bool(z))]

    converted = convert(function, ANY_LENGTH)
    for x in (vector(1), vector(1, 2)):
        np.testing.assert_allclose([y.item() for y in converted(x)], [y.item() for y in function(x)], 1e-14, 1e-15)
    for use in (float, lambda z: z < 1, lambda z: z // 2, lambda z: max(z, 1)):
        with pytest.raises((TypeError, sg.Error)):
            convert(lambda x: x * use(number(x) * 1j), ANY_LENGTH)(vector(1))  # noqa: B023


def test_attributes_that_are_kept_in_c_are_watched():
    error, table, box = ValueError(1), collections.defaultdict(lambda: 1), Box(1)
    content = functools.partial(getattr, box, "content")

    class Reader:
        value = property(lambda self: content())

    def function(x):
        return x * error.args[0] * table.copy()["absent"] * Reader().value

    converted = convert(function)
    for holder, name, value in [(error, "args", (2,)), (table, "default_factory", lambda: 3), (box, "content", 5)]:
        converted(vector(1))
        setattr(holder, name, value)
        assert converted(vector(1)).item() == function(vector(1)).item()


def test_state_that_is_hidden_in_c_warns(tmp_path):
    lock, digest = threading.Lock(), hashlib.sha256()

    def function(x):
        log.write("step")
        digest.update(b"step")
        with lock:
            sys.stdout.write("")
        y = x * lock.locked()
        return y * random.Random().random() * random.Random(0).random()

    with (tmp_path / "log").open("w") as log:
        assert sorted(warned_lines(function, vector(1))) == [1, 2, 5, 6]


@pytest.mark.parametrize("stops", [True, False])
def test_stop_gradient_and_absent_attributes_are_eager_modes(stops):
    def function(x):
        y, leaf, flagged = x * 2, sg.to_tensor(1.0, stop_gradient=False), x.detach() * 2
        flagged.stop_gradient = False
        values = [x, y, y.detach() * 2, y > 0, sg.ones([2]), sg.to_tensor(1.0), leaf * 2, flagged, flagged * 2]
        return [value.stop_gradient for value in values], getattr(x, "block", None), getattr(len(x), "shape", None)

    x = sg.to_tensor([1.0], "float64", stop_gradient=stops)
    assert convert(function, ANY_LENGTH)(x) == function(x)


def test_a_numbers_type_decides_the_dtype_beside_ints():
    def function(x):
        return x.astype("int32") * np.add(len(x), 1), x.astype("int32") * (len(x) + 1)

    assert plain(convert(function, ANY_LENGTH)(vector(1))) == plain(function(vector(1)))
    assert warned_lines(lambda x: x.astype("int32") * int_or_float(x), vector(1)) == [0]


def test_the_default_dtype_cannot_be_left_changed():
    try:
        with pytest.raises(sg.Error, match="set_default_dtype"):
            convert(lambda x: sg.set_default_dtype("float64"))(vector(1))
    finally:
        sg.set_default_dtype("float32")
