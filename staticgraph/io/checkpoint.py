"""Everything that a training run needs to carry on exactly, in one safetensors file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, overload

import numpy as np

from staticgraph.errors import InvalidTypeError, InvalidValueError, warn
from staticgraph.executor import Executor, Scope
from staticgraph.hints import hints_keywords
from staticgraph.io import documents
from staticgraph.io.disk import PathLike, as_path, reading
from staticgraph.io.extra import decode_extra, encode_extra
from staticgraph.io.program_reader import read_seed
from staticgraph.io.program_writer import STREAM_COUNT
from staticgraph.io.state import compare, scope_of, slots_of, state_of
from staticgraph.io.state_dicts import load_state_dict, save_state_dict
from staticgraph.io.tensors import read_ours, write_ours
from staticgraph.ir.flags import checks_flags
from staticgraph.ir.mpi import on_saving_rank
from staticgraph.ir.program import Program
from staticgraph.ir.seeds import chosen_seed
from staticgraph.passes.lower.step import random_state_name
from staticgraph.passes.rewriter.rebuild import check_program

_COUNTERS = ("grad/random/main", "grad/random/startup", "grad/random/test")


class Checkpoint(NamedTuple):
    state: dict[str, np.ndarray]
    counters: dict[str, np.ndarray]  # each a fallback seed and a count of runs
    seed: int | None  # the one that the user chose
    extra: Any


@overload
def save(program: Program, path: PathLike, executor: Executor | Scope, extra: Any = None) -> None: ...
@overload
def save(state_dict: Mapping[Any, Any], /, path: PathLike) -> None: ...
@hints_keywords
def save(program: Any, path: PathLike, executor: Executor | Scope | None = None, extra: Any = None) -> None:
    """Write the program's parameters, optimizer state, schedules, running statistics and random counters.

    `extra` is yours: numbers, strings and NumPy arrays in lists, tuples and dicts. The file is replaced atomically.
    In a data-parallel job only rank 0 writes it. The eager form is `save(state_dict, path)`, for a dict that holds
    the same things as `extra` may, and Tensors.

    >>> sg.save(main, "run.safetensors", exe, extra={"epoch": 3, "rng": rng.bit_generator.state})
    >>> sg.save({"net": net.state_dict(), "optimizer": optimizer.state_dict()}, "eager.safetensors")
    """
    if isinstance(program, Mapping):
        if executor is not None or extra is not None:
            raise InvalidTypeError("save: a state dict takes only a path; put anything else in the dict")
        return save_state_dict(program, as_path(path))
    if not isinstance(program, Program) and hasattr(program, "state_dict"):
        raise InvalidTypeError(
            f"save: expected a Program or a dict, got {type(program).__name__}; save its state_dict()"
        )
    program, path, scope = check_program(program, "save"), as_path(path), scope_of(executor, "save")

    def write() -> None:
        arrays: dict[str, np.ndarray] = {}
        document = {**documents.heading(documents.CHECKPOINT), "extra": encode_extra(extra, arrays)}
        if program.name_counts.get(STREAM_COUNT):
            arrays[random_state_name(program)] = np.array([program.entropy, 0], "int64")  # until its first run
            if (seed := chosen_seed(program)) is not None:
                document["seed"] = str(seed)
        with scope.lock:
            arrays |= state_of(program, scope) | {name: scope[name] for name in _COUNTERS if name in scope}
            write_ours(path, arrays, document)

    on_saving_rank(write)


@overload
def load(program: Program, path: PathLike, executor: Executor | Scope, strict: bool = True) -> Any: ...
@overload
def load(path: PathLike) -> dict[Any, Any]: ...
@checks_flags  # type: ignore[misc]
def load(program: Any = None, path: Any = None, executor: Executor | Scope | None = None, strict: bool = True) -> Any:
    """Put a checkpoint into the executor's scope, and return its `extra`. If this raises, nothing was loaded.

    The file must hold exactly the program's state. With `strict=False` the names that both have are loaded,
    and one whose shape or dtype differs is skipped with a warning. The eager form, `load(path)`, returns the dict that
    `save(state_dict, path)` wrote, with NumPy arrays for its Tensors.

    >>> net.set_state_dict(sg.load("eager.safetensors")["net"])
    """
    if executor is None and (program is None or path is None) and not isinstance(program, Program):
        return load_state_dict(path if program is None else program)
    program, scope = check_program(program, "load"), scope_of(executor, "load")
    with reading(path) as file:
        state, counters, seed, extra = read_checkpoint(*read_ours(file, documents.CHECKPOINT))
        mismatch = compare(slots_of(program), state)
        if strict and any(mismatch):
            raise InvalidValueError(f"it does not fit the program, so nothing was loaded; {mismatch}")
    if mismatch.misshapen:
        warn(f"load: skipped in '{as_path(path)}', {mismatch._replace(missing=[], unexpected=[])}")
    for name in (*mismatch.unexpected, *mismatch.misshapen):
        del state[name]
    counter = counters.get(random_state_name(program))
    if counter is not None and seed is not None and chosen_seed(program) is None:
        counter[0] = seed  # a script that resumes without seeding carries on the seeded run
    scope.install(state | counters)
    return extra


def read_checkpoint(arrays: dict[str, np.ndarray], document: dict[str, Any]) -> Checkpoint:
    required = {"format": str, "version": int, "sha256": str, "extra": object}
    documents.fields(document, "the checkpoint", required, {"seed": str})
    extra = decode_extra(document["extra"], arrays)
    counters = {name: arrays.pop(name) for name in _COUNTERS if name in arrays}
    for name, counter in counters.items():
        if counter.shape != (2,) or counter.dtype != "int64":
            raise documents.malformed(f"two int64 for the random counter {name!r}", counter)
    return Checkpoint(arrays, counters, read_seed(document["seed"]) if "seed" in document else None, extra)
