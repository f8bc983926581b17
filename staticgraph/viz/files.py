"""Writing a picture, through Graphviz's `dot` program where the suffix asks for that."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

from staticgraph.errors import InvalidStateError, InvalidTypeError, InvalidValueError, MissingDependencyError
from staticgraph.io.disk import write_atomically

_TEXT, _RENDERED = ("", ".dot", ".gv", ".txt"), (".svg", ".png", ".pdf")


def has_graphviz() -> bool:
    return shutil.which("dot") is not None


def render(source: str, format: str) -> bytes:
    program = shutil.which("dot")
    if program is None:
        raise MissingDependencyError(
            "laying out a picture needs Graphviz's `dot` program: install it with `apt install graphviz`, "
            "`brew install graphviz` or `conda install graphviz`, or write a .dot file"
        )
    done = subprocess.run([program, f"-T{format}"], input=source.encode(), capture_output=True)
    if done.returncode:
        reason = " ".join(done.stderr.decode(errors="replace").split())[:300] or f"exit code {done.returncode}"
        raise InvalidStateError(f"Graphviz could not lay out the picture ({reason}); try a smaller max_nodes")
    return done.stdout


def check_path(path: object, caller: str) -> None:
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"{caller}: expected a path, got {type(path).__name__}")


def write_picture(source: str, path: str | os.PathLike[str]) -> None:
    check_path(path, "to_dot")
    suffix = Path(path).suffix.lower()
    if suffix not in _TEXT + _RENDERED:
        raise InvalidValueError(f"to_dot: expected a .dot, .svg, .png or .pdf file, got {os.fspath(path)!r}")
    write_atomically(path, render(source, suffix[1:]) if suffix in _RENDERED else source.encode())
