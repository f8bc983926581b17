"""Finding and wording a hint. Each is a clause to append to a message."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from staticgraph.errors import suggest
from staticgraph.hints.table import KEYWORDS, MEMBERS, NAMES

# Where a name may be ours after all, spelt alike.
PACKAGES = (
    "", ".nn", ".linalg", ".fft", ".optimizer", ".optimizer.lr", ".nn.initializer", ".autograd", ".regularizer",
    ".passes", ".distributed",
)  # fmt: skip


def _folded(name: str) -> str:
    return name.replace("_", "").lower()


def _entry(table: Mapping[str, str], name: str) -> str | None:
    """The hint for this very name, or else for one that differs in case and underscores."""
    hints = {key: hint for keys, hint in table.items() for key in keys.split()}
    return hints.get(name) or {_folded(key): hint for key, hint in hints.items()}.get(_folded(name))


def _clause(hint: str) -> str:
    return f". {hint}" if hint[0].isupper() else f"; use {hint}"


def _public_names(module: str) -> list[str]:
    members = vars(importlib.import_module(module))
    return members.get("__all__") or [name for name in members if name[0].isupper()]


def _spelt_alike(place: str, name: str) -> str | None:
    """Our name that differs only in case, underscores or module."""
    found = [(package, own) for package in PACKAGES for own in _public_names(f"staticgraph{package}")]
    found = [(package, own) for package, own in found if _folded(own) == _folded(name)]

    def unlikeness(match: tuple[str, str]) -> tuple[bool, bool]:
        """`sg` and `sg.nn` have functions and layers of one name, which the first letter tells apart."""
        package, own = match
        return package in ("", ".nn") or place != f"staticgraph{package}", own[0].isupper() != name[0].isupper()

    return "sg{}.{}".format(*min(found, key=unlikeness)) if found else None


def known_hint(place: str, name: str) -> str:
    """For a name that a module or class lacks. `place` is the module's name, or a key of MEMBERS."""
    hint = _entry(MEMBERS.get(place, {}), name) or _entry(NAMES, f"{place.rpartition('.')[2]}.{name}")
    if hint:
        return _clause(hint)
    ours, listed = _spelt_alike(place, name), _entry(NAMES, name)
    is_listed_exactly = any(name in keys.split() for keys in NAMES)
    is_ours_exactly = ours is not None and ours.endswith(f".{name}") and place != "Value"
    if listed and (not ours or (is_listed_exactly and not is_ours_exactly)):
        hint = listed
    elif ours:
        hint = f"{ours}(x, ...)" if place == "Value" else ours
    else:
        return ""
    is_in_place = place == "Value" and name.endswith("_")
    return _clause(hint) + (", and keep the result: no op works in place" if is_in_place else "")


def name_hint(place: str, name: str) -> str:
    return known_hint(place, name) or ("" if place in MEMBERS else suggest(name, _public_names(place)))


def _keyword_hint(owner: str, keyword: str, ours: list[str]) -> str:
    for key in (f"{owner}.{keyword}", keyword):
        for hint in (hint for keys, hint in KEYWORDS.items() if key in keys.split()):
            if " " in hint and hint[0].isupper():
                return f". {hint}"
            if offered := [name for name in hint.split() if name in ours]:
                return f"; use {offered[0]}="
    return suggest(keyword, ours, cutoff=0.75)


def keyword_message(function: Callable[..., Any], keywords: Iterable[str], args: tuple[Any, ...]) -> str:
    """What to say of a call with keywords that the function lacks: each one's hint, and else those that it has."""
    owner = function.__name__
    if owner in ("__init__", "forward") and (args or inspect.ismethod(function)):
        owner = type(function.__self__ if inspect.ismethod(function) else args[0]).__name__
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    ours = [p.name for p in inspect.signature(function).parameters.values() if p.kind in kinds and p.name != "self"]
    hints = {keyword: _keyword_hint(owner, keyword, ours) for keyword in keywords if keyword not in ours}
    parts = [f"unexpected keyword argument {keyword!r}{hint}" for keyword, hint in hints.items()]
    if not all(hints.values()):
        parts.append(f"it takes {', '.join(ours) or 'no keywords'}")
    return f"{owner}: " + "; ".join(parts)
