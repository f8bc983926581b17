"""A forward program and its weights in one safetensors file."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import numpy as np

from staticgraph.errors import InvalidValueError
from staticgraph.executor import Executor, Scope
from staticgraph.hints import hints_keywords
from staticgraph.io import documents
from staticgraph.io.disk import PathLike, as_path, reading
from staticgraph.io.forward import forward_part
from staticgraph.io.program_reader import read_program
from staticgraph.io.program_writer import write_program
from staticgraph.io.state import compare, install_beside, scope_of, slots_of, state_of
from staticgraph.io.tensors import RESERVED, read_ours, write_ours
from staticgraph.ir.graph import Variable
from staticgraph.ir.mpi import on_saving_rank
from staticgraph.ir.program import Program
from staticgraph.ir.value import Refs

_PROGRAM_TENSOR = RESERVED + "program"  # the header has no room for a large program


class InferenceModel(NamedTuple):
    program: Program
    feed_names: list[str]
    fetch_targets: list[Variable]
    state: dict[str, np.ndarray]


@hints_keywords
def save_inference_model(path: PathLike, feed_vars: Refs, fetch_vars: Refs, executor: Executor | Scope) -> None:
    """Write the ops from the feeds to the fetches, in test mode, with the weights that they read.

    >>> sg.save_inference_model("model.safetensors", [x], [logits], exe)
    """
    path, scope = as_path(path), scope_of(executor, "save_inference_model")

    def write() -> None:
        program, feeds, fetches = forward_part(feed_vars, fetch_vars, "save_inference_model")
        arrays: dict[str, np.ndarray] = {}
        text = json.dumps({**documents.heading(documents.PROGRAM), "program": write_program(program, arrays)})
        arrays[_PROGRAM_TENSOR] = np.frombuffer(text.encode(), "uint8")
        names = {"feeds": [v.name for v in feeds], "fetches": [v.name for v in fetches]}
        with scope.lock:
            write_ours(path, arrays | state_of(program, scope), documents.heading(documents.INFERENCE_MODEL) | names)

    on_saving_rank(write)


@hints_keywords
def load_inference_model(path: PathLike, executor: Executor | Scope) -> tuple[Program, list[str], list[Variable]]:
    """Put the model's weights into the executor's scope, and return (program, feed_names, fetch_targets).

    Nothing in the scope is overwritten: a weight whose name is taken gets a prefix such as `loaded_0/`.

    >>> program, feed_names, fetch_targets = sg.load_inference_model("model.safetensors", exe)
    >>> (scores,) = exe.run(program, feed={feed_names[0]: batch}, fetch_list=fetch_targets)
    """
    scope = scope_of(executor, "load_inference_model")
    with reading(path) as file:
        program, feed_names, fetch_targets, state = read_model(*read_ours(file, documents.INFERENCE_MODEL))
    install_beside(program, {slot: state[slot.name] for slot in slots_of(program)}, scope)
    return program, feed_names, fetch_targets


def read_model(arrays: dict[str, np.ndarray], document: dict[str, Any]) -> InferenceModel:
    required = {"format": str, "version": int, "sha256": str, "feeds": list, "fetches": list}
    documents.fields(document, "the model", required)
    if _PROGRAM_TENSOR not in arrays:
        raise InvalidValueError("it holds no program")
    inner = documents.parse(arrays[_PROGRAM_TENSOR].tobytes())
    documents.check_heading(inner, documents.PROGRAM)
    documents.fields(inner, "the model's program", {"format": str, "version": int, "program": dict})
    program = read_program(inner["program"], arrays)
    variables = program.global_block().vars
    for name in document["feeds"] + document["fetches"]:
        if documents.typed(name, str, "a feed or fetch") not in variables:
            raise documents.malformed("a variable of the program for a feed or fetch", name)
    if sorted(document["feeds"]) != sorted(v.name for v in program.declared() if v.kind == "data"):
        raise documents.malformed("the program's data for the feeds", document["feeds"])
    slots = slots_of(program)
    state = {name: array for name, array in arrays.items() if name in variables or not name.startswith(RESERVED)}
    if any(mismatch := compare(slots, state)):
        raise InvalidValueError(f"its weights do not fit its program; {mismatch}")
    return InferenceModel(program, document["feeds"], [variables[name] for name in document["fetches"]], state)
