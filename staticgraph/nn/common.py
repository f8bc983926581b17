"""Dense layers, embeddings and dropout."""

from __future__ import annotations

from typing import Any

from staticgraph import ops
from staticgraph.ir.flags import checks_flags
from staticgraph.ir.value import DTypeLike, Initializer, Value, ValueLike
from staticgraph.nn.arguments import count, probability, require
from staticgraph.nn.initializer import Normal, XavierUniform
from staticgraph.nn.layer import Layer
from staticgraph.ops.operands import as_value


class Affine(Layer):
    """A layer with a `weight`, and a `bias` that is None if it has none."""

    weight: Any = None
    bias: Any = None

    def _create_weight(self, shape: Any, dtype: Any, initializer: Any, default: Any) -> None:
        self.weight = self.create_parameter(shape, dtype, initializer=default if initializer is None else initializer)

    def _create_bias(self, size: Any, dtype: Any, initializer: Any = None) -> None:
        self.bias = self._create("parameter", "b", size, dtype, 0 if initializer is None else initializer)
        self.bias.stop_gradient = False


class Linear(Affine):
    """`x @ weight + bias`. The weight is [in_features, out_features], Xavier-uniform; the bias starts at zero.

    >>> layer = sg.nn.Linear(784, 10)
    """

    @checks_flags
    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        weight_initializer: Initializer | None = None,
        bias_initializer: Initializer | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__()
        shape = count(self, "in_features", in_features), count(self, "out_features", out_features)
        self._create_weight(shape, dtype, weight_initializer, XavierUniform())
        if bias:
            self._create_bias(shape[1:], dtype, bias_initializer)

    def forward(self, x: ValueLike) -> Value:
        return ops.linear(x, self.weight, self.bias)


class Embedding(Affine):
    """Rows of a table, which starts as standard Gaussian draws.

    The id `padding_idx` gives zeros and no gradient. With `sparse`, an optimizer's step touches only the rows read.

    >>> vectors = sg.nn.Embedding(1000, 64)(ids)
    """

    @checks_flags
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        sparse: bool = False,
        *,
        weight_initializer: Initializer | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__()
        shape = count(self, "num_embeddings", num_embeddings), count(self, "embedding_dim", embedding_dim)
        if padding_idx is not None:
            count(self, "padding_idx", padding_idx, least=-shape[0])
            require(self, padding_idx < shape[0], f"a padding_idx below {shape[0]}", padding_idx)
            padding_idx %= shape[0]
        self.padding_idx, self.sparse = padding_idx, sparse
        self._create_weight(shape, dtype, weight_initializer, Normal())

    def forward(self, ids: ValueLike) -> Value:
        rows = ops.embedding(ids, self.weight, sparse=self.sparse)
        if self.padding_idx is None:
            return rows
        return ops.where(ops.expand_dims(ops.equal(ids, self.padding_idx), -1), 0, rows)


class Dropout(Layer):
    """`sg.dropout`. It is off after `eval()`, and in `clone(for_test=True)`."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = probability(self, "p", p)

    def forward(self, x: ValueLike) -> Value:
        return ops.dropout(x, self.p, self.training) if self.p else as_value(x)


class Flatten(Layer):
    """Merges the axes from `start_axis` to `stop_axis`, both included: by default all but the batch."""

    def __init__(self, start_axis: int = 1, stop_axis: int = -1) -> None:
        super().__init__()
        self.start_axis, self.stop_axis = start_axis, stop_axis

    def forward(self, x: ValueLike) -> Value:
        return ops.flatten(x, self.start_axis, self.stop_axis)
