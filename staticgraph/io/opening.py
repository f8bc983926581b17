"""Opening any of our files, told apart by content."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from staticgraph.errors import InvalidValueError
from staticgraph.io import documents
from staticgraph.io.checkpoint import read_checkpoint
from staticgraph.io.disk import PathLike, reading
from staticgraph.io.inference import read_model
from staticgraph.io.program_json import read_text
from staticgraph.io.tensors import as_arrays, is_safetensors, read_tensors
from staticgraph.ir.graph import Variable
from staticgraph.ir.program import Program


class OpenedFile(NamedTuple):
    kind: str  # "program", "inference model", "checkpoint", or "weights" for another's safetensors file
    program: Program | None
    feed_names: list[str]
    fetch_targets: list[Variable]
    arrays: dict[str, np.ndarray]
    extra: Any = None


def open_file(path: PathLike) -> OpenedFile:
    """What a program's JSON, an inference model, a checkpoint or any safetensors file holds, whatever it is called."""
    with reading(path) as file:
        if not is_safetensors(file):
            if not file.read(4096).lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith(b"{"):  # UTF-16 too
                raise InvalidValueError("it is neither a program's JSON nor a safetensors file")
            file.seek(0)
            program = read_text(file.read())
            return OpenedFile("program", program, [v.name for v in program.declared() if v.kind == "data"], [], {})
        tensors, document = read_tensors(file)
        arrays = as_arrays(tensors)
        if document is None:
            return OpenedFile("weights", None, [], [], arrays)
        if document["format"] == documents.INFERENCE_MODEL:
            return OpenedFile("inference model", *read_model(arrays, document))
        checkpoint = read_checkpoint(arrays, document)
        return OpenedFile("checkpoint", None, [], [], checkpoint.state, checkpoint.extra)
