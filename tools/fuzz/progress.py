"""What a run has found so far, in a file from which it can go on."""

import json
from collections import Counter
from dataclasses import dataclass, field

from staticgraph.ops.registry import REGISTRY


@dataclass
class Progress:
    first: int  # seed
    done: int = 0
    seconds: float = 0
    failures: dict[str, str] = field(default_factory=dict)  # the kind, by seed
    counts: Counter = field(default_factory=Counter)

    @classmethod
    def load(cls, path, first):
        if path is None or not path.exists():
            return cls(first)
        progress = cls(**json.loads(path.read_text("utf-8")))
        if progress.first != first:
            raise SystemExit(f"{path} is of a run that began at seed {progress.first}, not {first}")
        progress.counts = Counter(progress.counts)
        return progress

    def save(self, path):
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(vars(self)), "utf-8")
        partial.replace(path)

    def headline(self):
        return f"{self.done} programs, {len(self.failures)} failures, {self.seconds:.0f} s"

    def report(self):
        counts = {name: count for name, count in sorted(self.counts.items()) if not name.startswith("op ")}
        rows = [f"{count:>14,}  {name}" for name, count in (Counter(self.failures.values()) | Counter(counts)).items()]
        unused = [name for name in sorted(REGISTRY) if f"op {name}" not in self.counts]
        return "\n".join([*rows, f"ops that no program held: {' '.join(unused)}"])
