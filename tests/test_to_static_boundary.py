"""What crosses the edge of a converted function: Python values that change outside it, and gradients."""

import collections
import dataclasses
import functools
import types

import numpy as np
import pytest

import staticgraph as sg

convert = functools.partial(sg.to_static, backend="numpy")


def leaf(value=2.0):
    return sg.to_tensor(value, "float64", stop_gradient=False)


def follows(plain, changes, x):
    f = convert(plain)
    before = f(x).numpy()
    for change in changes:
        change()
        expected = plain(x).numpy()
        assert expected.shape != before.shape or not np.allclose(expected, before)
        before = f(x).numpy()
        np.testing.assert_allclose(before, expected, rtol=1e-6)
    f(x)
    assert f.cache_info().misses == len(changes) + 1


def test_a_layer_that_is_edited_is_traced_again():
    sg.seed(0)
    net = sg.nn.Sequential(sg.nn.Dropout(1.0), sg.nn.Linear(2, 2), sg.nn.Tanh())
    net[1].bias.set_value(0.5)
    changes = [
        lambda: setattr(net[0], "p", 0.0), lambda: setattr(net[1], "bias", None),
        lambda: setattr(net[1], "weight", sg.nn.Linear(2, 2).weight), lambda: net.__setitem__(2, sg.nn.Sigmoid()),
        lambda: net.append(sg.nn.Linear(2, 3)),
    ]  # fmt: skip
    follows(net, changes, sg.to_tensor([1.0, 2.0]))


def test_a_layer_list_that_is_only_iterated_is_watched():
    layers = sg.nn.LayerList([sg.nn.Tanh()])
    follows(lambda x: sum(layer(x) for layer in layers), [lambda: layers.append(sg.nn.ReLU())], leaf())


def test_containers_of_any_size_and_kind_are_watched():
    array, items, seen, queue, default, bound = np.ones(5000), [1] * 5000, {1}, collections.deque([1]), [1], [1]

    def plain(k, x, d=default):
        return (x * array).sum() * items[7] * len(seen) * queue[-1] * d[0] * k[0]

    changes = [
        lambda: array.fill(2), lambda: items.insert(7, 3), lambda: seen.add(2), lambda: queue.append(5),
        lambda: default.insert(0, 7), lambda: bound.insert(0, 11),
    ]  # fmt: skip
    follows(functools.partial(plain, bound), changes, leaf())


def test_a_large_array_warns_unless_it_is_read_only():
    table = np.zeros(2**20)
    with pytest.warns(RuntimeWarning, match="'table' is large") as caught:
        convert(lambda x: x + table[0])(leaf())
    assert caught[0].filename == __file__
    table.flags.writeable = False
    assert convert(lambda x: x + table[0])(leaf()).item() == 2


def test_attributes_are_watched_however_they_are_read():
    @dataclasses.dataclass(slots=True)
    class Slotted:
        k: int = 1

    class Settings:
        def __init__(self):
            self.inner, self.__private, self.table = types.SimpleNamespace(k=1), 1, {"other": 1}

        @property
        def k(self):
            return self.inner.k

        def __getattr__(self, name):
            return self.table[name]

        def private(self):
            return self.__private

    slotted, settings, plain = Slotted(), Settings(), types.SimpleNamespace()
    changes = [
        lambda: setattr(slotted, "k", 2), lambda: setattr(settings.inner, "k", 3), lambda: setattr(plain, "k", 5),
        lambda: setattr(plain, "k", 7), lambda: setattr(settings, "_Settings__private", 11),
        lambda: settings.table.update(other=13),
    ]  # fmt: skip
    follows(
        lambda x: x * slotted.k * settings.k * getattr(plain, "k", 1) * settings.private() * settings.other,
        changes,
        leaf(),
    )


@pytest.mark.parametrize("slope", [lambda y, x: sg.grad(y, x)[0]])
def test_a_gradient_inside_refuses_inputs_that_depend_on_each_other(slope):
    w = leaf()
    f = convert(lambda h: slope(h * w, w))
    assert f(leaf(3.0) * 2).item() == 6
    for argument in (w * 3, w):
        with pytest.raises(sg.Error, match="another argument") as caught:
            f(argument)
        assert __file__ in str(caught.value)
    assert f((w * 3).detach()).item() == 6
    assert convert(lambda h: slope(h * w, h))(w * 3).item() == 2


def test_backward_inside_goes_on_outside_unless_a_hook_would_be_called_twice():
    w = leaf()
    f = convert(lambda h: (h * w).backward())
    f(w * 3)
    assert w.grad.item() == 12
    w.register_hook(lambda g: sg.clip(g, -7, 7))
    with pytest.raises(sg.Error, match="another argument"):
        f(w * 3)


def test_a_hook_inside_is_not_skipped_by_a_gradient_outside():
    @convert
    def f(x):
        h = x * x
        h.register_hook(lambda g: g * 10)
        return h * 3

    with pytest.raises(sg.Error, match="registers a hook"):
        f(leaf()).backward()


def test_a_result_that_another_was_computed_from_has_no_partial_gradient():
    @convert
    def f(x):
        h = x * x
        return h, h * 3

    x = leaf()
    h, y = f(x)
    for ask in (h.retain_grads, lambda: h.register_hook(print), lambda: sg.grad(y * h, h)):
        with pytest.raises(sg.Error, match="another result"):
            ask()
    assert sg.grad(h * h, h)[0].item() == 8
    assert [g.item() for g in sg.grad(y * y, [y, x])] == [24, 288]


def test_only_a_current_program_in_test_mode_is_exported():
    class Doubling(sg.nn.Layer):
        def forward(self, x):
            return x * 2 if self.training else x + 0

    model = convert(Doubling())
    model.eval()(leaf())
    model.train()(leaf())
    with pytest.raises(sg.Error, match="test mode"):
        model.exported()
    with pytest.raises(sg.Error, match="'training' .* changed"):
        model.eval().exported()
    model(leaf())
    (feed,), fetches, exe = model.exported()
    assert exe.run(feed.block.program, {feed: 5.0}, fetches) == [5]
