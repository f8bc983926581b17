"""The `staticgraph` command, for saved programs and models."""

from __future__ import annotations

import argparse
import io
import os
import sys
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import staticgraph
from staticgraph.errors import Error, FileError, InvalidValueError, Source
from staticgraph.executor import Executor
from staticgraph.io.opening import OpenedFile, open_file
from staticgraph.ir.dtypes import is_inexact
from staticgraph.ir.graph import Variable
from staticgraph.ir.printing import counted, format_bytes, format_table, format_text
from staticgraph.ir.program import MAX_NODES, Program
from staticgraph.profiler import profile
from staticgraph.profiler.report import TABLES
from staticgraph.viz import listing, to_dot, to_html
from staticgraph.viz.stages import DEFAULT_SIZE, STAGES, default_fetches, feed_shapes

_Command = Callable[[OpenedFile, argparse.Namespace], str]  # returns what to print
_Stored = tuple[str, str, np.ndarray | Variable]  # a name, a kind if it has one, and the array or its declaration
_FILES = "a program's JSON, an inference model or an .onnx file"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code: 0, 1 after an error, or 2 for wrong usage."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Graphviz reads UTF-8, whatever the console's code page is
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        options = _parser().parse_args(arguments)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        text = options.command(_open(options.file), options)
        print(text, end="\n" if text else "", flush=True)
    except Error as error:
        print(f"staticgraph: error: {' '.join(error.message.split())}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as under `| head`; Python would complain again when it closes stdout
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="staticgraph",
        description="Look inside saved programs and models.",
        epilog="The exit code is 0 on success, 1 after an error and 2 for wrong usage.",
    )
    parser.add_argument("--version", action="version", version=f"staticgraph {staticgraph.__version__}")
    commands = parser.add_subparsers(required=True, metavar="{show,dot,html,profile}")

    def command(name: str, function: _Command, purpose: str, files: str = _FILES) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=purpose)
        sub.set_defaults(command=function)
        sub.add_argument("file", help=files)
        sub.add_argument("--fetch", action="append", metavar="NAME", help="keep only what a run with this fetch needs")
        sub.add_argument(
            "--dim", action="append", default=[], type=_dim, metavar="NAME=SIZE",
            help=f"the size of a dynamic dim when the program is compiled (default {DEFAULT_SIZE})",
        )  # fmt: skip
        if name != "profile":
            sub.add_argument("--stage", choices=STAGES, default="built", help="default: built, all that was recorded")
        return sub

    command("show", _show, "list the ops and summarise the parameters", f"{_FILES}; also a checkpoint or weights")
    dot = command("dot", _dot, "draw the graph")
    dot.add_argument("-o", "--output", metavar="PATH", help="a .dot, .svg, .png or .pdf file (default: print the DOT)")
    dot.add_argument("--depth", type=int, help="how many levels of scopes are open")
    dot.add_argument("--around", metavar="NAME", help="draw only what is near this variable")
    dot.add_argument("--scope", metavar="NAME", help="draw only this layer or name scope")
    dot.add_argument(
        "--max-nodes", type=int, default=MAX_NODES, help=f"fold above this (default {MAX_NODES}; 0: never)"
    )
    html = command("html", _html, "write one offline page to explore the graph in")
    html.add_argument("-o", "--output", metavar="PATH", help="the page's file (default: print the HTML)")
    timing = command("profile", _profile, "time the kernels of a run")
    timing.add_argument("--feed", metavar="NPZ", help="feeds by name (default: random floats, and zeros for the rest)")
    timing.add_argument("--by", choices=TABLES, default="kernel", help="the rows")
    timing.add_argument("--top", type=int, default=15, help="how many rows (default 15; 0: all)")
    timing.add_argument("--runs", type=int, default=20, help="how many runs to time (default 20)")
    timing.add_argument("--threads", type=int, help="default: all cores")
    timing.add_argument("--trace", metavar="PATH", help="also write a Chrome trace")
    timing.add_argument("--dot", metavar="PATH", help="also draw the graph, shaded by time")
    timing.add_argument("--html", metavar="PATH", help="also write the page to explore, shaded by time")
    return parser


def _dim(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=SIZE, as in batch=32, got {text!r}")
    return name, int(size)


def _open(path: str) -> OpenedFile:
    if not path.lower().endswith(".onnx"):
        return open_file(path)
    executor = Executor()
    program, feed_names, fetch_targets = staticgraph.onnx.load(path, executor)
    for block in program.global_block().walk():
        for op in block.ops:  # or they would all point at this command
            op.origin = op.origin._replace(source=Source(f"{path}:0"))
    return OpenedFile("ONNX model", program, feed_names, fetch_targets, executor.scope.arrays)


def _program(file: OpenedFile, options: argparse.Namespace) -> Program:
    if file.program is None:
        raise InvalidValueError(f"'{options.file}' holds only arrays and no program; expected {_FILES}")
    return file.program


def _feed(program: Program, sizes: Mapping[str, int], given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    feed, generator = dict(given), np.random.default_rng(0)
    for variable, shape in feed_shapes(program, sizes, given).items():
        feed[variable.name] = _made_up(variable.name, shape, variable.dtype, generator)
    return feed


def _made_up(name: str, shape: tuple[int, ...], dtype: np.dtype, generator: np.random.Generator) -> np.ndarray:
    """Small positive floats, and zeros where a number might be an index."""
    try:
        return generator.uniform(0.01, 0.1, shape).astype(dtype) if is_inexact(dtype) else np.zeros(shape, dtype)
    except (MemoryError, ValueError):
        raise InvalidValueError(f"{name!r} would have shape {list(shape)}, which does not fit in memory") from None


def _stage_arguments(file: OpenedFile, options: argparse.Namespace) -> dict[str, Any]:
    program = _program(file, options)
    if options.stage != "kernels":
        return {"stage": options.stage, "fetch_list": options.fetch}
    fetches = options.fetch or file.fetch_targets or None
    return {"stage": "kernels", "fetch_list": fetches, "feed": _feed(program, dict(options.dim), {})}


def _show(file: OpenedFile, options: argparse.Namespace) -> str:
    lines = [f"{options.file}: {file.kind}"]
    stored: list[_Stored] = [(name, "", array) for name, array in file.arrays.items()]
    if file.program is not None:
        feeds = [file.program.find(name) for name in file.feed_names]
        for title, variables in (("feeds", feeds), ("fetches", file.fetch_targets)):
            if variables:
                lines.append(f"{title}: " + ", ".join(f"{format_text(v.name)}: {v.spec}" for v in variables))
        lines += ["", listing(file.program, **_stage_arguments(file, options))]
        stored = [(slot.name, slot.kind, slot) for slot in file.program.declared() if slot.persistable]
    return "\n".join([*lines, *_summary(stored, has_program=file.program is not None)])


def _summary(stored: Sequence[_Stored], has_program: bool) -> list[str]:
    """A table of the arrays, and their totals by kind."""
    lines = []
    rows = [
        [f"{x.size:,}", format_bytes(x.size * x.dtype.itemsize), format_text(name), f"{x.dtype}{list(x.shape)}", kind]
        for name, kind, x in stored
    ]
    if rows:
        lines += ["", *format_table(["elements", "bytes", "name", "type", "kind" if has_program else ""], rows, 2), ""]
    for kind, noun in (("parameter", "parameter"), ("state", "state array"), ("", "array")):
        values = [x for _, own, x in stored if own == kind]
        if values or kind == ("parameter" if has_program else ""):
            size = format_bytes(sum(x.size * x.dtype.itemsize for x in values))
            lines.append(f"{counted(len(values), noun)}: {counted(sum(x.size for x in values), 'element')}, {size}")
    return lines


def _dot(file: OpenedFile, options: argparse.Namespace) -> str:
    view = {name: getattr(options, name) for name in ("depth", "around", "scope")}
    view["max_nodes"] = options.max_nodes or None
    source = to_dot(_program(file, options), options.output, **view, **_stage_arguments(file, options))
    return "" if options.output else source.rstrip("\n")


def _html(file: OpenedFile, options: argparse.Namespace) -> str:
    page = to_html(_program(file, options), options.output, **_stage_arguments(file, options))
    return "" if options.output else page.rstrip("\n")


def _read_feed(path: str) -> dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or "expected arrays of numbers, as numpy.savez writes them"
        raise FileError(f"cannot load '{path}': {reason}") from None


def _profile(file: OpenedFile, options: argparse.Namespace) -> str:
    program, executor = _program(file, options), Executor(threads=options.threads)
    generator = np.random.default_rng(1)
    for slot in program.declared():
        if slot.name in file.arrays:
            executor.scope[slot.name] = file.arrays[slot.name]
        elif slot.persistable and slot.initial is None:  # a program's JSON has no weights
            executor.scope[slot.name] = _made_up(slot.name, slot.shape, slot.dtype, generator)
    feed = _feed(program, dict(options.dim), _read_feed(options.feed) if options.feed else {})
    fetches = options.fetch or file.fetch_targets or default_fetches(program)
    result = profile(program, executor, feed, fetches, runs=options.runs)
    if options.trace:
        result.to_chrome_trace(options.trace)
    if options.dot:
        result.to_dot(options.dot)
    if options.html:
        result.to_html(options.html)
    shapes = ", ".join(f"{format_text(name)} {list(array.shape)}" for name, array in feed.items())
    return f"feeds    {shapes or 'none'}\n{result.table(options.by, options.top or None)}"
