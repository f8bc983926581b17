"""Sizes that stay open while a plan is made, so that one plan serves a whole family of shapes.

An `Extent` stands in for an int, and passes wherever one is annotated. It is a polynomial over the feeds' sizes, and it
also knows its value in the run that is being planned. Code that only does arithmetic on it needs no care. Otherwise:

- A comparison gives the truth for this run, and leaves a *guard*: the plan serves only the sizes that agree.
- `==` means provably equal, except that 0 and 1 are compared by value, since code treats those sizes specially.
- Whatever needs a real int, as `range` does, raises `NeedsFixedSize`, and planning starts again with that size fixed.

So a plan is always right, and planning from any of the sizes that it serves would give the same plan. A threshold that
only tunes speed should compare `typical(size)`, and a test of divisibility should be `divides`: those leave no guard.
"""

from __future__ import annotations

import copy
import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from staticgraph.ir.dims import Symbolic

T = TypeVar("T")
Monomial = tuple[int, ...]  # numbers of unknowns, highest first
Terms = tuple[tuple[Monomial, int], ...]  # the leading one first

SPREAD = 4  # how many times its typical value an open size may well be
_INTEGERS = (int, np.integer)
_ATOMIC = frozenset({int, float, str, bool, type(None)})


class NeedsFixedSize(Exception):
    """Something needs the value of a size that is open. `symbols` are the numbers of those that it depends on."""

    def __init__(self, size: Extent) -> None:
        super().__init__(f"the size {size} differs between the runs that this plan serves")
        self.symbols = size.family.symbols_of(size)


class Unknown(NamedTuple):
    """A symbol, or the result of a function of sizes."""

    name: str
    function: Callable[..., int] | None = None
    arguments: tuple[Any, ...] = ()
    is_choice: bool = False  # the planner chose it, so no op's meaning depends on its being 0 or 1


class Family:
    """The symbols of one plan, each at least 2, and the guards that making it has left."""

    def __init__(self, names: Sequence[str], values: Sequence[int], typical_values: Sequence[int]) -> None:
        self.unknowns = [Unknown(name) for name in names]
        self.guards: dict[Extent, None] = {}  # each must be at least 0
        self.is_sealed = False
        self.actual, self.typical = Sizes(self, values), Sizes(self, typical_values)
        self.results: dict[tuple[Any, ...], Any] = {}  # of arithmetic
        self._interned: dict[Terms, Extent] = {}
        self._numbers: dict[Unknown, int] = {}
        self.symbols = [self.polynomial([((number,), 1)]) for number in range(len(names))]

    def polynomial(self, terms: Iterable[tuple[Monomial, int]]) -> Any:
        totals: dict[Monomial, int] = {}
        for monomial, factor in terms:
            totals[monomial] = totals.get(monomial, 0) + factor
        kept = tuple(sorted([term for term in totals.items() if term[1]], key=_rank, reverse=True))
        if not kept or not kept[0][0]:
            return totals.get((), 0)
        if kept not in self._interned:
            self._interned[kept] = Extent(self, kept)
        return self._interned[kept]

    def call(self, function: Callable[..., int], arguments: tuple[Any, ...], is_choice: bool) -> Any:
        unknown = Unknown(function.__name__.strip("_"), function, arguments, is_choice)
        if unknown not in self._numbers:
            self._numbers[unknown] = len(self.unknowns)
            self.unknowns.append(unknown)
        return self.polynomial([((self._numbers[unknown],), 1)])

    def seal(self) -> list[Extent]:
        """The guards. From now on a comparison that they do not settle raises."""
        self.is_sealed = True
        self.results.clear()
        return list(self.guards)

    def symbols_of(self, size: Extent) -> frozenset[int]:
        found: set[int] = set()
        for number in size.unknowns:
            inner = list(extents_in(self.unknowns[number].arguments))
            found.update(*map(self.symbols_of, inner), [] if inner else [number])
        return frozenset(found)


def _rank(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    return len(term[0]), term[0]


class Sizes:
    """A value for each symbol of a family. Calling it puts them into anything that holds extents."""

    def __init__(self, family: Family, values: Sequence[int]) -> None:
        self.family, self.symbols = family, values
        self._monomials: dict[Monomial, int] = {(): 1} | {(number,): value for number, value in enumerate(values)}
        self._extents: dict[Extent, int] = {}

    def _of_monomial(self, monomial: Monomial) -> int:
        value = self._monomials.get(monomial)
        if value is None:
            if len(monomial) > 1:
                value = self._of_monomial(monomial[:1]) * self._of_monomial(monomial[1:])
            else:
                _, function, arguments, _ = self.family.unknowns[monomial[0]]
                assert function is not None
                value = function(*[item if type(item) is int else self(item) for item in arguments])
            self._monomials[monomial] = value
        return value

    def __call__(self, item: T) -> T:
        if not isinstance(item, Extent):
            return replace_extents(item, self)
        value = self._extents.get(item)
        if value is None:
            value = 0
            for monomial, factor in item.terms:
                value += factor * self._of_monomial(monomial)
            self._extents[item] = value
        return value  # type: ignore[return-value]


class Extent(Symbolic):
    """Equal polynomials of one family are one object."""

    __slots__ = ("family", "terms", "unknowns", "_is_large", "_is_choice")
    is_known = True
    __hash__ = object.__hash__

    def __init__(self, family: Family, terms: Terms) -> None:
        self.family, self.terms = family, terms
        self.unknowns = {number for monomial, _ in terms for number in monomial}
        unknowns = [family.unknowns[number] for number in self.unknowns]
        self._is_large = all(n > 0 for _, n in terms) and not any(u.function for u in unknowns)  # at least 2
        self._is_choice = any(unknown.is_choice for unknown in unknowns)

    def __repr__(self) -> str:
        def name(unknown: Unknown) -> str:
            sizes = [str(item) for item in unknown.arguments if isinstance(item, int | Extent)]
            return f"{unknown.name}({', '.join(sizes)})" if unknown.function else unknown.name

        parts = []
        for monomial, factor in self.terms:
            names = [name(self.family.unknowns[number]) for number in reversed(monomial)]
            parts.append("*".join([str(factor)] * (factor != 1 or not names) + names))
        return "+".join(parts).replace("+-", "-")

    def __deepcopy__(self, memo: object) -> Extent:
        return self

    # Arithmetic

    def _remembered(self, function: Callable[[Family, Terms, Terms], Any], other: Any) -> Any:
        key = (function, self, other)
        result = self.family.results.get(key, key)
        if result is key:
            result = self.family.results[key] = function(self.family, self.terms, _terms(other))
        return result

    def __add__(self, other: Any) -> Any:
        return self._remembered(_sum, other) if _is_whole(other) else super().__add__(other)

    def __mul__(self, other: Any) -> Any:
        return self._remembered(_product, other) if _is_whole(other) else super().__mul__(other)

    def __floordiv__(self, other: Any) -> Any:
        if not _is_whole(other):
            self._refuse()
        exact = self._remembered(_quotient, other)
        return self._rounded_quotient(self, other) if exact is None else exact

    def __rfloordiv__(self, other: Any) -> Any:
        if not _is_whole(other):
            self._refuse()
        return self._rounded_quotient(other, self) if other else 0

    def _rounded_quotient(self, a: Any, b: Any) -> Any:
        return self.family.call(operator.floordiv, (a, b), any(size._is_choice for size in extents_in((a, b))))

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __abs__(self) -> Any:  # type: ignore[override]
        return self if self >= 0 else -self

    # Comparisons

    def _is_nonnegative(self) -> bool:
        if self._is_large:
            return True
        family = self.family
        holds = family.actual(self) >= 0
        guard = self if holds else -1 - self
        if guard not in family.guards and not guard._is_large:
            if family.is_sealed:
                self._refuse()
            family.guards[guard] = None
        return holds

    def __ge__(self, other: Any) -> Any:
        if isinstance(other, float):
            return self >= math.ceil(other) if math.isfinite(other) else other < 0
        if not _is_whole(other):
            return NotImplemented
        difference = self - other
        return difference._is_nonnegative() if type(difference) is Extent else difference >= 0

    def __le__(self, other: Any) -> Any:
        return (-self).__ge__(-other) if isinstance(other, float) or _is_whole(other) else NotImplemented

    def __lt__(self, other: Any) -> Any:
        return not self >= other

    def __gt__(self, other: Any) -> Any:
        return not self <= other

    def __eq__(self, other: object) -> bool:
        if self is other or self._is_large or self._is_choice or not isinstance(other, _INTEGERS):
            return self is other
        is_equal = other in (0, 1) and self >= other and self <= other
        if is_equal and other == 1:  # an axis that is gone at these sizes
            self._refuse()
        return is_equal

    def __bool__(self) -> bool:  # type: ignore[override]
        return self != 0

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise NeedsFixedSize(self)

    __int__ = __float__ = __index__ = __round__ = __array__ = _refuse
    __and__ = __rand__ = __or__ = __ror__ = __lshift__ = __rlshift__ = __rshift__ = bit_length = _refuse


def _is_whole(number: Any) -> bool:
    return type(number) is Extent or isinstance(number, _INTEGERS)


def _terms(size: Any) -> Terms:
    return size.terms if type(size) is Extent else (((), int(size)),)


def _sum(family: Family, a: Terms, b: Terms) -> Any:
    return family.polynomial(a + b)


def _product(family: Family, a: Terms, b: Terms) -> Any:
    return family.polynomial((tuple(sorted(x + y, reverse=True)), m * n) for x, m in a for y, n in b)


def _quotient(family: Family, a: Terms, b: Terms) -> Any:
    """By long division; None if there is a remainder."""
    (divisor, scale), quotient, rest = b[0], [], a
    while rest[0][1]:
        left, factor = list(rest[0][0]), rest[0][1]
        for number in divisor:
            if number not in left:
                return None
            left.remove(number)
        if factor % scale:
            return None
        quotient.append((tuple(left), factor // scale))
        taken = _product(family, ((tuple(left), -factor // scale),), b)
        rest = _terms(family.polynomial(rest + _terms(taken)))
    return family.polynomial(quotient)


def typical(size: int) -> int:
    """What to tune for: the size's value in the middle of its family. It is no bound."""
    return max(size.family.typical(size), 1) if isinstance(size, Extent) else size


def generous(size: int) -> int:
    """What to plan for where erring low costs digits: about the most that the size is in its family."""
    return typical(size) * SPREAD if isinstance(size, Extent) else size


def divides(divisor: int, size: int) -> bool:
    """Whether the size is a multiple of the divisor, whatever the open sizes are."""
    if isinstance(size, Extent):
        return size._remembered(_quotient, divisor) is not None
    return size == 0 if isinstance(divisor, Extent) else size % divisor == 0


def by_divisibility(size: int) -> tuple[int, int]:
    """A key that sorts a size after its divisors."""
    return (len(size.terms[0][0]), abs(size.terms[0][1])) if isinstance(size, Extent) else (0, abs(size))


def common_factor(size: int | Extent) -> int:
    """The largest int that always divides the size."""
    return math.gcd(*(factor for _, factor in _terms(size)))


def common_divisor(*sizes: int) -> int:
    """`math.gcd`, as far as it can be proved."""
    extents: list[Any] = [size for size in sizes if isinstance(size, Extent)]
    factor = math.gcd(*map(common_factor, sizes))
    if not extents:
        return factor
    smallest, family = min(extents, key=by_divisibility), extents[0].family
    parts = [family.polynomial([((number,), 1)]) for number in sorted(smallest.unknowns)]
    for candidate in [smallest // common_factor(smallest), *parts]:
        if all(divides(candidate, size) for size in sizes):
            return candidate * common_divisor(*(size // candidate for size in sizes))
    return factor


def chosen(function: Callable[..., int], *arguments: Any) -> int:
    """`function(*arguments)`, left to each run if an argument holds an extent. The arguments are hashable."""
    extent = next(extents_in(arguments), None)
    return function(*arguments) if extent is None else extent.family.call(function, arguments, True)


def extents_in(item: object) -> Iterator[Extent]:
    """Those in tuples, lists and dataclasses, at any depth."""
    if type(item) is Extent:
        yield item
    elif isinstance(item, tuple | list):
        for part in item:
            if type(part) not in _ATOMIC:
                yield from extents_in(part)
    elif _is_record(item):
        yield from extents_in(list(vars(item).values()))


def holds_extents(item: object) -> bool:
    return next(extents_in(item), None) is not None


def replace_extents(item: Any, replacement: Callable[[Any], Any]) -> Any:
    """A copy of the item with another value for each of `extents_in(item)`."""
    kind = type(item)
    if kind in _ATOMIC:
        return item
    if kind is Extent:
        return replacement(item)
    if isinstance(item, tuple | list):
        parts = [part if type(part) is int else replace_extents(part, replacement) for part in item]
        return kind(parts) if kind is tuple or kind is list else kind(*parts)
    if _is_record(item) and holds_extents(item):
        item = copy.copy(item)
        vars(item).update({name: replace_extents(value, replacement) for name, value in vars(item).items()})
    return item


def _is_record(item: object) -> bool:
    return dataclasses.is_dataclass(type(item)) and type(item).__dataclass_params__.frozen  # type: ignore[attr-defined]


NO_SIZES = Family((), (), ()).actual  # for a step that has none open
