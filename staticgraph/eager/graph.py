"""What eager ops leave behind for the reverse walk.

Links point backwards only, so a graph is freed as soon as its last Tensor goes. Values are kept apart from the
links, as the arrays that each op saw, so nothing done to a Tensor later can change a gradient.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import staticgraph as sg
from staticgraph.autodiff.calls import Call
from staticgraph.errors import InvalidStateError, UnsupportedError
from staticgraph.ir.dims import Shape
from staticgraph.ir.dtypes import is_differentiable
from staticgraph.ir.graph import serials
from staticgraph.ops.registry import OpDef


class Vertex:
    """A Tensor's place in the graph. A leaf keeps the same one through every change of its value."""

    __slots__ = ("shape", "dtype", "op", "stop_gradient", "grad", "hooks", "keeps_grad", "__weakref__")

    def __init__(self, shape: Shape, dtype: np.dtype, op: Node | None) -> None:
        self.shape, self.dtype, self.op = shape, dtype, op
        self.stop_gradient, self.keeps_grad = False, op is None
        self.grad: Any = None
        self.hooks: tuple[Callable[[Any], Any], ...] = ()

    @property
    def primary(self) -> Vertex:
        return self

    def hidden_readers(self) -> list[Vertex]:
        """The results of the same converted call that were computed from this one, by ops that the graph lacks."""
        if self.op is None or "readers" not in self.op.attrs:
            return []
        outputs = self.op.outputs
        return [outputs[place] for place in self.op.attrs["readers"](outputs.index(self))]


def hidden_path_error() -> UnsupportedError:
    return UnsupportedError(
        "to_static: the function that returned this Tensor computed another result from it, and that part of its "
        "gradient cannot be seen from outside; take the gradient inside the function, or convert the two parts apart"
    )


class Node:
    """One eager op. `operands` has a Vertex for each input that needs a gradient, and None for the others."""

    __slots__ = ("definition", "attrs", "operands", "arrays", "results", "kernel", "serial", "_outputs")
    origin, blocks = None, ()  # which a recorded op has

    def __init__(
        self,
        definition: OpDef,
        attrs: Mapping[str, Any],
        operands: Sequence[Vertex | None],
        arrays: Sequence[Any] | None,
        results: Sequence[Any] | None,
        kernel: Any = None,
    ) -> None:
        self.definition, self.attrs, self.operands, self.kernel = definition, attrs, operands, kernel
        self.arrays: Any = arrays
        self.results: Any = results
        self.serial = next(serials)
        self._outputs: list[Any] = []

    def add_output(self, shape: Shape, dtype: np.dtype) -> Vertex:
        vertex = Vertex(shape, dtype, self)
        if not is_differentiable(dtype):
            vertex.stop_gradient = True
        self._outputs.append(weakref.ref(vertex))
        return vertex

    @property
    def outputs(self) -> list[Vertex]:
        return [reference() or _UNUSED for reference in self._outputs]

    def free(self) -> None:
        self.arrays = self.results = None

    def check_alive(self) -> None:
        if self.arrays is None:
            raise InvalidStateError(
                f"the graph at {self.definition.name} was freed by an earlier backward pass; pass retain_graph=True "
                "to that one, or detach() a value that is carried from step to step"
            )

    def recall(self) -> Call:
        """The op on Tensors that hold the values it saw, linked into the graph as they were."""
        self.check_alive()
        tensor = sg.Tensor
        outputs = []
        for place, (array, vertex) in enumerate(zip(self.results, self.outputs)):
            if vertex is _UNUSED and is_differentiable(array.dtype):  # dropped by the user, but a rule may read it
                vertex = Vertex(array.shape, array.dtype, self)
                self._outputs[place] = weakref.ref(vertex)
            outputs.append(tensor(array, None if vertex is _UNUSED else vertex))
        operands = [None if array is None else tensor(array, v) for array, v in zip(self.arrays, self.operands)]
        return Call(self.definition, operands, outputs, self.attrs)


_UNUSED = Vertex((), np.dtype(bool), None)  # stands for an output that nothing holds any more
