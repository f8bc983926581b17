"""Check the random programs of a range of seeds: python -m tools.fuzz --count 20000"""

import gc
import importlib
import sys
import time
import warnings
from pathlib import Path

from staticgraph.ops.registry import REGISTRY
from tools.fuzz.generate import generate
from tools.fuzz.isolation import Isolated
from tools.fuzz.seeds import parser_for, run_seeds
from tools.fuzz.shrink import shrink


def _options(arguments):
    parser = parser_for("tools.fuzz", __doc__, count=1000)
    parser.add_argument("--out", type=Path, default=Path("fuzz-failures"), help="the folder for failing scripts")
    parser.add_argument("--timeout", type=float, default=120, help="seconds after which a program has hung")
    parser.add_argument("--shrink", type=float, default=60, help="seconds to spend on shrinking each failure")
    parser.add_argument("--backend", choices=["native", "xla"], default="native")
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
    run = Isolated(options.timeout)
    progress = run_seeds(
        options,
        lambda seed: run(seed if options.backend == "native" else generate(seed).on(options.backend)),
        lambda seed, outcome: _save(seed, outcome, run, options),
    )
    run.close()
    if progress.done >= options.count:
        print("ops that no program held:", *(name for name in sorted(REGISTRY) if f"op {name}" not in progress.counts))
    return bool(progress.failures)


if __name__ == "__main__":
    _set_up_process()
    sys.exit(main())
