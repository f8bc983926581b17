"""The layer that `from_torch` returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from staticgraph import ops
from staticgraph.eager.mode import has_copy_in_a_program
from staticgraph.eager.tensor import Tensor, generate_name
from staticgraph.errors import InvalidTypeError, InvalidValueError, warn
from staticgraph.executor.paging import paged_copies
from staticgraph.executor.scope import Scope
from staticgraph.ir.dims import format_shape
from staticgraph.nn.layer import Layer
from staticgraph.pytorch.arguments import Signature, bind_inputs
from staticgraph.pytorch.replay import Replay
from staticgraph.pytorch.steps import Graph, refs_in
from staticgraph.pytorch.tensors import as_array, to_array


def _tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def first_names(module: torch.nn.Module) -> dict[str, str]:
    """For each name of a parameter or buffer, the first name of the same tensor. They differ for tied weights."""
    firsts: dict[int, str] = {}
    return {name: firsts.setdefault(id(tensor), name) for name, tensor in _tensors_of(module).items()}


def _copies_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, Tensor]:
    prefix, size = generate_name("torch"), sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    arrays = paged_copies(lambda: (as_array(tensor, repr(name)) for name, tensor in tensors.items()), size)
    slots = dict(zip(tensors, map(Tensor, arrays)))
    for name, slot in slots.items():
        slot.kind = "parameter" if isinstance(tensors[name], torch.nn.Parameter) else "state"
        slot.name = f"{prefix}/{name}"
        if slot.kind == "parameter":
            slot.stop_gradient = not tensors[name].requires_grad
    return slots


class TorchLayer(Layer):
    """A PyTorch module's computation and a copy of its weights, under the module's own names and in its layouts."""

    _not_watched = ("_graph", "_signature", "_structure", "_eval_structure")  # by `to_static`: they never change

    def __init__(
        self,
        module: torch.nn.Module,
        graph: Graph,
        signature: Signature,
        structure: pytree.TreeSpec,
        eval_structure: pytree.TreeSpec,
    ) -> None:
        super().__init__()
        self._graph, self._signature = graph, signature
        self._structure, self._eval_structure = structure, eval_structure
        self._first_names = first_names(module)
        self._state_keys = [key for key in module.state_dict(keep_vars=True) if key in self._first_names]
        tensors = _tensors_of(module)
        self._weights = _copies_of({name: tensors[name] for name in self._first_names.values()})

    def _attributes(self) -> Mapping[str, Any]:
        return self._weights

    def _slots_by_key(self) -> dict[str, Any]:
        return {key: self._weights[name] for key, name in self._first_names.items()}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the module returns for these arguments, nested alike."""
        graph, replay = self._graph, Replay(self.training)
        replay.values.update((ref, self._weights[name]) for name, ref in graph.weights.items())
        bind_inputs(replay, graph, self._signature.leaves(args, kwargs))
        outputs = list((graph.outputs if self.training else graph.eval_outputs).values())
        replay.run(graph.steps, refs_in((outputs, graph.writes)))
        results = replay.resolve(outputs)
        if graph.writes:  # eagerly a write changes the very Tensor, which may be among the results
            results = [ops.assign(x) if getattr(x, "persistable", False) else x for x in results]
        self._write(replay.resolve(graph.writes))
        return pytree.tree_unflatten(results, self._structure if self.training else self._eval_structure)

    def _write(self, values: Mapping[str, Any]) -> None:
        copies = {name: ops.assign(value) for name, value in values.items()}
        for name, value in copies.items():
            if self.training or not name.endswith("num_batches_tracked"):  # it counts as the statistics move
                ops.assign(value, self._weights[name])

    def state_dict(self, scope: Scope | None = None) -> dict[str, np.ndarray]:
        """Copies of the weights, with the keys of the module's `state_dict`: a tied weight is under each name."""
        state = super().state_dict(scope)
        return {key: state[self._first_names[key]] for key in self._state_keys}

    def set_state_dict(self, state: Mapping[str, Any], scope: Scope | None = None) -> None:
        """Load what `state_dict` gave, or the module's own. One name of a tied weight is enough."""
        if isinstance(state, Mapping):
            saved = {self._first_names[key] for key in self._state_keys}
            unsaved = {name: self._read(name, scope) for name in self._weights if name not in saved}
            state = unsaved | {
                self._first_names.get(key, key): to_array(value, repr(key)) if torch.is_tensor(value) else value
                for key, value in state.items()
            }
        super().set_state_dict(state, scope)

    def _read(self, name: str, scope: Scope | None) -> np.ndarray:
        slot = self._weights[name]
        return scope[slot.name] if isinstance(scope, Scope) and slot.name in scope else slot.numpy()

    def copy_to(self, module: torch.nn.Module, scope: Scope | None = None) -> None:
        """Write the parameters and buffers into `module`, in its dtypes. A mismatch writes nothing.

        Weights that a program has trained are in the executor's scope; those trained eagerly are in the layer.

        >>> layer.copy_to(module, exe.scope)
        """
        if not isinstance(module, torch.nn.Module):
            raise InvalidTypeError(f"copy_to: expected a torch.nn.Module, got {type(module).__name__}")
        if not isinstance(scope, Scope | None):
            raise InvalidTypeError(f"copy_to: expected a Scope, such as exe.scope, got {type(scope).__name__}")
        if scope is not None and self._weights and not any(slot.name in scope for slot in self._weights.values()):
            raise InvalidValueError("copy_to: the scope has none of this layer's weights; run the startup program")
        if scope is None and any(map(has_copy_in_a_program, self._weights.values())):
            warn("copy_to: this writes the layer's eager weights; for those that a program trained, pass exe.scope")
        targets = _tensors_of(module)
        if problems := self._mismatches(targets):
            raise InvalidValueError(f"copy_to: the module does not match; {'; '.join(problems)}")
        with torch.no_grad():
            for name, target in targets.items():
                target.copy_(torch.from_numpy(self._read(self._first_names[name], scope)))

    def _mismatches(self, targets: Mapping[str, torch.Tensor]) -> list[str]:
        problems = [f"it lacks {name!r}" for name in self._first_names if name not in targets]
        for name, target in targets.items():
            if name not in self._first_names:
                problems.append(f"the layer lacks {name!r}")
            elif tuple(target.shape) != (shape := self._weights[self._first_names[name]].shape):
                problems.append(f"{name!r} is {format_shape(tuple(target.shape))}, not {format_shape(shape)}")
            elif target.is_meta:
                problems.append(f"{name!r} is on the meta device (to_empty gives it memory)")
        return problems[:8] + ["and more"] * (len(problems) > 8)
