"""The ops whose inputs or meaning were different before opset 11."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

import staticgraph as sg
from staticgraph.errors import UnsupportedError
from staticgraph.onnx.converters import elementwise, layers, resize, shapes
from staticgraph.onnx.converters.table import CONVERTERS, Node, Numbers, Statistic, converts
from staticgraph.ops.operands import as_axis, as_value
from staticgraph.ops.views import with_trailing_axes


def _aligned_at(b: Any, axis: int, rank: int) -> Any:
    return with_trailing_axes(b, rank - as_axis(axis, rank) - b.ndim)


def _with_explicit_broadcast(op_type: str) -> None:
    """The second input's axes start at `axis`, where NumPy's rule would put them last."""
    modern = CONVERTERS[op_type]

    def convert(node: Node, a: Any, b: Any, *, axis: int | None = None, broadcast: int = 0) -> Any:
        b = _aligned_at(b, axis, a.ndim) if broadcast and axis is not None else b
        return modern.function(node, a, b) if modern.takes_node else modern.function(a, b)

    converts(op_type, until=6)(convert)


for _op_type in "Add Sub Mul Div Pow And Or Xor Equal Greater Less".split():
    _with_explicit_broadcast(_op_type)


@converts("Gemm", until=6)
def _gemm(
    a: Any, b: Any, c: Any, *, alpha: float = 1.0, beta: float = 1.0, broadcast: int = 0, transA: int = 0,
    transB: int = 0,
) -> Any:  # fmt: skip
    return layers.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)


@converts("PRelu", until=6)
def _prelu(x: Any, slope: Any) -> Any:
    """A vector has one slope for each channel."""
    return CONVERTERS["PRelu"].function(x, _aligned_at(slope, 1, x.ndim) if slope.ndim == 1 < x.ndim else slope)


@converts("Dropout", until=9)
def _dropout(node: Node, x: Any, *, is_test: int = 0, ratio: float = 0.5) -> Any:
    y, mask = elementwise.dropout(node, x, ratio, sg.constant(node.opset < 7 and not is_test))
    return y, as_value(mask, x.dtype)


@converts("BatchNormalization", until=8)
def _batch_normalization(
    node: Node, x: Any, scale: Any, bias: Any, mean: Statistic, variance: Statistic, *, epsilon: float = 1e-5,
    is_test: int = 0, momentum: float = 0.9, spatial: Literal[1] = 1,
) -> Any:  # fmt: skip
    """As in later opsets, the outputs that it lists tell the mode."""
    return layers.batch_normalization(node, x, scale, bias, mean, variance, epsilon=epsilon, momentum=momentum)


@converts("Pad", until=10)
def _pad(x: Any, *, pads: Any, mode: Literal["constant", "edge", "reflect"] = "constant", value: float = 0.0) -> Any:
    return shapes.pad(x, pads, as_value(value, x.dtype) if value else None, mode=mode)


@converts("Slice", until=9)
def _slice(node: Node, x: Any, *, starts: Any, ends: Any, axes: Any = None) -> Any:
    return shapes.slice_(node, x, sg.constant(np.int64(starts)), sg.constant(np.int64(ends)), axes)


@converts("Resize", "Upsample", until=10)
def _resize(x: Any, scales: Numbers, *, mode: Literal["nearest", "linear"] = "nearest") -> Any:
    """The nearest element is the one before along an axis that grows, and the one after along one that shrinks."""
    for rounding, own in (("ceil", [min(s, 1) for s in scales]), ("floor", [max(s, 1) for s in scales])):
        how: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        x = resize.resize(x, None, own, mode=mode, **how)
    return x


@converts("Scan", until=8)
def _scan(*inputs: Any, body: Any, num_scan_inputs: int, directions: Any = None) -> Any:
    raise UnsupportedError("the batched form of opset 8")
