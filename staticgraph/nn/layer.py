"""The base of every layer: it finds its parameters, buffers and sublayers among its attributes."""

from __future__ import annotations

import collections
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ParamSpec, Protocol, Self, TypeVar

import numpy as np

from staticgraph.errors import Error, UnsupportedError
from staticgraph.executor.scope import Scope
from staticgraph.hints import explain_call, hints_members
from staticgraph.ir.context import context, converted, current_block, using
from staticgraph.ir.dtypes import is_differentiable
from staticgraph.ir.flags import checks_flags
from staticgraph.ir.graph import Variable
from staticgraph.ir.program import Program
from staticgraph.ir.scopes import Level, levels_of, with_levels
from staticgraph.ir.value import DTypeLike, Initializer, ShapeLike, Value
from staticgraph.nn.too_late import check_eval, check_freeze
from staticgraph.nn.weights import matching_arrays, require_scope
from staticgraph.ops.apply import block_of
from staticgraph.ops.state import create_parameter_slot, create_slot

_eager_counts: dict[str, int] = collections.defaultdict(int)
P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class _Computes(Protocol[P, R]):
    """What lets a type checker give a layer's call the signature of its `forward`."""

    _name: str
    _scope: str

    def forward(self, *args: P.args, **kwargs: P.kwargs) -> R: ...


def _fresh_name(layer: Layer) -> str:
    """`linear_0`, `linear_1` and so on, counted per program and name scope, apart from the names of ops."""
    stem = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", type(layer).__name__).lower()
    block = current_block()
    counts = _eager_counts if block is None else block.program.name_counts
    key = f"<layer>{context.scope}/{stem}"
    counts[key] = counts.get(key, 0) + 1
    return f"{stem}_{counts[key] - 1}"


def _scope_of_call(layer: Any, program: Program) -> str:
    """Names keep the scope in which the layer was made, and its generated name. Pictures get its attribute's."""
    outer = context.scope.split("/")
    home = [part for part in layer._scope.split("/") if part and part not in outer]
    attribute = context.name_of_sublayer and context.name_of_sublayer(layer)
    name = attribute or layer._name or type(layer).__name__
    levels = [*levels_of(context.scope), *map(Level, home), Level(name, type(layer).__name__, program.fresh_call())]
    return with_levels("/".join(filter(None, [*outer, *home, layer._name])), levels)


def _paths_below(layer: Any) -> Iterator[tuple[str, Layer]]:
    """The layers below one, nearest first. Plain attributes lead, since a list may be a long one of other things."""
    yield from ((name, item) for name, item in list(layer._attributes().items()) if isinstance(item, Layer))
    pending, seen = collections.deque([("", layer)]), {id(layer)}
    while pending:
        prefix, parent = pending.popleft()
        for name, item in list(parent._own()):
            if isinstance(item, Layer) and id(item) not in seen:
                seen.add(id(item))
                pending.append((f"{prefix}{name}.", item))
                yield prefix + name, item


def _sublayer_namer(layer: Any) -> Callable[[Any], str | None]:
    """What finds the attribute path of a layer below this one. It looks no further than it has to, and only once."""
    paths, found = _paths_below(layer), dict[int, str]()

    def name_of(sublayer: Any) -> str | None:
        while id(sublayer) not in found and (path := next(paths, None)):
            found.setdefault(id(path[1]), path[0])
        return found.get(id(sublayer))

    return name_of


def members_of(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    """The layers and slots in an attribute, also inside plain lists, tuples and dicts."""
    if isinstance(item, Layer) or (isinstance(item, Value) and getattr(item, "persistable", False)):
        yield name, item
    elif isinstance(item, list | tuple | dict):
        for key, part in item.items() if isinstance(item, dict) else enumerate(item):
            yield from members_of(f"{name}.{key}", part)


def _layer_clause(error: Error) -> str:
    """Which layer raised: the innermost call that the error has left, by its path from the outermost."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code is Layer.__call__.__code__]
    outer, inner = frames[0].f_locals["self"], frames[-1].f_locals["self"]
    path = next((path for path, layer in outer.named_sublayers() if layer is inner), None)
    own = f"; in the {type(inner).__name__} layer {inner._name}".rstrip()
    return own if path is None else f"{own}, which is {path!r} of {type(outer).__name__}"


def _set_mode(layer: Layer, is_training: bool) -> None:
    layer.training = is_training


@hints_members("Layer")
class Layer:
    """A part of a model. Made under a `program_guard` it belongs to that program; made outside, it is eager.

    >>> class Residual(sg.nn.Layer):
    ...     def __init__(self, width):
    ...         super().__init__()
    ...         self.linear = sg.nn.Linear(width, width)
    ...     def forward(self, x):
    ...         return x + sg.relu(self.linear(x))
    """

    training = True
    _name = _scope = ""
    _not_watched: tuple[str, ...] = ("_name", "_scope")  # by `to_static`, since they only label ops

    def __init__(self) -> None:
        self._name, self._scope = _fresh_name(self), context.scope
        self.training = self.training  # its own from the start, so that a first `train()` changes nothing

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the layer computes. Subclasses define it."""
        raise UnsupportedError(f"{type(self).__name__} does not define forward")

    def __call__(self: _Computes[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            block = current_block() or block_of((*args, *kwargs.values()))
            if block is None:
                return self.forward(*args, **kwargs)
            scope, namer = _scope_of_call(self, block.program), _sublayer_namer(self)
            is_unguarded = context.is_unguarded or current_block() is None
            with using(block=block, scope=scope, name_of_sublayer=namer, is_unguarded=is_unguarded):
                return converted(self.forward)(*args, **kwargs)
        except Error as error:
            error.within = _layer_clause(error)
            raise
        except TypeError as error:
            explain_call(error, self.forward, args, kwargs)
            raise

    @checks_flags
    def create_parameter(
        self,
        shape: ShapeLike,
        dtype: DTypeLike | None = None,
        name: str | None = None,
        initializer: Initializer | None = None,
        trainable: bool = True,
    ) -> Value:
        """`sg.create_parameter`, with a name generated from the layer's. Keep the result in an attribute."""
        with self._in_own_scope():
            return create_parameter_slot(shape, dtype, name, initializer, trainable, f"{self._name}.w")

    def create_buffer(self, shape: ShapeLike, dtype: DTypeLike | None = None, initializer: Initializer = 0) -> Value:
        """State that is saved with the parameters but not trained. `sg.assign` updates it."""
        return self._create("state", "buffer", shape, dtype, initializer)

    def _create(self, kind: str, stem: str, shape: Any, dtype: DTypeLike | None, initializer: Initializer) -> Value:
        with self._in_own_scope():
            return create_slot(kind, shape, dtype, None, initializer, f"{self._name}.{stem}")

    def _in_own_scope(self) -> using:
        if not self._name:  # a subclass did not call super().__init__()
            Layer.__init__(self)
        return using(scope=self._scope)

    def _attributes(self) -> Mapping[str, Any]:
        return vars(self)

    def _own(self) -> Iterator[tuple[str, Any]]:
        for name, item in self._attributes().items():
            yield from members_of(name, item)

    def _walk(self, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
        """Every layer and slot below this layer, once each, under the first path that reaches it."""
        for name, item in self._own():
            if id(item) not in seen:
                seen.add(id(item))
                yield prefix + name, item
                if isinstance(item, Layer):
                    yield from item._walk(f"{prefix}{name}.", seen)

    def _slots(self) -> list[tuple[str, Any]]:
        return [(name, item) for name, item in self._walk("", {id(self)}) if not isinstance(item, Layer)]

    def _slots_by_key(self) -> dict[str, Any]:
        """The slot behind each key of `state_dict`."""
        return dict(self._slots())

    @checks_flags
    def named_sublayers(self, include_self: bool = False) -> list[tuple[str, Layer]]:
        """(attribute path, layer) for the layers at every depth."""
        below = [(name, item) for name, item in self._walk("", {id(self)}) if isinstance(item, Layer)]
        return [("", self), *below] if include_self else below

    @checks_flags
    def sublayers(self, include_self: bool = False) -> list[Layer]:
        """The layers at every depth."""
        return [layer for _, layer in self.named_sublayers(include_self)]

    def named_parameters(self) -> list[tuple[str, Value]]:
        """(attribute path, parameter), frozen ones included. A shared parameter is listed once."""
        return [(name, slot) for name, slot in self._slots() if slot.kind == "parameter"]

    def parameters(self) -> list[Value]:
        """The parameters of the layer and of its sublayers."""
        return [parameter for _, parameter in self.named_parameters()]

    def buffers(self) -> list[Value]:
        """The state that is not trained, such as running statistics."""
        return [slot for _, slot in self._slots() if slot.kind != "parameter"]

    def apply(self, function: Callable[[Layer], Any]) -> Self:
        """Call `function` on every sublayer, and then on this layer."""
        for layer in self.sublayers():
            function(layer)
        function(self)
        return self

    def train(self) -> Self:
        """Turn dropout and batch statistics on, for the calls that follow."""
        return self.apply(lambda layer: _set_mode(layer, True))

    def eval(self) -> Self:
        """Turn dropout and batch statistics off, for the calls that follow."""
        names = {layer._name for layer in self.sublayers(include_self=True) if layer.training and layer._name}
        check_eval(names, [slot for _, slot in self._slots()])
        return self.apply(lambda layer: _set_mode(layer, False))

    @checks_flags
    def freeze(self, frozen: bool = True) -> Self:
        """Keep the parameters out of the backward passes that are recorded from now on, or let them in again."""
        if frozen:
            check_freeze(self.parameters())
        for parameter in self.parameters():
            parameter.stop_gradient = frozen or not is_differentiable(parameter.dtype)
        return self

    def clear_gradients(self) -> None:
        """In eager mode, set each parameter's `grad` back to None."""
        for parameter in self.parameters():
            parameter.clear_grad()

    def state_dict(self, scope: Scope | None = None) -> dict[str, np.ndarray]:
        """Copies of the parameters and buffers, by attribute path. A layer in a program reads them from `scope`."""
        slots = dict(self._slots())
        if scope is None and not any(isinstance(slot, Variable) for slot in slots.values()):
            return {name: slot.numpy() for name, slot in slots.items()}
        scope = require_scope(scope, "state_dict")
        return {  # a program has no copy of an eager weight that it does not use
            name: scope[slot.name] if isinstance(slot, Variable) or slot.name in scope else slot.numpy()
            for name, slot in slots.items()
        }

    def set_state_dict(self, state: Mapping[str, Any], scope: Scope | None = None) -> None:
        """Load what `state_dict` gave in either mode, into `scope` if one is given. A mismatch loads nothing."""
        slots = dict(self._slots())
        arrays = matching_arrays(state, slots)
        if scope is None and not any(isinstance(slot, Variable) for slot in slots.values()):
            for name, array in arrays.items():
                slots[name].set_value(array)
        else:
            require_scope(scope, "set_state_dict").update({slots[name].name: array for name, array in arrays.items()})

    def __repr__(self) -> str:
        return self._describe(set())

    def _describe(self, seen: set[int]) -> str:
        if id(self) in seen:
            return f"{type(self).__name__}(...)"
        seen.add(id(self))
        own = list(self._own())
        slots = ", ".join(f"{name}={item.spec}" for name, item in own if not isinstance(item, Layer))
        lines = "".join(f"\n{name}: {item._describe(seen)}" for name, item in own if isinstance(item, Layer))
        body = slots + (lines.replace("\n", "\n  ") + "\n" if lines else "")
        return f"{type(self).__name__}({body})"
