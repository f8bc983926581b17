"""Samples a second of one-thread ranks against one rank, training a small GPT. Every rank has a full batch.

python tools/bench_distributed.py --ranks 2
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import staticgraph as sg

BATCH, LENGTH, WIDTH, HEADS, LAYERS, VOCABULARY = 12, 64, 128, 4, 4, 65


def gpt_loss(tokens, targets):
    h = sg.nn.Embedding(VOCABULARY, WIDTH)(tokens) + sg.create_parameter([LENGTH, WIDTH])
    for _ in range(LAYERS):
        block = sg.nn.TransformerEncoderLayer(
            WIDTH, HEADS, 4 * WIDTH, 0.0, lambda x: sg.gelu(x, approximate=True), normalize_before=True
        )
        h = block(h, is_causal=True)
    return sg.cross_entropy(sg.nn.Linear(WIDTH, VOCABULARY)(sg.nn.LayerNorm(WIDTH)(h)), targets)


def work(steps):
    """Train, and print rank 0's median seconds a step. The ranks wait for each other at every step."""
    sg.seed(0)
    main, startup = sg.Program(), sg.Program()
    with sg.program_guard(main, startup):
        loss = gpt_loss(*(sg.data(name, [BATCH, LENGTH], "int64") for name in "xy"))
        sg.distributed.data_parallel(sg.optimizer.Adam(1e-3)).minimize(loss)
    rng = np.random.default_rng(sg.distributed.rank())
    feed = {name: rng.integers(0, VOCABULARY, (BATCH, LENGTH)) for name in "xy"}
    exe, times = sg.Executor(threads=1), []
    exe.run(startup)
    for _ in range(3 + steps):
        start = time.perf_counter()
        exe.run(main, feed, [loss])
        times.append(time.perf_counter() - start)
    if sg.distributed.rank() == 0:
        print(statistics.median(times[3:]))


def seconds_a_step(ranks, steps):
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if mpiexec is None:
        sys.exit("mpiexec is not installed: pip install mpi4py mpich")
    command = [mpiexec, "-n", str(ranks), sys.executable, __file__, "--worker", "--steps", str(steps)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    return float(subprocess.run(command, stdout=subprocess.PIPE, env=environment, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=3, help="the best round of each side counts")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return work(args.steps)
    counts = (1, args.ranks)
    rounds = [[seconds_a_step(ranks, args.steps) for ranks in counts] for _ in range(args.rounds)]
    rates = [ranks * BATCH / min(times) for ranks, times in zip(counts, zip(*rounds))]
    for ranks, rate in zip(counts, rates):
        print(f"{ranks} x 1 thread: {1000 * ranks * BATCH / rate:.1f} ms a step, {rate:.0f} samples a second")
    print(f"ratio {rates[1] / rates[0]:.2f}")


if __name__ == "__main__":
    main()
