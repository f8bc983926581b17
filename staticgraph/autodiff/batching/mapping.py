"""`vmap` itself: its arguments, its axes and its results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from staticgraph.autodiff.batching.replay import RowFunction
from staticgraph.autodiff.batching.values import Batched, Rows, along
from staticgraph.autodiff.results import in_a_program, own_values
from staticgraph.errors import InvalidTypeError, InvalidValueError
from staticgraph.hints import hints_keywords
from staticgraph.ir import nests
from staticgraph.ir.context import converted
from staticgraph.ir.dims import Dim, Size, may_equal
from staticgraph.ir.value import Value
from staticgraph.ops.apply import public
from staticgraph.ops.control import check_callable
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_axis, as_value
from staticgraph.ops.views import replaced, with_shape


@hints_keywords
def vmap(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """The function that applies `fn` to each row of its arguments, and stacks the results. It runs as whole-batch ops.

    `in_axes` says which axis of each argument holds the rows, with None for an argument that all rows share. It is one
    int for all, or a tuple with an entry for each argument, nested as far into it as needed. `out_axes` says the same
    of the results. Keyword arguments are mapped along their first axis. Random ops draw afresh for each row, and a
    gradient taken inside is each row's own, also for a value that `fn` captures.

    >>> each = sg.vmap(lambda x, y: sg.gradients(sg.mse_loss(net(x), y), net.parameters()))(inputs, targets)
    """
    check_callable(fn=fn)
    _check_axes(in_axes, "in_axes")
    _check_axes(out_axes, "out_axes")

    def vmap(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = nests.flatten((args, kwargs))
        axes = _axis_of_each_leaf(in_axes, args, "in_axes", "the arguments") + [0] * len(nests.flatten(kwargs)[0])
        expect(any(axis is not None for axis in axes), "an argument to map over", f"in_axes={in_axes}")
        results: Any = None

        def on_row(*rows: Any) -> list[Value]:
            nonlocal results
            row_args, row_kwargs = nests.unflatten(structure, rows)
            results = converted(fn)(*row_args, **row_kwargs)
            return [as_value(leaf) for leaf in nests.flatten(results)[0]]

        def on_batch() -> list[Value]:
            size, arguments = _batches(leaves, axes)
            outputs = RowFunction(on_row, arguments)(size, arguments)
            wanted = _axis_of_each_leaf(out_axes, results, "out_axes", "the results")
            return [_placed(rows, axis, size) for rows, axis in zip(outputs, wanted)]

        outputs = in_a_program(lambda: own_values(on_batch))
        return nests.unflatten(nests.flatten(results)[1], outputs)

    return functools.wraps(fn, updated=())(public(vmap))


def _check_axes(axes: Any, what: str) -> None:
    for axis in nests.flatten(axes)[0]:
        if isinstance(axis, bool) or not hasattr(type(axis), "__index__"):
            raise InvalidTypeError(f"vmap: expected ints or None in {what}, got {axis!r}")


def _axis_of_each_leaf(axes: Any, nest: Any, what: str, whose: str) -> list[int | None]:
    """`axes` is nested as `nest` is, down to where one entry serves all that lies below."""
    leaves, structure = nests.flatten(nest)
    if not isinstance(axes, tuple | list | dict):
        return [axes] * len(leaves)
    if isinstance(axes, dict) and isinstance(nest, dict) and set(axes) == set(nest):
        pairs = [(axes[key], part) for key, part in nest.items()]
    elif isinstance(axes, tuple | list) and isinstance(nest, tuple | list) and len(axes) == len(nest):
        pairs = list(zip(axes, nest))
    else:
        raise InvalidValueError(f"expected {what} nested like {whose}, {nests.describe(structure)}, got {axes}")
    return [axis for entry, part in pairs for axis in _axis_of_each_leaf(entry, part, what, whose)]


def _batches(leaves: Sequence[Any], axes: Sequence[int | None]) -> tuple[Size, list[Any]]:
    """The number of rows, and the leaves with the mapped ones as batches. The others may be any Python object."""
    batches = {}
    for place, (leaf, axis) in enumerate(zip(leaves, axes)):
        if axis is not None:
            value = as_value(leaf)
            expect(value.ndim, "an axis to map over (in_axes=None shares a value, and a list is a nest)", value)
            batches[place] = Batched(value, as_axis(axis, value.ndim))
    sizes = [x.value.shape[x.axis] for x in batches.values()]
    size = min(sizes, key=lambda size: isinstance(size, Dim))
    expect(all(may_equal(other, size) for other in sizes), "mapped axes of one size", *sizes)
    # Reshaping fails at run time unless two dynamic sizes are equal.
    checked = {
        i: Batched(with_shape(x.value, replaced(x.value.shape, x.axis, size)), x.axis) for i, x in batches.items()
    }
    return size, [checked.get(place, leaf) for place, leaf in enumerate(leaves)]


def _placed(rows: Rows, axis: int | None, size: Size) -> Value:
    assert rows is not None
    if axis is not None:
        return along(rows, as_axis(axis, len(rows.shape) + 1), size)
    if isinstance(rows, Batched):
        raise InvalidValueError(f"expected a result that all rows share for out_axes=None, got a batch of {rows.spec}")
    return rows
