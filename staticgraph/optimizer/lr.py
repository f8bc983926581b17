"""Learning-rate schedules.

A schedule is a formula of the optimizer's step count, which is state. It advances by itself with each update,
compiles once, and resumes from a checkpoint. The first update is step 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from staticgraph import ops
from staticgraph.errors import InvalidTypeError, UnsupportedError
from staticgraph.executor import Executor
from staticgraph.hints import hint_module, hints_members
from staticgraph.ir.context import entering
from staticgraph.ir.dtypes import float64
from staticgraph.ir.program import Program
from staticgraph.ir.value import Value, ValueLike
from staticgraph.nn.arguments import count, listed, number, require
from staticgraph.ops.operands import as_value

__all__ = [
    "CosineAnnealingDecay", "ExponentialDecay", "LRScheduler", "LambdaDecay", "LinearWarmup", "MultiStepDecay",
    "NoamDecay", "PiecewiseDecay", "PolynomialDecay", "StepDecay",
]  # fmt: skip


@hints_members("LRScheduler")
class LRScheduler:
    """The base of the schedules. A subclass defines `rate`."""

    def rate(self, step: Value) -> Value:
        """The learning rate, written in elementwise ops, of a float64 step count."""
        raise UnsupportedError(f"{type(self).__name__} does not define rate")

    def __call__(self, step: ValueLike) -> Any:
        """The rate at a step as a float, or at an array of steps as an array."""
        program, steps = Program(), np.asarray(step, float64)
        with entering(program):
            rates = ops.broadcast_to(as_value(self.rate(ops.constant(steps)), float64), steps.shape)
        (value,) = Executor("numpy").run(program, fetch_list=[rates])
        return value if steps.ndim else float(value)


def _increasing(owner: object, name: str, steps: Sequence[int]) -> list[int]:
    checked = [count(owner, name, step, least=0) for step in listed(owner, name, steps)]
    require(owner, checked == sorted(checked), f"increasing {name}", checked)
    return checked


class ExponentialDecay(LRScheduler):
    """`learning_rate * gamma**step`."""

    def __init__(self, learning_rate: float, gamma: float) -> None:
        self.learning_rate, self.gamma = number(self, "learning_rate", learning_rate), number(self, "gamma", gamma)

    def rate(self, step: Value) -> Value:
        return self.learning_rate * self.gamma**step


class StepDecay(ExponentialDecay):
    """`learning_rate * gamma**(step // step_size)`."""

    def __init__(self, learning_rate: float, step_size: int, gamma: float = 0.1) -> None:
        super().__init__(learning_rate, gamma)
        self.step_size = count(self, "step_size", step_size)

    def rate(self, step: Value) -> Value:
        return super().rate(step // self.step_size)


class PiecewiseDecay(LRScheduler):
    """`values[0]` before step `boundaries[0]`, then `values[1]`, and so on."""

    def __init__(self, boundaries: Sequence[int], values: Sequence[float]) -> None:
        self.boundaries = _increasing(self, "boundaries", boundaries)
        self.values = [number(self, "values", value) for value in listed(self, "values", values)]
        require(self, len(self.values) == len(self.boundaries) + 1, f"{len(self.boundaries) + 1} values", self.values)

    def rate(self, step: Value) -> Value:
        rate = as_value(self.values[0], float64)
        for boundary, value in zip(self.boundaries, self.values[1:]):
            rate = ops.where(step < boundary, rate, value)
        return rate


class MultiStepDecay(PiecewiseDecay):
    """`learning_rate`, multiplied by `gamma` at each of the milestones."""

    def __init__(self, learning_rate: float, milestones: Sequence[int], gamma: float = 0.1) -> None:
        rate, gamma = number(self, "learning_rate", learning_rate), number(self, "gamma", gamma)
        milestones = _increasing(self, "milestones", milestones)
        super().__init__(milestones, [rate * gamma**passed for passed in range(len(milestones) + 1)])


class CosineAnnealingDecay(LRScheduler):
    """Half a cosine from `learning_rate` down to `eta_min` at step `T_max`, where it stays."""

    def __init__(self, learning_rate: float, T_max: int, eta_min: float = 0.0) -> None:
        self.learning_rate, self.T_max = number(self, "learning_rate", learning_rate), count(self, "T_max", T_max)
        self.eta_min = number(self, "eta_min", eta_min)

    def rate(self, step: Value) -> Value:
        angle = ops.minimum(step, self.T_max) * (math.pi / self.T_max)
        return self.eta_min + (self.learning_rate - self.eta_min) / 2 * (1 + ops.cos(angle))


class PolynomialDecay(LRScheduler):
    """From `learning_rate` to `end_lr` at `decay_steps`, where it stays; a straight line when `power` is 1."""

    def __init__(self, learning_rate: float, decay_steps: int, end_lr: float = 0.0001, power: float = 1.0) -> None:
        self.learning_rate, self.end_lr = number(self, "learning_rate", learning_rate), number(self, "end_lr", end_lr)
        self.decay_steps, self.power = count(self, "decay_steps", decay_steps), number(self, "power", power)

    def rate(self, step: Value) -> Value:
        remaining = ops.maximum(self.decay_steps - step, 0) / self.decay_steps
        return self.end_lr + (self.learning_rate - self.end_lr) * remaining**self.power


class NoamDecay(LRScheduler):
    """`learning_rate / sqrt(d_model) * min(t**-0.5, t * warmup_steps**-1.5)`, where `t` is `step + 1`."""

    def __init__(self, d_model: int, warmup_steps: int, learning_rate: float = 1.0) -> None:
        self.d_model, self.warmup_steps = count(self, "d_model", d_model), count(self, "warmup_steps", warmup_steps)
        self.learning_rate = number(self, "learning_rate", learning_rate)

    def rate(self, step: Value) -> Value:
        t = step + 1
        return self.learning_rate / math.sqrt(self.d_model) * ops.minimum(1 / ops.sqrt(t), t * self.warmup_steps**-1.5)


class LambdaDecay(LRScheduler):
    """`learning_rate * lr_lambda(step)`, where `lr_lambda` is written in ops."""

    def __init__(self, learning_rate: float, lr_lambda: Callable[[Value], Value | float]) -> None:
        if not callable(lr_lambda):
            raise InvalidTypeError(f"LambdaDecay: expected a function for lr_lambda, got {lr_lambda!r:.80}")
        self.learning_rate, self.lr_lambda = number(self, "learning_rate", learning_rate), lr_lambda

    def rate(self, step: Value) -> Value:
        return as_value(self.learning_rate * self.lr_lambda(step), float64)


class LinearWarmup(LRScheduler):
    """A line from `start_lr` to `end_lr` over `warmup_steps`; then `learning_rate`, a number or a schedule.

    That schedule starts from its own step 0 when the warm-up ends. `end_lr` defaults to its first rate.

    >>> schedule = LinearWarmup(CosineAnnealingDecay(1e-3, T_max=900), warmup_steps=100)
    """

    def __init__(
        self, learning_rate: float | LRScheduler, warmup_steps: int, start_lr: float = 0.0, end_lr: float | None = None
    ) -> None:
        self.after = (
            learning_rate
            if isinstance(learning_rate, LRScheduler)
            else PiecewiseDecay([], [number(self, "learning_rate", learning_rate)])
        )
        self.warmup_steps = count(self, "warmup_steps", warmup_steps, least=0)
        self.start_lr = number(self, "start_lr", start_lr)
        self.end_lr = number(self, "end_lr", self.after(0) if end_lr is None else end_lr)

    def rate(self, step: Value) -> Value:
        rising = self.start_lr + step * ((self.end_lr - self.start_lr) / max(self.warmup_steps, 1))
        return ops.where(step < self.warmup_steps, rising, self.after.rate(ops.maximum(step - self.warmup_steps, 0)))


hint_module(__name__)
