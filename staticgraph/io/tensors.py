"""Safetensors files: anyone's, and ours, whose metadata holds one checksummed JSON document."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from staticgraph.errors import InvalidValueError
from staticgraph.io import documents, layout
from staticgraph.io.disk import PathLike
from staticgraph.io.layout import CODES, Stored
from staticgraph.ir.dtypes import is_complex

METADATA_KEY = "staticgraph"
RESERVED = "grad/"  # no user's name starts with this
_ESCAPED = RESERVED + "escaped/"
_COMPLEX = RESERVED + "complex/"  # safetensors has no complex128, so ours hold such an array as pairs of reals


class TensorFile:
    """An open file, of which only the header has been read. `document` is None unless the file is one of ours."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, (self._stored, metadata) = file, layout.read_header(file)
        self.document: dict[str, Any] | None = None
        self.names = {name: name for name in self._stored}  # each tensor's, with the one that it has in the file
        if METADATA_KEY in metadata:
            self.document = documents.parse(metadata[METADATA_KEY])
            documents.check_heading(
                self.document, documents.CHECKPOINT, documents.INFERENCE_MODEL, documents.STATE_DICT
            )
            self.names = {_unescape(name.removeprefix(_COMPLEX)): name for name in self._stored}

    def read(self, names: Iterable[str], widens: bool = False) -> dict[str, np.ndarray]:
        """These tensors. A file of ours is gone through to its end, for its checksum."""
        wanted, arrays = {self.names[name]: name for name in names}, {}
        digest = documents.digest_of(self.document or {})

        def digested(tensor: Stored) -> Iterator[bytes]:
            for piece in layout.pieces(self._file, tensor):
                if self.document is not None:
                    digest.update(piece)
                yield piece

        for name, tensor in self._stored.items():
            digest.update(_label(name, tensor.dtype, tensor.shape))
            if name in wanted:
                is_pairs = self.document is not None and name.startswith(_COMPLEX)
                dtype, shape = _from_pairs(name, tensor) if is_pairs else tensor[:2]
                arrays[name] = layout.array_from(wanted[name], dtype, shape, digested(tensor), widens)
            elif self.document is not None:
                for _ in digested(tensor):
                    pass
        if self.document is not None and self.document.get("sha256") != digest.hexdigest():
            raise InvalidValueError("it is damaged: its contents do not match their checksum")
        return {name: arrays[stored] for stored, name in wanted.items()}


def read_ours(file: BinaryIO, format: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    stored = TensorFile(file)
    if stored.document is None:
        raise InvalidValueError(f"it is a safetensors file but no {format}; sg.load_weights reads any such file")
    documents.check_heading(stored.document, format)
    return stored.read(stored.names), stored.document


def write_ours(path: PathLike, arrays: Mapping[str, np.ndarray], document: Mapping[str, Any]) -> None:
    """`arrays` are C-ordered, and of the dtypes in `CODES`."""
    arrays = dict(_as_pairs(_escape(name), array) for name, array in arrays.items())
    digest = documents.digest_of(document)
    for name in sorted(arrays):
        digest.update(_label(name, CODES[arrays[name].dtype], list(arrays[name].shape)))
        digest.update(layout.bytes_of(arrays[name]))
    text = json.dumps({**document, "sha256": digest.hexdigest()}, separators=(",", ":"))
    layout.write(path, arrays, {METADATA_KEY: text})


def _label(name: str, dtype: str, shape: list[int]) -> bytes:
    """What the checksum covers of a tensor, before its bytes."""
    return json.dumps([name, dtype, shape], separators=(",", ":")).encode()


def _as_pairs(name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
    return (_COMPLEX + name, array[..., None].view(array.real.dtype)) if is_complex(array.dtype) else (name, array)


def _from_pairs(name: str, tensor: Stored) -> tuple[str, list[int]]:
    code = {"F32": "C64", "F64": "C128"}.get(tensor.dtype)
    if code is None or tensor.shape[-1:] != [2]:
        raise documents.malformed(f"pairs of floats for {name!r}", tensor.shape)
    return code, tensor.shape[:-1]


def _escape(name: str) -> str:
    """Safetensors has no room for the name of its own metadata, nor for text that is not valid UTF-8."""
    is_plain = name != "__metadata__" and name.encode(errors="replace").decode() == name
    return name if is_plain else _ESCAPED + name.encode(errors="surrogatepass").hex()


def _unescape(name: str) -> str:
    if not name.startswith(_ESCAPED):
        return name
    try:
        return bytes.fromhex(name.removeprefix(_ESCAPED)).decode(errors="surrogatepass")
    except ValueError:
        raise documents.malformed("a name in hexadecimal", name) from None
