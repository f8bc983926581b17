"""The optimizers' formulas, which are torch.optim's. Each is written once, in ops, for every mode.

Whatever does not vary along a parameter is worked out in `_scalars`: once a step, and in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from staticgraph import ops
from staticgraph.errors import InvalidTypeError
from staticgraph.nn.arguments import number
from staticgraph.optimizer.base import Named, Optimizer, Rate
from staticgraph.regularizer import L2Decay


class SGD(Optimizer):
    """`w -= learning_rate * g`."""

    def _update(self, weight: Any, grad: Any, moments: Named, scalars: Named) -> Any:
        return weight - scalars["rate"] * grad


class Momentum(Optimizer):
    """`v = momentum * v + g`, then `w -= learning_rate * v`; with Nesterov's, `g + momentum * v` in place of `v`."""

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        momentum: float = 0.9,
        parameters: Any = None,
        weight_decay: Any = None,
        grad_clip: Any = None,
        *,
        use_nesterov: bool = False,
        accumulate_steps: int = 1,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, accumulate_steps=accumulate_steps)
        self._momentum, self._use_nesterov = number(self, "momentum", momentum), use_nesterov
        self._moments = {"velocity": 0.0}

    def _update(self, weight: Any, grad: Any, moments: Named, scalars: Named) -> Any:
        velocity = moments["velocity"] = self._momentum * moments["velocity"] + grad
        return weight - scalars["rate"] * (grad + self._momentum * velocity if self._use_nesterov else velocity)


def _bias_correction(beta: float, step: Any) -> Any:
    """`1 - beta**step`, without the cancellation."""
    return -ops.expm1(step * (math.log(beta) if beta else -math.inf))


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), with `epsilon` added after the bias-corrected root.

    >>> step = sg.optimizer.Adam(1e-3).minimize(loss)
    """

    _counts_steps = True

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Any = None,
        weight_decay: Any = None,
        grad_clip: Any = None,
        *,
        amsgrad: bool = False,
        accumulate_steps: int = 1,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, accumulate_steps=accumulate_steps)
        self._beta1, self._beta2 = number(self, "beta1", beta1, below=1), number(self, "beta2", beta2, below=1)
        self._epsilon = number(self, "epsilon", epsilon)
        self._moments = dict.fromkeys(["moment1", "moment2", *["max_moment2"] * bool(amsgrad)], 0.0)

    def _scalars(self, rate: Any, step: Any) -> Named:
        # Both corrections move into these two scalars, which leaves one root and one division per element.
        root = ops.sqrt(_bias_correction(self._beta2, step))
        return {"rate": rate * root / _bias_correction(self._beta1, step), "epsilon": self._epsilon * root}

    def _update(self, weight: Any, grad: Any, moments: Named, scalars: Named) -> Any:
        first = moments["moment1"] = self._beta1 * moments["moment1"] + (1 - self._beta1) * grad
        second = moments["moment2"] = self._beta2 * moments["moment2"] + (1 - self._beta2) * grad * grad
        if "max_moment2" in moments:
            second = moments["max_moment2"] = ops.maximum(moments["max_moment2"], second)
        return weight - scalars["rate"] * (first / (ops.sqrt(second) + scalars["epsilon"]))


class AdamW(Adam):
    """Adam whose decay bypasses the moments: `w *= 1 - learning_rate * weight_decay` comes before each step.

    Only the parameters whose names `apply_decay_param_fun` accepts decay; by default, all.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Any = None,
        weight_decay: Any = 0.01,
        grad_clip: Any = None,
        *,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        amsgrad: bool = False,
        accumulate_steps: int = 1,
    ) -> None:
        super().__init__(
            learning_rate, beta1, beta2, epsilon, parameters, None, grad_clip,
            amsgrad=amsgrad, accumulate_steps=accumulate_steps,
        )  # fmt: skip
        decay = weight_decay.coeff if isinstance(weight_decay, L2Decay) else weight_decay
        self._decay = 0.0 if decay is None else number(self, "weight_decay", decay)
        if apply_decay_param_fun is not None and not callable(apply_decay_param_fun):
            raise InvalidTypeError(f"AdamW: expected a function for apply_decay_param_fun, got {apply_decay_param_fun}")
        self._decays = apply_decay_param_fun

    def _scalars(self, rate: Any, step: Any) -> Named:
        return super()._scalars(rate, step) | ({"kept": 1 - rate * self._decay} if self._decay else {})

    def _decayed(self, parameter: Any, weight: Any, grad: Any, scalars: Named) -> tuple[Any, Any]:
        decays = self._decay and (self._decays is None or self._decays(parameter.name))
        return weight * scalars["kept"] if decays else weight, grad


class RMSProp(Optimizer):
    """`s = rho * s + (1 - rho) * g**2`, then `w -= learning_rate * g / (sqrt(s) + epsilon)`.

    `centered` takes the squared running mean off `s`, and `momentum` accumulates the quotient.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        rho: float = 0.99,
        epsilon: float = 1e-8,
        momentum: float = 0.0,
        centered: bool = False,
        parameters: Any = None,
        weight_decay: Any = None,
        grad_clip: Any = None,
        *,
        accumulate_steps: int = 1,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, accumulate_steps=accumulate_steps)
        self._rho, self._epsilon = number(self, "rho", rho, below=1), number(self, "epsilon", epsilon)
        self._momentum = number(self, "momentum", momentum)
        self._moments = dict.fromkeys(["mean_square", *["mean"] * bool(centered), *["velocity"] * bool(momentum)], 0.0)

    def _update(self, weight: Any, grad: Any, moments: Named, scalars: Named) -> Any:
        square = moments["mean_square"] = self._rho * moments["mean_square"] + (1 - self._rho) * grad * grad
        if "mean" in moments:
            mean = moments["mean"] = self._rho * moments["mean"] + (1 - self._rho) * grad
            square = ops.maximum(square - mean * mean, 0)  # rounding can take a steady gradient's variance below 0
        direction = grad / (ops.sqrt(square) + self._epsilon)
        if "velocity" in moments:
            direction = moments["velocity"] = self._momentum * moments["velocity"] + direction
        return weight - scalars["rate"] * direction


class Adagrad(Optimizer):
    """`s += g**2`, then `w -= learning_rate * g / (sqrt(s) + epsilon)`."""

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        epsilon: float = 1e-10,
        parameters: Any = None,
        weight_decay: Any = None,
        grad_clip: Any = None,
        *,
        initial_accumulator_value: float = 0.0,
        accumulate_steps: int = 1,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, accumulate_steps=accumulate_steps)
        self._epsilon = number(self, "epsilon", epsilon)
        self._moments = {"sum_square": number(self, "initial_accumulator_value", initial_accumulator_value)}

    def _update(self, weight: Any, grad: Any, moments: Named, scalars: Named) -> Any:
        total = moments["sum_square"] = moments["sum_square"] + grad * grad
        return weight - scalars["rate"] * (grad / (ops.sqrt(total) + self._epsilon))
