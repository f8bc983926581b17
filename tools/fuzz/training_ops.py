"""What a training script has around its model: optimizers' formulas, special gradients, collectives, printing."""

from contextlib import suppress

from tools.fuzz.writer import FLOATS, Unsuitable, require


def _optimizer(w):
    weight = w.pick(FLOATS)
    grad, moment, other = (w.shaped(weight.shape, weight.dtype) for _ in range(3))
    common = f"{weight}, {grad}, sg.full((), 0.125, {weight.dtype!r})"
    scalars = f"updates.ADAM_SCALARS(sg.full((), 0.01, 'float64'), sg.full((), {w.randint(1, 99)}, 'int64'), beta1=0.9"
    scalars += f", beta2=0.999, epsilon=1e-3, dtype=np.dtype({weight.dtype!r}))"
    squares, highest = f"{other} * {other}", f", abs({moment})" * w.chance(0.3)
    choices = [
        f"SGD({common})",
        f"MOMENTUM({common}, {moment}, momentum=0.9, nesterov={w.chance(0.5)})",
        f"ADAGRAD({common}, {squares}, epsilon=1e-3)",
        f"RMSPROP({common}, {squares}, {moment}, {other}, rho=0.9, epsilon=1e-3, momentum=0.5, centered=True)",
        f"ADAM({weight}, {grad}, *{scalars}, {moment}, {squares}{highest}, beta1=0.9, beta2=0.999)",
    ]
    return w.let(f"updates.{w.choice(choices)}")


def _sparse_gradient(w):
    table = w.input((w.size(300) or 1, w.size(70)), w.float, "feed")
    require(table.shape[0])
    ids = f"{w.shaped((w.size(40),), 'int64')} % {table.shape[0]}"
    rows = w.let(f"sg.sin(sg.embedding({ids}, {table}, sparse=True))")
    return w.append([w.value(table.shape, table.dtype)], f"inputs.gradients({rows}, [{table}])", is_list=True)


def _layers(w, x, count):
    """The result of each layer of a tanh net, and the first one's weight."""
    results, weights = [], []
    for _ in range(count):
        weights.append(w.input((x.shape[1], w.randint(1, 40)), x.dtype, "state", scale=0.3, contents="normal"))
        results.append(x := w.let(f"sg.tanh({x} @ {weights[-1]})"))
    return results, weights[0]


def _recomputed_gradient(w):
    results, weight = _layers(w, w.input((w.size(70), w.randint(1, 40)), w.float, "feed"), 4)
    call = f"inputs.recomputed_gradient({results[-1]}, {weight}, {results[1]})"
    return [w.append([w.value(weight.shape, weight.dtype)], call)]


def _repeated_gradient(w):
    """A third or fourth derivative in one coordinate, and a weight's gradient through it."""
    x = w.input((w.size(70), 1), w.float, "feed", contents="normal")
    (*_, y), weight = _layers(w, x, w.randint(1, 3))
    found = []
    for leaf in [*[x] * w.randint(3, 4), weight]:
        (y,) = w.append([w.value(leaf.shape, leaf.dtype)], f"inputs.gradients({y}, [{leaf}])", is_list=True)
        found.append(y)
    return found[-2:]


def _collective(w):
    """Over the one rank that there is."""
    x = w.pick(FLOATS, rank=1)
    choices = [f"sg.distributed.all_reduce({x}, {op!r})" for op in ("sum", "mean", "max", "min")]
    choices += [f"collective.ALL_GATHER({x}, ranks=1, label='')", f"collective.FROM_RANK_0({x}, label='')"]
    return [w.let(w.choice(choices))]


def _printed(w):
    return [w.let(f"sg.Print({w.pick()}, 'seen')")]


_WEIGHTS = {
    _optimizer: 5,
    _sparse_gradient: 2,
    _recomputed_gradient: 2,
    _repeated_gradient: 2,
    _collective: 1,
    _printed: 2,
}


def results(w):
    """The values that one of these adds to a finished script."""
    with suppress(Unsuitable):
        return w.choices(list(_WEIGHTS), list(_WEIGHTS.values()))[0](w)
    return []
