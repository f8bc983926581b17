"""Which convolutions and poolings the back end claims, and with which kernel. The others become products and loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from staticgraph.executor.native.graph.kernel import NativeKernel, Rule
from staticgraph.executor.native.graph.layout import permuting
from staticgraph.executor.native.graph.nodes import View
from staticgraph.executor.native.graph.region import Region
from staticgraph.executor.native.kernels.convolution import depthwise, pooling, strided, winograd
from staticgraph.executor.native.kernels.convolution.geometry import Geometry, geometry_of
from staticgraph.ir.dtypes import float32
from staticgraph.ir.extents import chosen
from staticgraph.ir.graph import Op
from staticgraph.ir.value import Spec
from staticgraph.passes.tuning import Tuning

Measure = Callable[..., Geometry | None]  # takes the operands' types and the attrs
Translate = Callable[[Region, Geometry, list[View], Spec], View]


def _rule(measure: Measure, pays: Callable[[Geometry, Tuning], bool], translate: Translate) -> Rule:
    def is_worth_claiming(operands: Sequence[Spec | None], attrs: Mapping[str, Any], tuning: Tuning) -> bool:
        is_uniform = len({operand and operand.dtype for operand in operands}) == 1
        geometry = measure(*operands, **attrs) if is_uniform else None
        return geometry is not None and pays(geometry, tuning)

    def translate_op(region: Region, op: Op, operands: list[View]) -> View:
        geometry = measure(*(operand.spec for operand in op.operands), **op.attrs)
        assert geometry is not None
        return translate(region, geometry, operands, op.outputs[0].spec)

    return Rule(translate_op, pays=is_worth_claiming)


def _convolution(x: Spec, weight: Spec, **attrs: Any) -> Geometry | None:
    return geometry_of(x, weight.shape, None, attrs)


def _input_gradient(g: Spec, weight: Spec, size: tuple[int, ...], **attrs: Any) -> Geometry | None:
    x = Spec((g.shape[0], *size, weight.shape[1] * attrs["groups"]), g.dtype)
    return geometry_of(x, weight.shape, g.shape, attrs)


def _weight_gradient(x: Spec, g: Spec, shape: tuple[int, ...], **attrs: Any) -> Geometry | None:
    return geometry_of(x, shape, g.shape, attrs)


def _pooling(x: Spec, g: Spec | None = None, *, kernel_size: tuple[int, ...], **attrs: Any) -> Geometry | None:
    channels = x.shape[-1]
    return geometry_of(x, (channels, 1, *kernel_size), g and g.shape, {**attrs, "groups": channels})


def _has_kernel(g: Geometry, tuning: Tuning) -> bool:
    return depthwise.applies(g) or winograd.pays(g, tuning)


def _workspace_size(kernel: winograd.Convolution | winograd.WeightGradient) -> int:
    return kernel.workspace_bytes // float32.itemsize


def _by_winograd(plan: winograd.Planner, region: Region, g: Geometry, operands: list[View], result: Spec) -> View:
    kernel = plan(g, region.target, region.threads, region.tuning)
    workspace = Spec((chosen(_workspace_size, kernel),), float32)
    return region.call("winograd", kernel, list(map(region.dense, operands)), [result, workspace])[0]


def _filtered(
    region: Region, kernel: NativeKernel, name: str, operands: list[View], result: Spec | View, taps: int
) -> View:
    """The result of a kernel that takes an image, and the weight with its taps first."""
    image, weight = operands
    filters = region.look(weight, permuting((weight.layout.size // taps, taps), (1, 0)))
    return region.call(name, kernel, [region.dense(image), region.dense(filters)], [result])[0]


def _translate_convolution(region: Region, g: Geometry, operands: list[View], result: Spec) -> View:
    if depthwise.applies(g):
        return _filtered(region, depthwise.Depthwise(g), "depthwise", operands, result, math.prod(g.kernel))
    return _by_winograd(winograd.forward, region, g, operands, result)


def _translate_input_gradient(region: Region, g: Geometry, operands: list[View], result: Spec) -> View:
    taps = math.prod(g.kernel)
    if depthwise.applies(g):
        return _filtered(region, depthwise.Depthwise(g, is_transposed=True), "depthwise", operands, result, taps)
    if strided.pays(g):
        zeros = region.literal(0, result.dtype, math.prod(result.shape))
        return _filtered(region, strided.StridedInputGradient(g), "strided", operands, zeros, taps)
    return _by_winograd(winograd.input_gradient, region, g, operands, result)


def _translate_weight_gradient(region: Region, g: Geometry, operands: list[View], result: Spec) -> View:
    if not depthwise.applies(g):
        return _by_winograd(winograd.weight_gradient, region, g, operands, result)
    parts, taps = chosen(depthwise.part_count, g, region.threads), math.prod(g.kernel)
    kernel, shape = depthwise.DepthwiseWeightGradient(g, parts=parts), (parts, taps, g.groups)
    (sums,) = region.call("depthwise", kernel, list(map(region.dense, operands)), [Spec(shape, result.dtype)])
    if parts != 1:
        total = region.add("sum", taps * g.groups, result.dtype, [region.look(sums, permuting(shape, (1, 2, 0)))])
        total.inner, sums = parts, total.whole
    return region.copy(region.look(sums, permuting(shape[1:], (1, 0))))


def _translate_pooling(region: Region, g: Geometry, operands: list[View], result: Spec) -> View:
    kernel = pooling.MaxPool(g, is_gradient=len(operands) == 2)
    return region.call("max_pool", kernel, list(map(region.dense, operands)), [result])[0]


_MAX_POOL = _rule(_pooling, lambda g, tuning: pooling.pays(g), _translate_pooling)
RULES = {
    "channels_last_conv": _rule(_convolution, _has_kernel, _translate_convolution),
    "channels_last_conv_input_grad": _rule(
        _input_gradient, lambda g, tuning: _has_kernel(g, tuning) or strided.pays(g), _translate_input_gradient
    ),
    "channels_last_conv_weight_grad": _rule(_weight_gradient, _has_kernel, _translate_weight_gradient),
    "channels_last_max_pool": _MAX_POOL,
    "channels_last_max_pool_grad": _MAX_POOL,
}
