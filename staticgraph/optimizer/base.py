"""What the optimizers share: from gradients, through accumulation, clipping and decay, to state updates."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from staticgraph import ops
from staticgraph.autodiff.backward import find_variables, record_backward
from staticgraph.autodiff.custom import in_program
from staticgraph.autodiff.rows import RowSparse
from staticgraph.autodiff.sparse import Rows, as_rows_if_sparse
from staticgraph.errors import (
    InvalidStateError,
    InvalidTypeError,
    InvalidValueError,
    UnsupportedError,
)
from staticgraph.executor.locks import this_thread
from staticgraph.executor.scope import Scope
from staticgraph.hints import hints_members
from staticgraph.ir.context import context, current_block, default_startup_program, using
from staticgraph.ir.dims import RealDim, format_shape, shapes_may_equal
from staticgraph.ir.dtypes import float64, is_complex, real_dtype
from staticgraph.ir.graph import Variable
from staticgraph.ir.value import Refs, Value
from staticgraph.nn.arguments import count, number, require
from staticgraph.nn.weights import matching_arrays, require_scope
from staticgraph.ops.apply import block_of
from staticgraph.ops.complex_numbers import as_pairs, from_pairs
from staticgraph.ops.elementwise import ADD
from staticgraph.ops.gathering import GATHER, SCATTER
from staticgraph.ops.operands import as_value
from staticgraph.optimizer.groups import (
    Group,
    LearningRate,
    Parameters,
    as_groups,
    as_list,
    as_parameters,
    as_regularizer,
    key_of,
)
from staticgraph.optimizer.lr import LRScheduler
from staticgraph.optimizer.recorded import statistics_updates, warn_if_minimized
from staticgraph.optimizer.state import EagerState, ProgramState, State

Rate = float | LRScheduler
Pairs = Sequence[tuple[Any, Any]]  # (parameter, gradient); a gradient may also be None or row-sparse
WeightDecay = float | Callable[[Value], Value]
GradClip = Callable[[Pairs], Pairs]

_record_backward = in_program("minimize", lambda *arguments: record_backward(*arguments))


class TrainStep(NamedTuple):
    """What `minimize` returns. `Executor.run(..., updates=[step])` runs its updates and no others."""

    updates: list[Value]
    params_grads: list[tuple[Value, Value]]


def _in_pairs(grad: Value | Rows) -> Value | Rows:
    """A complex gradient as real numbers, which is how the clips and the update rules get it."""
    return Rows(grad.ids, as_pairs(grad.values), grad.is_first[..., None]) if isinstance(grad, Rows) else as_pairs(grad)


@hints_members("Optimizer")
class Optimizer:
    """The base of the optimizers.

    `learning_rate` is a number or one of `optimizer.lr`. `weight_decay` is a number (L2) or one of `regularizer`,
    and `grad_clip` one of the `nn.ClipGrad...` classes. With `accumulate_steps=k`, the parameters move at every
    k-th step, by the mean of the last k gradients. Each part of a complex parameter moves as a real one would.

    `parameters` may list groups, as dicts with "params" and any of "learning_rate", "lr_scale" (a factor on the rate)
    and "weight_decay". The clip sees the gradients of all groups together.

    >>> groups = [{"params": body.parameters(), "lr_scale": 0.1}, {"params": head.parameters(), "weight_decay": 0}]
    >>> optimizer = sg.optimizer.AdamW(1e-3, parameters=groups)
    """

    _counts_steps = False
    # In eager mode, the parameters that have missed an update. Each of these counts its own, as in torch.optim.
    _behind: tuple[Any, ...] = ()
    _not_watched = ("_eager_state", "_program_states")  # by `to_static`, whose first step adds slots to them

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        parameters: Parameters | None = None,
        weight_decay: WeightDecay | None = None,
        grad_clip: GradClip | None = None,
        *,
        accumulate_steps: int = 1,
    ) -> None:
        rate = LearningRate(self, learning_rate, "learning_rate")
        self._default = Group([], rate, 1.0, as_regularizer(self, weight_decay))
        self._groups: list[Group] = []
        if parameters is not None:
            parameters = as_list(parameters)
            if parameters and all(isinstance(item, Mapping) for item in parameters):
                self._groups = as_groups(self, parameters, self._default)
                parameters = [parameter for group in self._groups for parameter in group.parameters]
        self._parameters = None if parameters is None else self._as_parameters(parameters)
        self._rates = list(dict.fromkeys(group.rate for group in [self._default, *self._groups]))
        if grad_clip is not None and (not callable(grad_clip) or isinstance(grad_clip, type)):
            raise InvalidTypeError(
                f"{type(self).__name__}: expected something like nn.ClipGradByGlobalNorm(1.0) for grad_clip, "
                f"got {grad_clip!r:.80}"
            )
        self._grad_clip = grad_clip
        self._accumulate_steps = count(self, "accumulate_steps", accumulate_steps)
        self._moments: dict[str, float] = {}  # each parameter's state, by name, and what it starts from
        self._program_states: dict[Any, ProgramState] = {}
        self._eager_state = EagerState()

    def _as_parameters(self, parameters: Any) -> list[Any]:
        items = as_parameters(self, parameters)
        require(self, items, "at least one parameter", "none")
        return items

    def _scalars(self, group: Group, rate: Any, step: Any, dtype: Any) -> list[Any]:
        """What a group's parameters of one dtype share, from the float64 rate and the number of this update."""
        return [as_value(rate, dtype)]

    def _penalized(self, group: Group, weight: Any, grad: Any) -> Any:
        return grad if group.regularizer is None else grad + group.regularizer(weight)

    def _update(self, parameter: Any, weight: Any, grad: Any, scalars: list[Any], moments: list[Any]) -> Any:
        """The new weight and the new moments. `weight` is the parameter, or some rows of it."""
        raise UnsupportedError(f"{type(self).__name__} has no update rule; use one such as SGD or Adam")

    def minimize(
        self,
        loss: Value,
        parameters: Refs | None = None,
        *,
        no_grad_set: Refs | None = None,
        checkpoints: Refs | None = None,
    ) -> TrainStep:
        """Record the gradients of `loss` and the updates. The result unpacks as `(updates, params_grads)`."""
        pairs = self.backward(loss, parameters, no_grad_set=no_grad_set, checkpoints=checkpoints)
        warn_if_minimized(loss, [parameter for parameter, _ in pairs])
        return self.apply_gradients(pairs, loss=loss)

    def backward(
        self,
        loss: Value,
        parameters: Refs | None = None,
        *,
        no_grad_set: Refs | None = None,
        checkpoints: Refs | None = None,
    ) -> Pairs:
        """The first half of `minimize`: `append_backward` for this optimizer's parameters."""
        if not isinstance(loss, Variable):
            hint = "; in eager mode call loss.backward() and optimizer.step()" if isinstance(loss, Value) else ""
            raise InvalidTypeError(f"minimize: expected a Variable for the loss, got {type(loss).__name__}{hint}")
        chosen = self._parameters if parameters is None else self._as_parameters(parameters)
        pairs, fault = _record_backward(loss, chosen, no_grad_set, None, checkpoints)
        if not pairs:
            fault = fault or f"the loss {loss.name!r} depends on none of the trainable parameters"
            raise InvalidValueError(f"minimize: {fault}")
        return pairs

    def apply_gradients(self, params_grads: Pairs, loss: Value | None = None) -> TrainStep:
        """The second half of `minimize`: the updates for these (parameter, gradient) pairs. Tensors change now.

        With `loss`, the step also lists the running statistics that it passes through.
        """
        pairs = [(parameter, grad) for parameter, grad in params_grads if grad is not None]
        require(self, pairs, "at least one gradient", "none")
        block = current_block() or block_of(pairs)
        if block is None or context.tracer is not None:
            pairs = self._checked(pairs)
            with this_thread.eager_update.lock, using(role="optimize", is_grad_enabled=False):
                return TrainStep(self._apply(pairs, self._eager_state), pairs)
        with using(block=block, role="optimize"):
            parameters = find_variables([parameter for parameter, _ in pairs], "parameter")
            pairs = self._checked([(parameter, grad) for parameter, (_, grad) in zip(parameters, pairs)])
            statistics = [] if loss is None else statistics_updates(find_variables(loss, "loss"))
            key = (default_startup_program().serial, frozenset((p.name, p.spec) for p in parameters))
            if key not in self._program_states:
                self._program_states[key] = ProgramState(type(self).__name__.lower(), parameters)
            return TrainStep(self._apply(pairs, self._program_states[key]) + statistics, pairs)

    def _checked(self, pairs: Pairs) -> list[tuple[Any, Any]]:
        checked = {}
        for parameter, grad in pairs:
            if not (getattr(parameter, "persistable", False) or getattr(parameter, "is_leaf", False)):
                raise InvalidTypeError(f"{type(self).__name__}: expected a parameter, got {parameter!r:.80}")
            grad = grad if isinstance(grad, RowSparse) else as_value(grad, parameter.dtype)
            if grad.shape != parameter.shape and not shapes_may_equal(grad.shape, parameter.shape):
                require(
                    self, False, f"a gradient of shape {format_shape(parameter.shape)} for {parameter.name!r}", grad
                )
            checked[parameter] = grad
        require(self, len(checked) == len(pairs), "each parameter once", "a repeat")
        return list(checked.items())

    def _apply(self, pairs: Pairs, state: State) -> list[Any]:
        updates: list[Any] = []
        is_due = None
        if self._accumulate_steps > 1:
            pairs, is_due = self._accumulate(pairs, state, updates)

        is_eager = current_block() is None

        def write(slot: Any, new: Any, rows: Any = None) -> None:
            new = from_pairs(new) if is_complex(slot.dtype) else new
            if is_eager and rows is not None:  # in place: an eager scatter would copy the table
                updates.append(slot.set_rows(rows, new))
                return
            new = new if rows is None else SCATTER(slot, new, rows, accumulate=False)
            new = new if is_due is None else ops.where(is_due, new, slot)
            updates.append(slot.set_value(new) if is_eager else ops.assign(new, slot))

        pairs = [(parameter, as_rows_if_sparse(grad)) for parameter, grad in pairs]
        pairs = [(parameter, _in_pairs(grad) if is_complex(parameter.dtype) else grad) for parameter, grad in pairs]
        pairs = pairs if self._grad_clip is None else self._grad_clip(pairs)
        rates, step = self._rates_and_step(state)
        groups = self._groups_of([parameter for parameter, _ in pairs], state)
        kinds = dict.fromkeys((group, real_dtype(parameter.dtype)) for (parameter, _), group in zip(pairs, groups))
        scalars = {(group, dtype): self._scalars(group, rates[group], step, dtype) for group, dtype in kinds}
        behind = self._fall_behind(pairs) if self._counts_steps and state is self._eager_state else ()
        for (parameter, grad), group in zip(pairs, groups):
            shared = scalars[group, real_dtype(parameter.dtype)]
            if parameter in behind:
                own_step = self._eager_state.count(parameter) + 1
                shared = self._scalars(group, rates[group], own_step, real_dtype(parameter.dtype))
                write(self._eager_state.count(parameter), own_step)
            rows, grad = (grad.ids, grad.values) if isinstance(grad, Rows) else (None, grad)
            slots = [parameter, *[state.slot(parameter, what, start) for what, start in self._moments.items()]]
            read = slots if rows is None else [GATHER(slot, rows) for slot in slots]
            weight, *moments = map(as_pairs, read) if is_complex(parameter.dtype) else read
            grad = self._penalized(group, weight, grad)
            for slot, new in zip(slots, self._update(parameter, weight, grad, shared, moments)):
                write(slot, new, rows)
        if step is not None:
            write(state.slot(None, "step", 0), step)
        return updates

    def _fall_behind(self, pairs: Pairs) -> set[Any]:
        """Start a count for each parameter that this update is the first to miss. Gives all that have their own."""
        if not self._behind and list(map(id, self._parameters or ())) == [id(parameter) for parameter, _ in pairs]:
            return set()
        state, behind, updated = self._eager_state, set(self._behind), {parameter for parameter, _ in pairs}
        listed = dict.fromkeys(item for item in self._parameters or () if not isinstance(item, Variable | str))
        missed = [tensor for tensor in listed if tensor not in updated and tensor not in behind]
        for tensor in missed:
            ops.assign(state.slot(None, "step", 0), state.count(tensor))
        unlisted = [tensor for tensor, _ in pairs if tensor not in listed and tensor not in behind]
        if missed or unlisted:
            self._behind = (*self._behind, *missed, *unlisted)
        return behind.union(unlisted)

    def _groups_of(self, parameters: list[Any], state: State) -> list[Group]:
        membership = {}
        for group in self._groups:
            for member in group.parameters:
                is_captured = isinstance(state, ProgramState) and not isinstance(member, Variable | str)
                membership[key_of(find_variables(member, "parameter")[0] if is_captured else member)] = group
        return [membership.get(key_of(parameter), self._default) for parameter in parameters]

    def _needs_step_count(self) -> bool:
        return self._counts_steps or any(rate.schedule for rate in self._rates)

    def _rates_and_step(self, state: State) -> tuple[dict[Group, Value], Any]:
        """Each group's rate for this update, and the update's number from 1 on; None where nothing needs that."""
        done = state.slot(None, "step", 0) if self._needs_step_count() else None
        unscaled = {rate: rate.record(state, done) for rate in self._rates}
        rates = {
            group: unscaled[group.rate] if group.lr_scale == 1 else unscaled[group.rate] * group.lr_scale
            for group in [self._default, *self._groups]
        }
        return rates, None if done is None else ADD(done, as_value(1, done.dtype))

    def _accumulate(self, pairs: Pairs, state: State, updates: list[Any]) -> tuple[Pairs, Any]:
        """The mean gradients so far, and whether this is the micro-batch that completes them."""
        seen = state.slot(None, "micro_step", 0)
        is_due = seen + 1 >= self._accumulate_steps
        updates.append(ops.assign(ops.where(is_due, 0, seen + 1), seen))
        means = []
        for parameter, grad in pairs:
            slot = state.slot(parameter, "accumulated", 0)
            total = grad + slot
            updates.append(ops.assign(ops.where(is_due, 0, total), slot))
            means.append((parameter, total * (1 / self._accumulate_steps)))
        return means, is_due

    def _tensors(self, caller: str) -> list[Any]:
        if self._parameters is None or any(isinstance(item, Variable | str) for item in self._parameters):
            raise InvalidStateError(
                f"{caller}: this is for eager mode, where the optimizer is made with parameters=layer.parameters(); "
                "in a program use minimize(loss), and sg.save for the state"
            )
        return self._parameters

    def step(self) -> None:
        """In eager mode, update the parameters that have a `grad`."""
        pairs = [(tensor, tensor.grad) for tensor in self._tensors("step") if not tensor.stop_gradient]
        if self._accumulate_steps > 1:  # an earlier micro-batch may have reached what this one did not
            started = self._eager_state.slots
            pairs = [(p, ops.zeros_like(p) if g is None and (p, "accumulated") in started else g) for p, g in pairs]
        if any(grad is not None for _, grad in pairs):
            self.apply_gradients(pairs)

    def clear_grad(self) -> None:
        """In eager mode, set each parameter's `grad` back to None."""
        for tensor in self._tensors("clear_grad"):
            tensor.clear_grad()

    def _eager_slots(self, caller: str) -> dict[str, Any]:
        state, accumulates = self._eager_state, self._accumulate_steps > 1
        scalars = {rate.what: rate.start for rate in self._rates if rate.schedule is None}
        scalars |= dict.fromkeys(["step"] * self._needs_step_count() + ["micro_step"] * accumulates, 0)
        slots = {what: state.slot(None, what, start) for what, start in scalars.items()}
        behind = set(self._behind)
        for index, tensor in enumerate(self._tensors(caller)):
            for what, start in (self._moments | dict.fromkeys(["accumulated"] * accumulates, 0.0)).items():
                slots[f"{index}.{what}"] = state.slot(tensor, what, start)
            if self._counts_steps:
                slots[f"{index}.step"] = state.count(tensor) if tensor in behind else slots["step"]
        return slots

    def state_dict(self) -> dict[str, np.ndarray]:
        """In eager mode, copies of the rate, the counts, and the moments by their parameters' positions."""
        return {name: slot.numpy() for name, slot in self._eager_slots("state_dict").items()}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        """In eager mode, load what `state_dict` gave. On any mismatch nothing is loaded."""
        slots = self._eager_slots("set_state_dict")
        arrays = matching_arrays(state, slots)
        if self._counts_steps:
            tensors = enumerate(self._tensors("set_state_dict"))
            self._behind = tuple(tensor for index, tensor in tensors if arrays[f"{index}.step"] != arrays["step"])
        for name, slot in self._eager_slots("set_state_dict").items():
            slot.set_value(arrays[name])

    def _group_at(self, index: int | None) -> Group:
        if index is None:
            return self._default
        require(self, count(self, "group", index, least=0) < len(self._groups), "the index of a group", index)
        return self._groups[index]

    def set_lr(self, value: float, scope: Scope | None = None, *, group: int | None = None) -> None:
        """Set the learning rate, without compiling anything. After `minimize` it needs `scope=exe.scope`.

        A group that was given a `learning_rate` of its own keeps it, unless `group` is its index.
        """
        rate = self._group_at(group).rate
        if rate.schedule:
            raise InvalidStateError("set_lr: this optimizer follows a schedule; give it a number to set rates by hand")
        if group is not None and rate is self._default.rate:
            raise InvalidStateError(f"set_lr: group {group} follows the optimizer's rate; give it a learning_rate")
        if group is None and self._groups and all(other.rate is not rate for other in self._groups):
            raise InvalidStateError("set_lr: each group has a learning_rate of its own; say which with group=")
        if context.tracer is not None:  # each call of the program sets it, to what may be a traced number
            given = value if isinstance(value, Value | RealDim) else number(self, "learning_rate", value)
            self._eager_state.slot(None, rate.what, rate.start).set_value(as_value(given, float64))
            return
        new = number(self, "learning_rate", value)
        for state in self._program_states.values():
            require_scope(scope, "set_lr")[state.slots[None, rate.what]] = np.float64(new)
        if (None, rate.what) in self._eager_state.slots:
            self._eager_state.slots[None, rate.what].set_value(new)
        rate.start = new

    def get_lr(self, scope: Scope | None = None, *, group: int | None = None) -> float:
        """The learning rate of the next update, or that of a group. After `minimize` it needs `scope=exe.scope`."""
        chosen = self._group_at(group)
        if context.tracer is not None:  # a Python float that only a run knows
            return cast(float, RealDim("assign", ops.assign(self._rates_and_step(self._eager_state)[0][chosen])))
        schedule = chosen.rate.schedule
        what, value = ("step", 0) if schedule else (chosen.rate.what, chosen.rate.start)
        if (None, what) in self._eager_state.slots and (scope is None or not self._program_states):
            value = self._eager_state.slots[None, what].item()
        elif self._program_states:
            slot = list(self._program_states.values())[-1].slots[None, what]
            value = require_scope(scope, "get_lr").get(slot, slot.initial).item()
        return (schedule(value) if schedule else value) * chosen.lr_scale
