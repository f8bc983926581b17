"""Check the gradients of random training steps at real sizes: python -m tools.fuzz.training --count 200

A step is compiled with the usual thresholds, and each parameter's gradient is compared with that of eager mode in
float64, which runs no pass and no kernel. That one is checked in turn against a finite difference.
"""

import random
import sys
from collections import Counter
from contextlib import contextmanager

import numpy as np

import staticgraph as sg
from staticgraph.passes.tuning import Tuning
from tools.fuzz.case import Mismatch
from tools.fuzz.networks import NETWORKS
from tools.fuzz.seeds import outcome_of, parser_for, run_seeds

TOLERANCES = {"float32": 1e-4, "float64": 1e-10}  # as a part of the gradient's largest element
_FLOOR = 0.02  # of the largest element of all gradients, for one that cancels, as a bias before a norm does
_BATCHES = 3  # that a network with kinks may try: rounding can put an element on the other side of one
# An optimizer's first step leaves the gradient in a moment, times a factor. Its update is fused as in real training.
_OPTIMIZERS = [None, (sg.optimizer.Momentum, "momentum_0.velocity", 1), (sg.optimizer.Adam, "adam_0.moment1", 0.1)]


@contextmanager
def _default_dtype(dtype):
    before = sg.get_default_dtype()
    sg.set_default_dtype(dtype)
    try:
        yield
    finally:
        sg.set_default_dtype(before)


def _network(seed, dtype):
    with _default_dtype(dtype):
        return NETWORKS[seed % len(NETWORKS)](random.Random(seed))


def _eager_loss(network, x, labels):
    return network(sg.to_tensor(x, None if network.vocabulary else "float64"), sg.to_tensor(labels))


def _expected_gradients(network, weights, batch):
    network.set_state_dict(weights)
    return [grad.numpy() for grad in sg.grad(_eager_loss(network, *batch), network.parameters())]


def _check_slope(network, weights, batch, grads):
    """Along the gradient, the loss rises by the gradient's length."""
    length, step, losses = np.sqrt(sum((grad**2).sum() for grad in grads)), 1e-6, []
    for sign in (1, -1):
        names = [name for name, _ in network.named_parameters()]
        network.set_state_dict(weights | {n: weights[n] + sign * step * g / length for n, g in zip(names, grads)})
        losses.append(_eager_loss(network, *batch).item())
    slope = (losses[0] - losses[1]) / (2 * step)
    if not abs(slope / length - 1) < (1e-3 if network.has_kinks else 1e-6):
        raise Mismatch(f"finite difference: the slope is {slope}, and the gradient's length {length}")


class _Step:
    """The compiled training step of a network, and the passes that changed it."""

    def __init__(self, network, dtype, batch, choices):
        self.main, self.startup, self.fired, self._ops = sg.Program(), sg.Program(), set(), None
        self.optimizer, self.parameters = choices.choice(_OPTIMIZERS), network.parameters()
        rows = "batch" if choices.random() < 0.3 else len(batch[0])
        with sg.program_guard(self.main, self.startup):
            x = sg.data("x", [rows, *batch[0].shape[1:]], "int64" if network.vocabulary else dtype)
            loss = network(x, sg.data("labels", [rows, *batch[1].shape[1:]], "int64"))
            if self.optimizer:
                self.optimizer[0]().minimize(loss)
            self.fetches = [] if self.optimizer else sg.gradients(loss, self.parameters)
        self.executor = sg.Executor(threads=choices.randint(1, 4), tuning=Tuning(after_pass=self._note))

    def _note(self, name, program):
        ops = [op.serial for block in program.blocks for op in block.ops]
        if name != "lower" and ops != self._ops:
            self.fired.add(f"changed by {name}")
        self._ops = ops

    def gradients(self, batch):
        scope, feed = sg.Scope(), dict(zip(("x", "labels"), batch))
        sg.Executor("numpy").run(self.startup, scope=scope)
        grads = self.executor.run(self.main, feed, self.fetches, scope)
        kernels = self.executor.plan_info(self.main, feed, self.fetches).kernels
        self.fired |= {f"with {k.kind}" for k in kernels} | {"on several threads" for k in kernels if k.pieces > 1}
        if self.optimizer is None:
            return grads
        _, moment, factor = self.optimizer
        return [scope[f"{parameter.name}.{moment}"] / factor for parameter in self.parameters]


def _worst(network, expected, got):
    """The largest error, as a part of its gradient's largest element, and whose it is."""
    floor = _FLOOR * max(np.abs(grad).max() for grad in expected)
    errors = [
        np.nan_to_num(np.abs(a - b).max() / max(np.abs(a).max(), floor), nan=np.inf) for a, b in zip(expected, got)
    ]
    return max(zip(errors, (name for name, _ in network.named_parameters())))


def check_training(seed):
    """Raise Mismatch if a gradient is wrong. Returns counts of what fired, and the error as a part of the tolerance."""
    choices, rng = random.Random(-seed - 1), np.random.default_rng(seed)
    dtype = choices.choice(["float32", "float32", "float64"])
    sg.seed(seed)
    network, wide = _network(seed, dtype), _network(seed, "float64")
    for parameter in network.parameters():  # no bias stays 0, and no gain 1
        parameter.set_value(parameter.numpy() + 0.02 * rng.standard_normal(parameter.shape))
    weights, batches = network.state_dict(), [network.batch(rng) for _ in range(_BATCHES if network.has_kinks else 1)]
    step, counts = _Step(network, dtype, batches[0], choices), Counter([type(network).__name__, dtype])
    for batch in batches:
        expected = _expected_gradients(wide, weights, batch)
        error, name = _worst(network, expected, step.gradients(batch))
        if error <= TOLERANCES[dtype]:
            _check_slope(wide, weights, batch, expected)
            return counts + Counter(step.fired), error / TOLERANCES[dtype]
        counts["batches tried again"] += 1
    raise Mismatch(f"native: the gradient of {name} in a {dtype} {type(network).__name__} is off by {error:.1e}")


def _counts(seed):
    counts, error = check_training(seed)
    return counts + Counter({"with an error over half the tolerance": error > 0.5})


def main():
    options = parser_for("tools.fuzz.training", __doc__, count=100).parse_args()
    return bool(run_seeds(options, lambda seed: outcome_of(lambda: _counts(seed))).failures)


if __name__ == "__main__":
    sys.exit(main())
