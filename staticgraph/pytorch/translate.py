"""From the graph that torch.export made to a list of pure steps.

An op in the table of converters becomes a step. Any other is decomposed by PyTorch's own rules, on the fake tensors
of the trace, until only such ops are left. What cannot be becomes an "unsupported" step, so that all are reported.
"""

from __future__ import annotations

import dataclasses
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import is_fake, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from staticgraph.errors import UNKNOWN_SOURCE, Source, UnsupportedError
from staticgraph.ir.dtypes import bool_, float64, int64, is_differentiable
from staticgraph.ir.scopes import Level
from staticgraph.pytorch import decomposing, sizes
from staticgraph.pytorch.aliases import Cell, Detached, Traced, View
from staticgraph.pytorch.converters import CONVERTERS, find_converter
from staticgraph.pytorch.converters.shapes import unchanged
from staticgraph.pytorch.regions import REGIONS
from staticgraph.pytorch.steps import Location, Ref, Step, leaves_of, map_leaves, refs_in
from staticgraph.pytorch.tensors import narrow_range, to_array, widened

_SYMBOLIC = {torch.SymInt: int64, torch.SymFloat: float64, torch.SymBool: bool_}
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_DETACHING = ("detach", "detach_", "data")


def fakes_of(item: Any) -> Any:
    return map_leaves(lambda leaf: leaf.fake if isinstance(leaf, Traced) else leaf, item)


def _shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage()._cdata == b.untyped_storage()._cdata


def _may_stand_for(value: Any, copy: Ref) -> bool:
    """Steps are pure, so a copy is needless, unless it is of a weight: eagerly that changes in place."""
    return isinstance(value, Ref) and not value.is_weight and (value.shape, value.dtype) == (copy.shape, copy.dtype)


def _location(node: torch.fx.Node, outer: Location) -> Location:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    module, calls = "", []
    for key, (path, kind) in node.meta.get("nn_module_stack", {}).items():
        if path:  # the key of a repeated call ends in @1, @2 and so on
            count, class_name = key.rpartition("@")[2], getattr(kind, "__name__", kind).rpartition(".")[2]
            calls.append(Level(path.removeprefix(f"{module}."), class_name, int(count) if count.isdecimal() else 0))
        module = path
    name = decomposing.short_name(node.target) if isinstance(node.target, OpOverload) else node.target.__name__
    return Location(name, Source(":".join(frames[-1])) if frames else outer.source, module, tuple(calls))


class Translator:
    def __init__(self, fake_mode: Any) -> None:
        self.fake_mode = fake_mode
        self.steps: list[Step] = []
        self.location = Location("from_torch", UNKNOWN_SOURCE, "")
        self.is_grad_enabled = True
        self._items: dict[Any, Ref] = {}  # the symbols that stand for the results of `item()`
        self._decomposing: list[Any] = []

    # Values

    def ref_for(self, fake: Any) -> Ref:
        if type(fake) in _SYMBOLIC:
            return Ref((), _SYMBOLIC[type(fake)])
        if free_unbacked_symbols(fake.shape):
            raise UnsupportedError("a shape that depends on data")
        if fake.layout != torch.strided:
            raise UnsupportedError(f"the layout {fake.layout}")
        return Ref(tuple(map(self.plain, fake.shape)), widened(fake.dtype))

    def plain(self, item: Any) -> Any:
        """One argument as a step holds it, free of PyTorch's objects."""
        if isinstance(item, Traced):
            return (item.cell if self.is_grad_enabled else Detached(item.cell, self.emit)).read()
        if type(item) in _SYMBOLIC:
            return sizes.to_formula(item.node.expr, self._items)
        return widened(item) if isinstance(item, torch.dtype) else item

    def constant(self, tensor: torch.Tensor) -> Cell:
        with unset_fake_temporarily():
            array = to_array(tensor, "a constant")
        return Cell(self.emit("constant", Ref(array.shape, widened(tensor.dtype)), array))

    def add_step(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any], likes: Sequence[Ref]) -> list[Ref]:
        if op in CONVERTERS and CONVERTERS[op].function is unchanged and _may_stand_for(args[0], likes[0]):
            return [args[0]]
        flows = op != "detach" and any(ref.has_gradient for ref in refs_in((args, kwargs)))
        outputs = [Ref(like.shape, like.dtype, flows and is_differentiable(like.dtype)) for like in likes]
        has_effect = op in CONVERTERS and bool(CONVERTERS[op].updates(*args))
        self.steps.append(Step(op, tuple(args), dict(kwargs), outputs, self.location, has_effect))
        return outputs

    def emit(self, op: str, like: Ref, *args: Any) -> Ref:
        return self.add_step(op, args, {}, [like])[0]

    # Graphs

    def run(self, module: torch.fx.GraphModule, arguments: Sequence[Any]) -> Any:
        """Translate a graph on these arguments, and return its results."""
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        values: dict[torch.fx.Node, Any] = dict(zip(placeholders, arguments, strict=True))
        outer = self.location
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(str(node.target))(module)
            elif node.op == "call_function":
                self.location = _location(node, outer)
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = self._node(node.target, args, kwargs, node.meta.get("val"))
        return torch.fx.map_arg(module.graph.output_node().args[0], values.__getitem__)

    def _node(self, target: Any, args: Any, kwargs: Any, result: Any) -> Any:
        if target is operator.getitem:
            return args[0][args[1]]
        try:
            if target in REGIONS:
                return REGIONS[target](self, result, *args)
            return self.call(target, args, kwargs, result)
        except UnsupportedError as error:
            return self._unsupported(target, error.message, args, result)

    def _unsupported(self, target: Any, reason: str, args: Any, result: Any) -> Any:
        """A step that is reported if anything needs its result."""
        operands = [leaf.cell.read() for leaf in leaves_of(args) if isinstance(leaf, Traced)]
        ref = self.emit("unsupported", Ref((), float64), reason, operands)
        self.steps[-1].has_effect = isinstance(target, OpOverload) and target._schema.is_mutable
        for symbol in free_unbacked_symbols([leaf for leaf in leaves_of(result) if leaf is not None]):
            self._items.setdefault(symbol, ref)
        return map_leaves(lambda fake: Traced(fake, Cell(ref)) if isinstance(fake, torch.Tensor) else fake, result)

    # Ops

    def call(self, op: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """Translate one op, whose fake `result` is known. Each tensor in that comes back as a Traced."""
        has_tensors = any(isinstance(leaf, torch.Tensor) for leaf in leaves_of(result))
        if not isinstance(op, OpOverload):
            if has_tensors:
                raise UnsupportedError("")
            return result  # arithmetic on sizes: the result's own expression says it all
        arguments = decomposing.by_name(op, args, kwargs)
        if decomposing.short_name(op) in _DETACHING:
            return self._rebound(op, args[0], Traced(result, Detached(args[0].cell, self.emit)))
        if op._schema.is_mutable:
            return self._call_in_place(op, arguments, result)
        if not has_tensors and not self._is_new_item(result):  # a size, or one of the trace's own assertions
            return result
        if not self.is_grad_enabled and self._returns_its_input(op, args, kwargs, result):
            return Traced(result, args[0].cell)
        return self._convert(op, arguments, result)

    def _returns_its_input(self, op: OpOverload, args: Any, kwargs: Any, result: Any) -> bool:
        """As `x.float()` may. The trace then reads this result for every later use of `x`, after `no_grad` too."""
        if not (args and isinstance(args[0], Traced) and isinstance(result, torch.Tensor)):
            return False
        with self.fake_mode:
            return _shares_memory(args[0].fake, result) and op(*fakes_of(args), **fakes_of(kwargs)) is args[0].fake

    def _is_new_item(self, result: Any) -> bool:
        return type(result) in _SYMBOLIC and bool(free_unbacked_symbols(result) - self._items.keys())

    def _rebound(self, op: OpOverload, old: Traced, new: Traced) -> Traced:
        if op._schema.is_mutable:
            old.fake, old.cell = new.fake, new.cell
        return new

    def _call_in_place(self, op: OpOverload, arguments: dict[str, Any], result: Any) -> Any:
        targets = [arguments[name] for name in decomposing.written_arguments(op)]
        pure = decomposing.pure_form(op)
        if torch.Tag.inplace_view in op.tags:  # such as `unsqueeze_`, which changes the shape and not the memory
            if pure is None or not pure.is_view:
                raise UnsupportedError("")
            return self._rebound(op, targets[0], self._convert(pure, arguments, result))
        if len(targets) == 1 and self._converter_for(op, arguments) is not None:
            values = [self._convert(op, arguments, targets[0].fake, may_alias=False)]
        elif pure is not None and len(targets) == len(pure._schema.returns) == 1 and isinstance(targets[0], Traced):
            names = [argument.name for argument in op._schema.arguments if not argument.is_out]
            given = dict(zip((argument.name for argument in pure._schema.arguments), map(arguments.get, names)))
            values = [self._convert(pure, decomposing.by_name(pure, (), given), targets[0].fake, may_alias=False)]
        else:
            return self._decompose(op, arguments, result)
        for target, value in zip(targets, values):
            new = self.emit("alias", self.ref_for(target.fake), value.cell.read())
            (target.cell if self.is_grad_enabled else Detached(target.cell, self.emit)).write(new)
        return Traced(result, targets[0].cell) if isinstance(result, torch.Tensor) else result

    def _converter_for(self, op: OpOverload, arguments: Mapping[str, Any]) -> str | None:
        args, kwargs = decomposing.converter_arguments(op, arguments)
        name = find_converter(str(op), fakes_of(args), fakes_of(kwargs))
        updated = [] if name is None else CONVERTERS[name].updates(*args)
        return name if all(item.cell.read().is_weight for item in updated) else None

    def _convert(self, op: OpOverload, arguments: dict[str, Any], result: Any, may_alias: bool = True) -> Any:
        name = self._converter_for(op, arguments)
        if name is None:
            return self._decompose(op, arguments, result, may_alias)
        fakes = leaves_of(result)
        args, kwargs = map_leaves(self.plain, decomposing.converter_arguments(op, arguments))
        outputs = self.add_step(name, args, kwargs, [self.ref_for(fake) for fake in fakes])
        if type(result) in _SYMBOLIC:
            self._items.update(dict.fromkeys(free_unbacked_symbols(result), outputs[0]))
            return result
        first = next(iter(arguments.values()), None)
        traced = []
        for index, (fake, output) in enumerate(zip(fakes, outputs)):
            if may_alias and isinstance(first, Traced) and _shares_memory(first.fake, fake):
                base = first.cell if self.is_grad_enabled else Detached(first.cell, self.emit)
                cell: Cell = self._view(base, Step(name, args, kwargs, outputs, self.location), index)
            elif values := narrow_range(fake.dtype):
                cell = Cell(self.emit("wrap_around", output, output, values.start, len(values)))
            else:
                cell = Cell(output)
            traced.append(Traced(fake, cell))
        return traced if isinstance(result, list | tuple) else traced[0]

    def _view(self, base: Cell, step: Step, index: int) -> View:
        def take(whole: Ref) -> Ref:
            is_same_dtype = whole.dtype == step.args[0].dtype  # or it is a table of positions
            likes = [like if is_same_dtype else dataclasses.replace(like, dtype=whole.dtype) for like in step.outputs]
            return self.add_step(step.op, (whole, *step.args[1:]), step.kwargs, likes)[index]

        return View(base, step.outputs[index], take, self.emit, CONVERTERS[step.op].put, *step.args[1:])

    def _decompose(self, op: OpOverload, arguments: dict[str, Any], result: Any, may_alias: bool = True) -> Any:
        inputs = [leaf for leaf in leaves_of(arguments) if isinstance(leaf, Traced)]
        for fake in leaves_of(result):
            if isinstance(fake, torch.Tensor):
                self.ref_for(fake)  # raises if we cannot hold it
        failure = UnsupportedError(decomposing.short_name(op) if self._decomposing else "")
        # A rule may call its own op on simpler arguments, but some go round in circles.
        for function in decomposing.decompositions(op) if self._decomposing.count(op) < 2 else ():
            start = len(self.steps)
            self._decomposing.append(op)
            try:
                parts = self._run_decomposition(function, op, arguments)
            except UnsupportedError as error:
                parts, failure = NotImplemented, error
            finally:
                self._decomposing.pop()
            if parts is not NotImplemented:
                pairs = zip(leaves_of(parts), leaves_of(result))
                adopted = [self._adopt(part, fake, inputs if may_alias else []) for part, fake in pairs]
                return adopted if isinstance(result, list | tuple) else adopted[0]
            if op._schema.is_mutable and len(self.steps) > start:  # it may have written already
                break
        raise failure

    def _adopt(self, part: Any, fake: Any, inputs: Sequence[Traced]) -> Any:
        """A decomposition's result, in the shape and memory that the op's own result has."""
        if not isinstance(part, Traced) or fake is None:
            if self._is_new_item(fake):
                self._items.update(dict.fromkeys(free_unbacked_symbols(fake), self._item_for(part, fake)))
            return fake
        if any(_shares_memory(fake, other.fake) for other in inputs):
            return Traced(fake, part.cell)
        return Traced(fake, Cell(self.emit("alias", self.ref_for(fake), part.cell.read())))

    def _item_for(self, number: Any, fake: Any) -> Ref:
        return self.emit("alias", self.ref_for(fake), self.plain(number))

    def _run_decomposition(self, function: Any, op: OpOverload, arguments: Mapping[str, Any]) -> Any:
        known: dict[int, Traced] = {}  # by the id of the fake tensor, which each entry keeps alive

        def fresh(leaf: Any) -> Any:
            """A tensor object of its own, since one fake may stand for several of the trace's tensors."""
            if not isinstance(leaf, Traced):
                return leaf
            fake = leaf.fake.detach()
            known[id(fake)] = Traced(fake, leaf.cell)
            return fake

        def traced(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            if id(leaf) not in known:
                real = leaf.constant if is_fake(leaf) else leaf
                if real is None:
                    raise UnsupportedError("")
                known[id(leaf)] = Traced(leaf, self.constant(real))
            return known[id(leaf)]

        def on_op(inner: OpOverload, args: Any, kwargs: Any, result: Any) -> None:
            args, kwargs = map_leaves(traced, (args, kwargs))
            for leaf in leaves_of(self.call(inner, args, kwargs, result)):
                if isinstance(leaf, Traced):
                    known[id(leaf.fake)] = leaf

        with self.fake_mode:
            given = map_leaves(fresh, arguments)
            args = [given[argument.name] for argument in op._schema.arguments if not argument.kwarg_only]
            kwargs = {name: value for name, value in list(given.items())[len(args) :] if value is not None}
            try:
                return map_leaves(traced, decomposing.Intercept(on_op).run(function, args, kwargs))
            except UnsupportedError:
                raise
            except Exception as error:  # the rule does not cover these arguments
                raise UnsupportedError(f"PyTorch's decomposition failed: {str(error).splitlines()[0]:.120}") from error
