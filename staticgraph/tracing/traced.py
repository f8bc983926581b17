"""One traced program, and how a call runs it: on the Tensors' own arrays, with the effects that the trace saw."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

import staticgraph as sg
from staticgraph.autodiff.rows import RowSparse
from staticgraph.eager.backward import propagate
from staticgraph.eager.draws import draws
from staticgraph.eager.graph import Node
from staticgraph.eager.tensor import Tensor
from staticgraph.errors import UnsupportedError
from staticgraph.executor import Executor, Scope
from staticgraph.executor.arrays import ALIGNMENT, aligned_copy
from staticgraph.ir.context import context, entering
from staticgraph.ir.graph import Variable
from staticgraph.ops.apply import localize
from staticgraph.ops.elementwise import ASSIGN
from staticgraph.tracing.arguments import Arguments
from staticgraph.tracing.convert.conversion import Conversion
from staticgraph.tracing.convert.numbers import plain_value
from staticgraph.tracing.gradient import (
    DRAWS,
    FedDraws,
    Pure,
    attach,
    check_independent,
    define_call,
    links_of,
    reached_outputs,
)
from staticgraph.tracing.results import Template
from staticgraph.tracing.tracer import Tracer
from staticgraph.tracing.watch.guards import AS_KEY, Outcome

if TYPE_CHECKING:
    from staticgraph.profiler import Profile


def _parts(grad: Any) -> list[Any]:
    return [] if grad is None else [grad.ids, grad.rows] if isinstance(grad, RowSparse) else [grad]


def _can_be_installed(array: np.ndarray) -> bool:
    return array.flags.c_contiguous and array.flags.writeable and array.ctypes.data % ALIGNMENT == 0


class Traced:
    """Inputs are numbered: the fed arguments, then the captured Tensors."""

    def __init__(
        self, name: str, tracer: Tracer, arguments: Arguments, result: Any, conversion: Conversion, executor: Executor
    ) -> None:
        self.name, self.program, self.executor, self.scope = name, tracer.program, executor, Scope()
        outcome = Outcome(conversion.reads, conversion.hook.is_complete, result, tracer.slots)
        self.guards, self.warnings, self.keys = outcome.guards, outcome.warnings, outcome.keys
        self.reads_train_mode, self.has_warned_of_tracing = conversion.reads_train_mode, outcome.warns_of_tracing
        self.written = [place for place, _ in outcome.writes]
        self.template = Template(result, [value for _, value in outcome.writes], conversion.reads.outer)
        outcome.undo_writes()
        self.rebinds_a_leaf = conversion.rebinds_a_leaf
        # An equal object will do for an argument, unless this very one is returned or may be written to.
        is_bound = self.written or any(map(self.template.keeps, arguments.objects))
        self.objects = arguments.objects if is_bound else []
        with entering(self.program, tracer=tracer):
            self.outputs = [self._fetchable(value) for value in self.template.values]
            changed = {
                variable: grad
                for variable, grad in tracer.grads.items()
                if variable in tracer.inputs and grad is not tracer.grads_fed.get(variable, self)
            }
            extra = [*(part for grad in changed.values() for part in _parts(grad)), *tracer.outflow.values()]
            self.fetches = self.outputs + [self._fetchable(value) for value in extra]
        self.inputs = list(tracer.inputs)
        number = {variable: i for i, variable in enumerate(self.inputs)}
        self.feeds, self.captured = self.inputs[: len(tracer.arguments)], list(tracer.slots)
        self.slots = [(tensor, slot.name, slot in self.program.latest) for tensor, slot in tracer.slots.items()]
        self.probes = [(number[variable], probe, value) for (variable, probe), value in tracer.probed.items()]
        self.identities = [(number[a], number[b], answer) for (a, b), answer in tracer.identities.items()]
        self.assigned = {id(tensor) for tensor, _, is_written in self.slots if is_written}
        self.grads_read = [number[variable] for variable, grad in tracer.grads_fed.items() if grad is not None]
        self.grad_feeds = [part for grad in tracer.grads_fed.values() for part in _parts(grad)]
        self.grads_written = [(number[variable], len(_parts(grad))) for variable, grad in changed.items()]
        self.outflow = [number[variable] for variable in tracer.outflow]
        self.takes_gradient = [not x.stop_gradient and not t.stop_gradient for x, t in tracer.inputs.items()]
        self.reached = reached_outputs([x for x, takes in zip(self.inputs, self.takes_gradient) if takes], self.outputs)
        # A training step's loss is left as it would be eagerly, with its graph freed. So no weight is saved.
        self.is_spent = tracer.has_freed_graph or any(not slot.stop_gradient for slot in self.program.latest)
        self.inner_gradients = [
            ([number[x] for x in sources], [number[x] for x in others], at)
            for (sources, others), at in tracer.inner_gradients.items()
        ]
        self.has_own_hooks = tracer.has_own_hooks()
        self.node_attrs = {"readers": self._readers}
        self.definition = define_call(name, lambda: self.pure)
        self.draw_count = self.program.name_counts.get("<random>", 0)
        self.feed_names = [variable.name for variable in self.feeds + self.grad_feeds]
        self.runnable = self.program
        if self.draw_count:
            copy = FedDraws(self.program, is_pure=False)
            self.runnable, self.fetches = copy.program, [copy.values[fetch] for fetch in self.fetches]
            self.feed_names += DRAWS

    def _fetchable(self, leaf: Any) -> Variable:
        variable = localize(plain_value(leaf), self.program.global_block())
        return ASSIGN(variable) if variable.primary.op is None else variable

    def _readers(self, place: int) -> list[int]:
        """The other outputs that the program computes from this one."""
        reached = reached_outputs([self.outputs[place]], self.outputs)
        return [other for other, reads in enumerate(reached) if reads and other != place]

    @functools.cached_property
    def pure(self) -> Pure:
        if self.has_own_hooks:
            raise UnsupportedError(
                f"to_static: {self.name} registers a hook, which a gradient taken outside it would not call; "
                "take the gradient inside the function, or use a PyLayer"
            )
        copy = FedDraws(self.program, is_pure=True)
        inputs = [copy.values[variable] for variable in self.inputs + self.grad_feeds] + copy.draws
        return Pure(self.name, copy.program, inputs, [copy.values[output] for output in self.outputs], self.executor)

    def why_stale(self, arguments: Arguments | None) -> str | None:
        """What has changed, of what the program took as given. Without arguments, only Python values count."""
        if arguments is not None:
            if not all(map(operator.is_, self.objects, arguments.objects)):
                return "it was given another object, and writes to it or returns it"
            tensors = arguments.tensors + self.captured
            for place, probe, value in self.probes:
                if probe(tensors[place]) != value:
                    return f"the {probe.__name__} of {self.inputs[place].name!r} changed"
            for first, second, answer in self.identities:
                if (tensors[first] is tensors[second]) != answer:
                    return f"whether {self.inputs[first].name!r} is {self.inputs[second].name!r} changed"
        return self.guards.why_stale()

    def __call__(self, arguments: Arguments) -> Any:
        self._check_call(arguments)
        tensors = [*arguments.tensors, *self.captured]
        for sources, others, at in self.inner_gradients:
            check_independent([tensors[place] for place in sources], [tensors[place] for place in others], at)
        grads = self._grads_fed(tensors)
        position = [np.array(n, "int64") for n in draws.reserve(self.draw_count)] if self.draw_count else []
        node = (
            self._node(arguments, tensors, grads, position) if context.is_grad_enabled and any(self.reached) else None
        )
        arrays = [tensor.array for tensor in arguments.tensors + grads] + position
        with self.scope.lock:
            self._bind()
            results = self.executor.run(self.runnable, dict(zip(self.feed_names, arrays)), self.fetches, self.scope)
            self.scope.device_copies.release_all()  # the Tensors hold the scope's own arrays
        count = len(self.outputs)
        self._repeat_effects(tensors, [Tensor(result) for result in results[count:]])
        if node is None:
            outputs = [Tensor(result) for result in results[:count]]
        else:
            node.results = results[:count]
            outputs = attach(node, node.results, self.reached)
        result, values = self.template.fill(outputs)
        for place, value in zip(self.written, values):
            place.write(value)
        return result

    def _grads_fed(self, tensors: list[Tensor]) -> list[Tensor]:
        return [part for place in self.grads_read for part in _parts(tensors[place].grad)]

    def profile(self, arguments: Arguments, runs: int) -> Profile:
        self._check_call(arguments)
        fed = arguments.tensors + self._grads_fed([*arguments.tensors, *self.captured])
        arrays = [tensor.array for tensor in fed] + [np.zeros((), "int64")] * len(DRAWS)
        feed = dict(zip(self.feed_names, arrays))
        return sg.profile(self.runnable, self.executor, feed, self.fetches, scope=self.copy_of_state(), runs=runs)

    def _check_call(self, arguments: Arguments) -> None:
        if not self.assigned.isdisjoint(map(id, arguments.tensors)):
            raise UnsupportedError(
                f"to_static: {self.name} changes an outer Tensor that is also its argument, which its program cannot "
                "see; pass a copy, as in `sg.assign(x)`"
            )
        for tensor in arguments.tensors if self.keys else ():
            if id(tensor) in self.keys:
                raise UnsupportedError(f"to_static: {AS_KEY}", self.keys[id(tensor)])
        if self.rebinds_a_leaf is not None and not context.is_grad_enabled:
            raise UnsupportedError(
                "to_static: this changes a weight in place only under no_grad; put that inside the function",
                self.rebinds_a_leaf,
            )

    def _node(self, arguments: Arguments, tensors: list[Tensor], grads: list[Tensor], position: list[Any]) -> Node:
        links = [vertex if takes else None for vertex, takes in zip(links_of(tensors), self.takes_gradient)]
        if self.is_spent:
            return Node(self.definition, {}, links, None, None)
        arguments.own_arrays()
        arrays = [tensor.share() for tensor in tensors + grads] + (position or [np.zeros((), "int64")] * len(DRAWS))
        return Node(self.definition, self.node_attrs, links + [None] * (len(arrays) - len(links)), arrays, None)

    def _bind(self) -> None:
        """Have the scope hold each Tensor's array. One that the run writes is first copied if anyone else has it."""
        held, moved = self.scope.arrays, {}
        for tensor, name, is_written in self.slots:
            is_held = held.get(name) is tensor.array
            if (is_written and not tensor.is_sole_owner) or not (is_held or _can_be_installed(tensor.array)):
                tensor.array, tensor.is_sole_owner, is_held = aligned_copy(tensor.array), True, False
            if not is_held:
                moved[name] = tensor.array
        if moved:
            self.scope.install(moved)

    def _repeat_effects(self, tensors: list[Tensor], fetched: list[Tensor]) -> None:
        for place, count in self.grads_written:
            tensor, grad = tensors[place], None
            if count:
                grad = fetched.pop(0) if count == 1 else RowSparse(fetched.pop(0), fetched.pop(0), tensor.shape)
            tensor.own_vertex().grad = grad
        if self.outflow:
            propagate([tensors[place] for place in self.outflow], fetched, retain_graph=not self.is_spent)

    def copy_of_state(self) -> Scope:
        scope = Scope()
        scope.install({name: aligned_copy(tensor.array) for tensor, name, _ in self.slots})
        return scope
