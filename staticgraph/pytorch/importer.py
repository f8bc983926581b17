"""The stages of an import, in order."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from staticgraph.errors import InvalidTypeError, UnsupportedError, warn
from staticgraph.ir.collector import without_collection
from staticgraph.ir.dtypes import is_differentiable
from staticgraph.pytorch import sizes
from staticgraph.pytorch.aliases import Cell
from staticgraph.pytorch.arguments import Signature
from staticgraph.pytorch.capture import Capture, capture
from staticgraph.pytorch.layer import TorchLayer, first_names
from staticgraph.pytorch.modes import merge_modes
from staticgraph.pytorch.patches import warn_of_hooks
from staticgraph.pytorch.steps import Graph, Guard, Ref, Step, all_steps, live_steps, refs_in
from staticgraph.pytorch.translate import Traced, Translator


@without_collection
def import_module(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> TorchLayer:
    if not isinstance(module, torch.nn.Module):
        raise InvalidTypeError(f"from_torch: expected a torch.nn.Module, got {type(module).__name__}")
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        raise InvalidTypeError(
            "from_torch: expected a tuple of example arguments, such as (x,), and a dict of keyword arguments, got "
            f"{type(args).__name__} and {type(kwargs).__name__}"
        )
    kwargs = dict(kwargs or {})
    _warn_of_losses(module)
    signature = Signature(_positional_names(module), args, kwargs)
    traced = capture(module, args, kwargs, dynamic_shapes, evaluating=False)
    graph = _translate(module, traced, signature)
    structures = [traced.structure] * 2
    if traced.reads_mode:
        evaluating = capture(module, args, kwargs, dynamic_shapes, evaluating=True)
        graph = merge_modes(graph, _translate(module, evaluating, signature))
        structures[1] = evaluating.structure
    return TorchLayer(module, graph, signature, *structures)


def _warn_of_losses(module: torch.nn.Module) -> None:
    hooks = [part._backward_hooks or part._backward_pre_hooks for part in module.modules()]
    if any(hooks) or any(parameter._backward_hooks for parameter in module.parameters()):
        warn_of_hooks()
    owners: dict[int, str] = {}
    for name, parameter in module.named_parameters():
        is_dense = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided
        if is_dense and parameter.data_ptr() and (other := owners.setdefault(parameter.data_ptr(), name)) != name:
            warn(f"from_torch: {other!r} and {name!r} share memory, but are trained apart; make them one Parameter")


def _positional_names(module: torch.nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in itertools.takewhile(lambda p: p.kind <= p.POSITIONAL_OR_KEYWORD, parameters)]


def _translate(module: torch.nn.Module, traced: Capture, signature: Signature) -> Graph:
    program = traced.program
    fakes = [node.meta.get("val") for node in program.graph.nodes]
    fake_mode = detect_fake_mode(pytree.tree_leaves(fakes)) or FakeTensorMode()
    translator, own_names = Translator(fake_mode), first_names(module)
    weights: dict[str, Ref] = {}
    cells: dict[str, Cell] = {}
    inputs, arguments, constants = [], [], []
    for spec, fake in zip(program.graph_signature.input_specs, fakes):
        if spec.kind == InputKind.USER_INPUT and not isinstance(fake, torch.Tensor):
            inputs.append(translator.plain(fake))
            arguments.append(fake)
        elif spec.kind == InputKind.USER_INPUT:
            inputs.append(_source(translator, fake, "an input", has_gradient=True))
            arguments.append(Traced(fake, Cell(inputs[-1])))
        elif spec.target in own_names:
            name = own_names[spec.target]
            if name not in weights:
                weights[name] = _source(translator, fake, repr(name), has_gradient=spec.kind == InputKind.PARAMETER)
                weights[name].is_weight, cells[name] = True, Cell(weights[name])
            arguments.append(Traced(fake, cells[name]))
        elif spec.kind == InputKind.CONSTANT_TENSOR:
            arguments.append(Traced(fake, translator.constant(program.constants[spec.target])))
            constants.append((spec.target, arguments[-1].cell, arguments[-1].cell.read()))
        else:
            raise UnsupportedError(f"from_torch: the module uses {spec.target!r}, which is not a tensor")
    results = translator.run(program.graph_module, arguments)
    outputs = {path: translator.plain(result) for path, result in zip(traced.paths, results, strict=True)}
    for name, cell, value in constants:
        if cell.read() is not value:
            raise UnsupportedError(
                f"from_torch: the module changes {name!r} in place; make it a buffer, so it is state"
            )
    writes = {name: cell.read() for name, cell in cells.items() if cell.read() is not weights[name]}
    steps = live_steps(translator.steps, refs_in((outputs, writes)))
    _report_unsupported(steps)
    return Graph(inputs, weights, steps, outputs, outputs, writes, _guards(program, fake_mode.shape_env, signature))


def _source(translator: Translator, fake: torch.Tensor, what: str, has_gradient: bool) -> Ref:
    try:
        ref = translator.ref_for(fake)
    except UnsupportedError as error:
        raise UnsupportedError(f"from_torch: {what} has {error.message}, which is not supported") from None
    ref.has_gradient = has_gradient and is_differentiable(ref.dtype)
    return ref


def _report_unsupported(steps: Sequence[Step]) -> None:
    lines: dict[str, None] = {}
    for step in all_steps(steps):
        if step.op == "unsupported":
            op, source, reason = step.location.op, step.location.source, step.args[0]
            detail = "" if reason in ("", op) else f" (needs {reason})"
            lines[f"\n  {op}{detail}, at {source}"] = None
    if lines:
        raise UnsupportedError(f"from_torch: the module uses ops that are not supported:{''.join(lines)}\n")


def _guards(program: torch.export.ExportedProgram, shape_env: Any, signature: Signature) -> list[Guard]:
    """What must hold of the dynamic sizes: their ranges, and each branch that Python took on one."""
    if shape_env is None:
        return []
    conditions = [shape_env.simplify(guard.expr) for guard in shape_env.guards]
    for symbol, bounds in program.range_constraints.items():
        conditions += [sympy.Ge(symbol, bounds.lower)] if bounds.lower.is_Integer else []
        conditions += [sympy.Le(symbol, bounds.upper)] if bounds.upper.is_Integer else []
    specs, nodes = program.graph_signature.input_specs, program.graph.nodes
    fakes = [node.meta["val"] for spec, node in zip(specs, nodes) if spec.kind == InputKind.USER_INPUT]
    labels = {
        size.node.expr: sympy.Symbol(f"{path}.shape[{axis}]")
        for path, fake in reversed(list(zip(signature.paths, fakes)))
        for axis, size in enumerate(getattr(fake, "shape", ()))
        if isinstance(size, torch.SymInt)
    }
    guards = []
    for condition in dict.fromkeys(conditions):
        if condition.free_symbols and not (free_unbacked_symbols(condition) or sizes.only_rules_out_0_or_1(condition)):
            text = str(condition)
            for expression, label in labels.items():
                text = text.replace(str(expression), label.name) if expression.is_Symbol else text
            guards.append(Guard(sizes.to_formula(condition, {}), text))
    return guards
