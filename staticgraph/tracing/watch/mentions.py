"""What a function's bytecode names, and so may use."""

from __future__ import annotations

import dis
import functools
import re
import types
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from staticgraph.tracing.watch.reads import Use

_REFLECTIVE = frozenset({"getattr", "hasattr", "setattr", "delattr", "vars", "dir", "__dict__", "__getattribute__",
                         "__setattr__", "__reduce_ex__", "attrgetter", "globals"})  # fmt: skip


class Mentions(NamedTuple):
    """What a code object names, each with the first line that does."""

    globals: dict[str, tuple[Use, int]]
    attributes: dict[str, tuple[Use, int]]
    modules: list[str]
    is_reflective: bool  # it may use attributes that it does not name
    questions: list[tuple[str, str | None, int]]  # "type" or "id", the parameter that it is asked of, and the line


@functools.lru_cache(4096)
def mentions_of(code: types.CodeType) -> Mentions:
    found = Mentions({}, {}, [], not _REFLECTIVE.isdisjoint(code.co_names), [])
    takes_names = found.is_reflective or not {"format", "format_map", "methodcaller"}.isdisjoint(code.co_names)

    def add(table: dict[str, tuple[Use, int]], name: str, use: Use, line: int) -> None:
        if name not in table or table[name][0] < use:
            table[name] = (use, line)

    ops = [op for op in dis.get_instructions(code) if op.opname not in ("PRECALL", "PUSH_NULL", "EXTENDED_ARG")]
    for at, op in enumerate(ops):
        line = (op.positions and op.positions.lineno) or code.co_firstlineno
        if op.opname == "LOAD_GLOBAL" and op.argval in ("type", "id") and "NULL" in op.argrepr:  # it is being called
            is_whole_argument = ops[at + 2].opname == "CALL"
            found.questions.append((op.argval, _parameter(ops[at + 1], ops) if is_whole_argument else None, line))
        elif op.opname == "LOAD_ATTR" and op.argval == "__class__":
            found.questions.append(("type", _parameter(ops[at - 1], ops), line))
        use = Use.WRITE if op.opname.startswith(("STORE", "DELETE")) else Use.READ
        if op.opname.endswith(("_GLOBAL", "_GLOBALS", "LOAD_NAME")):
            add(found.globals, op.argval, use, line)
        elif op.opname == "IMPORT_NAME":
            found.modules.append(op.argval)
        elif op.opcode in dis.hasname and not op.opname.endswith("_NAME"):
            add(found.attributes, op.argval, use, line)
        elif op.opname == "LOAD_CONST" and (takes_names or _has_patterns(code)):
            for text in op.argval if isinstance(op.argval, tuple) else [op.argval]:
                for name in re.findall(r"\w+", text) if isinstance(text, str) else ():
                    add(found.attributes, name, Use.READ, line)
    return found._replace(is_reflective=found.is_reflective or _has_patterns(code))


def _parameter(load: dis.Instruction, ops: Sequence[dis.Instruction]) -> str | None:
    """The variable that the instruction loads, if it holds what the function was given."""
    stores = [op.argval for op in ops if op.opname.startswith(("STORE_FAST", "STORE_DEREF"))]
    stored = {name for names in stores for name in (names if isinstance(names, tuple) else [names])}
    is_variable = load.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and isinstance(load.argval, str)
    return load.argval if is_variable and load.argval not in stored else None


def _has_patterns(code: types.CodeType) -> bool:
    return dis.opmap["MATCH_CLASS"] in code.co_code[::2]


def inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    for part in code.co_consts:
        if isinstance(part, types.CodeType):
            yield part
            yield from inner_code(part)
