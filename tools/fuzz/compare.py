"""Running a script on a back end and in its other forms, and comparing each with the reference interpreter."""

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
from tools.fuzz.case import VARIANTS, Case, Inapplicable, Mismatch, have_same_bits
from tools.fuzz.rounding import Reference
from tools.fuzz.script import Settings

__all__ = ["Mismatch", "Settings", "check"]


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


def _dynamic_form(case, settings):
    return case.dynamic if case.sizes or "dynamic" in settings.variants else None


def _compiled(cases, settings, counts):
    """What the back end gives for each case. Where it can, one program with dynamic dims serves them all."""
    first, verifying = cases[0], Tuning(after_pass=_verify_if_changed)
    if settings.backend != "native":
        return [case.observe(sg.Executor(settings.backend, tuning=verifying)) for case in cases]
    dynamic = _dynamic_form(first, settings)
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
                if not have_same_bits(observe(executor, case), arrays):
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


def _with_nans_of(expected, got):
    """A loop's gradient carries zeros where eager mode has no gradient at all, and zero times inf is NaN."""
    is_comparable = (expected.shape, expected.dtype) == (got.shape, got.dtype)
    return np.where(expected != expected, expected, got) if is_comparable else got


def _with_zeros_of(expected, got):
    """XLA rewrites x + 0 as x, which keeps the sign of a -0."""
    is_comparable = (expected.shape, expected.dtype) == (got.shape, got.dtype)
    return np.where(expected == got, expected, got) if is_comparable else got


def _compare(way, case, reference, seen):
    if way == "eager" and case.has_loop_gradient():
        seen = [_with_nans_of(expected, got) for expected, got in zip(reference.arrays, seen, strict=True)]
    if way == "xla":
        seen = [_with_zeros_of(expected, got) for expected, got in zip(reference.arrays, seen, strict=True)]
    if difference := reference.first_difference(seen):
        raise Mismatch(f"{way}: {case.labels[difference[0]]}: {difference[1]}")


def check(build, settings):
    """Raise Mismatch if any way of running differs from the reference. Returns counts of what was compared."""
    cases = [Case(build, settings.runs, sizes) for sizes in settings.sizes]
    variants = settings.variants
    if cases[0].inputs.has_jacobian and _dynamic_form(cases[0], settings):
        # At fixed sizes a Jacobian leaves out products with 0, which may be -0.0 or NaN. So it is another program.
        cases, variants = [case.dynamic for case in cases], [way for way in variants if way not in ("eager", "dynamic")]
    counts = Counter([settings.backend, *(f"op {op_type}" for op_type in cases[0].op_types)])
    for case, seen in zip(cases, _compiled(cases, settings, counts)):
        reference = _reference(case, [name.removeprefix("with ") for name in counts])
        _compare(settings.backend, case, reference, seen)
        for way in variants if case is cases[0] else ():
            with suppress(Inapplicable):
                _compare(way, case, reference, VARIANTS[way](case))
                counts[way] += 1
        counts += reference.counts
    return counts
