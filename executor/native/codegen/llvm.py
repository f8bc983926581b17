"""A small builder of LLVM IR text.

Values overload Python's operators. Python numbers and scalars widen to the vector beside them, so one
piece of generator code serves every width. Integers are signed. No name in the text comes from a user.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from staticgraph.executor.native.target import Target

_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "float": 32, "double": 64, "ptr": 64}


class Type(NamedTuple):
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def bits(self) -> int:
        """The width of one element."""
        return _BITS[self.element]

    @property
    def suffix(self) -> str:
        """How an overloaded intrinsic's name spells this type."""
        element = "p0" if self.element == "ptr" else f"f{self.bits}" if self.is_float else self.element
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def times(self, lanes: int) -> Type:
        return Type(self.element, lanes)


I1, I8, I32, I64 = Type("i1"), Type("i8"), Type("i32"), Type("i64")
F32, F64, PTR, VOID = Type("float"), Type("double"), Type("ptr"), Type("void")


class Val:
    """An SSA value or a constant."""

    __slots__ = ("fn", "type", "ref")

    def __init__(self, fn: Function, type: Type, ref: str) -> None:
        self.fn, self.type, self.ref = fn, type, ref

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("an LLVM value has no truth while code is generated; use Function.when or select")

    def __add__(self, other: Operand) -> Val:
        return self.fn.binary("add", "fadd", self, other)

    def __sub__(self, other: Operand) -> Val:
        return self.fn.binary("sub", "fsub", self, other)

    def __rsub__(self, other: Operand) -> Val:
        return self.fn.binary("sub", "fsub", other, self)

    def __mul__(self, other: Operand) -> Val:
        return self.fn.binary("mul", "fmul", self, other)

    def __truediv__(self, other: Operand) -> Val:
        """Float division, or integer division toward zero."""
        return self.fn.binary("sdiv", "fdiv", self, other)

    def __rtruediv__(self, other: Operand) -> Val:
        return self.fn.binary("sdiv", "fdiv", other, self)

    def __mod__(self, other: Operand) -> Val:
        """The remainder with the dividend's sign. For floats LLVM calls the C library, lane by lane."""
        return self.fn.binary("srem", "frem", self, other)

    def __and__(self, other: Operand) -> Val:
        return self.fn.binary("and", "", self, other)

    def __or__(self, other: Operand) -> Val:
        return self.fn.binary("or", "", self, other)

    def __xor__(self, other: Operand) -> Val:
        return self.fn.binary("xor", "", self, other)

    def __lshift__(self, other: Operand) -> Val:
        return self.fn.binary("shl", "", self, other)

    def __rshift__(self, other: Operand) -> Val:
        return self.fn.binary("ashr", "", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def lshr(self, other: Operand) -> Val:
        return self.fn.binary("lshr", "", self, other)

    def __neg__(self) -> Val:
        return self.fn.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> Val:
        return self ^ -1

    def __lt__(self, other: Operand) -> Val:
        return self.fn.compare("slt", "olt", self, other)

    def __le__(self, other: Operand) -> Val:
        return self.fn.compare("sle", "ole", self, other)

    def __gt__(self, other: Operand) -> Val:
        return self.fn.compare("sgt", "ogt", self, other)

    def __ge__(self, other: Operand) -> Val:
        return self.fn.compare("sge", "oge", self, other)

    def eq(self, other: Operand) -> Val:
        return self.fn.compare("eq", "oeq", self, other)

    def ne(self, other: Operand) -> Val:
        """True for NaN."""
        return self.fn.compare("ne", "une", self, other)

    def select(self, if_true: Operand, if_false: Operand) -> Val:
        a, b = self.fn.unify(if_true, if_false, lanes=self.type.lanes)
        return self.fn.emit(a.type, f"select {self}, {a}, {b}")

    def to(self, element: Type) -> Val:
        """Convert each lane's value. An i1 counts as 0 or 1; a float must fit the integer it becomes."""
        old, new = self.type, element.times(self.type.lanes)
        if old == new:
            return self
        if "ptr" in (old.element, new.element):
            how = "ptrtoint" if old.element == "ptr" else "inttoptr"
        elif old.is_float:
            how = "fptosi" if not new.is_float else "fpext" if new.bits > old.bits else "fptrunc"
        elif new.is_float:
            how = "uitofp" if old.bits == 1 else "sitofp"
        else:
            how = "trunc" if new.bits < old.bits else "zext" if old.bits == 1 else "sext"
        return self.fn.emit(new, f"{how} {self} to {new}")

    def bitcast(self, element: Type) -> Val:
        """The same bits as another element type of the same width."""
        new = element.times(self.type.lanes)
        return self if new == self.type else self.fn.emit(new, f"bitcast {self} to {new}")

    def splat(self, lanes: int) -> Val:
        if self.type.lanes == lanes:
            return self
        wide = self.type.times(lanes)
        first = self.fn.emit(wide, f"insertelement {wide} poison, {self}, i64 0")
        return self.fn.emit(wide, f"shufflevector {first}, {wide} poison, {I32.times(lanes)} zeroinitializer")

    def lane(self, index: int) -> Val:
        return self if self.type.lanes == 1 else self.fn.emit(self.type.times(1), f"extractelement {self}, i64 {index}")

    def shuffle(self, other: Val, indices: Sequence[int]) -> Val:
        """Pick two or more lanes from this vector followed by `other`."""
        return self.fn.emit(
            self.type.times(len(indices)), f"shufflevector {self}, {other}, {self.fn.vector(I32, indices)}"
        )

    def offset(self, element: Type, index: Val | int) -> Val:
        """This pointer moved by `index` elements; a vector of indices gives a vector of pointers."""
        if isinstance(index, int):
            if index == 0:
                return self
            index = self.fn.const(I64, index)
        lanes = max(self.type.lanes, index.type.lanes)
        moved = self.fn.emit(PTR.times(lanes), f"getelementptr {element.element}, {self}, {index}")
        self.fn.bases[moved.ref] = self.fn.bases.get(self.ref, self.ref)
        return moved


Operand = Val | int | float


class Cell:
    """A mutable local. It becomes SSA registers when the function is compiled."""

    def __init__(self, fn: Function, initial: Val) -> None:
        self.fn, self.type, self.pointer = fn, initial.type, fn.stack(initial.type)
        self.set(initial)

    def get(self) -> Val:
        return self.fn.emit(self.type, f"load {self.type}, {self.pointer}")

    def set(self, value: Operand) -> None:
        self.fn.statement(f"store {self.fn.coerce(value, self.type)}, {self.pointer}")


class Function:
    """One LLVM function, alone in its module."""

    NAME = "entry"

    def __init__(self, target: Target, result: Type, parameters: Sequence[Type]) -> None:
        self.target, self.result = target, result
        self.parameters = [Val(self, type, f"%p{i}") for i, type in enumerate(parameters)]
        self._globals: dict[str, None] = {}
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self.bases: dict[str, str] = {}  # for each pointer that `offset` made, the one that it started from
        self._count = 0

    def text(self) -> str:
        width = 8 * self.target.vector_bytes
        attributes = f'nounwind "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
        if self.target.tuned_for:
            attributes += f' "tune-cpu"="{self.target.tuned_for}"'
        head = f"define {self.result} @{self.NAME}({', '.join(map(str, self.parameters))}) {attributes} {{"
        last = "ret void" if self.result == VOID else f"ret {self.result} zeroinitializer"
        return "\n".join([*self._globals, head, *self._allocas, *self._lines, last, "}", ""])

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, type: Type, instruction: str) -> Val:
        ref = self._fresh("%v")
        self._lines.append(f"{ref} = {instruction}")
        return Val(self, type, ref)

    def statement(self, instruction: str) -> None:
        self._lines.append(instruction)

    # Constants and operands

    def const(self, type: Type, value: float) -> Val:
        literal = _literal(type, value)
        return Val(self, type, literal if type.lanes == 1 else f"splat ({type.element} {literal})")

    def vector(self, element: Type, values: Sequence[float]) -> Val:
        if len(values) == 1:
            return self.const(element.times(1), values[0])
        items = ", ".join(f"{element.element} {_literal(element, value)}" for value in values)
        return Val(self, element.times(len(values)), f"<{items}>")

    def table(self, element: Type, values: Sequence[float]) -> Val:
        """A pointer to a read-only array."""
        name = self._fresh("@table")
        items = ", ".join(f"{element.element} {_literal(element, value)}" for value in values)
        self._globals[f"{name} = private constant [{len(values)} x {element.element}] [{items}], align 64"] = None
        return Val(self, PTR, name)

    def coerce(self, value: Operand, type: Type) -> Val:
        return value.splat(type.lanes) if isinstance(value, Val) else self.const(type, value)

    def unify(self, *operands: Operand, lanes: int = 1) -> list[Val]:
        """Bring the operands to one type. At least one is a Val."""
        types = [operand.type for operand in operands if isinstance(operand, Val)]
        type = types[0].times(max(lanes, *(t.lanes for t in types)))
        return [self.coerce(operand, type) for operand in operands]

    # Arithmetic

    def binary(self, integer: str, floating: str, left: Operand, right: Operand) -> Val:
        a, b = self.unify(left, right)
        return self.emit(a.type, f"{floating if a.type.is_float else integer} {a}, {b.ref}")

    def compare(self, integer: str, floating: str, left: Operand, right: Operand) -> Val:
        a, b = self.unify(left, right)
        how = f"fcmp {floating}" if a.type.is_float else f"icmp {integer}"
        return self.emit(I1.times(a.type.lanes), f"{how} {a}, {b.ref}")

    def intrinsic(self, name: str, *operands: Operand) -> Val:
        """Call `llvm.<name>`, whose operands and result share a type: fabs, sqrt, floor, smin, copysign, ..."""
        values = self.unify(*operands)
        return self.call_named(f"llvm.{name}.{values[0].type.suffix}", values[0].type, *values)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Val:
        """a * b + c, rounded once where the target has the instruction."""
        return self.intrinsic("fmuladd", a, b, c)

    def any(self, mask: Val) -> Val:
        if mask.type.lanes == 1:
            return mask
        return self.call_named(f"llvm.vector.reduce.or.{mask.type.suffix}", I1, mask)

    def first_lanes(self, count: Val | int, lanes: int) -> Val:
        """A mask of the first `count` lanes. The count may exceed `lanes`."""
        if isinstance(count, int):
            return self.vector(I1, [lane < count for lane in range(lanes)])
        return self.vector(I32, range(lanes)) < self.intrinsic("smin", count, lanes).to(I32)

    # Calls

    def call_named(self, name: str, result: Type, *arguments: Val) -> Val:
        self._globals[f"declare {result} @{name}({', '.join(str(a.type) for a in arguments)})"] = None
        return self.call(Val(self, PTR, f"@{name}"), result, *arguments)

    def call(self, callee: Val, result: Type, *arguments: Val) -> Val:
        instruction = f"call {result} {callee.ref}({', '.join(map(str, arguments))})"
        if result != VOID:
            return self.emit(result, instruction)
        self.statement(instruction)
        return Val(self, VOID, "")

    # Memory

    def stack(self, type: Type, count: int = 1) -> Val:
        ref = self._fresh("%s")
        self._allocas.append(f"{ref} = alloca {type}, i32 {count}")
        return Val(self, PTR, ref)

    def cell(self, initial: Val) -> Cell:
        return Cell(self, initial)

    def _watch(self, type: Type, pointer: Val, mask: Val | None, is_write: bool) -> None:
        if self.target.is_sanitized:
            from staticgraph.executor.native.sanitizer.hooks import watch_access

            watch_access(type, pointer, mask, is_write)

    def load(self, type: Type, pointer: Val, mask: Val | None = None) -> Val:
        """Read consecutive elements, or gather through a vector of pointers. Lanes masked off give zero."""
        self._watch(type, pointer, mask, is_write=False)
        if type.lanes == 1 or (mask is None and pointer.type.lanes == 1):
            return self.emit(type, f"load {type}, {pointer}, align {type.bits // 8}")
        name = f"llvm.masked.{'load' if pointer.type.lanes == 1 else 'gather'}.{type.suffix}.{pointer.type.suffix}"
        mask = self.const(I1.times(type.lanes), 1) if mask is None else mask
        return self.call_named(name, type, pointer, self.const(I32, type.bits // 8), mask, self.const(type, 0))

    def store(self, value: Val, pointer: Val, mask: Val | None = None) -> None:
        """Write consecutive elements, or scatter through a vector of pointers."""
        type = value.type
        self._watch(type, pointer, mask, is_write=True)
        if type.lanes == 1 or (mask is None and pointer.type.lanes == 1):
            self.statement(f"store {value}, {pointer}, align {type.bits // 8}")
            return
        name = f"llvm.masked.{'store' if pointer.type.lanes == 1 else 'scatter'}.{type.suffix}.{pointer.type.suffix}"
        mask = self.const(I1.times(type.lanes), 1) if mask is None else mask
        self.call_named(name, VOID, value, pointer, self.const(I32, type.bits // 8), mask)

    def word(self, words: Val, index: Val | int, type: Type = I64) -> Val:
        """Entry `index` of an array of 64-bit words, as an integer or a pointer."""
        return self.load(type, words.offset(I64, index))

    def prefetch(self, pointer: Val, locality: int = 3, to_write: bool = False) -> None:
        self.call_named("llvm.prefetch.p0", VOID, pointer, *(self.const(I32, n) for n in (int(to_write), locality, 1)))

    # Control flow

    def label(self) -> str:
        return self._fresh("b")

    def place(self, label: str) -> None:
        """Start the block `label`, falling into it from the code before."""
        self._lines += [f"br label %{label}", f"{label}:"]

    def _end_block(self, terminator: str) -> None:
        self._lines += [terminator, f"{self.label()}:"]

    def jump(self, label: str) -> None:
        self._end_block(f"br label %{label}")

    def jump_if(self, condition: Val, label: str) -> None:
        rest = self.label()
        self._lines += [f"br {condition}, label %{label}, label %{rest}", f"{rest}:"]

    def ret(self, value: Operand | None = None) -> None:
        self._end_block("ret void" if value is None else f"ret {self.coerce(value, self.result)}")

    @contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        then, after = self.label(), self.label()
        self._lines += [f"br {condition}, label %{then}, label %{after}", f"{then}:"]
        yield
        self.place(after)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """A loop that ends by a jump to the label it yields."""
        top, after = self.label(), self.label()
        self.place(top)
        yield after
        self._lines += [f"br label %{top}", f"{after}:"]

    @contextmanager
    def loop(
        self, start: Val | int, stop: Val | int, step: Val | int = 1, at_least_once: bool = False
    ) -> Iterator[Val]:
        """`for index in range(start, stop, step)`, with a positive step."""
        first, top, after = self.coerce(start, I64), self.label(), self.label()
        counter = self.cell(first)
        if not at_least_once:
            self.jump_if(first >= stop, after)
        self.place(top)
        index = counter.get()
        yield index
        following = self.emit(I64, f"add nsw {index}, {self.coerce(step, I64).ref}")
        counter.set(following)
        self.jump_if(following < stop, top)
        self.place(after)


def _literal(type: Type, value: float) -> str:
    if type.element == "ptr":
        return "null"
    if not type.is_float:
        half = 1 << (type.bits - 1)
        return str(int(value) & 1 if type.bits == 1 else (int(value) + half) % (2 * half) - half)
    if type.element == "float":
        value = struct.unpack("f", struct.pack("f", value))[0]
    return "0x" + struct.pack(">d", value).hex()
