"""Convolution layers. Inputs are [batch, channels, *space]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from staticgraph import ops
from staticgraph.ir.flags import checks_flags
from staticgraph.ir.value import DTypeLike, Initializer, Value, ValueLike
from staticgraph.nn.arguments import count, require
from staticgraph.nn.common import Affine
from staticgraph.nn.initializer import KaimingNormal
from staticgraph.ops.convolution import PADDING_MODES, Padding


class _Convolution(Affine):
    _axes = 2
    _is_transposed = False

    @checks_flags
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: Padding = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        *,
        padding_mode: str = "zeros",
        bias: bool = True,
        weight_initializer: Initializer | None = None,
        bias_initializer: Initializer | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__()
        inputs, outputs = count(self, "in_channels", in_channels), count(self, "out_channels", out_channels)
        groups = count(self, "groups", groups)
        require(self, inputs % groups == outputs % groups == 0, f"groups that divide {inputs} and {outputs}", groups)
        sizes = kernel_size if isinstance(kernel_size, tuple | list) else [kernel_size] * self._axes
        require(self, len(sizes) == self._axes, f"one kernel size, or {self._axes}", kernel_size)
        kernel = [count(self, "kernel_size", size) for size in sizes]
        modes = ["zeros"] if self._is_transposed else list(PADDING_MODES)
        require(self, padding_mode in modes, f"a padding_mode among {modes}", repr(padding_mode))
        self.options: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        self.padding_mode = padding_mode
        channels = (inputs, outputs // groups) if self._is_transposed else (outputs, inputs // groups)
        default = KaimingNormal(fan_in=inputs // groups * math.prod(kernel))
        self._create_weight((*channels, *kernel), dtype, weight_initializer, default)
        if bias:
            self._create_bias([outputs], dtype, bias_initializer)


class Conv1D(_Convolution):
    """`sg.conv1d`. The weight is [out_channels, in_channels / groups, kernel_size], Kaiming-normal."""

    _axes = 1

    def forward(self, x: ValueLike) -> Value:
        return ops.conv1d(x, self.weight, self.bias, padding_mode=self.padding_mode, **self.options)


class Conv2D(_Convolution):
    """`sg.conv2d`. The weight is [out_channels, in_channels / groups, height, width], Kaiming-normal.

    >>> layer = sg.nn.Conv2D(3, 16, 3, padding=1)
    """

    def forward(self, x: ValueLike) -> Value:
        return ops.conv2d(x, self.weight, self.bias, padding_mode=self.padding_mode, **self.options)


class Conv3D(_Convolution):
    """`sg.conv3d`. The weight is [out_channels, in_channels / groups, depth, height, width], Kaiming-normal."""

    _axes = 3

    def forward(self, x: ValueLike) -> Value:
        return ops.conv3d(x, self.weight, self.bias, padding_mode=self.padding_mode, **self.options)


class Conv2DTranspose(_Convolution):
    """`sg.conv_transpose2d`. The weight is [in_channels, out_channels / groups, height, width].

    >>> double = sg.nn.Conv2DTranspose(16, 8, 2, stride=2)
    """

    _is_transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        output_padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, **options)
        self.options["output_padding"] = output_padding

    def forward(self, x: ValueLike) -> Value:
        return ops.conv_transpose2d(x, self.weight, self.bias, **self.options)
