"""Optimizers, schedules, clipping and decay against plain NumPy versions."""

import math

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.optimizer import SGD, Adagrad, Adam, AdamW, Momentum, RMSProp, lr

STEPS = 20
rng = np.random.default_rng(0)
START = [rng.normal(size=(3, 2)), rng.normal(size=2)]
BATCHES = rng.normal(size=(STEPS, 5, 3))


def loss_of(x, w, b):
    return ((x @ w + b - 1) ** 2).mean()


def numpy_gradients(x, w, b):
    residual = 2 * (x @ w + b - 1) / (len(x) * 2)
    return [x.T @ residual, residual.sum(0)]


def sgd(w, g, state, rate, t):
    return w - rate * g


def momentum(mu, nesterov=False):
    def rule(w, g, state, rate, t):
        state["v"] = g if t == 1 else mu * state["v"] + g
        return w - rate * (g + mu * state["v"] if nesterov else state["v"])

    return rule


def adam(b1=0.9, b2=0.999, eps=1e-8, decay=0.0, amsgrad=False):
    def rule(w, g, state, rate, t):
        state["m"] = b1 * state.get("m", 0) + (1 - b1) * g
        state["v"] = b2 * state.get("v", 0) + (1 - b2) * g**2
        state["top"] = np.maximum(state.get("top", 0), state["v"]) if amsgrad else state["v"]
        return w - rate * decay * w - rate * state["m"] / (1 - b1**t) / (np.sqrt(state["top"] / (1 - b2**t)) + eps)

    return rule


def rmsprop(rho=0.99, eps=1e-8, mu=0.0, centered=False):
    def rule(w, g, state, rate, t):
        state["s"] = rho * state.get("s", 0) + (1 - rho) * g**2
        state["m"] = rho * state.get("m", 0) + (1 - rho) * g
        state["v"] = mu * state.get("v", 0) + g / (np.sqrt(state["s"] - centered * state["m"] ** 2) + eps)
        return w - rate * state["v"]

    return rule


def adagrad(eps=1e-10, start=0.0):
    def rule(w, g, state, rate, t):
        state["s"] = state.get("s", start) + g**2
        return w - rate * g / (np.sqrt(state["s"]) + eps)

    return rule


def reference(rule, rate=lambda step: 0.05, adjust=lambda ws, gs: gs, batches=BATCHES):
    weights, states = START, [{}, {}]
    for step, x in enumerate(batches):
        grads = adjust(weights, numpy_gradients(x, *weights))
        weights = [rule(*each, rate(step), step + 1) for each in zip(weights, grads, states)]
    return weights


def build(dtype="float64"):
    main, startup = sg.Program(), sg.Program()
    with sg.program_guard(main, startup):
        weights = [sg.create_parameter(a.shape, dtype, name, a) for name, a in zip("wb", START)]
        return main, startup, loss_of(sg.data("x", [None, 3], dtype), *weights)


def train(mode, make, dtype="float64", batches=BATCHES):
    if mode in ("numpy", "native"):
        main, startup, loss = build(dtype)
        make().minimize(loss)
        exe = sg.Executor(mode)
        exe.run(startup)
        for x in batches:
            exe.run(main, {"x": x})
        assert exe.cache_info().misses == 2
        return [exe.scope["w"], exe.scope["b"]]
    weights = [sg.create_parameter(a.shape, dtype, name, a) for name, a in zip("wb", START)]
    optimizer = make(parameters=weights)

    def step(x):
        loss_of(x, *weights).backward()
        optimizer.step()
        optimizer.clear_grad()

    step = sg.to_static(step) if mode == "to_static" else step
    for x in batches:
        step(sg.to_tensor(x, dtype))
    return [weight.numpy() for weight in weights]


def check(got, expected, tolerance=1e-10):
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


@pytest.fixture(params=["numpy", "native", "eager", "to_static"])
def mode(request):
    return request.param


RULES = {
    "sgd": (SGD, {}, sgd),
    "momentum": (Momentum, {}, momentum(0.9)),
    "nesterov": (Momentum, {"momentum": 0.5, "use_nesterov": True}, momentum(0.5, True)),
    "adam": (Adam, {}, adam()),
    "adam without momentum": (Adam, {"beta1": 0, "beta2": 0.9, "epsilon": 0.1}, adam(0, 0.9, 0.1)),
    "amsgrad": (Adam, {"beta2": 0.5, "amsgrad": True}, adam(b2=0.5, amsgrad=True)),
    "adamw": (AdamW, {}, adam(decay=0.01)),
    "rmsprop": (RMSProp, {}, rmsprop()),
    "centered": (RMSProp, {"rho": 0.9, "momentum": 0.5, "centered": True}, rmsprop(0.9, mu=0.5, centered=True)),
    "adagrad": (Adagrad, {}, adagrad()),
    "adagrad with a start": (Adagrad, {"initial_accumulator_value": 0.5}, adagrad(start=0.5)),
}


@pytest.mark.parametrize("name", RULES)
def test_optimizer(name, mode):
    kind, options, rule = RULES[name]
    check(train(mode, lambda **more: kind(0.05, **options, **more)), reference(rule))


def test_bias_correction_is_accurate_in_float32(backend):
    got = train(backend, lambda: Adam(1.0, beta2=0.99999), "float32", BATCHES[:2])
    assert got[0].dtype == np.float32
    check(got, reference(adam(b2=0.99999), lambda step: 1.0, batches=BATCHES[:2]), 2e-6)


def cosine(step, peak, length, floor=0.0):
    return floor + (peak - floor) * math.cos(math.pi / 2 * min(step / length, 1)) ** 2


SCHEDULES = {
    "exponential": (lr.ExponentialDecay(0.1, 0.9), lambda t: 0.1 * 0.9**t),
    "step": (lr.StepDecay(0.1, 6, 0.5), lambda t: 0.1 / 2 ** (t // 6)),
    "milestones": (lr.MultiStepDecay(0.1, [3, 11]), lambda t: 0.1 if t < 3 else 0.01 if t < 11 else 0.001),
    "piecewise": (lr.PiecewiseDecay([5], [0.02, 0.07]), lambda t: 0.02 if t < 5 else 0.07),
    "cosine": (lr.CosineAnnealingDecay(0.1, 15, 0.01), lambda t: cosine(t, 0.1, 15, 0.01)),
    "polynomial": (lr.PolynomialDecay(0.1, 16, 0.02, 1.5), lambda t: 0.02 + 0.08 * max(1 - t / 16, 0) ** 1.5),
    "noam": (lr.NoamDecay(64, 4), lambda t: min((t + 1) ** -0.5, (t + 1) / 8) / 8),
    "lambda": (lr.LambdaDecay(0.1, lambda t: 1 / (1 + t)), lambda t: 0.1 / (1 + t)),
    "warm-up": (lr.LinearWarmup(0.1, 5, 0.05, 0.08), lambda t: 0.05 + 0.006 * t if t < 5 else 0.1),
    "warm-up and cosine": (
        lr.LinearWarmup(lr.CosineAnnealingDecay(0.1, 12), 4),
        lambda t: 0.025 * t if t < 4 else cosine(t - 4, 0.1, 12),
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule(name, mode):
    schedule, rate = SCHEDULES[name]
    check(train(mode, lambda **more: SGD(schedule, **more)), reference(sgd, rate))
    check(schedule(range(STEPS)), map(rate, range(STEPS)))


def scaled(grads, limit):
    return [g * min(1, limit / math.sqrt(sum((h**2).sum() for h in grads))) for g in grads]


ADJUSTMENTS = {
    "number": ({"weight_decay": 0.1}, lambda ws, gs: [g + 0.1 * w for w, g in zip(ws, gs)]),
    "l1": (
        {"weight_decay": sg.regularizer.L1Decay(0.1)},
        lambda ws, gs: [g + 0.1 * np.sign(w) for w, g in zip(ws, gs)],
    ),
    "value": ({"grad_clip": sg.nn.ClipGradByValue(0.3, -0.1)}, lambda ws, gs: [g.clip(-0.1, 0.3) for g in gs]),
    "norm": ({"grad_clip": sg.nn.ClipGradByNorm(0.7)}, lambda ws, gs: [scaled([g], 0.7)[0] for g in gs]),
    "global norm, then decay": (
        {"grad_clip": sg.nn.ClipGradByGlobalNorm(1.0), "weight_decay": sg.regularizer.L2Decay(0.2)},
        lambda ws, gs: [g + 0.2 * w for w, g in zip(ws, scaled(gs, 1.0))],
    ),
}


@pytest.mark.parametrize("name", ADJUSTMENTS)
def test_clipping_and_decay(name, mode):
    options, adjust = ADJUSTMENTS[name]
    check(train(mode, lambda **more: Momentum(0.05, **options, **more)), reference(momentum(0.9), adjust=adjust))


def test_adamw_decays_only_the_chosen(backend):
    def rule(w, *rest):
        return adam(decay=0.5 * (w.ndim == 2))(w, *rest)

    check(train(backend, lambda: AdamW(0.05, weight_decay=0.5, apply_decay_param_fun="w".__eq__)), reference(rule))


def test_accumulation_equals_larger_batches(mode):
    schedule, rate = SCHEDULES["exponential"]
    options = {"grad_clip": sg.nn.ClipGradByGlobalNorm(1.0), "accumulate_steps": 3}
    got = train(mode, lambda **more: Adam(schedule, **options, **more))  # the last two micro-batches stay pending
    check(got, reference(adam(), rate, lambda ws, gs: scaled(gs, 1.0), BATCHES[:18].reshape(6, 15, 3)))


def test_set_lr_compiles_nothing(backend):
    main, startup, loss = build()
    optimizer, exe = Adam(0.05), sg.Executor(backend)
    optimizer.minimize(loss)
    exe.run(startup)
    for step, x in enumerate(BATCHES):
        optimizer.set_lr(0.1 / (step + 1), exe.scope)
        exe.run(main, {"x": x})
    assert exe.cache_info().misses == 2 and optimizer.get_lr(exe.scope) == 0.1 / STEPS
    check([exe.scope["w"], exe.scope["b"]], reference(adam(), lambda step: 0.1 / (step + 1)))
    with pytest.raises(RuntimeError, match="scope=exe.scope"):
        optimizer.set_lr(0.1)


def test_set_lr_reaches_a_converted_step():
    w = sg.create_parameter([], initializer=0)
    optimizer = SGD(1.0, [w])

    @sg.to_static
    def step():
        (w * 1).backward()
        optimizer.step()
        optimizer.clear_grad()

    for rate in (1.0, 10.0, 100.0):
        optimizer.set_lr(rate)
        step()
    assert w.item() == -111 and optimizer.get_lr() == 100


def test_minimize_after_a_first_run(backend):
    main, startup, loss = build()
    exe, schedule = sg.Executor(backend), lr.ExponentialDecay(0.1, 0.9)
    exe.run(startup)
    exe.run(main, {"x": BATCHES[0]}, [loss])
    optimizer = Adam(schedule)
    updates, pairs = optimizer.minimize(loss)
    assert [(p.name, g.name) for p, g in pairs] == [("w", "w@GRAD"), ("b", "b@GRAD")]
    assert {update.op.role for update in updates} == {"optimize"} and optimizer.get_lr(exe.scope) == 0.1
    for x in BATCHES:
        exe.run(main, {"x": x})
    check([exe.scope["w"], exe.scope["b"]], reference(adam(), lambda step: 0.1 * 0.9**step))
    assert optimizer.get_lr(exe.scope) == pytest.approx(0.1 * 0.9**STEPS)


def test_two_optimizers_over_the_same_parameters(backend):
    main, startup, loss = build()
    with pytest.warns(UserWarning, match="already minimized"):
        steps, exe = [Adam(rate).minimize(loss) for rate in (0.05, 0.01)], sg.Executor(backend)
    exe.run(startup)
    weights, states = START, [[{}, {}], [{}, {}]]
    for i, x in enumerate(BATCHES):
        exe.run(main, {"x": x}, updates=[steps[i % 2]])
        each = zip(weights, numpy_gradients(x, *weights), states[i % 2])
        weights = [adam()(*items, (0.05, 0.01)[i % 2], i // 2 + 1) for items in each]
    check([exe.scope["w"], exe.scope["b"]], weights)


@pytest.mark.parametrize("shared", [True, False])
def test_optimizers_in_clones_share_state_only_if_they_are_one(shared):
    main, startup, loss = build()
    clones, first = [main.clone(), main.clone()], Adam(0.05)
    for clone, optimizer in zip(clones, [first, first if shared else Adam(0.0)]):
        with sg.program_guard(clone):
            optimizer.minimize(loss)
    exe = sg.Executor("numpy")
    exe.run(startup)
    for i, x in enumerate(BATCHES):
        exe.run(clones[i % 2], {"x": x})
    check([exe.scope["w"], exe.scope["b"]], reference(adam(), batches=BATCHES if shared else BATCHES[::2]))


def test_one_optimizer_for_two_sets_of_parameters():
    main, startup, loss = build()
    optimizer, exe = Adam(0.05), sg.Executor("numpy")
    optimizer.minimize(loss, ["w"])
    optimizer.minimize(loss, ["b"])
    exe.run(startup)
    for x in BATCHES:
        exe.run(main, {"x": x})
    check([exe.scope["w"], exe.scope["b"]], reference(adam()))


def test_parameters_of_two_dtypes(backend):
    main, exe = sg.Program(), sg.Executor(backend)
    with sg.program_guard(main, sg.Program()):
        a, b = (sg.create_parameter([], dtype, initializer=1) for dtype in ("float32", "float64"))
        SGD(0.5, grad_clip=sg.nn.ClipGradByGlobalNorm(1)).minimize(3 * a + 4 * b)
    exe.run(main.startup)
    check(exe.run(main, fetch_list=[a, b]), [0.7, 0.6], 1e-7)


def test_eager_state_dict_resumes():
    def run(start, batches, state=None):
        weights = [sg.create_parameter(a.shape, a.dtype, initializer=a) for a in start]
        optimizer = Adam(lr.ExponentialDecay(0.1, 0.9), parameters=weights)
        if state:
            optimizer.set_state_dict(state)
        for x in batches:
            loss_of(sg.to_tensor(x), *weights).backward()
            optimizer.step()
            optimizer.clear_grad()
        return [weight.numpy() for weight in weights], optimizer.state_dict()

    weights, state = run(START, BATCHES[:7])
    check(run(weights, BATCHES[7:], state)[0], reference(adam(), lambda step: 0.1 * 0.9**step))


@pytest.mark.parametrize("mode", ["eager", "resumed", "to_static"])
def test_adam_counts_only_the_steps_that_a_parameter_took(mode):
    """Under a constant gradient each step is the rate, but only if the bias correction has the right count."""
    weights = [sg.create_parameter([], "float64", initializer=0) for _ in range(3)]
    optimizer = Adam(0.5, epsilon=0, parameters=weights)

    def step(count):
        sg.add_n(weights[:count]).backward()
        optimizer.step()
        optimizer.clear_grad()

    run = sg.to_static(step, backend="numpy") if mode == "to_static" else step
    for count in (2, 2, 1, 2, 3, 1, 3, 2):
        run(count)
        if mode == "resumed":
            state, optimizer = optimizer.state_dict(), Adam(0.5, epsilon=0, parameters=weights)
            optimizer.set_state_dict(state)
    check([weight.numpy() for weight in weights], [-4, -3, -1])


def test_an_update_has_one_root_and_one_division_for_each_element():
    main, _, loss = build("float32")
    Adam().minimize(loss, ["w"])
    wide = [
        op.type for op in sg.passes.decompose(main).global_block().ops if op.role == "optimize" and op.outputs[0].ndim
    ]
    assert wide.count("sqrt") == wide.count("divide") == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SGD(-1), ValueError, "SGD: expected learning_rate in"),
        (lambda: SGD(float("nan")), ValueError, "learning_rate"),
        (lambda: SGD([sg.create_parameter([1])]), TypeError, "a number for learning_rate"),
        (lambda: Adam(beta2=1), ValueError, "beta2"),
        (lambda: Adam(grad_clip=1.0), TypeError, "ClipGradByGlobalNorm"),
        (lambda: Adam(accumulate_steps=0), ValueError, "accumulate_steps"),
        (lambda: Adam(parameters=[]), ValueError, "at least one parameter"),
        (lambda: Adam(parameters=sg.nn.Linear(1, 1)), TypeError, "layer.parameters"),
        (lambda: AdamW(weight_decay=sg.regularizer.L1Decay(0.1)), TypeError, "weight_decay"),
        (lambda: SGD().step(), RuntimeError, "parameters="),
        (lambda: SGD().minimize(sg.to_tensor(1.0)), TypeError, r"optimizer.step\(\)"),
        (lambda: SGD().minimize(build()[2], ["c"]), KeyError, "'c'"),
        (lambda: SGD().minimize(sg.stop_gradient(build()[2])), ValueError, "none of the trainable"),
        (lambda: SGD().apply_gradients([(sg.create_parameter([2]), np.ones(3))]), ValueError, "shape"),
        (lambda: SGD(lr.StepDecay(1, 1)).set_lr(1), RuntimeError, "schedule"),
        (lambda: lr.PiecewiseDecay([2, 1], [1, 1, 1]), ValueError, "increasing"),
        (lambda: sg.nn.ClipGradByNorm(0), ValueError, "clip_norm"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert isinstance(caught.value, sg.Error)


def rosenbrock(backend, dtype="float64"):
    main, exe = sg.Program(), sg.Executor(backend)
    with sg.program_guard(main, sg.Program()):
        x, y = sg.create_parameter([], dtype, "x", -1.2), sg.create_parameter([1, 1], dtype, "y", 1)
        loss = (sg.data("a", [], dtype) - x) ** 2 + 100 * (y - x * x) ** 2
    exe.run(main.startup)
    return loss, exe, {"a": 1.5}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_lbfgs_finds_the_minimum(backend, dtype):
    loss, exe, feed = rosenbrock(backend, dtype)
    SGD(1.0).minimize(loss)
    version = loss.block.program.version
    result = sg.optimizer.LBFGS().run(loss, exe, feed)
    check([exe.scope["x"], exe.scope["y"]], [1.5, 2.25], 1e-3 if dtype == "float32" else 1e-5)
    assert result.converged or dtype == "float32"
    assert loss.block.program.version == version
    assert result.loss == pytest.approx(exe.run(loss.block.program, feed, [loss], updates=[])[0].item(), abs=1e-9)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"max_iter": 3}, "max_iter"),
        ({"max_eval": 5}, "max_eval"),
        ({"tolerance_grad": 1e-2}, "gradient"),
        ({"tolerance_change": 1e-3}, "change"),
    ],
)
def test_lbfgs_says_why_it_stopped(options, reason):
    assert sg.optimizer.LBFGS(**options).run(*rosenbrock("numpy")).reason == reason


@pytest.mark.parametrize("stop", [StopIteration, KeyboardInterrupt])
def test_lbfgs_keeps_its_last_iteration_when_stopped(stop):
    (loss, exe, feed), seen = rosenbrock("numpy"), []

    def callback(value):
        seen.append(value)
        if len(seen) == 4:
            raise stop

    if stop is StopIteration:
        assert sg.optimizer.LBFGS().run(loss, exe, feed, callback=callback).reason == "callback"
    else:
        with pytest.raises(stop):
            sg.optimizer.LBFGS().run(loss, exe, feed, callback=callback)
    assert len(seen) == 4 and exe.run(loss.block.program, feed, [loss])[0].item() == pytest.approx(seen[-1])


def test_lbfgs_steps_back_from_nan_and_holds_the_draws():
    main, exe = sg.Program(), sg.Executor("numpy")
    with sg.program_guard(main, sg.Program()):
        x, y = sg.create_parameter([], "float64", "x", 0.5), sg.create_parameter([], "float64", "y", 0)
        loss = 20 * x - sg.log(x) + (y - sg.uniform([], 1, 2, "float64")) ** 2
    exe.run(main.startup)
    result = sg.optimizer.LBFGS().run(loss, exe)
    assert result.converged and result.loss == pytest.approx(1 + math.log(20)) and 1 <= exe.scope["y"] < 2
    exe.scope["x"] = -1
    with pytest.raises(FloatingPointError, match="finite loss"):
        sg.optimizer.LBFGS().run(loss, exe)
