"""Machine code kept on disk between processes. Any trouble with the folder only costs a compile."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import threading
from pathlib import Path

from staticgraph.executor.system import SYSTEM

MAX_BYTES = 256 << 20
_TRIMS_PER_FILL = 32  # each looks at every file
_DIGEST_BYTES = 32
_SUFFIX = ".kernel"


def _folder() -> Path | None:
    """The cache folder, unless someone else could write code into it."""
    try:
        chosen = os.environ.get("STATICGRAPH_CACHE_DIR")
        base = Path(chosen or SYSTEM.cache_folder() / "staticgraph")
        folder = base / "kernels"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return None
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
        return None
    return folder


def _seal(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def read(name: str) -> bytes | None:
    folder = _folder()
    if folder is None:
        return None
    try:
        content = (folder / (name + _SUFFIX)).read_bytes()
    except OSError:
        return None
    code = content[_DIGEST_BYTES:]
    return code if content[:_DIGEST_BYTES] == _seal(name, code) else None


def write(name: str, code: bytes) -> None:
    folder = _folder()
    if folder is None:
        return
    partial = folder / f"{name}.{os.getpid()}.{threading.get_ident()}{_SUFFIX}"
    seal = _seal(name, code)
    try:
        # The seal serves as a random number, so processes need no common count, and a short one rarely pays.
        if int.from_bytes(seal[:8]) % MAX_BYTES < _TRIMS_PER_FILL * len(code):
            _trim(folder)
        partial.write_bytes(seal + code)
        partial.replace(folder / (name + _SUFFIX))
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()


def _trim(folder: Path) -> None:
    """Remove the least recently used files once the folder outgrows its bound."""
    files = []
    for entry in os.scandir(folder):
        if entry.name.endswith(_SUFFIX):
            with contextlib.suppress(OSError):
                status = entry.stat()
                files.append((max(status.st_atime, status.st_mtime), status.st_size, entry.path))
    total = sum(size for _, size, _ in files)
    if total <= MAX_BYTES:
        return
    for _, size, path in sorted(files):
        with contextlib.suppress(OSError):
            os.unlink(path)
        total -= size
        if total <= MAX_BYTES * 3 // 4:
            return
