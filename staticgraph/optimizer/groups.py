"""Parameter groups: some of an optimizer's parameters, with a learning rate and a weight decay of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from staticgraph.errors import InvalidTypeError, InvalidValueError, suggest
from staticgraph.ir.dtypes import float64
from staticgraph.ir.graph import Variable
from staticgraph.ir.value import Refs, Value
from staticgraph.nn.arguments import number, require
from staticgraph.ops.operands import as_value
from staticgraph.optimizer.lr import LRScheduler
from staticgraph.optimizer.state import State
from staticgraph.regularizer import L2Decay

Parameters = Refs | Iterable[Mapping[str, Any]]
Regularizer = Callable[[Value], Value]
_KEYS = ("params", "learning_rate", "lr_scale", "weight_decay")


class LearningRate:
    """A schedule, or a number that is kept in the slot `what`."""

    _not_watched = ("start",)  # by `to_static`, whose programs read the slot

    def __init__(self, owner: object, given: float | LRScheduler, what: str) -> None:
        self.what = what
        self.schedule = given if isinstance(given, LRScheduler) else None
        self.start = 0.0 if self.schedule else number(owner, "learning_rate", given)

    def record(self, state: State, done: Any) -> Value:
        """The float64 rate of the update that follows `done` others."""
        if self.schedule is None:
            return state.slot(None, self.what, self.start)
        rate = as_value(self.schedule.rate(as_value(done, float64)), float64)
        require(self.schedule, rate.shape == (), "one number for the rate", rate)
        return rate


@dataclass(eq=False)
class Group:
    parameters: list[Any]
    rate: LearningRate  # the optimizer's own, unless the group was given one
    lr_scale: float
    regularizer: Regularizer | None


def as_regularizer(owner: object, weight_decay: Any) -> Regularizer | None:
    if weight_decay is None or callable(weight_decay):
        return weight_decay
    return L2Decay(weight_decay) if number(owner, "weight_decay", weight_decay) else None


def as_list(parameters: Any) -> list[Any]:
    is_many = isinstance(parameters, Iterable) and not isinstance(parameters, Value | str | Mapping)
    return list(parameters) if is_many else [parameters]


def as_parameters(owner: object, parameters: Any) -> list[Any]:
    items = as_list(parameters)
    for item in items:
        if not isinstance(item, Value | str):
            hint = "; groups go, all as dicts, to the optimizer's constructor" if isinstance(item, Mapping) else ""
            raise InvalidTypeError(
                f"{type(owner).__name__}: expected parameters, such as layer.parameters(), "
                f"got {type(item).__name__}{hint}"
            )
    return list(dict.fromkeys(items))


def as_groups(owner: object, described: list[Mapping[str, Any]], default: Group) -> list[Group]:
    """The groups that the dicts describe. What one leaves out is as in `default`."""
    groups, seen = [], set[Any]()
    for index, settings in enumerate(described):
        for key in settings:
            require(owner, key in _KEYS, f"a group's keys among {_KEYS}", f"{key!r}{suggest(str(key), _KEYS)}")
        require(owner, "params" in settings, "'params' in each group", list(settings))
        group = Group(as_parameters(owner, settings["params"]), default.rate, 1.0, default.regularizer)
        if "learning_rate" in settings:
            group.rate = LearningRate(owner, settings["learning_rate"], f"learning_rate_{index}")
        if "lr_scale" in settings:
            group.lr_scale = number(owner, "lr_scale", settings["lr_scale"])
        if "weight_decay" in settings:
            group.regularizer = as_regularizer(owner, settings["weight_decay"])
        for parameter in group.parameters:
            if key_of(parameter) in seen:
                name = getattr(parameter, "name", parameter)
                raise InvalidValueError(f"{type(owner).__name__}: the parameter {name!r} is in two groups")
            seen.add(key_of(parameter))
        groups.append(group)
    return groups


def key_of(parameter: Any) -> Any:
    """A program's parameter is known by its name, in its clones too; a Tensor is known by itself."""
    return parameter.name if isinstance(parameter, Variable) else parameter
