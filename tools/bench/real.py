"""Time one AdamW step of each real-size model in staticgraph and PyTorch, and print a Markdown table.

Each figure is the median over rounds of a fresh process with an empty compile cache; the two take turns. Their first
losses must agree. Only ratios within one run mean anything.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time

from tools.bench.measuring import Figures, check_losses, in_new_process, medians, time_steps
from tools.bench.options import race_parser

NAMES = ("resnet18", "mobilenet", "unet", "bert", "lora", "long")
OURS = "staticgraph"
SIDES = (OURS, "PyTorch")


def measure(side: str, name: str, options: argparse.Namespace) -> Figures:
    started = time.perf_counter()
    import torch

    from tools.bench.real_models import REAL_MODELS, TRAINERS

    torch.manual_seed(0)
    return time_steps(TRAINERS[side](REAL_MODELS[name](**options.sizes)), started, options.seconds, untimed=2)


def compare(name: str, options: argparse.Namespace) -> list[Figures]:
    rounds: dict[str, list[Figures]] = {side: [] for side in SIDES}
    for side in SIDES * options.rounds:
        arguments = [name, "--only", side, "--sizes", json.dumps(options.sizes), "--seconds", str(options.seconds)]
        with tempfile.TemporaryDirectory() as cache:
            rounds[side].append(in_new_process("tools.bench.real", arguments, cache))
        check_losses(f"{name} in {side}", rounds[side][-1], rounds[OURS][0])
    return [medians(rounds[side]) for side in SIDES]


def main() -> None:
    options = race_parser("tools.bench.real", __doc__, NAMES, SIDES, rounds=1, seconds=2.0).parse_args()
    if options.only:
        for name in options.names:
            print(json.dumps(measure(options.only, name, options)))
        return
    print("| model | ours, ms | PyTorch | speed-up | first step, s: ours / PyTorch | MB: ours / PyTorch |")
    print("|---" * 6 + "|")
    speed_ups = []
    for name in options.names:
        ours, peer = compare(name, options)
        speed_ups.append(peer["ms"] / ours["ms"])
        cells = [f"`{name}`", f"{ours['ms']:.0f}", f"{peer['ms']:.0f}", f"**{speed_ups[-1]:.2f}**"]
        cells += [f"{ours['first']:.1f} / {peer['first']:.1f}", f"{ours['mb']:.0f} / {peer['mb']:.0f}"]
        print("|", " | ".join(cells), "|", flush=True)
    print(f"\nGeometric mean of the speed-ups: {statistics.geometric_mean(speed_ups):.2f}")


if __name__ == "__main__":
    main()
