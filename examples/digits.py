"""Train a classifier on scikit-learn's handwritten digits (E. Alpaydin and C. Kaynak, UCI), and draw its graph."""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

import staticgraph as sg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1500)
args = parser.parse_args()

rng = np.random.default_rng(0)
sg.seed(0)
images, labels = load_digits(return_X_y=True)
images = images / 16
held_out, train = np.split(rng.permutation(len(images)), [360])


def batches(size=64):
    """Shuffled epochs without end. The last batch of each is smaller."""
    while True:
        yield from np.split(rng.permutation(train), range(size, len(train), size))


main, startup = sg.Program(), sg.Program()
with sg.program_guard(main, startup):
    x = sg.data("x", ["batch", 64], "float32")
    y = sg.data("y", ["batch"], "int64")
    net = sg.nn.Sequential(sg.nn.Linear(64, 128), sg.nn.ReLU(), sg.nn.Dropout(0.2), sg.nn.Linear(128, 10))
    logits = net(x)
    loss = sg.cross_entropy(logits, y)
    sg.optimizer.Adam(3e-3).minimize(loss)
test = main.clone(for_test=True)

exe = sg.Executor()
exe.run(startup)
for _, batch in zip(bar := trange(args.steps), batches()):
    (value,) = exe.run(main, feed={"x": images[batch], "y": labels[batch]}, fetch_list=[loss])
    bar.set_postfix(loss=f"{value:.4f}", refresh=False)

(scores,) = exe.run(test, feed={"x": images[held_out]}, fetch_list=[logits])
print(f"accuracy on {len(held_out)} held-out images: {np.mean(scores.argmax(1) == labels[held_out]):.1%}")
main.to_dot("digits.dot")
print("wrote digits.dot")
