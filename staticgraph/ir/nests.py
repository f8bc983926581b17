"""Values nested in tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

LEAF = "*"


def flatten(nest: Any) -> tuple[list[Any], Any]:
    """The leaves, and a hashable description of the nesting. None is an empty nest."""
    leaves: list[Any] = []

    def describe(item: Any) -> Any:
        if item is None:
            return None
        if isinstance(item, dict):
            return (dict, tuple(item), tuple(map(describe, item.values())))
        if isinstance(item, tuple | list):
            return (type(item), None, tuple(map(describe, item)))
        leaves.append(item)
        return LEAF

    return leaves, describe(nest)


def unflatten(structure: Any, leaves: Iterable[Any]) -> Any:
    return _build(structure, iter(leaves))


def _build(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None or structure == LEAF:
        return structure and next(leaves)
    kind, keys, children = structure
    items = [_build(child, leaves) for child in children]
    return dict(zip(keys, items)) if kind is dict else kind(*items) if hasattr(kind, "_fields") else kind(items)


def flatten_like(structure: Any, nest: Any) -> list[Any] | None:
    """The leaves in the order of `structure`, or None if the nesting differs. A list passes for a tuple."""
    if structure is None or structure == LEAF:
        leaves, found = flatten(nest)
        return leaves if found == structure else None
    kind, keys, children = structure
    if kind is dict:
        if not isinstance(nest, dict) or set(nest) != set(keys):
            return None
        nest = [nest[key] for key in keys]
    if not isinstance(nest, tuple | list) or len(nest) != len(children):
        return None
    leaves = []
    for child, item in zip(children, nest):
        part = flatten_like(child, item)
        if part is None:
            return None
        leaves += part
    return leaves


def describe(structure: Any) -> str:
    return repr(_build(structure, iter(lambda: LEAF, None))).replace(repr(LEAF), LEAF)
