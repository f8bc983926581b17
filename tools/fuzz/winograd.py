"""The error that docs/accuracy.md allows a convolution by Winograd's method.

Each 4x4 tile of results errs in proportion to the largest input of its 6x6 patch, channel by channel, and a NaN or an
inf in the patch or the filter may reach all of it.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

OPS = ("channels_last_conv", "channels_last_conv_input_grad", "channels_last_conv_weight_grad")
_TILE, _PATCH = 4, 6
# On Gaussian inputs a tile's scale is 2.4 standard deviations of the result, and the largest result is 4.5. The noise's
# range and the margin allow 4 times the bound: 16 * 4 * 2.4 / 4.5 epsilons of the largest result, the documented 4e-6.
_ULPS = 16


def applies(op_type, operands, attrs):
    """Whether a convolution has the form that the method needs."""
    if op_type not in OPS or (attrs["stride"], attrs["dilation"], attrs["groups"]) != ((1, 1), (1, 1), 1):
        return False
    outputs, inputs, *kernel = attrs.get("shape") or operands[1].shape
    return operands[0].dtype == "float32" and kernel == [3, 3] and outputs % 8 == inputs % 8 == 0


def _squares_by_tile(image, positions, before, width):
    """For each tile of the positions, the squares in a window that starts `before` it: [n, rows, columns, c, w, w]."""
    padded = np.pad(image.astype("float64") ** 2, [(0, 0), *((max(n, 0), 2 * _PATCH) for n in before), (0, 0)])
    padded = padded[:, max(-before[0], 0) :, max(-before[1], 0) :]
    return sliding_window_view(padded, (width, width), (1, 2))[:, : positions[0] : _TILE, : positions[1] : _TILE]


def error_bound(op, operands, result):
    """In epsilons, for each element. It is not finite where a NaN may stand."""
    (image, other), before = operands, [pads[0] for pads in op.attrs["padding"]]
    if op.type == "channels_last_conv_weight_grad":
        positions = other.shape[1:3]
        patches = _squares_by_tile(image, positions, before, _PATCH).max((-2, -1))
        cotangents = _squares_by_tile(other, positions, (0, 0), _TILE).sum((-2, -1))
        squares = np.einsum("nhwi,nhwo->oi", patches, cotangents)[..., None, None]
        terms = patches[..., 0].size
    else:
        filters, (height, width) = (other.astype("float64") ** 2).sum((2, 3)), result.shape[1:3]
        if op.type == "channels_last_conv":
            filters = filters.T
        else:
            before = [2 - n for n in before]
        tiles = _squares_by_tile(image, (height, width), before, _PATCH).max((-2, -1)) @ filters
        squares, terms = tiles.repeat(_TILE, 1).repeat(_TILE, 2)[:, :height, :width], len(filters)
    return _ULPS * np.sqrt(squares) + math.sqrt(terms) / 2 * np.abs(result)  # the second as for any product
