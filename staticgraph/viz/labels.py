"""The words on a box, and how any text gets through Graphviz unchanged."""

from __future__ import annotations

import html
import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence

from staticgraph.ir.graph import Origin
from staticgraph.ir.printing import counted
from staticgraph.ops.registry import REGISTRY, Kind
from staticgraph.viz.folding import Box
from staticgraph.viz.nodes import Node

_MAX_LINE = 72
_MAX_TOOLTIP = 1200
_MAX_LISTED = 4
_NOT_IN_XML = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_TELLING_KINDS = {
    Kind.CONTROL: 0,
    Kind.PRODUCT: 0,
    Kind.CALLBACK: 0,
    Kind.COMPOSITE: 1,
    Kind.VIEW: 3,
    Kind.SOURCE: 3,
}
_PLUMBING = frozenset("add_n assign sum_to cast constant update".split())


def _printable(text: str) -> str:
    return _NOT_IN_XML.sub(lambda match: ascii(match[0])[1:-1], text)


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-limit // 2 :]}"


def markup(text: str) -> str:
    """Text for an HTML-like label, where Graphviz still expands backslash escapes."""
    lines = _shortened(_printable(text), 4 * _MAX_LINE).split("\n")
    escaped = [html.escape(_shortened(line, _MAX_LINE)).replace("\\", "\\\\").replace("]", "&#93;") for line in lines]
    return "<BR/>".join(line if line.strip() else "&#160;" for line in escaped)


def tooltip(text: str) -> str:
    """Text for a tooltip. Graphviz expands its entities, and its backslash escapes twice."""
    text = html.escape(_shortened(_printable(text), _MAX_TOOLTIP))
    return text.replace("\\", "&#92;" * 4).replace("\n", "&#10;")


def label(title: str, details: Iterable[str] = ()) -> str:
    """A bold title above smaller lines."""
    rows = [f"<B>{markup(title)}</B>", *(f'<FONT POINT-SIZE="10">{markup(line)}</FONT>' for line in details if line)]
    cells = "".join(f"<TR><TD>{row}</TD></TR>" for row in rows)
    return f'<<TABLE BORDER="0" CELLPADDING="0" CELLSPACING="1">{cells}</TABLE>>'


def work_count(nodes: Sequence[Node]) -> str:
    kinds = Counter(node.kind for node in nodes)
    return counted(kinds["kernel"], "kernel") if kinds["kernel"] else counted(kinds["op"], "op")


def places(origins: Iterable[Origin]) -> str:
    """The lines in the file that most of the ops come from, as in `model.py:31-35`."""
    sources = Counter(origin.source for origin in origins)
    files: Counter[str] = Counter()
    for source, count in sources.items():
        files[source.file] += count
    if not files:
        return ""
    ((file, _),) = files.most_common(1)
    lines = [source.line for source in sources if source.file == file]
    span = str(lines[0]) if len(lines) == 1 else f"{min(lines)}-{max(lines)}"
    return f"{os.path.basename(file)}:{span}" + (" …" if len(files) > 1 else "")


def _importance(op_type: str) -> int:
    kind = REGISTRY[op_type].kind if op_type in REGISTRY else Kind.CALLBACK
    return 3 if op_type in _PLUMBING else _TELLING_KINDS.get(kind, 2)


def summary(op_types: Iterable[str], width: int, prefix: str = "") -> str:
    """The few most telling op types, in the order they come. Without a prefix they have their counts."""
    counts = Counter(op_types)
    chosen = set(sorted(counts, key=lambda name: (_importance(name), -counts[name]))[:_MAX_LISTED])
    words = [f"{name}\xa0×{n}" if n > 1 and not prefix else name for name, n in counts.items() if name in chosen]
    text = f"{prefix} {', '.join(words)}".strip() + (",\xa0…" if len(counts) > len(chosen) else "")
    return "\n".join(textwrap.wrap(text, width, break_long_words=False)).replace("\xa0", " ")


def _few(lines: Sequence[str]) -> list[str]:
    return (
        list(lines)
        if len(lines) <= _MAX_LISTED
        else [*lines[: _MAX_LISTED - 1], f"and {len(lines) - _MAX_LISTED + 1} more"]
    )


def _contents(slots: Sequence[Node]) -> str:
    variables = [node.variables[0] for node in slots if node.kind != "outside"]
    kinds = Counter(variable.kind for variable in variables)
    given = len(slots) - len(variables)
    weights = sum(variable.size for variable in variables if variable.kind == "parameter")
    parts = ((weights, "weight"), (kinds["data"], "feed"), (kinds["state"], "state array"), (given, "input"))
    return ", ".join(counted(count, noun) for count, noun in parts if count)


def what_it_does(work: Sequence[Node], width: int, is_part_of_a_rule: bool = False) -> str:
    """The most telling of some ops, or of those that they are the gradients of."""
    role = work[0].phase.role
    if role == "backward" and not is_part_of_a_rule:
        origins = (origin for node in work for origin in node.origins if origin.role == "backward")
        return summary((origin.op_type for origin in origins), width, "gradient of")
    counts = Counter(name for node in work for name in node.op_types)
    types = list(counts.elements())
    if role == "optimize":  # its name first, not its step counter
        types.sort(key=lambda name: (_importance(name), -counts[name]))
    return summary(types, width)


def _names(title: str, op_type: str) -> bool:
    """Whether a layer's title says which op it is, as `layer_norm_0` and `2: LayerNorm` do."""
    return re.sub("[^a-z]", "", title.lower()) == re.sub("[^a-z]", "", op_type)


def describe(box: Box, width: int, is_folded: bool) -> tuple[str, list[str], str]:
    """A box's title, the lines under it and its tooltip. Lists of ops wrap at `width` characters."""
    first = box.nodes[0]
    if len(box.nodes) == 1 and first.is_declared:
        return first.title, first.results, first.tooltip
    slots = [node for node in box.nodes if node.is_declared]
    work = [node for node in box.nodes if not node.is_declared]
    held = [f"{node.title}: {node.results[0]}" for node in slots]
    if not work:
        return _contents(slots), _few(held), "\n".join(held)
    if len(work) > 1 and all(node.kind == "argument" for node in work):
        kinds = summary((node.title.partition(",")[0] for node in work), width)
        return box.title or "loop arguments", [kinds], "\n".join(f"{node.title}: {node.results[0]}" for node in work)
    is_gradient = first.phase.role == "backward"
    is_vague = is_folded and is_gradient and first.kind == "op" and (box.title or first.op_types[0] in _PLUMBING)
    if len(work) == 1 and not is_vague:
        is_told = first.kind == "op" and _names(box.title.rpartition("/")[2], first.op_types[0])
        lines = [first.title] if box.title and not is_told else []
        lines += [summary(first.op_types, width)] if first.kind == "kernel" and any(first.results) else []
        results = [f"→ {result}" if slots else result for result in _few(first.results)]
        return box.title or first.title, lines + _few(held) + results, first.tooltip
    origins = [origin for node in work for origin in node.origins]
    counts = Counter(name for node in work for name in node.op_types)
    what = what_it_does(work, width)
    result = [f"→ {result}" for result in work[-1].results[:1]] if first.phase.role == "forward" else []
    lines = [what] * bool(box.title and not box.title.endswith(what)) + [
        ", ".join(filter(None, [work_count(work), places(origins)]))
    ]
    lines.append(" ".join(filter(None, [_contents(slots), *result])))
    sources = list(dict.fromkeys(origin.source for origin in origins))
    hint = [*_few(sources), ", ".join(f"{name} ×{count}" for name, count in counts.most_common()), *held]
    return box.title or what, lines, "\n".join(hint)
