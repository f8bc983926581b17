"""The explorer: one HTML page that holds a graph as JSON, and a short script that shows it.

Graphviz lays out the inside of every box beforehand. It is given only sizes, and the script writes only text nodes,
so no name of the user's is ever read as markup.
"""

from __future__ import annotations

import html
import json
import os
from collections.abc import Sequence
from pathlib import Path

from staticgraph.io.disk import write_atomically
from staticgraph.viz.files import check_path
from staticgraph.viz.nodes import Node
from staticgraph.viz.page.tables import Row, tables

_FOLDER = Path(__file__).parent


class Page(str):
    """HTML text. In a notebook it shows as a frame, which keeps its script and its styles to itself."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        style = "width:100%;height:640px;border:1px solid #d1d5db;border-radius:8px;resize:vertical"
        return f'<iframe title="program" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self)}"></iframe>'

    def __repr__(self) -> str:
        return f"<page of {len(self):,} characters>"


def page(nodes: Sequence[Node], path: str | os.PathLike[str] | None) -> Page:
    """The page of some nodes, also written to `path`."""
    if path is not None:
        check_path(path, "to_html")
    data = json.dumps({name: _by_columns(rows) for name, rows in tables(nodes).items()}, separators=(",", ":"))
    template, style, script = ((_FOLDER / f"explorer.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    text = template.format(style=style, script=script, data=data.replace("<", "\\u003c"))  # no name can end the element
    if path is not None:
        write_atomically(path, text.encode())
    return Page(text)


def _by_columns(rows: Sequence[Row]) -> dict[str, object]:
    """For each column, its distinct cells and which of them each row has. Layers repeat, and so do their layouts."""
    columns: dict[str, object] = {}
    for name in rows[0] if rows else ():
        numbers: dict[str, int] = {}
        picks = [numbers.setdefault(repr(row[name]), len(numbers)) for row in rows]
        cells = list({pick: row[name] for pick, row in zip(picks, rows)}.values())
        columns[name] = {"cells": cells} if len(cells) == len(rows) else {"cells": cells, "picks": picks}
    return columns
