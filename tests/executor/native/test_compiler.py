"""Compiling on several threads."""

import threading

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.executor.native.codegen import compiler, jit
from staticgraph.executor.native.codegen.llvm import F32, PTR, VOID, Function
from staticgraph.executor.native.codegen.maths import POINTWISE
from staticgraph.executor.native.target import current_target


def object_file(op):
    fn = Function(current_target(), VOID, [PTR])
    fn.store(POINTWISE[op].emit(fn.load(F32.times(8), fn.parameters[0])), fn.parameters[0])
    return compiler.compile_object(fn)


def test_threads_give_the_same_object_files():
    assert compiler.unlocked_emitter() is not None, "llvmlite has changed, so threads take turns"
    ops = ["exp", "log", "tanh", "sqrt"]
    assert compiler.map_on_threads(object_file, ops * 2, 4) == [object_file(op) for op in ops] * 2


def test_a_step_compiles_all_its_kernels_together(monkeypatch):
    batches, images = [], jit._images
    monkeypatch.setattr(jit, "_known", {})
    monkeypatch.setattr(jit, "_images", lambda codes, threads: batches.append(codes) or images(codes, threads))
    with sg.program_guard(main := sg.Program()):
        x = sg.data("x", [37, 53])
        y = sg.softmax(x @ x.T)
    sg.Executor(threads=1).plan_info(main, {x: np.ones((37, 53))}, [y])
    assert {"generate_loop", "generate_microkernel", "generate_transpose"} <= {c.generate.__name__ for c in batches[0]}


def test_an_error_reaches_the_caller_and_no_thread_is_left():
    before = threading.active_count()
    with pytest.raises(KeyError, match="no such op"):
        compiler.map_on_threads(object_file, ["sqrt", "no such op", "sqrt", "sqrt"], 3)
    assert threading.active_count() == before


def test_the_caller_does_it_all_if_no_thread_starts(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert compiler.map_on_threads(abs, [-1, -2, 3], 3) == [1, 2, 3]
