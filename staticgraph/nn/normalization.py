"""Normalisation layers. Each has a `weight` that starts at one, and most a `bias` that starts at zero."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from staticgraph import ops
from staticgraph.ir.dims import format_shape, shapes_may_equal
from staticgraph.ir.flags import checks_flags
from staticgraph.ir.value import DTypeLike, ShapeLike, Value, ValueLike
from staticgraph.nn.arguments import count, number, probability, require
from staticgraph.nn.common import Affine
from staticgraph.ops.operands import as_value


class _Norm(Affine):
    def __init__(self, shape: ShapeLike, epsilon: float, weight: bool, bias: bool, dtype: DTypeLike | None) -> None:
        super().__init__()
        sizes = shape if isinstance(shape, tuple | list) else [shape]
        self.shape = tuple(count(self, "the size", size) for size in sizes)
        require(self, self.shape, "at least one size", shape)
        self.epsilon = number(self, "epsilon", epsilon)
        if weight:
            self._create_weight(self.shape, dtype, None, 1)
        if bias:
            self._create_bias(self.shape, dtype)

    def _over_last_axes(self, norm: Any, x: Any, *parameters: Any) -> Any:
        x, axes = as_value(x), len(self.shape)
        require(self, shapes_may_equal(x.shape[-axes:], self.shape), f"last axes of {format_shape(self.shape)}", x)
        if axes == 1:
            return norm(x, *parameters, self.epsilon)
        flat = [None if parameter is None else parameter.reshape(-1) for parameter in parameters]
        return norm(x.reshape(*x.shape[:-axes], math.prod(self.shape)), *flat, self.epsilon).reshape(x.shape)


class LayerNorm(_Norm):
    """Zero mean and unit variance over the last axes, which have `normalized_shape`."""

    @checks_flags
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        epsilon: float = 1e-5,
        *,
        affine: bool = True,
        bias: bool = True,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(normalized_shape, epsilon, affine, affine and bias, dtype)

    def forward(self, x: ValueLike) -> Value:
        return self._over_last_axes(ops.layer_norm, x, self.weight, self.bias)


class RMSNorm(_Norm):
    """Unit mean square over the last axes, which have `normalized_shape`. It has no bias."""

    @checks_flags
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        epsilon: float = 1e-6,
        *,
        affine: bool = True,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(normalized_shape, epsilon, affine, False, dtype)

    def forward(self, x: ValueLike) -> Value:
        return self._over_last_axes(ops.rms_norm, x, self.weight)


class GroupNorm(_Norm):
    """`sg.group_norm` of [batch, channels, ...].

    >>> norm = sg.nn.GroupNorm(8, 32)
    """

    @checks_flags
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        epsilon: float = 1e-5,
        *,
        affine: bool = True,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(count(self, "num_channels", num_channels), epsilon, affine, affine, dtype)
        self.num_groups = count(self, "num_groups", num_groups)
        require(self, num_channels % num_groups == 0, f"a number of groups that divides {num_channels}", num_groups)

    def forward(self, x: ValueLike) -> Value:
        return ops.group_norm(x, self.num_groups, self.weight, self.bias, self.epsilon)


class BatchNorm(_Norm):
    """`sg.batch_norm` of [batch, channels, ...], at any rank. `momentum` is the weight of the new batch.

    After `eval()`, and in `clone(for_test=True)`, it uses `running_mean` and `running_var` and leaves them alone.

    >>> y = sg.nn.BatchNorm2D(3)(images)
    """

    @checks_flags
    def __init__(
        self,
        num_features: int,
        momentum: float = 0.1,
        epsilon: float = 1e-5,
        *,
        affine: bool = True,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(count(self, "num_features", num_features), epsilon, affine, affine, dtype)
        self.momentum = probability(self, "momentum", momentum)
        self.running_mean = self._create("state", "mean", self.shape, dtype, 0)
        self.running_var = self._create("state", "variance", self.shape, dtype, 1)

    def forward(self, x: ValueLike) -> Value:
        statistics = self.running_mean, self.running_var
        return ops.batch_norm(x, *statistics, self.weight, self.bias, self.training, self.momentum, self.epsilon)
