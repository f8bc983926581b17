"""A function's syntax tree with its control flow turned into calls of `runtime`, which decides at trace time.

A branch or a loop body becomes an inner function that shares the variables. Line numbers are kept.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from staticgraph.tracing.convert.jumps import PREFIX, SCOPES, JumpLowering, jumps_out_of_finally, load, own_nodes
from staticgraph.tracing.watch.hook import RUNTIME
from staticgraph.tracing.watch.reads import Use

_ARITHMETIC = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Pow: "pow", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor",
    ast.MatMult: "matmul",
}  # fmt: skip
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
_FRAME_READERS = frozenset({"locals", "vars", "dir", "eval", "exec"})
_TALLIES = ("append", "extend", "add")
_EAGER_ATTRIBUTES = ("__class__", "stop_gradient")
_UNREPORTED = (ast.Match, ast.Import, ast.ImportFrom, ast.ClassDef)


def _is_vars_of(call: Any) -> bool:
    return call.func.id in ("vars", "dir") and bool(call.args)


def is_convertible(function: ast.FunctionDef | ast.Lambda) -> bool:
    """False where moving statements into inner functions would change what they mean."""
    for node in own_nodes(*(function.body if isinstance(function.body, list) else [function.body])):
        if isinstance(node, ast.Yield | ast.YieldFrom | ast.Await):
            return False
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in _FRAME_READERS and not _is_vars_of(node):
            return False
    return isinstance(function, ast.Lambda) or not jumps_out_of_finally(function)


def _bound_names(*nodes: ast.AST) -> set[str]:
    names: set[str] = set()
    comprehension_targets: set[ast.AST] = set()
    for node in own_nodes(*nodes):
        if isinstance(node, ast.comprehension):
            comprehension_targets.update(ast.walk(node.target))
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load) and node not in comprehension_targets:
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.MatchMapping) and node.rest:
            names.add(node.rest)
        elif isinstance(name := getattr(node, "name", None), str):  # def, class, except and match all bind so
            names.add(name)
    return names


def _only_indexed(loop: ast.AST) -> set[str]:
    """The names that the loop uses only as in `name[key]`."""
    indexed = {node.value for node in ast.walk(loop) if isinstance(node, ast.Subscript)}
    names = [node for node in ast.walk(loop) if isinstance(node, ast.Name)]
    return {node.id for node in names} - {node.id for node in names if node not in indexed}


def _arguments(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def define(name: str, parameters: Sequence[str], body: list[Any]) -> ast.FunctionDef:
    node: Any = ast.parse("def f(): pass").body[0]
    node.name, node.args, node.body = name, _arguments(*parameters), body or [ast.Pass()]
    return node


def _call(name: str, at: ast.AST, *arguments: Any) -> ast.expr:
    nodes: list[Any] = [item if isinstance(item, ast.AST) else ast.Constant(item) for item in arguments]
    call = ast.Call(ast.Attribute(load(RUNTIME), name, ast.Load()), nodes, [])
    for node in (call, call.func):  # only the first line, which is where errors are to point
        ast.copy_location(node, at)
        if at.end_lineno != at.lineno:  # type: ignore[attr-defined]
            node.end_lineno, node.end_col_offset = node.lineno, node.col_offset
    return call


def _delayed(node: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Lambda(_arguments(), node), node)


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _statement(call: ast.expr) -> ast.stmt:
    return ast.copy_location(ast.Expr(call), call)


def _binds(*nodes: ast.AST) -> bool:
    return any(isinstance(node, ast.NamedExpr) for node in own_nodes(*nodes))


def rewrite(function: Any, owner: str | None) -> Any:
    """Convert a `def` or a lambda in place. `owner` is the class whose private names it uses."""
    if is_convertible(function):
        _Rewriter(function, owner).rewrite()
    return function


class _Rewriter(ast.NodeTransformer):
    def __init__(self, function: Any, owner: str | None) -> None:
        self.function, self.owner, self.jumps = function, owner, JumpLowering()
        self.numbers: Iterator[int] = itertools.count()
        self.parameters = [node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)]
        self.globals: set[str] = set()
        self.nonlocals: set[str] = set()
        self.locals: set[str] = set()
        self.only_indexed: set[str] = set()  # by the loop at hand
        inner = [node for node in ast.walk(function) if isinstance(node, (*SCOPES, ast.GeneratorExp))][1:]
        self.captured = {node.id for scope in inner for node in ast.walk(scope) if isinstance(node, ast.Name)}

    def rewrite(self) -> None:
        function = self.function
        if isinstance(function, ast.Lambda):
            function.body = self.visit(function.body)
            return
        for node in own_nodes(*function.body):
            if isinstance(node, ast.Global | ast.Nonlocal):
                (self.globals if isinstance(node, ast.Global) else self.nonlocals).update(node.names)
        self.jumps.lower(function)
        self.locals = _bound_names(*function.body) - self.globals - self.nonlocals
        # An annotation makes a name local without giving it a value.
        own = [ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(0), None, 1) for name in sorted(self.locals)]
        writes = self.outer_writes(function.body, function)
        function.body = [*self.declarations(self.nonlocals), *own, *writes, *self.statements(function.body), ast.Pass()]

    def outer_writes(self, body: list[Any], at: ast.AST) -> list[ast.stmt]:
        """Report the globals and outer variables that the statements may set, before they do."""
        names = sorted(_bound_names(*body) & (self.globals | self.nonlocals))
        getters = [_delayed(ast.copy_location(load(name), at)) for name in names]
        return [_statement(_call("touch", at, getter, Use.WRITE.value)) for getter in getters]

    def declarations(self, shared: set[str]) -> list[ast.stmt]:
        lists = ((ast.Global, self.globals), (ast.Nonlocal, shared - self.globals))
        return [kind(sorted(names)) for kind, names in lists if names]

    def statements(self, nodes: Sequence[ast.stmt]) -> list[ast.stmt]:
        results = [self.visit(node) for node in nodes]
        return [node for result in results for node in (result if isinstance(result, list) else [result])]

    def visit(self, node: Any) -> Any:
        outside = self.only_indexed
        if isinstance(node, ast.For | ast.While):
            self.only_indexed = _only_indexed(node) - self.captured
        new, self.only_indexed = super().visit(node), outside
        return [_statement(_call("unreported", node)), new] if isinstance(node, _UNREPORTED) else new

    def inner(self, body: list[Any], at: ast.AST, *parameters: str) -> ast.FunctionDef:
        body = [*self.outer_writes(body, at), *self.statements(body)]
        shared = _bound_names(*body) & (self.locals | self.nonlocals | set(self.parameters))
        name = f"{PREFIX}block{next(self.numbers)}"
        return ast.copy_location(define(name, parameters, [*self.declarations(shared), *body]), at)

    def delegate(self, name: str, at: ast.stmt, blocks: list[ast.FunctionDef], *leading: Any) -> list[ast.stmt]:
        call = _call(name, at, *leading, *(load(block.name) for block in blocks))
        return [*blocks, ast.copy_location(ast.Expr(call), at)]

    def stops(self, loop: ast.stmt) -> ast.expr:
        return _delayed(ast.copy_location(ast.List([load(flag) for flag in self.jumps.stops[loop]], ast.Load()), loop))

    def visit_If(self, node: ast.If) -> Any:
        return self.delegate(
            "choose", node, [self.inner(node.body, node), self.inner(node.orelse, node)], self.visit(node.test)
        )

    def visit_While(self, node: ast.While) -> Any:
        test = self.inner([ast.copy_location(ast.Return(node.test), node)], node)
        return self.delegate("while_", node, [test, self.inner(node.body, node)], self.stops(node))

    def visit_For(self, node: ast.For) -> Any:
        take = ast.copy_location(ast.Assign([node.target], load(PREFIX + "item")), node)
        body = self.inner([take, *node.body], node, PREFIX + "item")
        return self.delegate("for_", node, [body], self.visit(node.iter), self.stops(node))

    def visit_Global(self, node: ast.stmt) -> Any:
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def visit_FunctionDef(self, node: Any) -> Any:
        node.args.defaults = [self.visit(default) for default in node.args.defaults]
        node.args.kw_defaults = [default and self.visit(default) for default in node.args.kw_defaults]
        if not isinstance(node, ast.Lambda):
            node.decorator_list = [self.visit(decorator) for decorator in node.decorator_list]
        return rewrite(node, self.owner)

    visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: Any) -> Any:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_match_case(self, node: ast.match_case) -> Any:
        node.guard, node.body = node.guard and self.visit(node.guard), self.statements(node.body)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        plain = ast.Pass() if node.value is None else ast.Assign([node.target], node.value)
        return self.visit(ast.copy_location(plain, node))

    def is_local_item(self, target: ast.expr) -> bool:
        is_item = isinstance(target, ast.Subscript) and isinstance(target.value, ast.Name)
        return is_item and target.value.id in self.locals  # type: ignore[attr-defined]

    def set_item(self, node: Any, target: Any, operation: str | None) -> Any:
        """`x[i] = v` as `x = ...`, since a Variable is written once."""
        index = ast.Subscript(ast.Attribute(load(RUNTIME), "index", ast.Load()), self.visit(target.slice), ast.Load())
        name = target.value.id
        call = _call("set_item", node, self.visit(node.value), load(name), index, operation, name in self.only_indexed)
        return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], call), node)

    def visit_Assign(self, node: ast.Assign) -> Any:
        if len(node.targets) == 1 and self.is_local_item(node.targets[0]):
            return self.set_item(node, node.targets[0], None)
        return self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        name = "i" + _ARITHMETIC[type(node.op)].rstrip("_")
        if self.is_local_item(node.target):
            return self.set_item(node, node.target, name)
        if not isinstance(node.target, ast.Name):
            node.target, node.value = self.reported(node.target, Use.TALLY), self.visit(node.value)
            return node
        old = self.reported(ast.copy_location(load(node.target.id), node.target), Use.TALLY)
        call = _call("arithmetic", node, name, old, self.visit(node.value))
        return ast.copy_location(ast.Assign([node.target], call), node)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        self.generic_visit(node)
        return _call("arithmetic", node, _ARITHMETIC[type(node.op)], node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        self.generic_visit(node)
        name = {ast.Not: "not_", ast.USub: "negative", ast.Invert: "invert"}.get(type(node.op))
        return _call(name, node, node.operand) if name else node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> Any:
        node.type = node.type and self.visit(node.type)
        node.body = [_statement(_call("handling", node)), *self.statements(node.body)]
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        self.generic_visit(node)
        if _binds(*node.values[1:]):
            return node
        return _call(
            "and_" if isinstance(node.op, ast.And) else "or_", node, node.values[0], *map(_delayed, node.values[1:])
        )

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        self.generic_visit(node)
        if _binds(node.body, node.orelse):
            return node
        return _call("choose", node, node.test, _delayed(node.body), _delayed(node.orelse))

    def visit_Compare(self, node: ast.Compare) -> Any:
        self.generic_visit(node)
        first, right = node.ops[0], node.comparators[0]
        if len(node.ops) == 1 and type(first) not in _COMPARISONS and not _is_none(right):
            holds = _call("in_" if isinstance(first, ast.In | ast.NotIn) else "is_", node, node.left, right)
            return holds if isinstance(first, ast.In | ast.Is) else _call("not_", node, holds)
        names = [_COMPARISONS.get(type(op)) for op in node.ops]
        if None in names or _binds(*node.comparators[1:]):
            return node
        rest = [part for name, item in zip(names[1:], node.comparators[1:]) for part in (name, _delayed(item))]
        return _call("compare", node, node.left, names[0], node.comparators[0], *rest)

    def visit_Assert(self, node: ast.Assert) -> Any:
        self.generic_visit(node)
        node.test = _call("asserted", node, node.test)
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        use = Use.TALLY if getattr(node.func, "attr", None) in _TALLIES else Use.READ
        node.args, node.keywords = [self.visit(x) for x in node.args], [self.visit(x) for x in node.keywords]
        if isinstance(node.func, ast.Name) and node.func.id == "super":
            if not node.args and self.parameters:
                node.args = [load("__class__"), load(self.parameters[0])]
        else:
            node.func = _call("callee", node, self.reported(node.func, use))
        return node

    def visit_Name(self, node: Any) -> Any:
        return self.reported(node, Use.WRITE if isinstance(node.ctx, ast.Store) else Use.READ)

    visit_Attribute = visit_Subscript = visit_Name

    def reported(self, node: ast.expr, use: Use) -> Any:
        """The expression, telling the log of the variable, attribute or item that it uses."""
        if isinstance(node, ast.Name):
            is_own = node.id in self.locals or node.id in self.parameters or node.id.startswith(PREFIX)
            if is_own or not isinstance(node.ctx, ast.Load) or node.id in ("super", "__debug__"):
                return node
            touch = _call("touch", node, _delayed(copy.copy(node)), use.value)
            return ast.copy_location(ast.BoolOp(ast.Or(), [touch, node]), node)
        if isinstance(node, ast.Attribute) and node.attr in _EAGER_ATTRIBUTES and isinstance(node.ctx, ast.Load):
            return _call("eager_attribute", node, self.reported(node.value, Use.PASS), node.attr, use.value)
        if isinstance(node, ast.Attribute):
            is_private = self.owner and node.attr.startswith("__") and not node.attr.endswith("__")
            name = f"_{str(self.owner).lstrip('_')}{node.attr}" if is_private else node.attr
            node.value = _call("holder", node, self.reported(node.value, Use.PASS), name, use.value)
            return node
        if not isinstance(node, ast.Subscript):
            return self.visit(node)
        # Only a key with no effects can be evaluated twice. With any other, all of the container counts as read.
        key = copy.copy(node.slice) if isinstance(node.slice, ast.Constant | ast.Name) else ast.Constant(None)
        node.value = _call("container", node, self.reported(node.value, Use.PASS), key, use.value)
        node.slice = self.visit(node.slice)
        return node
