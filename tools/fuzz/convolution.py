"""What docs/accuracy.md allows the native kernels for convolution, beyond the rounding of a plain product.

By Winograd's method, each 4x4 tile of results errs in proportion to the largest input of its 6x6 patch, channel by
channel, and a NaN or an inf in the patch or the filter may reach all of it. The other kernels multiply no padding.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from staticgraph.executor.interpreter import compute

OPS = ("channels_last_conv", "channels_last_conv_input_grad", "channels_last_conv_weight_grad")
_TILE, _PATCH = 4, 6
# On Gaussian inputs a tile's scale is 2.4 standard deviations of the result, and the largest result is 4.5. The noise's
# range and the margin allow 4 times the bound: 16 * 4 * 2.4 / 4.5 epsilons of the largest result, the documented 4e-6.
_ULPS = 16


def _suits_winograd(operands, attrs):
    outputs, inputs, *kernel = attrs.get("shape") or operands[1].shape
    is_plain = (kernel, attrs["stride"], attrs["dilation"], attrs["groups"]) == ([3, 3], (1, 1), (1, 1), 1)
    return is_plain and operands[0].dtype == "float32" and outputs % 8 == inputs % 8 == 0


def may_have_kernel(op_type, operands, attrs, kinds):
    """Whether the op is a convolution that one of these kinds of kernel could have computed."""
    return op_type in OPS and (
        ("winograd" in kinds and _suits_winograd(operands, attrs))
        or ("depthwise" in kinds and attrs["groups"] > 1)
        or ("strided" in kinds and op_type == "channels_last_conv_input_grad" and max(attrs["stride"]) > 1)
    )


def term_count(op, operands, result):
    """Of the sum that gives one element."""
    return operands[1].size / result.shape[0 if op.type == "channels_last_conv_weight_grad" else -1]


def meets_padding(op, operands):
    """Where the plain product multiplies an inf or a NaN by padding."""
    ones = [np.ones_like(x) for x in operands]
    infinities = [np.where(np.isfinite(x), one, np.inf) for x, one in zip(operands, ones)]
    return np.isnan(compute(op, [ones[0], infinities[1]])[0] + compute(op, [infinities[0], ones[1]])[0])


def _squares_by_tile(image, positions, before, width):
    """For each tile of the positions, the squares in a window that starts `before` it: [n, rows, columns, c, w, w]."""
    padded = np.pad(image.astype("float64") ** 2, [(0, 0), *((max(n, 0), 2 * _PATCH) for n in before), (0, 0)])
    padded = padded[:, max(-before[0], 0) :, max(-before[1], 0) :]
    return sliding_window_view(padded, (width, width), (1, 2))[:, : positions[0] : _TILE, : positions[1] : _TILE]


def winograd_error(op, operands, result):
    """In epsilons, for each element. It is not finite where a NaN may stand."""
    if not _suits_winograd(operands, op.attrs):
        return 0
    (image, other), before = operands, [pads[0] for pads in op.attrs["padding"]]
    if op.type == "channels_last_conv_weight_grad":
        positions = other.shape[1:3]
        patches = _squares_by_tile(image, positions, before, _PATCH).max((-2, -1))
        cotangents = _squares_by_tile(other, positions, (0, 0), _TILE).sum((-2, -1))
        squares = np.einsum("nhwi,nhwo->oi", patches, cotangents)[..., None, None]
    else:
        filters, (height, width) = (other.astype("float64") ** 2).sum((2, 3)), result.shape[1:3]
        if op.type == "channels_last_conv":
            filters = filters.T
        else:
            before = [2 - n for n in before]
        tiles = _squares_by_tile(image, (height, width), before, _PATCH).max((-2, -1)) @ filters
        squares = tiles.repeat(_TILE, 1).repeat(_TILE, 2)[:, :height, :width]
    return _ULPS * np.sqrt(squares)
