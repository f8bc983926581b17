"""The families of special functions, array utilities, linear algebra, transforms, resizing and volumes."""

from tools.fuzz.writer import FLOATS, INTS, require

_ANYWHERE = "erfc ndtr log_ndtr arcsinh hardsigmoid hardswish".split()
_WITHIN_ONE = "erfinv arctanh".split()
_ABOVE_ONE = "lgamma digamma log10 arccosh".split()


def special(w):
    x = w.pick(FLOATS)
    is_raw = w.contents == "special" and w.chance(0.7)
    inside, above = (x, x) if is_raw else (f"{x} / (abs({x}) + 1.5)", f"{x} * {x} + 2.5")
    choices = [
        *(f"sg.{name}({x})" for name in _ANYWHERE),
        *(f"sg.{name}({inside})" for name in _WITHIN_ONE),
        *(f"sg.{name}({above})" for name in _ABOVE_ONE),
        f"sg.polygamma({w.randint(1, 3)}, {above})",
        f"sg.hypot({x}, {{}})",
        f"sg.xlogy({{}}, {above})",
    ]
    form = w.choice(choices)
    return w.let(form.format(w.beside(x, x.dtype)) if "{}" in form else form)


def arrays(w):
    x = w.pick((*FLOATS, *INTS), rank=1)
    axis, other, kind = w.axis(x), w.axis(x), w.randrange(8)
    if kind == 0:
        return w.let(f"sg.segment_sum({x}, {w.shaped(x.shape[:1], 'int64')} % 5, 5)")
    if kind == 1:
        right = w.shaped((w.size(9), x.shape[axis]), x.dtype)
        return w.let(f"sg.tensordot({x}, {right}, [[{axis}], [1]])")
    if kind == 2:
        knots = w.let(f"sg.cumsum(abs({w.input((w.randint(1, 40),), w.float, contents='normal')}) + 0.25) - 4")
        values = w.shaped(knots.shape, w.float)
        return w.let(w.choice([f"sg.searchsorted({knots}, {x}, 'right')", f"sg.interp({x}, {knots}, {values})"]))
    if kind == 3 and 3 in x.shape:
        return w.let(f"sg.cross({x}, {w.shaped(x.shape, x.dtype)}, axis={x.shape.index(3)})")
    choices = [
        f"sg.moveaxis({x}, {axis}, {other})",
        f"sg.repeat({x}, {w.randint(1, 3)}, {axis})",
        f"sg.diff({x}, {w.randint(1, 2)}, {axis})",
        *[f"sg.trace({x}, {w.randint(-1, 1)}, {axis}, {other})"] * (axis != other),
        *[f"sg.diag({x}, {w.randint(-1, 1)})"] * (x.ndim < 3),
        *[f"sg.meshgrid({x}, {x}[::2])", f"sg.dot({x}, {x}[::-1])", f"sg.outer({x}, {x}[:9])"] * (x.ndim == 1),
    ]
    return w.let(w.choice(choices))


def _finite(w, x):
    """How inf and NaN spread is no part of the definition of a transform or a solver, and some refuse them."""
    return w.let(f"sg.where(sg.isfinite({x}), {x}, 1)")


def linear_algebra(w):
    """On well-conditioned matrices, and only results that do not depend on the signs of a factor's columns."""
    size = w.choice([n for n in (1, 2, 3, 3, 4, 5, 8, 9, 17, 40) if n * n <= w.max_size])
    batch = w.choice([(), (), (1,), (3,), (2, 5), (19,)]) if size < 10 else ()
    noise = w.let(f"sg.tanh({w.input((*batch, size, size), w.float, 'feed', contents='normal')}) / {size}")
    diagonal = f"sg.diag(sg.arange({size}, dtype={w.float!r}) + 3)"
    a, symmetric = f"({noise} + {diagonal})", f"({noise} @ {noise}.mT + {diagonal})"
    right = _finite(w, w.shaped((*batch, size, w.randint(1, 5)), w.float))
    kind = w.choice("cholesky solve triangular inv det slogdet expm norm lstsq eigh qr svd".split())
    if kind in ("eigh", "qr", "svd"):
        first, second, *_ = w.let(f"sg.linalg.{kind}({symmetric if kind == 'eigh' else a})", is_shown=False)
        return w.let(f"{first} * {first}"), w.let(f"{second} * {second}")
    return w.let(
        {
            "cholesky": f"sg.linalg.cholesky({symmetric})",
            "solve": f"sg.linalg.solve({a}[..., ::-1, :], {right})",
            "triangular": f"sg.linalg.solve_triangular({a}, {right}, {w.chance(0.5)})",
            "inv": f"sg.linalg.inv({a})",
            "det": f"sg.linalg.det({a} / {size})",
            "slogdet": f"sg.linalg.slogdet({a}[..., ::-1])",
            "expm": f"sg.linalg.expm({noise} * 4)",
            "norm": f"sg.linalg.norm({a}, {w.choice([1, 2, 'nuc', 'fro'])!r}, (-2, -1))",
            "lstsq": f"sg.linalg.lstsq(sg.concat([{a}, {noise}], -2), sg.concat([{right}, {right}], -2))[0]",
        }[kind]
    )


def spectral(w):
    """Through complex values and back to real ones."""
    x = _finite(w, w.pick(FLOATS, rank=1, where=lambda x: all(x.shape)))
    axis, length = w.axis(x), w.choice([None, None, w.size(70) or 1])
    z = f"({x} + 1j * {_finite(w, w.shaped(x.shape, x.dtype))})" if w.chance(0.5) else x
    choices = [
        f"sg.fft.{w.choice(['fft', 'ifft'])}({z}, {length}, {axis - x.ndim}, {w.choice([None, 'ortho'])!r})",
        f"sg.fft.rfft({x}, {length}, {axis})",
        f"sg.fft.irfft({z}, {length or 6}, {axis - x.ndim}) * (1 - 2j)",
        f"sg.fft.{w.choice(['fftn', 'ifftn', 'rfftn'])}({x}, axes={w.axes(x)[:2]})",
        *[f"sg.fft.fftshift(sg.fft.{w.choice(['fft2', 'ifft2'])}({z}))"] * (x.ndim > 1),
        *[f"sg.fft.irfft2(sg.fft.rfft2({x}) * {x}[..., :1], {x.shape[-2:]}) + 0j"] * (x.ndim > 1),
        f"sg.{w.choice(['log', 'sqrt', 'angle'])}({z} + 0.3j) * (1 + 1j)",
        f"sg.exp(1j * {x}) * sg.conj({z}) / ({x} + 2j)",
        f"sg.cumsum({z} * (0.5 + 1j), -1) @ sg.exp(1j * {_finite(w, w.shaped((x.shape[-1], 3), x.dtype))})",
    ]
    size = "abs({} + 0.3)" + " ** 2" * (not w.depth)  # a loop of squares overflows somewhere inside a transform
    return w.let(w.choice(["sg.real({})", "sg.imag({})", size]).format(w.choice(choices)))


def windows(w):
    x = w.pick(rank=1, where=lambda x: all(x.shape))
    axis = w.axis(x)
    size = w.randint(1, x.shape[axis])
    return w.let(f"sg.dynamic_slice({x}, {w.shaped((), 'int64')} % {x.shape[axis] - size + 1}, {size}, {axis})")


def _volume(w, rank):
    fits = lambda x: x.ndim == rank + 2 and all(x.shape) and min(x.shape[2:]) > 2
    if not any(map(fits, w.visible)):
        w.input((w.randint(1, 3), w.choice([1, 2, 3, 17]), *(w.randint(3, 7) for _ in range(rank))), w.float)
    return w.pick(FLOATS, where=fits)


def resizing(w):
    x = _volume(w, 2)
    size, kind = (w.randint(1, 12), w.randint(1, 12)), w.randrange(4)
    if kind == 0:
        return w.let(f"sg.adaptive_avg_pool2d({x}, {size})")
    if kind == 1:
        grid = w.input((x.shape[0], *size, 2), x.dtype, contents="normal")
        options = w.choice(["bilinear", "nearest"]), w.choice(["zeros", "border", "reflection"]), w.chance(0.5)
        return w.let(f"sg.grid_sample({x}, {grid}, *{options})")
    how = f"size={size}" if w.chance(0.5) else "scale_factor=2"
    return w.let(f"sg.interpolate({x}, {how}, mode={w.choice(['nearest', 'bilinear', 'bicubic', 'area'])!r})")


def volumes(w):
    x = _volume(w, 3)
    kernel, stride = tuple(w.randint(1, 3) for _ in range(3)), w.randint(1, 2)
    if w.chance(0.5):
        return w.let(f"sg.{w.choice(['max', 'avg'])}_pool3d({x}, {kernel}, {stride})")
    weight = w.shaped((w.choice([1, 5, 16]), x.shape[1], *kernel), x.dtype)
    mode = w.choice(["zeros", "reflect", "replicate", "circular"])
    return w.let(f"sg.conv3d({x}, {weight}, None, {stride}, {w.choice([0, 1, 'same'])!r}, padding_mode={mode!r})")


def sequence_loss(w):
    x = w.pick(FLOATS, where=lambda x: x.ndim == 3 and all(x.shape) and x.shape[2] > 1 and x.shape[0] < 20)
    time, batch, classes = x.shape
    require(classes - 1)  # at every size
    targets = f"{w.shaped((batch, 3), 'int64')} % {classes - 1} + 1"
    frames, lengths = (f"{w.shaped((batch,), 'int64')} % {most + 1}" for most in (time, 3))
    return w.let(f"sg.ctc_loss(sg.log_softmax({x}), {targets}, {frames}, {lengths}, zero_infinity=True)")


WEIGHTS = {
    special: 3,
    arrays: 3,
    linear_algebra: 3,
    spectral: 3,
    windows: 1,
    resizing: 1,
    volumes: 0.5,
    sequence_loss: 1,
}
