"""The one definition of each op.

A primitive has `infer`, `compute` and a kind. A composite has a `body` written in other ops; its types come
from tracing that, and so does its gradient unless it has a rule. Attrs are immutable plain data: numbers,
strings, None, dtypes, dims, tuples of these, and read-only arrays. `infer` trusts none of them, because a
program may come from a file.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from staticgraph.errors import UnknownNameError, suggest
from staticgraph.ir.value import FUNCTIONS

# rule(op, cotangents, wanted) gives one gradient or None per operand. `op` has operands, outputs and attrs;
# a cotangent is None when absent, though never all of them.
GradientRule = Callable[[Any, Sequence[Any], Sequence[bool]], Sequence[Any]]


@dataclass(eq=False, repr=False)
class OpDef:
    name: str
    kind: str  # source, pointwise, view, reduction, product, indexing, control, state, callback or composite
    infer: Callable[..., Any] | None = None  # (*specs, **attrs) -> a Spec or a list; control ops also get `blocks`
    compute: Callable[..., Any] | None = None  # (*arrays, **attrs) -> an array or a list; never writes its inputs
    gradient: GradientRule | None = None
    body: Callable[..., Any] | None = None  # (*values, **attrs) -> a value or a list
    value_body: Callable[..., Any] | None = None  # a leaner body for when nothing will differentiate it
    rebuild: Callable[..., Any] | None = None  # for ops with blocks: (op, operands, attrs, inline) -> outputs
    has_many_outputs: bool = False
    may_fail: bool = False  # so it must not run where the program would not have run it

    @property
    def is_differentiable(self) -> bool:
        return self.gradient is not None or self.body is not None

    def __call__(self, *operands: Any, **attrs: Any) -> Any:
        outputs = FUNCTIONS["apply"](self, operands, attrs)
        return outputs if self.has_many_outputs else outputs[0]

    def __repr__(self) -> str:
        return f"<op {self.name}>"


REGISTRY: dict[str, OpDef] = {}


def define(name: str, kind: str, **fields: Any) -> OpDef:
    assert name not in REGISTRY, name
    REGISTRY[name] = OpDef(name, kind, **fields)
    return REGISTRY[name]


def composite(name: str, **fields: Any) -> Callable[[Callable[..., Any]], OpDef]:
    """Define the op whose body is the decorated function."""
    return lambda body: define(name, "composite", body=body, **fields)


def lookup(name: str) -> OpDef:
    if not isinstance(name, str) or name not in REGISTRY:
        raise UnknownNameError(f"there is no op type {name!r}{suggest(name, REGISTRY)}")
    return REGISTRY[name]


def per_input(*rules: Callable[..., Any] | None) -> GradientRule:
    """A one-output op's gradient from one `rule(g, out, *operands, **attrs)` per operand.

    Only the wanted ones are called. Operands past the last rule get no gradient.
    """

    def gradient(op: Any, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        arguments = (cotangents[0], op.outputs[0], *op.operands)
        grads = [rule(*arguments, **op.attrs) if rule and want else None for rule, want in zip(rules, wanted)]
        return grads + [None] * (len(wanted) - len(grads))

    return gradient
