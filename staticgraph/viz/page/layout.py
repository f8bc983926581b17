"""Where the boxes and edges of each pane go. One run of Graphviz places them all, and equal panes only once."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from staticgraph.viz.files import render

_POINTS = 72  # to Graphviz's inch; a point is a pixel on the page


class Sketch(NamedTuple):
    sizes: tuple[tuple[int, int], ...]  # of the boxes
    edges: tuple[tuple[int, int, bool], ...]  # from box to box, and whether it leads to a loop's next step


class Layout(NamedTuple):
    size: tuple[int, int]
    boxes: list[tuple[int, int, int, int]]  # left, top, width and height
    edges: list[tuple[int, int, bool, str]]  # each with its SVG path


def lay_out(sketches: Sequence[Sketch]) -> list[Layout]:
    distinct = list(dict.fromkeys(sketches))
    text = render("\n".join(map(_as_dot, distinct)), "json0").decode()
    layouts = {sketch: _read(sketch, graph) for sketch, graph in zip(distinct, _documents(text), strict=True)}
    return [layouts[sketch] for sketch in sketches]


def _as_dot(sketch: Sketch) -> str:
    lines = ['digraph { ranksep=0.36 nodesep=0.25 node [shape=box fixedsize=true label=""] edge [arrowsize=0.6]']
    lines += [f"{i} [width={w / _POINTS:.3f} height={h / _POINTS:.3f}]" for i, (w, h) in enumerate(sketch.sizes)]
    fed = {target for _, target, is_carry in sketch.edges if not is_carry}  # their edges are the line to keep straight
    for i, (source, target, is_carry) in enumerate(sketch.edges):
        style = "constraint=false" if is_carry else f"weight={8 if source in fed else 1}"
        lines.append(f"{source} -> {target} [id={i} {style}]")
    lines += [f"{source} -> {target} [style=invis]" for source, target in _stacking(sketch)]
    return "\n".join([*lines, "}"])


def _stacking(sketch: Sketch) -> Iterator[tuple[int, int]]:
    """Unseen edges that put boxes with no edge at all under one another, where they would make one long row."""
    linked = {box for source, target, _ in sketch.edges for box in (source, target)}
    loose = [box for box in range(len(sketch.sizes)) if box not in linked]
    return zip(loose, loose[1:])


def _documents(text: str) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(), 0
    while (start := text.find("{", end)) >= 0:
        document, end = decoder.raw_decode(text, start)
        yield document


def _read(sketch: Sketch, graph: Any) -> Layout:
    _, _, width, height = map(float, graph["bb"].split(","))

    def point(text: str) -> tuple[int, int]:
        x, y = map(float, text.split(",")[-2:])
        return round(x), round(height - y)

    centres = {int(box["name"]): point(box["pos"]) for box in graph.get("objects", ())}
    boxes = [(centres[i][0] - w // 2, centres[i][1] - h // 2, w, h) for i, (w, h) in enumerate(sketch.sizes)]
    edges = []
    for edge in graph.get("edges", ()):
        if "id" in edge and "pos" in edge:
            tip, first, *curve = ("{} {}".format(*point(text)) for text in edge["pos"].split())
            edges.append((*sketch.edges[int(edge["id"])], f"M{first}C{' '.join(curve)}L{tip}"))
    return Layout((round(width), round(height)), boxes, edges)
