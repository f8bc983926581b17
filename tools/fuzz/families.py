"""One function for each family of ops. Each adds a few statements, or raises Unsuitable."""

import math
import string

from tools.fuzz.script import listed
from tools.fuzz.writer import FLOATS, INTS, require

NUMBERS = (*FLOATS, *INTS)
_ANYWHERE = (
    "tanh tanh sigmoid sin cos erf arctan relu relu leaky_relu elu gelu silu softplus log_sigmoid square negative abs "
    "sign floor ceil round i0e i1e assign stop_gradient"
).split()
_WITHIN_ONE = "exp exp expm1 log1p sinh cosh tan arcsin arccos i0 i1".split()
_POSITIVE = "sqrt rsqrt reciprocal log log2".split()
_EXACT = "negative abs square sign relu".split()
_NEAR_IDENTITIES = (
    "{0} + 0", "0 + {0}", "{0} - 0", "0 - {0}", "{0} + -0.0", "{0} - -0.0", "{0} * 1", "{0} * 0", "{0} * -1", "{0} / 1",
    "{0} / 4", "{0} / 3", "{0} - {0}", "{0} / {0}", "{0} == {0}", "-(-{0})", "{0} ** 1", "{0} ** 2", "{0} ** 0.5",
    "{0} % 4", "{0} // -1", "{0} + -{1}", "{0} - -{1}", "-{0} * {1}", "-{0} * 2", "sg.where(True, {0}, {1})",
)  # fmt: skip
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


def unary(w):
    x = w.pick(FLOATS if w.chance(0.85) else NUMBERS)
    is_raw = w.contents == "special" and w.chance(0.7)  # otherwise arguments stay in the domain, or all would be NaN
    if x.dtype in INTS or (w.contents == "whole" and w.chance(0.8)):
        return w.let(f"sg.{w.choice(_EXACT[:4] if x.dtype in INTS else _EXACT)}({x})")
    name = w.choice(_ANYWHERE + _WITHIN_ONE + _POSITIVE)
    if name in _ANYWHERE or is_raw:
        return w.let(f"sg.{name}({x})")
    return w.let(f"sg.{name}({x} * {x} + 0.5)" if name in _POSITIVE else f"sg.{name}({x} / (abs({x}) + 1))")


def binary(w):
    x = w.pick(NUMBERS)
    y = w.choice([0, 1, -1, 2, 3, *[0.5, -0.0, 0.3, 4.0] * (x.dtype in FLOATS)]) if w.chance(0.2) else w.beside(x)
    if w.chance(0.3):
        x, y = y, x
    if w.chance(0.7):
        return w.let(w.choice(["{} + {}", "{} - {}", "{} * {}", "{} * -({} + 1)", "{0} * {1} - {0}"]).format(x, y))
    divisor = y if w.contents == "special" and w.chance(0.7) else f"(abs({y}) + 1)"
    return w.let(
        w.choice(
            [
                *(f"{x} {operator} {divisor}" for operator in ("/", "/", "//", "%")),
                *(f"sg.{name}({x}, {y})" for name in ("maximum", "minimum", "arctan2", "logaddexp")),
                f"sg.power({x}, {w.randint(0, 5)}) + {y}",
                f"sg.power({divisor}, sg.tanh({x}))",
                f"sg.clip({x} + {y}, -1, 2)",
                f"sg.add_n([{x}, {y}, {x}])",
            ]
        )
    )


def near_identity(w):
    """What a simplifier is tempted to rewrite, on an input with the values that could tell."""
    x = w.pick(NUMBERS)
    if x.dtype in FLOATS and w.chance(0.6):
        x = w.input(x.shape, x.dtype, contents="special")
    for form in w.sample(_NEAR_IDENTITIES, 3):
        w.let(form.format(x, w.beside(x, x.dtype)) if "{1}" in form else form.format(x))


def logic(w):
    x = w.pick()
    if x.dtype == "bool" and w.chance(0.6):
        name = w.choice(["logical_and", "logical_or", "logical_xor", "maximum", "equal"])
        return w.let(f"sg.{name}(sg.logical_not({x}), {w.beside(x, 'bool')})")
    if w.chance(0.25):
        return w.let(f"sg.cast({x}, {w.choice([*NUMBERS, 'bool'])!r})")
    if x.dtype in FLOATS and w.chance(0.2):
        condition = w.let(f"sg.{w.choice(['isnan', 'isinf', 'isfinite'])}({x})")
    else:
        condition = w.let(f"{x} {w.choice(_COMPARISONS)} {w.beside(x)}")
    return w.let(f"sg.where({condition}, {x}, {w.beside(condition, x.dtype)})") if w.chance(0.7) else condition


def _slice(w, size):
    if w.chance(0.4):
        return ":"
    if size and w.chance(0.15):
        return str(w.randrange(-size, size))
    start, stop = w.randint(0, size // 3), size - w.randint(0, size // 3)
    step = w.choice([1, 1, 1, 2, 3, -1, -2])
    return f"{start}:{stop}:{step}" if step > 0 else f"{stop}:{start or ''}:{step}"


def _factors(w, size):
    shape = []
    for _ in range(w.randint(0, 3)):
        shape.append(w.choice([n for n in range(1, min(size, 130) + 1) if size % n == 0] or [2]))
        size //= shape[-1]
    shape.insert(w.randint(0, len(shape)), size)
    return tuple(shape)


def view_of(w, x):
    if not x.ndim:
        return w.let(f"sg.broadcast_to({x}, {w.shape()})")
    axis, other = w.axis(x), w.axis(x)
    wide = (*x.shape[:axis], w.size(6), *x.shape[axis:])
    choices = {
        f"sg.transpose({x}, {w.sample(range(x.ndim), x.ndim)})": 5,
        f"sg.reshape({x}, {_factors(w, math.prod(x.shape))})": 5,
        f"{x}[{listed(_slice(w, size) for size in x.shape)}]": 5,
        f"sg.flip({x}, {w.axes(x)})": 1,
        f"sg.swapaxes({x}, {axis}, {other})": 1,
        f"sg.broadcast_to(sg.expand_dims({x}, {axis}), {wide})": 2,
        f"sg.flatten({x}, {min(axis, other)}, {max(axis, other)})": 1,
        f"sg.squeeze({x}, {tuple(i for i, size in enumerate(x.shape) if size == 1)})": 0.3,
        f"sg.diagonal({x}, {w.randint(-1, 1)}, {axis}, {other})": axis != other,
    }
    return w.let(w.choices(list(choices), list(choices.values()))[0])


def views(w):
    x = w.pick()
    for _ in range(w.randint(1, 3)):
        x = view_of(w, x)
    return x


def folded_views(w):
    """A part of a reshaped transpose, whose indices carry from one axis of the memory into the next."""
    x = w.pick(rank=2, where=lambda x: sum(size > 1 for size in x.shape) > 1)
    x = w.let(f"sg.transpose({x}, {w.sample(range(x.ndim), x.ndim)})" if w.chance(0.5) else f"{x}[..., 1:]")
    x = w.let(f"sg.reshape({x}, {_factors(w, math.prod(x.shape)) if w.chance(0.5) else (math.prod(x.shape),)})")
    for _ in range(2):
        starts = [w.randint(0, size // 2) for size in x.shape]
        parts = (f"{start}:{start + w.randint(1, 9)}:{w.choice([1, 1, 2, 3])}" for start in starts)
        w.let(f"{x}[{listed(parts)}]" if w.chance(0.7) else f"sg.flip({x})[{listed(parts)}]")


def assembly(w):
    x = w.pick(rank=1)
    axis, kind = w.axis(x), w.randrange(9)
    if kind < 3:
        shapes = [(*x.shape[:axis], w.choice([x.shape[axis], w.size(20)]), *x.shape[axis + 1 :]) for _ in range(2)]
        parts = [x, *(w.shaped(shape, x.dtype) for shape in shapes[: w.randint(1, 2)])]
        return w.let(f"sg.concat([{listed(w.sample(parts, len(parts)))}], {axis})")
    if kind < 5:
        mode = w.choice(["constant"] * 3 + ["edge", "reflect", "wrap"] * all(x.shape))
        widths = [(w.randint(0, 2), w.randint(0, 2)) if w.chance(0.6) else (0, 0) for _ in x.shape]
        return w.let(f"sg.pad({x}, {widths}, {mode!r}" + ", 1" * (mode == "constant" and w.chance(0.3)) + ")")
    choices = [
        f"sg.stack([{x}, {w.shaped(x.shape, x.dtype)}], {w.randint(0, x.ndim)})",
        f"sg.split({x}, [{w.randint(0, x.shape[axis])}], {axis})",
        f"sg.roll({x}, {w.randint(-3, 3)}, {axis})",
        f"sg.tile({x}, {[w.randint(1, 2) for _ in x.shape]})",
        *[f"sg.unstack({x}, {axis})"] * (0 < x.shape[axis] < 4),
        *[f"sg.{w.choice(['tril', 'triu'])}({x}, {w.randint(-1, 1)})"] * (x.ndim > 1),
    ]
    return w.let(w.choice(choices))


def reduction_of(w, x, axes, keepdims):
    names = ["sum"] * 3
    if all(x.shape[axis] for axis in axes):
        names += ["max", "min"] + ["mean", "mean", "var", "logsumexp", "norm", "std"] * (x.dtype in FLOATS)
    if math.prod(x.shape[axis] for axis in axes) < 20 or x.dtype in INTS:
        names += ["prod"]
    name = w.choice(names + ["any", "all"] * 3 * (x.dtype == "bool"))
    # Such a product wraps round to about 1e18, and as a float it would leave no digit of what is added to it.
    is_huge = name == "prod" and x.dtype in INTS
    return w.let(f"sg.{name}({x}, axis={axes}, keepdims={keepdims})" + " % 101" * is_huge)


def reduction(w):
    x = w.pick(rank=1)
    axis = w.axis(x)
    if w.chance(0.75):
        return reduction_of(w, x, w.axes(x), w.chance(0.5))
    names = ["cumsum"] * 2 + ["cumprod"] * (x.shape[axis] < 10) + ["argmax", "argmin"] * (x.shape[axis] > 0)
    return w.let(f"sg.{w.choice(names)}({x}, {axis})")


def row_passes(w):
    """Reductions that are broadcast back over their rows, as one kernel of several passes computes them."""
    x = w.pick(NUMBERS, rank=1)
    axes = w.axes(x)
    for _ in range(w.randint(1, 3)):
        total = reduction_of(w, x, axes if w.chance(0.85) else w.axes(x), True)
        form = w.choice(["{} - {}", "{} / (abs({}) + 1)", "sg.tanh({}) * {}", "sg.exp(-abs({} - {}))"])
        x = w.let(form.format(x, total))
    return x


def siblings(w):
    """Several readers of one value, which may share a kernel."""
    x = w.pick(NUMBERS, rank=1)
    axes = w.axes(x)
    for _ in range(w.randint(2, 3)):
        y = w.let(f"{x} {w.choice('+-*')} {w.beside(x)}") if w.chance(0.6) else x
        if y.ndim == x.ndim and w.chance(0.6):
            reduction_of(w, y, axes if w.chance(0.7) else w.axes(y), w.chance(0.5))


def normalization(w):
    x = w.pick(FLOATS, rank=1, where=lambda x: all(x.shape))
    kind = w.randrange(8)
    if kind < 3:
        return w.let(f"sg.{w.choice(['softmax', 'log_softmax'])}({x}, {w.axis(x)})")
    if kind < 6 or x.ndim < 2:
        weight = w.shaped(x.shape[-1:], x.dtype) if w.chance(0.6) else None
        return w.let(f"sg.{w.choice(['layer_norm', 'rms_norm'])}({x}, {weight})")
    if kind == 6:
        return w.let(f"sg.group_norm({x}, {w.choice([n for n in (1, 2, 3) if x.shape[1] % n == 0])})")
    require(math.prod(x.shape) > x.shape[1])
    return w.let(f"sg.batch_norm({x}, weight={w.shaped(x.shape[1:2], x.dtype)}, training=True)")


def product(w):
    x = w.pick(FLOATS if w.chance(0.93) else NUMBERS, rank=1, where=lambda x: x.ndim > 1 or w.chance(0.2))
    batch = [1 if w.chance(0.3) else n for n in x.shape[:-2]] if w.chance(0.5) else []
    rows = x.shape[-2:][0]
    size, kind = w.size(max(8, min(300, 4 * w.max_size // max(x.shape[-1], rows, 1)))), w.randrange(10)
    if kind < 5:
        y = w.let(f"{x} @ {w.shaped((*batch, x.shape[-1], size), x.dtype)}")
    elif kind < 7:
        y = w.let(f"{w.shaped((*batch, size, rows), x.dtype)} @ {x}")
    elif kind < 8 and x.ndim > 1:
        y = w.let(w.choice([f"{x} @ {x}.mT", f"{x}.mT @ {x}"]))
    else:
        letters = string.ascii_lowercase[: x.ndim]
        shared = w.sample(letters, w.randint(1, min(x.ndim, 3)))
        kept = [letter for letter in letters if letter not in shared or w.chance(0.25)] + ["z"]
        other = w.shaped([*(x.shape[letters.index(letter)] for letter in shared), w.size(20)], x.dtype)
        equation = f"{letters},{''.join(shared)}z->{''.join(w.sample(kept, len(kept)))}"
        y = w.let(f"sg.einsum({equation!r}, {x}, {other})")
    for _ in range(w.randint(0, 2)):  # an epilogue
        y = w.let(w.choice(["{} + {}", "{} * {}", "sg.tanh({} - {})", "sg.maximum({}, {})"]).format(y, w.beside(y)))
    return y


def indexing(w):
    x = w.pick(rank=1)
    axis, kind, count = w.axis(x), w.randrange(10), w.randint(1, min(x.ndim, 2))
    shape = w.choice([(), (w.size(40),), (w.size(40),), (w.size(5), w.size(5))])
    if kind == 0 and x.ndim == 2 and x.dtype in FLOATS:
        require(x.shape[0])
        ids = f"{w.shaped(shape, 'int64')} % {x.shape[0]}"
        return w.let(f"sg.embedding({ids}, {x}, padding_idx={w.choice([None, 0])})")
    if kind < 2:
        return w.let(f"sg.take({x}, {w.indices(shape, x.shape[axis])}, {axis})")
    if kind < 3:
        places = w.indices((*x.shape[:axis], w.size(9), *x.shape[axis + 1 :]), x.shape[axis])
        return w.let(f"sg.take_along_axis({x}, {places}, {axis})")
    if kind < 8:
        places = [w.indices(shape[w.chance(0.3) * i :], size) for i, size in enumerate(x.shape[:count])]
        if kind < 5:
            return w.let(f"{x}[{listed(places)}]")
        value = w.shaped((*shape, *x.shape[count:])[w.chance(0.2) :], x.dtype)
        return w.let(f"sg.index_put({x}, ({listed(places)},), {value}, {x.dtype != 'bool' and w.chance(0.6)})")
    require(x.dtype != "bool" and x.shape[axis])
    keys = f"sg.round({x} * 1024)" if x.dtype in FLOATS else x  # the order of near ties is only rounding's
    choices = [f"sg.{call}, {axis}, {w.chance(0.5)})" for call in (f"sort({x}", f"argsort({keys}")]
    choices += [f"sg.topk({x}, {w.randint(1, x.shape[axis])}, {axis})"]
    choices += [f"sg.one_hot({x} % 5, 5)", f"sg.sequence_mask({x}, 4)"] * (x.dtype in INTS)
    return w.let(w.choice(choices))


def spatial(w):
    if not any(x.ndim == 4 and min(x.shape[2:]) > 2 and all(x.shape) for x in w.visible):
        w.input((w.randint(1, 3), w.choice([1, 2, 3, 4, 6, 17]), w.randint(3, 9), w.randint(3, 18)), w.float)
    x = w.pick(FLOATS, where=lambda x: x.ndim == 4 and min(x.shape[2:]) > 2 and all(x.shape))
    kernel, stride, kind = (w.randint(1, 3), w.randint(1, 3)), (w.randint(1, 2), w.randint(1, 3)), w.randrange(7)
    padding = tuple(w.randint(0, size // 2) for size in kernel)
    if kind < 2:
        name = w.choice(["max_pool2d", "avg_pool2d"])
        return w.let(f"sg.{name}({x}, {kernel}, {stride}, {padding}, ceil_mode={w.chance(0.3)})")
    channels, groups = x.shape[1], w.choice([n for n in (1, 1, 2, 3) if x.shape[1] % n == 0])
    filters = w.choice([1, 2, 5, 16, 17])
    bias = w.shaped((filters * groups,), x.dtype) if w.chance(0.5) else None
    if kind == 2:
        weight = w.shaped((channels, filters, *kernel), x.dtype)
        return w.let(f"sg.conv_transpose2d({x}, {weight}, {bias}, {stride}, {padding}, groups={groups})")
    weight, dilation = w.shaped((filters * groups, channels // groups, *kernel), x.dtype), 1
    if min(x.shape[2:]) > 4 and w.chance(0.3):
        dilation = 2
    if kind == 3:
        return w.let(f"sg.conv1d({x}[:, :, 0], {weight}[:, :, 0], {bias}, {stride[1]}, 1, {dilation}, {groups})")
    return w.let(f"sg.conv2d({x}, {weight}, {bias}, {stride}, {padding}, {dilation}, {groups})")


def attention(w):
    if w.chance(0.5):  # of a width that the kernel takes
        w.input((w.randint(1, 4), w.size(70) or 1, w.choice([4, 8, 20])), w.float)
    q = w.pick(FLOATS, rank=2, where=lambda x: all(x.shape) and math.prod(x.shape[:-1]) < 2000)
    batch, length, options = q.shape[:-2], w.size(100) or 1, f"is_causal={w.chance(0.5)}"
    if batch and batch[-1] % 2 == 0 and w.chance(0.4):
        batch, options = (*batch[:-1], batch[-1] // 2), f"{options}, enable_gqa=True"
    k, v = (w.shaped((*batch, length, q.shape[-1]), q.dtype) for _ in range(2))
    mask = w.shaped((q.shape[-2], length)[w.randrange(2) :], w.choice(["bool", q.dtype])) if w.chance(0.5) else None
    options += ", dropout_p=0.25" * w.chance(0.15)
    return w.let(f"sg.scaled_dot_product_attention({q}, {k}, {v}, {mask}, {options})")


def wide_convolution(w):
    """With the channels and filters that Winograd's method and the depthwise kernel take."""
    channels, dtype, padding = w.choice([8, 8, 16, 24]), "float32" if w.chance(0.8) else w.float, w.randint(0, 2)
    contents = "normal" if w.contents == "whole" else None  # Winograd's method does not keep their exact zeros and ties
    x = w.input((w.size(3) or 1, channels, w.randint(3, 9), w.randint(3, 13)), dtype, contents=contents)
    if w.chance(0.7):
        return w.let(f"sg.conv2d({x}, {w.shaped((w.choice([8, 16]), channels, 3, 3), dtype)}, None, 1, {padding})")
    weight = w.shaped((channels, 1, 3, w.randint(1, 3)), dtype)
    return w.let(f"sg.conv2d({x}, {weight}, None, {w.randint(1, 2)}, {padding}, groups={channels})")


def loss(w):
    x = w.pick(FLOATS, rank=1, where=lambda x: all(x.shape))
    mode = w.choice(["mean", "sum", "none"])
    if w.chance(0.5):
        labels = f"{w.shaped(x.shape[:-1], 'int64')} % {x.shape[-1]}"
        options = w.choice(["", "label_smoothing=0.1", "ignore_index=0"])
        return w.let(f"sg.cross_entropy({x}, {labels}, reduction={mode!r}, {options})")
    name = w.choice(["mse_loss", "l1_loss", "huber_loss", "binary_cross_entropy_with_logits"])
    return w.let(f"sg.{name}({x}, {w.shaped(x.shape, x.dtype)}, reduction={mode!r})")


def creation(w):
    x = w.pick(NUMBERS, rank=1)
    dtype = x.dtype if x.dtype in FLOATS else w.float
    made = [
        f"sg.arange({x.shape[-1]}, dtype={x.dtype!r})",
        f"sg.reshape(sg.arange({math.prod(x.shape)}), {x.shape[::-1]}).T",
        f"sg.linspace(-1, 1, {x.shape[-1]}, dtype={dtype!r})",
        f"sg.full_like({x}, {w.randint(0, 2)})",
        f"sg.eye({x.shape[-2:][0]}, {x.shape[-1]})" if x.ndim > 1 else f"sg.zeros({x.shape})",
        f"sg.{w.choice(['uniform', 'normal'])}({x.shape}, dtype={dtype!r})",
        f"sg.randint(-3, 9, {x.shape})",
        f"sg.dropout(sg.cast({x}, {dtype!r}), 0.25)",
        f"sg.permutation({x}, {w.axis(x)})",
        *[f"sg.gamma({x.shape}, {w.choice([0.5, 3])}, dtype={dtype!r})"] * (math.prod(x.shape) < 5000),
        f"sg.categorical(sg.linspace(-1, 1, 5), {x.shape})",
        f"sg.where(sg.train_mode(), sg.fft.fftfreq({x.shape[-1] or 1}), 2)",
    ]
    return w.let(f"{x} {w.choice('+*')} {w.let(w.choice(made))}")


def callback(w):
    x = w.pick(FLOATS)
    return w.append([w.value(x.shape, x.dtype)], f"inputs.doubled_in_python({x})")


WEIGHTS = {
    unary: 10, binary: 14, logic: 5, views: 14, assembly: 7, reduction: 9, row_passes: 4, siblings: 3,
    normalization: 3, product: 8, indexing: 7, spatial: 2, attention: 1, loss: 1.5, creation: 3, callback: 0.5,
    near_identity: 4, folded_views: 4, wide_convolution: 1.5,
}  # fmt: skip
