"""Time one Adam step of each model in staticgraph, JAX and PyTorch, and print a Markdown table.

Each figure is the median over rounds of a fresh process with an empty compile cache; the frameworks take turns.
Their first losses must agree. Only ratios within one run mean anything.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time

import numpy as np

from tools.bench.kits import KITS
from tools.bench.measuring import Figures, check_losses, in_new_process, medians, time_steps
from tools.bench.models import MODELS
from tools.bench.options import race_parser

OURS = "staticgraph"


def measure(kit: str, name: str, options: argparse.Namespace) -> Figures:
    model = MODELS[name](options.dtype, **options.sizes)
    started = time.perf_counter()
    return time_steps(KITS[kit]().trainer(model), started, options.seconds, untimed=5)


def compare(name: str, options: argparse.Namespace) -> dict[str, Figures]:
    kits = [kit for kit in KITS if kit != "JAX forward" or MODELS[name].differentiates]
    rounds: dict[str, list[Figures]] = {kit: [] for kit in kits}
    for kit in kits * options.rounds:
        arguments = [name, "--only", kit, "--dtype", options.dtype, "--sizes", json.dumps(options.sizes), "--seconds"]
        with tempfile.TemporaryDirectory() as cache:
            figures = in_new_process("tools.bench", [*arguments, str(options.seconds)], cache)
            figures["warm"] = in_new_process("tools.bench", [*arguments, "0"], cache)["first"] if kit == OURS else 0
        rounds[kit].append(figures)
        check_losses(f"{name} in {kit}", figures, rounds[OURS][0])
    return {kit: medians(runs) for kit, runs in rounds.items()}


def best_peer(results: dict[str, Figures], key: str, family: str = "") -> float:
    return min(figures[key] for kit, figures in results.items() if kit != OURS and kit.startswith(family))


def draw(table: dict[str, dict[str, Figures]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(table))
    for shift, (label, colour) in enumerate({OURS: "#1f6fb2", "JAX": "#9a9a9a", "PyTorch": "#d0d0d0"}.items()):
        times = [r[OURS]["ms"] if label == OURS else best_peer(r, "ms", label) for r in table.values()]
        speeds = [best_peer(results, "ms") / ms for results, ms in zip(table.values(), times)]
        bars = axes.bar(places + 0.27 * (shift - 1), speeds, 0.27, label=label, color=colour)
        if label == OURS:
            axes.bar_label(bars, fmt="%.1f")
    axes.set(xticks=places, xticklabels=list(table), ylabel="steps a second, fastest peer = 1")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=3, loc="upper right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = race_parser("tools.bench", __doc__, MODELS, KITS, rounds=3, seconds=1.0)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--chart", metavar="PNG", help="also draw the speed-ups")
    options = parser.parse_args()
    if options.only:
        for name in options.names:
            print(json.dumps(measure(options.only, name, options)))
        return
    print("| model | ours, ms | JAX | PyTorch | speed-up | first step, s: cold / warm / JAX | MB: ours / peer |")
    print("|---" * 7 + "|")
    table = {}
    for name in options.names:
        results = table[name] = compare(name, options)
        ours, peers = results[OURS], [f"{best_peer(results, 'ms', family):.3g}" for family in ("JAX", "PyTorch")]
        cells = [f"`{name}`", f"{ours['ms']:.3g}", *peers, f"**{best_peer(results, 'ms') / ours['ms']:.2f}**"]
        cells.append(f"{ours['first']:.2f} / {ours['warm']:.2f} / {best_peer(results, 'first', 'JAX'):.2f}")
        print("|", " | ".join([*cells, f"{ours['mb']:.0f} / {best_peer(results, 'mb'):.0f}"]), "|", flush=True)
    speed_ups = [best_peer(results, "ms") / results[OURS]["ms"] for results in table.values()]
    print(f"\nGeometric mean of the speed-ups over the fastest peer: {statistics.geometric_mean(speed_ups):.2f}")
    if options.chart:
        draw(table, options.chart)


if __name__ == "__main__":
    main()
