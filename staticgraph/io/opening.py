"""Opening any of our files, told apart by content."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from staticgraph.errors import InvalidValueError
from staticgraph.io import documents
from staticgraph.io.checkpoint import read_checkpoint
from staticgraph.io.disk import PathLike, reading
from staticgraph.io.inference import read_model
from staticgraph.io.layout import is_json, is_safetensors
from staticgraph.io.program_json import read_text
from staticgraph.io.tensors import TensorFile
from staticgraph.io.weights import read_index, read_shards
from staticgraph.ir.graph import Variable
from staticgraph.ir.program import Program


class OpenedFile(NamedTuple):
    kind: str  # "program", "inference model", "checkpoint", or "weights" for a state dict or another's file
    program: Program | None
    feed_names: list[str]
    fetch_targets: list[Variable]
    arrays: dict[str, np.ndarray]
    extra: Any = None


def open_file(path: PathLike) -> OpenedFile:
    """What a program's JSON, an inference model, a checkpoint or any safetensors file holds, whatever it is called."""
    with reading(path) as file:
        if (shards := read_index(file)) is not None:
            return OpenedFile("weights", None, [], [], read_shards(path, shards, list(shards)))
        if not is_safetensors(file):
            if not is_json(file):
                raise InvalidValueError("it is neither a program's JSON nor a safetensors file")
            program = read_text(file.read())
            return OpenedFile("program", program, [v.name for v in program.declared() if v.kind == "data"], [], {})
        stored = TensorFile(file)
        arrays, document = stored.read(stored.names), stored.document
        if document is None:
            return OpenedFile("weights", None, [], [], arrays)
        if document["format"] == documents.INFERENCE_MODEL:
            return OpenedFile("inference model", *read_model(arrays, document))
        if document["format"] == documents.STATE_DICT:
            return OpenedFile("weights", None, [], [], arrays)
        checkpoint = read_checkpoint(arrays, document)
        return OpenedFile("checkpoint", None, [], [], checkpoint.state, checkpoint.extra)
