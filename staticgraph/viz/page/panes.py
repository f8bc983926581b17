"""The explorer's tree. A pane is a whole phase or the inside of a box, and a box is one node or opens as a pane."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from staticgraph.ir.scopes import COMPOSITE
from staticgraph.viz import labels
from staticgraph.viz.folding import Box, Cluster, by_phase, crossings_of, cut, joined, nested, thinned
from staticgraph.viz.nodes import CONTROL, GRADIENT, Frame, Node, Phase, frame_gradients, readers_of
from staticgraph.viz.page.layout import Sketch
from staticgraph.viz.parts import seen_from

Item = Cluster | Box

_UPDATE, _RUN = "update of a parameter", "run of boxes"  # kinds of frames
_SHARED = Frame("all parameters", _UPDATE)
_MODEL_SHARE = 0.75  # of the forward pass
_MAX_BOXES = 40  # in a pane; more are gathered in runs
_RUN_LENGTH = 12
_MAX_RUNS = 24
_MAX_PORTS = 5  # on either side of a pane
_MAX_CHARACTERS = 32  # of a line, beyond which it leaves out what it can
_UNWRAPPED = 1000


@dataclass(eq=False)
class Tile:
    """A box on the page. A port stands at the edge of a pane, for a node that lies outside it."""

    nodes: list[Node]
    title: str
    lines: list[str]
    opens: Pane | None = None
    is_port: bool = False

    def size(self, has_heat: bool) -> tuple[int, int]:
        """From about the widths of the page's fonts, in coarse steps so that repeated layers share a layout."""
        margin = 24 + 14 * (self.opens is not None) + 44 * (has_heat and not self.is_port)
        width = max([margin + 8.2 * len(self.title), *(22 + 6 * len(line) for line in self.lines)])
        return min(20 * math.ceil(width / 20), 280), 28 + 14 * len(self.lines)


@dataclass(eq=False)
class Pane:
    title: str
    phase: Phase
    parent: Pane | None
    path: tuple[Frame, ...]
    view: Hashable  # panes of one view stand side by side, as a layer's forward pass and its gradients do
    tiles: list[Tile] = field(default_factory=list)
    edges: list[tuple[int, int, bool]] = field(default_factory=list)
    is_thinned: bool = False

    def walk(self) -> Iterator[Pane]:
        yield self
        for tile in self.tiles:
            yield from tile.opens.walk() if tile.opens else ()

    def sketch(self, has_heat: bool) -> Sketch:
        return Sketch(tuple(tile.size(has_heat) for tile in self.tiles), tuple(self.edges))


def panes_of(nodes: Sequence[Node]) -> list[Pane]:
    """Every pane, each after the one that holds it."""
    _number_repeated_calls(nodes)
    _file_updates_under_layers(nodes)
    frame_gradients(nodes)
    model = _model_frames(nodes)
    panes: list[Pane] = []
    for phase, members in by_phase(nodes).items():
        root = Pane("Overview", phase, None, (), "overview")
        _fill(root, list(_opened(nested(members), model)))
        panes += root.walk()
    readers, counts = readers_of(nodes), Counter((pane.view, pane.phase) for pane in panes)
    for pane in panes:
        _connect(pane, readers)
        if counts[pane.view, pane.phase] > 1:  # a name scope that was entered again and again
            pane.view = pane
    return panes


def _is_layer(frame: Frame) -> bool:
    return frame.kind not in ("", COMPOSITE, CONTROL, GRADIENT, _UPDATE, _RUN)


def _number_repeated_calls(nodes: Sequence[Node]) -> None:
    """A layer that one caller calls twice becomes `dropout #1` and `dropout #2`, in its gradient too."""
    paths = dict.fromkeys(node.path for node in sorted(nodes, key=lambda node: node.phase.position))
    calls: dict[Hashable, dict[Frame, int]] = defaultdict(dict)
    for path in paths:
        for depth, frame in enumerate(path):
            alike = calls[path[:depth], frame.name]
            alike.setdefault(frame, len(alike) + 1)

    def numbered(outer: tuple[Frame, ...], frame: Frame) -> Frame:
        alike = calls[outer, frame.name]
        return frame._replace(name=f"{frame.title} #{alike[frame]}") if len(alike) > 1 and _is_layer(frame) else frame

    renamed = {path: tuple(numbered(path[:depth], frame) for depth, frame in enumerate(path)) for path in paths}
    for node in nodes:
        node.path = renamed[node.path]


def _file_updates_under_layers(nodes: Sequence[Node]) -> None:
    """The optimizer's ops have no scope. Those for one parameter go with the layer that has it."""
    updates = [node for node in nodes if node.phase.role == "optimize" and node.kind != "kernel"]
    readers, owners = readers_of(nodes), dict[Node, Node]()
    for node in updates:
        found = {owners.get(x, x) for x in node.inputs if x in owners or (x.kind == "state" and x.phase != node.phase)}
        if len(found) == 1:
            owners[node] = found.pop()
    for node in reversed(updates):
        served = {owners.get(reader) for reader in readers[node]}
        if node not in owners and len(served) == 1 and (owner := served.pop()) is not None:
            owners[node] = owner
    for node in updates:
        owner = owners.get(node)
        outer = (_SHARED,) if owner is None else (*owner.path, Frame(_short(owner.title), _UPDATE, owner))
        node.path = (*outer, *node.path)


def _model_frames(nodes: Sequence[Node]) -> list[Frame]:
    """The layers that each hold most of the forward pass. They start open, or the overview would be one box."""
    paths = [node.path for node in nodes if node.phase.role == "forward" and not node.is_declared]
    least, frames = _MODEL_SHARE * len(paths), []
    while outermost := Counter(path[0] for path in paths if path):
        ((frame, count),) = outermost.most_common(1)
        if frame.kind == CONTROL or count < least:
            break
        frames.append(frame)
        paths = [path[1:] for path in paths if path[:1] == (frame,)]
    return frames


def _opened(cluster: Cluster, frames: Sequence[Frame]) -> Iterator[Item]:
    for item in cluster.items:
        if isinstance(item, Cluster) and frames and item.frame == frames[0]:
            yield from _opened(item, frames[1:])
        else:
            yield item


def _fill(pane: Pane, items: Sequence[Item]) -> None:
    while len(items) == 1 and isinstance(items[0], Cluster) and items[0].frame.kind in (COMPOSITE, GRADIENT, _UPDATE):
        items = items[0].items
    if len(items) > _MAX_BOXES:
        boxes = [item if isinstance(item, Box) else Box(item.nodes(), _name_in_a_run(item)) for item in items]
        runs = cut(boxes, min(math.ceil(len(items) / _RUN_LENGTH), _MAX_RUNS), crossings_of(joined(boxes).nodes))
        items = [Cluster(Frame(joined(boxes[run]).title, _RUN, object()), list(items[run])) for run in runs]
    pane.tiles = [_single(item.nodes[0]) if isinstance(item, Box) else _folded(item, pane) for item in items]


def _name_in_a_run(cluster: Cluster) -> str:
    return "" if cluster.frame.kind in (COMPOSITE, GRADIENT) else cluster.frame.title


def _single(node: Node) -> Tile:
    if node.is_declared:
        return Tile([node], _short(node.title), node.results)
    if node.kind == "kernel":
        return Tile([node], node.title, list(filter(None, [labels.summary(node.op_types, _UNWRAPPED), *node.results])))
    title = node.op.type if node.op is not None and len(node.title) > _MAX_CHARACTERS else node.title
    return Tile([node], title, [_results(node)])


def _results(node: Node) -> str:
    """Their types, and their names if those are short."""
    text = ", ".join(node.results)
    return (
        text if len(text) <= _MAX_CHARACTERS or not node.variables else ", ".join(str(y.spec) for y in node.variables)
    )


def _folded(cluster: Cluster, pane: Pane) -> Tile:
    frame, nodes = cluster.frame, cluster.nodes()
    work = [node for node in nodes if not node.is_declared]
    is_part_of_a_rule = frame.kind == _RUN and len({id(origin) for node in work for origin in node.origins}) == 1
    what = labels.what_it_does(work, _UNWRAPPED, is_part_of_a_rule) if work else "inputs"
    title = frame.title or what
    about = frame.kind if _is_layer(frame) or frame.kind == COMPOSITE else what
    if title.endswith(about) or frame.kind == GRADIENT or len(about) > _MAX_CHARACTERS:
        about = ""
    results = [_results(work[-1])] if work and pane.phase.role == "forward" else []
    if len(nodes) == 1:
        return Tile(nodes, title, list(filter(None, [about, *results])))
    path = pane.path if frame.kind == _RUN else (*pane.path, frame)
    view = frame if frame.kind == _RUN else (pane.phase.role == "optimize", path)
    inner = Pane(title, pane.phase, pane, path, view)
    _fill(inner, cluster.items)
    return Tile(nodes, title, [" · ".join(filter(None, [about, labels.work_count(work)])), *results], inner)


def _connect(pane: Pane, readers: dict[Node, list[Node]]) -> None:
    """Add the edges between its boxes, and ports for what comes in and goes out."""
    place = {node: i for i, tile in enumerate(pane.tiles) for node in tile.nodes}
    is_open = all(tile.opens is None for tile in pane.tiles)
    if pane.phase.role == "optimize" and all(tile.opens for tile in pane.tiles):
        return  # every update reads the learning rate, which is no news
    flows = list(dict.fromkeys((place[x], i) for node, i in place.items() for x in node.inputs if place.get(x, i) != i))
    shown = flows if is_open else thinned(flows, len(pane.tiles))
    pane.is_thinned, edges = len(shown) < len(flows), [(source, target, False) for source, target in shown]
    carries = [(place.get(node.carried_from or node, i), i, True) for node, i in place.items()]
    edges += [edge for edge in carries if edge[0] != edge[1]]
    coming = [(x, node) for node in place for x in node.inputs if x not in place and (is_open or x.phase == node.phase)]
    going = [(y, node) for node in place for y in readers[node] if y not in place and y.phase == node.phase]
    for word, pairs in (("from", coming), ("to", going)) if pane.parent is not None else ():
        for other, inner in _ports(pairs, pane.phase):
            port = len(pane.tiles)
            title = _short(other.title) if other.is_declared else f"{word} {seen_from(other, inner[0])}"
            pane.tiles.append(Tile([other], title, [], is_port=True))
            edges += [(port, place[node], False) if word == "from" else (place[node], port, False) for node in inner]
    pane.edges = list(dict.fromkeys(edges))


def _ports(pairs: Sequence[tuple[Node, Node]], phase: Phase) -> list[tuple[Node, list[Node]]]:
    """For each box outside, one of its nodes and those that it meets inside. Too many would only be a tangle."""
    ports: dict[Hashable, tuple[Node, list[Node]]] = {}
    for other, node in pairs:
        ports.setdefault((other.phase, seen_from(other, node)), (other, []))[1].append(node)
    own = [port for port in ports.values() if port[0].phase == phase]
    return next((chosen for chosen in (list(ports.values()), own) if len(chosen) <= _MAX_PORTS), [])


def _short(name: str) -> str:
    """A generated name without its scope, which the page shows by where the box is."""
    return name.rpartition("/")[2] or name
