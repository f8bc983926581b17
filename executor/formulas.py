"""Working out many extents at once, as each new shape must."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from staticgraph.ir.extents import Extent, Family, Monomial, Sizes, extents_in, replace_extents


class _Tape:
    """Straight-line steps from the values of a family's symbols to those of some monomials."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.cells: list[Any] = [0] * len(family.symbols)  # those values, then constants and the steps' results
        self.steps: list[tuple[int, Callable[..., Any], Callable[[list[Any]], Any]]] = []
        self._known: dict[Monomial | Extent, int] = {(number,): number for number in range(len(family.symbols))}

    def run(self, symbols: Sequence[int]) -> list[Any]:
        cells = [*symbols, *self.cells[len(symbols) :]]
        for result, function, arguments in self.steps:
            cells[result] = function(*arguments(cells))
        return cells

    def monomial(self, monomial: Monomial) -> int:
        """The number of the cell that is to hold it."""
        if monomial not in self._known:
            if len(monomial) == 1:
                _, function, arguments, _ = self.family.unknowns[monomial[0]]
                assert function is not None
                cell = self._step(function, *map(self._argument, arguments))
            elif monomial:
                cell = self._step(operator.mul, self.monomial(monomial[:1]), self.monomial(monomial[1:]))
            else:
                cell = self._constant(1)
            self._known[monomial] = cell
        return self._known[monomial]

    def _argument(self, item: Any) -> int:
        if isinstance(item, Extent):
            return self._polynomial(item)
        inner = list(extents_in(item))
        if not inner:
            return self._constant(item)

        def filled_in(*values: int) -> Any:
            return replace_extents(item, dict(zip(inner, values)).get)

        return self._step(filled_in, *map(self._argument, inner))

    def _polynomial(self, extent: Extent) -> int:
        if extent not in self._known:
            terms = [self._term(*term) for term in extent.terms]
            self._known[extent] = functools.reduce(functools.partial(self._step, operator.add), terms)
        return self._known[extent]

    def _term(self, monomial: Monomial, factor: int) -> int:
        if not monomial:
            return self._constant(factor)
        cell = self.monomial(monomial)
        return cell if factor == 1 else self._step(operator.mul, self._constant(factor), cell)

    def _constant(self, value: Any) -> int:
        self.cells.append(value)
        return len(self.cells) - 1

    def _step(self, function: Callable[..., Any], *arguments: int) -> int:
        self.steps.append((self._constant(None), function, _picker(arguments)))
        return self.steps[-1][0]


def _picker(cells: Sequence[int]) -> Callable[[list[Any]], Any]:
    """`itemgetter`, which gives a sequence even for one cell."""
    return operator.itemgetter(*cells) if len(cells) > 1 else operator.itemgetter(slice(cells[0], cells[0] + 1))


class Formulas:
    """Extents of one family, as a matrix of factors that multiplies the vector of their monomials."""

    def __init__(self, extents: Sequence[Extent]) -> None:
        monomials = sorted({monomial for extent in extents for monomial, _ in extent.terms})
        columns = {monomial: i for i, monomial in enumerate(monomials)}
        self.factors = np.zeros((len(extents), len(columns)), np.int64)
        for row, extent in enumerate(extents):
            for monomial, factor in extent.terms:
                self.factors[row, columns[monomial]] = factor
        self.tape = _Tape(extents[0].family)
        self.monomials = _picker([self.tape.monomial(monomial) for monomial in monomials])

    def __call__(self, sizes: Sizes) -> np.ndarray:
        """In int64, which holds every size and offset of a run that fits in memory."""
        return self.factors.dot(self.monomials(self.tape.run(sizes.symbols)))


class OpenWords:
    """Words of which some are extents."""

    def __init__(self, words: Sequence[int | Extent]) -> None:
        found = {i: word for i, word in enumerate(words) if isinstance(word, Extent)}
        numbers = {extent: number for number, extent in enumerate(dict.fromkeys(found.values()))}
        self.fixed = np.array([0 if i in found else word for i, word in enumerate(words)] if found else words, np.int64)
        self.places, self.choices = np.array(list(found), int), np.array([numbers[x] for x in found.values()], int)
        self.formulas = Formulas(list(numbers)) if found else None

    def __call__(self, sizes: Sizes) -> np.ndarray:
        words = self.fixed.copy()
        if self.formulas is not None:
            words[self.places] = self.formulas(sizes)[self.choices]
        return words
