"""Between PyTorch's tensors and dtypes and ours. A dtype that we lack is widened."""

from __future__ import annotations

import numpy as np
import torch

from staticgraph.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from staticgraph.ir.dtypes import as_dtype

_WIDENED = {
    torch.float16: torch.float32, torch.bfloat16: torch.float32,
    torch.uint8: torch.int32, torch.int8: torch.int32, torch.int16: torch.int32,
}  # fmt: skip


def widened(dtype: torch.dtype) -> np.dtype:
    try:
        return as_dtype(str(_WIDENED.get(dtype, dtype)).removeprefix("torch."))
    except InvalidTypeError:
        raise UnsupportedError(f"the dtype {dtype}") from None


def narrow_range(dtype: torch.dtype) -> range | None:
    """The values of an integer dtype that we widen."""
    if dtype in _WIDENED and not dtype.is_floating_point:
        return range(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)
    return None


def as_array(tensor: torch.Tensor, what: str) -> np.ndarray:
    """Its values, which may be in the tensor's own memory."""
    if tensor.is_meta or tensor.layout != torch.strided:
        got = "on the meta device" if tensor.is_meta else f"of layout {tensor.layout}"
        raise InvalidValueError(f"from_torch: expected a dense tensor with values for {what}, got one {got}")
    try:
        widened(tensor.dtype)
    except UnsupportedError as error:
        raise UnsupportedError(f"from_torch: {what} has {error.message}, which is not supported") from None
    return tensor.detach().to(_WIDENED.get(tensor.dtype, tensor.dtype)).numpy(force=True)


def to_array(tensor: torch.Tensor, what: str) -> np.ndarray:
    """A read-only copy in C order."""
    array = np.array(as_array(tensor, what), order="C")
    array.flags.writeable = False
    return array
