"""Packed panels in bfloat16: the upper halves of float32, which take half the time to read from memory."""

from __future__ import annotations

from staticgraph.executor.native.codegen.llvm import F32, I32, Type, Val

BFLOAT16 = Type("i16")  # as it is stored
_QUIET_NAN = 0x7FC0


def narrowed(x: Val) -> Val:
    """To the nearest, and to even at a tie. A NaN's payload could round to infinity, so it is replaced."""
    bits = x.bitcast(I32)
    rounded = (bits + (bits.lshr(16) & 1) + 0x7FFF).lshr(16)
    return x.eq(x).select(rounded, _QUIET_NAN).to(BFLOAT16)


def widened(stored: Val) -> Val:
    return (stored.to(I32) << 16).bitcast(F32)
