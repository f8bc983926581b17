"""Code for other processors and systems, as far as this machine can check it."""

import functools
import re

import llvmlite.binding as llvm
import numpy as np
import pytest

import staticgraph as sg
from staticgraph.executor.native import target as targets
from staticgraph.executor.native.codegen import compiler, jit
from staticgraph.executor.native.kernels.matmul.microkernel import (
    ALONG_ROWS,
    ALONG_TERMS,
    UNROLLED_TERMS,
    generate_microkernel,
)
from staticgraph.executor.native.kernels.matmul.shapes import tallest_tile
from staticgraph.executor.native.target import AARCH64, current_target
from staticgraph.executor.system import SYSTEM, Linking, address_of
from tests.executor.native.test_native_backend import train
from tests.support.evaluating import evaluate
from tests.support.subprocesses import in_subprocess


@pytest.fixture
def assembly_of(monkeypatch):
    monkeypatch.setattr(compiler, "_emit_object", llvm.TargetMachine.emit_assembly)
    monkeypatch.setattr(SYSTEM, "linking", Linking())
    return jit.compile_object


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-darwin"])
@pytest.mark.parametrize(("vectors", "itemsize"), [(2, 4), (3, 8), (4, 4), (5, 4)])
def test_the_microkernel_fits_neons_registers(triple, vectors, itemsize, assembly_of):
    target = AARCH64._replace(triple=triple)
    rows = tallest_tile(target, vectors)
    assembly = assembly_of(generate_microkernel(target, itemsize, rows, vectors, True, False))
    (loop,) = [block for block in re.split(r"LBB\d+_\d+", assembly) if "fmla" in block]
    assert loop.count("fmla") == rows * vectors >= 24 and not re.search(r"\[(sp|x29)\b|\bmov(\.16b)?\s+v", loop)


@pytest.mark.parametrize("a_order", [ALONG_TERMS, ALONG_ROWS])
@pytest.mark.parametrize(("cpu", "size", "vectors"), [("haswell", 32, 3), ("haswell", 32, 2), ("znver4", 64, 4)])
def test_the_unrolled_microkernel_fits_x86s_registers(cpu, size, vectors, a_order, assembly_of):
    target = targets.Target("x86_64-unknown-linux-gnu", cpu, "", size, size // 2, True)
    rows = tallest_tile(target, vectors)
    assembly = assembly_of(generate_microkernel(target, 4, rows, vectors, False, False, a_order=a_order))
    (loop,) = [block for block in re.split(r"LBB\d+_\d+", assembly) if "vfmadd" in block]
    assert loop.count("vfmadd") == UNROLLED_TERMS * rows * vectors and "%rsp" not in loop


@pytest.mark.parametrize("extensions", [["lse"], ["lse", "sve"]])
def test_arm_code_has_sve_only_if_the_system_reports_it(extensions, assembly_of, monkeypatch):
    """Whatever the processor's model could do."""
    monkeypatch.setattr(llvm, "get_process_triple", lambda: AARCH64.triple)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "neoverse-v1")
    monkeypatch.setattr(SYSTEM, "arm_features", lambda: extensions)
    assembly = assembly_of(generate_microkernel(targets._target_named.__wrapped__("host"), 4, 2, 2, True, True))
    assert bool(re.search(r"\bz\d+\.s", assembly)) == ("sve" in extensions)


def test_every_kind_of_kernel_runs():
    """Few and small enough for an emulator: ragged ends, gathers, a sort, the C library's maths and a loop."""
    rng = np.random.default_rng(0)
    a, b, ids = rng.standard_normal((13, 19), "float32"), rng.standard_normal((19, 7), "float32"), np.array([3, -1, 3])

    def build(a, b, ids):
        product = a @ b
        halved = sg.scan(lambda carry, row: (carry / 2 + row, ()), product[0], product)[0]
        return [sg.softmax(product), sg.sin(a * 2.0**40), a.T[:, ids], sg.sort(b, 0), ids // 2, halved, a.mT @ a]

    for got, expected in zip(*(evaluate(backend, build, a, b, ids) for backend in ("native", "numpy"))):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


class MachOCode:
    """Linked by JITLink, as on a Mac. An engine that is made for macOS starts only there, and adds the underscores."""

    loaded = []

    def __init__(self, image, engine):
        assert image.startswith(b"\xcf\xfa\xed\xfe")
        builder = llvm.JITLibraryBuilder().add_object_img(image).export_symbol("_entry")
        for name in ("sin", "cos", "memcpy", "memset", "bzero"):
            builder.import_symbol(f"_{name}", address_of(SYSTEM.library, name))
        self.library = builder.link(engine.jit, f"kernel{len(self.loaded)}")
        self.address = self.library["_entry"]
        self.loaded.append(self)


def train_in_mach_o():
    host = current_target()
    apple = host._replace(triple="x86_64-apple-darwin23.0.0" if host.is_x86 else "arm64-apple-darwin23.0.0")
    targets._target_named = lambda name: apple
    jit._link = functools.partial(MachOCode, engine=jit._Engine())
    np.testing.assert_allclose(train("mlp", threads=2)[0], train("mlp", backend="numpy")[0], rtol=1e-9)
    np.testing.assert_allclose(evaluate("native", sg.sin, 1e300), np.sin(1e300), rtol=1e-15)  # a call out of the object
    assert len(MachOCode.loaded) > 10


@pytest.mark.linux
def test_mach_o_objects_link_and_run():
    in_subprocess(train_in_mach_o)
