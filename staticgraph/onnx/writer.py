"""Building an ONNX graph: unique names, constants, and dims as tensors."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from staticgraph.errors import UnsupportedError
from staticgraph.ir import dims
from staticgraph.ir.dims import Atom, Dim
from staticgraph.ir.graph import Variable
from staticgraph.ir.value import Spec
from staticgraph.onnx.reading import ONNX_TYPES


class Writer:
    """A value is a name in the graph. Where one is expected, a written Variable or an array will do."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.taken, self.counts = set(reserved), dict[str, int]()
        self.nodes: list[onnx.NodeProto] = []  # of the graph being written
        self.names: dict[Variable, str] = {}
        self.shared: ChainMap[Any, str] = ChainMap()  # constants and sizes, with one map for each open graph
        self.symbols: ChainMap[Atom, Callable[[], str]] = ChainMap()  # how to write the size of each, as a vector of 1

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            self.counts[stem] = self.counts.get(stem, 0) + 1
            name = f"{stem}_{self.counts[stem]}"
        self.taken.add(name)
        return name

    def name_of(self, value: Any) -> str:
        if isinstance(value, Variable):
            return self.names[value]
        return "" if value is None else value if isinstance(value, str) else self.constant(value)

    def many(self, op_type: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        names = [self.name_of(value) for value in inputs]
        while names and not names[-1]:
            names.pop()
        outputs = [self.fresh(op_type) for _ in range(count)]
        self.nodes.append(helper.make_node(op_type, names, outputs, outputs[0], **attributes))
        return outputs

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        return self.many(op_type, 1, *inputs, **attributes)[0]

    def _once(self, key: Any, write: Callable[[], str]) -> str:
        if key not in self.shared:
            self.shared[key] = write()
        return self.shared[key]

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        key = (array.dtype, array.shape, array.tobytes())
        return self._once(key, lambda: self.op("Constant", value=numpy_helper.from_array(array)))

    def cast(self, value: Any, dtype: np.dtype) -> str:
        is_already = isinstance(value, Variable) and value.dtype is dtype
        return self.name_of(value) if is_already else self.op("Cast", value, to=ONNX_TYPES[dtype])

    def sizes(self, sizes: Sequence[Any]) -> str:
        """An int64 vector of ints and dims."""
        sizes = tuple(sizes)
        if not any(isinstance(size, Dim) for size in sizes):
            return self.constant(np.array(sizes, "int64"))
        if len(sizes) == 1:
            return self._once(sizes, lambda: self._polynomial(sizes[0]))
        return self._once(sizes, lambda: self.op("Concat", *[self.sizes([size]) for size in sizes], axis=0))

    def size(self, size: Any) -> str:
        """An int64 scalar."""
        return (
            self.op("Squeeze", self.sizes([size]), self.sizes([0]))
            if isinstance(size, Dim)
            else self.constant(np.int64(size))
        )

    def _fold(self, op_type: str, values: Sequence[str]) -> str:
        return functools.reduce(lambda a, b: self.op(op_type, a, b), values)

    def _polynomial(self, dim: Dim) -> str:
        if dim.atom is not None:
            return self._once(dim.atom, lambda: self._atom(dim.terms[0][0][0]))
        terms = []
        for atoms, factor in dim.terms:
            factors = [dims.from_terms([((atom,), 1)]) for atom in atoms] + [factor] * (factor != 1 or not atoms)
            terms.append(self._fold("Mul", [self.sizes([size]) for size in factors]))
        return self._fold("Add", terms)

    def _atom(self, atom: Atom) -> str:
        if atom.kind in dims.SYMBOL_KINDS:
            if atom not in self.symbols:
                raise UnsupportedError("the history of a while loop that leaves the loop or branch around it")
            return self.symbols[atom]()
        a, *others = (self.sizes([size]) for size in atom.arguments)
        if atom.kind == "floordiv":  # ONNX divides towards zero, and its Mod has the divisor's sign
            # ONNX Runtime's optimiser turns (1 / b) * c into c / b, even for integers.
            is_plain = all(map(dims.is_nonnegative, atom.arguments)) and atom.arguments[0] != 1
            return self.op("Div", a if is_plain else self.op("Sub", a, self.op("Mod", a, *others)), *others)
        if atom.kind == "broadcast":
            return functools.reduce(
                lambda a, b: self.op("Where", self.op("Equal", a, self.sizes([1])), b, a), others, a
            )
        return self.op(atom.kind.title(), a, *others)

    def reshape(self, value: Any, shape: Sequence[Any]) -> str:
        if sum(isinstance(size, Dim) for size in shape) == 1 and 0 not in shape:
            return self.op("Reshape", value, self.sizes([-1 if isinstance(size, Dim) else size for size in shape]))
        return self.op("Reshape", value, self.sizes(shape), allowzero=1)

    def subgraph(self, inputs: Sequence[Spec], outputs: Sequence[Spec], write: Callable[..., Any]) -> onnx.GraphProto:
        """The graph of what `write` makes from the names of its inputs. It may read the values around it."""
        outer, self.nodes = self.nodes, []
        self.shared, self.symbols = self.shared.new_child(), self.symbols.new_child()
        try:
            arguments = [self.fresh("argument") for _ in inputs]
            results = [self.op("Identity", result) for result in write(*arguments)]
            given, made = (
                [value_info(name, spec, names_dims=False) for name, spec in zip(names, specs, strict=True)]
                for names, specs in ((arguments, inputs), (results, outputs))
            )
            return helper.make_graph(self.nodes, self.fresh("graph"), given, made)
        finally:
            self.nodes, self.shared, self.symbols = outer, self.shared.parents, self.symbols.parents


def value_info(name: str, spec: Spec, names_dims: bool = True) -> onnx.ValueInfoProto:
    shape = [size if not isinstance(size, Dim) else str(size) if names_dims else None for size in spec.shape]
    return helper.make_tensor_value_info(name, ONNX_TYPES[spec.dtype], shape)
