"""Choosing the boxes of a picture: which scopes are open, and which runs of ops share a box."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from staticgraph.viz.nodes import Frame, Node, Phase

_MAX_FEEDS_APART = 4
_MAX_THINNED = 500


@dataclass(eq=False)
class Box:
    """One shape in the picture. `title` names the scopes that are folded into it."""

    nodes: list[Node]
    title: str = ""


@dataclass(eq=False)
class Cluster:
    frame: Frame
    items: list[Cluster | Box] = field(default_factory=list)

    def boxes(self) -> Iterator[Box]:
        for item in self.items:
            yield from item.boxes() if isinstance(item, Cluster) else (item,)

    def nodes(self) -> list[Node]:
        return [node for box in self.boxes() for node in box.nodes]

    def height(self) -> int:
        return max((1 + item.height() for item in self.items if isinstance(item, Cluster)), default=0)


def by_phase(nodes: Sequence[Node]) -> dict[Phase, list[Node]]:
    phases: dict[Phase, list[Node]] = {}
    for node in nodes:
        phases.setdefault(node.phase, []).append(node)
    return dict(sorted(phases.items(), key=lambda item: item[0].position))


def nested(nodes: Sequence[Node], is_crowded: bool = False) -> Cluster:
    """Every node in a box, inside the clusters of its path.

    No value leaves a cluster and comes back to it, so folding one makes no cycle: where that would happen, as in a
    name scope that is entered twice, a second cluster starts.

    In a crowd, one box holds all of a loop's arguments, and one the whole gradient of an op.
    """
    root = Cluster(Frame(""))
    children: dict[tuple[Cluster, Frame], tuple[int, Cluster]] = {}  # the latest of each frame, with its position
    positions: dict[tuple[Cluster, Node], int] = {}  # of the item that holds the node
    for node in nodes:
        cluster, sources = root, [source for source in node.inputs if not source.is_declared]
        for frame in node.path:
            position, child = children.get((cluster, frame), (0, None))
            if child is None or any(positions.get((cluster, source), 0) > position for source in sources):
                position, child = children[cluster, frame] = len(cluster.items), Cluster(frame)
                cluster.items.append(child)
            positions[cluster, node], cluster = position, child
        last = cluster.items[-1] if is_crowded and cluster.items else None
        is_part = node.kind == "argument" or (node.kind == "op" and node.phase.role == "backward")
        if is_part and isinstance(last, Box) and last.nodes[0].origins == node.origins:
            last.nodes.append(node)
        else:
            cluster.items.append(Box([node]))
        positions[cluster, node] = len(cluster.items) - 1
    return root


def fold(nodes: Sequence[Node], budget: int, depth: int | None) -> Cluster:
    """One phase in at most `budget` boxes, or as few more as opening `depth` levels of scopes takes."""
    feeds = [node for node in nodes if node.kind in ("data", "outside")]
    work = [node for node in nodes if not node.is_declared]
    feed_boxes = [Box([feed]) for feed in feeds]
    if len(feeds) > min(_MAX_FEEDS_APART, budget // 3):
        feed_boxes = [Box(feeds)] if budget > 1 or not work else []
    budget = max(budget - len(feed_boxes), 1)
    tree, crossings = nested(work, is_crowded=len(work) > budget), crossings_of(work)
    if depth is None:
        fitting = (d for d in range(tree.height(), 0, -1) if _room(_open(tree, d), len(work)) <= budget)
        opened = _open(tree, next(fitting, 0))
        if _count(opened, len(work)) > budget:  # even the outermost scopes are too many, so they share boxes too
            opened.items = list(_merge(list(opened.boxes()), budget - budget // 4, crossings))
    else:
        opened = _open(tree, depth)
    low, high = 1, max(len(work), 1)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if _count(opened, middle) <= budget else (middle + 1, high)
    result = _merge_runs(opened, low, crossings)
    _absorb(result, [node for node in nodes if node.kind == "state" or (node.is_declared and not feed_boxes)])
    result.items[:0] = feed_boxes
    return result


def _open(cluster: Cluster, depth: int) -> Cluster:
    """A copy in which what lies more than `depth` levels down is folded."""
    items: list[Cluster | Box] = []
    for item in cluster.items:
        if isinstance(item, Cluster):
            items.append(_open(item, depth - 1) if depth else Box(item.nodes(), item.frame.title or " "))
        else:
            items.append(Box(list(item.nodes)))
    return Cluster(cluster.frame, items)


def _runs(cluster: Cluster) -> Iterator[Cluster | Box | list[Box]]:
    """The items, with neighbouring ops that have no scope of their own gathered in lists."""
    for is_loose, group in itertools.groupby(cluster.items, lambda item: isinstance(item, Box) and not item.title):
        items = list(group)
        yield from [[item for item in items if isinstance(item, Box)]] if is_loose else items


def _count(cluster: Cluster, run_length: int) -> int:
    return sum(
        -(-len(run) // run_length) if isinstance(run, list) else 1 if isinstance(run, Box) else _count(run, run_length)
        for run in _runs(cluster)
    )


def _room(cluster: Cluster, run_length: int) -> float:
    """Like `_count`, with half a box for each frame."""
    rooms = [_room(item, run_length) for item in cluster.items if isinstance(item, Cluster)]
    own = sum(-(-len(run) // run_length) if isinstance(run, list) else isinstance(run, Box) for run in _runs(cluster))
    return own + sum(room + 0.5 if room > 1 else room for room in rooms)


def _merge_runs(cluster: Cluster, run_length: int, crossings: dict[Node, int]) -> Cluster:
    items: list[Cluster | Box] = []
    for run in _runs(cluster):
        if isinstance(run, list):
            items += _merge(run, -(-len(run) // run_length), crossings)
        elif isinstance(run, Box):
            items.append(run)
        else:
            inner = _merge_runs(run, run_length, crossings)
            (only, *others) = inner.items
            if not others and isinstance(only, Box):  # a frame around one box would say no more than a title
                items.append(Box(only.nodes, "/".join(filter(None, [run.frame.title, only.title])) or " "))
            else:
                items.append(inner)
    return Cluster(cluster.frame, items)


def crossings_of(nodes: Sequence[Node]) -> dict[Node, int]:
    """For each node, how many values of earlier nodes are read by it or after it."""
    last_reader = {source: i for i, node in enumerate(nodes) for source in node.inputs}
    changes = [0] * (len(nodes) + 1)
    for i, node in enumerate(nodes):
        if node in last_reader:
            changes[i + 1] += 1
            changes[last_reader[node] + 1] -= 1
    return dict(zip(nodes, itertools.accumulate(changes)))


def cut(boxes: Sequence[Box], count: int, crossings: dict[Node, int]) -> list[slice]:
    """At most `count` runs of about one length, cut where the fewest values cross, as they do between two layers."""
    size = len(boxes) / count
    # The gradient of an op may start with the sum of a fan-out, and the narrow place is after that.
    widths = {i: min(crossings[node] for node in boxes[i].nodes[:2]) for i in range(1, len(boxes))}

    def places(width: int) -> list[int]:
        return [0, *(i for i in widths if widths[i] <= width), len(boxes)]

    def is_enough(width: int) -> bool:
        return all(end - start <= 2 * size for start, end in itertools.pairwise(places(width)))

    allowed = places(bisect.bisect_left(range(max(widths.values(), default=0)), True, key=is_enough))
    if size == 1:
        allowed = list(range(len(boxes) + 1))
    elif len(allowed) > count + 1:
        ideals = [(part * size, bisect.bisect_left(allowed, part * size)) for part in range(1, count)]
        nearest = {min(allowed[i - 1 : i + 1], key=lambda place: abs(place - ideal)) for ideal, i in ideals}
        allowed = sorted({0, *nearest, len(boxes)})
    return [slice(start, end) for start, end in itertools.pairwise(allowed)]


def joined(boxes: Sequence[Box]) -> Box:
    titles = [box.title for box in boxes if box.title]
    title = f"{titles[0]} … {titles[-1]}" if len(titles) > 1 else "".join(titles)
    return Box([node for box in boxes for node in box.nodes], title)


def _merge(boxes: Sequence[Box], count: int, crossings: dict[Node, int]) -> list[Box]:
    return [joined(boxes[run]) for run in cut(boxes, count, crossings)]


def thinned(edges: list[tuple[int, int]], boxes: int) -> list[tuple[int, int]]:
    """The edges between some numbered boxes. If they are many, the downward ones that a longer path implies go."""
    if len(edges) <= boxes * 3 // 2 or boxes > _MAX_THINNED:
        return edges
    below: dict[int, int] = {}  # as a set of bits
    shortcuts = set()
    for source, target in sorted((edge for edge in edges if edge[0] < edge[1]), key=lambda edge: (-edge[0], edge[1])):
        if below.get(source, 0) >> target & 1:
            shortcuts.add((source, target))
        below[source] = below.get(source, 0) | 1 << target | below.get(target, 0)
    return [edge for edge in edges if edge not in shortcuts]


def _absorb(cluster: Cluster, declared: Sequence[Node]) -> None:
    """Put each slot into the box of its first reader."""
    waiting = dict.fromkeys(declared)
    for box in cluster.boxes():
        for source in [source for node in box.nodes for source in node.inputs]:
            if source in waiting:
                del waiting[source]
                box.nodes.append(source)
    if waiting and cluster.items:
        next(cluster.boxes()).nodes.extend(waiting)
    elif waiting:
        cluster.items.append(Box(list(waiting)))
