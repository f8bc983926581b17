"""Weights that only start a Scope wait in a file."""

import mmap
import pickle
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.executor.paging import MIN_PAGED_BYTES, paged_copies

pytestmark = pytest.mark.skipif(not hasattr(mmap, "MADV_DONTNEED"), reason="pages cannot be given back")

ARRAYS = [np.arange(6.0).reshape(2, 3).T, np.array(True), np.zeros((0, 2), "float32"), np.arange(5)[::-2]]


def resident_kilobytes(array):
    for entry in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        start, stop = (int(address, 16) for address in entry.split()[0].split("-"))
        if start <= array.ctypes.data < stop:
            return int(entry.split("Rss:")[1].split()[0])


@pytest.mark.parametrize("has_room", [True, False])
def test_copies_are_equal_and_read_only_with_or_without_a_file(has_room, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if has_room else tmp_path / "missing"))
    copies = paged_copies(lambda: ARRAYS, MIN_PAGED_BYTES)
    assert not list(tmp_path.iterdir()) and isinstance(copies[0].base, mmap.mmap) == has_room
    for copy, restored, array in zip(copies, pickle.loads(pickle.dumps(copies)), ARRAYS, strict=True):
        np.testing.assert_array_equal(copy, array, strict=True)
        np.testing.assert_array_equal(restored, array, strict=True)
        assert copy.flags.c_contiguous and not copy.flags.writeable


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")
def test_a_startup_program_leaves_them_out_of_memory_and_can_run_again():
    values = np.arange(1 << 19, dtype="float32")
    (paged,) = paged_copies(lambda: [values], MIN_PAGED_BYTES)
    weight = sg.Tensor(paged)
    weight.kind, weight.name, weight.stop_gradient = "parameter", "w", False
    main, startup, exe = sg.Program(), sg.Program(), sg.Executor()
    with sg.program_guard(main, startup):
        sg.optimizer.SGD(1.0).minimize((weight * sg.data("x", [])).sum())
    for _ in range(2):
        exe.run(startup)
        assert resident_kilobytes(paged) == 0
        exe.run(main, {"x": 1.0})
        np.testing.assert_array_equal(exe.scope["w"], values - 1)
