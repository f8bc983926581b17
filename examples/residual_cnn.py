"""A small residual network with batch norm on scikit-learn's handwritten digits (E. Alpaydin and C. Kaynak, UCI)."""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

import staticgraph as sg
from staticgraph import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=600)
args = parser.parse_args()


def conv_norm(inputs, outputs):
    return nn.Sequential(nn.Conv2D(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm(outputs))


class Residual(nn.Layer):
    def __init__(self, channels):
        super().__init__()
        self.branch = nn.Sequential(conv_norm(channels, channels), nn.ReLU(), conv_norm(channels, channels))

    def forward(self, x):
        return sg.relu(x + self.branch(x))


rng = np.random.default_rng(0)
sg.seed(0)
images, labels = load_digits(return_X_y=True)
images = images.reshape(-1, 1, 8, 8) / 16
held_out, train = np.split(rng.permutation(len(images)), [360])

main, startup = sg.Program(), sg.Program()
with sg.program_guard(main, startup):
    net = nn.Sequential(conv_norm(1, 32), nn.ReLU(), Residual(32), nn.MaxPool2D(2), Residual(32))
    features = net(sg.data("x", ["batch", 1, 8, 8])).mean(axis=(2, 3))
    logits = nn.Linear(32, 10)(features)
    loss = sg.cross_entropy(logits, sg.data("y", ["batch"], "int64"))
    schedule = sg.optimizer.lr.CosineAnnealingDecay(0.05, args.steps)
    sg.optimizer.Momentum(schedule, 0.9, weight_decay=5e-4, use_nesterov=True).minimize(loss)

exe = sg.Executor()
exe.run(startup)
for _ in (bar := trange(args.steps)):
    batch = rng.choice(train, 64, replace=False)
    (value,) = exe.run(main, {"x": images[batch], "y": labels[batch]}, [loss])
    bar.set_postfix(loss=f"{value:.4f}", refresh=False)

(scores,) = exe.run(main.clone(for_test=True), {"x": images[held_out]}, [logits])
print(f"accuracy on {len(held_out)} held-out images: {np.mean(scores.argmax(1) == labels[held_out]):.1%}")
