"""Layers that hold other layers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from staticgraph.errors import InvalidTypeError, OutOfRangeError
from staticgraph.ir.context import converted
from staticgraph.ir.value import Value
from staticgraph.nn.arguments import listed
from staticgraph.nn.layer import Layer
from staticgraph.ops.operands import as_int


class LayerList(Layer):
    """A list of layers, whose parameters are named by position.

    >>> blocks = sg.nn.LayerList([sg.nn.Linear(8, 8) for _ in range(3)])
    """

    def __init__(self, layers: Iterable[Any] = ()) -> None:
        super().__init__()
        self._layers: list[Any] = []
        self.extend(layers)

    def _attributes(self) -> Mapping[str, Any]:
        others = {name: item for name, item in vars(self).items() if name != "_layers"}
        return {str(index): layer for index, layer in enumerate(self._layers)} | others

    def _checked(self, layer: Any) -> Any:
        if not callable(layer) or isinstance(layer, type):
            raise InvalidTypeError(f"{type(self).__name__}: expected a layer or a function, got {layer!r:.80}")
        return layer

    def append(self, layer: Any) -> Self:
        """Add a layer at the end."""
        return self.extend([layer])

    def extend(self, layers: Iterable[Any]) -> Self:
        """Add layers at the end."""
        self._layers += [self._checked(layer) for layer in listed(self, "layers", layers)]
        return self

    def insert(self, index: int, layer: Any) -> None:
        """Add a layer before position `index`."""
        self._layers.insert(index, self._checked(layer))

    def _position(self, index: int) -> int:
        if not -len(self) <= as_int(index, "a layer's position") < len(self):
            raise OutOfRangeError(f"{type(self).__name__}: there are {len(self)} layers, got index {index}")
        return index

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(*self._layers[index]) if isinstance(self, Sequential) else LayerList(self._layers[index])
        return self._layers[self._position(index)]

    def __setitem__(self, index: int, layer: Any) -> None:
        self._layers[self._position(index)] = self._checked(layer)

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers)


class Sequential(LayerList):
    """Layers, or plain functions, applied one after another.

    >>> net = sg.nn.Sequential(sg.nn.Linear(64, 128), sg.nn.ReLU(), sg.nn.Linear(128, 10))
    """

    def __init__(self, *layers: Any) -> None:
        super().__init__(layers)

    def forward(self, x: Any) -> Value:
        for layer in self._layers:
            x = layer(x) if isinstance(layer, Layer) else converted(layer)(x)
        return x
