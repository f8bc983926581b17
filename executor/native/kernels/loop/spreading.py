"""Threads share a kernel's first loop. Where that is too short for them, parts of the second are put before it."""

from __future__ import annotations

import math

from staticgraph.executor.native.graph.loop_ir import Kernel

_MIN_RUN = 256  # elements that stay together in a part
_PARTS_PER_THREAD = 4


def _longest_share(tasks: int, threads: int) -> float:
    return -(-tasks // threads) / tasks


def spread(kernel: Kernel, threads: int, least_size: int) -> Kernel:
    sizes = kernel.sizes
    if threads == 1 or kernel.is_epilogue or kernel.outer < 2 or not all(type(size) is int for size in sizes):
        return kernel
    if math.prod(sizes) * len(kernel.values) < least_size:
        return kernel
    if any(store.indices or not store.strides[1] for store in kernel.stores):
        return kernel
    most = min(_PARTS_PER_THREAD * threads, math.prod(sizes[1:]) // _MIN_RUN)
    counts = [count for count in range(2, most + 1) if sizes[1] % count == 0]
    count = min(counts, key=lambda count: _longest_share(count, threads), default=1)
    if sizes[0] >= _PARTS_PER_THREAD * threads or _longest_share(count, threads) >= _longest_share(sizes[0], threads):
        return kernel
    each = sizes[1] // count
    first_kept = 1 if each > 1 else 2  # a second loop of one step is dropped

    def moved(strides: tuple[int, ...]) -> tuple[int, ...]:
        return (strides[1] * each, strides[0], *strides[first_kept:]) if strides else ()

    return kernel._replace(
        sizes=(count, sizes[0], *(sizes[0], each, *sizes[2:])[first_kept:]),
        outer=kernel.outer + (each > 1),
        values=tuple(value._replace(strides=moved(value.strides)) for value in kernel.values),
        stores=tuple(store._replace(strides=moved(store.strides)) for store in kernel.stores),
    )
