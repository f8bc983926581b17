"""Words that are to hold the addresses of code. They are filled in late, so that all the code is compiled together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from staticgraph.executor.native.codegen import jit


class Link:
    """Stands for an address that is known only once its `codes` are compiled. Asking for it compiles them."""

    @property
    def codes(self) -> Iterable[jit.Code]:
        raise NotImplementedError

    @property
    def address(self) -> int:
        raise NotImplementedError


Word = int | jit.Code | Link
_LATE = (jit.Code, Link)


class Table(Link):
    """Int64s that a kernel only reads. It keeps alive the code that they point to."""

    def __init__(self, words: Sequence[Word]) -> None:
        self.array = np.array([0 if isinstance(word, _LATE) else word for word in words], np.int64)
        self._links = {i: word for i, word in enumerate(words) if isinstance(word, _LATE)}
        self._is_filled = False

    @property
    def codes(self) -> Iterable[jit.Code]:
        return _codes_of(self._links.values())

    @property
    def address(self) -> int:
        if not self._is_filled:
            self.array[list(self._links)] = [link.address for link in self._links.values()]
            self._is_filled = True
        return self.array.ctypes.data


def linked(words: Sequence[Word], threads: int) -> list[int]:
    """The words with their addresses. Whatever is new is compiled, on up to so many threads."""
    jit.compile_all(_codes_of(words), threads)
    return [word.address if isinstance(word, _LATE) else word for word in words]


def _codes_of(words: Iterable[Word]) -> list[jit.Code]:
    codes: list[jit.Code] = []
    for link in dict.fromkeys(word for word in words if isinstance(word, _LATE)):
        codes += link.codes if isinstance(link, Link) else [link]
    return codes
