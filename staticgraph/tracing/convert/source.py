"""From a function's code to the code of its converted form, by way of its source."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import functools
import linecache
import types
import warnings
from collections.abc import Iterator
from typing import Any

from staticgraph.tracing.convert.rewriting import define, is_convertible, rewrite
from staticgraph.tracing.watch.hook import RUNTIME
from staticgraph.tracing.watch.mentions import inner_code

_CONVERTED = "_sg_converted"
_CALLING_CONVENTION = ("PUSH_NULL", "EXTENDED_ARG", "NOP", "NOT_TAKEN")


@functools.lru_cache(16)
def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)


def _functions(node: ast.AST, owner: str | None) -> Iterator[tuple[Any, str | None]]:
    """Each def and lambda, inner ones first, with the class whose private names it uses."""
    for child in ast.iter_child_nodes(node):
        yield from _functions(child, node.name if isinstance(node, ast.ClassDef) else owner)
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        yield node, owner


def _is_source_of(node: Any, code: types.CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = min([node.lineno, *(part.lineno for part in node.decorator_list)])
        return node.name == code.co_name and first == code.co_firstlineno
    if code.co_name != "<lambda>" or node.lineno != code.co_firstlineno:
        return False
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if c is not None and (a, c) != (b, d)]
    return bool(spans) and all(start <= first and last <= end for first, last in spans)


def _compile(node: Any, owner: str | None, code: types.CodeType) -> types.CodeType:
    """The code of a function that has the same free variables as `code`, and one for the runtime."""
    node.name, node.decorator_list = _CONVERTED, []
    tree: Any = ast.copy_location(define("outer", [*code.co_freevars, RUNTIME], [node]), node)
    if owner is not None:
        body, tree = [tree], ast.parse(f"class {owner}: pass").body[0]
        tree.body = body
    flags = code.co_flags & __future__.annotations.compiler_flag
    module = ast.fix_missing_locations(ast.Module([tree], []))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
    while found.co_name != _CONVERTED:
        found = [part for part in found.co_consts if isinstance(part, types.CodeType)][-1]
    return found.replace(co_name=code.co_name, co_qualname=code.co_qualname)


def _as_def(node: Any) -> Any:
    if isinstance(node, ast.FunctionDef):
        return copy.deepcopy(node)
    node = copy.deepcopy(node)
    function = ast.copy_location(define("", [], [ast.copy_location(ast.Return(node.body), node.body)]), node)
    function.args = node.args
    return function


def _outline(code: types.CodeType) -> list[Any]:
    """What the code does, less what depends on the text around it, such as how a method is looked up."""
    outline: list[Any] = []
    for op in dis.get_instructions(code):
        if isinstance(op.argval, types.CodeType):
            outline.append(_outline(op.argval))
        elif op.opcode in dis.hasname:
            outline.append((op.opname.partition("_")[0], op.argval))
        elif op.opcode in dis.hasjrel:
            outline.append((op.opname, sum(other.offset <= op.argval for other in _steps(code))))
        elif op.opname not in _CALLING_CONVENTION:
            text = repr(op.argval).rpartition("<locals>.")[2]  # an inner class's name says what is around it
            outline.append((op.opname, sorted(map(repr, op.argval)) if isinstance(op.argval, frozenset) else text))
    return outline


@functools.lru_cache(8)
def _steps(code: types.CodeType) -> list[dis.Instruction]:
    return [op for op in dis.get_instructions(code) if op.opname not in _CALLING_CONVENTION]


def _is_unedited(node: Any, owner: str | None, code: types.CodeType) -> bool:
    """Whether the function's text is still that of its loaded code. pytest's rewritten asserts have no such text."""
    if any(name.startswith("@py") for part in (code, *inner_code(code)) for name in part.co_names + part.co_varnames):
        return True
    return _outline(_compile(_as_def(node), owner, code)) == _outline(code)


@functools.lru_cache(1024)
def converted_code(code: types.CodeType, filename: str) -> types.CodeType | None:
    """None if the function has no source, cannot be converted, or has been edited since it was loaded."""
    linecache.checkcache(filename)
    try:
        tree = _parse("".join(linecache.getlines(filename)))
        for node, owner in _functions(tree, None):
            if _is_source_of(node, code):
                is_usable = is_convertible(node) and _is_unedited(node, owner, code)
                return _compile(rewrite(_as_def(node), owner), owner, code) if is_usable else None
    except (SyntaxError, ValueError):
        pass
    return None


def with_code(function: types.FunctionType, code: types.CodeType, runtime: Any) -> types.FunctionType:
    """A function that runs `code` on the globals, variables and defaults of `function`."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ())) | {RUNTIME: types.CellType(runtime)}
    closure = tuple(cells[name] for name in code.co_freevars)
    new = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new
