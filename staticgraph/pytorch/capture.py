"""Running torch.export, with what it needs to trace ordinary training code."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from staticgraph.errors import Source, UnsupportedError
from staticgraph.pytorch import patches
from staticgraph.pytorch.custom_gradients import tracing_custom_gradients
from staticgraph.pytorch.shortcuts import without_unread_results


class Capture(NamedTuple):
    program: torch.export.ExportedProgram  # returns a flat tuple
    structure: pytree.TreeSpec  # how the module nests that
    paths: list[str]  # where each result stands in that nest
    reads_mode: bool  # whether a module that was training has code of its own that depends on that


def capture(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any, evaluating: bool
) -> Capture:
    """Trace the module in the modes that its parts are in, or with `evaluating` as if all were in eval mode."""
    forms: list[tuple[pytree.TreeSpec, list[str]]] = []
    readers: list[str] = []

    def flatten_results(module: Any, inputs: Any, results: Any) -> tuple[Any, ...]:
        leaves, structure = pytree.tree_flatten_with_path(results)
        forms.append((structure, [pytree.keystr(path) for path, _ in leaves]))
        traceable = torch.Tensor | torch.SymInt | torch.SymFloat | int | float | str
        return tuple(leaf if isinstance(leaf, traceable) else None for _, leaf in leaves)  # such as a key-value cache

    with (
        module.register_forward_hook(flatten_results),
        patches.watching_modes(readers, evaluating),
        patches.noting_source_lines(),
        patches.without_inference_kernels(),
        patches.without_looking_at_data(),
        patches.with_shape_rules(),
        patches.respelling(module),
        tracing_custom_gradients(),
        without_unread_results(module),
        torch.inference_mode(False),
        torch.enable_grad(),
        warnings.catch_warnings(),
        mock.patch("torch.export._trace.print", create=True),  # on a failure it would print the whole graph so far
    ):
        warnings.filterwarnings("ignore", ".*_flat_weights.* were assigned during export", UserWarning)
        warnings.filterwarnings("ignore", category=FutureWarning, module="copyreg")
        try:
            program = torch.export.export(module, *_distinct((tuple(args), kwargs)), dynamic_shapes=dynamic_shapes)
        except Exception as error:
            raise _export_error(error) from error
    return Capture(program, *forms[-1], bool(readers))


def _distinct(examples: Any) -> Any:
    """A tensor that is passed twice, as ids and labels often are, would be traced as one input."""
    seen = set()

    def distinct(tensor: torch.Tensor) -> torch.Tensor:
        is_repeat = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.detach().clone() if is_repeat else tensor

    return pytree.tree_map_only(torch.Tensor, distinct, examples)


def _export_error(error: Exception) -> UnsupportedError:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [Source(f"{frame.filename}:{frame.lineno}") for frame in frames if patches.is_users(frame.filename)]
    if any(frame.name == "pack_padded_sequence" for frame in frames):
        reason = (
            "a packed sequence has a shape that depends on data; pass the padded batch, or use sg.nn.LSTM's lengths"
        )
    elif isinstance(error, GuardOnDataDependentSymNode):
        reason = "Python branches on a tensor's value; write it with torch.where or torch.cond"
    else:
        reason = f"{type(error).__name__}: " + "\n".join(str(error).strip().splitlines()[:8])
    return UnsupportedError(f"from_torch: torch.export cannot trace the module: {reason}", lines[-1] if lines else None)
