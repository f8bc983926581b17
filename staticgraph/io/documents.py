"""What all the formats share: strictly read JSON that states its format, version and checksum."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from staticgraph.errors import InvalidValueError

PROGRAM, CHECKPOINT, INFERENCE_MODEL = "staticgraph.program", "staticgraph.checkpoint", "staticgraph.inference_model"
STATE_DICT = "staticgraph.state_dict"
VERSIONS = {PROGRAM: 2, CHECKPOINT: 1, INFERENCE_MODEL: 2, STATE_DICT: 1}
_READERS = {
    PROGRAM: "Program.from_json",
    CHECKPOINT: "sg.load(program, path, exe)",
    INFERENCE_MODEL: "sg.load_inference_model",
    STATE_DICT: "sg.load(path)",
}
_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", int: "an integer", bool: "true or false"}

MAX_NESTING = 32  # of tuples and dims in an attr, and of containers in `extra`


def malformed(expected: str, got: Any) -> InvalidValueError:
    return InvalidValueError(f"expected {expected}, got {got!r:.80}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError("an object has a key twice")
    return result


def parse(text: str | bytes) -> Any:
    try:
        return json.loads(
            text.removeprefix("\ufeff") if isinstance(text, str) else text, object_pairs_hook=_without_repeats
        )
    except RecursionError:
        raise InvalidValueError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise InvalidValueError(f"the JSON is damaged or cut short: {error}") from None


def typed(item: Any, kind: type, what: str) -> Any:
    if type(item) is not kind:
        raise malformed(f"{_JSON_NAMES[kind]} for {what}", item)
    return item


def fields(item: Any, what: str, required: Mapping[str, Any], optional: Mapping[str, Any] = {}) -> dict[str, Any]:
    """An object with exactly these keys and types; `object` stands for any type. No key is ignored in silence."""
    for key, value in typed(item, dict, what).items():
        kind = required.get(key) or optional.get(key)
        if kind is None:
            raise InvalidValueError(f"{what} has the unknown key {key!r:.80}")
        if type(value) is not kind and kind is not object:
            typed(value, kind, f"{key!r} of {what}")
    for key in required:
        if key not in item:
            raise InvalidValueError(f"{what} lacks the key {key!r}")
    return item


def pairs(items: list[Any], what: str) -> dict[str, Any]:
    """A mapping that is stored as [name, value] pairs, so that sorting a file's keys cannot reorder it."""
    if not all(type(pair) is list and len(pair) == 2 and type(pair[0]) is str for pair in items):
        raise malformed(f"[name, value] pairs for {what}", items)
    result = dict(items)
    if len(result) < len(items):
        raise malformed(f"distinct names in {what}", items)
    return result


def heading(format: str) -> dict[str, Any]:
    return {"format": format, "version": VERSIONS[format]}


def check_heading(document: Any, *formats: str) -> str:
    """The document's format, which is among `formats` and of a version that this release reads."""
    found = document.get("format") if type(document) is dict else None
    if found not in formats:
        hint = f"; read it with {_READERS[found]}" if type(found) is str and found in _READERS else ""
        raise InvalidValueError(f"expected the format {' or '.join(map(repr, formats))}, got {found!r:.80}{hint}")
    version = typed(document.get("version"), int, "the version")
    if not 1 <= version <= VERSIONS[found]:
        raise InvalidValueError(
            f"this release reads {found} up to version {VERSIONS[found]}, got version {version}; upgrade staticgraph"
        )
    return found


def digest_of(document: Mapping[str, Any]) -> Any:
    """A SHA-256 of what a document says, however it is laid out. The buffers that go with it can be added."""
    content = {key: value for key, value in document.items() if key != "sha256"}
    try:
        return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
    except RecursionError:
        raise InvalidValueError("the JSON is nested too deeply") from None


def checksum(document: Mapping[str, Any]) -> str:
    return digest_of(document).hexdigest()
