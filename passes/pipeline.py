"""The executor's passes, by name and in order. A back end says which of them it wants."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from staticgraph.autodiff.recompute import BARRIER
from staticgraph.errors import Error, UnknownNameError, suggest
from staticgraph.ir.dims import Atom, Shape
from staticgraph.ir.graph import Variable
from staticgraph.ir.program import Program
from staticgraph.ops.verification import verify_block
from staticgraph.passes.lower.complex_pairs import interleave, split_complex
from staticgraph.passes.lower.fourier import factor_transforms
from staticgraph.passes.lower.legalization import legalize
from staticgraph.passes.lower.long_sums import widen_long_sums
from staticgraph.passes.lower.lowering import Lowering
from staticgraph.passes.lower.selection import Selection
from staticgraph.passes.lower.step import Options, Step
from staticgraph.passes.optimize.broadcasts import delay_broadcasts
from staticgraph.passes.optimize.dead_code import eliminate_dead_code
from staticgraph.passes.optimize.in_place import accumulate_in_place
from staticgraph.passes.optimize.loops import hoist_product_sums
from staticgraph.passes.optimize.memory_order import sink_transposes
from staticgraph.passes.optimize.padding import share_padding
from staticgraph.passes.optimize.products import absorb_transposes
from staticgraph.passes.optimize.pruned_transforms import prune_transforms
from staticgraph.passes.optimize.reads_first import read_before_writing
from staticgraph.passes.optimize.redundancy import fold_constants, hoist_invariants, share_subexpressions
from staticgraph.passes.optimize.rematerialization import rematerialize
from staticgraph.passes.optimize.strength import FASTER
from staticgraph.passes.rewriter.in_place import rewrite_in_place
from staticgraph.passes.rewriter.recorders import Wrapper, applying
from staticgraph.passes.tiling.layers import tile_layers
from staticgraph.passes.tiling.rows import tile_rows


class Pass(NamedTuple):
    """It has a `wrapper`, to see each op as lowering records it, or it is `run` on the whole step afterwards."""

    name: str
    wrapper: Callable[[Options], Wrapper] | None = None
    run: Callable[[Step], None] | None = None
    is_required: bool = False  # a back end that wants it cannot do without it
    is_last: bool = False  # it waits for `finish`, so that check_nan can add its checks first


def _remove_barriers(step: Step) -> None:
    """They only kept recomputed values from being shared, which is over by now."""
    rewrite_in_place(step.block, lambda op, inputs: inputs[0] if op.definition is BARRIER else None)


PIPELINE = (
    Pass("cse", lambda options: share_subexpressions),
    Pass("complex_pairs", lambda options: split_complex, run=interleave, is_required=True),
    Pass("fft_lengths", lambda options: factor_transforms, is_required=True),
    Pass("lazy_broadcasts", lambda options: delay_broadcasts),
    Pass("legalize", lambda options: legalize, is_required=True),
    Pass("memory_order", lambda options: sink_transposes),
    Pass("algebra", lambda options: applying(FASTER)),
    Pass("constant_folding", lambda options: fold_constants),
    Pass("licm", lambda options: hoist_invariants),
    Pass("remove_barriers", run=_remove_barriers),
    Pass("dce", run=lambda step: eliminate_dead_code(step.block)),
    Pass("pruned_transforms", run=lambda step: prune_transforms(step.block)),
    Pass("loop_products", run=lambda step: hoist_product_sums(step.block)),
    Pass("absorb_transposes", run=lambda step: absorb_transposes(step.block)),
    Pass("shared_padding", run=lambda step: share_padding(step.block)),
    Pass("accumulate_in_place", run=lambda step: accumulate_in_place(step.block, step.options.tuning)),
    Pass("long_sums", run=lambda step: widen_long_sums(step.block), is_required=True),
    Pass("reads_first", run=lambda step: read_before_writing(step.block)),
    Pass("row_tiling", run=tile_rows, is_last=True),
    Pass("rematerialization", run=lambda step: rematerialize(step.block, step.options.tuning), is_last=True),
    Pass("layer_tiling", run=tile_layers, is_last=True),
)
PASS_NAMES = tuple(each.name for each in PIPELINE)


def _chosen(options: Options) -> list[Pass]:
    skipped = options.tuning.skipped_passes
    for name in skipped:
        if name not in PASS_NAMES:
            raise UnknownNameError(f"there is no pass {name!r}{suggest(name, PASS_NAMES)}")
    return [each for each in PIPELINE if each.name in options.passes and (each.is_required or each.name not in skipped)]


def lower(selection: Selection, shapes: Mapping[Variable, Shape], sizes: Mapping[Atom, int], options: Options) -> Step:
    """`shapes` has the shape of each feed that is read, and `sizes` the value of each symbol."""
    passes = _chosen(options)
    wrappers = [each.wrapper(options) for each in passes if each.wrapper is not None]
    step = Lowering(selection, sizes, options, wrappers).lower(shapes)
    _observe("lower", step)
    _run(step, [each for each in passes if not each.is_last])
    return step


def finish(step: Step) -> None:
    """Run the last passes, just before the step is compiled."""
    _run(step, [each for each in _chosen(step.options) if each.is_last])


def _run(step: Step, passes: list[Pass]) -> None:
    for each in passes:
        if each.run is not None:
            each.run(step)
            _observe(each.name, step)


def _observe(name: str, step: Step) -> None:
    if step.options.tuning.after_pass is not None:
        step.options.tuning.after_pass(name, step.program)


def verify_stage(name: str, program: Program) -> None:
    """For `Tuning.after_pass`: raise if the pass has left the step malformed."""
    try:
        verify_block(program.global_block(), set(program.declared()))
    except Error as error:
        error.add_note(f"after the pass {name!r}")
        raise
