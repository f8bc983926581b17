"""From nodes to DOT text.

A small graph is drawn as it is. A larger one becomes a column for each phase, with its scopes folded: the edges
between phases are what tangles a training step, so only the column heads show them.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from staticgraph.ir.printing import counted
from staticgraph.ir.program import MAX_NODES
from staticgraph.ir.scopes import COMPOSITE
from staticgraph.viz import labels
from staticgraph.viz.folding import Box, Cluster, by_phase, fold, nested, thinned
from staticgraph.viz.nodes import CONTROL, GRADIENT, Node, Phase

if TYPE_CHECKING:
    from graphviz import Digraph

_ROWS_ON_A_SCREEN = 12
_CHARACTERS_ON_A_SCREEN = 170
_FONT = "Arial"
_INK, _FAINT = "#1f2937", "#6b7280"
# The fills step down in lightness and the outlines differ, so the kinds stay apart in grey.
_STYLES = {
    "feed": {"fillcolor": "#ffffff", "shape": "ellipse", "style": "filled", "margin": "0.02"},
    "from outside": {"fillcolor": "#f3f4f6", "style": "filled,rounded,dashed"},
    "parameter or state": {"fillcolor": "#fef9c3", "shape": "note", "style": "filled"},
    "forward": {"fillcolor": "#dbeafe", "style": "filled,rounded"},
    "gradient": {"fillcolor": "#fbb673", "style": "filled"},
    "optimizer": {"fillcolor": "#166534", "style": "filled", "fontcolor": "#ffffff"},
}
_STYLE_OF = {
    "data": "feed", "outside": "from outside", "state": "parameter or state", "backward": "gradient",
    "optimize": "optimizer",
}  # fmt: skip
_FRAME_STYLES = {CONTROL: "bold", COMPOSITE: "rounded,dashed", GRADIENT: "rounded,dashed"}
_MAX_WIDE_COLUMNS = 5  # with more, boxes that do not feed one another have no room side by side
_HEAT = ("#ffffff", "#fee5d9", "#fcae91", "#fb6a4a", "#a50f15")


def draw(nodes: Sequence[Node], max_nodes: int | None, depth: int | None) -> str:
    phases = by_phase(nodes)
    if depth is None and (max_nodes is None or len(nodes) <= max_nodes):
        return Drawing(nodes).whole(phases)
    budgets = _budgets(list(phases), len(nodes) * len(phases) if max_nodes is None else max_nodes)
    return Drawing(nodes).columns({phase: fold(members, budgets[phase], depth) for phase, members in phases.items()})


def draw_layer(nodes: Sequence[Node], max_nodes: int | None, depth: int | None) -> str:
    """Whoever opens a layer wants its detail, but the edges to its gradient would tangle all but the smallest."""
    phases = by_phase(nodes)
    if max_nodes is None or len(phases) == 1 or len(nodes) <= min(max_nodes, MAX_NODES // 2):
        return draw(nodes, max_nodes, depth)
    budget = max(max_nodes // len(phases), 1)
    return Drawing(nodes).columns({phase: fold(members, budget, depth) for phase, members in phases.items()})


def _budgets(phases: Sequence[Phase], total: int) -> dict[Phase, int]:
    """How many boxes each column may have. Up to the default size, the picture also has to fit a screen."""
    if total > MAX_NODES:
        return dict.fromkeys(phases, max(total // max(len(phases), 1), 1))
    # The optimizer does one thing to every parameter, and the first phase is the model that the user wrote.
    budgets = {phase: 1 for phase in phases[1:] if phase.role == "optimize"}
    rest = [phase for phase in phases if phase not in budgets]
    for i, phase in enumerate(rest):
        left, columns = total - sum(budgets.values()), len(rest) - i
        share = left // columns if i else left * 2 // (columns + 1)
        budgets[phase] = max(min(share, _ROWS_ON_A_SCREEN), 1)
    return budgets


def draw_around(nodes: Sequence[Node], shown: Sequence[Node], centre: Node) -> str:
    drawing = Drawing(nodes)
    drawing.centre, inside = centre, set(shown)
    for node in nodes:
        for source in node.inputs:
            if (node in inside) != (source in inside):
                near = node if node in inside else source
                drawing.hidden[near] = drawing.hidden.get(near, 0) + 1
    return drawing.whole(by_phase(shown))


class Drawing:
    def __init__(self, nodes: Sequence[Node]) -> None:
        import graphviz

        self.graph = graphviz.Digraph("program")
        self.graph.attr(fontname=_FONT, fontsize="12", fontcolor=_INK, ranksep="0.22", nodesep="0.22", pad="0.15")
        self.graph.attr(newrank="true", tooltip=" ")
        self.graph.attr("node", shape="box", fontname=_FONT, fontsize="11", color=_INK, fontcolor=_INK, penwidth="0.8")
        self.graph.attr("node", margin="0.1,0.04", height="0.3")
        self.graph.attr("edge", color=_FAINT, arrowsize="0.6", fontname=_FONT, fontsize="9", fontcolor=_FAINT)
        self.names: dict[Node, str] = {}
        self.serials = itertools.count()
        self.styles: set[str] = set()
        self.notes: list[str] = []
        self.centre: Node | None = None
        self.hidden: dict[Node, int] = {}
        self.seconds = sum(node.seconds for node in nodes)
        self.hottest = 0.0
        self.width, self.is_folded = 40, False

    def whole(self, phases: dict[Phase, list[Node]]) -> str:
        clusters = {phase: nested(nodes) for phase, nodes in phases.items()}
        self.find_hottest(clusters)
        for phase, cluster in clusters.items():
            with self.graph.subgraph(name=f"cluster_{next(self.serials)}") as graph:
                graph.attr(label=f"<<B>{phase.title}</B>>", labeljust="l", style="rounded", color="#d1d5db")
                self.add_items(graph, cluster)
        for source, target, crosses in self.edges():
            style = {"color": "#9ca3af", "style": "dashed"} if crosses else {"weight": "4"}
            self.graph.edge(source, target, **style)
            if crosses:
                self.notes.append("dashed: a value from another phase")
        return self.finish()

    def columns(self, clusters: dict[Phase, Cluster]) -> str:
        self.find_hottest(clusters)
        self.width, self.is_folded = min(max(_CHARACTERS_ON_A_SCREEN // max(len(clusters), 1), 20), 56), True
        heads = {phase: f"phase{i}" for i, phase in enumerate(clusters)}
        for phase, cluster in clusters.items():
            nodes = cluster.nodes()
            read = sorted(
                {x.phase for node in nodes for x in node.inputs if x.kind not in ("state", "outside")} - {phase},
                key=lambda other: other.position,
            )
            details = [labels.work_count(nodes) + self.share(nodes, ", "), _reading(read) or " "]
            with self.graph.subgraph(name=f"cluster_{next(self.serials)}") as graph:
                graph.attr(label="", style="rounded,filled", color="#d1d5db", fillcolor="#f9fafb")
                graph.node(heads[phase], labels.label(phase.title, details), shape="plaintext", fontsize="13")
                self.add_items(graph, cluster)
            self.add_column_edges(heads[phase], list(cluster.boxes()), len(clusters) > _MAX_WIDE_COLUMNS)
        with self.graph.subgraph() as row:
            row.attr(rank="same")
            for head in heads.values():
                row.node(head)
            for left, right in itertools.pairwise(heads.values()):
                row.edge(left, right, penwidth="2", arrowsize="0.8")
        return self.finish()

    def add_column_edges(self, head: str, boxes: Sequence[Box], is_narrow: bool) -> None:
        row = {node: i for i, box in enumerate(boxes) for node in box.nodes}
        edges = list(dict.fromkeys((row[x], i) for node, i in row.items() for x in node.inputs if row.get(x, i) != i))
        if len(fewer := thinned(edges, len(boxes))) < len(edges):
            edges = fewer
            self.notes.append("edges that only skip ahead are left out")
        names = [self.names[box.nodes[0]] for box in boxes]
        fed = {target for source, target in edges if source < target}
        for i, name in enumerate(names):
            if i not in fed:
                above = names[i - 1] if i and is_narrow else head
                self.graph.edge(above, name, style="invis", weight="0" if i and not is_narrow else "8")
        for source, target in edges:
            self.graph.edge(names[source], names[target], weight="8" if target == source + 1 else "2")

    def find_hottest(self, clusters: dict[Phase, Cluster]) -> None:
        boxes = (box for cluster in clusters.values() for box in cluster.boxes())
        self.hottest = max((sum(node.seconds for node in box.nodes) for box in boxes), default=0.0)

    def share(self, nodes: Sequence[Node], prefix: str = "") -> str:
        seconds = sum(node.seconds for node in nodes)
        return f"{prefix}{seconds / self.seconds:.1%} of the time" if seconds else ""

    def add_items(self, graph: Digraph, cluster: Cluster) -> None:
        for item in cluster.items:
            if isinstance(item, Box):
                self.add_box(graph, item)
                continue
            with graph.subgraph(name=f"cluster_{next(self.serials)}") as inner:
                style = _FRAME_STYLES.get(item.frame.kind, "rounded")
                inner.attr(label=f"<{labels.markup(item.frame.title)}>", labeljust="l", fontsize="10", margin="6")
                inner.attr(style=style, color=_FAINT)
                self.add_items(inner, item)

    def add_box(self, graph: Digraph, box: Box) -> None:
        first, name = box.nodes[0], f"n{next(self.serials)}"
        self.names.update(dict.fromkeys(box.nodes, name))
        title, details, tooltip = labels.describe(box, self.width, self.is_folded)
        kind = _STYLE_OF.get(first.kind) or _STYLE_OF.get(first.phase.role, "forward")
        style = dict(_STYLES[kind])
        if self.seconds and not first.is_declared:
            heat = sum(node.seconds for node in box.nodes) / self.hottest
            step = min(int(heat * len(_HEAT)), len(_HEAT) - 1)
            style |= {"fillcolor": _HEAT[step], "fontcolor": "#ffffff" if step == len(_HEAT) - 1 else _INK}
            details = [*details, self.share(box.nodes)]
        else:
            self.styles.add(kind)
        if first.kind == "argument" and len(box.nodes) == 1:
            style["style"] += ",dashed"
        if sum(node.kind in ("op", "kernel") for node in box.nodes) > 1:
            style["penwidth"] = "2"
            self.notes.append("thick outline: several folded into one")
        if first is self.centre:
            style |= {"penwidth": "3", "color": "#dc2626"}
        if first in self.hidden:
            details = [*details, f"+ {counted(self.hidden[first], 'edge')} not shown"]
        graph.node(name, labels.label(title, details), tooltip=labels.tooltip(tooltip or title), **style)

    def edges(self) -> list[tuple[str, str, bool]]:
        """Each pair of boxes that a value flows between, and whether it leaves its phase."""
        names = self.names
        pairs = (
            (names[source], name, source.phase != node.phase)
            for node, name in names.items()
            for source in node.inputs
            if names.get(source, name) != name
        )
        return list(dict.fromkeys(pairs))

    def finish(self) -> str:
        carries = ((self.names.get(node.carried_from or node, name), name) for node, name in self.names.items())
        for source, target in dict.fromkeys(pair for pair in carries if pair[0] != pair[1]):
            self.graph.edge(target, source, dir="back", style="dotted", penwidth="1.5", color=_INK, weight="0")
            self.notes.append("dotted: to the next step")
        self.graph.attr(label=self.legend(), labelloc="b", labeljust="l")
        return self.graph.source

    def legend(self) -> str:
        def cell(text: str, fill: str, ink: str = _INK) -> str:
            return f'<TD BORDER="1" BGCOLOR="{fill}"><FONT POINT-SIZE="10" COLOR="{ink}">{text}</FONT></TD>'

        kinds = [(kind, style) for kind, style in _STYLES.items() if kind in self.styles]
        cells = [cell(kind, style["fillcolor"], style.get("fontcolor", _INK)) for kind, style in kinds]
        if self.seconds:
            cells += [cell("quick", _HEAT[0]), cell("slower", _HEAT[2]), cell("slowest", _HEAT[-1], "#ffffff")]
        notes = "; ".join(dict.fromkeys(self.notes))
        row = "".join(['<TD><FONT POINT-SIZE="10">Legend</FONT></TD>', *cells])
        row += f'<TD><FONT POINT-SIZE="10">{notes}</FONT></TD>' if notes else ""
        return f'<<TABLE BORDER="0" CELLSPACING="4" CELLPADDING="2"><TR>{row}</TR></TABLE>>'


def _reading(phases: Sequence[Phase]) -> str:
    orders = [phase.order for phase in phases if phase.role == "backward"]
    is_range = len(orders) > 2 and orders[-1] - orders[0] == len(orders) - 1
    listed = f"{orders[0]}-{orders[-1]}" if is_range else ", ".join(map(str, orders))
    parts = ["forward"] * any(phase.role == "forward" for phase in phases)
    parts += [f"order{'s' * (len(orders) > 1)} {listed}"] * bool(orders)
    parts += ["optimizer"] * any(phase.role == "optimize" for phase in phases)
    return f"reads {', '.join(parts)}" if parts else ""
