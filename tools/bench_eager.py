"""Time a training step eagerly, converted and as a static program, and check eager mode's memory and depth.

    python tools/bench_eager.py [steps] [memory] [chain]

The eager step on `tiny` is compared with PyTorch's if that is installed. Contestants take short turns, and
the result is the median ratio of neighbouring turns, which holds up on a busy machine.
"""

import argparse
import gc
import importlib.util
import time
import tracemalloc
from itertools import pairwise

import numpy as np

import staticgraph as sg

RATE = 1e-4


class Perceptron:
    def __init__(self, batch, widths):
        rng = np.random.default_rng(0)
        self.depth, self.weights = len(widths) - 1, {}
        for i, (m, n) in enumerate(pairwise(widths)):
            self.weights |= {f"w{i}": rng.standard_normal((m, n), "float32") / m**0.5, f"b{i}": np.zeros(n, "float32")}
        self.batch = (rng.standard_normal((batch, widths[0]), "float32"), rng.integers(0, widths[-1], batch))

    def loss(self, p, x, y, ops=sg):
        for i in range(self.depth):
            x = (ops.relu(x) if i else x) @ p[f"w{i}"] + p[f"b{i}"]
        return ops.cross_entropy(x, y)


class Gpt:
    def __init__(self, batch=12, length=64, width=128, heads=4, layers=4, vocabulary=65):
        rng = np.random.default_rng(0)
        self.heads, self.layers = heads, layers
        shapes = {"tokens": (vocabulary, width), "places": (length, width), "head": (width, vocabulary)}
        for i in range(layers):
            shapes |= {f"qkv{i}": (width, 3 * width), f"out{i}": (width, width)}
            shapes |= {f"up{i}": (width, 4 * width), f"down{i}": (4 * width, width)}
        self.weights = {name: rng.standard_normal(shape, "float32") / shape[0] ** 0.5 for name, shape in shapes.items()}
        self.weights |= {f"{name}.bias": np.zeros(shape[1], "float32") for name, shape in list(shapes.items())[2:]}
        for i in range(2 * layers + 1):
            self.weights |= {f"scale{i}": np.ones(width, "float32"), f"shift{i}": np.zeros(width, "float32")}
        self.batch = (rng.integers(0, vocabulary, (batch, length)), rng.integers(0, vocabulary, batch * length))

    def loss(self, p, x, y):
        def dense(h, name):
            return h @ p[name] + p[f"{name}.bias"]

        def norm(h, i):
            return sg.layer_norm(h, p[f"scale{i}"], p[f"shift{i}"])

        h = sg.embedding(x, p["tokens"]) + p["places"]
        for i in range(self.layers):
            parts = sg.split(dense(norm(h, 2 * i), f"qkv{i}"), 3, 2)
            q, k, v = (part.reshape(*x.shape, self.heads, -1).transpose(0, 2, 1, 3) for part in parts)
            mixed = sg.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 2, 1, 3)
            h = h + dense(mixed.reshape(h.shape), f"out{i}")
            h = h + dense(sg.gelu(dense(norm(h, 2 * i + 1), f"up{i}"), approximate=True), f"down{i}")
        return sg.cross_entropy(dense(norm(h, 2 * self.layers), "head").reshape(y.shape[0], -1), y)


MODELS = {"tiny": lambda: Perceptron(32, (64, 64, 10)), "mlp": lambda: Perceptron(128, (784, 512, 512, 10)), "gpt": Gpt}


def parameters(model):
    return {name: sg.create_parameter(a.shape, name=name, initializer=a) for name, a in model.weights.items()}


def static(model):
    main, startup, exe = sg.Program(), sg.Program(), sg.Executor()
    with sg.program_guard(main, startup):
        feed = {sg.data(name, a.shape, a.dtype): a for name, a in zip("xy", model.batch)}
        loss = model.loss(parameters(model), *feed)
        sg.optimizer.Adam(RATE).minimize(loss)
    exe.run(startup)
    return lambda: float(exe.run(main, feed, [loss])[0])


def training_step(model):
    p = parameters(model)
    optimizer = sg.optimizer.Adam(RATE, parameters=p.values())

    def step(x, y):
        loss = model.loss(p, x, y)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    return step


def eager(model):
    step = training_step(model)
    return lambda: step(*map(sg.to_tensor, model.batch)).item()


def converted(model):
    step = sg.to_static(training_step(model))
    return lambda: step(*model.batch).item()  # fed the same arrays as the static program


def pytorch(model):
    import torch

    torch.set_num_threads(1)  # its fastest setting for a model this small
    p = {name: torch.tensor(a, requires_grad=True) for name, a in model.weights.items()}
    optimizer = torch.optim.Adam(p.values(), RATE, fused=True)

    def step():
        optimizer.zero_grad()
        loss = model.loss(p, *map(torch.from_numpy, model.batch), ops=torch.nn.functional)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def fastest(step):
    time.sleep(0.005)  # the other contestant's threads go idle
    times = []
    while len(times) < 2 or sum(times) < 0.02:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times)


def race(name, steps, seconds):
    """Print the first contestant's time as a multiple of the second's."""
    for _ in range(3):
        first, second = (step() for step in steps.values())
        np.testing.assert_allclose(first, second, rtol=1e-4)
    rounds, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        rounds.append([fastest(step) for step in steps.values()])
    times = ", ".join(f"{who} {1e3 * median:.3f} ms" for who, median in zip(steps, np.median(rounds, 0)))
    print(f"{name:5} {times}: {np.median([a / b for a, b in rounds]):.2f} times")


def steps(seconds):
    if importlib.util.find_spec("torch"):
        race("tiny", {"eager": eager(MODELS["tiny"]()), "PyTorch": pytorch(MODELS["tiny"]())}, seconds)
    for name, make in MODELS.items():
        race(name, {"converted": converted(make()), "static": static(make())}, seconds)


def memory(_):
    step, sizes = eager(MODELS["tiny"]()), []
    step()
    gc.disable()  # reference counts alone must free each step's graph
    tracemalloc.start()
    for _ in range(10):
        for _ in range(1000):
            step()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    gc.enable()
    print(f"memory after 1,000 eager steps {sizes[0]:,} bytes, after 5,000 {sizes[4]:,}, after 10,000 {sizes[-1]:,}")


def chain(_):
    x = y = sg.to_tensor(1.0, "float64", stop_gradient=False)
    start = time.perf_counter()
    for _ in range(50_000):
        y = y * 1.00001
    y.backward()
    del y
    np.testing.assert_allclose(x.grad.item(), 1.00001**50_000)
    print(f"a chain of 50,000 ops ran, was differentiated and was freed in {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (steps, memory, chain)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--seconds", type=float, default=3, help="for each race")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part named {unknown.pop()!r}")
    for part in options.parts or parts:
        parts[part](options.seconds)
