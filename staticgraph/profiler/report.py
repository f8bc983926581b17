"""A profile as a table, a Chrome trace and a picture."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from staticgraph.errors import InvalidValueError
from staticgraph.executor.profiling import Site
from staticgraph.io.disk import write_atomically
from staticgraph.ir.graph import Op, Origin
from staticgraph.ir.printing import counted, describe_origin, format_bytes, format_table, format_text
from staticgraph.ir.program import MAX_NODES, Program
from staticgraph.ir.scopes import levels_of
from staticgraph.ops.registry import Kind
from staticgraph.viz.nodes import Node, OpNodes, kernel_nodes, main_origins
from staticgraph.viz.page import page
from staticgraph.viz.views import picture

_MAX_OPS_LISTED = 3
_GROUPS: dict[str, Callable[[Origin], str]] = {
    "line": lambda origin: str(origin.source),
    "op": describe_origin,
    "scope": lambda origin: origin.scope or "(no scope)",
    "role": lambda origin: origin.role,
}
TABLES = ("kernel", *_GROUPS)  # what a table's rows may be


class _Row(NamedTuple):
    seconds: float
    flops: float
    texts: list[str]


class _Share(NamedTuple):
    """The part of a kernel that is put down to one of the user's ops."""

    origin: Origin
    seconds: float
    flops: float


class KernelTime(NamedTuple):
    """One kernel. `seconds`, `calls` and `flops` are for one run of the program."""

    number: int
    kind: str
    ops: tuple[str, ...]  # the primitives fused into it
    origins: tuple[Origin, ...]  # the user's ops that those came from
    output: str
    seconds: float
    calls: int
    flops: int

    @property
    def gflops(self) -> float:
        """GFLOP/s."""
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(eq=False, repr=False)
class Profile:
    """What `staticgraph.profile` measured. Times are medians for one run; printing it gives `table()`."""

    kernels: list[KernelTime]
    seconds: float  # of a whole run without timers
    arena_bytes: int
    state_bytes: int
    compile_seconds: dict[str, float]  # by stage
    _program: Program
    _sites: Sequence[Site]
    _events: list[tuple[int, int, float, float]] = field(default_factory=list)

    def seconds_by(self, by: str) -> dict[str, float]:
        """The kernels' time by "line", "op", "scope" or "role", slowest first."""
        if by not in _GROUPS:
            raise InvalidValueError(f"profile: expected one of {', '.join(_GROUPS)} to group by, got {by!r}")
        totals: dict[str, float] = defaultdict(float)
        for origin, seconds, _ in self._shares():
            totals[str(_GROUPS[by](origin))] += seconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def _shares(self) -> Iterator[_Share]:
        for kernel in self.kernels:
            origins = main_origins(kernel.kind, kernel.origins) if kernel.calls else ()
            for origin in origins:
                yield _Share(origin, kernel.seconds / len(origins), kernel.flops / len(origins))

    def table(self, by: str = "line", top: int | None = 15) -> str:
        """A summary, and the `top` slowest rows by "line", "kernel", "op", "scope" or "role"."""
        if top is not None and (not isinstance(top, int) or top < 1):
            raise InvalidValueError(f"profile: expected None or at least 1 for top, got {top!r}")
        if by not in TABLES:
            raise InvalidValueError(f"profile: expected one of {', '.join(TABLES)} to group by, got {by!r}")
        heading, rows = self._kernel_rows() if by == "kernel" else self._grouped_rows(by)
        total = sum(kernel.seconds for kernel in self.kernels) or 1.0
        if top is not None and len(rows) > top:
            rest = rows[top:]
            others = [f"({len(rest)} more)", *[""] * (len(heading) - 1)]
            rows[top:] = [_Row(sum(row.seconds for row in rest), sum(row.flops for row in rest), others)]
        cells = [
            [
                _duration(seconds),
                f"{seconds / total:.1%}",
                f"{flops / seconds / 1e9:.1f}" if flops and seconds else "",
                *texts,
            ]
            for seconds, flops, texts in rows
        ]
        return "\n".join([*self._summary(), "", *format_table(["time", "share", "GFLOP/s", *heading], cells, 3)])

    def _summary(self) -> list[str]:
        flops, ran = sum(kernel.flops for kernel in self.kernels), sum(k.calls > 0 for k in self.kernels)
        stages = ", ".join(f"{stage} {_duration(seconds)}" for stage, seconds in self.compile_seconds.items())
        return [
            f"run      {_duration(self.seconds)}, {flops / self.seconds / 1e9:.1f} GFLOP/s; "
            f"{_duration(sum(kernel.seconds for kernel in self.kernels))} in {counted(ran, 'kernel')}",
            f"memory   arena {format_bytes(self.arena_bytes)}, state {format_bytes(self.state_bytes)}",
            f"compile  {_duration(sum(self.compile_seconds.values()))}: {stages}",
        ]

    def _kernel_rows(self) -> tuple[list[str], list[_Row]]:
        rows = []
        for kernel in sorted(self.kernels, key=lambda kernel: -kernel.seconds):
            if kernel.calls:
                name = f"#{kernel.number} {kernel.kind}" + (f" x{kernel.calls}" if kernel.calls > 1 else "")
                rows.append(_Row(kernel.seconds, kernel.flops, [name, _lines(kernel.origins), _ops(kernel.origins)]))
        return ["kernel", "lines", "ops"], rows

    def _grouped_rows(self, by: str) -> tuple[list[str], list[_Row]]:
        groups = self.seconds_by(by)
        shares: dict[str, list[_Share]] = {group: [] for group in groups}
        for share in sorted(self._shares(), key=lambda share: -share.seconds):
            shares[_GROUPS[by](share.origin)].append(share)
        rows = []
        for group, seconds in groups.items():
            origins = [share.origin for share in shares[group]]
            detail = _lines(origins) if by == "op" else _ops(origins)
            name = os.path.basename(group) if by == "line" else group
            rows.append(_Row(seconds, sum(share.flops for share in shares[group]), [format_text(name), detail]))
        return [by, "lines" if by == "op" else "ops"], rows

    def to_chrome_trace(self, path: str | os.PathLike[str] | None = None) -> str:
        """The last run as JSON for Perfetto or chrome://tracing, also written to `path` if one is given."""
        first = min((start for _, _, start, _ in self._events), default=0.0)
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": thread, "args": {"name": f"thread {thread}"}}
            for thread in sorted({thread for _, thread, _, _ in self._events})
        ]
        for index, thread, start, end in self._events:
            kernel = self.kernels[index]
            details = {
                "kernel": index, "primitives": " ".join(kernel.ops), "output": kernel.output,
                "lines": list(dict.fromkeys(origin.source for origin in kernel.origins)),
                "scopes": list(dict.fromkeys(origin.scope for origin in kernel.origins if origin.scope)),
            }  # fmt: skip
            events.append({
                "ph": "X", "name": _ops(kernel.origins) or kernel.kind, "cat": kernel.kind, "pid": 0, "tid": thread,
                "ts": (start - first) * 1e6, "dur": (end - start) * 1e6, "args": details,
            })  # fmt: skip
        text = json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})
        if path is not None:
            write_atomically(path, text.encode())
        return text

    def to_dot(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        stage: str = "built",
        depth: int | None = None,
        max_nodes: int | None = MAX_NODES,
        scope: str | None = None,
    ) -> str:
        """Like `Program.to_dot` at the stage "built" or "kernels", with each box shaded by its share of the time."""
        return picture(self._timed_nodes(stage), path, depth, max_nodes, scope)

    def to_html(self, path: str | os.PathLike[str] | None = None, *, stage: str = "built") -> str:
        """Like `Program.to_html` at the stage "built" or "kernels", with each box shaded by its share of the time."""
        return page(self._timed_nodes(stage), path)

    def _timed_nodes(self, stage: str) -> list[Node]:
        if stage == "kernels":
            nodes = kernel_nodes(self._sites)
            for node, kernel in zip(nodes, self.kernels):
                node.seconds = kernel.seconds
            return nodes
        if stage != "built":
            raise InvalidValueError(f"profile: expected the stage 'built' or 'kernels', got {stage!r}")
        nodes = OpNodes(self._program.global_block().ops, self._program.declared()).nodes
        # Ops of one type on one line in one call of a layer cannot be told apart once they are fused.
        twins: dict[Hashable, list[Node]] = defaultdict(list)
        for node in nodes:
            if node.op is not None:
                twins[_call_of(node.op.origin)].append(node)
        totals: dict[Hashable, float] = defaultdict(float)
        for origin, seconds, _ in self._shares():
            totals[_call_of(origin)] += seconds
        for key, alike in twins.items():
            working = [node for node in alike if node.op is not None and _takes_time(node.op)] or alike
            for node in working:
                node.seconds = totals[key] / len(working)
        return nodes

    def __repr__(self) -> str:
        return self.table()


def _call_of(origin: Origin) -> Hashable:
    return origin, levels_of(origin.scope)


def _takes_time(op: Op) -> bool:
    return op.definition.kind is not Kind.VIEW and not op.definition.is_identity


def _duration(seconds: float) -> str:
    unit, scale = ("s", 1.0) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.{2 if seconds * scale < 10 else 1}f} {unit}"


def _listed(items: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(items))
    shown = ", ".join(map(format_text, distinct[:_MAX_OPS_LISTED]))
    return f"{shown}, ..." if len(distinct) > _MAX_OPS_LISTED else shown


def _lines(origins: Sequence[Origin]) -> str:
    return _listed([origin.source.brief for origin in origins])


def _ops(origins: Sequence[Origin]) -> str:
    return _listed([f"{origin.op_type} grad" if origin.role == "backward" else origin.op_type for origin in origins])
