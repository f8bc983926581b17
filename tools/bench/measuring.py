"""Timing steps in a fresh process, and comparing what two processes found."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Figures = dict[str, Any]
_MIN_TIMED, _MAX_TIMED = 3, 3000


def peak_megabytes() -> float:
    """Linux's count for this process alone; `getrusage` would start from the parent's. NaN elsewhere."""
    if sys.platform != "linux":
        return float("nan")
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def time_steps(step: Callable[[], float], started: float, seconds: float, untimed: int) -> Figures:
    """The median step after the untimed ones, the time from `started` to the end of the first, and the first losses."""
    losses = [step()]
    first = time.perf_counter() - started
    losses += [step() for _ in range(untimed - 1)]
    stamps = [time.perf_counter()]
    while len(stamps) <= _MIN_TIMED or (stamps[-1] - stamps[0] < seconds and len(stamps) <= _MAX_TIMED):
        losses.append(step())
        stamps.append(time.perf_counter())
    return {"ms": 1e3 * float(np.median(np.diff(stamps))), "first": first, "mb": peak_megabytes(), "losses": losses[:5]}


def in_new_process(module: str, arguments: Sequence[str], cache: str) -> Figures:
    """What `python -m module` prints last, as JSON."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, env=environment | {"STATICGRAPH_CACHE_DIR": cache}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command[2:])} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def check_losses(what: str, figures: Figures, reference: Figures) -> None:
    """They must start alike and move alike, which a wrong gradient would not."""
    got, expected = np.array(figures["losses"]), np.array(reference["losses"])
    if not (np.allclose(got[0], expected[0], rtol=1e-3) and np.allclose(np.ptp(got), np.ptp(expected), rtol=0.03)):
        sys.exit(f"{what}: the losses are {got}, and ours {expected}")


def medians(rounds: Sequence[Figures]) -> Figures:
    return {key: statistics.median(figures[key] for figures in rounds) for key in rounds[0] if key != "losses"}
