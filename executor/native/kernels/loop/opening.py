"""Leaving a kernel's known sizes and strides to run time too, so that layers of every width share its code.

What is small stays in the code, where LLVM unrolls it or folds its masks.
"""

from __future__ import annotations

from staticgraph.executor.native.graph.loop_ir import Kernel, Word

MAX_UNROLLED_STEPS = 4
COSTLY = 10  # vector instructions, from which a value is kept for a later pass over its row
_MAX_ARGUMENTS = 64  # beyond which the words might not fit a call
_MIN_RAGGED = 256  # a row's masked tail is cheaper when its mask is known


def opened(kernel: Kernel, known: tuple[int, ...]) -> tuple[Kernel, tuple[int, ...]]:
    """The kernel, and the values of its words. It has some already, whose values are `known`."""
    if len(kernel.stores) + sum(value.argument >= 0 for value in kernel.values) > _MAX_ARGUMENTS:
        return kernel, known
    words: dict[int, Word] = {}

    def word(number: int) -> int:
        return words.setdefault(number, Word(len(known) + len(words)))  # type: ignore[return-value]

    def size_of(loop: int, size: int) -> int:
        step = kernel.lanes if loop == kernel.axis else 1
        least = step * (MAX_UNROLLED_STEPS if loop >= min(kernel.outer, len(kernel.sizes) - 1) else 1)
        if loop == kernel.axis and kernel.is_ragged:
            least = max(least, _MIN_RAGGED)
        if type(size) is not int or size <= least:
            return size
        return 0 if loop == len(kernel.sizes) - 1 else word(size)

    def strides_of(strides: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(
            word(stride) if type(stride) is int and abs(stride) > 1 and is_open[loop] else stride
            for loop, stride in enumerate(strides)
        )

    sizes = tuple(size_of(loop, size) for loop, size in enumerate(kernel.sizes))
    if sizes[-1] != 0:  # around a short innermost loop, the other loops' arithmetic counts
        return kernel, known
    is_open = [size == 0 or isinstance(size, Word) for size in sizes]
    is_open[kernel.axis] &= kernel.lanes == 1 or kernel.is_blocked  # LLVM makes shuffles of some known strides
    values = tuple(
        value._replace(strides=strides_of(value.strides)) if value.strides else value for value in kernel.values
    )
    stores = tuple(store._replace(strides=strides_of(store.strides)) for store in kernel.stores)
    longest_row = kernel.longest_row
    if longest_row and sizes[-1] == 0:
        longest_row = 1 << (longest_row - 1).bit_length() if any(value.cost >= COSTLY for value in values) else 0
    kernel = kernel._replace(sizes=sizes, values=values, stores=stores, longest_row=longest_row)
    return kernel._replace(word_count=len(known) + len(words)), (*known, *words)
