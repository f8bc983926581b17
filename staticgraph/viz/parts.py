"""The parts of a graph that can be drawn by themselves: one layer, or what is near one value."""

from __future__ import annotations

import dataclasses
import functools
from collections import deque
from collections.abc import Sequence

from staticgraph.errors import InvalidTypeError, UnknownNameError, suggest
from staticgraph.viz.nodes import Frame, Node, Output, readers_of, shared_start

_MAX_SCOPES_LISTED = 8


def neighbourhood(nodes: Sequence[Node], centre: Node, hops: int, limit: int | None) -> list[Node]:
    """The nearest nodes that the centre depends on or that depend on it, in their own order."""
    readers = readers_of(nodes)
    found, pending = {centre}, deque([(centre, True, hops), (centre, False, hops)])
    while pending:
        node, is_upstream, left = pending.popleft()
        for other in (node.inputs if is_upstream else readers[node]) if left else ():
            if other not in found and (limit is None or len(found) < limit):
                found.add(other)
                pending.append((other, is_upstream, left - 1))
    return [node for node in nodes if node in found]


def inside(nodes: Sequence[Node], scope: str) -> list[Node]:
    """Copies of the nodes in a layer or name scope, with one more for each value that comes from outside it."""
    members = _members([node for node in nodes if not node.is_declared], scope)
    depth = len(shared_start(node.path for node in members))
    copies: dict[Node, Node] = {}
    for node in members:
        path = node.path[depth:]
        for source in node.inputs:
            if source not in copies:
                copies[source] = _stand_in(source, node, path)
        copies[node] = dataclasses.replace(node, path=path, inputs=[copies[source] for source in node.inputs])
    for copy in copies.values():
        copy.carried_from = copy.carried_from and copies.get(copy.carried_from)
    return list(copies.values())


def _stand_in(source: Node, reader: Node, path: tuple[Frame, ...]) -> Node:
    if source.is_declared:
        return dataclasses.replace(source, phase=reader.phase, path=path if source.kind == "state" else ())
    read = [x.place for x in reader.operands if isinstance(x, Output) and x.node is source]
    results = [source.results[place] for place in dict.fromkeys(read)]
    return Node("outside", seen_from(source, reader), results, source.tooltip, reader.phase)


def seen_from(node: Node, other: Node) -> str:
    """The outermost layer that holds the node and not the other, or else what the node is."""
    depth = len(shared_start([node.path, other.path]))
    if depth < len(node.path) and not node.is_declared:
        return node.path[depth].title
    return node.title if node.op is None else node.op.type


def _members(work: Sequence[Node], scope: str) -> list[Node]:
    """A name may be a path of attributes or of generated names. Its start may be left out, but the less the better."""
    if not isinstance(scope, str):
        raise InvalidTypeError(f"to_dot: expected a name such as 'blocks.0' for scope, got {type(scope).__name__}")
    wanted = _dotted(scope)

    @functools.cache
    def left_out(path: tuple[Frame, ...], generated: str) -> int | None:
        texts = [_dotted(".".join(frame.name for frame in path)), _dotted(generated)]
        return min((text[: text.index(wanted)].count(".") for text in texts if wanted in text), default=None)

    counts = {node: left_out(node.path, node.scope) for node in work}
    least = min((count for count in counts.values() if count is not None), default=None)
    if least is None or not scope:
        raise UnknownNameError(f"to_dot: the program has no layer or name scope {scope!r}{_hint(work, scope)}")
    return [node for node in work if counts[node] == least]


def _dotted(name: str) -> str:
    return f".{name.replace('/', '.')}."


def _hint(work: Sequence[Node], scope: str) -> str:
    paths = {tuple(frame.name for frame in node.path[:depth]): None for node in work for depth in range(1, 6)}
    names = [".".join(path) for path in sorted(paths, key=len) if path]
    endings = [".".join(path[start:]) for path in paths for start in range(len(path))]
    listed = ", ".join(map(repr, names[:_MAX_SCOPES_LISTED])) + (", ..." if len(names) > _MAX_SCOPES_LISTED else "")
    return suggest(scope, endings) or f"; it has {listed or 'none'}"
