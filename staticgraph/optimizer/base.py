"""What the optimizers share: from gradients, through accumulation, clipping and decay, to state updates."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph import ops
from staticgraph.autodiff.backward import append_backward, find_variables
from staticgraph.autodiff.sparse import Rows, as_rows_if_sparse, values_of
from staticgraph.errors import InvalidStateError, InvalidTypeError, InvalidValueError
from staticgraph.executor.scope import Scope
from staticgraph.ir.context import context, current_block, default_startup_program, using
from staticgraph.ir.dims import format_shape, shapes_may_equal
from staticgraph.ir.dtypes import float64, int64
from staticgraph.ir.graph import Variable
from staticgraph.ir.value import Spec, Value
from staticgraph.nn.arguments import count, number, require
from staticgraph.ops.apply import block_of
from staticgraph.ops.gathering import GATHER, SCATTER
from staticgraph.ops.operands import as_value
from staticgraph.optimizer.lr import LRScheduler
from staticgraph.optimizer.state import ProgramState, require_scope
from staticgraph.regularizer import L2Decay

Rate = float | LRScheduler
Named = dict[str, Any]
Pairs = Sequence[tuple[Any, Any]]


class TrainStep(NamedTuple):
    """What `minimize` returns. `Executor.run(..., updates=[step])` runs its updates and no others."""

    updates: list[Any]
    params_grads: list[tuple[Any, Any]]


class Optimizer:
    """The base of the optimizers.

    `learning_rate` is a number or one of `optimizer.lr`. `weight_decay` is a number (L2) or one of `regularizer`,
    and `grad_clip` one of the `nn.ClipGrad...` classes. With `accumulate_steps=k`, the parameters move at every
    k-th step, by the mean of the last k gradients.
    """

    _counts_steps = False

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        parameters: Any = None,
        weight_decay: Any = None,
        grad_clip: Any = None,
        *,
        accumulate_steps: int = 1,
    ) -> None:
        self._schedule = learning_rate if isinstance(learning_rate, LRScheduler) else None
        self._rate = 0.0 if self._schedule else number(self, "learning_rate", learning_rate)
        self._parameters = None if parameters is None else self._as_parameters(parameters)
        if weight_decay is not None and not callable(weight_decay):
            weight_decay = L2Decay(weight_decay) if number(self, "weight_decay", weight_decay) else None
        if grad_clip is not None and (not callable(grad_clip) or isinstance(grad_clip, type)):
            raise InvalidTypeError(
                f"{type(self).__name__}: expected something like nn.ClipGradByGlobalNorm(1.0) for grad_clip, "
                f"got {grad_clip!r:.80}"
            )
        self._regularizer, self._grad_clip = weight_decay, grad_clip
        self._accumulate_steps = count(self, "accumulate_steps", accumulate_steps)
        self._moments: dict[str, float] = {}  # each parameter's state, by name, and what it starts from
        self._program_states: dict[Any, ProgramState] = {}

    def _as_parameters(self, parameters: Any) -> list[Any]:
        is_many = isinstance(parameters, Iterable) and not isinstance(parameters, Value | str)
        items = list(parameters) if is_many else [parameters]
        for item in items:
            if not isinstance(item, Value | str):
                raise InvalidTypeError(
                    f"{type(self).__name__}: expected parameters, such as layer.parameters(), got {type(item).__name__}"
                )
        require(self, items, "at least one parameter", "none")
        return list(dict.fromkeys(items))

    def _scalars(self, rate: Any, step: Any) -> Named:
        """What `_update` needs of the float64 rate and step count. The first update is step 1."""
        return {"rate": rate}

    def _decayed(self, parameter: Any, weight: Any, grad: Any, scalars: Named) -> tuple[Any, Any]:
        return weight, grad if self._regularizer is None else grad + self._regularizer(weight)

    def _update(self, weight: Any, grad: Any, moments: Named, scalars: Named) -> Any:
        """The new weight. It puts the new moments in `moments`."""
        raise NotImplementedError

    def minimize(self, loss: Any, parameters: Any = None, *, no_grad_set: Any = None, checkpoints: Any = None) -> Any:
        """Record the gradients of `loss` and the updates. The result unpacks as `(updates, params_grads)`."""
        pairs = self.backward(loss, parameters, no_grad_set=no_grad_set, checkpoints=checkpoints)
        return self.apply_gradients(pairs, loss=loss)

    def backward(self, loss: Any, parameters: Any = None, *, no_grad_set: Any = None, checkpoints: Any = None) -> Pairs:
        """The first half of `minimize`: `append_backward` for this optimizer's parameters."""
        if not isinstance(loss, Variable):
            hint = "; in eager mode call loss.backward() and optimizer.step()" if isinstance(loss, Value) else ""
            raise InvalidTypeError(f"minimize: expected a Variable for the loss, got {type(loss).__name__}{hint}")
        chosen = self._parameters if parameters is None else self._as_parameters(parameters)
        pairs = append_backward(loss, chosen, no_grad_set, checkpoints=checkpoints)
        if not pairs:
            raise InvalidValueError(f"minimize: the loss {loss.name!r} depends on none of the trainable parameters")
        return pairs

    def apply_gradients(self, params_grads: Pairs, loss: Any = None) -> TrainStep:
        """The second half of `minimize`: record the updates for these (parameter, gradient) pairs.

        With `loss`, the step also lists the running statistics that it passes through.
        """
        pairs = [(parameter, grad) for parameter, grad in params_grads if grad is not None]
        require(self, pairs, "at least one gradient", "none")
        block = context.block or block_of(pairs) or current_block()
        with using(block=block, role="optimize"):
            parameters = find_variables([parameter for parameter, _ in pairs], "parameter")
            pairs = self._checked([(parameter, grad) for parameter, (_, grad) in zip(parameters, pairs)])
            key = (default_startup_program().serial, frozenset((p.name, p.spec) for p in parameters))
            if key not in self._program_states:
                self._program_states[key] = ProgramState(type(self).__name__.lower(), parameters)
            updates = self._apply(pairs, self._program_states[key])
        return TrainStep(updates, pairs)

    def _checked(self, pairs: Pairs) -> list[tuple[Any, Any]]:
        require(self, len({parameter for parameter, _ in pairs}) == len(pairs), "each parameter once", "a repeat")
        checked = [(parameter, as_value(grad, parameter.dtype)) for parameter, grad in pairs]
        for parameter, grad in checked:
            expected = f"a gradient of shape {format_shape(parameter.shape)} for {parameter.name!r}"
            require(self, shapes_may_equal(grad.shape, parameter.shape), expected, grad)
        return checked

    def _apply(self, pairs: Pairs, state: Any) -> list[Any]:
        updates: list[Any] = []
        is_due = None
        if self._accumulate_steps > 1:
            pairs, is_due = self._accumulate(pairs, state, updates)

        def write(slot: Any, new: Any, rows: Any = None) -> None:
            new = new if rows is None else SCATTER(slot, new, rows, accumulate=False)
            updates.append(ops.assign(new if is_due is None else ops.where(is_due, new, slot), slot))

        pairs = [(parameter, as_rows_if_sparse(grad)) for parameter, grad in pairs]
        pairs = pairs if self._grad_clip is None else self._grad_clip(pairs)
        exact, rounded = self._step_scalars(state, write), {}
        for parameter, grad in pairs:
            if parameter.dtype not in rounded:
                rounded[parameter.dtype] = {name: as_value(value, parameter.dtype) for name, value in exact.items()}
            scalars, rows = rounded[parameter.dtype], grad.ids if isinstance(grad, Rows) else None
            slots = {name: state.slot(parameter, name, parameter.spec, start) for name, start in self._moments.items()}
            moments = {name: slot if rows is None else GATHER(slot, rows) for name, slot in slots.items()}
            weight = parameter if rows is None else GATHER(parameter, rows)
            weight = self._update(*self._decayed(parameter, weight, values_of(grad), scalars), moments, scalars)
            for name, slot in slots.items():
                write(slot, moments[name], rows)
            write(parameter, weight, rows)
        return updates

    def _step_scalars(self, state: Any, write: Any) -> Named:
        step = None
        if self._schedule or self._counts_steps:
            done = state.slot(None, "step", Spec((), int64), 0)
            following = done + 1
            step = ops.cast(following, float64)
            write(done, following)
        if self._schedule:
            return self._scalars(as_value(self._schedule.rate(step - 1), float64), step)
        return self._scalars(state.slot(None, "learning_rate", Spec((), float64), self._rate), step)

    def _accumulate(self, pairs: Pairs, state: Any, updates: list[Any]) -> tuple[Pairs, Any]:
        """The mean gradients so far, and whether this is the micro-batch that completes them."""
        seen = state.slot(None, "micro_step", Spec((), int64), 0)
        is_due = seen + 1 >= self._accumulate_steps
        updates.append(ops.assign(ops.where(is_due, 0, seen + 1), seen))
        means = []
        for parameter, grad in pairs:
            slot = state.slot(parameter, "accumulated", parameter.spec, 0)
            total = slot + grad
            updates.append(ops.assign(ops.where(is_due, 0, total), slot))
            means.append((parameter, total * (1 / self._accumulate_steps)))
        return means, is_due

    def set_lr(self, value: float, scope: Scope | None = None) -> None:
        """Set the learning rate, without compiling anything. After `minimize` it needs `scope=exe.scope`."""
        if self._schedule:
            raise InvalidStateError(
                "set_lr: this optimizer follows a schedule; give it a number to set the rate by hand"
            )
        rate = number(self, "learning_rate", value)
        for state in self._program_states.values():
            require_scope(scope, "set_lr")[state.slots[None, "learning_rate"]] = np.float64(rate)
        self._rate = rate

    def get_lr(self, scope: Scope | None = None) -> float:
        """The learning rate of the next update. After `minimize` it needs `scope=exe.scope`."""
        states = list(self._program_states.values())
        if self._schedule:
            return self._schedule(states[-1].read("step", scope, "get_lr") if states else 0)
        return states[-1].read("learning_rate", scope, "get_lr") if states else self._rate
