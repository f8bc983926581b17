"""The command line that the races share."""

from __future__ import annotations

import argparse
import json
from collections.abc import Collection


def race_parser(
    module: str, description: str | None, names: Collection[str], sides: Collection[str], rounds: int, seconds: float
) -> argparse.ArgumentParser:
    """`names` are what may be raced, and `sides` who races. `rounds` and `seconds` are the defaults."""

    def known(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"unknown name: {name}")
        return name

    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument(
        "names", nargs="*", type=known, default=list(names), help=f"among {', '.join(names)}; default all"
    )
    parser.add_argument("--sizes", type=json.loads, default={}, help="keyword arguments for each, as a JSON object")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--seconds", type=float, default=seconds, help="of timed steps in each process")
    parser.add_argument("--only", choices=sides, help="measure one side in this process, and print JSON")
    return parser
