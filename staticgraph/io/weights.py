"""Weights from any safetensors file."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from staticgraph.errors import InvalidTypeError, UnknownNameError, suggest
from staticgraph.io.disk import PathLike, as_path, reading
from staticgraph.io.tensors import RESERVED, read_tensors


def load_weights(path: PathLike, names: Iterable[str] | None = None) -> dict[str, np.ndarray]:
    """The tensors of any safetensors file by name, or only those in `names`. float16 and bfloat16 become float32.

    >>> weights = sg.load_weights("model.safetensors")
    >>> exe.scope[table.name] = weights["transformer.wte.weight"]
    """
    if names is not None:
        names = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        if not all(isinstance(name, str) for name in names):
            raise InvalidTypeError(f"load_weights: expected strings for names, got {names!r:.80}")
    with reading(path) as file:
        tensors, document = read_tensors(file)
        if names is None:
            names = [name for name in tensors if document is None or not name.startswith(RESERVED)]
        if missing := [name for name in names if name not in tensors]:
            raise UnknownNameError(
                f"load_weights: '{as_path(path)}' has no {', '.join(map(repr, missing))}{suggest(missing[0], tensors)}"
            )
        return {name: _widened(tensors.pop(name).array(name)) for name in dict.fromkeys(names)}


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype("float32") if array.dtype == "float16" else np.require(array, requirements="W")
