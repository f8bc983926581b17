"""What changing shapes cost: `python -m tools.bench.shapes`.

Each model trains on batches that differ in shape. Each batch runs twice in a row, first as a new shape and then as a
known one, so that a noisy host slows both alike. The very first step, which plans and compiles, is left out.
"""

import time

import numpy as np

import staticgraph as sg
from staticgraph.passes.tuning import Tuning

rng = np.random.default_rng(0)


def graph_net(nodes, width=64, layers=3):
    x, y = sg.data("x", ["nodes", 16]), sg.data("y", ["nodes", 1])
    senders, receivers = (sg.data(name, ["edges"], "int64") for name in ("senders", "receivers"))

    def two_layers(inputs):
        return sg.nn.Linear(width, width)(sg.relu(sg.nn.Linear(2 * width, width)(sg.concat(inputs, 1))))

    h = sg.nn.Linear(16, width)(x)
    for _ in range(layers):
        messages = sg.segment_sum(two_layers([h[senders], h[receivers]]), receivers, h.shape[0])
        h = sg.nn.LayerNorm(width)(h + two_layers([h, messages]))

    def batch():
        n, e = (int(rng.integers(mean * 3 // 4, mean * 5 // 4)) for mean in (nodes, 2 * nodes))
        features = {name: rng.standard_normal((n, size), "float32") for name, size in (("x", 16), ("y", 1))}
        return features | {name: rng.integers(0, n, e) for name in ("senders", "receivers")}

    return ((sg.nn.Linear(width, 1)(h) - y) ** 2).mean(), [batch() for _ in range(200)]


def encoder(width=256, layers=4, batch=8):
    ids, labels = sg.data("ids", [batch, None], "int64"), sg.data("labels", [batch], "int64")
    h = sg.nn.Embedding(5000, width)(ids)
    for _ in range(layers):
        h = sg.nn.TransformerEncoderLayer(width, width // 64, 4 * width, dropout=0.0, activation="gelu")(h)
    lengths = 12 + rng.permutation(60)
    batches = [{"ids": rng.integers(0, 5000, (batch, n)), "labels": rng.integers(0, 2, batch)} for n in lengths]
    return sg.cross_entropy(sg.nn.Linear(width, 2)(h.mean(1)), labels), batches


MODELS = {
    "graph net, 200 nodes": lambda: graph_net(200),
    "graph net, 600 nodes": lambda: graph_net(600),
    "graph net, 3,000 nodes": lambda: graph_net(3000),
    "encoder, 12 to 71 tokens": encoder,
}


def measure(model, compared=8):
    """Milliseconds a step: with new shapes and with the same again; then how the latter compares with fixed plans."""
    main, startup = sg.Program(), sg.Program()
    with sg.program_guard(main, startup):
        loss, batches = model()
        sg.optimizer.Adam(1e-4).minimize(loss)
    ours, per_shape = sg.Executor(), sg.Executor(tuning=Tuning(open_sizes=False))

    def epoch(exe, feeds):
        started = time.perf_counter()
        for feed in feeds:
            exe.run(main, feed, [loss])
        return 1e3 * (time.perf_counter() - started) / len(feeds)

    for exe in (ours, per_shape):
        exe.run(startup)
        epoch(exe, batches[:1])
    first, again = np.mean([[epoch(ours, [feed]) for _ in range(2)] for feed in batches[1:]], axis=0)
    planned = epoch(per_shape, batches[1 : 1 + compared])
    rounds = [[epoch(exe, batches[:compared]) for exe in (ours, per_shape)] for _ in range(5)]
    return first, again, planned, float(np.median([a / b for a, b in rounds]))


def main():
    print(
        "| model | new shapes, ms | known shapes, ms | ratio | a plan for each shape: ms when new | known, against it |"
    )
    print("|---|---|---|---|---|---|")
    for name, model in MODELS.items():
        first, again, planned, ratio = measure(model)
        print(f"| {name} | {first:.1f} | {again:.1f} | {first / again:.2f} | {planned:.0f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
