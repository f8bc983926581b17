"""A random program as Python statements, so that what fails can be shrunk, read and run again."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple


class Value(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str

    def __str__(self):
        return self.name

    @property
    def ndim(self):
        return len(self.shape)


class Settings(NamedTuple):
    target: str = "host"
    threads: int = 1
    is_checked: bool = False  # whether native code has its memory accesses checked
    splits_everything: bool = False  # whether it uses threads and tiles even for too little work
    variants: tuple[str, ...] = ()
    runs: int = 2
    backend: str = "native"
    sizes: tuple[dict[str, int], ...] = ({},)  # of the script's dynamic dims, in the order that they are run


@dataclass(frozen=True)
class Body:
    """A branch or a loop body. `result` is an expression."""

    name: str
    parameters: tuple[Value, ...]
    statements: tuple["Statement", ...]
    result: str


@dataclass(frozen=True)
class Statement:
    """With `is_list`, the expression gives a list with one entry per target."""

    targets: tuple[Value, ...]
    expression: str
    bodies: tuple[Body, ...] = ()
    is_list: bool = False

    @property
    def is_update(self):
        return self.expression.startswith("inputs.update")

    def lines(self):
        for body in self.bodies:
            yield f"def {body.name}({listed(body.parameters)}):"
            yield from (f"    {line}" for statement in body.statements for line in statement.lines())
            yield f"    return {body.result}"
        targets = f"[{listed(self.targets)}]" if self.is_list else self.targets[0]
        yield f"{targets} = {self.expression}"


@dataclass(frozen=True)
class Script:
    statements: tuple[Statement, ...]
    fetches: tuple[Value, ...]
    settings: Settings

    def function_text(self):
        lines = [line for statement in self.statements for line in statement.lines()]
        return "\n    ".join(["def build(inputs):", *lines, f"return [{listed(self.fetches)}]"])

    def function(self):
        names = {}
        exec(f"{_IMPORTS}\n{self.function_text()}", names)
        return names["build"]

    def __str__(self):
        """A file that fails in the same way, with the repository's root on PYTHONPATH."""
        header = f"{_IMPORTS}\nfrom tools.fuzz.compare import Settings, check"
        return f"{header}\n\n\n{self.function_text()}\n\n\ncheck(build, {self.settings})\n"

    def on(self, backend):
        return replace(self, settings=self.settings._replace(backend=backend))

    def without_dead_code(self):
        return replace(self, statements=_live(self.statements, {value.name for value in self.fetches}))


_IMPORTS = "import numpy as np\nimport staticgraph as sg\nfrom staticgraph.ops import collective, updates"


def listed(items):
    return ", ".join(map(str, items))


def names_in(expression):
    return re.findall(r"\bv\d+\b", expression)


def _live(statements, needed):
    kept = []
    for statement in reversed(statements):
        if statement.is_update or any(target.name in needed for target in statement.targets):
            needed.update(names_in(statement.expression), *(names_in(body.result) for body in statement.bodies))
            bodies = tuple(replace(body, statements=_live(body.statements, needed)) for body in statement.bodies)
            kept.append(replace(statement, bodies=bodies))
    return tuple(kept[::-1])
