"""Working out many extents at once, as each new shape must."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from staticgraph.ir.extents import Extent, Sizes


class Formulas:
    """Many extents of one family, to be worked out together in one product of a matrix and a vector."""

    def __init__(self, extents: Sequence[Extent]) -> None:
        self.monomials = sorted({monomial for extent in extents for monomial, _ in extent.terms})
        columns = {monomial: i for i, monomial in enumerate(self.monomials)}
        self.factors = np.zeros((len(extents), len(columns)), object)
        for row, extent in enumerate(extents):
            for monomial, factor in extent.terms:
                self.factors[row, columns[monomial]] = factor
        self.bounds = abs(self.factors).max(0, initial=0).tolist()
        self.narrow = self.factors.astype(np.int64) if max(self.bounds, default=0) < 2**63 else None

    def __call__(self, sizes: Sizes) -> np.ndarray:
        values = list(map(sizes.of_monomial, self.monomials))
        if self.narrow is not None and sum(map(operator.mul, self.bounds, map(abs, values))) < 2**63:
            return self.narrow @ np.array(values, np.int64)
        return self.factors @ np.array(values, object)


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
