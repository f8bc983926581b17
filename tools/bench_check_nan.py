"""What `Executor(check_nan=True)` costs on healthy training steps: python tools/bench_check_nan.py [workload ...]"""

import argparse
import time

import numpy as np

import staticgraph as sg
from staticgraph import nn


def classifier(net, shape, dtype="float32", labels=None):
    x, y = sg.data("x", shape, dtype), sg.data("y", labels or shape[:1], "int64")
    return sg.cross_entropy(net(x), y)


def tiny():
    return classifier(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)), [32, 64])


def mlp():
    net = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    return classifier(net, [128, 784])


def beam():
    u = x = sg.data("x", [512, 1])
    for inputs in (1, 32, 32):
        u = sg.tanh(nn.Linear(inputs, 32)(u))
    slope = u = nn.Linear(32, 1)(u)
    for _ in range(4):
        (slope,) = sg.gradients(slope, x)
    return sg.mean(sg.square(slope + u - sg.sin(x)))


def cnn():
    def net(h):
        for inputs, outputs in [(3, 32), (32, 64), (64, 64)]:
            h = sg.max_pool2d(sg.relu(sg.conv2d(h, sg.create_parameter([outputs, inputs, 3, 3]), padding=1)), 2)
        return nn.Linear(1024, 10)(h.reshape(64, 1024))

    return classifier(net, [64, 3, 32, 32])


def gpt():
    def net(ids):
        h = nn.Embedding(65, 128)(ids)
        for _ in range(4):
            qkv = sg.split(nn.Linear(128, 384)(nn.LayerNorm(128)(h)), 3, 2)
            q, k, v = (part.reshape(12, 64, 4, 32).transpose(0, 2, 1, 3) for part in qkv)
            mixed = sg.scaled_dot_product_attention(q, k, v, is_causal=True)
            h = h + nn.Linear(128, 128)(mixed.transpose(0, 2, 1, 3).reshape(12, 64, 128))
            h = h + nn.Linear(512, 128)(sg.gelu(nn.Linear(128, 512)(nn.LayerNorm(128)(h)), approximate=True))
        return nn.Linear(128, 65)(h)

    return classifier(net, [12, 64], "int64", [12, 64])


def lstm():
    def net(ids):
        recurrent, start = sg.create_parameter([200, 800]), sg.zeros([20, 200])

        def cell(state, x):
            i, f, g, o = sg.split(x + state[0] @ recurrent, 4, 1)
            c = sg.sigmoid(f) * state[1] + sg.sigmoid(i) * sg.tanh(g)
            h = sg.sigmoid(o) * sg.tanh(c)
            return (h, c), h

        return nn.Linear(200, 128)(sg.scan(cell, (start, start), nn.Linear(200, 800)(nn.Embedding(128, 200)(ids)))[1])

    return classifier(net, [35, 20], "int64", [35, 20])


WORKLOADS = {build.__name__: build for build in (tiny, mlp, beam, cnn, gpt, lstm)}


def steps(build, threads):
    """A training step without the check, and one with it."""
    main, startup, generator = sg.Program(), sg.Program(), np.random.default_rng(0)
    with sg.program_guard(main, startup):
        loss = build()
        sg.optimizer.Adam(1e-4).minimize(loss)
    feed = {
        x: generator.normal(size=x.shape).astype(x.dtype) if x.dtype.kind == "f" else generator.integers(0, 10, x.shape)
        for x in main.declared()
        if x.kind == "data"
    }
    for check_nan in (False, True):
        exe = sg.Executor(threads=threads, check_nan=check_nan)
        exe.run(startup)
        yield lambda exe=exe: exe.run(main, feed, [loss])


def best_times(functions, seconds):
    """The two take turns, so that other work on the machine disturbs both alike."""
    for function in functions * 3:
        function()
    best, end = [float("inf")] * len(functions), time.perf_counter() + seconds
    while time.perf_counter() < end:
        for i, function in enumerate(functions):
            for _ in range(5):
                start = time.perf_counter()
                function()
                best[i] = min(best[i], time.perf_counter() - start)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"among {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each workload")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    print("| Workload | Unchecked, ms | Checked, ms | Ratio |\n|---|---|---|---|")
    for name in options.workloads or WORKLOADS:
        plain, checked = best_times(list(steps(WORKLOADS[name], options.threads)), options.seconds)
        print(f"| {name} | {plain * 1e3:.3f} | {checked * 1e3:.3f} | {checked / plain:.2f} |", flush=True)


if __name__ == "__main__":
    main()
