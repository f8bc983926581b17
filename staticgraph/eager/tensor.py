"""The eager Tensor."""

from __future__ import annotations

import collections
import itertools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph import ops
from staticgraph.autodiff.rows import RowSparse
from staticgraph.eager.graph import Vertex, hidden_path_error
from staticgraph.errors import InvalidStateError, InvalidTypeError, InvalidValueError, UnsupportedError
from staticgraph.hints import ValueHints, ValueType
from staticgraph.ir.context import context, converted, current_block
from staticgraph.ir.dims import format_shape
from staticgraph.ir.dtypes import DTYPES, as_dtype, is_bool, is_differentiable, is_integer
from staticgraph.ir.graph import Variable
from staticgraph.ir.value import DTypeLike, Value, ValueLike
from staticgraph.ops.apply import public
from staticgraph.ops.elementwise import STOP_GRADIENT
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_part_of, as_value, constant, to_array

_CANONICAL = {dtype: dtype for dtype in DTYPES}
_name_counts: dict[str, Any] = collections.defaultdict(itertools.count)


def generate_name(stem: str) -> str:
    """A name that no other Tensor has, and that no program generates."""
    return f"eager/{stem}_{next(_name_counts[stem])}"


class HookHandle:
    """What `register_hook` returns."""

    def __init__(self, holder: Any, hook: Callable[[Any], Any]) -> None:
        if not callable(hook):
            raise InvalidTypeError(f"register_hook: expected a function, got {type(hook).__name__}")
        self._holder, self._hook = holder, lambda grad: converted(hook)(grad)  # a new object, should it be added twice
        holder.hooks += (self._hook,)

    def remove(self) -> None:
        """Stop calling the hook."""
        self._holder.hooks = tuple(hook for hook in self._holder.hooks if hook is not self._hook)


def as_gradient(grad: Any, value: Any) -> Any:
    """What may be stored as `value.grad`."""
    if grad is not None:
        grad = grad if isinstance(grad, RowSparse) else as_value(grad, value.dtype)
        expect(grad.shape == value.shape, f"a gradient of shape {format_shape(value.shape)}", grad)
    return grad


def augment(old: Any, new: Any) -> Any:
    """`x += y` changes a buffer in place, and under `no_grad` a leaf that takes a gradient. Otherwise it rebinds."""
    is_trained = old.op is None and not old.stop_gradient
    if type(old) is Variable:
        if context.tracer is not None and is_trained and old.kind == "data" and not context.is_grad_enabled:
            raise UnsupportedError("to_static: an argument cannot be changed in place; make it with create_parameter")
        return new
    if not context.is_grad_enabled if is_trained else old.persistable:
        return old.set_value(new)
    return new


class _NoGradientError(InvalidTypeError, AttributeError):
    """What only Tensors have, asked of a Variable."""


def tracer_for(member: str) -> Any:
    """What keeps the gradients of Variables, which have them only while `to_static` traces."""
    if context.tracer is None:
        raise _NoGradientError(f"{member}: a program's Variable has none; use sg.gradients or sg.append_backward")
    return context.tracer


def _temporary_references() -> int:
    """What `__setitem__` counts for an object that nothing else holds."""
    counts = []

    class Probe:
        def __setitem__(self, index: Any, value: Any) -> None:
            counts.append(sys.getrefcount(self))

    Probe()[0] = None
    return counts[0]


def _is_local_of_caller(tensor: Tensor) -> bool:
    """Since Python 3.14, a local variable lends its reference to an expression, and so adds none to the count."""
    return any(value is tensor for value in sys._getframe(2).f_locals.values())


_TEMPORARY_REFERENCES = _temporary_references()


class _TensorType(ValueType):
    def __instancecheck__(cls, item: object) -> bool:
        """While `to_static` traces, a Variable stands for a Tensor."""
        return issubclass(type(item), cls) or (type(item) is Variable and context.tracer is not None)


class Tensor(Value, ValueHints, metaclass=_TensorType):
    """A value that is computed now. `to_tensor` makes one, and every op takes and returns them.

    >>> x = sg.to_tensor([1.0, 2.0], stop_gradient=False)
    >>> (x * x).sum().backward()
    >>> x.grad.numpy()
    array([2., 4.], dtype=float32)
    """

    # An array is never written while anything else may hold it: a change in place swaps the array. A converted
    # function writes into one only while `is_sole_owner` says that nobody has read it since it was copied.
    __slots__ = ("array", "shape", "dtype", "vertex", "is_sole_owner", "is_given", "kind", "name", "__weakref__")

    def __init__(self, array: np.ndarray, vertex: Vertex | None = None) -> None:
        try:
            self.dtype = _CANONICAL[array.dtype]
        except (AttributeError, KeyError):
            raise InvalidTypeError(f"Tensor: make one with sg.to_tensor, got {array!r:.80}") from None
        self.array, self.shape, self.vertex = array, array.shape, vertex
        self.is_sole_owner = self.is_given = False
        self.kind = "result"  # or "parameter" or "state", as for a Variable
        self.name: str | None = None

    def share(self) -> np.ndarray:
        """The array, which will never change."""
        self.is_sole_owner = False
        return self.array

    @property
    def primary(self) -> Any:
        return self if self.vertex is None else self.vertex

    @property
    def op(self) -> Any:
        return None if self.vertex is None else self.vertex.op

    @property
    def persistable(self) -> bool:
        return self.kind != "result"

    @property
    def stop_gradient(self) -> bool:
        """Whether no gradient flows to or through this Tensor."""
        return self.vertex is None or self.vertex.stop_gradient

    @stop_gradient.setter
    def stop_gradient(self, stop: bool) -> None:
        if not stop and not is_differentiable(self.dtype):
            raise InvalidTypeError(f"stop_gradient: expected a float Tensor to take a gradient, got {self.dtype}")
        if context.tracer is not None:
            context.tracer.set_stop_gradient(self, bool(stop))
        if self.vertex is not None or not stop:
            self.own_vertex().stop_gradient = bool(stop)

    @property
    def trainable(self) -> bool:
        return self.kind == "parameter" and not self.stop_gradient

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self.stop_gradient = not trainable

    def own_vertex(self) -> Vertex:
        if self.vertex is None:
            self.vertex = Vertex(self.shape, self.dtype, None)
            self.vertex.stop_gradient = True
        return self.vertex

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded op made this Tensor. `backward` fills the `grad` of leaves."""
        return self.op is None

    @property
    def grad(self) -> Any:
        if context.tracer is not None:
            return context.tracer.read_grad(self)
        return None if self.vertex is None else self.vertex.grad

    @grad.setter
    def grad(self, grad: Any) -> None:
        if context.tracer is not None:
            context.tracer.write_grad(self, grad)
        elif grad is not None or self.vertex is not None:
            self.own_vertex().grad = as_gradient(grad, self)

    def retain_grads(self) -> None:
        self._vertex_for("retain_grads").keeps_grad = True

    def register_hook(self, hook: Callable[[Any], Any]) -> HookHandle:
        if context.tracer is not None:
            return context.tracer.register_hook(self, hook)
        return HookHandle(self._vertex_for("register_hook"), hook)

    def _vertex_for(self, method: str) -> Vertex:
        if self.stop_gradient:
            raise InvalidStateError(f"{method}: this Tensor has stop_gradient=True, so it gets no gradient")
        if self.own_vertex().hidden_readers():
            raise hidden_path_error()
        return self.own_vertex()

    def set_value(self, value: ValueLike) -> Tensor:
        """Take a new value, through which no gradient flows. `sg.assign(value, output=tensor)` does the same."""
        if context.tracer is not None:
            ops.assign(value, self)
            return self
        if type(value) is Tensor:
            if value.dtype is not self.dtype:
                raise InvalidTypeError(f"expected a value of {self.dtype}, got {value.dtype}")
            array = value.share()
        else:
            array = to_array(value, self.dtype)
            array = array if array.ndim else np.broadcast_to(array, self.shape)
        if array.shape != self.shape:
            raise InvalidValueError(
                f"expected a value of shape {format_shape(self.shape)}, got {format_shape(array.shape)}"
            )
        self.array, self.is_sole_owner = array, False
        if self.op is not None:
            self.vertex = None
        return self

    def set_rows(self, ids: Tensor, rows: Tensor) -> Tensor:
        """`set_value` for some rows. It costs only those, once nothing else holds the array."""
        is_unshared = self.array.base is None and self.array.flags.writeable and sys.getrefcount(self.array) == 2
        if not is_unshared:
            self.array = self.array.copy()
        self.array[ids.array] = rows.array
        return self

    def __setitem__(self, index: Any, value: ValueLike) -> None:
        if sys.getrefcount(self) <= _TEMPORARY_REFERENCES and not _is_local_of_caller(self):
            raise UnsupportedError(
                "this assignment would be lost: indexing, reshape, detach and the like give a new Tensor and no view; "
                "write t[i, j] = v for t[i][j] = v"
            )
        is_trained = self.is_leaf and not self.stop_gradient
        if is_trained and context.is_grad_enabled:
            raise InvalidStateError("a leaf that takes a gradient may be changed in place only under sg.no_grad()")
        changed = with_item(self, index, value)
        if context.tracer is not None and context.is_grad_enabled and not self.persistable:
            context.tracer.require_no_gradient(changed)
        if is_trained or self.persistable or type(changed) is Variable:
            ops.assign(changed, self)
            return
        if changed.vertex is not None and self.op is not None:
            changed.vertex.keeps_grad = self.own_vertex().keeps_grad
        self.array, self.vertex, self.is_sole_owner = changed.share(), changed.vertex, False

    def _read(self) -> np.ndarray:
        if context.tracer is not None:
            raise InvalidStateError(
                "to_static: a Tensor's value cannot be read while the function is traced, because later calls "
                "would keep it; keep it a Tensor, or return it"
            )
        return self.array

    def numpy(self) -> np.ndarray:
        return np.array(self._read(), order="C")

    def item(self) -> Any:
        if self.array.size != 1:
            raise InvalidValueError(f"expected a Tensor with one element, got {self.spec}")
        return self._read().item()

    def tolist(self) -> Any:
        """The value as nested lists of Python numbers."""
        return self._read().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is not False:
            return np.array(self._read(), dtype, order="C")
        view = np.asarray(self._read(), dtype, copy=False).view()
        view.flags.writeable = self.is_sole_owner = False
        return view

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)  # of a copy, since few consumers honour "read-only"

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if not is_integer(self.dtype) or self.shape:
            raise InvalidTypeError(f"expected a 0-d int Tensor for an index or a size, got {self.spec}")
        return self.item()

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    def __repr__(self) -> str:
        values = np.array2string(self.array, separator=", ", prefix="Tensor(")
        return f"Tensor({values}, {self.spec}{'' if self.stop_gradient else ', stop_gradient=False'})"

    def __reduce__(self) -> Any:
        return _rebuild, (self.numpy(), self.kind, self.name, self.stop_gradient)


def _rebuild(array: np.ndarray, kind: str, name: str | None, stop_gradient: bool) -> Tensor:
    """A copy is a leaf, and gets a generated name of its own."""
    tensor = Tensor(array)
    is_generated = name is not None and name.startswith("eager/")
    tensor.name = generate_name(str(name).removeprefix("eager/").rpartition("_")[0]) if is_generated else name
    tensor.kind = kind
    if not stop_gradient:
        tensor.own_vertex().stop_gradient = False
    return tensor


def with_item(x: Any, index: Any, value: Any) -> Any:
    """What `x` is after `x[index] = value`."""
    value = as_part_of(x, value)
    if isinstance(index, Value | np.ndarray) and is_bool(index.dtype) and not value.shape:
        expect(index.shape == x.shape[: index.ndim], f"a mask for {x.spec}", format_shape(index.shape))
        return ops.where(index.reshape(index.shape + (1,) * (x.ndim - index.ndim)), value, x)
    return ops.index_put(x, index if isinstance(index, tuple) else (index,), value)


@public
def to_tensor(data: Any, dtype: DTypeLike | None = None, stop_gradient: bool = True) -> Value:
    """A leaf that holds a copy of `data`. An array keeps its dtype; Python floats get the default float and ints int64.

    Where ops are being recorded it is a constant of the program.

    >>> x = sg.to_tensor([1.0, 2.0], stop_gradient=False)
    """
    if type(data) is np.ndarray and dtype is None and data.dtype in _CANONICAL and current_block() is None:
        leaf: Value = Tensor(data.copy())
    elif isinstance(data, Value) or (isinstance(data, list | tuple) and any(isinstance(item, Value) for item in data)):
        leaf = STOP_GRADIENT(as_value(data, None if dtype is None else as_dtype(dtype)))
    else:
        if hasattr(data, "__dlpack__") and not hasattr(data, "__array__"):
            data = np.from_dlpack(data)
        is_eager = current_block() is None
        leaf = Tensor(to_array(data, None if dtype is None else as_dtype(dtype))) if is_eager else constant(data, dtype)
    leaf.is_given = dtype is not None or hasattr(data, "dtype")
    if not stop_gradient:
        leaf.stop_gradient = False
        if context.tracer is not None:
            context.tracer.flagged.add(leaf)
    return leaf
