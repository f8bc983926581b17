"""From a seed to a script: ops of every family, under control flow, with gradients and state updates."""

import math

from tools.fuzz import families, science, training_ops
from tools.fuzz.case import VARIANTS
from tools.fuzz.script import Body, Script, Settings, listed
from tools.fuzz.writer import FLOATS, Unsuitable, Writer, require

TARGETS = ("host", "avx2", "sse2")
_MAX_DEPTH = 3
_LONG_SCAN = 1001  # steps: enough to be interruptible


def generate(seed):
    w = Writer(seed)
    settings = Settings(
        target=w.choices(TARGETS, [2, 1, 1])[0],
        threads=w.randint(1, 4),
        is_checked=w.chance(0.2),
        splits_everything=w.chance(0.3),
        variants=(w.choice(list(VARIANTS)),),
    )
    if w.chance(0.3 if w.has_dynamic_dims else 0.07):
        _attempt(w, _training_step)
    elif w.chance(0.03):
        _attempt(w, _long_chain)
    else:
        _free_form(w, favours_products=settings.splits_everything and w.chance(0.6))
    fetches = [x for x in w.unread.values() if x in w.visible][-8:]
    fetches += [w.choice(w.visible + fetches) for _ in range(w.choice([0, 0, 1, 2]) or not fetches)]
    if w.slots and w.chance(0.15):
        fetches.append(w.append([w.value((), "float32")], "inputs.failing_at_first()"))
    settings = settings._replace(sizes=w.sizes_to_run())
    if w.chance(0.04):
        fetches += training_ops.results(w)
    return Script((*w.declarations, *w.statements), tuple(fetches), settings).without_dead_code()


def _free_form(w, favours_products):
    w.input(max((w.shape() for _ in range(1 + w.max_size // 20_000)), key=math.prod), w.dtype())
    if w.chance(0.3):  # slots of one type, to swap and to alias
        for _ in range(w.randint(1, 3)):
            w.input(w.visible[0].shape, w.visible[0].dtype, "state")
    _add_ops(w, w.randint(1, 7), {families.product: 40, _scan: 12} if favours_products else {})
    if w.chance(0.8 if "conv2d" in w.statements[-1].expression else 0.35):  # its gradients have kernels of their own
        for _ in range(w.choices([1, 2, 3], [6, 2, 1])[0]):
            _attempt(w, _gradient if w.chance(0.7) else _forward_derivative)
    for _ in range(w.randint(0, 3) if w.slots else 0):
        _attempt(w, _updates)
        _add_ops(w, int(w.chance(0.3)))


def _long_chain(w):
    """More values and more inputs than one kernel takes."""
    x = w.input(w.shape(), w.float)
    for _ in range(w.randint(20, 70)):
        other = w.input(x.shape, x.dtype) if w.chance(0.5) else w.choice(w.visible)
        x = w.let(w.choice(["{} * 0.5 + {}", "sg.maximum({}, {}) - 1", "abs({}) - {} * 0.25"]).format(x, other))
    if w.chance(0.5):
        _attempt(w, _gradient)


def _attempt(w, family):
    try:
        family(w)
    except Unsuitable:
        return False
    return True


def _add_ops(w, count, favoured=()):
    weights = families.WEIGHTS | science.WEIGHTS
    if w.depth < _MAX_DEPTH:
        weights |= {_cond: 2, _scan: 4, _while_loop: 1.5, _vmap: 3, _composite: 1, _custom_gradient: 0.5}
    weights.update(favoured)
    while count:
        count -= _attempt(w, w.choices(list(weights), list(weights.values()))[0])


# Gradients and state


def _gradients_of(w, target, leaves):
    results = [w.value(x.shape, x.dtype) for x in leaves]
    return w.append(results, f"inputs.gradients({target}, [{listed(leaves)}])", is_list=True)


def _leaves_of(w, y):
    statements = Script((*w.declarations, *w.statements), (y,), Settings()).without_dead_code().statements
    used = [statement.targets[0] for statement in statements]
    return [x for x in w.leaves if x in used]


def _direction(w, like):
    """A tangent or cotangent. It is finite if it may go through a solver, as that one's operands are."""
    has_solver = any("sg.linalg." in statement.expression for statement in w.statements)
    return w.input(like.shape, like.dtype, "feed", contents="normal" if has_solver else None)


def _gradient(w):
    require(w.leaves)
    y = w.pick(FLOATS)
    target = w.let(f"{y} * {y if w.chance(0.5) else _direction(w, y)}")
    leaves = _leaves_of(w, y) or w.leaves
    _gradients_of(w, target, w.sample(leaves, min(len(leaves), w.randint(1, 3))))


def _forward_derivative(w):
    y = w.pick(FLOATS)
    require(leaves := _leaves_of(w, y))
    x, kind = w.choice(leaves), w.randrange(7)
    if kind == 0 and 0 < math.prod(y.shape) * math.prod(x.shape) < 5000 and x.ndim + y.ndim <= 6:
        call, shape = f"jacobian, {y}, {x}", y.shape + x.shape
    elif kind == 1 and 0 < math.prod(x.shape) < 30 and x.ndim <= 3:
        call, shape = f"hessian, sg.sum({y} * {y}), {x}", x.shape + x.shape
    elif kind == 2:
        call, shape = f"derivative, {y}, {x}, {w.randint(1, 3)}", y.shape
    elif kind == 3:
        call, shape = f"hvp, {y} * {y}, {x}, {_direction(w, x)}", x.shape
    elif kind == 4 and x.ndim == 2 and x.shape[1] < 10:
        y = w.let(f"sg.tanh({x} @ {w.input((x.shape[1], 3), x.dtype)}) * sg.sum(sg.sin({x}), 1, keepdims=True)")
        call, shape = w.choice([(f"laplacian, {y}, {x}", y.shape), (f"jacobian, {y}, {x}, 0", (*y.shape, x.shape[1]))])
    else:
        call, shape = f"jvp, {y}, {x}, {_direction(w, x)}", y.shape
    require(x.dtype == y.dtype)
    w.append([w.value(shape, y.dtype)], f"inputs.differentiate(sg.{call})")


def _update(w, slot, value):
    w.append([slot], f"inputs.update({slot}, {value})")
    w.unread.pop(slot.name)
    w.leaves = [x for x in w.leaves if x != slot]  # eagerly it is another tensor from here on


def _updates(w):
    slots = w.sample(w.slots, min(w.randint(1, 3), len(w.slots)))
    values = [w.like(slot) for slot in slots]
    for slot in slots:  # a reader of the old value that is recorded after the new one
        if slot.ndim and w.chance(0.3):
            w.let(w.choice([f"sg.cumsum({slot}, 0)", f"sg.flip({slot})", f"sg.sum({slot})"]))
    values = [w.let(f"sg.assign({value})") if value in w.slots else value for value in values]  # so that swaps swap
    for slot, value in zip(slots, values):
        _update(w, slot, value)


# Control flow


def _body(w, parameters, results, count=None):
    """`results()` writes the end of the body, and gives its result as an expression."""
    with w.nested(parameters) as statements:
        _add_ops(w, w.randint(0, 3) if count is None else count)
        result = results()
    return Body(w.name("body"), tuple(parameters), tuple(statements), result)


def _twins(w, values):
    return [w.value(x.shape, x.dtype) for x in values]


def _cond(w):
    x = w.pick()
    predicate, outputs = w.let(f"sg.sum({x}) {w.choice('<>')} 0.3"), [w.pick() for _ in range(w.randint(1, 3))]
    bodies = [_body(w, [], lambda: f"[{listed(w.like(y) for y in outputs)}]") for _ in range(2)]
    w.append(_twins(w, outputs), f"sg.cond({predicate}, {listed(b.name for b in bodies)})", bodies, is_list=True)


def _carry(w):
    first = w.pick()
    return [first, *(w.shaped(first.shape, first.dtype) if w.chance(0.6) else w.pick() for _ in range(w.randint(0, 2)))]


def _write_scan(w, carry, xs, length, step, count=None):
    """`step(carry, rows)` gives the next carry and the ys."""
    inner, rows, ys = _twins(w, carry), [w.value(x.shape[1:], x.dtype) for x in xs], []

    def results():
        following, ys[:] = step(inner, rows)
        return f"[{listed(following)}], [{listed(ys)}]"

    body = _body(w, inner + rows, results, count)
    options = f"[{listed(carry)}], [{listed(xs)}], {length}, {w.chance(0.3)}, {w.choice([None] * 5 + [1, 2, 3])}"
    outputs = _twins(w, carry) + [w.value((length, *y.shape), y.dtype) for y in ys]
    expression = f"sum(sg.scan(lambda c, x: {body.name}(*c, *x), {options}), [])"
    return w.append(outputs, expression, [body], is_list=True)


def _scan(w):
    carry, xs, length = _carry(w), [], w.size(5)
    if w.chance(0.7):
        xs = [w.pick(rank=1, where=lambda x: x.shape[0] <= (4 if w.depth else 17))]
        length = xs[0].shape[0]
    elif not w.depth and w.max_size < 100 and w.chance(0.15):
        length = _LONG_SCAN
    if w.chance(0.4):
        xs.append(w.shaped((length, *carry[0].shape), carry[0].dtype))

    def step(inner, rows):
        following = [w.like(x) for x in inner]
        return following, [w.choice([*inner, *rows, *following, w.pick()]) for _ in range(w.randint(0, 2))]

    _write_scan(w, carry, xs, length, step, count=0 if length == _LONG_SCAN else None)


def _while_loop(w):
    carry, trips = _carry(w), w.let(f"{w.shaped((), 'int64')} % {w.choice([3, 5, 5, 5 if w.depth else 24])}")
    counter, *inner = _twins(w, [trips, *carry])
    body = _body(w, [counter, *inner], lambda: f"[{counter} - 1, {listed(w.like(x) for x in inner)}]")
    checkpoint = w.choice([None] * 4 + [2, 3])
    expression = f"sg.while_loop(lambda i, *rest: i > 0, {body.name}, [{trips}, {listed(carry)}], {checkpoint})"
    w.append(_twins(w, [trips, *carry]), expression, [body], is_list=True)


def _vmap(w):
    first = w.pick(rank=1, where=lambda x: 0 < min(x.shape) <= 9)
    axis = w.choice([i for i, size in enumerate(first.shape) if size <= 9])
    size, rest = first.shape[axis], (*first.shape[:axis], *first.shape[axis + 1 :])
    xs = [first, *[w.shaped((size, *rest), first.dtype)] * w.chance(0.4)]
    rows, ys = [w.value(rest, x.dtype) for x in xs], []

    def results():
        ys.append(w.choice(w.visible[-2:]))
        return f"[{ys[0]}]"

    body = _body(w, rows, results, w.randint(1, 3))
    require(ys[0].ndim < 6)
    expression = f"inputs.vmap({body.name}, {(axis, 0)[: len(xs)]}, {listed(xs)})"
    w.append([w.value((size, *ys[0].shape), ys[0].dtype)], expression, [body], is_list=True)


def _composite(w):
    x = w.pick(FLOATS)
    other = w.beside(x, x.dtype)
    form = w.choice(["sg.tanh(x) * y + k", "x * sg.sum(x * y) / k", "sg.where(x > y, x * k, sg.sin(y))"])
    w.let(f"sg.composite('fuzzed')(lambda x, y, *, k: {form})({x}, {other}, k={w.randint(1, 3)})")


def _custom_gradient(w):
    w.let(f"sg.custom_vjp(sg.round, lambda xs, ys, gs: [gs[0] * sg.cos(xs[0])])({w.pick(FLOATS)})")


# Networks with enough work to be cut into tiles of rows


def _weight(w, *shape, fan_in=None):
    return w.input(shape, w.float, "state", scale=1 / math.sqrt(fan_in or shape[0]))


def _activation(w, x):
    return w.let(f"sg.{w.choice(['tanh', 'tanh', 'relu', 'sigmoid', 'silu', 'sin', 'gelu'])}({x})")


def _disturb(w, x):
    """Something between two layers, which may or may not keep the rows apart."""
    last = x.ndim - 1
    forms = [
        "sg.layer_norm({0})", "sg.softmax({0})", "{0} - sg.mean({0}, 0)", "sg.dropout({0}, 0.25)", "sg.flip({0}, 0)",
        f"sg.roll({{0}}, 1, {w.choice([0, last])})", "{0} * sg.max({0}, -1, keepdims=True)", "sg.cumsum({0}, -1) / 8",
        "sg.concat([{0}, {0}[..., ::2]], -1)", "{0}[1:]", "{0}[..., 1:]", "{0} + sg.sum({0}) / 1e4",
        f"sg.pad({{0}}, {[(0, 0)] * last + [(1, 2)]})", f"sg.reshape({{0}}.T, {x.shape})",
        f"{{0}} + sg.reshape(sg.arange({x.shape[0]}), {(-1, *[1] * last)}) / {x.shape[0]}",
    ]  # fmt: skip
    if w.chance(0.6):
        return x
    if w.chance(0.25):
        return w.let(f"{x} * {w.beside(x, x.dtype)}")
    return w.let(w.choice(forms).format(x))


def _dense(w, x, layers):
    for _ in range(layers):
        width = x.shape[-1] if w.chance(0.3) else w.choice([16, 20, 32, 33, 47, 64])
        tied = [slot for slot in w.slots if slot.shape == (x.shape[-1], width)]
        weight = tied[0] if tied and w.chance(0.5) else _weight(w, x.shape[-1], width)
        y = _activation(w, w.let(f"sg.linear({x}, {weight}, {_weight(w, width) if w.chance(0.6) else None})"))
        x = _disturb(w, w.let(f"{x} + {y}") if x.shape == y.shape and w.chance(0.5) else y)
    return x


def _perceptron(w):
    rows = w.choice(
        [(w.randint(300, 900),), (w.choice([512, 768, 1024, 2500]),), (w.randint(20, 60), w.randint(9, 16))]
    )
    rows = tuple(map(w.dynamic, rows))
    if w.chance(0.2):
        return _looked_up(w, rows)
    return _dense(w, w.input((*rows, w.choice([2, 24, 33, 64])), w.float, "feed"), w.randint(2, 3))


def _looked_up(w, rows):
    table = _weight(w, 50, w.choice([32, 64, 77]), fan_in=1)
    x = w.let(f"sg.take({table}, {w.indices(rows, 50)}, 0)")
    x = w.let(f"sg.swapaxes({x}, 0, -2)") if w.chance(0.5) else x
    if w.chance(0.4):
        x = _activation(w, w.let(f"{x} @ {_weight(w, 20, x.shape[-1], fan_in=x.shape[-1])}.T"))
    return _dense(w, x, 2)


def _convolutional(w):
    batch, height = w.dynamic(w.randint(5, 19)), w.randint(10, 14)
    height = w.dynamic(height, least=10) if w.chance(0.3) else height
    x = w.input((batch, w.choice([1, 3, 8]), height, w.randint(10, 14)), w.float, "feed")
    for _ in range(2):
        filters, size = w.choice([8, 12, 16, 17]), w.choice([2, 3, 3])
        weight = _weight(w, filters, x.shape[1], size, size, fan_in=x.shape[1] * size**2)
        x = _activation(w, w.let(f"sg.conv2d({x}, {weight}, {_weight(w, filters)}, 1, {w.randint(0, 1)})"))
        x = w.let(f"sg.{w.choice(['max', 'avg'])}_pool2d({x}, 2)") if w.chance(0.3) else _disturb(w, x)
    return _dense(w, w.let(f"sg.flatten({x}, 1)"), 1) if w.chance(0.4) else x


def _recurrent(w):
    batch, width, length = w.dynamic(w.randint(20, 70)), w.choice([32, 40, 49, 64]), w.dynamic(w.randint(6, 12))
    xs, weight = w.input((length, batch, width), w.float, "feed"), _weight(w, width, width)
    other = _weight(w, width, width)

    def step(carry, rows):
        h = _activation(w, w.let(f"{carry[0]} @ {weight} + {rows[0]} @ {other}"))
        if w.chance(0.3):
            h = w.let(w.choice(["sg.layer_norm({})", "{0} - sg.mean({0}, 0)", "sg.flip({}, 0)"]).format(h))
        return [h, *(w.let(f"{c} * 0.5 + {h}") if w.chance(0.7) else carry[0] for c in carry[1:])], [h] * w.chance(0.7)

    carry = [w.input((batch, width), w.float, w.choice(["feed", "state"])) for _ in range(w.randint(1, 2))]
    return _write_scan(w, carry, [xs], length, step, count=0)[-1]


def _attending(w):
    batch, length = w.dynamic(w.randint(7, 21)), w.dynamic(w.randint(12, 33))
    heads, width = w.randint(1, 3), w.choice([12, 16])
    x = w.input((batch, length, heads * width), w.float, "feed")
    split = f"{(batch, length, heads, width)}"
    q, k, v = (
        w.let(f"sg.swapaxes(sg.reshape({x} @ {_weight(w, *x.shape[-1:] * 2)}, {split}), 1, 2)") for _ in range(3)
    )
    y = w.let(f"sg.scaled_dot_product_attention({q}, {k}, {v}, is_causal={w.chance(0.5)})")
    return _dense(w, w.let(f"{x} + sg.reshape(sg.swapaxes({y}, 1, 2), {x.shape})"), 1)


def _training_step(w):
    w.contents, w.max_size, w.has_empty_dims = "normal", 300_000, False
    y = w.choices([_perceptron, _convolutional, _recurrent, _attending], [5, 2, 2, 1])[0](w)
    if w.chance(0.3):
        _add_ops(w, w.randint(0, 2))
        return
    if w.chance(0.15):  # a residual, as in a physics-informed network
        y = _gradients_of(w, y, w.leaves[:1])[0]
    labels = f"{w.input(y.shape[:-1], 'int64', 'feed')} % {y.shape[-1]}"
    loss = w.let(w.choice([f"sg.mean({y} * {y})", f"sg.sum(sg.sin({y})) / 64", f"sg.cross_entropy({y}, {labels})"]))
    leaves = [x for x in w.leaves if w.chance(0.8 if x in w.slots else 0.3)] or w.leaves
    for leaf, gradient in zip(leaves, _gradients_of(w, loss, leaves)):
        if leaf in w.slots and w.chance(0.7):
            _update(w, leaf, w.let(f"{leaf} - 0.1 * {gradient}"))
    w.unread[loss.name] = loss
