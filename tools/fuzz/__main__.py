"""Check the random programs of a range of seeds: python -m tools.fuzz --count 20000"""

import argparse
import gc
import importlib
import math
import sys
import time
import warnings
from pathlib import Path

from tools.fuzz.generate import generate
from tools.fuzz.isolation import Isolated
from tools.fuzz.progress import Progress
from tools.fuzz.shrink import shrink


def _options(arguments):
    parser = argparse.ArgumentParser(prog="python -m tools.fuzz", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("fuzz-failures"), help="the folder for failing scripts")
    parser.add_argument("--timeout", type=float, default=120, help="seconds after which a program has hung")
    parser.add_argument("--shrink", type=float, default=60, help="seconds to spend on shrinking each failure")
    parser.add_argument("--backend", choices=["native", "xla"], default="native")
    parser.add_argument("--stop", action="store_true", help="stop at the first failure")
    parser.add_argument("--progress", type=Path, help="a file that keeps the results; the same command goes on from it")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    return parser.parse_args(arguments)


def _save(seed, outcome, run, options):
    script, deadline = generate(seed).on(options.backend), time.monotonic() + options.shrink

    def still_fails(candidate):
        nonlocal outcome
        if time.monotonic() > deadline or (new := run(candidate)).kind != outcome.kind:
            return False
        outcome = new
        return True

    script = shrink(script, still_fails)
    options.out.mkdir(parents=True, exist_ok=True)
    comment = "".join(f"# {line}\n" for line in [f"Seed {seed}: {outcome.kind}", *outcome.detail.splitlines()])
    (options.out / f"seed_{seed}.py").write_text(comment + str(script), "utf-8")


def _set_up_process():
    warnings.filterwarnings("ignore", ".*double precision")  # scripts mix dtypes on purpose
    for module in ("scipy.special", "llvmlite.binding", "staticgraph.executor.native.backend", "staticgraph.io"):
        importlib.import_module(module)  # once, and not in each child
    gc.freeze()
    gc.set_threshold(100_000)  # programs are cycles, and most of what is made


def main(arguments=None):
    options = _options(arguments)
    run, progress = Isolated(options.timeout), Progress.load(options.progress, options.first)
    deadline = time.monotonic() + options.seconds
    while progress.done < options.count and (started := time.monotonic()) < deadline:
        seed = options.first + progress.done
        outcome = run(seed if options.backend == "native" else generate(seed).on(options.backend))
        progress.counts.update(outcome.counts)
        progress.done, progress.seconds = progress.done + 1, progress.seconds + time.monotonic() - started
        if outcome.kind:
            progress.failures[str(seed)] = outcome.kind
            print(f"seed {seed}: {outcome.kind}: {outcome.detail.splitlines()[-1]}", flush=True)
            try:
                _save(seed, outcome, run, options)
            except Exception as error:
                print(f"seed {seed}: no script was saved: {error!r}", flush=True)
            if options.stop:
                break
        if progress.done % 500 == 0:
            print(progress.headline(), flush=True)
            if options.progress:
                progress.save(options.progress)
    run.close()
    if options.progress:
        progress.save(options.progress)
    print(progress.headline())
    if progress.done >= options.count:
        print(progress.report())
    return bool(progress.failures)


if __name__ == "__main__":
    _set_up_process()
    sys.exit(main())
