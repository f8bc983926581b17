"""Python state that changes between calls, or in them. A scenario must run the same eagerly and converted.

A scenario is a generator. It gets `wrap`, which is `to_static` or nothing, and yields all that it observes.
"""

# ruff: noqa: B009, B010, B019, UP030, UP032
import argparse
import array
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import operator
import os
import sys
import threading
import types
import typing
import weakref

import numpy as np
import pytest

import staticgraph as sg
from tests.support.conversion import observed

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*8th time")
X = sg.to_tensor([1.0, 2.0], "float64")
SETTING = 1
convert = functools.partial(sg.to_static, backend="numpy")
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


class Config:
    shared = 1

    def __init__(self, k=1):
        self.k = k

    def get(self):
        return self.k


def _indirect(c):
    """Ways to read `c.k` other than by a plain call in converted code."""

    class Reader:
        __match_args__ = ("beta",)
        __hash__ = None

        def __init__(self):
            self.at_first = c.get()

        def __new__(cls):
            new = super().__new__(cls)
            new.before_init = c.k
            return new

        beta = property(lambda self: c.get())

        def __bool__(self):
            return c.get() > 1

        def __len__(self):
            return c.get()

        __index__ = __int__ = __neg__ = __enter__ = __len__

        def __float__(self):
            return float(c.get())

        def __rmul__(self, other):
            return other * c.get()

        __matmul__ = __getitem__ = __mul__ = __rmul__

        def __eq__(self, other):
            return c.get() == other

        __contains__ = __eq__

        def __lt__(self, other):
            return c.get() < other

        def __iter__(self):
            yield c.get()

        def __exit__(self, *_):
            pass

        def __str__(self):
            return "-" * c.get()

        def __array__(self, dtype=None, copy=None):
            return np.array(float(c.get()))

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            return getattr(c, name)

    class Descriptor:
        def __get__(self, holder, owner):
            return c.get()

    class Meta(type):
        beta = property(lambda cls: c.get())

    class Described(metaclass=Meta):
        value = Descriptor()

    class Missing(dict):
        def __missing__(self, key):
            return c.get()

    @dataclasses.dataclass
    class Record:
        made: int = dataclasses.field(default_factory=c.get)

        def __post_init__(self):
            self.after = c.k

    @contextlib.contextmanager
    def managed():
        yield c.get()

    @functools.singledispatch
    def dispatched(item):
        return 0

    dispatched.register(sg.Tensor, lambda item: c.get())

    def in_with(x, manager):
        with manager as k:
            return x * k

    def matched(x):
        match c:
            case Config(k=k):
                return x * k

    def matched_by_position(x):
        match r:
            case Reader(k):
                return x * k

    def with_locals(x):
        k = c.k
        return x * locals()["k"] * k

    def in_class_body(x):
        class Inner:
            k = c.k

        return x * Inner.k

    def asynchronous(x):
        async def get():
            return c.k

        try:
            get().send(None)
        except StopIteration as stop:
            return x * stop.value

    space = {"c": c}
    exec("def sourceless(x): return x * c.get()", space)
    r, described, missing, getter, ref = Reader(), Described(), Missing(), operator.attrgetter("k"), weakref.ref(c)
    proxy, view, variables, bound = weakref.proxy(c), types.MappingProxyType(vars(c)), vars(c), c.get
    cached, method, vectorized = functools.cache(lambda: c), weakref.WeakMethod(c.get), np.vectorize(lambda _: c.k)
    return {
        "property": lambda x: x * r.beta,
        "constructor": lambda x: x * Reader().at_first,
        "new": lambda x: x * Reader().before_init,
        "bool": lambda x: x * 2 if r else x,
        "len": lambda x: x * len(r),
        "index": lambda x: x * [0, 1, 2, 3][r],
        "float": lambda x: x * float(r),
        "neg": lambda x: x * -r,
        "mul": lambda x: r * x,
        "rmul": lambda x: x * (2 * r),
        "matmul": lambda x: r @ x,
        "getitem": lambda x: r[x],
        "eq": lambda x: x * (r == 2),
        "lt": lambda x: x * (r < 2),
        "contains": lambda x: x * (2 in r),
        "iter": lambda x: x * sum(r),
        "str": lambda x: x * len(f"{r}"),
        "array": lambda x: x * np.asarray(r),
        "getattr_method": lambda x: x * r.k,
        "enter": lambda x: in_with(x, r),
        "contextmanager": lambda x: in_with(x, managed()),
        "descriptor": lambda x: x * described.value,
        "metaclass": lambda x: x * Described.beta,
        "missing": lambda x: x * missing["any"],
        "default_factory": lambda x: x * Record().made,
        "post_init": lambda x: x * Record().after,
        "defaultdict": lambda x: x * collections.defaultdict(c.get)[0],
        "sort_key": lambda x: x * sorted([1, 2, 3], key=lambda n: abs(n - c.k))[0],
        "max_key": lambda x: x * max([1, 2, 3], key=lambda n: -abs(n - c.get())),
        "generator_expression": lambda x: x * sum(item.k for item in [c]),
        "singledispatch": lambda x: x * dispatched(x),
        "attrgetter": lambda x: x * operator.attrgetter("k")(c),
        "outer_attrgetter": lambda x: x * getter(c),
        "methodcaller": lambda x: x * operator.methodcaller("get")(c),
        "reduce_getattr": lambda x: x * functools.reduce(getattr, ["k"], c),
        "format": lambda x: x * int("{0.k}".format(c)),
        "vars": lambda x: x * vars(c)["k"],
        "dict": lambda x: x * c.__dict__["k"],
        "outer_dict": lambda x: x * variables["k"],
        "mapping_proxy": lambda x: x * view["k"],
        "getattribute": lambda x: x * c.__getattribute__("k"),
        "copy": lambda x: x * copy.copy(c).k,
        "deepcopy": lambda x: x * copy.deepcopy(c).k,
        "weakref": lambda x: x * ref().k,
        "weak_proxy": lambda x: x * proxy.k,
        "weak_method": lambda x: x * method()(),
        "bound_method": lambda x: x * bound(),
        "cached_singleton": lambda x: x * cached().k,
        "vectorize": lambda x: x * vectorized(0),
        "eval": lambda x: x * eval("c.k", {"c": c}),
        "match": matched,
        "match_by_position": matched_by_position,
        "locals": with_locals,
        "class_body": in_class_body,
        "coroutine": asynchronous,
        "sourceless": space["sourceless"],
        "inner_default": lambda x: (lambda k=c.k: x * k)(),
        "cond": lambda x: sg.cond(x[0] > 0, lambda: x * r.beta, lambda: x),
        "custom_vjp": lambda x: sg.custom_vjp(lambda v: v * c.k, lambda *_: [None])(x),
        "inner_to_static": sg.to_static(lambda x: x * r.beta, backend="numpy"),
        "sequential": sg.nn.Sequential(lambda x: x * r.beta),
    }


@pytest.mark.parametrize("way", _indirect(Config()))
def test_a_read_is_seen_whoever_makes_it(way):
    c = Config()
    plain = _indirect(c)[way]
    converted = sg.to_static(lambda x: plain(x), backend="numpy")
    expected = []
    for c.k in (1, 2, 2, 3, 1):
        expected.append(plain(X).tolist())
        assert converted(X).tolist() == expected[-1]
    assert expected[0] != expected[1] and converted.cache_info().misses == 3


def _holders():
    """For each kind of holder, a function that reads it and one that sets it."""

    class Slotted:
        __slots__ = ("k",)

    class Child(Config):
        def inherited(self):
            return super().shared

    class Table(dict):
        __getattr__ = dict.__getitem__

    class Mode(enum.Enum):
        ONE, TWO, THREE = 1, 2, 3

    class Pair(typing.NamedTuple):
        items: list

    def function():
        pass

    def imports():
        from tests.support.conversion import SETTING

        return SETTING

    def with_default(k=1, *, named=1):
        return k * named

    def optional():
        try:
            return plain.added
        except AttributeError:
            return 1

    class Numbers(array.array):
        pass

    @dataclasses.dataclass
    class Fields:
        k: int = 1

    slotted, child, table, plain, fields = Slotted(), Child(), Table(), Config(), Fields()
    module, local, variable = types.ModuleType("settings"), threading.local(), contextvars.ContextVar("k")
    namespace, pair, nested, chain = argparse.Namespace(), Pair([0]), {"a": [{"b": 0}]}, collections.ChainMap({})
    raw, typed, grid, objects = bytearray(1), Numbers("d", [0]), np.zeros((2, 2)), np.array([Config()])
    row, values, ordered = grid[1], nested["a"][0].values(), collections.OrderedDict.fromkeys([1, 2, 3])
    lookup, frozen = nested["a"][0].get, np.broadcast_to(grid, (2, 2, 2))
    helpers = sys.modules["tests.support.conversion"]

    def setter(holder, name="k"):
        return functools.partial(setattr, holder, name)

    def item_setter(holder, key):
        return functools.partial(operator.setitem, holder, key)

    return {
        "slot": (lambda: slotted.k, setter(slotted)),
        "class": (lambda: Child.shared, setter(Child, "shared")),
        "class_through_instance": (lambda: child.shared, setter(Child, "shared")),
        "shadowing": (lambda: child.shared, lambda k: k > 1 and setattr(child, "shared", k)),
        "super": (child.inherited, setter(Config, "shared")),
        "type_of": (lambda: type(child).shared, setter(Child, "shared")),
        "replaced_dict": (lambda: plain.k, lambda k: setattr(plain, "__dict__", {"k": k})),
        "added": (optional, lambda k: k > 1 and setattr(plain, "added", k)),
        "hasattr": (lambda: 1 + hasattr(plain, "added"), lambda k: k > 1 and setattr(plain, "added", k)),
        "enum": (lambda: plain.k.value, lambda k: setattr(plain, "k", Mode(k))),
        "module": (lambda: module.k, setter(module)),
        "import": (imports, setter(helpers, "SETTING")),
        "sys_modules": (lambda: sys.modules["tests.support.conversion"].SETTING, setter(helpers, "SETTING")),
        "globals": (lambda: globals()["SETTING"], item_setter(globals(), "SETTING")),
        "function_attribute": (lambda: function.k, setter(function)),
        "default": (with_default, lambda k: setattr(with_default, "__defaults__", (k,))),
        "keyword_default": (with_default, item_setter(with_default.__kwdefaults__, "named")),
        "thread_local": (lambda: local.k, setter(local)),
        "context_variable": (lambda: variable.get(), variable.set),
        "environ": (lambda: int(os.environ["SG_TEST_K"]), lambda k: os.environ.update(SG_TEST_K=str(k))),
        "getenv": (lambda: int(os.getenv("SG_TEST_K")), lambda k: os.environ.update(SG_TEST_K=str(k))),
        "namespace": (lambda: namespace.k, setter(namespace)),
        "asdict": (lambda: dataclasses.asdict(fields)["k"], setter(fields)),
        "replace": (lambda: dataclasses.replace(fields).k, setter(fields)),
        "dataclass_eq": (lambda: 1 + (fields == Fields(2)), setter(fields)),
        "attribute_dict": (lambda: table.k, item_setter(table, "k")),
        "named_tuple": (lambda: pair.items[0], item_setter(pair.items, 0)),
        "nested": (lambda: nested["a"][0]["b"], item_setter(nested["a"][0], "b")),
        "unpacked": (lambda: dict(**nested["a"][0])["b"], item_setter(nested["a"][0], "b")),
        "view": (lambda: sum(values), item_setter(nested["a"][0], "b")),
        "builtin_method": (lambda: lookup("b"), item_setter(nested["a"][0], "b")),
        "chain_map": (lambda: chain["k"], item_setter(chain, "k")),
        "order": (lambda: list(ordered)[-1], ordered.move_to_end),
        "bytearray": (lambda: raw[0], item_setter(raw, 0)),
        "array_module": (lambda: typed[0], item_setter(typed, 0)),
        "array_view": (lambda: row.sum(), grid.fill),
        "read_only_view": (lambda: frozen.sum(), grid.fill),
        "object_array": (lambda: objects[0].k, setter(objects[0])),
    }


@pytest.mark.parametrize("is_converted", [True, False])
@pytest.mark.parametrize("kind", _holders())
def test_every_kind_of_holder_is_watched(kind, is_converted, monkeypatch):
    monkeypatch.setenv("SG_TEST_K", "0")
    monkeypatch.setattr(Config, "shared", 1)
    read, write = _holders()[kind]
    behind_property = type("Reader", (), {"k": property(lambda _: read())})()

    def plain(x):
        return x * (read() if is_converted else behind_property.k)

    converted, expected = sg.to_static(plain, backend="numpy"), []
    for k in (1, 2, 3):
        write(k)
        expected.append(plain(X).tolist())
        assert converted(X).tolist() == converted(X).tolist() == expected[-1]
    assert expected[0] != expected[1] and converted.cache_info().misses <= 3


@scenario
def replaced_methods(wrap):
    class Gate(sg.nn.Layer):
        def forward(self, x):
            return self.scale(x)

        def scale(self, x):
            return x * 2

    class Other(Gate):
        def scale(self, x):
            return x * 3

    net = sg.nn.Sequential(Gate(), sg.nn.Tanh())
    f = wrap(net)
    for change in [
        lambda: None, lambda: setattr(net[1], "forward", sg.exp), lambda: setattr(Gate, "scale", lambda self, x: -x),
        lambda: setattr(net[0], "__class__", Other), lambda: setattr(Other, "forward", lambda self, x: x / 7),
        lambda: setattr(Other.forward, "__code__", (lambda self, x: x / 9).__code__),
        lambda: delattr(net[1], "forward"),
        lambda: setattr(Gate, "__call__", lambda self, x: x / 11),
    ]:  # fmt: skip
        change()
        yield f(X)


@scenario
def replaced_methods_of_our_own(wrap):
    f = wrap(sg.nn.Sequential(sg.nn.Tanh()))
    yield f(X)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sg.nn.Tanh, "forward", lambda self, x: x * 5)
        yield f(X)
    yield f(X)


@scenario
def replaced_special_methods(wrap):
    class Flag:
        pass

    flag = Flag()
    f = wrap(lambda x: x * 2 if flag else x)
    yield f(X)
    Flag.__bool__ = lambda self: False
    yield f(X)
    Flag.__bool__ = lambda self: True
    yield f(X)


@scenario
def replaced_property_and_constructor(wrap):
    class Made(Config):
        beta = property(lambda self: 2)

    f = wrap(lambda x: x * Made().beta * Made().k)
    yield f(X)
    Made.beta = property(lambda self: 3)
    yield f(X)
    Made.__init__ = lambda self: setattr(self, "k", 5)
    yield f(X)
    Made.beta = 7
    yield f(X)


@scenario
def callbacks_of_an_optimizer(wrap):
    class Decay:
        def __call__(self, weight):
            return weight * c.get() / 100

    c, w = Config(), sg.create_parameter([2], "float64", initializer=1.0)
    schedule = sg.optimizer.lr.LambdaDecay(0.1, lambda step: step * 0 + 1 / c.get())
    optimizer = sg.optimizer.SGD(schedule, [w], Decay(), lambda pairs: [(p, g * c.shared) for p, g in pairs])

    @wrap
    def step(x):
        (w * x).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        return x * optimizer.get_lr()

    for c.k, c.shared, schedule.learning_rate in [(1, 1, 0.1), (2, 1, 0.1), (2, 3, 0.1), (2, 3, 0.5)]:
        yield step(X), w


@scenario
def learning_rate_inside(wrap):
    w = sg.create_parameter([2], "float64", initializer=1.0)
    optimizer = sg.optimizer.SGD(0.5, [w])
    read = wrap(lambda x: x * optimizer.get_lr())

    @wrap
    def step(x):
        rate = optimizer.get_lr()
        optimizer.set_lr(rate * 0.9 if rate > 0.2 else 0.75)
        (w * x).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        return x * rate

    for rate in (None, None, 0.21, None, None, 0.1):
        if rate is not None:
            optimizer.set_lr(rate)
        yield read(X), step(X), w, optimizer.get_lr()
    assert wrap is not convert or step.cache_info().misses == 1


@scenario
def gradient_rules_that_run_outside(wrap):
    class Reversed(sg.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, g):
            return g * -c.k

    c, x = Config(), sg.to_tensor([1.0], stop_gradient=False)
    f = wrap(lambda x: Reversed.apply(x) + sg.custom_vjp(sg.sin, lambda xs, ys, gs: [gs[0] * c.shared])(x))
    for c.k, c.shared in [(1, 1), (2, 1), (2, 5)]:
        yield sg.grad(f(x), x)


def _counters():
    state, items, counts, grid, c = {"step": 0}, [0], collections.Counter(), np.zeros(2), Config(0)
    view, total = grid[:1], 0

    class Counting:
        count = 0

        def __init__(self):
            Counting.count += 1

        @property
        def following(self):
            c.k += 1
            return c.k

        def __next__(self):
            return self.following

    def in_dict():
        state["step"] += 1
        return state["step"]

    def then_all_values():
        state["step"] += 1
        return sum(state.values())

    def then_all_attributes():
        c.k += 1
        return sum(vars(c).values())

    def in_list():
        items[0] += 1
        return items[0]

    def in_counter():
        counts["a"] += 1
        return counts.total()

    def in_array():
        nonlocal grid
        grid += 1
        return view[0]

    def in_cell():
        nonlocal total
        total += 1
        return total

    def in_default(seen=[]):  # noqa: B006
        seen.append(1)
        return len(seen)

    def toggle():
        c.k = not c.k
        return c.k

    def through_alias():
        alias = items
        alias.append(1)
        return len(items)

    def by_name():
        setattr(c, "k", getattr(c, "k") + 1)
        return c.k

    counting, queue = Counting(), collections.deque(range(9))
    ways = [in_dict, then_all_values, then_all_attributes, in_list, in_counter, in_array, in_cell, in_default, toggle]
    return {way.__name__: way for way in [*ways, through_alias, by_name]} | {
        "in_property": lambda: counting.following, "in_class": lambda: Counting().count, "pop": lambda: queue.popleft(),
        "in_iterator": lambda: next(counting), "rotate": lambda: queue.rotate() or queue[0],
    }  # fmt: skip


@pytest.mark.parametrize("way", _counters())
def test_state_that_a_call_changes_and_uses(way):
    eager, count = _counters()[way], _counters()[way]
    converted = sg.to_static(lambda x: x * count(), backend="numpy")
    assert [converted(X).tolist() for _ in range(5)] == [(X * eager()).tolist() for _ in range(5)]


@scenario
def writes_are_repeated(wrap):
    c, table, module = Config(), {"other": 1}, types.ModuleType("settings")

    @wrap
    def f(x):
        global SETTING
        c.mode, c.last, c.log, table["y"], module.k, SETTING = "inside", x * 2, [x + 1, 3], x * 3, 5, 7
        c.size = 1 if x[0] > 0 else 2
        return c.last + 1

    for x in (X, -X, X * 3):
        global SETTING
        c.mode = table["other"] = module.k = SETTING = "outside"
        yield f(x), c.mode, c.last, c.log, table, module.k, SETTING, c.size
        c.log.append("mine")


@scenario
def a_written_value_takes_a_gradient(wrap):
    c, x = Config(), sg.to_tensor([1.0, 2.0], stop_gradient=False)

    @wrap
    def f(x):
        c.penalty = (x * x).sum()
        return x * 3

    for _ in range(2):
        yield sg.grad(f(x).sum() + c.penalty, x)


@scenario
def a_flag_that_is_reset_outside(wrap):
    c = Config(True)

    @wrap
    def f(x):
        if c.k:
            c.k = False
            return x * 100
        return x

    for reset in (False, False, True, False, True):
        c.k |= reset
        yield f(X), c.k


@scenario
def lazy_initialisation(wrap):
    class Lazy(sg.nn.Layer):
        mask = None

        @functools.cached_property
        def table(self):
            return sg.arange(2, dtype="float64")

        @functools.cache
        def ones(self, n):
            return sg.ones([n], "float64")

        def forward(self, x):
            if self.mask is None:
                self.mask, self.w = X * 3, self.create_parameter([2], "float64", initializer=5.0)
            if 2 not in known:
                known[2] = X * 7
            return x * self.mask * self.w * self.table * known[2] * self.ones(2)

    known, layer = {}, Lazy()
    f = wrap(layer)
    yield [f(X) for _ in range(4)], layer(X), layer.mask, known
    assert wrap is not convert or f.cache_info().misses <= 3


@scenario
def scratch_space(wrap):
    memo = Config()
    memo.d = {}

    @wrap
    def f(x):
        memo.d["y"] = x * 2
        y = memo.d["y"] + sum(memo.d.values())
        memo.d = {}
        return y

    yield f(X), f(X * 2), f(X), memo.d
    assert wrap is not convert or f.cache_info().misses == 1
    memo.d["z"] = 5
    yield f(X), f(X), memo.d
    alias = memo.d
    yield f(X), alias, memo.d


@scenario
def a_stack_that_ends_as_it_began(wrap):
    stack = []

    @wrap
    def f(x):
        stack.append(x * 2)
        return stack.pop() + len(stack)

    yield f(X), f(X * 2), stack
    stack.append(0)
    yield f(X), stack


@scenario
def results_are_each_calls_own(wrap):
    outer = [1]

    @wrap
    def f(x):
        shared = [x]
        return Config([0]), {1}, collections.OrderedDict(a=x), collections.deque([x * 2]), shared, shared, outer

    for _ in range(3):
        made, numbers, ordered, queue, a, b, same = f(X)
        yield made.k, numbers, type(ordered), list(queue), a is b, same is outer
        made.k.append(1)
        numbers.add(2)


@scenario
def objects_as_arguments(wrap):
    class Named(Config):
        def __eq__(self, other):
            return True

        def __hash__(self):
            return 0

    @dataclasses.dataclass
    class Report:
        k: int = 1

    @wrap
    def f(x, c):
        c.seen = True
        return x * c.k

    c = Config(3)
    for argument in (Named(1), Named(2), Named(2), Report(), Report(), c, c):
        yield f(X, argument), argument.seen
        argument.k += 1
    returning = wrap(lambda report: report)
    for argument in (Report(), Report()):
        yield f(X, argument), argument.seen
    for argument in (Report(), Report()):
        yield returning(argument) is argument
    yield wrap(lambda x, d: x * d["absent"])(X, collections.Counter(a=1))


@scenario
def identity_and_type_of_tensors(wrap):
    class Checked:
        def __init__(self, item):
            self.is_tensor = isinstance(item, sg.Tensor)

    f = wrap(lambda a, b: a * (1 + (a is b) + 2 * (b is X)))
    yield f(X, X), f(X, X + 0), f(X + 0, X), f(*[X + 0] * 2)
    yield wrap(lambda x: x * Checked(x).is_tensor * (type(x) is sg.Tensor) * hasattr(x, "tolist"))(X)


@scenario
def flags_of_tensors_that_no_op_uses(wrap):
    layer = sg.nn.Linear(1, 1)
    count = wrap(lambda x: x * sum(p.trainable for p in layer.parameters()) + layer.bias.stop_gradient)
    freeze = wrap(lambda: layer.freeze() and None)
    for _ in range(2):
        yield count(X), freeze(), count(X), layer.freeze(False) is layer


@scenario
def state_that_is_made_inside(wrap):
    w = sg.create_parameter([2], "float64", initializer=1.0)

    def with_a_buffer(x):
        count = sg.nn.Layer().create_buffer([], "float64")
        return x * sg.assign(count + 1, count)

    def with_an_optimizer(x):
        (w * x).sum().backward()
        sg.optimizer.Momentum(0.1, parameters=[w]).step()
        w.clear_grad()
        return w * 1

    for function in map(
        wrap, [with_a_buffer, with_an_optimizer, lambda x: x * sg.nn.Linear(1, 1).weight.astype("float64")]
    ):
        sg.seed(0)
        yield [function(X) for _ in range(3)]


@scenario
def item_assignment_into_an_outer_tensor(wrap):
    class Cache(sg.nn.Layer):
        def forward(self, x):
            keys = self.keys
            keys[1] = x
            return self.keys

    cache = Cache()
    cache.keys = sg.zeros([2, 2], "float64")
    f = wrap(cache)
    yield f(X).tolist(), f(X * 2).tolist(), cache.keys


@scenario
def a_write_that_a_tensor_may_skip(wrap):
    c = Config()

    @wrap
    def f(x):
        if x[0] > 0:
            c.k = 10
        return x * c.k

    for c.k, x in [(1, -X), (2, -X), (3, X), (4, -X)]:
        yield f(x), c.k


@pytest.mark.parametrize("function", SCENARIOS, ids=lambda function: function.__name__)
def test_a_scenario_runs_as_it_does_eagerly(function):
    assert observed(function(convert)) == observed(function(lambda plain: plain))


def test_what_the_code_does_not_read_causes_no_trace():
    class Net(sg.nn.Layer):
        def __init__(self):
            super().__init__()
            self.linear, self.step, self.losses, self.stats = sg.nn.Linear(2, 1), 0, [0.0], {"calls": 0, "scale": 2}
            self.optimizer = sg.optimizer.Adam(0.1, parameters=self.parameters())

        scale = property(lambda self: self.stats["scale"])

        def update(self, x):
            self.train()
            loss = self.linear(x).sum() * options["scale"] + sum(p.sum() for p in self.parameters())
            options["calls"] += 1
            loss.backward()
            self.optimizer.step()
            self.optimizer.clear_grad()
            self.last = loss
            return loss * self.scale

    net, options = Net(), {"calls": 0, "scale": 2, "epoch": 0}
    net.last = 0.0
    f = sg.to_static(net.update, backend="numpy")
    with pytest.warns(RuntimeWarning, match="'calls' changes only while"):
        f(sg.ones([2]))
    for net.step in range(4):
        options["epoch"] += 1
        net.optimizer.set_lr(0.1 / options["epoch"])
        net.losses.append(f(sg.ones([2])).item())
    assert f.cache_info().misses == 1
