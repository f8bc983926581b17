"""What a traced function returned and wrote, as a template that each call fills with its own Tensors."""

from __future__ import annotations

import copy
import types
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from staticgraph.autodiff.rows import RowSparse
from staticgraph.errors import UnsupportedError
from staticgraph.ir import nests
from staticgraph.ir.value import Value
from staticgraph.nn.layer import Layer
from staticgraph.tracing.convert.numbers import is_traced_number
from staticgraph.tracing.watch.guards import AS_KEY
from staticgraph.tracing.watch.places import COLLECTIONS, PLAIN, c_base, is_users
from staticgraph.tracing.watch.snapshots import is_traced, objects_in, parts_of

_COPIED = (*COLLECTIONS, tuple, frozenset, bytearray, np.ndarray, types.SimpleNamespace, RowSparse)


class Template:
    """`values` lists the traced values: first the `returned` ones of the result, then those that were written."""

    def __init__(self, result: Any, written: list[Any], outer: Container[int]) -> None:
        self.values: list[Any] = []
        self._prototype, self._outer = (result, written), outer
        self._seen: dict[int, Any] = {}
        self._kept: dict[int, Any] = {}  # what every call shares, by id, as `deepcopy` wants it
        self._leaves, self._structure = nests.flatten(result)
        self._is_flat = not written and _is_flat(result, outer)
        if self._is_flat:
            self.values = [leaf for leaf in self._leaves if type(leaf) not in PLAIN]
        else:
            self._find(result, is_returned=True)
        self.returned = len(self.values)
        self._find(written, is_returned=False)
        # A number that is written stays a Python number, where one that is only returned becomes a Tensor.
        self._numbers = {id(item) for item in objects_in([written], outer) if is_traced_number(item)}

    def _find(self, item: Any, is_returned: bool) -> None:
        if type(item) in PLAIN or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, dict | set | frozenset) and any(map(is_traced, objects_in([*item], self._outer))):
            raise UnsupportedError(f"to_static: {AS_KEY}")
        if is_traced(item) or (is_returned and isinstance(item, Value)):
            self.values.append(item)
        elif id(item) not in self._outer and _is_record(item):
            for part in parts_of(item):
                self._find(part, is_returned)
        elif id(item) in self._outer or not any(map(is_traced, objects_in([item], self._outer))):
            self._kept[id(item)] = item
        else:
            raise UnsupportedError(
                f"to_static: a {type(item).__name__} that holds a traced value outlives the call; "
                "return Tensors in tuples, lists, dicts or plain objects"
            )

    def keeps(self, item: Any) -> bool:
        return id(item) in self._kept

    def fill(self, tensors: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The result and the written values of one call."""
        if self._is_flat:
            given = iter(tensors)
            leaves = [leaf if type(leaf) in PLAIN else next(given) for leaf in self._leaves]
            return nests.unflatten(self._structure, leaves), []
        copies = dict(self._kept)
        for value, tensor in zip(self.values, tensors):
            copies[id(value)] = tensor.item() if id(value) in self._numbers else tensor
        return copy.deepcopy(self._prototype, copies)


def _is_flat(item: Any, outer: Container[int]) -> bool:
    """Whether it is just values in new tuples, lists and dicts, which are quick to build."""
    if type(item) in (tuple, list, dict) or (type(item).__bases__ == (tuple,) and hasattr(item, "_fields")):
        keys, parts = (item, item.values()) if type(item) is dict else ((), item)
        is_new = id(item) not in outer or isinstance(item, tuple)
        return is_new and all(type(key) in PLAIN for key in keys) and all(_is_flat(part, outer) for part in parts)
    return type(item) in PLAIN or is_traced(item) or isinstance(item, Value)


def _is_record(item: Any) -> bool:
    """Whether each call makes one of its own. A layer that the trace made is made only once."""
    if isinstance(item, _COPIED):
        return True
    is_data = is_users(type(item).__module__) or type(item).__module__ in ("argparse", "collections", "types")
    return c_base(type(item)) is object and is_data and not isinstance(item, Layer | type)
