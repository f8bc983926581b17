"""Kernel time of the generated matrix product against the OpenBLAS inside NumPy, as a Markdown table.

    python -m tools.bench.matmul [--threads 2] [--sizes 64 100x200x300 ...]

Both sides repeat inside native code, so no call overhead counts, and they take turns, so both see the same
machine. A ratio is OpenBLAS's best time over ours: above 1, staticgraph is faster.
"""

import argparse
import ctypes
import itertools
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# OpenBLAS's idle threads would otherwise spin through our turn. 2**21 cycles still spans the gaps in its own.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "21")

import numpy as np

from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.codegen.llvm import F32, F64, I32, I64, PTR, VOID, Function
from staticgraph.executor.native.kernels.matmul import Product, plan_product
from staticgraph.executor.native.target import current_target

SIZES = [
    *("8", "16", "23", "32", "64", "100", "128", "200", "256", "512", "1000", "2048"),
    *("8x1024x1024", "1024x8x1024", "1024x1024x8", "256x16x16x16", "48x64x32x64", "8x256x256x256"),
]
LAYOUTS = ["NN", "NT", "TN", "TT"]
ROW_MAJOR, PLAIN, TRANSPOSED = 101, 111, 112


class OpenBlas:
    """The library that NumPy's wheels carry."""

    def __init__(self, threads):
        numpy = Path(np.__file__).parent
        found = [*numpy.parent.glob("numpy.libs/*openblas64*"), *numpy.glob(".dylibs/*openblas64*")]
        if not found:
            raise SystemExit("this NumPy does not carry OpenBLAS; install its wheel from PyPI")
        self.library = ctypes.CDLL(str(found[0]))
        self.library.scipy_openblas_set_num_threads64_(threads)

    def gemm(self, dtype):
        name = f"scipy_cblas_{'s' if dtype == 'float32' else 'd'}gemm64_"
        return ctypes.cast(getattr(self.library, name), ctypes.c_void_p).value


def generate_gemm_loop(target, dtype):
    fn = Function(target, VOID, [PTR, I64])
    words, repeats = fn.parameters
    element = F32 if dtype == "float32" else F64
    gemm, a, b, c = (fn.word(words, index, PTR) for index in range(4))
    a_form, b_form, batch, m, k, n, a_stride, b_stride = (fn.word(words, index) for index in range(4, 12))
    with fn.loop(0, repeats), fn.loop(0, batch) as entry:
        forms = (fn.const(I32, ROW_MAJOR), a_form.to(I32), b_form.to(I32))
        inputs = (a.offset(element, entry * m * k), a_stride, b.offset(element, entry * k * n), b_stride)
        output = (fn.const(element, 0), c.offset(element, entry * m * n), n)
        fn.call(gemm, VOID, *forms, m, n, k, fn.const(element, 1), *inputs, *output)
    return fn


def generate_task_loop(target):
    fn = Function(target, VOID, [PTR, I64])
    words, repeats = fn.parameters
    kernel, args, scratch = (fn.word(words, index, PTR) for index in range(3))
    begin, end = fn.word(words, 3), fn.word(words, 4)
    with fn.loop(0, repeats):
        fn.call(kernel, I32, args, begin, end, scratch)
    return fn


def native_loop(code, words, keep=None):
    """A function of the number of repeats."""
    array = np.array(words, np.int64)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code.address)
    return lambda repeats, keep=(code, keep): function(array.ctypes.data, repeats)


def aligned(count, dtype):
    size = count * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype)


def routine_loop(routine, words, pool):
    """Each share repeats on a thread of its own."""
    args = np.array([routine.descriptor.address, *words], np.int64)
    code, loops = jit.load(generate_task_loop, current_target()), []
    for begin, end in itertools.pairwise([0, *itertools.accumulate(map(sum, routine.shares))]):
        scratch = aligned(routine.scratch_bytes + 1, np.uint8)
        task_words = [routine.code.address, args.ctypes.data, scratch.ctypes.data, begin, end]
        loops.append(native_loop(code, task_words, (routine, args, scratch)))

    def run(repeats):
        others = [pool.submit(loop, repeats) for loop in loops[1:]]
        loops[0](repeats)
        for other in others:
            other.result()

    return run


def best_time(loop, burst, budget):
    """The least seconds per repeat, over bursts of about `burst` seconds."""
    repeats, best, deadline = 1, float("inf"), time.perf_counter() + budget
    while True:
        started = time.perf_counter()
        loop(repeats)
        now = time.perf_counter()
        best = min(best, (now - started) / repeats)
        repeats = max(1, int(burst / best))
        if now > deadline:
            return best


def contenders(size, dtype, layout, blas, threads, pool):
    """(our loop, OpenBLAS's loop, floating-point operations), once both are seen to agree."""
    sides = [int(side) for side in size.split("x")]
    batch, m, k, n = [1, *sides * 3] if len(sides) == 1 else [1, *sides][-4:]
    a, b, ours, theirs = (aligned(batch * count, dtype) for count in (m * k, k * n, m * n, m * n))
    for array in (a, b):
        array[:] = np.resize(np.random.default_rng(0).standard_normal(1009), array.size)
    a_row, a_term = (k, 1) if layout[0] == "N" else (1, m)
    b_term, b_column = (n, 1) if layout[1] == "N" else (1, k)
    product = Product(dtype, ((batch, m * k, k * n, m * n),), (m, a_row, n), (n, b_column), ((k, a_term, b_term),))
    routine = plan_product(product, current_target(), threads)
    our_loop = routine_loop(routine, [array.ctypes.data for array in (a, b, ours)], pool)
    forms = [PLAIN if letter == "N" else TRANSPOSED for letter in layout]
    words = [blas.gemm(dtype), *(array.ctypes.data for array in (a, b, theirs)), *forms, batch, m, k, n]
    code = jit.load(generate_gemm_loop, current_target(), dtype)
    their_loop = native_loop(code, [*words, a_row * a_term, b_term * b_column], (a, b, ours, theirs))
    our_loop(1)
    their_loop(1)
    if not np.abs(ours - theirs).max() < 100 * k * np.finfo(dtype).eps:
        raise SystemExit(f"the results differ for {size} {dtype} {layout}")
    return our_loop, their_loop, 2 * batch * m * k * n


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--sizes", nargs="+", default=SIZES, help="SIDE, MxKxN or BATCHxMxKxN")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float64"], choices=["float32", "float64"])
    parser.add_argument("--layouts", nargs="+", default=LAYOUTS, choices=LAYOUTS)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes")
    options = parser.parse_args()
    blas, pool, ratios = OpenBlas(options.threads), ThreadPoolExecutor(options.threads), {}
    burst = 2e-4 if options.threads == 1 else 4e-3  # long enough to hide the start of Python's threads

    print(f"GFLOP/s (and ratio to OpenBLAS) on {options.threads} thread(s). T marks a transposed operand.\n")
    print(f"| size | dtype | {' | '.join(options.layouts)} |\n{'|---' * (2 + len(options.layouts))}|")
    for size in options.sizes:
        for dtype in options.dtypes:
            cells = []
            for layout in options.layouts:
                *loops, operations = contenders(size, dtype, layout, blas, options.threads, pool)
                rounds = [[best_time(loop, burst, 0.015) for loop in loops] for _ in range(options.rounds)]
                ours, theirs = np.min(rounds, axis=0)
                ratios[f"{size} {dtype} {layout}"] = theirs / ours
                cells.append(f"{operations / ours / 1e9:.0f} ({theirs / ours:.2f})")
            print(f"| {size} | {dtype} | {' | '.join(cells)} |", flush=True)
    worst, mean = min(ratios, key=ratios.get), statistics.geometric_mean(ratios.values())
    print(f"\nWorst ratio: {ratios[worst]:.2f} ({worst}). Geometric mean: {mean:.2f}.")


if __name__ == "__main__":
    main()
