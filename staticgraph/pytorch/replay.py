"""Running a graph's steps in our ops, eagerly or into a program."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from staticgraph.errors import UNKNOWN_SOURCE, user_source
from staticgraph.ir.context import context, using
from staticgraph.ir.graph import Origin
from staticgraph.ir.scopes import within
from staticgraph.ir.value import Spec
from staticgraph.ops.operands import as_value
from staticgraph.ops.views import with_shape
from staticgraph.pytorch import sizes
from staticgraph.pytorch.converters import CONVERTERS
from staticgraph.pytorch.steps import Formula, Function, Location, Ref, Step, map_leaves, refs_in


class Replay:
    """`values` holds what each Ref and Formula is in this call."""

    def __init__(self, is_training: bool) -> None:
        self.values: dict[Ref | Formula, Any] = {}
        self.is_training = is_training
        # A program in train mode holds eval mode's steps too, for its test clone.
        self.modes = (None, "eval") if not is_training else (None, "train", "eval" if context.block else None)

    def resolve(self, item: Any) -> Any:
        return map_leaves(self._resolve_leaf, item)

    def _resolve_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            return self.values.get(leaf)  # None, if only the other mode computes it
        if isinstance(leaf, Function):
            sizes_known = {key: value for key, value in self.values.items() if isinstance(key, Formula)}
            return functools.partial(self._call, leaf, sizes_known)
        if not isinstance(leaf, Formula):
            return leaf
        if leaf not in self.values:
            self.values[leaf] = sizes.calculate(leaf.function, list(self.resolve(leaf.operands)))
        return self.values[leaf]

    def _call(self, function: Function, sizes_known: Mapping[Any, Any], *arguments: Any) -> list[Any]:
        inner = Replay(self.is_training)
        inner.values.update([*sizes_known.items(), *zip(function.parameters, arguments, strict=True)])
        inner.run(function.steps, refs_in(function.outputs))
        return inner.resolve(function.outputs)

    def run(self, steps: Sequence[Step], kept: Sequence[Ref]) -> None:
        """Afterwards `values` has those that are `kept`. The others go after their last use, to save eager memory."""
        steps = [step for step in steps if step.only_in in self.modes]
        reads = [refs_in((step.args, step.kwargs)) for step in steps]
        last_use = {ref: index for index, refs in enumerate(reads) for ref in refs} | dict.fromkeys(kept)
        for index, step in enumerate(steps):
            with self.at(step.location):
                self.values.update(zip(step.outputs, self._results(step), strict=True))
            for ref in reads[index]:
                if last_use[ref] == index:
                    self.values.pop(ref, None)

    def at(self, location: Location) -> using:
        """Errors, profiles and pictures then name the module's own line and path."""
        scope = within(context.scope, location.module.replace(".", "/"), location.calls)
        source = user_source() if location.source == UNKNOWN_SOURCE else location.source
        return using(scope=scope, origin=Origin(source, scope, location.op.removesuffix("_"), context.role))

    def _results(self, step: Step) -> list[Any]:
        converter = CONVERTERS[step.op]
        specs = [Spec(self.resolve(ref.shape), ref.dtype) for ref in step.outputs]
        offered = {"result": specs[0], "results": specs, "is_training": self.is_training}
        kwargs = self.resolve(step.kwargs) | {name: offered[name] for name in converter.asks_for}
        results = converter.function(*self.resolve(step.args), **kwargs)
        results = results if isinstance(results, list | tuple) else [results]
        # PyTorch knows more about dynamic sizes than the ops can prove, and has its own rules for dtypes.
        return [with_shape(as_value(x, spec.dtype), spec.shape) for x, spec in zip(results, specs, strict=True)]
