"""The function that a plan calls for a transform: it copies lines in, calls each pass, and copies them out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from staticgraph.executor.native.codegen.llvm import I32, I64, PTR, VOID, Function, Val
from staticgraph.executor.native.codegen.maths import element_type
from staticgraph.executor.native.kernels.fft.butterflies import PASS_WORDS, Pair
from staticgraph.executor.native.target import Target

LINE_BYTES = 64  # a cache line: how much of each row a task takes when it works on columns


class Header(NamedTuple):
    """The first arguments, as the planner gives them or as the driver has loaded them. The passes' words follow."""

    source_re: Any
    source_im: Any
    result_re: Any
    result_im: Any
    points: Any
    given: Any
    count_out: Any
    inner: Any
    blocks: Any
    buffer_size: Any
    factors: Any
    pass_count: Any


_POINTERS = ("source_re", "source_im", "result_re", "result_im", "factors")


def generate_driver(target: Target, dtype: str, op_type: str, is_line: bool) -> Function:
    fn = Function(target, I32, [PTR, I64, I64, PTR])
    _, begin, end, _ = fn.parameters
    driver = _Driver(fn, dtype, is_line)
    with fn.loop(begin, end) as task:
        driver.start(task)
        {"dft": driver.complex_to_complex, "rdft": driver.real_to_complex, "irdft": driver.complex_to_real}[op_type]()
    return fn


class _Driver:
    """An index counts along the axis. At each index stands one element of a line, or one vector of columns."""

    def __init__(self, fn: Function, dtype: str, is_line: bool) -> None:
        self.fn, self.element, self.is_line = fn, element_type(dtype), is_line
        self.lanes = 8 * LINE_BYTES // self.element.bits
        self.step, self.width = (self.lanes, 1) if is_line else (1, self.lanes)  # indices in a vector, and the reverse
        self.vector = self.element.times(self.lanes)
        arguments, _, _, scratch = fn.parameters
        words = [fn.word(arguments, i, PTR if name in _POINTERS else I64) for i, name in enumerate(Header._fields)]
        self.header, self.passes = Header(*words), arguments.offset(I64, len(words))
        buffers = [scratch.offset(self.element, self.header.buffer_size * i) for i in range(4)]
        self.first, self.second = Pair(*buffers[:2]), Pair(*buffers[2:])

    def start(self, task: Val) -> None:
        blocks = self.header.blocks
        self.row: Val = task if self.is_line else task / blocks
        self.column: Val | int = 0 if self.is_line else task % blocks * self.lanes

    def complex_to_complex(self) -> None:
        header = self.header
        self._read_parts(self.first, header.points)
        result, _ = self._run_passes(self.first, self.second)
        scale = self.fn.load(self.element, header.factors)
        self._pad(result, header.count_out)
        self._write(header.result_re, lambda index: self._get(result.re, index) * scale)
        self._write(header.result_im, lambda index: self._get(result.im, index) * scale)

    def real_to_complex(self) -> None:
        header = self.header
        self._read(header.source_re, 2 * header.points, lambda index, x: self._put_deinterleaved(self.first, index, x))
        halves, spectrum = self._run_passes(self.first, self.second)
        one = self.element.times(self.width)
        for buffer in halves:  # it is periodic
            self.fn.store(self.fn.load(one, buffer), self._at(buffer, header.points))
        self._recombine(halves, spectrum, header.count_out)
        self._pad(spectrum, header.count_out)
        self._write(header.result_re, lambda index: self._get(spectrum.re, index))
        self._write(header.result_im, lambda index: self._get(spectrum.im, index))

    def complex_to_real(self) -> None:
        header, fn = self.header, self.fn
        self._read_parts(self.second, header.points + 1)
        for index in (fn.const(I64, 0), header.points):  # a real signal has no imaginary part there
            fn.store(fn.const(self.element.times(self.width), 0), self._at(self.second.im, index))
        self._recombine(self.second, self.first, header.points)
        (odd, even), _ = self._run_passes(Pair(*self.first[::-1]), self.second)  # exchanged parts invert it
        self._pad(Pair(even, odd), header.points)
        self._write(header.result_re, lambda index: self._get_interleaved(Pair(even, odd), index))

    def _run_passes(self, source: Pair, spare: Pair) -> tuple[Pair, Pair]:
        """The buffer that holds the result, and the other."""
        fn, cells = self.fn, [self.fn.cell(pointer) for pointer in (*source, *spare)]
        with fn.loop(0, self.header.pass_count) as index:
            words, pointers = self.passes.offset(I64, index * PASS_WORDS), [cell.get() for cell in cells]
            fn.call(fn.word(words, 0, PTR), VOID, words, *pointers)
            for cell, pointer in zip(cells, pointers[2:] + pointers[:2]):
                cell.set(pointer)
        pointers = [cell.get() for cell in cells]
        return Pair(*pointers[:2]), Pair(*pointers[2:])

    def _recombine(self, source: Pair, result: Pair, count: Val) -> None:
        """Between a real signal's spectrum and that of its even elements plus i times its odd ones, either way.

        With z = source[k] and m = conj(source[points - k]), result[k] = a[k] (z + m) + b[k] (z - m) for a real `a`.
        """
        fn, points = self.fn, self.header.points
        lanes = fn.target.lanes(self.element.bits // 8) if self.is_line else self.lanes
        step, vector = (lanes if self.is_line else 1), self.element.times(lanes)
        last = fn.intrinsic("smax", count - step, 0)  # the last vector overlaps the one before
        with fn.loop(0, count, step) as unclipped:
            index = fn.intrinsic("smin", unclipped, last)
            z = Pair(*(fn.load(vector, self._at(buffer, index)) for buffer in source))
            re, im = (fn.load(vector, self._at(buffer, points - index - (step - 1))) for buffer in source)
            if self.is_line:
                re, im = (part.shuffle(part, range(lanes - 1, -1, -1)) for part in (re, im))
            places = [self.header.factors.offset(self.element, (points + 1) * row + index) for row in range(3)]
            a, b_re, b_im = (fn.load(self.element.times(step), place) for place in places)
            mirror = Pair(re, -im)
            for buffer, part in zip(result, z.minus(mirror).times(b_re, b_im).plus_scaled(z.plus(mirror), a)):
                fn.store(part, self._at(buffer, index))

    # Scratch

    def _at(self, buffer: Val, index: Val) -> Val:
        return buffer.offset(self.element, index * self.width)

    def _get(self, buffer: Val, index: Val) -> Val:
        return self.fn.load(self.vector, self._at(buffer, index))

    def _pad(self, buffers: Pair, index: Val) -> None:
        """Give the last vector of a line zeros to read past its end."""
        for buffer in buffers if self.is_line else ():
            self.fn.store(self.fn.const(self.vector, 0), self._at(buffer, index))

    def _put_deinterleaved(self, buffers: Pair, index: Val, x: Val) -> None:
        """Even indices go to one buffer, and odd ones to the other."""
        if not self.is_line:
            return self.fn.store(x, self._at((index & 1).eq(0).select(*buffers), index >> 1))
        for parity, buffer in enumerate(buffers):
            self.fn.store(x.shuffle(x, range(parity, self.lanes, 2)), self._at(buffer, index >> 1))

    def _get_interleaved(self, buffers: Pair, index: Val) -> Val:
        if not self.is_line:
            return self._get((index & 1).eq(0).select(*buffers), index >> 1)
        half = self.lanes // 2
        even, odd = (self.fn.load(self.element.times(half), self._at(buffer, index >> 1)) for buffer in buffers)
        return even.shuffle(odd, [lane // 2 + lane % 2 * half for lane in range(self.lanes)])

    # The operands and results

    def _each_vector(self, array: Val, count: Val, body: Callable[[Val, Val, Val | None], None]) -> None:
        """`body(index, pointer, mask)` for this task's part of an array with `count` indices along the axis."""
        fn, inner = self.fn, self.header.inner
        start = array.offset(self.element, self.row * count * inner + self.column)
        if self.is_line:
            whole = count & -self.lanes
            with fn.loop(0, whole, self.lanes) as index:
                body(index, start.offset(self.element, index), None)
            with fn.when(whole < count):
                body(whole, start.offset(self.element, whole), fn.first_lanes(count - whole, self.lanes))
            return
        left = inner - self.column
        for applies, mask in ((left >= self.lanes, None), (left < self.lanes, fn.first_lanes(left, self.lanes))):
            with fn.when(applies), fn.loop(0, count) as index:
                body(index, start.offset(self.element, index * inner), mask)

    def _read(self, array: Val, total: Val, put: Callable[[Val, Val], None]) -> None:
        """`put` each vector of the operand, and then zeros up to `total` indices."""
        fn, given = self.fn, self.header.given
        self._each_vector(array, given, lambda index, pointer, mask: put(index, fn.load(self.vector, pointer, mask)))
        with fn.loop((given + (self.step - 1)) & -self.step, total, self.step) as index:
            put(index, fn.const(self.vector, 0))

    def _read_parts(self, buffers: Pair, total: Val) -> None:
        self._read(self.header.source_re, total, lambda index, x: self.fn.store(x, self._at(buffers.re, index)))
        self._read(self.header.source_im, total, lambda index, x: self.fn.store(x, self._at(buffers.im, index)))

    def _write(self, array: Val, get: Callable[[Val], Val]) -> None:
        self._each_vector(
            array, self.header.count_out, lambda index, pointer, mask: self.fn.store(get(index), pointer, mask)
        )
