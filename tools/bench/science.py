"""Time a loss and its gradients for scientific jobs in staticgraph and in JAX, and print a Markdown table.

Each figure is the median over rounds of a fresh process with an empty compile cache; the two take turns.
Their losses and gradients must agree. Only ratios within one run mean anything.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from tools.bench.measuring import in_new_process
from tools.bench.options import race_parser
from tools.bench.science_jobs import JOBS, Job

Make = Callable[[Any], Job]
Step = Callable[[], list[np.ndarray]]  # from NumPy inputs to the loss and its gradients


def in_staticgraph(make: Make) -> Step:
    import staticgraph as sg

    names = {name: getattr(sg, name) for name in (*sg.ops.__all__, "fft", "linalg")}
    loss, parameters, inputs = make(SimpleNamespace(**names, solve_triangular=sg.linalg.solve_triangular))
    main, exe, feed = sg.Program(), sg.Executor(), {f"x{i}": x for i, x in enumerate([*parameters, *inputs])}
    with sg.program_guard(main):
        variables = [sg.data(name, x.shape, x.dtype) for name, x in feed.items()]
        value = loss(*variables)
        fetches = [value, *sg.gradients(value, variables[: len(parameters)])]
    return lambda: exe.run(main, feed, fetches)


def in_jax(make: Make) -> Step:
    import jax
    from jax.scipy import linalg, special

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    own = {"scan": jax.lax.scan, "segment_sum": jax.ops.segment_sum, "solve_triangular": linalg.solve_triangular}
    own |= {"lgamma": special.gammaln, "log_ndtr": special.log_ndtr}
    loss, parameters, inputs = make(SimpleNamespace(**vars(jax.numpy), **own))
    jax.config.update("jax_enable_x64", parameters[0].dtype == "float64")
    compiled = jax.jit(jax.value_and_grad(loss, range(len(parameters))))

    def step() -> list[np.ndarray]:
        value, gradients = compiled(*parameters, *inputs)
        return [np.asarray(x) for x in (value, *gradients)]

    return step


SIDES = {"staticgraph": in_staticgraph, "JAX": in_jax}


def measure(side: str, name: str, options: argparse.Namespace) -> dict[str, Any]:
    started = time.perf_counter()
    step = SIDES[side](lambda xp: JOBS[name](xp, np.random.default_rng(0), **options.sizes))
    results = step()
    stamps = [time.perf_counter()]
    while len(stamps) < 6 or stamps[-1] - stamps[0] < options.seconds:
        step()
        stamps.append(time.perf_counter())
    # JAX's gradient for a complex value is the conjugate of ours.
    flat = np.concatenate([(x.conj() if side == "JAX" else x).ravel() for x in results[1:]])
    sample = flat[:: max(1, flat.size // 100)]
    figures = {"ms": 1e3 * float(np.median(np.diff(stamps))), "first": stamps[0] - started}
    return figures | {"loss": float(results[0]), "gradient": [*sample.real.tolist(), *sample.imag.tolist()]}


def measure_apart(side: str, name: str, options: argparse.Namespace) -> dict[str, Any]:
    arguments = [name, "--only", side, "--sizes", json.dumps(options.sizes), "--seconds", str(options.seconds)]
    with tempfile.TemporaryDirectory() as cache:
        return in_new_process("tools.bench.science", arguments, cache)


def compare(name: str, options: argparse.Namespace) -> float:
    """Print the job's row, and return its speed-up."""
    rounds = [[measure_apart(side, name, options) for side in SIDES] for _ in range(options.rounds)]
    for key in ("loss", "gradient"):
        ours, theirs = (np.array(figures[key]) for figures in rounds[0])
        if not np.linalg.norm(ours - theirs) <= 1e-3 * np.linalg.norm(theirs):
            sys.exit(f"{name}: our {key} is {ours}, and JAX's {theirs}")
    ms, first = ([statistics.median(run[key] for run in runs) for runs in zip(*rounds)] for key in ("ms", "first"))
    cells = [f"`{name}`", JOBS[name].__doc__ or "", *(f"{time:.3g}" for time in ms), f"**{ms[1] / ms[0]:.1f}**"]
    print("|", " | ".join([*cells, f"{first[0]:.1f} / {first[1]:.1f}"]), "|", flush=True)
    return ms[1] / ms[0]


def main() -> None:
    options = race_parser("tools.bench.science", __doc__, JOBS, SIDES, rounds=3, seconds=1.0).parse_args()
    if options.only:
        for name in options.names:
            print(json.dumps(measure(options.only, name, options)))
        return
    print("| job | | ours, ms | JAX | speed-up | first step, s: ours / JAX |\n" + "|---" * 6 + "|")
    speed_ups = [compare(name, options) for name in options.names]
    print(f"\nGeometric mean of the speed-ups: {statistics.geometric_mean(speed_ups):.2f}")


if __name__ == "__main__":
    main()
