"""The ops, one file per family. `__all__` lists the public ones, which `staticgraph` exports."""

from staticgraph.ops import collective as _collective
from staticgraph.ops import numpy_protocol as _numpy_protocol
from staticgraph.ops import updates as _updates
from staticgraph.ops.activations import elu, gelu, leaky_relu, log_sigmoid, log_softmax, relu, silu, softmax, softplus
from staticgraph.ops.attention import scaled_dot_product_attention
from staticgraph.ops.contraction import einsum
from staticgraph.ops.control import cond, scan, while_loop
from staticgraph.ops.convolution import conv1d, conv2d, conv_transpose2d
from staticgraph.ops.creation import arange, eye, full, full_like, linspace, ones, ones_like, zeros, zeros_like
from staticgraph.ops.cumulative import cumprod, cumsum, prod
from staticgraph.ops.dropout import dropout
from staticgraph.ops.elementwise import (
    abs,
    add,
    add_n,
    ceil,
    clip,
    divide,
    equal,
    floor,
    floor_divide,
    greater,
    greater_equal,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    power,
    reciprocal,
    remainder,
    round,
    sign,
    square,
    stop_gradient,
    subtract,
    where,
)
from staticgraph.ops.indexing import (
    embedding,
    index_put,
    one_hot,
    sequence_mask,
    take,
    take_along_axis,
)
from staticgraph.ops.losses import binary_cross_entropy_with_logits, cross_entropy, huber_loss, l1_loss, mse_loss
from staticgraph.ops.maths import (
    arccos,
    arcsin,
    arctan,
    arctan2,
    cos,
    cosh,
    erf,
    exp,
    expm1,
    i0,
    i0e,
    i1,
    i1e,
    log,
    log1p,
    log2,
    logaddexp,
    rsqrt,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
)
from staticgraph.ops.normalization import batch_norm, group_norm, layer_norm, rms_norm
from staticgraph.ops.operands import cast, constant
from staticgraph.ops.pooling import avg_pool2d, max_pool2d
from staticgraph.ops.products import dot, linear, matmul, outer
from staticgraph.ops.random import normal, randint, uniform
from staticgraph.ops.reductions import max, mean, min, sum
from staticgraph.ops.shapes import (
    diagonal,
    expand_dims,
    flatten,
    flip,
    pad,
    roll,
    split,
    squeeze,
    stack,
    tile,
    tril,
    triu,
    unstack,
)
from staticgraph.ops.sorting import argsort, sort, topk
from staticgraph.ops.state import assign
from staticgraph.ops.statistics import all, any, argmax, argmin, logsumexp, norm, std, var
from staticgraph.ops.views import broadcast_to, concat, reshape, swapaxes, transpose

__all__ = [name for name, item in globals().items() if callable(item) and not name.startswith("_")]
