"""Going through a range of seeds, in one sitting or in several."""

import argparse
import json
import math
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tools.fuzz.case import Mismatch

_SEEDS_BETWEEN_SAVES = 500


class Outcome(NamedTuple):
    kind: str = ""  # of failure; shrinking keeps it the same
    detail: str = ""
    counts: Counter = Counter()


def outcome_of(check):
    """`check()` returns counts of what it compared, or raises."""
    try:
        return Outcome(counts=check())
    except Mismatch as mismatch:
        return Outcome(f"mismatch ({str(mismatch).partition(':')[0]})", str(mismatch))
    except Exception as error:
        place = "" if isinstance(error, RecursionError) else f" in {traceback.extract_tb(error.__traceback__)[-1].name}"
        return Outcome(type(error).__name__ + place, traceback.format_exc(limit=-6))


@dataclass
class Progress:
    first: int  # seed
    done: int = 0
    seconds: float = 0
    failures: dict[str, str] = field(default_factory=dict)  # the kind, by seed
    counts: Counter = field(default_factory=Counter)

    @classmethod
    def load(cls, path, first):
        if path is None or not path.exists():
            return cls(first)
        progress = cls(**json.loads(path.read_text("utf-8")))
        if progress.first != first:
            raise SystemExit(f"{path} is of a run that began at seed {progress.first}, not {first}")
        progress.counts = Counter(progress.counts)
        return progress

    def save_and_show(self, path):
        if path is not None:
            partial = path.with_suffix(".partial")
            partial.write_text(json.dumps(vars(self)), "utf-8")
            partial.replace(path)
        print(f"{self.done} programs, {len(self.failures)} failures, {self.seconds:.0f} s", flush=True)


def parser_for(module, description, count):
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=count)
    parser.add_argument("--stop", action="store_true", help="stop at the first failure")
    parser.add_argument("--progress", type=Path, help="a file that keeps the results; the same command goes on from it")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    return parser


def run_seeds(options, check, keep=None):
    """`check(seed)` gives an Outcome, and `keep(seed, outcome)` saves a failing script. Returns the Progress."""
    progress, deadline = Progress.load(options.progress, options.first), time.monotonic() + options.seconds
    while progress.done < options.count and (started := time.monotonic()) < deadline:
        seed = options.first + progress.done
        outcome = check(seed)
        progress.counts.update(outcome.counts)
        progress.done, progress.seconds = progress.done + 1, progress.seconds + time.monotonic() - started
        if outcome.kind:
            progress.failures[str(seed)] = outcome.kind
            print(f"seed {seed}: {outcome.kind}: {outcome.detail.splitlines()[-1]}", flush=True)
            if keep is not None and (trouble := outcome_of(lambda: keep(seed, outcome))).kind:  # noqa: B023
                print(f"seed {seed}: no script was saved: {trouble.kind}", flush=True)
            if options.stop:
                break
        if progress.done % _SEEDS_BETWEEN_SAVES == 0 and progress.done < options.count:
            progress.save_and_show(options.progress)
    progress.save_and_show(options.progress)
    if progress.done >= options.count:
        for name, count in [*Counter(progress.failures.values()).items(), *sorted(progress.counts.items())]:
            if not name.startswith("op "):  # there are hundreds of those
                print(f"{count:>14,}  {name}")
    return progress
