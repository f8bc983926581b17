"""Work that torch.export does and the importer has no use for, left out for the length of a trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental import proxy_tensor

_recompile = torch.fx.GraphModule.recompile


def _recompile_when_called(module: torch.fx.GraphModule) -> None:
    def forward(self: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        _recompile(self)
        return self.forward(*args, **kwargs)

    type(module).forward = forward  # each has a class of its own


@contextlib.contextmanager
def without_unread_results(module: torch.nn.Module) -> Iterator[None]:
    """Each node's summary of its tensor, and the Python source that every pass makes of the finished graph."""
    with contextlib.ExitStack() as stack:

        def returned(*_: Any) -> None:
            stack.enter_context(mock.patch.object(torch.fx.GraphModule, "recompile", _recompile_when_called))

        stack.enter_context(mock.patch.object(proxy_tensor, "_extract_tensor_metadata", lambda *_: None))
        stack.enter_context(module.register_forward_hook(returned))
        yield
