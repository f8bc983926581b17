"""Data-parallel training on scikit-learn's handwritten digits (E. Alpaydin and C. Kaynak, UCI).

It carries on from its checkpoint if there is one.

mpiexec -n 2 python examples/data_parallel.py --checkpoint digits.safetensors
python examples/data_parallel.py     # the same script, as one rank
"""

import argparse
import os

import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

import staticgraph as sg

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--batch", type=int, default=64, help="samples a step on each rank")
parser.add_argument("--checkpoint", help="a file to save to and resume from")
args = parser.parse_args()
rank, ranks = sg.distributed.rank(), sg.distributed.world_size()

images, labels = load_digits(return_X_y=True)
order = np.random.default_rng(0).permutation(len(labels))
train, held_out = order[:1500], order[1500:]

sg.seed(0)
main, startup = sg.Program(), sg.Program()
with sg.program_guard(main, startup):
    x, y = sg.data("x", ["batch", 64]), sg.data("y", ["batch"], "int64")
    logits = sg.nn.Sequential(sg.nn.Linear(64, 256), sg.nn.ReLU(), sg.nn.Dropout(0.2), sg.nn.Linear(256, 10))(x / 16)
    loss = sg.cross_entropy(logits, y)
    mean_loss = sg.distributed.all_reduce(loss, "mean")
    correct = sg.distributed.all_reduce(sg.sum(sg.argmax(logits, -1) == y))
    sg.distributed.data_parallel(sg.optimizer.Adam(2e-3)).minimize(loss)
test = main.clone(for_test=True)

exe = sg.Executor(threads=1)  # a core for each rank
exe.run(startup)
done = sg.load(main, args.checkpoint, exe)["steps"] if args.checkpoint and os.path.exists(args.checkpoint) else 0

for step in (progress := trange(done, args.steps, disable=rank > 0)):
    # Every rank picks the same samples, and takes its own share of them.
    mine = np.random.default_rng(step).choice(train, args.batch * ranks)[rank::ranks]
    (value,) = exe.run(main, {x: images[mine], y: labels[mine]}, [mean_loss])
    progress.set_postfix(loss=f"{value:.4f}", refresh=False)
    if args.checkpoint and ((step + 1) % 200 == 0 or step + 1 == args.steps):
        sg.save(main, args.checkpoint, exe, extra={"steps": step + 1})

mine = held_out[rank::ranks]
(count,) = exe.run(test, {x: images[mine], y: labels[mine]}, [correct])
if rank == 0:
    print(f"held-out accuracy {count / len(held_out):.3f}, on {ranks} rank{'s' * (ranks > 1)}")
