"""A call's arguments, split into the Tensors that are fed and the key that chooses a program."""

from __future__ import annotations

import copy
import dataclasses
import types
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph.eager.tensor import Tensor
from staticgraph.errors import InvalidTypeError, InvalidValueError
from staticgraph.executor.arrays import convert
from staticgraph.hints import hints_methods
from staticgraph.ir import dims
from staticgraph.ir.dtypes import DTYPES, dtype_or_default, short_name
from staticgraph.ir.names import check_user_name
from staticgraph.ops.operands import to_array
from staticgraph.tracing.watch.places import PLAIN, is_users


@hints_methods
class InputSpec:
    """The type of one argument of a converted function. A dim is an int, None or -1 (any size), or a name.

    >>> model = sg.to_static(net, input_spec=[sg.InputSpec([None, 64], "float32")])
    """

    def __init__(self, shape: Sequence[Any], dtype: Any = None, name: str | None = None) -> None:
        if not isinstance(shape, tuple | list):
            raise InvalidTypeError(f"InputSpec: expected a list of dims for the shape, got {shape!r}")
        sizes = [d if d is None or isinstance(d, str) else dims.as_size(d, "a dim") for d in shape]
        self.shape = tuple(None if size == -1 else size for size in sizes)
        dims.check_shape(tuple(size for size in self.shape if isinstance(size, int)))
        self.dtype = dtype_or_default(dtype)
        self.name = None if name is None else check_user_name(name)

    def __repr__(self) -> str:
        return f"InputSpec({list(self.shape)}, {str(self.dtype)!r}{f', {self.name!r}' if self.name else ''})"


class Fed(NamedTuple):
    """What a program knows of a Tensor argument."""

    place: int  # among the fed Tensors; one that takes a gradient and is passed twice has one place
    shape: tuple[Any, ...]
    dtype: np.dtype
    stop_gradient: bool
    name: str | None

    def __str__(self) -> str:
        return f"{short_name(self.dtype)}{list(self.shape)}{'' if self.stop_gradient else ' with a gradient'}"


class Same:
    """Compares by identity, and keeps its object alive so that the identity is not used again."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and other.item is self.item

    def __repr__(self) -> str:
        return f"<{type(self.item).__name__} at {id(self.item):#x}>"


def python_key(item: Any) -> Any:
    """Equal only for objects of one type and exactly one value: 1, 1.0, True, 0.0 and -0.0 all differ."""
    kind = type(item)
    if isinstance(item, float | complex | np.generic | range):
        return (kind, repr(item) if not isinstance(item, np.generic) else item.tobytes())
    if isinstance(item, np.ndarray):
        return (kind, item.dtype, item.shape, item.tobytes())
    if isinstance(item, tuple | list):
        return (kind, tuple(map(python_key, item)))
    if isinstance(item, set | frozenset):
        return (kind, frozenset(map(python_key, item)))
    if isinstance(item, dict):
        return (kind, python_key(list(item.items())))
    if isinstance(item, slice):
        return (kind, python_key((item.start, item.stop, item.step)))
    if dataclasses.is_dataclass(kind):
        fields = {field.name: getattr(item, field.name, None) for field in dataclasses.fields(item)}
        return (kind, python_key(fields | getattr(item, "__dict__", {})))
    if isinstance(item, Tensor):
        return Same(item)
    if isinstance(item, Hashable):
        has_own_equality = is_users(kind.__module__) and kind.__eq__ is not object.__eq__  # which may overlook a part
        return (kind, item, *map(_part_key, getattr(item, "__dict__", {}).values() if has_own_equality else ()))
    if hasattr(item, "__dict__") and (kind is types.SimpleNamespace or not hasattr(item, "__array__")):
        return (kind, python_key(vars(item)))
    raise InvalidTypeError(
        f"to_static: expected Tensors, arrays, nests and hashable values as arguments, got {kind.__name__}"
    )


def _part_key(part: Any) -> Any:
    return python_key(part) if isinstance(part, PLAIN) else Same(part)


class Arguments:
    """`keys` has one entry per argument, and `tensors` is what to feed."""

    __slots__ = ("tensors", "fed", "keys", "borrowed", "objects")

    def __init__(self, items: Sequence[Any], specs: Sequence[Any]) -> None:
        self.tensors: list[Tensor] = []
        self.fed: list[Fed] = []
        self.borrowed: list[Tensor] = []  # those that hold the caller's own array
        self.objects: list[Any] = []  # the others, of which an equal one gives the same key
        self.keys = tuple([self.describe(item, specs[i] if i < len(specs) else None) for i, item in enumerate(items)])

    def describe(self, item: Any, spec: Any) -> Hashable:
        if isinstance(spec, InputSpec):
            return self.feed(self.fitted(item, spec), spec.shape, spec.name)
        if type(item) is Tensor and item.kind == "result":
            return self.feed(item, item.shape, None)
        if isinstance(item, np.ndarray):
            return self.feed(self.borrow(item, item.dtype), item.shape, None)
        if isinstance(item, dict) and (spec is None or (isinstance(spec, dict) and spec.keys() <= item.keys())):
            parts = [self.describe(part, spec and spec.get(name)) for name, part in item.items()]
            return Nest(type(item), python_key(tuple(item)), tuple(parts))
        if isinstance(item, tuple | list) and (
            spec is None or (isinstance(spec, tuple | list) and len(spec) == len(item))
        ):
            return Nest(type(item), None, tuple(map(self.describe, item, spec or [None] * len(item))))
        if spec is not None:
            raise InvalidValueError(f"to_static: expected an argument like {spec!r}, got {item!r:.80}")
        if type(item) not in PLAIN:
            self.objects.append(item)
        return python_key(item)

    def borrow(self, item: Any, dtype: np.dtype) -> Tensor:
        if dtype not in DTYPES:
            return Tensor(to_array(item))
        self.borrowed.append(Tensor(convert(item, dtype, "to_static: an argument")))
        return self.borrowed[-1]

    def fitted(self, item: Any, spec: InputSpec) -> Tensor:
        tensor = item if type(item) is Tensor else self.borrow(item, spec.dtype)
        if tensor.dtype is not spec.dtype:
            raise InvalidTypeError(f"to_static: expected an argument like {spec!r}, got {tensor.spec}")
        fixed = [want == size for want, size in zip(spec.shape, tensor.shape) if isinstance(want, int)]
        if tensor.ndim != len(spec.shape) or not all(fixed):
            raise InvalidValueError(f"to_static: expected an argument like {spec!r}, got {tensor.spec}")
        return tensor

    def feed(self, tensor: Tensor, shape: tuple[Any, ...], name: str | None) -> Fed:
        stop_gradient = tensor.stop_gradient
        if not stop_gradient:
            for earlier, fed in zip(self.tensors, self.fed):
                if earlier is tensor:
                    return fed
        self.fed.append(Fed(len(self.tensors), shape, tensor.dtype, stop_gradient, name))
        self.tensors.append(tensor)
        return self.fed[-1]

    def own_arrays(self) -> None:
        """Copy the caller's arrays, which are about to be saved for a backward pass."""
        for tensor in self.borrowed:
            tensor.array = tensor.array.copy()


class Nest(NamedTuple):
    kind: type
    names: Hashable
    parts: tuple[Hashable, ...]


def substitute(item: Any, key: Any, declare: Any, name: str) -> Any:
    """The argument with `declare(fed, name)` in the place of each Tensor that is fed."""
    if type(key) is Fed:
        return declare(key, key.name or name)
    if type(key) is not Nest:
        return item
    if isinstance(item, dict):
        new = copy.copy(item)  # of the same class, and with a defaultdict's factory
        for (label, part), sub in zip(item.items(), key.parts):
            new[label] = substitute(part, sub, declare, f"{name}.{label}")
        return new
    parts = [substitute(part, sub, declare, f"{name}.{i}") for i, (part, sub) in enumerate(zip(item, key.parts))]
    return key.kind(*parts) if hasattr(key.kind, "_fields") else key.kind(parts)


def show(key: Any) -> str:
    """An argument's key, for a message."""
    if type(key) is Nest:
        return f"{key.kind.__name__}({', '.join(map(show, key.parts))})"
    return f"{key[0].__name__} {key[1]!s:.60}" if type(key) is tuple else str(key)
