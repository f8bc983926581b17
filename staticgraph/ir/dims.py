"""Symbolic dims: integer polynomials over sizes that are known only when a program runs.

Arithmetic gives a plain int whenever the result is constant, so a static shape is a tuple of ints.
`==` means "provably equal"; `may_equal` asks whether two dims could be equal at run time.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from staticgraph.errors import InvalidTypeError, InvalidValueError, OutOfMemoryError

MAX_RANK = 32
MAX_ELEMENTS = 2**59  # so that no offset in bytes can wrap around

# A "named" size is the user's; an "unnamed" one is a feed's `None`; a "capacity" bounds a while loop's trip
# count, and the executor raises it until the loop fits.
SYMBOL_KINDS = ("named", "unnamed", "capacity")


class Atom(NamedTuple):
    """A symbol, whose one argument is its name, or a call of floordiv, max, min or broadcast on sizes."""

    kind: str
    arguments: tuple[Any, ...]

    def __str__(self) -> str:
        if self.kind in SYMBOL_KINDS:
            return str(self.arguments[0])
        return f"{self.kind}({', '.join(map(str, self.arguments))})"


Monomial = tuple[Atom, ...]
Size: TypeAlias = "int | Dim"
Shape: TypeAlias = "tuple[Any, ...]"  # of Size


class _Unknown:
    """A number that Python cannot look at while the program is built."""

    __slots__ = ()
    __array_ufunc__ = None

    def _refuse(self, *_: object) -> NoReturn:
        raise InvalidTypeError(
            f"the size {self} is known only at run time; use it in ops under program_guard, or declare a fixed size"
        )

    __int__ = __float__ = __index__ = __bool__ = __round__ = __abs__ = _refuse

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # written out, so that `to_static` sees a user's `isinstance` ask for it
        return type(self)

    def __pos__(self) -> Any:
        return self

    def __lt__(self, other: Any) -> Any:
        return self._refuse() if isinstance(other, int | float | _Unknown) else NotImplemented

    __le__ = __gt__ = __ge__ = __lt__

    def __truediv__(self, other: Any) -> Any:
        return _real("divide", self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return _real("divide", other, self)

    def __pow__(self, other: Any) -> Any:
        if isinstance(self, Symbolic) and type(other) is int and other >= 0:
            return math.prod([self] * other)
        return _real("power", self, other)

    def __rpow__(self, other: Any) -> Any:
        return _real("power", other, self)

    def __add__(self, other: Any) -> Any:
        return _real("add", self, other)

    def __mul__(self, other: Any) -> Any:
        return _real("multiply", self, other)

    def __radd__(self, other: Any) -> Any:
        return self.__add__(other)

    def __rmul__(self, other: Any) -> Any:
        return self.__mul__(other)

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other if _is_number(other) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return -self + other


class RealDim(_Unknown):
    """Float arithmetic on dims, such as `1 / batch`. It is recorded when it meets a Variable."""

    __slots__ = ("function", "arguments")

    def __init__(self, function: str, *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def __repr__(self) -> str:
        return f"{self.function}{self.arguments}"

    @property
    def is_complex(self) -> bool:
        """As `2j * np.pi / n` is."""
        parts = [a for a in self.arguments if isinstance(a, RealDim)]
        dtypes = [a.dtype if hasattr(a, "dtype") else type(a) for a in self.arguments if not isinstance(a, _Unknown)]
        return any(np.issubdtype(dtype, np.complexfloating) for dtype in dtypes) or any(a.is_complex for a in parts)

    def __hash__(self) -> int:  # as for any object; written out, so that `to_static` sees the user's calls
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other or NotImplemented


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | complex | np.number | np.ndarray | _Unknown)


def _real(function: str, a: Any, b: Any) -> Any:
    return RealDim(function, a, b) if _is_number(a) and _is_number(b) else NotImplemented


class Symbolic(_Unknown):
    """A whole number that is no Python int: a Dim, or an Extent while a plan is made."""

    __slots__ = ()
    is_known = False  # whether it can be compared


class Dim(Symbolic):
    """A size that is known only at run time. It works in shapes and in arithmetic."""

    __slots__ = ("terms", "_hash")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)

    @property
    def atom(self) -> Atom | None:
        """The atom that this dim is, if it is nothing more."""
        (monomial, factor), *rest = self.terms
        return monomial[0] if not rest and factor == 1 and len(monomial) == 1 else None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self.terms == other.terms if isinstance(other, Dim) else NotImplemented

    def __repr__(self) -> str:
        parts = [
            "*".join(map(str, [factor] * (factor != 1 or not atoms) + list(atoms))) for atoms, factor in self.terms
        ]
        return "+".join(parts).replace("+-", "-")

    def __add__(self, other: Any) -> Any:
        if not is_size(other):
            return super().__add__(other)
        return from_terms([*self.terms, *_terms(other)])

    def __mul__(self, other: Any) -> Any:
        if not is_size(other):
            return super().__mul__(other)
        return from_terms((a + b, m * n) for a, m in self.terms for b, n in _terms(other))

    def __floordiv__(self, other: Any) -> Any:
        return _floordiv(self, other) if is_size(other) else _real("floor_divide", self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _floordiv(other, self) if is_size(other) else _real("floor_divide", other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other if _is_number(other) else NotImplemented

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self


def is_size(value: Any) -> bool:
    return isinstance(value, int | np.integer | Symbolic)


def is_plain_size(value: Any) -> bool:
    """Whether it may stand in an attr."""
    return type(value) is int or isinstance(value, Symbolic)


def _terms(size: Any) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Dim) else (((), int(size)),)


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    totals: dict[Monomial, int] = {}
    for atoms, factor in terms:
        atoms = tuple(sorted(atoms, key=repr))
        totals[atoms] = totals.get(atoms, 0) + factor
    kept = sorted(((atoms, n) for atoms, n in totals.items() if n), key=lambda term: (-len(term[0]), repr(term[0])))
    return Dim(tuple(kept)) if any(atoms for atoms, _ in kept) else totals.get((), 0)


def _of_atom(kind: str, *arguments: Any) -> Dim:
    return Dim((((Atom(kind, arguments),), 1),))


def symbol(name: str, kind: str = "named") -> Dim:
    return _of_atom(kind, name)


def _floordiv(a: Size, b: Size) -> Size:
    if b == 0:
        raise InvalidValueError(f"the size {a} is divided by zero")
    if not isinstance(a, Dim) and not isinstance(b, Dim):
        return a // b
    (divisor_atoms, divisor), *rest = _terms(b)
    if rest:
        lead = _floordiv(from_terms(_terms(a)[:1]), from_terms(_terms(b)[:1]))
        return lead if lead * b == a else _of_atom("floordiv", a, b)
    quotient = []
    for atoms, factor in _terms(a):
        left = list(atoms)
        for atom in divisor_atoms:
            if atom in left:
                left.remove(atom)
        exact = factor % divisor == 0 and len(left) == len(atoms) - len(divisor_atoms)
        if not exact and (atoms or divisor_atoms):  # an inexact constant term just rounds down
            return _of_atom("floordiv", a, b)
        quotient.append((tuple(left), factor // divisor))
    return from_terms(quotient)


def is_nonnegative(size: Size) -> bool:
    """Whether the size is provably at least zero."""
    if not isinstance(size, Dim):
        return size >= 0
    return all(factor >= 0 and all(map(_is_nonnegative_atom, atoms)) for atoms, factor in _terms(size))


def _is_nonnegative_atom(atom: Atom) -> bool:
    if atom.kind in SYMBOL_KINDS or atom.kind == "broadcast":
        return True
    return (any if atom.kind == "max" else all)(map(is_nonnegative, atom.arguments))


def maximum(a: Size, b: Size) -> Size:
    return a if is_nonnegative(a - b) else b if is_nonnegative(b - a) else _of_atom("max", *sorted((a, b), key=repr))


def minimum(a: Size, b: Size) -> Size:
    return b if is_nonnegative(a - b) else a if is_nonnegative(b - a) else _of_atom("min", *sorted((a, b), key=repr))


def from_end(index: Size, size: Size) -> Size:
    """A Python index as a position: a negative one counts from the end."""
    is_negative = minimum(maximum(-index, 0), 1)
    return index if is_nonnegative(index) else index + size * is_negative


def slice_bound(bound: Size, size: Size, least: int = 0) -> Size:
    """Where a slice's start or stop falls, from `least` (-1 for a negative step) to `size + least`."""
    if is_nonnegative(bound):
        return minimum(bound, size + least)
    position = maximum(from_end(bound, size), least)
    return minimum(position, size + least) if isinstance(bound, Dim) else position


def slice_region(start: Size | None, stop: Size | None, step: int, size: Size) -> tuple[Any, int, Any]:
    """The first position, the step and the number of elements of a Python slice."""
    if step == 0:
        raise InvalidValueError("expected a slice's step to be nonzero, got 0")
    least = 0 if step > 0 else -1
    first, last = (0, size) if step > 0 else (size - 1, -1)
    first = first if start is None else slice_bound(start, size, least)
    last = last if stop is None else slice_bound(stop, size, least)
    span = last - first if step > 0 else first - last
    if start is not None and stop is not None:  # an open end is never on the wrong side of the other
        span = maximum(span, 0)
    return first, step, (span + abs(step) - 1) // abs(step)


def may_equal(a: Size, b: Size) -> bool:
    if a == b or isinstance(a, Dim) or isinstance(b, Dim):
        return True
    return a <= b <= a and int(a - b) == 0  # open sizes that only happen to be equal have to be fixed


def shapes_may_equal(a: Shape, b: Shape) -> bool:
    return a == b or (len(a) == len(b) and all(map(may_equal, a, b)))


def is_static(shape: Shape) -> bool:
    return all(type(size) is int or (isinstance(size, Symbolic) and size.is_known) for size in shape)


def _broadcast(*sizes: Size) -> Size:
    fixed = dict.fromkeys(size for size in sizes if not isinstance(size, Dim) and size != 1)
    if len(fixed) > 1:
        raise InvalidValueError(f"the sizes {sorted(map(int, fixed))} do not broadcast")
    if fixed:
        return next(iter(fixed))
    parts: set[Dim] = set()
    for size in sizes:
        if isinstance(size, Dim):
            atom = size.atom
            parts.update(atom.arguments if atom and atom.kind == "broadcast" else [size])
    return _of_atom("broadcast", *sorted(parts, key=repr)) if len(parts) > 1 else parts.pop() if parts else 1


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: Shape = ()
    for shape in shapes:
        if not shape or shape == result:
            continue
        rank = max(len(shape), len(result))
        pairs = zip((1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + shape)
        try:
            result = tuple(a if a == b or b == 1 else b if a == 1 else _broadcast(a, b) for a, b in pairs)
        except InvalidValueError:
            raise InvalidValueError(
                f"expected shapes that broadcast, got {' and '.join(map(format_shape, shapes))}"
            ) from None
    return result


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floordiv": _floordiv,
    "max": maximum,
    "min": minimum,
    "broadcast": _broadcast,
}


def substitute(item: Any, sizes: Mapping[Atom, Any]) -> Any:
    """`item` with the given symbols replaced, in a dim or anywhere in nested tuples."""
    if type(item) is tuple:
        return tuple([substitute(part, sizes) for part in item])
    if not isinstance(item, Dim):
        return item
    return sum(factor * math.prod(_substitute_atom(atom, sizes) for atom in atoms) for atoms, factor in item.terms)


def _substitute_atom(atom: Atom, sizes: Mapping[Atom, Any]) -> Any:
    if atom.kind in SYMBOL_KINDS:
        return sizes[atom] if atom in sizes else _of_atom(atom.kind, *atom.arguments)
    return FUNCTIONS[atom.kind](*substitute(atom.arguments, sizes))


def symbols_in(item: Any) -> Iterator[Atom]:
    if type(item) is tuple:
        for part in item:
            yield from symbols_in(part)
    elif isinstance(item, Dim):
        for atoms, _ in item.terms:
            for atom in atoms:
                yield from [atom] if atom.kind in SYMBOL_KINDS else symbols_in(atom.arguments)


def as_size(value: Any, what: str = "a size") -> Size:
    if isinstance(value, Symbolic):
        return value  # type: ignore[return-value]
    try:
        if not isinstance(value, bool | np.bool_):
            return operator.index(value)
    except TypeError:
        pass
    raise InvalidTypeError(f"expected an int or a dim for {what}, got {value!r}")


def as_shape(shape: Any) -> Shape:
    """A tuple of sizes from one size or a sequence of them. Negative ints are left for the caller to judge."""
    is_sequence = isinstance(shape, tuple | list | range) or (isinstance(shape, np.ndarray) and shape.ndim == 1)
    return tuple([as_size(size, "a shape's entry") for size in (shape if is_sequence else [shape])])


def _may_be_size(n: Any) -> bool:
    return isinstance(n, Symbolic) and (not n.is_known or n >= 0)


def check_shape(shape: Any) -> Shape:
    if type(shape) is not tuple or not all((type(n) is int and n >= 0) or _may_be_size(n) for n in shape):
        raise InvalidValueError(f"expected a shape of sizes that are at least 0, got {shape!r}")
    if len(shape) > MAX_RANK:
        raise InvalidValueError(f"expected at most {MAX_RANK} axes, got {len(shape)}")
    if math.prod([size for size in shape if type(size) is int and size]) > MAX_ELEMENTS:
        raise OutOfMemoryError(f"expected a shape of at most 2**59 elements, got {format_shape(shape)}")
    return shape


def format_shape(shape: Shape) -> str:
    return f"[{','.join(map(str, shape))}]"
