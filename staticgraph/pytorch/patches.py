"""Changes to PyTorch that last for one trace, where torch.export would refuse ordinary training code or lose a fact."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from staticgraph.errors import warn

# All that these do with `self.training` is to pass it to an op whose converter follows our train mode.
_PASS_THE_MODE_ON = (
    "Module.", "Dropout", "_BatchNorm.", "RNN.", "LSTM.", "GRU.", "MultiheadAttention.", "Transformer",
)  # fmt: skip
_LIBRARY_FOLDERS = (torch.__path__[0], os.path.dirname(os.path.dirname(__file__)) + os.sep)


@contextlib.contextmanager
def watching_modes(readers: list[str], evaluating: bool) -> Iterator[None]:
    """Note the functions that branch on a true `self.training`. With `evaluating`, all find it false."""

    def read(module: torch.nn.Module) -> bool:
        frame, is_training = sys._getframe(1), vars(module)["training"]
        package, function = frame.f_globals.get("__name__", ""), frame.f_code.co_qualname
        if package.startswith(("torch.export.", "torch._", "torch.fx.")):
            return is_training
        if is_training and not (package.startswith("torch.nn.modules.") and function.startswith(_PASS_THE_MODE_ON)):
            readers.append(function)
        return is_training and not evaluating

    def write(module: torch.nn.Module, is_training: bool) -> None:
        vars(module)["training"] = is_training

    with mock.patch.object(torch.nn.Module, "training", property(read, write), create=True):
        yield


def is_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARY_FOLDERS) and filename != contextlib.__file__


class _InnermostLine:
    """Stands in for the stack that the tracer captures at each op: the module's innermost own line, and no more."""

    @classmethod
    def extract(cls) -> _InnermostLine:
        return cls()

    def summary(self) -> traceback.StackSummary:
        # From the inside out. No frame is kept: that would keep tensors alive, and change what the tracer sees.
        own, forward = None, None
        for frame, line in traceback.walk_stack(sys._getframe()):
            code = frame.f_code
            if own is None and is_users(code.co_filename):
                own = (code.co_filename, line, code.co_name, "")
            if code.co_name == "forward":
                if own is not None:
                    return traceback.StackSummary.from_list([own])
                forward = forward or (code.co_filename, line, code.co_name, "")
        return traceback.StackSummary.from_list([forward] if forward else [])


@contextlib.contextmanager
def noting_source_lines() -> Iterator[None]:
    """Export would keep only functions named `forward`, and spend a fifth of its time reading their source."""
    with (
        mock.patch.object(torch.fx.proxy, "CapturedTraceback", _InnermostLine),
        mock.patch.object(torch.fx.proxy.TracerBase, "_filter_traceback_frames", lambda tracer, stack: stack),
    ):
        yield


@contextlib.contextmanager
def without_looking_at_data() -> Iterator[None]:
    """Two places where torch.nn and torch.distributions branch on values, though no result depends on it."""
    with (
        mock.patch.object(torch.nn.modules.transformer, "_detect_is_causal_mask", lambda mask, hint, size: bool(hint)),
        mock.patch.object(torch.distributions.Distribution, "_validate_args", False),
    ):
        yield


@contextlib.contextmanager
def _inference_mode_as_no_grad() -> Iterator[None]:
    """Export records `no_grad`, and would let gradients through `inference_mode`."""
    entered: list[Any] = []

    def enter(mode: Any) -> None:
        entered.append(torch.no_grad() if mode.mode else contextlib.nullcontext())
        entered[-1].__enter__()

    with mock.patch.multiple(torch.inference_mode, __enter__=enter, __exit__=lambda _, *e: entered.pop().__exit__(*e)):
        yield


@contextlib.contextmanager
def without_inference_kernels() -> Iterator[None]:
    """A frozen transformer layer in eval mode would become one op that has no gradient and no decomposition."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _recurrent_results(x: Any, state: Any, weights: Any, *options: Any) -> tuple[Any, ...]:
    *_, bidirectional, _ = options
    states = state if isinstance(state, list | tuple) else [state]
    total = sum(tensor.sum() for tensor in (x, *states, *weights))  # so that `requires_grad` carries on
    outputs = x.new_zeros(*x.shape[:2], states[0].shape[-1] * (1 + bidirectional))
    return tuple(tensor + total for tensor in (outputs, *states))


def _ctc_result(
    log_probs: Any, targets: Any, frames: Any, lengths: Any, blank: int = 0, reduction: int = 1, *_: Any
) -> Any:
    return log_probs.sum() if reduction else log_probs.sum((0, -1))


def _max_pool1d_result(
    x: Any, size: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil_mode: bool = False
) -> Any:
    rows = torch.max_pool2d(
        x.unsqueeze(-2), [1, *size], [1, *(stride or size)], [0, *padding], [1, *dilation], ceil_mode
    )
    return rows.squeeze(-2)


def _batch_norm_result(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    given = [tensor for tensor in (weight, bias, mean, variance) if tensor is not None]
    for tensor in given:
        torch._check(tensor.numel() == x.shape[1], lambda: f"batch_norm: its weights do not fit {x.shape[1]} channels")
    trained = [tensor for tensor in given if tensor.requires_grad]
    return x + trained[0].sum() if trained and not x.requires_grad else x.clone()  # so that `requires_grad` carries on


@contextlib.contextmanager
def with_shape_rules() -> Iterator[None]:
    """For ops whose own way to find their shapes fixes the length, as unrolling an LSTM does, reads data or is slow."""
    aten, keys = torch.ops.aten, torch._C.DispatchKey
    rules = {
        **dict.fromkeys(
            [aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input], _recurrent_results
        ),
        **dict.fromkeys([aten.ctc_loss.Tensor, aten.ctc_loss.IntList], _ctc_result),
        aten.batch_norm.default: _batch_norm_result,
        aten.max_pool1d.default: _max_pool1d_result,
    }
    with contextlib.ExitStack() as stack:
        for op, rule in rules.items():
            op._dispatch_cache.clear()
            stack.callback(op._dispatch_cache.clear)
            kernels = dict.fromkeys([keys.CompositeImplicitAutograd, keys.Autograd], rule)
            stack.enter_context(mock.patch.dict(op.py_kernels, kernels))
        yield


def warn_of_hooks() -> None:
    warn("from_torch: hooks on gradients are not carried over; a torch.autograd.Function is")


_GLOBAL_POOLS = {
    F.max_pool1d: (1, F.adaptive_max_pool1d), F.max_pool2d: (2, F.adaptive_max_pool2d),
    F.avg_pool1d: (1, F.adaptive_avg_pool1d), F.avg_pool2d: (2, F.adaptive_avg_pool2d),
}  # fmt: skip


def _spans_dynamic_axes(rank: int, x: Any, kernel_size: Any, stride: Any = None, *more: Any, **options: Any) -> bool:
    """Whether a pool is one like `max_pool1d(x, x.size(2))`, whose window would fix the length."""
    window = list(kernel_size) if isinstance(kernel_size, list | tuple) else [kernel_size] * rank
    is_plain = not (more or options.get("padding") or options.get("divisor_override"))
    is_whole = all(statically_known_true(size == length) for size, length in zip(window, x.shape[-rank:]))
    return is_plain and is_whole and any(isinstance(size, torch.SymInt) for size in window)


class _Respelling(TorchFunctionMode):
    """Calls that would go round the tracer or fix a size, in a spelling that does not."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == torch.Tensor.data.__get__:
            return args[0].detach()
        if function == torch.Tensor.data.__set__:
            args[0].detach().copy_(args[1])
            return None
        if function in _GLOBAL_POOLS and args:
            rank, adaptive_pool = _GLOBAL_POOLS[function]
            if _spans_dynamic_axes(rank, *args, **(kwargs or {})):
                return adaptive_pool(args[0], 1)
        if function is torch.Tensor.register_hook:
            warn_of_hooks()
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def respelling(module: torch.nn.Module) -> Iterator[None]:
    """Only within the module's call, since export itself uses `.data` and `inference_mode` too."""
    active = contextlib.ExitStack()

    def enter(*_: Any) -> None:
        active.enter_context(_Respelling())
        active.enter_context(_inference_mode_as_no_grad())

    with (
        module.register_forward_pre_hook(enter, prepend=True),
        module.register_forward_hook(lambda *_: active.close(), always_call=True),
    ):
        yield
