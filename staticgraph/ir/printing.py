"""Programs and figures about them as plain text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from staticgraph.ir.graph import Block, Op, Origin, Variable


def format_attr(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return np.array2string(value, separator=",", threshold=6, edgeitems=2).replace("\n", "").replace(" ", "")
    if isinstance(value, tuple):
        return f"[{','.join(map(format_attr, value))}]"
    return repr(value) if isinstance(value, str) else str(value)


def describe_origin(origin: Origin) -> str:
    """The user's op in words, as in "sqrt" or "the gradient of sqrt"."""
    if origin.role == "optimize":
        return f"the optimizer's {origin.op_type}"
    if origin.role != "backward":
        return origin.op_type
    return f"the gradient of {origin.op_type}" + (f" (order {origin.order})" if origin.order > 1 else "")


def format_text(text: str) -> str:
    """A user's text, quoted if it would break a line or act on a terminal."""
    return text if text.isprintable() else repr(text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_bytes(size: int) -> str:
    power = min((size.bit_length() - 1) // 10, 4) if size else 0
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size} B"


def format_table(heading: Sequence[str], rows: Sequence[Sequence[str]], numbers: int) -> list[str]:
    """The lines of a table whose first few columns hold numbers, which align to the right."""
    widths = [max(map(len, column)) for column in zip(heading, *rows)]
    return [
        "  ".join(
            cell.rjust(n) if i < numbers else cell.ljust(n) for i, (cell, n) in enumerate(zip(row, widths))
        ).rstrip()
        for row in (heading, *rows)
    ]


def _name(variable: Variable | None) -> str:
    if variable is None:
        return "None"
    return variable.name if variable.name.isprintable() and " " not in variable.name else repr(variable.name)


def _typed(variables: list[Variable]) -> str:
    return ", ".join(f"{_name(variable)}: {variable.spec}" for variable in variables)


def format_op(op: Op) -> str:
    arguments = [*map(_name, op.operands), *(f"{key}={format_attr(value)}" for key, value in op.attrs.items())]
    return f"{_typed(op.outputs)} = {op.type}({', '.join(arguments)})"


def format_block(
    block: Block, indent: str = "", ops: Sequence[Op] | None = None, declared: Sequence[Variable] | None = None
) -> Iterator[str]:
    """The lines of a block, or of only some of its ops and declarations."""
    yield f"{indent}block {block.idx}({_typed(block.inputs)}):" if block.inputs else f"{indent}block {block.idx}:"
    indent += "  "
    if block.parent is None:
        for variable in block.program.declared() if declared is None else declared:
            yield f"{indent}{variable.kind} {_typed([variable])}"
    role = "forward" if block.parent is None or not block.ops else block.ops[0].role
    for op in block.ops if ops is None else ops:
        if op.role != role:
            role = op.role
            yield f"{indent}# {role}"
        yield f"{indent}{format_op(op)}  # {format_text(op.source.brief)}"
        for inner in op.visible_blocks:
            yield from format_block(inner, indent + "  ")
    if block.outputs:
        yield f"{indent}return {', '.join(map(_name, block.outputs))}"
