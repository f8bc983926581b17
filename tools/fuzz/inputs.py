"""What a script's `inputs` is: the source of its feeds, state and gradients, in a program or eagerly."""

import functools
import warnings

import numpy as np

import staticgraph as sg
from staticgraph.ir.dtypes import is_float
from tools.fuzz.sizes import evaluate

_SPECIAL_FLOATS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 0.0, -0.0, 1, -1, 1, 2, 0.5]


def contents(seed, shape, dtype, kind, scale=1):
    """Whole numbers make arithmetic exact and ties common. Special values come dense, or too few to flood a sum."""
    rng = np.random.default_rng(seed)
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.startswith("int"):
        array, special = rng.integers(-40, 41, shape), [0, -1, 1, np.iinfo(dtype).min, np.iinfo(dtype).max]
    elif kind == "whole":
        array = rng.integers(-3, 4, shape)
    else:
        array, special = scale * rng.standard_normal(shape), _SPECIAL_FLOATS
    if kind == "special":
        share = rng.choice([0.6, min(0.3, 4 / max(np.size(array), 1))])
        array = np.where(rng.random(shape) < share, rng.choice(special, shape), array)
    return np.asarray(array).astype(dtype)


@functools.cache
def _doubling():
    return sg.custom_op("fuzz_double", lambda x: x + x, backward=lambda inputs, outputs, grads: [2 * grads[0]])


def _differentiate(function, *arguments):
    with warnings.catch_warnings(action="ignore"):  # there may be no path
        result = function(*arguments)
    return result[0] if function is sg.jvp else result


class Sized:
    """`symbols` has a size, or a Dim, for each of the script's dynamic dims."""

    def __init__(self, symbols):
        self.symbols = symbols

    def dim(self, text):
        return evaluate(text, self.symbols)


class Recorded(Sized):
    """With `is_dynamic`, the script's dynamic dims stay open. If it has none, some of its feeds' dims are opened."""

    def __init__(self, sizes, is_dynamic=False):
        self.sizes, self.is_dynamic = sizes, is_dynamic
        self.initial, self.bad_feeds, self.has_jacobian = {}, {}, False
        # An empty feed tells each symbol's size, which the others may hold only in a sum or a product.
        self.feeds = {name: np.zeros((size, 0), "float32") for name, size in sizes.items()}
        super().__init__({name: sg.data(name, [name if is_dynamic else sizes[name], 0]).shape[0] for name in sizes})

    def feed(self, seed, shape, dtype, *kind, **scale):
        fed = [evaluate(str(size), self.sizes) for size in shape]
        self.feeds[f"x{seed}"] = contents(seed, fed, dtype, *kind, **scale)
        if self.is_dynamic and not self.sizes:
            shape = [(size, None, f"n{size}")[(seed + axis) % 3] for axis, size in enumerate(shape)]
        return sg.data(f"x{seed}", shape, dtype)

    def state(self, seed, shape, dtype, *kind, **scale):
        self.initial[f"w{seed}"] = contents(seed, shape, dtype, *kind, **scale)
        return sg.create_parameter(shape, dtype, f"w{seed}", initializer=0)

    def constant(self, *description, **scale):
        return sg.constant(contents(*description, **scale))

    def update(self, slot, value):
        sg.assign(value, output=slot)
        return slot

    def gradients(self, target, leaves):
        return sg.gradients(target, leaves, unconnected="zero")

    def recomputed_gradient(self, target, weight, checkpoint):
        return sg.append_backward(sg.sum(target), [weight], checkpoints=[checkpoint])[0][1]

    def differentiate(self, function, *arguments):
        self.has_jacobian |= function in (sg.jacobian, sg.hessian)
        return _differentiate(function, *arguments)

    def vmap(self, function, axes, *xs):
        return sg.vmap(function, axes)(*xs)

    def doubled_in_python(self, x):
        return _doubling()(x)

    def failing_at_first(self):
        """A last op that fails in an extra run before the others, which must leave no trace."""
        self.feeds["index"], self.bad_feeds["index"] = np.array(1), np.array(3)
        return sg.take(sg.constant([1.0, 2.0, 3.0]), sg.data("index", [], "int64"))


class Eager(Sized):
    def __init__(self, sizes, state):
        super().__init__(sizes)
        self.state_arrays, self._names = state, {}

    def feed(self, *description, **scale):
        return self._leaf(contents(*description, **scale))

    def state(self, seed, *description, **scale):
        return self._slot(f"w{seed}")

    def constant(self, *description, **scale):
        return sg.to_tensor(contents(*description, **scale))

    def update(self, slot, value):
        self.state_arrays[self._names[slot]] = value.numpy()
        return self._slot(self._names[slot])

    def gradients(self, target, leaves):
        grads = [None] * len(leaves)
        if not target.stop_gradient:
            grads = sg.grad(sg.sum(target), leaves, create_graph=True, allow_unused=True)
        return [sg.zeros_like(leaf) if grad is None else grad for leaf, grad in zip(leaves, grads)]

    def recomputed_gradient(self, target, weight, checkpoint):
        return self.gradients(target, [weight])[0]

    def differentiate(self, function, *arguments):
        return _differentiate(function, *arguments)

    def vmap(self, function, axes, *xs):
        """What `vmap` stands for."""
        results = [function(*rows) for rows in zip(*map(sg.unstack, xs, axes))]
        return [sg.stack(column) for column in zip(*results)]

    def doubled_in_python(self, x):
        return _doubling()(x)

    def failing_at_first(self):
        return sg.to_tensor(2.0)

    def _leaf(self, array):
        return sg.to_tensor(array, array.dtype, stop_gradient=not is_float(array.dtype))

    def _slot(self, name):
        tensor = self._leaf(self.state_arrays[name])
        self._names[tensor] = name
        return tensor
