"""What eager code means while it is traced: outer Tensors become slots, and `backward` records gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from staticgraph.autodiff.rows import RowSparse
from staticgraph.autodiff.walk import ReverseWalk, ancestors
from staticgraph.eager.backward import HookedWalk, accumulate
from staticgraph.eager.tensor import HookHandle, Tensor, as_gradient
from staticgraph.errors import Source, UnsupportedError, user_source
from staticgraph.ir import dims
from staticgraph.ir.context import context, using
from staticgraph.ir.dtypes import int64, is_differentiable
from staticgraph.ir.graph import Origin, Variable
from staticgraph.ir.program import Program
from staticgraph.ir.value import Spec
from staticgraph.ops.apply import resolve
from staticgraph.ops.elementwise import STOP_GRADIENT
from staticgraph.ops.state import data, declare
from staticgraph.tracing.arguments import Fed

Probe = Callable[[Tensor], Any]


def stop_gradient(tensor: Tensor) -> bool:
    return tensor.vertex is None or tensor.vertex.stop_gradient  # the property would double the cost of each probe


def kind_of_grad(tensor: Tensor) -> type:
    return type(None if tensor.vertex is None else tensor.vertex.grad)


def hooks(tensor: Tensor) -> Any:
    """None for a Tensor that is no leaf: its hooks are called when the pass goes on outside."""
    vertex = tensor.vertex or tensor.own_vertex()
    return vertex.hooks if vertex.op is None else None


@dataclass
class Notes:
    hooks: tuple[Callable[[Any], Any], ...] = ()
    keeps_grad: bool = False


class _TracedWalk(HookedWalk):
    def notes(self, value: Any) -> Notes:
        return context.tracer.notes(value)


class Tracer:
    """`inputs` maps each Variable that stands for a Tensor to that Tensor: the arguments, then the captured ones."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        self.program = Program()
        self.arguments = arguments
        self.inputs: dict[Variable, Tensor] = {}
        self.slots: dict[Tensor, Variable] = {}
        self.probed: dict[tuple[Variable, Probe], Any] = {}  # what the program assumes about its inputs
        self.identities: dict[tuple[Variable, Variable], bool] = {}  # which inputs it asked `is` of, and the answers
        self.grads: dict[Variable, Any] = {}
        self.grads_fed: dict[Variable, Any] = {}
        self.outflow: dict[Variable, Any] = {}  # gradients that go on into the eager graph
        self.flagged: set[Variable] = set()  # whose `stop_gradient` the traced code has set
        self.has_freed_graph = False
        self.inner_gradients: dict[tuple[frozenset[Variable], frozenset[Variable]], Source] = {}  # see `note_gradient`
        self._notes: dict[Variable, Notes] = {}

    def free_name(self, name: str) -> str:
        name = name.replace("@GRAD", "_grad").replace("grad/", "grad_")
        return self.program.fresh_name(name) if name in self.program.variables else name

    def declare_argument(self, fed: Fed, name: str) -> Variable:
        if fed.place == len(self.inputs):
            variable = self.program.find(data(self.free_name(name), fed.shape, fed.dtype))
            variable.stop_gradient = fed.stop_gradient
            self.inputs[variable] = self.arguments[fed.place]
            return variable
        return list(self.inputs)[fed.place]

    def capture(self, tensor: Tensor) -> Variable:
        if tensor not in self.slots:
            name = self.free_name(tensor.name or "captured")
            slot = declare(self.program, name, tensor.spec, "parameter" if tensor.kind == "parameter" else "state")
            self.slots[tensor], self.inputs[slot] = slot, tensor
            slot.stop_gradient = self.probe(slot, stop_gradient)
        return self.slots[tensor]

    def probe(self, variable: Variable, probe: Probe) -> Any:
        return self.probed.setdefault((variable, probe), probe(self.inputs[variable]))

    def are_one_tensor(self, a: Any, b: Any) -> bool:
        """`a is b` for the Tensors that two objects stand for."""
        first, second = (self.capture(x) if type(x) is Tensor else x for x in (a, b))
        if not all(type(x) is Variable and x in self.inputs for x in (first, second)):
            return False
        return self.identities.setdefault((first, second), self.inputs[first] is self.inputs[second])

    def set_stop_gradient(self, tensor: Tensor, stop: bool) -> None:
        if tensor in self.slots and stop != tensor.stop_gradient:
            raise UnsupportedError(
                "to_static: the stop_gradient of an outer Tensor cannot change once the function has used it; "
                "set it between calls, or use detach() or no_grad()"
            )

    def stops_gradient(self, variable: Variable) -> bool:
        """Its eager `stop_gradient`, which also holds where no gradient reaches it. A program's flag does not."""
        sources = [x for x in _reached([variable]) if (x.op is None or x in self.flagged) and not x.stop_gradient]
        return variable.stop_gradient or variable.primary not in ReverseWalk(sources).find_path([variable])[1]

    def require_top_level(self, what: str) -> None:
        if context.block is not self.program.global_block():
            raise UnsupportedError(
                f"to_static: {what} cannot depend on a Tensor's value; move it out of the branch or loop"
            )

    def require_no_gradient(self, value: Any) -> None:
        sources, target = [x for x in self.inputs if not x.stop_gradient], self.variable(value)
        if target in ReverseWalk(sources).find_path([target])[1]:
            raise UnsupportedError(
                "to_static: no gradient would pass through this assignment into an outer Tensor; "
                "detach() the value, or assign into a copy made inside the function"
            )

    def variable(self, value: Any) -> Variable:
        assert context.block is not None
        return resolve(value, context.block).primary

    def notes(self, value: Any) -> Notes:
        variable = self.variable(value)
        if variable not in self._notes:
            outer = self.probe(variable, hooks) if variable in self.inputs else ()
            self._notes[variable] = Notes(outer or ())
        return self._notes[variable]

    def register_hook(self, value: Any, hook: Callable[[Any], Any]) -> HookHandle:
        self.require_top_level("register_hook")
        return HookHandle(self.notes(value), hook)

    def has_own_hooks(self) -> bool:
        """Whether the function left a hook that only a gradient taken inside it would call."""
        outer = {hook for (_, probe), found in self.probed.items() if probe is hooks for hook in found or ()}
        return any(hook not in outer for notes in self._notes.values() for hook in notes.hooks)

    def read_grad(self, value: Any) -> Any:
        variable = self.variable(value)
        if variable in self.inputs and variable not in self.grads:
            self.grads[variable] = self.grads_fed[variable] = self._declare_grad(variable)
        return self.grads.get(variable)

    def _declare_grad(self, variable: Variable) -> Any:
        kind, name = self.probe(variable, kind_of_grad), self.free_name(f"{variable.name}.grad")
        if kind is not RowSparse:
            return declare(self.program, name, variable.spec, "data") if kind is Tensor else None
        count = dims.symbol(f"{name}.0", "unnamed")
        ids = declare(self.program, self.free_name(f"{name}.ids"), Spec((count,), int64), "data")
        rows = declare(self.program, name, Spec((count, *variable.shape[1:]), variable.dtype), "data")
        return RowSparse(ids, rows, variable.shape)

    def write_grad(self, value: Any, grad: Any) -> None:
        self.require_top_level("changing a grad")
        self.grads[self.variable(value)] = as_gradient(grad, value)

    def note_gradient(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        """Keep the inputs among the sources and those that the targets read: a gradient takes them for independent."""
        if inputs := frozenset(x for x in map(self.variable, sources) if x in self.inputs):
            read = [x for x in _reached([*map(self.variable, targets)]) if x in self.inputs and not x.stop_gradient]
            self.inner_gradients.setdefault((inputs, frozenset(read) - inputs), user_source())

    def _walk(self, walk: HookedWalk, targets: Sequence[Any], seeds: Sequence[Any], op_type: str) -> list[Any]:
        with using(origin=Origin(user_source(), context.scope, op_type, "backward", 1), is_grad_enabled=True):
            return walk.run(targets, seeds)

    def grad(self, targets: Sequence[Any], sources: Sequence[Any], seeds: Sequence[Any], blocked: Any) -> list[Any]:
        variables = [self.variable(source) for source in sources]
        self.note_gradient(targets, variables)
        walk = _TracedWalk(variables, {*map(self.variable, blocked), *(v for v in variables if v.stop_gradient)})
        return self._walk(walk, [self.variable(target) for target in targets], seeds, "grad")

    def backward(self, targets: Sequence[Any], seeds: Sequence[Any], retain_graph: bool) -> bool:
        """Whether the pass reached any leaf."""
        self.require_top_level("backward")
        self.has_freed_graph |= not retain_graph
        targets = [self.variable(target) for target in targets]
        leaves = [x for x in _reached(targets) if _is_leaf(x) and not x.stop_gradient and is_differentiable(x.dtype)]
        self.note_gradient(targets, [x for x in leaves if self.notes(x).hooks])  # a hook must see the whole sum
        walk = _TracedWalk(leaves, sparse=True)
        totals = dict(zip(leaves, self._walk(walk, targets, seeds, "backward")))
        with using(is_grad_enabled=False):
            for variable, total in (totals | walk.kept).items():
                if total is None:
                    continue
                if variable in self.inputs and self.probe(variable, hooks) is None:
                    dense = total.to_dense() if isinstance(total, RowSparse) else total
                    self.outflow[variable] = accumulate(self.outflow.get(variable), dense)
                else:
                    total = total if isinstance(total, RowSparse) else STOP_GRADIENT(total)
                    self.grads[variable] = accumulate(self.read_grad(variable), total)
        return any(total is not None for total in totals.values())


def _reached(targets: Sequence[Variable]) -> list[Variable]:
    return list(dict.fromkeys([*targets, *(x.primary for op in ancestors(targets) for x in op.inputs)]))


def _is_leaf(variable: Variable) -> bool:
    return variable.op is None or variable.op.type in ("constant", "stop_gradient")
