"""Check `to_static` on ordinary Python that changes between calls: python -m tools.fuzz.python --count 2000

A seed gives a module with some state, helpers that read it in roundabout ways, a `step` that uses and changes it, and
a series of changes and calls. Two copies of the module go through the series, one eagerly and one converted. After
each call the results and the states must be equal, unless the converted call raised one of our errors.
"""

import linecache
import random
import sys
import types
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

import staticgraph as sg
from tools.fuzz.case import Mismatch
from tools.fuzz.seeds import outcome_of, parser_for, run_seeds

_HEADER = """\
import collections, contextlib, dataclasses, functools, operator, types
import numpy as np
import staticgraph as sg

class Base:
    shared = 1
class Config(Base):
    def __init__(self, k): self.k, self.inner, self.items = k, types.SimpleNamespace(k=k + 1), [k, k + 2]
class Slotted:
    __slots__ = ("k",)
@dataclasses.dataclass
class Fields:
    k: int = 2
def make_cell(k=3):
    def get(): return k
    def put(new):
        nonlocal k
        k = new
    return get, put

a, b, slotted, fields, module = Config(1), Config(2), Slotted(), Fields(), types.ModuleType("settings")
table, queue, grid, (get, put) = {"k": 1, "row": [2, 3]}, collections.deque([1, 2]), np.arange(3), make_cell()
slotted.k, module.k, number, view, a.last = 4, 2, 1, grid[1:], None
"""
# Each can be read and assigned.
_PLACES = [
    "a.k", "b.k", "a.inner.k", "b.inner.k", "a.items[0]", "b.items[-1]", "Base.shared", "slotted.k", "fields.k",
    "module.k", "table['k']", "table['row'][1]", "queue[0]", "grid[1]", "number",
]  # fmt: skip
_OTHER_READS = [
    "a.shared", "type(b).shared", "getattr(a, 'k')", "vars(b)['k']", "operator.attrgetter('inner.k')(a)", "get()",
    "sum(a.items)", "len(b.items)", "max(queue)", "table.get('extra', 0)", "len(table)", "int(view.sum())",
    "dataclasses.asdict(fields)['k']", "hasattr(b, 'extra')", "sum(c.k for c in (a, b))", "(a.inner is b.inner)",
]  # fmt: skip
_RESHAPINGS = [
    "a, b = b, a", "b.inner = a.inner", "a.items = b.items", "table['row'] = a.items", "a = Config({n})", "put({n})",
    "b.items.append({n})", "queue.rotate()", "table['extra'] = {n}", "table.pop('extra', None)", "b.extra = 1",
    "a.shared = {n}", "Config.shared = {n}", "view[0] = {n}", "table = {{'k': {n}, 'row': [1, {n}]}}",
    "a.inner = types.SimpleNamespace(k={n})", "b.items = list(b.items)",
]  # fmt: skip
# A way for Python to reach code: a definition with a body, the expression that runs it, and what can be replaced.
_HELPERS = [
    ("def {h}(): return {e}", "{h}()", "{h} = lambda: {e}"),
    ("{h} = functools.partial(lambda k: k + {e}, 1)", "{h}()", "{h} = lambda: {e}"),
    ("def {h}():\n    yield {e}", "next({h}())", "{h} = lambda: iter([{e}])"),
    ("{h} = eval({quoted})", "{h}()", "{h}.__code__ = (lambda: {e}).__code__"),
    ("{h} = lambda k: abs(k - {e})", "min(range(5), key={h})", "{h} = lambda k: abs(k - {e})"),
    ("class {H}:\n    def f(self): return {e}\n{h} = {H}()", "{h}.f()", "{h}.f = lambda: {e}"),
    ("class {H}:\n    def f(self): return {e}\n{h} = {H}()", "{h}.f()", "{H}.f = lambda self: {e}"),
    ("class {H}:\n    @property\n    def p(self): return {e}\n{h} = {H}()", "{h}.p", "{H}.p = property(lambda _: {e})"),
    ("class {H}:\n    def __init__(self): self.v = {e}", "{H}().v", "{H}.__init__ = lambda s: setattr(s, 'v', {e})"),
    ("class {H}:\n    def __bool__(self): return bool({e} % 2)\n{h} = {H}()", "(3 if {h} else 1)", "{h} = {e} % 2"),
    ("class {H}:\n    def __add__(self, _): return {e}\n{h} = {H}()", "({h} + 1)", "{H}.__add__ = lambda s, k: {e}"),
    ("class {H}:\n    def __getattr__(self, _): return {e}\n{h} = {H}()", "{h}.anything", "{h}.anything = {e}"),
    ("class {H}(dict):\n    def __missing__(self, _): return {e}\n{h} = {H}()", "{h}['k']", "{h}['k'] = {e}"),
    (
        "class {H}(sg.nn.Layer):\n    def forward(self, k): return k + {e}\n{h} = sg.nn.Sequential({H}())",
        "{h}(1)",
        "{h}[0].forward = lambda k: {e}",
    ),
]  # fmt: skip
_STATE = "[" + ", ".join([*_PLACES, "a.items", "b.items", "list(queue)", "get()", "getattr(a, 'last', None)"]) + "]"


class Script(NamedTuple):
    module: str
    series: tuple[str | tuple[float, ...], ...]  # a change, or the elements of a call's argument
    is_dynamic: bool  # whether the argument's length is

    def __str__(self):
        """A file that fails in the same way, with the repository's root on PYTHONPATH."""
        imports = "from tools.fuzz.python import Script, check"
        return f'{imports}\n\nMODULE = r"""{self.module}"""\ncheck(Script(MODULE, {self.series}, {self.is_dynamic}))\n'


class _Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.places = self.random.sample(_PLACES, 4)  # few, so that reads and writes meet
        self.reads = [*self.places, *self.random.sample(_OTHER_READS, 3)]
        self.definitions, self.replacements = [], []

    def expression(self):
        terms = [self.random.choice(self.reads) for _ in range(self.random.randint(1, 2))]
        return f"(int({self.random.choice([' + ', ' * ']).join(terms)}) % 5)"

    def add_helper(self, number):
        definition, use, replacement = self.random.choice(_HELPERS)
        names, body = {"h": f"h{number}", "H": f"H{number}"}, self.expression()
        self.definitions.append(definition.format(e=body, quoted=repr(f"lambda: {body}"), **names))
        self.replacements.append(replacement.format(e=self.expression(), **names))
        self.reads += [use.format(**names)] * 3

    def number(self):
        """One that only a run may know."""
        n, other = self.random.choice(["n", "len(x)"]), self.expression()
        forms = ["{n} + {e}", "({n} - {e}) // 2", "({e} - {n}) % 3", "min({n}, {e})", "abs({n} - {e})", "({n} == {e})",
                 "({n} in (1, {e}))", "round({n} / 2)", "int(8 * 2 ** -({n} % 3))", "({n} or {e})"]  # fmt: skip
        return self.random.choice(forms).format(n=n, e=other)

    def statement(self, depth):
        place, e, roll = self.random.choice(self.places), self.expression(), self.random.random()
        if roll < 0.25 and depth < 2:
            head = self.random.choice(
                [
                    f"if {e} > 1:",
                    f"for _ in range({e} % 3):",
                    f"if y.sum() > {e}:",
                    "if n % 2:",
                    "for _ in range(n % 3):",
                ]
            )
            lines = [head, *self.block(depth + 1)]
            return lines + (["else:", *self.block(depth + 1)] if head[0] == "i" and roll < 0.1 else [])
        if roll < (0.45 if depth == 0 else 0.3):
            return self.random.choice([
                [f"{place} = {e}"], [f"{place} = {e}"], [f"{place} += 1", f"y = y + {place} % 5"], [f"put({e})"],
                ["a.last = y * 2"], ["b.items.append(1)", "y = y * len(b.items)"], ["queue.rotate()"],
                ["b.inner = a.inner"], [f"a.items = [{e}, 1]"], ["old, a.items = a.items, [1, 2]", "y = y + old[0]"],
            ])  # fmt: skip
        forms = [f"y = y + {e}", f"y = y * ({e} + 1) / 2", f"n = {self.number()}", f"own['k'] += {e}", f"made.k = {e}"]
        return [self.random.choice(forms)]

    def block(self, depth):
        count = self.random.randint(1, 2) if depth else self.random.randint(2, 6)
        return [f"    {line}" for _ in range(count) for line in self.statement(depth)]

    def change(self):
        roll, n = self.random.random(), self.random.randrange(5)
        if roll < 0.6:
            return f"{self.random.choice(self.places)} = {n}"
        return self.random.choice(_RESHAPINGS).format(n=n) if roll < 0.85 else self.random.choice(self.replacements)

    def script(self):
        for number in range(self.random.randint(1, 4)):
            self.add_helper(number)
        start = ["def step(x):", "    global number", "    y, n, own, made = x, 1, {'k': 0}, Config(0)"]
        lines = [_HEADER, *self.definitions, *start, *self.block(0), "    return y + n + own['k'] * made.k\n"]
        is_dynamic, series = self.random.random() < 0.5, []
        for _ in range(8):
            series.append(
                tuple(self.random.choices([-2.0, 0.5, 3.0], k=self.random.randint(1, 3) if is_dynamic else 2))
            )
            series += [self.change() for _ in range(self.random.randint(0, 2))]
        return Script("\n".join(lines), tuple(series), is_dynamic)


def generate(seed):
    return _Generator(seed).script()


def _load(text):
    filename = f"<script {hash(text)}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    module = types.ModuleType("script")
    exec(compile(text, filename, "exec"), vars(module))
    return vars(module)


def _plain(item):
    return list(map(_plain, item)) if isinstance(item, list) else item.tolist() if hasattr(item, "tolist") else item


def check(script):
    """Raise Mismatch if the two copies differ. Returns counts of the calls, the traces and a refusal."""
    eager, converted = _load(script.module), _load(script.module)
    spec = [sg.InputSpec([None], "float64")] if script.is_dynamic else None
    steps, counts = (eager["step"], sg.to_static(converted["step"], spec, backend="numpy")), Counter()
    for position, action in enumerate(script.series):
        if isinstance(action, str):
            for space in (eager, converted):
                exec(action, space)
            continue
        expected = [steps[0](sg.to_tensor(np.array(action))), eval(_STATE, eager)]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*8th time")
                got = [steps[1](sg.to_tensor(np.array(action))), eval(_STATE, converted)]
        except sg.Error:
            counts["scripts that ended in a refusal"] += 1
            break
        if _plain(got) != _plain(expected):
            raise Mismatch(f"to_static: at {position} in the series, expected {_plain(expected)}, got {_plain(got)}")
        counts["calls compared"] += 1
    return counts + Counter({"calls that used a program again": steps[1].cache_info().hits})


def _fails(script):
    try:
        check(script)
    except Exception as error:
        return isinstance(error, Mismatch)
    return False


def shrink(script):
    """Drop each action of the series, and each line of the step, that the mismatch does not need."""
    for i in reversed(range(len(script.series))):
        shorter = script._replace(series=script.series[:i] + script.series[i + 1 :])
        script = shorter if _fails(shorter) else script
    for i in reversed(range(_HEADER.count("\n"), script.module.count("\n"))):
        lines = script.module.splitlines(keepends=True)
        shorter = script._replace(module="".join(lines[:i] + lines[i + 1 :]))
        script = shorter if _fails(shorter) else script
    return script


def main():
    parser = parser_for("tools.fuzz.python", __doc__, count=1000)
    parser.add_argument("--out", type=Path, default=Path("fuzz-failures"), help="the folder for failing scripts")
    options = parser.parse_args()

    def keep(seed, outcome):
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / f"python_{seed}.py").write_text(str(shrink(generate(seed))), "utf-8")

    return bool(run_seeds(options, lambda seed: outcome_of(lambda: check(generate(seed))), keep).failures)


if __name__ == "__main__":
    sys.exit(main())
