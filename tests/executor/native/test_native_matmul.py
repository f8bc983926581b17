"""Generated matrix products against NumPy, with operands that end at pages no one may touch."""

import ctypes
import math
import mmap
import os

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import staticgraph as sg
from staticgraph.errors import InvalidValueError
from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.kernels.matmul import (
    Product,
    microkernel,
    packing,
    plan_packing,
    plan_product,
    shapes,
    steps,
)
from staticgraph.executor.native.kernels.matmul.form import Form
from staticgraph.executor.native.target import AARCH64, current_target
from staticgraph.executor.system import SYSTEM
from staticgraph.passes.tiling.shares import piece_count
from staticgraph.passes.tuning import MatmulTuning

WORD, POINTER = ctypes.c_int64, ctypes.c_void_p
KERNEL = ctypes.CFUNCTYPE(ctypes.c_int32, POINTER, WORD, WORD, POINTER)
EPILOGUE = ctypes.CFUNCTYPE(None, POINTER, POINTER, WORD, WORD, WORD, WORD, WORD)
USUAL, ALWAYS_SWAPPING = MatmulTuning(), MatmulTuning(always_swaps=True)


@pytest.fixture(params=["host", "avx2", "sse2", "wide"])
def target(request, monkeypatch):
    if request.param == "wide":  # planned as for AVX-512; LLVM splits the vectors if the processor's are shorter
        return current_target()._replace(vector_bytes=64, vector_registers=32)
    monkeypatch.setenv("STATICGRAPH_TARGET", request.param)
    try:
        return current_target()
    except InvalidValueError:
        pytest.skip(f"this machine cannot run {request.param}")


def forbid_page(address):
    page = (POINTER(address), ctypes.c_size_t(mmap.PAGESIZE))
    if os.name == "nt":
        assert SYSTEM.library.VirtualProtect(*page, 1, ctypes.byref(ctypes.c_uint32()))  # PAGE_NOACCESS
    else:
        assert SYSTEM.library.mprotect(*page, 0) == 0


def guarded(count, dtype, at_end=True):
    """An array that touches an unreadable page at one end."""
    size, page = count * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inside = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for offset in (0, page + inside):
        forbid_page(memory.ctypes.data + offset)
    start = page + (inside - size if at_end else 0)
    return memory[start : start + size].view(dtype)


def operand(rng, dtype, axes):
    """Storage full of small integers, whose sums are exact, and its view along (size, stride) axes."""
    low = sum((size - 1) * min(stride, 0) for size, stride in axes)
    high = sum((size - 1) * max(stride, 0) for size, stride in axes)
    storage = guarded(high - low + 1, dtype, at_end=rng.random() < 0.75)
    storage[:] = rng.integers(-4, 5, storage.size, np.int8)
    return storage, as_strided(storage[-low:], [size for size, _ in axes], [s * storage.itemsize for _, s in axes])


def run(routine, *words):
    scratch = guarded(-(-routine.scratch_bytes // 64) * 64 + 64, np.uint8)[64:]
    args = guarded(1 + len(words), np.int64)
    args[:] = [routine.descriptor.address, *words]
    for task in reversed(range(piece_count(routine.shares))):
        scratch[:] = 255
        assert KERNEL(routine.code.address)(args.ctypes.data, task, task + 1, scratch.ctypes.data) == 0


def check(rng, product, target, threads=1, tuning=USUAL):
    batch, (m, a_row, c_row), (n, b_column), k = product[1:5]
    _, a = operand(rng, product.dtype, [*((x[0], x[1]) for x in batch), (m, a_row), *((x[0], x[1]) for x in k)])
    _, b = operand(rng, product.dtype, [*((x[0], x[2]) for x in (*batch, *k)), (n, b_column)])
    storage, c = operand(rng, product.dtype, [*((x[0], x[3]) for x in batch), (m, c_row), (n, 1)])
    sizes = c.shape[:-2]
    expected = a.reshape(*sizes, m, -1) @ b.reshape(*sizes, -1, n) + (c if product.accumulate else 0)
    if not product.accumulate:
        c[...] = np.nan
    before = storage.copy()

    b_address = b.ctypes.data
    if product.packed:
        packer = plan_packing(product._replace(m=(1, 0, 0), epilogue=False), target, 3, tuning)
        product = product._replace(packed=packer is not None)
        if packer:
            buffer = guarded(packer[1], np.uint8)
            run(packer[0], b_address, buffer.ctypes.data)
            b_address = buffer.ctypes.data

    routine = plan_product(product, target, threads, tuning)
    assert 1 <= len(routine.shares) <= threads
    if product.epilogue:
        result, calls = np.zeros((math.prod(sizes) * m, n), product.dtype), []

        @EPILOGUE
        def collect(own, block, stride, top, bottom, left, right):
            calls.append((WORD.from_address(own).value, left, right))
            raw = ctypes.string_at(block, ((bottom - top - 1) * stride + right - left) * a.itemsize)
            shape, strides = (bottom - top, right - left), (stride * a.itemsize, a.itemsize)
            result[top:bottom, left:right] += as_strided(np.frombuffer(raw, a.dtype), shape, strides)

        run(routine, a.ctypes.data, b_address, ctypes.cast(collect, POINTER).value, 1234)
        lanes = target.lanes(a.itemsize)
        assert all(
            own == 1234 and left % lanes == 0 and (right == n or right % lanes == 0) for own, left, right in calls
        )
        assert np.array_equal(result.reshape(expected.shape), expected), product
    else:
        run(routine, a.ctypes.data, b_address, c.ctypes.data)
        assert np.array_equal(c, expected), product
        c[...] = as_strided(before, c.shape, c.strides)
        assert np.array_equal(storage, before, equal_nan=True), product


def random_strides(rng, sizes, wild):
    """Dense in some order of the axes, with gaps; if wild, also reversed, broadcast or overlapping."""
    order = list(reversed(range(len(sizes))))
    if wild and rng.random() < 0.5:
        order = rng.permutation(order)
    strides, stride = [0] * len(sizes), 1
    for axis in order:
        strides[axis] = stride * (int(rng.choice([1, -1, 0, 2], p=[0.79, 0.07, 0.07, 0.07])) if wild else 1)
        stride = stride * sizes[axis] + int(rng.choice([0, 0, 0, 3]))
    return strides


def random_product(rng, dtype):
    batch = [int(size) for size in rng.integers(1, 5, rng.integers(3))]
    k = [*(int(size) for size in rng.integers(1, 5, rng.integers(3))), int(rng.choice([1, 3, 9, 32, 45]))]
    m, n = int(rng.choice([1, 6, 12, 16, 24, 64])), int(rng.choice([1, 5, 8, 10, 16, 32, 65, 128, 138]))
    a, b = random_strides(rng, [*batch, m, *k], True), random_strides(rng, [*batch, *k, n], True)
    c = random_strides(rng, [*batch, m, n], False)
    levels, mode = len(batch), rng.integers(3)
    b[:levels] = [stride * int(rng.random() < 0.4) for stride in b[:levels]]
    return Product(
        dtype,
        tuple(zip(batch, a, b, c)),
        (m, a[levels], c[levels]),
        (n, b[-1]),
        tuple(zip(k, a[levels + 1 :], b[levels:])),
        accumulate=bool(mode == 1),
        epilogue=bool(mode == 2),
        packed=bool(rng.random() < 0.3),
    )


def plain(m, k, n, transposed="", dtype="float32", **options):
    a_row, a_term = (1, m) if "a" in transposed else (k, 1)
    b_term, b_column = (1, k) if "b" in transposed else (n, 1)
    return Product(dtype, (), (m, a_row, n), (n, b_column), ((k, a_term, b_term),), **options)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_random_products(target, dtype):
    rng = np.random.default_rng(0)
    for _ in range(60):
        check(rng, random_product(rng, dtype), target, int(rng.choice([1, 2, 3, 6])))


def test_random_products_with_tiny_caches():
    """Shrinking the blocks sends small products down the paths of large ones."""
    tiny = MatmulTuning(
        slice_bytes=4096, slice_depth=32, kept_bytes=16384, shared_bytes=16384, block_rows=24, page_bytes=64,
        epilogue_bytes=4096, far_b_bytes=4096, far_c_bytes=4096,
    )  # fmt: skip
    rng = np.random.default_rng(1)
    for _ in range(100):
        check(rng, random_product(rng, "float32"), current_target(), int(rng.choice([1, 2, 5])), tiny)


@pytest.mark.parametrize("transposed", ["", "a", "b"])
def test_a_deep_product_with_an_epilogue_goes_in_wide_blocks(transposed):
    tuning = MatmulTuning(kept_bytes=16 << 10, shared_bytes=20 << 10)
    check(np.random.default_rng(0), plain(263, 48, 401, transposed, epilogue=True), current_target(), 1, tuning)


def test_a_transposed_a_is_copied_tile_by_tile(target):
    rng = np.random.default_rng(7)
    for m, k, n in [(130, 40, 45), (137, 330, 40), (530, 270, 130)]:
        check(rng, plain(m, k, n, "a", "float64"), target)


@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
@pytest.mark.parametrize("options", [{}, {"accumulate": True, "packed": True}, {"epilogue": True}])
def test_products_larger_than_the_caches(transposed, options):
    rng = np.random.default_rng(2)
    for m, k, n in [(602, 530, 522), (100, 1500, 330), (6, 200, 330)]:
        check(rng, plain(m, k, n, transposed, **options), current_target(), 2 if "b" in transposed else 1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_swapped_products(target, dtype):
    rng = np.random.default_rng(5)
    for m, k, n in [(37, 3, 1), (8, 8, 8), (32, 5, 7), (75, 700, 2), (27, 9, 19)]:
        for options in ({}, {"accumulate": True}, {"epilogue": True}):
            check(rng, plain(m, k, n, "ab", dtype, **options), target, tuning=ALWAYS_SWAPPING)


def test_swapped_products_in_blocks_batches_and_threads():
    rng = np.random.default_rng(6)
    for m, k, n in [(608, 300, 4), (64, 40, 600), (288, 40, 152)]:
        for options in ({}, {"epilogue": True}):
            product = plain(m, k, n, "a", **options)
            batch = ((2, 2 * m * k, k * n, 2 * m * n), (2, m * k, 0, m * n))
            check(rng, product._replace(batch=batch), current_target(), 6, ALWAYS_SWAPPING)
            check(rng, product, current_target(), 2, ALWAYS_SWAPPING)


def test_only_a_transposed_a_swaps_a_narrow_product(target):
    assert Form(plain(512, 128, 1, "a"), target, USUAL, may_swap=True).swapped
    assert not Form(plain(512, 128, 1), target, USUAL, may_swap=True).swapped
    assert not Form(plain(512, 128, 512, "a"), target, USUAL, may_swap=True).swapped


def test_every_small_height():
    rng = np.random.default_rng(3)
    for m in range(1, 27):
        check(rng, plain(m, 5, 10), current_target())


@pytest.mark.parametrize("channels", [3, 32])
def test_convolution_and_its_weight_gradient(target, channels):
    rng, images, side, n = np.random.default_rng(4), 5, 8, 32
    line = (side + 2) * channels
    image = (side + 2) * line
    positions = ((images, image, side * side * n), (side, line, side * n), (side, channels, n))
    window = ((3, line, 3 * channels * n), (3 * channels, 1, n))
    for outer, k in ((positions, window), (window, positions)):
        product = Product("float32", tuple((size, a, 0, c) for size, a, c in outer[:-1]), outer[-1], (n, 1), k)
        check(rng, product, target, 2)
        check(rng, product._replace(epilogue=True), target, 2)


def test_a_long_sum_is_taken_in_blocks():
    k = 1 << 20
    a, b, c = np.full(1, 0.1, "float32"), np.ones(16, "float32"), np.zeros(16, "float32")
    routine = plan_product(Product("float32", (), (1, 0, 16), (16, 1), ((k, 0, 0),)), current_target(), 1)
    run(routine, a.ctypes.data, b.ctypes.data, c.ctypes.data)
    np.testing.assert_allclose(c, 0.1 * k, rtol=1e-4)  # one running sum is off by 1e-2


def test_only_large_products_use_threads():
    assert len(plan_product(plain(12, 12, 16), current_target(), 4).shares) == 1
    assert len(plan_product(plain(256, 256, 256), current_target(), 4).shares) == 4


def test_a_batch_of_different_matrices_is_not_packed_ahead():
    product = plain(12, 64, 64, "b")
    assert plan_packing(product._replace(batch=((2, 768, 0, 768),)), current_target(), 1) is not None
    assert plan_packing(product._replace(batch=((2, 768, 4096, 768),)), current_target(), 1) is None


@pytest.mark.parametrize("itemsize", [4, 8])
def test_cross_compiles_for_aarch64(itemsize):
    for function in [
        steps.generate_entry(AARCH64),
        steps.generate_walker(AARCH64),
        steps.generate_epilogue_call(AARCH64),
        microkernel.generate_microkernel(AARCH64, itemsize, shapes.tallest_tile(AARCH64, 4), 4, True, False),
        microkernel.generate_microkernel(AARCH64, itemsize, 7, 2, True, False, True, True),
        packing.generate_copy(AARCH64, itemsize),
        packing.generate_pack_a(AARCH64, itemsize, 6),
        packing.generate_transpose(AARCH64, itemsize, 16 // itemsize),
    ]:
        image = jit.compile_object(function)
        assert image[:4] == b"\x7fELF" and image[18] == 183  # the machine field says AArch64


@pytest.mark.parametrize("scattered", ["a", "b", "both"])
def test_a_large_transposed_product_over_permuted_rows_has_plain_strides(scattered):
    rng = np.random.default_rng(0)
    feed = {name: rng.integers(-3, 4, (4, 64, 256)).astype("float32") for name in "ab"}

    def rows(name, x):
        return (x.transpose(1, 0, 2) if scattered in (name, "both") else x).reshape(256, 256)

    with sg.program_guard(program := sg.Program()):
        a, b = (rows(name, sg.data(name, array.shape)) for name, array in feed.items())
        run = program, feed, [a.T @ b]
    exe = sg.Executor(threads=1)
    assert [len(site.details.product.k) for site in exe.plan_info(*run).kernels if site.kind == "matmul"] == [1]
    np.testing.assert_array_equal(exe.run(*run)[0], rows("a", feed["a"]).T @ rows("b", feed["b"]))
