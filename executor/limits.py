"""How much memory one run may ask for."""

from __future__ import annotations

import os

from staticgraph.errors import InvalidValueError, OutOfMemoryError
from staticgraph.ir.graph import Origin

MAX_THREADS = 256


def positive_setting(name: str) -> int | None:
    """The whole number in an environment variable, or None if it is not set."""
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise InvalidValueError(f"{name}: expected a positive whole number, got {text!r}")
    return int(text) if text else None


def max_bytes() -> int:
    """STATICGRAPH_MAX_BYTES, or the machine's physical memory."""
    chosen = positive_setting("STATICGRAPH_MAX_BYTES")
    if chosen is not None:
        return chosen
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 1 << 40


def out_of_memory(size: int, origin: Origin | None, total: int | None = None) -> OutOfMemoryError:
    """The error for a run whose largest value has `size` bytes."""
    whole = "" if total in (None, size) else f", and the whole run {total}"
    return OutOfMemoryError(
        f"{origin.op_type if origin else 'run'}: its result needs {size} bytes{whole}, which is more than is available "
        f"(a run may use up to {max_bytes()}; see STATICGRAPH_MAX_BYTES)",
        origin.source if origin else None,
    )
