"""A state dict, or a nest of them, in one safetensors file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from staticgraph.errors import InvalidTypeError, InvalidValueError
from staticgraph.io import documents
from staticgraph.io.disk import PathLike, reading
from staticgraph.io.extra import decode_extra, encode_extra
from staticgraph.io.tensors import RESERVED, read_ours, write_ours
from staticgraph.ir import nests
from staticgraph.ir.dtypes import DTYPES
from staticgraph.ir.mpi import on_saving_rank
from staticgraph.ir.value import Value


def save_state_dict(state: Mapping[Any, Any], path: PathLike) -> None:
    """Each array is a tensor named by its path of keys. The document holds the rest, with those names in between."""

    def write() -> None:
        tensors: dict[str, np.ndarray] = {}
        outline = _outline(state, (), tensors)
        places = [place for place, leaf in enumerate(nests.flatten(outline)[0]) if type(leaf) is _TensorName]
        document = {"state": encode_extra(outline, tensors), "tensors": places}
        write_ours(path, tensors, documents.heading(documents.STATE_DICT) | document)

    on_saving_rank(write)


class _TensorName(str):
    __slots__ = ()


def _outline(item: Any, keys: tuple[Any, ...], tensors: dict[str, np.ndarray]) -> Any:
    """`item` with a name for each array, which goes into `tensors`."""
    if len(keys) > documents.MAX_NESTING:
        raise InvalidValueError(f"save: the state is nested more than {documents.MAX_NESTING} deep, or holds itself")
    if isinstance(item, Mapping):
        return {key: _outline(part, (*keys, key), tensors) for key, part in item.items()}
    if isinstance(item, list | tuple):
        parts = [_outline(part, (*keys, index), tensors) for index, part in enumerate(item)]
        return parts if isinstance(item, list) else tuple(parts)
    if item is None or isinstance(item, int | float | str | np.integer | np.floating | np.bool_):
        return item
    name = ".".join(map(str, keys))
    if not isinstance(item, Value) and type(item) is not np.ndarray:
        raise InvalidTypeError(f"save: expected an array, a number or a string for {name!r}, got {type(item).__name__}")
    array = np.asarray(item, item.dtype.newbyteorder("<"), order="C")
    if array.dtype not in DTYPES:  # an array of bytes, say, which `encode_extra` takes or refuses
        return array
    name = f"{RESERVED}state/{len(tensors)}" if name in tensors or name.startswith(RESERVED) else name
    tensors[name] = array
    return _TensorName(name)


def load_state_dict(path: PathLike) -> dict[Any, Any]:
    with reading(path) as file:
        return read_state_dict(*read_ours(file, documents.STATE_DICT))


def read_state_dict(tensors: dict[str, np.ndarray], document: dict[str, Any]) -> dict[Any, Any]:
    required = {"format": str, "version": int, "sha256": str, "state": dict, "tensors": list}
    documents.fields(document, "the state dict", required)
    outline = documents.typed(decode_extra(document["state"], tensors), dict, "the state")
    leaves, structure = nests.flatten(outline)
    for place in document["tensors"]:
        name = leaves[place] if type(place) is int and 0 <= place < len(leaves) else None
        if type(name) is not str or name not in tensors:
            raise documents.malformed("the place of a tensor's name", place)
        leaves[place] = tensors[name]
    return nests.unflatten(structure, leaves)
