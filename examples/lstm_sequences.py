"""An LSTM on sequences of varying length: it learns to add the two marked numbers of each."""

import argparse

import numpy as np
from tqdm import trange

import staticgraph as sg
from staticgraph import nn

LONGEST, HIDDEN = 30, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=2000)
args = parser.parse_args()
rng = np.random.default_rng(0)


def make_batch(size):
    """Each step is a number and a mark. The padding is left as noise, which `sequence_length` hides."""
    lengths, rows = rng.integers(2, LONGEST + 1, size), np.arange(size)
    numbers, marks = rng.random((size, LONGEST)), np.zeros((size, LONGEST))
    marks[rows, rng.integers(0, lengths // 2)] = marks[rows, rng.integers(lengths // 2, lengths)] = 1
    return {"x": np.stack([numbers, marks], axis=2), "lengths": lengths, "total": (numbers * marks).sum(1)}


sg.seed(0)
main, startup = sg.Program(), sg.Program()
with sg.program_guard(main, startup):
    x, lengths = sg.data("x", ["batch", "time", 2]), sg.data("lengths", ["batch"], "int64")
    _, (hidden, _) = nn.LSTM(2, HIDDEN)(x, sequence_length=lengths)
    loss = sg.mse_loss(nn.Linear(HIDDEN, 1)(hidden[-1])[:, 0], sg.data("total", ["batch"]))
    schedule = sg.optimizer.lr.CosineAnnealingDecay(1e-2, args.steps)
    sg.optimizer.Adam(schedule, grad_clip=nn.ClipGradByGlobalNorm(1.0)).minimize(loss)

exe = sg.Executor()
exe.run(startup)
for _ in (bar := trange(args.steps)):
    (value,) = exe.run(main, make_batch(64), [loss])
    bar.set_postfix(loss=f"{value:.5f}", refresh=False)

(value,) = exe.run(main.clone(for_test=True), make_batch(1000), [loss])
print(f"mean squared error on new sequences: {value:.5f} (always answering 1 gives {1 / 6:.5f})")
