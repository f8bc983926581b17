"""Convolution and pooling layers. Inputs are [batch, channels, *space]."""

from __future__ import annotations

import math
from typing import Any

from staticgraph import ops
from staticgraph.ir.dims import as_shape
from staticgraph.nn.arguments import count, require
from staticgraph.nn.common import Affine
from staticgraph.nn.initializer import KaimingNormal
from staticgraph.nn.layer import Layer
from staticgraph.ops.operands import as_value


class _Convolution(Affine):
    _axes = 2
    _is_transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        *,
        bias: bool = True,
        weight_initializer: Any = None,
        bias_initializer: Any = None,
        dtype: Any = "float32",
    ) -> None:
        super().__init__()
        inputs, outputs = count(self, "in_channels", in_channels), count(self, "out_channels", out_channels)
        groups = count(self, "groups", groups)
        require(self, inputs % groups == outputs % groups == 0, f"groups that divide {inputs} and {outputs}", groups)
        sizes = kernel_size if isinstance(kernel_size, tuple | list) else [kernel_size] * self._axes
        require(self, len(sizes) == self._axes, f"one kernel size, or {self._axes}", kernel_size)
        kernel = [count(self, "kernel_size", size) for size in sizes]
        self.options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        channels = (inputs, outputs // groups) if self._is_transposed else (outputs, inputs // groups)
        default = KaimingNormal(fan_in=inputs // groups * math.prod(kernel))
        self._create_weight((*channels, *kernel), dtype, weight_initializer, default)
        if bias:
            self._create_bias([outputs], dtype, bias_initializer)


class Conv1D(_Convolution):
    """`sg.conv1d`. The weight is [out_channels, in_channels / groups, kernel_size], Kaiming-normal."""

    _axes = 1

    def forward(self, x: Any) -> Any:
        return ops.conv1d(x, self.weight, self.bias, **self.options)


class Conv2D(_Convolution):
    """`sg.conv2d`. The weight is [out_channels, in_channels / groups, height, width], Kaiming-normal."""

    def forward(self, x: Any) -> Any:
        return ops.conv2d(x, self.weight, self.bias, **self.options)


class Conv2DTranspose(_Convolution):
    """`sg.conv_transpose2d`. The weight is [in_channels, out_channels / groups, height, width]."""

    _is_transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, **options)
        self.options["output_padding"] = output_padding

    def forward(self, x: Any) -> Any:
        return ops.conv_transpose2d(x, self.weight, self.bias, **self.options)


class _Pool(Layer):
    def __init__(self, kernel_size: Any, stride: Any = None, padding: Any = 0) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding

    def _along_one_axis(self, pool: Any, x: Any) -> Any:
        x = as_value(x)
        require(self, x.ndim == 3, "an input of shape [batch,channels,length]", x)
        stride = self.kernel_size if self.stride is None else self.stride
        window = (1, *as_shape(self.kernel_size)), (1, *as_shape(stride)), (0, *as_shape(self.padding))
        return pool(x[:, :, None], *window)[:, :, 0]


class MaxPool1D(_Pool):
    """The largest element of each window. `stride` defaults to `kernel_size`."""

    def forward(self, x: Any) -> Any:
        return self._along_one_axis(ops.max_pool2d, x)


class AvgPool1D(_Pool):
    """The mean of each window, padding included. `stride` defaults to `kernel_size`."""

    def forward(self, x: Any) -> Any:
        return self._along_one_axis(ops.avg_pool2d, x)


class MaxPool2D(_Pool):
    """`sg.max_pool2d`."""

    def forward(self, x: Any) -> Any:
        return ops.max_pool2d(x, self.kernel_size, self.stride, self.padding)


class AvgPool2D(_Pool):
    """`sg.avg_pool2d`."""

    def forward(self, x: Any) -> Any:
        return ops.avg_pool2d(x, self.kernel_size, self.stride, self.padding)
