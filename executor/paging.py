"""Large arrays that are seldom read, kept in a temporary file so that they take no memory meanwhile.

A pretrained model's first weights are such: the startup program copies them to a Scope, and may be run again.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterable

import numpy as np

from staticgraph.executor.arrays import ALIGNMENT

MIN_PAGED_BYTES = 64 << 20  # of all the arrays together


class _PagedFile(mmap.mmap):
    """A read-only map of a file that has no name, so its pages can be dropped at any time."""


def paged_copies(arrays: Callable[[], Iterable[np.ndarray]], total_bytes: int) -> list[np.ndarray]:
    """Read-only copies in C order. They are in memory if they are small, or if the system has no room for a file."""
    if total_bytes >= MIN_PAGED_BYTES and hasattr(mmap, "MADV_DONTNEED"):
        try:
            return _in_a_file(arrays())
        except OSError:
            pass
    copies = [np.array(array, order="C") for array in arrays()]
    for copy in copies:
        copy.flags.writeable = False
    return copies


def _in_a_file(arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
    import tempfile  # which takes milliseconds

    places = []
    with tempfile.TemporaryFile() as file:
        for array in arrays:
            places.append((array.shape, array.dtype, file.tell()))
            file.write(np.ravel(array).view("uint8").data)
            file.write(bytes(-file.tell() % ALIGNMENT))
        file.flush()
        pages = _PagedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
    return [np.ndarray(shape, dtype, pages, offset) for shape, dtype, offset in places]


def page_out(arrays: Iterable[np.ndarray]) -> None:
    """Give back the memory that reading these took, if they are paged copies or views of them."""
    for pages in {id(owner): owner for owner in map(_owner, arrays) if isinstance(owner, _PagedFile)}.values():
        pages.madvise(mmap.MADV_DONTNEED)


def _owner(array: object) -> object:
    while isinstance(array, np.ndarray):
        array = array.base
    return array
