"""A stable argsort of each row, with NaN last: by counting ranks if the row is short, and else by radix."""

from __future__ import annotations

from dataclasses import dataclass

from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.codegen.llvm import I32, I64, PTR, Function, Type, Val
from staticgraph.executor.native.codegen.maths import element_type
from staticgraph.executor.native.graph.kernel import Call, NativeKernel, Rule, Use
from staticgraph.executor.native.graph.nodes import View
from staticgraph.executor.native.graph.region import Region
from staticgraph.executor.native.target import Target
from staticgraph.ir.graph import Op

_SHORT_ROW = 224  # of 32-bit keys; ranking takes twice as long for wider ones
_LONG_ROW = 1 << 17  # from which a row of indices is too much for every thread's scratch to have room for
_INDEX_BITS, _DIGIT_BITS = 32, 8
_DIGITS, _BUCKETS = (64 - _INDEX_BITS) // _DIGIT_BITS, 1 << _DIGIT_BITS
_INDEX_MASK = (1 << _INDEX_BITS) - 1


@dataclass(frozen=True)
class Argsort(NativeKernel):
    dtype: str
    rows: int
    length: int

    def calls(self, use: Use) -> list[Call]:
        is_long = self.length >= _LONG_ROW
        if self.length <= _SHORT_ROW * 32 // _integer(element_type(self.dtype)).bits:
            code = jit.load(generate_ranking, use.target, self.dtype)
        else:
            code = jit.load(generate_argsort, use.target, self.dtype, is_long)
        shares = use.shares(self.rows, 20 * self.rows * self.length)
        return [Call(code, [self.length, *use.inputs, *use.outputs], shares, 0 if is_long else 8 * self.length)]


def _translate(region: Region, op: Op, operands: list[View]) -> View:
    (keys,), (order,) = op.operands, op.outputs
    kernel = Argsort(keys.dtype.name, keys.size // keys.shape[-1], keys.shape[-1])
    spare = [order.spec] if kernel.length >= _LONG_ROW else []
    return region.call("argsort", kernel, [region.dense(operands[0])], [order.spec, *spare])[0]


ARGSORT = Rule(_translate, accepts=lambda operands, attrs: all(x and x.shape[-1] <= _INDEX_MASK for x in operands))


def _integer(element: Type) -> Type:
    return I64 if element.bits == 64 else I32


def _ordinal(key: Val) -> Val:
    """A signed integer that compares as the key does. All NaNs are the greatest, and the two zeros are equal."""
    integer = _integer(key.type)
    if not key.type.is_float:
        return key.to(integer)
    bits, greatest = key.bitcast(integer), (1 << integer.bits - 1) - 1
    magnitude = bits & greatest
    return key.ne(key).select(greatest, (bits < 0).select(-magnitude, magnitude))


def generate_ranking(target: Target, dtype: str) -> Function:
    """The arguments are the row length, the keys and the result. Each key counts those that come before it."""
    fn, element = Function(target, I32, [PTR, I64, I64, PTR]), element_type(dtype)
    arguments, begin, end, _ = fn.parameters
    length, integer = fn.word(arguments, 0), _integer(element)
    lanes = target.lanes(integer.bits // 8)
    ordinals, ranks = (fn.stack(integer, _SHORT_ROW + lanes) for _ in range(2))
    with fn.loop(0, _SHORT_ROW + lanes) as i:  # the last vector reads beyond the row
        fn.store(fn.const(integer, 0), ordinals.offset(integer, i))
    with fn.loop(begin, end) as row:
        keys = fn.word(arguments, 1, PTR).offset(element, row * length)
        result = fn.word(arguments, 2, PTR).offset(I64, row * length)
        with fn.loop(0, length) as i:
            fn.store(_ordinal(fn.load(element, keys.offset(element, i))), ordinals.offset(integer, i))
        with fn.loop(0, length, lanes) as start:
            own = fn.load(integer.times(lanes), ordinals.offset(integer, start))
            rank, stop = fn.cell(fn.const(integer.times(lanes), 0)), fn.intrinsic("smin", start + lanes, length)
            with fn.loop(0, start) as j:
                rank.set(rank.get() + (fn.load(integer, ordinals.offset(integer, j)) <= own).to(integer))
            with fn.loop(start, stop) as j:
                other = fn.load(integer, ordinals.offset(integer, j))
                is_earlier = (j - start).to(integer) < fn.vector(integer, range(lanes))
                rank.set(rank.get() + ((other < own) | (other.eq(own) & is_earlier)).to(integer))
            with fn.loop(stop, length) as j:
                rank.set(rank.get() + (fn.load(integer, ordinals.offset(integer, j)) < own).to(integer))
            fn.store(rank.get(), ranks.offset(integer, start))
        with fn.loop(0, length) as i:
            fn.store(i, result.offset(I64, fn.load(integer, ranks.offset(integer, i))))
    return fn


def generate_argsort(target: Target, dtype: str, is_long: bool = False) -> Function:
    """The arguments are the row length, the keys and the result. Scratch holds one row of words.

    A word is 32 bits of a key over its index, so a wider key takes two rounds, the low half first. Long rows use a
    fourth argument in place of scratch, an array as large as the result.
    """
    fn, element = Function(target, I32, [PTR, I64, I64, PTR]), element_type(dtype)
    arguments, begin, end, scratch = fn.parameters
    length, counts = fn.word(arguments, 0), fn.stack(I32, _DIGITS * _BUCKETS)

    def counter(word: Val, digit: Val | int) -> Val:
        bucket = word.lshr(digit * _DIGIT_BITS + _INDEX_BITS) & _BUCKETS - 1
        return counts.offset(I32, bucket + digit * _BUCKETS)

    with fn.loop(begin, end) as row:
        keys = fn.word(arguments, 1, PTR).offset(element, row * length)
        result = fn.word(arguments, 2, PTR).offset(I64, row * length)
        spare = fn.word(arguments, 3, PTR).offset(I64, row * length) if is_long else scratch
        words, others = fn.cell(result), fn.cell(spare)
        for shift in range(0, _integer(element).bits, 32):
            with fn.loop(0, _DIGITS * _BUCKETS, 8) as i:
                fn.store(fn.const(I32.times(8), 0), counts.offset(I32, i))
            with fn.loop(0, length) as i:
                index = fn.word(words.get(), i) & _INDEX_MASK if shift else i
                ordinal = _ordinal(fn.load(element, keys.offset(element, index)))
                unsigned = (ordinal ^ 1 << ordinal.type.bits - 1).to(I64)
                fn.store(word := unsigned.lshr(shift) << _INDEX_BITS | index, words.get().offset(I64, i))
                for place in (counter(word, digit) for digit in range(_DIGITS)):
                    fn.store(fn.load(I32, place) + 1, place)
            with fn.loop(0, _DIGITS) as digit:
                old, new = words.get(), others.get()
                with fn.when(fn.load(I32, counter(fn.word(old, 0), digit)).ne(length.to(I32))):  # or all are equal
                    _to_starts(counts.offset(I32, digit * _BUCKETS))
                    with fn.loop(0, length) as i:
                        place = counter(word := fn.word(old, i), digit)
                        fn.store(word, new.offset(I64, (start := fn.load(I32, place)).to(I64) & _INDEX_MASK))
                        fn.store(start + 1, place)
                    words.set(new)
                    others.set(old)
        with fn.loop(0, length) as i:
            fn.store(fn.word(words.get(), i) & _INDEX_MASK, result.offset(I64, i))
    return fn


def _to_starts(counts: Val) -> None:
    """Replace each bucket's count by the sum of those before it."""
    fn = counts.fn
    total = fn.cell(fn.const(I32, 0))
    with fn.loop(0, _BUCKETS) as bucket:
        count = fn.load(I32, place := counts.offset(I32, bucket))
        fn.store(total.get(), place)
        total.set(total.get() + count)
