"""The one definition of each op. An op says everything about itself; passes and back ends only ask.

A primitive has `infer` and `compute`, and states its gradient, axes and cost. A composite has a `body` written in
other ops; its types come from tracing that, and so does its gradient unless it has a rule. Attrs are immutable plain
data: numbers, strings, None, dtypes, dims, tuples of these, and read-only arrays. `infer` trusts none of them, because
a program may come from a file.
"""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import staticgraph as sg
from staticgraph.errors import UnknownNameError, suggest
from staticgraph.ir.dtypes import is_complex
from staticgraph.ir.graph import Op, Origin
from staticgraph.ir.value import Value
from staticgraph.ops.axes import AxisRule


class OpLike(Protocol):
    """What a gradient rule sees: a recorded `Op`, or an eager one with its Tensors. An absent operand is None."""

    @property
    def operands(self) -> Sequence[Any]: ...
    @property
    def outputs(self) -> Sequence[Value]: ...
    @property
    def attrs(self) -> Mapping[str, Any]: ...


# rule(op, cotangents, wanted) gives one gradient or None per operand, for an `OpLike`. A cotangent is None when
# absent, though never all of them.
GradientRule = Callable[[Any, Sequence[Any], Sequence[bool]], Sequence[Any]]

EVERY = range(sys.maxsize)  # the positions of all the operands, however many there are


class Kind(enum.Enum):
    SOURCE = enum.auto()  # has no operands
    POINTWISE = enum.auto()  # each element comes from the same place in the broadcast operands
    VIEW = enum.auto()  # reads its operand through another index map, and moves nothing
    REDUCTION = enum.auto()
    CUMULATIVE = enum.auto()  # a running sum or product
    PRODUCT = enum.auto()
    INDEXING = enum.auto()  # moves elements
    ROUTINE = enum.auto()  # an algorithm of its own on whole rows or matrices, such as a sort
    CONTROL = enum.auto()  # has sub-blocks
    STATE = enum.auto()  # writes a slot
    CALLBACK = enum.auto()  # runs Python, which may have effects
    COMPOSITE = enum.auto()


class Finiteness(NamedTuple):
    """What an op does with NaN and inf. `check_nan` looks at fewer values the more it knows."""

    keeps_finite: bool = False  # finite operands always give a finite result
    passes_on: Container[int] = ()  # the operands in which any NaN or inf makes some of the result non-finite


UNKNOWN = Finiteness()
KEEPS_FINITE = Finiteness(keeps_finite=True)
PASSES_ON = Finiteness(passes_on=EVERY)
MIRRORS = Finiteness(keeps_finite=True, passes_on=EVERY)


def no_gradient(op: OpLike, cotangents: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
    """The rule of an op whose result is taken to be constant: a comparison, a rounding, an index."""
    return [None] * len(wanted)


def no_arithmetic(op: Op) -> int:
    return 0


def one_per_output(op: Op) -> int:
    return op.outputs[0].size


def one_per_input(op: Op) -> int:
    return op.operands[0].size


@dataclass(eq=False, repr=False)
class OpDef:
    name: str
    kind: Kind
    infer: Callable[..., Any] | None = None  # (*specs, **attrs) -> a Spec or a list; control ops also get `blocks`
    compute: Callable[..., Any] | None = None  # (*arrays, **attrs) -> an array or a list; never writes its inputs
    gradient: GradientRule | None = None  # None only where it follows from a body or from sub-blocks
    body: Callable[..., Any] | None = None  # (*values, **attrs) -> a value or a list
    value_body: Callable[..., Any] | None = None  # a leaner body for when nothing will differentiate it
    rebuild: Callable[..., Any] | None = None  # for ops with blocks: (op, operands, attrs, inline) -> outputs
    has_many_outputs: bool = False
    is_loop: bool = False  # its blocks run many times
    is_call: bool = False  # it runs its one block once, on its operands; only its name or its gradient is its own
    may_fail: bool = False  # so it must not run where the program would not have run it
    has_effect: bool = False  # it returns its operand, and runs once for what it does meanwhile, read or not

    axes: AxisRule | None = None
    linear_in: tuple[Container[int], ...] = ()  # sets of operands: it is linear in each set while the rest are fixed
    flops: Callable[[Op], int] = no_arithmetic
    is_costly: bool = False  # storing its result is cheaper than computing it again
    finiteness: Finiteness | Callable[[Op], Finiteness] = UNKNOWN

    is_commutative: bool = False
    is_identity: bool = False  # its value is its first operand's; only its gradient or its place in time is its own
    stops_gradient: bool = False  # its result starts with `stop_gradient` set
    of_nothing: int | None = None  # what a reduction gives for no elements
    first_index: int | None = None  # the operands from here on index the leading axes of the first
    squared: Callable[..., Any] | None = None  # for a root: (*values, **attrs) -> its square, smoothly; see roots.py
    flushes_subnormals: bool = False  # native code may round its subnormal results to zero

    def __post_init__(self) -> None:
        if self.gradient is None and self.body is None and self.rebuild is None:
            raise TypeError(f"{self.name}: a primitive needs a gradient rule, or no_gradient")

    @property
    def is_differentiable(self) -> bool:
        return self.gradient is not no_gradient

    @property
    def is_composite(self) -> bool:
        return self.kind is Kind.COMPOSITE

    @property
    def has_blocks(self) -> bool:
        return self.kind is Kind.CONTROL or self.is_call

    def is_linear_in(self, positions: Iterable[int]) -> bool:
        """Whether it is linear in these operands together."""
        wanted = list(positions)
        return any(all(position in group for position in wanted) for group in self.linear_in)

    def finiteness_of(self, op: Op) -> Finiteness:
        return self.finiteness(op) if callable(self.finiteness) else self.finiteness

    def listed(self, result: Any) -> list[Any]:
        """What `infer`, `compute` or `body` returned, as a list with an entry for each output."""
        return list(result) if self.has_many_outputs else [result]

    def __call__(self, *operands: Any, **attrs: Any) -> Any:
        outputs = sg.ops.apply.apply(self, operands, attrs)
        return outputs if self.has_many_outputs else outputs[0]

    def __repr__(self) -> str:
        return f"<op {self.name}>"


REGISTRY: dict[str, OpDef] = {}


def define(name: str, kind: Kind, **fields: Any) -> OpDef:
    assert name not in REGISTRY, name
    REGISTRY[name] = OpDef(name, kind, **fields)
    return REGISTRY[name]


def source(name: str, **fields: Any) -> OpDef:
    """Define a primitive with no operands."""
    return define(name, Kind.SOURCE, **{"gradient": no_gradient, "finiteness": KEEPS_FINITE, **fields})


def composite(name: str, **fields: Any) -> Callable[[Callable[..., Any]], OpDef]:
    """Define the op whose body is the decorated function."""
    return lambda body: define(name, Kind.COMPOSITE, body=body, **fields)


def lookup(name: str) -> OpDef:
    if not isinstance(name, str) or name not in REGISTRY:
        raise UnknownNameError(f"there is no op type {name!r}{suggest(name, REGISTRY)}")
    return REGISTRY[name]


def flops(op: Op) -> int:
    """About how many arithmetic operations a primitive with static shapes takes."""
    return op.definition.flops(op)


def flushes_subnormals(origin: Origin) -> bool:
    """Whether this is a part of an op that lets its subnormal results be zero. Its gradient is not."""
    return origin.order == 0 and origin.op_type in REGISTRY and REGISTRY[origin.op_type].flushes_subnormals


def holomorphic(rule: GradientRule) -> GradientRule:
    """The gradient of an op that also takes complex operands, from a rule that is written as if they were real.

    A complex cotangent is multiplied by the conjugate of the derivative.
    """

    def gradient(op: OpLike, cotangents: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        if not is_complex(cotangents[0].dtype):
            return rule(op, cotangents, wanted)
        return [None if g is None else g.conj() for g in rule(op, [cotangents[0].conj()], wanted)]

    return gradient


def per_input(*rules: Callable[..., Any] | None) -> GradientRule:
    """A one-output op's gradient from one `rule(g, out, *operands, **attrs)` per operand.

    Only the wanted ones are called. Operands past the last rule get no gradient.
    """

    def gradient(op: OpLike, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        arguments = (cotangents[0], op.outputs[0], *op.operands)
        grads = [rule(*arguments, **op.attrs) if rule and want else None for rule, want in zip(rules, wanted)]
        return grads + [None] * (len(wanted) - len(grads))

    return gradient
