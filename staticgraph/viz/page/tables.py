"""What the page's script knows: tables whose rows point at each other by number."""

from __future__ import annotations

import linecache
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TypeAlias

from staticgraph.errors import Source
from staticgraph.ir.printing import describe_origin, format_attr
from staticgraph.ir.scopes import levels_of
from staticgraph.viz.nodes import Node, Output
from staticgraph.viz.page.layout import lay_out
from staticgraph.viz.page.panes import Pane, panes_of

Row: TypeAlias = dict[str, object]

_GRADIENT_NAME = re.compile(r"(.*)@GRAD(@\d+)?", re.DOTALL)
_MAX_CODE = 200  # characters of a source line
_MAX_CANDIDATES = 8


def tables(nodes: Sequence[Node]) -> dict[str, list[Row]]:
    """The panes and the nodes. A node's outputs are numbered through all the nodes, in order."""
    panes = panes_of(nodes)
    numbers = {node: i for i, node in enumerate(nodes)}
    outputs = [Output(node, place) for node in nodes for place in range(len(node.results))]
    values = {output: i for i, output in enumerate(outputs)}
    forward = _forward_ops(nodes)
    node_rows: list[Row] = [
        {
            **_describe(node),
            "operands": [x if isinstance(x, str) else values[x] for x in node.operands],
            "forward": [numbers[other] for other in forward.get(node, ())],
        }
        for node in nodes
    ]
    return {"nodes": node_rows, "values": _value_rows(outputs, numbers), **_pane_tables(panes, numbers)}


def _describe(node: Node) -> Row:
    sources = list(dict.fromkeys(origin.source for origin in node.origins))
    if node.op is not None:
        attrs = [[name, format_attr(value)] for name, value in node.op.attrs.items()]
    else:
        attrs = [["fuses", " ".join(node.op_types)]] * (node.kind == "kernel")
    parts = dict.fromkeys(map(describe_origin, node.origins))
    return {
        "kind": node.variables[0].kind if node.is_declared else node.kind,
        "type": node.title if node.op is None else node.op.type,
        "partOf": ", ".join(part for part in parts if part not in node.op_types or node.op is None),
        "attrs": attrs,
        "lines": [[source.brief, _code(source)] for source in sources],
        "seconds": float(f"{node.seconds:.4g}"),
    }


def _code(source: Source) -> str:
    """The text of the line. A saved program names a file without its folder, and here that may be any file."""
    is_found = os.path.isabs(source.file) and source.file.endswith(".py")
    return linecache.getline(source.file, source.line).strip()[:_MAX_CODE] if is_found else ""


def _value_rows(outputs: Sequence[Output], numbers: dict[Node, int]) -> list[Row]:
    """The backward walk names each gradient that it records at the top level, and the page follows those names."""
    names = [node.variables[place].name if node.variables else node.title for node, place in outputs]
    by_name = {name: i for i, name in enumerate(names)}
    rows: list[Row] = []
    for (node, place), name in zip(outputs, names):
        match = _GRADIENT_NAME.fullmatch(name)
        scope, _, own = name.rpartition("/")
        rows.append({
            "node": numbers[node],
            "scope": scope and f"{scope}/",
            "name": own if scope else name,
            "type": str(node.variables[place].spec) if node.variables else node.results[place],
            "gradientOf": by_name.get(match[1]) if match else None,
        })  # fmt: skip
    return rows


def _forward_ops(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each op of a gradient, the op that it is the gradient of, or the few that it may be.

    Ops of one type on one line share their origin, but their gradients are recorded in the reverse of their order.
    """
    forward: dict[Hashable, list[Node]] = defaultdict(list)
    rules: dict[tuple[Hashable, int], dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node in nodes:
        if node.op is not None:
            origin = node.op.origin
            place = (origin.source, origin.op_type, levels_of(origin.scope))
            if origin.role == "backward":
                rules[place, origin.order][id(origin)].append(node)
            else:
                forward[place].append(node)
    found: dict[Node, list[Node]] = {}
    for (key, _), groups in rules.items():
        ops = forward[key]
        for i, group in enumerate(groups.values(), 1):
            found.update(dict.fromkeys(group, [ops[-i]] if len(ops) == len(groups) else ops[:_MAX_CANDIDATES]))
    return found


def _pane_tables(panes: Sequence[Pane], numbers: dict[Node, int]) -> dict[str, list[Row]]:
    has_heat = any(node.seconds for node in numbers)
    places: dict[Pane | None, int] = {pane: i for i, pane in enumerate(panes)}
    views: dict[Hashable, int] = {}
    pane_rows: list[Row] = []
    box_rows: list[Row] = []
    for pane, layout in zip(panes, lay_out([pane.sketch(has_heat) for pane in panes])):
        pane_rows.append({
            "title": pane.title, "heading": pane.phase.title, "role": pane.phase.role,
            "parent": places.get(pane.parent), "view": views.setdefault(pane.view, len(views)),
            "layout": layout._asdict(), "isThinned": pane.is_thinned,
        })  # fmt: skip
        for tile in pane.tiles:
            box_rows.append({
                "pane": places[pane], "title": tile.title, "lines": tile.lines, "isPort": tile.is_port,
                "opens": places.get(tile.opens), "node": None if tile.opens else numbers[tile.nodes[0]],
            })  # fmt: skip
    return {"panes": pane_rows, "boxes": box_rows}
