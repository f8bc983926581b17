"""The thresholds by which the passes and the native back end choose between ways of doing the same thing."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from staticgraph.ir.program import Program


@dataclass(frozen=True)
class MatmulTuning:
    """How a matrix product is blocked for the caches and shared between threads."""

    slice_bytes: int = 32 << 10  # of B, swept by every tile of a block of rows, in the first-level cache
    slice_depth: int = 320  # which also bounds the length of a running sum
    kept_bytes: int = 512 << 10  # of the operand that stays in the second-level cache
    shared_bytes: int = 2 << 20  # of B, packed once for many blocks of rows, in the last-level cache
    block_rows: int = 256
    epilogue_bytes: int = 64 << 10
    far_b_bytes: int = 128 << 10  # from which B is probably not in the second-level cache, and is worth prefetching
    far_c_bytes: int = 512 << 10
    page_bytes: int = 4096  # addresses this far apart compete for one set of the first-level cache
    min_share: int = 12_000  # vector multiply-adds: about two microseconds, where waking a thread costs one
    max_cutting_cost: float = 0.04  # of setting a piece aside for work stealing, as a part of the thread's share
    min_result_per_thread: int = 1024  # elements; with fewer, threads split the sum and not the result
    min_part_depth: int = 512  # the terms that each of them must have
    min_frozen_bytes: int = 256 << 10  # of a weight that no run changes, from which its Scope keeps it packed
    may_narrow: bool = False  # such a weight to bfloat16; `Executor(matmul_precision=...)` sets it
    always_swaps: bool = False  # the operands, wherever that is possible and not only where it pays


@dataclass(frozen=True)
class Tuning:
    """No field changes a result beyond its rounding. Tests lower them, to send small programs down every path.

    >>> exe = sg.Executor(tuning=Tuning(min_work_per_thread=1))
    """

    open_sizes: bool = True  # one plan for many sizes of the dynamic dims, and not one for each shape

    # The passes
    skipped_passes: tuple[str, ...] = ()  # by their names in the pipeline
    after_pass: Callable[[str, Program], object] | None = None  # sees "lower" and each later pass, with the step so far
    min_in_place_size: int = 256  # of an array that is changed in place, which keeps what reads it from being fused
    min_rematerialized_bytes: int = 1 << 20  # of a value that is computed again rather than kept for a gradient
    min_tiled_layer_bytes: int = 3 << 20  # of the widest value between two batch norms, to be tiled
    always_tiles: bool = False  # wherever that is possible and not only where it pays, with all the spare pieces

    # The native back end
    min_work_per_thread: int = 12_000  # vector instructions; with fewer, handing work over costs more than it saves
    uncached_bytes: int = 64 << 10  # from which a value kept for a much later kernel has probably left the cache
    min_prompt_update_bytes: int = 1 << 20  # of state that is updated as soon as it can be, and not at the end
    min_reordered_size: int = 1024  # of a reduction's result that is stored and then reordered, and not its terms
    min_blocked_size: int = 2048  # transposing in registers takes long code, which a smaller kernel would not repay
    min_chunked_size: int = 1 << 18  # of a long reduction that is cut into chunks for threads
    max_chunks: int = 32  # or the number of threads, if that is more
    min_writes_per_thread: int = 1 << 14  # of a scatter
    min_attention_keys: int = 512  # from which attention goes through its kernel, and stores no scores
    min_bordered_size: int = 4096  # of a padded array whose borders alone are zeroed
    winograd: bool = field(default_factory=lambda: os.environ.get("STATICGRAPH_WINOGRAD") != "0")
    min_winograd_gain: float = 1.25  # the cost of the plain product, over that of Winograd's products and transforms
    matmul: MatmulTuning = MatmulTuning()
