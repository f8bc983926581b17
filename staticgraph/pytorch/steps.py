"""What an imported module is kept as: a list of pure steps, each one call of a converter."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph.errors import Source
from staticgraph.ir.scopes import Level


@dataclasses.dataclass(eq=False)
class Ref:
    """Stands for one value, which an input, a weight or a step gives."""

    shape: tuple[Any, ...]  # of ints and Formulas
    dtype: np.dtype
    has_gradient: bool = False  # whether a gradient could flow through it
    is_weight: bool = False  # a parameter or buffer itself, before any write


@dataclasses.dataclass(frozen=True)
class Formula:
    """Arithmetic on dynamic sizes. An operand is a number, a Formula or a Ref; that of a "symbol" is its name."""

    function: str
    operands: tuple[Any, ...]


class Location(NamedTuple):
    """The PyTorch op behind a step, and where the module called it."""

    op: str
    source: Source
    module: str  # the path of the submodule, such as "encoder.layers.0"
    calls: tuple[Level, ...] = ()  # of the submodules that it is in


@dataclasses.dataclass(eq=False)
class Step:
    """`outputs = CONVERTERS[op](*args, **kwargs)`, with Refs and Formulas anywhere in the arguments."""

    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Ref]
    location: Location
    has_effect: bool = False  # it runs even if nothing reads its result
    only_in: str | None = None  # "train" or "eval", for a step that the other mode does not take


@dataclasses.dataclass(eq=False, repr=False)
class Function:
    """Steps that read only `parameters`: a branch, a loop's body or a gradient rule. Converters get a callable."""

    parameters: list[Ref]
    steps: list[Step]
    outputs: list[Any]


class Guard(NamedTuple):
    """Something that the trace assumed about the dynamic sizes."""

    condition: Formula
    text: str


@dataclasses.dataclass
class Graph:
    inputs: list[Any]  # for each leaf of the arguments a Ref, or the Python value that the trace holds for
    weights: dict[str, Ref]  # parameters and buffers, by name
    steps: list[Step]
    outputs: dict[str, Any]  # by their paths in the module's result
    eval_outputs: dict[str, Any]  # the same after `eval()`, when a module may return other things
    writes: dict[str, Ref]  # the new values of the weights that a call changes
    guards: list[Guard]

    def __deepcopy__(self, memo: Any) -> Graph:
        return self  # it never changes


def map_leaves(function: Callable[[Any], Any], item: Any) -> Any:
    """`item` with `function` applied to all that its lists, tuples and dicts hold."""
    if isinstance(item, dict):
        return {key: map_leaves(function, part) for key, part in item.items()}
    if isinstance(item, list | tuple):
        parts = [map_leaves(function, part) for part in item]
        return parts if isinstance(item, list) else tuple(parts)
    return function(item)


def leaves_of(item: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, item)
    return found


def refs_in(item: Any) -> list[Ref]:
    found = []
    for leaf in leaves_of(item):
        if isinstance(leaf, Ref):
            found.append(leaf)
        elif isinstance(leaf, Formula):
            found += refs_in(leaf.operands)
    return found


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    """These steps and those of the Functions that they hold."""
    for step in steps:
        yield step
        for leaf in leaves_of(step.args):
            if isinstance(leaf, Function):
                yield from all_steps(leaf.steps)


def live_steps(steps: Sequence[Step], results: Iterable[Ref]) -> list[Step]:
    """The steps that have an effect or lead to one of the results."""
    needed, kept = set(results), []
    for step in reversed(steps):
        if step.has_effect or needed.intersection(step.outputs):
            needed.update(refs_in((step.args, step.kwargs)))
            kept.append(step)
    return kept[::-1]
