"""What Variables and eager Tensors share: a type, and methods that stand for ops.

The ops lie above this layer, so a method reaches its op through the package, `sg`, at the time of the call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

import staticgraph as sg
from staticgraph.errors import InvalidTypeError
from staticgraph.hints import hints_methods
from staticgraph.ir.dims import Dim, RealDim, Shape, format_shape
from staticgraph.ir.dtypes import DTypeLike as DTypeLike
from staticgraph.ir.dtypes import is_bool, short_name

Axes: TypeAlias = int | Sequence[int]
SizeLike: TypeAlias = int | np.integer | Dim
ShapeLike: TypeAlias = SizeLike | Sequence[SizeLike] | np.ndarray


class Spec(NamedTuple):
    """The type of a value."""

    shape: Shape
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __str__(self) -> str:
        return short_name(self.dtype) + format_shape(self.shape)


@hints_methods
class Value:
    """What ops take and return: a `Variable` while a program is recorded, and otherwise an eager `Tensor`.

    `op` is what produced the value, or None. `==` is elementwise, while hashing goes by identity.

    >>> def residual(x: sg.Value) -> sg.Value:
    ...     return x + sg.tanh(x)
    """

    shape: Shape
    dtype: np.dtype
    stop_gradient: bool
    op: Any
    is_given: bool  # its dtype is the user's own choice, so promoting it is worth no warning

    if TYPE_CHECKING:  # which of the two an op returns is known only when it runs, so checkers see the members of both
        name: Any
        kind: str
        trainable: bool
        block: sg.Block

        @property
        def persistable(self) -> bool: ...
        @property
        def grad_name(self) -> str: ...
        @property
        def users(self) -> list[sg.Op]: ...
        @property
        def is_leaf(self) -> bool: ...
        def set_value(self, value: ValueLike) -> Value: ...
        def tolist(self) -> Any: ...
        def __setitem__(self, index: Any, value: ValueLike) -> None: ...
        def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray: ...
        def __bool__(self) -> bool: ...
        def __float__(self) -> float: ...
        def __complex__(self) -> complex: ...
        def __int__(self) -> int: ...
        def __index__(self) -> int: ...
    else:
        __slots__ = ()

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Any:
        """The number of elements: an int, or a dim if the shape has one."""
        return math.prod(self.shape)

    @property
    def spec(self) -> Spec:
        """The shape and the dtype, which print as `f32[batch,3]`."""
        return Spec(self.shape, self.dtype)

    @property
    def primary(self) -> Any:
        """The value that owns this one's gradient."""
        return self

    def detach(self) -> Value:
        """The same value, cut off from the graph."""
        return sg.stop_gradient(self)

    def clone(self) -> Value:
        """A copy, through which gradients flow. `x.detach().clone()` is one that stands alone."""
        return sg.assign(self)

    def backward(self, grad_tensor: ValueLike | None = None, retain_graph: bool = False) -> None:
        """Add the gradient of this value's sum, weighted by `grad_tensor`, to each leaf's `grad`. Not for programs."""
        sg.eager.backward.backward([self], None if grad_tensor is None else [grad_tensor], retain_graph)

    @property
    def grad(self) -> Any:
        """The sum of the gradients since `clear_grad`: None, a value, or the `RowSparse` of a sparse embedding."""
        return sg.eager.tensor.tracer_for("grad").read_grad(self)

    @grad.setter
    def grad(self, grad: Any) -> None:
        sg.eager.tensor.tracer_for("grad").write_grad(self, grad)

    def clear_grad(self) -> None:
        """Set `grad` back to None."""
        self.grad = None

    def retain_grads(self) -> None:
        """Have `backward` fill `grad` though this is no leaf."""
        sg.eager.tensor.tracer_for("retain_grads").notes(self).keeps_grad = True

    def register_hook(self, hook: Callable[[Value], ValueLike | None]) -> sg.eager.tensor.HookHandle:
        """Call `hook(gradient)` once a backward pass has summed it. What it returns, unless None, replaces it.

        The result has a `remove()` method.
        """
        return sg.eager.tensor.tracer_for("register_hook").register_hook(self, hook)

    def numpy(self) -> np.ndarray:
        """A copy of the value. A Variable has none, and raises."""
        return np.array(self)

    def item(self) -> Any:
        """The one element, as a Python number."""
        return self.numpy().item()

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidTypeError("a 0-d value has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Value]:
        return iter([self[i] for i in range(len(self))])

    def __getitem__(self, index: Any) -> Value:
        return sg.ops.indexing.getitem(self, index)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return sg.ops.numpy_protocol.numpy_ufunc(ufunc, method, args, kwargs)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        return sg.ops.numpy_protocol.numpy_function(function, args, kwargs)

    def __eq__(self, other: object) -> Value:  # type: ignore[override]
        return sg.equal(self, other) if isinstance(other, _COMPARABLE) else NotImplemented

    def __ne__(self, other: object) -> Value:  # type: ignore[override]
        return sg.not_equal(self, other) if isinstance(other, _COMPARABLE) else NotImplemented

    __hash__ = object.__hash__

    def __pos__(self) -> Value:
        return self

    def __neg__(self) -> Value:
        return sg.negative(self)

    def __abs__(self) -> Value:
        return sg.abs(self)

    def __invert__(self) -> Value:
        return _logical(sg.logical_not, self)

    def __add__(self, other: ValueLike) -> Value:
        return sg.add(self, other)

    def __radd__(self, other: ValueLike) -> Value:
        return sg.add(other, self)

    def __sub__(self, other: ValueLike) -> Value:
        return sg.subtract(self, other)

    def __rsub__(self, other: ValueLike) -> Value:
        return sg.subtract(other, self)

    def __mul__(self, other: ValueLike) -> Value:
        return sg.multiply(self, other)

    def __rmul__(self, other: ValueLike) -> Value:
        return sg.multiply(other, self)

    def __truediv__(self, other: ValueLike) -> Value:
        return sg.divide(self, other)

    def __rtruediv__(self, other: ValueLike) -> Value:
        return sg.divide(other, self)

    def __floordiv__(self, other: ValueLike) -> Value:
        return sg.floor_divide(self, other)

    def __rfloordiv__(self, other: ValueLike) -> Value:
        return sg.floor_divide(other, self)

    def __mod__(self, other: ValueLike) -> Value:
        return sg.remainder(self, other)

    def __rmod__(self, other: ValueLike) -> Value:
        return sg.remainder(other, self)

    def __pow__(self, other: ValueLike) -> Value:
        return sg.power(self, other)

    def __rpow__(self, other: ValueLike) -> Value:
        return sg.power(other, self)

    def __matmul__(self, other: ValueLike) -> Value:
        return sg.matmul(self, other)

    def __rmatmul__(self, other: ValueLike) -> Value:
        return sg.matmul(other, self)

    def __iadd__(self, other: ValueLike) -> Value:
        return sg.eager.tensor.augment(self, sg.add(self, other))

    def __isub__(self, other: ValueLike) -> Value:
        return sg.eager.tensor.augment(self, sg.subtract(self, other))

    def __imul__(self, other: ValueLike) -> Value:
        return sg.eager.tensor.augment(self, sg.multiply(self, other))

    def __itruediv__(self, other: ValueLike) -> Value:
        return sg.eager.tensor.augment(self, sg.divide(self, other))

    def __lt__(self, other: ValueLike) -> Value:
        return sg.less(self, other)

    def __le__(self, other: ValueLike) -> Value:
        return sg.less_equal(self, other)

    def __gt__(self, other: ValueLike) -> Value:
        return sg.greater(self, other)

    def __ge__(self, other: ValueLike) -> Value:
        return sg.greater_equal(self, other)

    def __and__(self, other: ValueLike) -> Value:
        return _logical(sg.logical_and, self, other)

    def __or__(self, other: ValueLike) -> Value:
        return _logical(sg.logical_or, self, other)

    def __xor__(self, other: ValueLike) -> Value:
        return _logical(sg.logical_xor, self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    @property
    def real(self) -> Value:
        """The real part."""
        return sg.real(self)

    @property
    def imag(self) -> Value:
        """The imaginary part."""
        return sg.imag(self)

    def conj(self) -> Value:
        """The complex conjugate."""
        return sg.conj(self)

    @property
    def T(self) -> Value:
        """This value with its axes reversed."""
        return sg.transpose(self)

    @property
    def mT(self) -> Value:
        """This value with its last two axes exchanged."""
        return sg.swapaxes(self, -1, -2)

    def reshape(self, *shape: Any) -> Value:
        """The same elements in another shape, given as one sequence or as several sizes."""
        return sg.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Value:
        """This value with its axes in the order given, as one sequence or as several ints; by default, reversed."""
        return sg.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def astype(self, dtype: DTypeLike) -> Value:
        """This value in another dtype."""
        return sg.cast(self, dtype)

    cast = astype

    def sum(self, axis: Axes | None = None, keepdims: bool = False) -> Value:
        """The sum along an axis, a tuple of axes or all of them."""
        return sg.sum(self, axis, keepdims)

    def mean(self, axis: Axes | None = None, keepdims: bool = False) -> Value:
        """The average along the axes."""
        return sg.mean(self, axis, keepdims)

    def prod(self, axis: Axes | None = None, keepdims: bool = False) -> Value:
        """The product along the axes."""
        return sg.prod(self, axis, keepdims)

    def max(self, axis: Axes | None = None, keepdims: bool = False) -> Value:
        """The greatest element along the axes."""
        return sg.max(self, axis, keepdims)

    def min(self, axis: Axes | None = None, keepdims: bool = False) -> Value:
        """The least element along the axes."""
        return sg.min(self, axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Value:
        """The index of the first greatest element."""
        return sg.argmax(self, axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Value:
        """The index of the first least element."""
        return sg.argmin(self, axis, keepdims)

    def var(self, axis: Axes | None = None, keepdims: bool = False, *, ddof: float = 0) -> Value:
        """The sum of squared deviations from the mean, over the number of elements less `ddof`."""
        return sg.var(self, axis, keepdims, ddof=ddof)

    def std(self, axis: Axes | None = None, keepdims: bool = False, *, ddof: float = 0) -> Value:
        """The square root of `var`."""
        return sg.std(self, axis, keepdims, ddof=ddof)

    def all(self, axis: Axes | None = None, keepdims: bool = False) -> Value:
        """Whether every element is nonzero."""
        return sg.all(self, axis, keepdims)

    def any(self, axis: Axes | None = None, keepdims: bool = False) -> Value:
        """Whether some element is nonzero."""
        return sg.any(self, axis, keepdims)

    def cumsum(self, axis: int | None = None) -> Value:
        """The running sum along an axis."""
        return sg.cumsum(self, axis)

    def cumprod(self, axis: int | None = None) -> Value:
        """The running product along an axis."""
        return sg.cumprod(self, axis)

    def flatten(self, start_axis: int = 0, stop_axis: int = -1) -> Value:
        """The axes from `start_axis` to `stop_axis` merged into one."""
        return sg.flatten(self, start_axis, stop_axis)

    def squeeze(self, axis: Axes | None = None) -> Value:
        """This value without axes of size 1."""
        return sg.squeeze(self, axis)

    def swapaxes(self, axis1: int, axis2: int) -> Value:
        """This value with two axes exchanged."""
        return sg.swapaxes(self, axis1, axis2)

    def take(self, indices: ValueLike, axis: int | None = None) -> Value:
        """The elements at `indices` along an axis."""
        return sg.take(self, indices, axis)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
        """A diagonal of two axes, as the last axis."""
        return sg.diagonal(self, offset, axis1, axis2)

    def argsort(self, axis: int | None = -1, descending: bool = False) -> Value:
        """The indices that sort along an axis."""
        return sg.argsort(self, axis, descending)

    def dot(self, b: ValueLike) -> Value:
        """NumPy's `dot` with `b`."""
        return sg.dot(self, b)

    def matmul(self, b: ValueLike) -> Value:
        """`self @ b`."""
        return sg.matmul(self, b)

    def abs(self) -> Value:
        """The absolute value."""
        return sg.abs(self)

    def sqrt(self) -> Value:
        """The square root."""
        return sg.sqrt(self)

    def square(self) -> Value:
        """`self * self`."""
        return sg.square(self)

    def exp(self) -> Value:
        """e to this power."""
        return sg.exp(self)

    def log(self) -> Value:
        """The natural logarithm."""
        return sg.log(self)

    def sin(self) -> Value:
        """The sine."""
        return sg.sin(self)

    def cos(self) -> Value:
        """The cosine."""
        return sg.cos(self)

    def tanh(self) -> Value:
        """The hyperbolic tangent."""
        return sg.tanh(self)

    def clip(self, min: ValueLike | None = None, max: ValueLike | None = None) -> Value:
        """This value limited to [min, max]."""
        return sg.clip(self, min, max)

    def round(self, decimals: int = 0) -> Value:
        """The nearest number with that many decimals."""
        return sg.round(self, decimals)


# What an op converts to a Value by itself.
ValueLike: TypeAlias = Value | complex | np.ndarray | np.generic | Dim | RealDim | list[Any] | tuple[Any, ...] | range
# A value, or a function of (shape, dtype) that is written in ops, such as those of `nn.initializer`.
Initializer: TypeAlias = ValueLike | Callable[[Shape, np.dtype], ValueLike]
# One or many of a program's values, each as itself or by name.
Refs: TypeAlias = Value | str | Iterable[Value | str]
_COMPARABLE = (Value, int, float, list, tuple, np.ndarray, np.number, np.bool_, Dim, RealDim)


def size_in_bytes(value: Value) -> int:
    return value.size * value.dtype.itemsize


def _logical(function: Callable[..., Value], *operands: ValueLike) -> Value:
    for operand in operands:
        if not is_bool(operand.dtype if isinstance(operand, Value) else np.asarray(operand).dtype):
            raise InvalidTypeError(f"{function.__name__}: &, |, ^ and ~ expect bool values, got {operand!r}")
    return function(*operands)
