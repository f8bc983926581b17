"""Running a script on the reference interpreter, natively, and in other forms that must give the same results."""

import functools
import os
import weakref
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace
from unittest import mock

import numpy as np

import staticgraph as sg
from staticgraph.executor import families
from staticgraph.executor.numpy_backend import NumpyBackend
from staticgraph.ir.extents import NeedsFixedSize
from staticgraph.passes.pipeline import verify_stage
from staticgraph.passes.tuning import MatmulTuning, Tuning
from tools.fuzz import convolution
from tools.fuzz.inputs import Eager, Recorded
from tools.fuzz.rounding import Reference
from tools.fuzz.script import Settings

__all__ = ["VARIANTS", "Mismatch", "Settings", "check"]


class Mismatch(AssertionError):
    """Its text starts with the way of running that differs, and a colon."""


class _Inapplicable(Exception):
    """The script has no meaning in this variant."""


class _Case:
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
            return _Case(self.build, self.runs, self.sizes, is_dynamic=True)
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
        if not _have_same_bits(feeds.values(), inputs.feeds.values()):
            raise Mismatch(f"{executor.backend}: a run changed a feed")
        if not all(_have_same_bits(seen[0], repeated) for repeated in seen[self.distinct_runs :]):
            raise Mismatch(f"{executor.backend}: a repeated run gave other bits")
        return [array for arrays in seen[: self.distinct_runs] for array in arrays]


def _have_same_bits(arrays, others):
    return all(a.tobytes() == b.tobytes() for a, b in zip(arrays, others, strict=True))


def _rewritten(rewrite):
    def observe(case):
        program = rewrite(case)
        sg.passes.verify(program)
        return case.observe(sg.Executor("numpy"), program)

    return observe


def _eagerly(case):
    if "random_key" in case.op_types:
        raise _Inapplicable
    state, seen = dict(case.inputs.initial), []
    for _ in range(case.distinct_runs):
        with np.errstate(all="ignore"):
            seen += [*(y.numpy() for y in case.build(Eager(case.sizes, state))), *state.values()]
    return seen


def _with_nans_of(expected, got):
    """A loop's gradient carries zeros where eager mode has no gradient at all, and zero times inf is NaN."""
    is_comparable = (expected.shape, expected.dtype) == (got.shape, got.dtype)
    return np.where(expected != expected, expected, got) if is_comparable else got


def _with_zeros_of(expected, got):
    """XLA rewrites x + 0 as x, which keeps the sign of a -0."""
    is_comparable = (expected.shape, expected.dtype) == (got.shape, got.dtype)
    return np.where(expected == got, expected, got) if is_comparable else got


def _with_dynamic_dims(case):
    if case.dynamic is None:
        raise _Inapplicable
    return case.dynamic.observe(sg.Executor("numpy"))


def _reloaded(case):
    if case.inputs.has_python_op:
        raise _Inapplicable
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


@functools.cache
def _runnable(target):
    """The target, or the host on a machine that lacks it."""
    from staticgraph.executor.native.target import current_target

    with mock.patch.dict(os.environ, STATICGRAPH_TARGET=target):
        try:
            current_target()
        except sg.Error:
            return "host"
    return target


_verified = weakref.WeakKeyDictionary()


def _verify_if_changed(name, step):
    """Most passes find nothing to do in a small program."""
    if _verified.get(step) != step.version:
        verify_stage(name, step)
        _verified[step] = step.version


# Small programs then take the paths that only large ones do, at a fraction of the cost.
SPLITTING_EVERYTHING = Tuning(
    after_pass=_verify_if_changed,
    min_rematerialized_bytes=1,
    min_in_place_size=1,
    always_tiles=True,
    min_work_per_thread=1,
    min_writes_per_thread=1,
    uncached_bytes=64,
    min_reordered_size=16,
    min_blocked_size=1,
    min_chunked_size=1,
    max_chunks=3,
    min_bordered_size=1,
    min_prompt_update_bytes=1,
    min_attention_keys=2,
    min_winograd_gain=0,
    min_tiled_layer_bytes=256,
    matmul=MatmulTuning(min_share=16, max_cutting_cost=1, min_part_depth=3, min_frozen_bytes=1),
)


@contextmanager
def _watching_fallbacks(counts):
    """The executor plans for one shape if planning for open sizes raises, which would hide a fault in that."""
    with mock.patch.object(families, "logger") as logger:
        yield
    errors = [call.args[1] for call in logger.info.call_args_list]
    counts["with a size fixed"] += bool(errors)
    for error in errors:
        if not isinstance(error, NeedsFixedSize | sg.Error) or "verify: " in str(error):
            raise error


def _compiled(cases, settings, counts):
    """What the back end gives for each case. Where it can, one program with dynamic dims serves them all."""
    first, verifying = cases[0], Tuning(after_pass=_verify_if_changed)
    if settings.backend != "native":
        return [case.observe(sg.Executor(settings.backend, tuning=verifying)) for case in cases]
    dynamic = first.dynamic if first.sizes or "dynamic" in settings.variants else None
    tuning = SPLITTING_EVERYTHING if settings.splits_everything else verifying

    def observe(executor, case):
        return case.observe(executor, dynamic.program, dynamic.names) if dynamic else case.observe(executor)

    chosen = {"STATICGRAPH_TARGET": _runnable(settings.target), "STATICGRAPH_CHECK_MEMORY": "1" * settings.is_checked}
    with mock.patch.dict(os.environ, chosen), _watching_fallbacks(counts):
        executor = sg.Executor(threads=settings.threads, tuning=tuning)
        seen = [observe(executor, case) for case in cases]
        plans = [executor.plan_info((dynamic or c).program, c.inputs.feeds, (dynamic or c).names) for c in cases]
        if dynamic and len(cases) > 1:
            executor = sg.Executor(threads=settings.threads, tuning=replace(tuning, after_pass=None))
            for case, arrays in reversed(list(zip(cases, seen))):
                if not _have_same_bits(observe(executor, case), arrays):
                    raise Mismatch(f"native: the bits at {case.sizes} depend on the sizes that came before")
            counts["at several sizes"] += 1
    sites = [site for plan in plans for site in plan.kernels]
    features = {f"with {site.kind}" for site in sites} | {"on several threads" for site in sites if site.pieces > 1}
    counts.update(features | {f"on {chosen['STATICGRAPH_TARGET']}"}, kernels=len(sites))
    counts.update({f"op {op.type}" for plan in plans for block in plan.step.block.walk() for op in block.ops})
    counts["with memory checked"] += settings.is_checked
    counts["with dynamic dims"] += bool(dynamic)
    return seen


def _reference(case, kinds):
    """The interpreter keeps whole the convolutions that these kinds of kernel may have taken, to model their errors."""
    interpreter = sg.Executor("numpy")

    def claims(backend, definition, operands, attrs):
        return convolution.may_have_kernel(definition.name, operands, attrs, kinds)

    with mock.patch.object(NumpyBackend, "claims", claims):
        return Reference(lambda: case.observe(interpreter))


def _compare(way, case, reference, seen):
    if way == "eager" and case.has_loop_gradient():
        seen = [_with_nans_of(expected, got) for expected, got in zip(reference.arrays, seen, strict=True)]
    if way == "xla":
        seen = [_with_zeros_of(expected, got) for expected, got in zip(reference.arrays, seen, strict=True)]
    if difference := reference.first_difference(seen):
        raise Mismatch(f"{way}: {case.labels[difference[0]]}: {difference[1]}")


def check(build, settings):
    """Raise Mismatch if any way of running differs from the reference. Returns counts of what was compared."""
    cases = [_Case(build, settings.runs, sizes) for sizes in settings.sizes]
    counts = Counter([settings.backend, *(f"op {op_type}" for op_type in cases[0].op_types)])
    for case, seen in zip(cases, _compiled(cases, settings, counts)):
        reference = _reference(case, [name.removeprefix("with ") for name in counts])
        _compare(settings.backend, case, reference, seen)
        for way in settings.variants if case is cases[0] else ():
            with suppress(_Inapplicable):
                _compare(way, case, reference, VARIANTS[way](case))
                counts[way] += 1
        counts += reference.counts
    return counts
