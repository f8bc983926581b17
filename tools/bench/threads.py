"""Plan each benchmark model for many numbers of threads, and print how evenly the plans share the work.

Nothing is compiled or run, so this needs no large machine. A figure is the work of a step over that of its longest
thread: the speed-up if only arithmetic counted.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import multiprocessing
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import staticgraph as sg
from staticgraph.executor.native.codegen import jit
from staticgraph.executor.profiling import Site
from tools.bench.kits import Staticgraph
from tools.bench.models import MODELS

SHOWN = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64)


def longest_share(sites: Sequence[Site]) -> float:
    """The part of these sites' work that lies on the longest thread. Control flow is followed by the sites in it."""
    starts = [index for index, site in enumerate(sites) if site.depth == sites[0].depth]
    work = longest = 0.0
    for start, stop in itertools.pairwise([*starts, len(sites)]):
        site = sites[start]
        work += site.work
        longest += site.work * site.longest_share * longest_share(sites[start + 1 : stop])
    return longest / work if work else 1.0


@functools.cache
def _planning_process() -> ProcessPoolExecutor:
    """Plans without code stay in the back end's caches, so the process that makes them must never run one."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def longest_shares(name: str, counts: Iterable[int], **sizes: int) -> dict[int, float]:
    return _planning_process().submit(_longest_shares, name, list(counts), sizes).result()


def _longest_shares(name: str, counts: Sequence[int], sizes: dict[str, int]) -> dict[int, float]:
    model: Any
    if name in MODELS:
        main, _, loss = Staticgraph().build(model := MODELS[name]("float32", **sizes))
    else:
        from tools.bench import real_models

        main, _, loss = real_models.build(model := real_models.REAL_MODELS[name](**sizes))
    shares = {}
    with mock.patch.object(jit, "compile_all"), mock.patch.object(jit.Code, "address", 0):
        for threads in counts:
            plan = sg.Executor(threads=threads).plan_info(main, model.batch, [loss])
            shares[threads] = longest_share(plan.kernels)
    return shares


def growths(shares: dict[int, float]) -> dict[int, float]:
    """The numbers of threads at which the longest share is more than with some smaller number, and by what factor."""
    least = itertools.accumulate(shares.values(), min)
    return {threads: share / best for (threads, share), best in zip(shares.items(), least) if share > best * (1 + 1e-9)}


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.threads", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help="small or real-size ones; default the small")
    parser.add_argument("--every", action="store_true", help="plan for every number from 1 to 64, not only those shown")
    options, grows = parser.parse_args(), False
    print("| threads |", " | ".join(map(str, SHOWN)), "|\n" + "|---" * (len(SHOWN) + 1) + "|")
    for name in options.models:
        shares = longest_shares(name, range(1, 65) if options.every else SHOWN)
        print(f"| `{name}` |", " | ".join(f"{1 / shares[threads]:.1f}" for threads in SHOWN), "|", flush=True)
        for threads, factor in growths(shares).items():
            grows = True
            print(f"{name}: at {threads} threads the longest share is {factor:.4f} times the least so far")
    return grows


if __name__ == "__main__":
    sys.exit(main())
