"""PyTorch modules as layers. See docs/from-pytorch.md.

`capture` has torch.export trace the module. `translate` turns that graph into pure `steps`, resolving views and
in-place writes (`aliases`) and decomposing the ops that have no entry in `converters`. `modes` merges the steps of
train and eval mode, and `layer` replays them in our ops at each call.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from staticgraph.errors import MissingDependencyError
from staticgraph.ir.collector import import_large

if TYPE_CHECKING:
    import torch

    from staticgraph.pytorch.layer import TorchLayer

__all__ = ["from_torch"]


def from_torch(
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> TorchLayer:
    """A layer that computes what a PyTorch module does, with its own copy of the weights.

    The arguments are those of `torch.export.export`. All that is unsupported is listed in one error.

    >>> layer = sg.from_torch(module, (example_x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    >>> loss = sg.cross_entropy(layer(x), y)
    """
    try:
        importlib.import_module("torch")
    except ImportError as error:
        raise MissingDependencyError(
            "from_torch: needs the torch package; install it with: pip install 'staticgraph[torch]'"
        ) from error
    import_large("torch.export._trace", "staticgraph.pytorch.importer")
    from staticgraph.pytorch.importer import import_module

    return import_module(module, args, kwargs, dynamic_shapes)
