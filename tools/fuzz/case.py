"""A script as a recorded program, and the other forms of it that must give the same results."""

import functools

import numpy as np

import staticgraph as sg
from tools.fuzz.inputs import Eager, Recorded


class Mismatch(AssertionError):
    """Its text starts with the way of running that differs, and a colon."""


class Inapplicable(Exception):
    """The script has no meaning in this variant."""


class Case:
    """A script, recorded at one choice of sizes."""

    def __init__(self, build, runs, sizes, is_dynamic=False):
        self.build, self.sizes, self.program = build, sizes, sg.Program()
        self.program.random_seed = 1
        with sg.program_guard(self.program, sg.Program()):
            self.inputs = Recorded(sizes, is_dynamic)
            self.fetches = build(self.inputs)
        self.names = [y.name for y in self.fetches]
        self.op_types = {op.type for block in self.program.blocks for op in block.ops}
        self.runs, self.distinct_runs = runs, runs if self.op_types & {"update", "random_key"} else 1
        labels = [f"fetch {i}" for i in range(len(self.fetches))] + list(self.inputs.initial)
        at_sizes = f" at {sizes}" * bool(sizes)
        self.labels = [f"{label} of run {run}{at_sizes}" for run in range(self.distinct_runs) for label in labels]

    @functools.cached_property
    def dynamic(self):
        try:
            return Case(self.build, self.runs, self.sizes, is_dynamic=True)
        except sg.Error:  # some ops need a fixed size
            return None

    def has_loop_gradient(self):
        return any(op.type == "scan" and op.role == "backward" for block in self.program.blocks for op in block.ops)

    def observe(self, executor, program=None, names=None):
        """The fetches and then the state, after each run that can differ from the one before."""
        scope, inputs, seen = sg.Scope(), self.inputs, []
        scope.update(inputs.initial)
        feeds = {name: array.copy() for name, array in inputs.feeds.items()}
        run = functools.partial(executor.run, program or self.program, fetch_list=names or self.names, scope=scope)
        if inputs.bad_feeds:
            try:
                run(feeds | inputs.bad_feeds)
                raise Mismatch(f"{executor.backend}: an index out of range raised nothing")
            except IndexError:
                pass
        for _ in range(self.distinct_runs if executor.backend == "numpy" else self.runs):
            seen.append([*run(feeds), *(scope[name] for name in inputs.initial)])
        if not have_same_bits(feeds.values(), inputs.feeds.values()):
            raise Mismatch(f"{executor.backend}: a run changed a feed")
        if not all(have_same_bits(seen[0], repeated) for repeated in seen[self.distinct_runs :]):
            raise Mismatch(f"{executor.backend}: a repeated run gave other bits")
        return [array for arrays in seen[: self.distinct_runs] for array in arrays]


def have_same_bits(arrays, others):
    return all(a.tobytes() == b.tobytes() for a, b in zip(arrays, others, strict=True))


def _rewritten(rewrite):
    def observe(case):
        program = rewrite(case)
        sg.passes.verify(program)
        return case.observe(sg.Executor("numpy"), program)

    return observe


def _eagerly(case):
    if "random_key" in case.op_types:
        raise Inapplicable
    state, seen = dict(case.inputs.initial), []
    for _ in range(case.distinct_runs):
        with np.errstate(all="ignore"):
            seen += [*(y.numpy() for y in case.build(Eager(case.sizes, state))), *state.values()]
    return seen


def _with_dynamic_dims(case):
    if case.dynamic is None:
        raise Inapplicable
    return case.dynamic.observe(sg.Executor("numpy"))


def _reloaded(case):
    if case.op_types & {"custom_vjp", "fuzz_double"}:  # which are Python code
        raise Inapplicable
    return sg.Program.from_json(case.program.to_json())


VARIANTS = {
    "eager": _eagerly,
    "dynamic": _with_dynamic_dims,
    "decomposed": _rewritten(lambda case: sg.passes.decompose(case.program)),
    "simplified": _rewritten(lambda case: sg.passes.simplify(case.program)),
    "pruned": _rewritten(lambda case: sg.passes.prune(case.program, case.fetches + case.program.all_parameters())),
    "cloned": _rewritten(lambda case: case.program.clone()),
    "rewritten": _rewritten(lambda case: sg.passes.rewrite(case.program, lambda op, inputs: None)),
    "reloaded": _rewritten(_reloaded),
}
