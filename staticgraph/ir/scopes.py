"""Where in a model an op was recorded: in which name scopes, and in which call of which layer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

COMPOSITE = "composite"  # the kind of the level around what an op was decomposed into


class Level(NamedTuple):
    """A name scope, or one call of a layer."""

    name: str  # of a layer, the attribute under which its caller holds it
    kind: str = ""  # a layer's class
    call: int = 0  # tells it from the other calls


class ScopePath(str):
    """A scope that knows its levels. It reads, and compares, as the prefix of generated names: `gpt_0/block_1`."""

    levels: tuple[Level, ...]


def levels_of(scope: str) -> tuple[Level, ...]:
    if isinstance(scope, ScopePath):
        return scope.levels
    return tuple(Level(part) for part in scope.split("/") if part)


def with_levels(scope: str, levels: Iterable[Level]) -> ScopePath:
    path = ScopePath(scope)
    path.levels = tuple(levels)
    return path


def within(outer: str, name: str, levels: Iterable[Level] | None = None) -> ScopePath:
    """The scope `name` inside `outer`. By default its levels are the parts of the name."""
    inner = levels_of(name) if levels is None else levels
    return with_levels("/".join(filter(None, [outer, name])), (*levels_of(outer), *inner))


def layer_clause(scope: str) -> str:
    """For an error's message: the layer in which an op was recorded, if any."""
    layers = [level for level in levels_of(scope) if level.kind not in ("", COMPOSITE)]
    if len(layers) < 2:
        return "".join(f"; in the {layer.kind} layer {layer.name}" for layer in layers)
    return f"; in the {layers[-1].kind} layer {'.'.join(layer.name for layer in layers[1:])!r} of {layers[0].kind}"
