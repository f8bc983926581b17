"""Threads, forks, signals, and trouble with the disk. Each scenario runs in a process of its own."""

import multiprocessing
import os
import signal
import stat
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import staticgraph as sg
from staticgraph.executor.native import target as targets
from staticgraph.executor.native.codegen import disk_cache, jit
from tests.support.subprocesses import finish, in_subprocess, start

SIZE = 1 << 19  # enough for a kernel to be shared between threads


def doubling(backend="native"):
    """A function that checks a run of `2 * x + 1` on an array full of its argument."""
    exe = sg.Executor(backend, threads=2)
    with sg.program_guard(program := sg.Program()):
        y = sg.data("x", [None]) * 2 + 1

    def run(value, size=SIZE):
        assert (exe.run(program, {"x": np.full(size, value, "float32")}, [y])[0] == 2 * value + 1).all()

    return run


def counting(backend):
    """A program that adds one to two parameters, one before and one after a loop of `trips` steps."""
    with sg.program_guard(program := sg.Program(), sg.Program()):
        first, last = (sg.create_parameter([SIZE], name=name, initializer=0) for name in ("first", "last"))
        sg.assign(first + 1, output=first)
        trips = sg.data("trips", [], "int64")
        (left,) = sg.while_loop(lambda left: left > 0, lambda left: [left - 1], [trips])
        sg.assign(last + 1 + left, output=last)
    exe = sg.Executor(backend, threads=2)
    exe.run(program.startup)
    return exe, program


def counts(scope):
    return {*np.unique(scope["first"]), *np.unique(scope["last"])}


def limit_file_sizes(size):
    import resource

    sys.dont_write_bytecode = True  # a .pyc that the limit cut short would break later imports
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


# Threads, forks and signals


def share_an_executor(backend):
    sys.setswitchinterval(1e-5)
    run, (exe, program) = doubling(backend), counting(backend)

    def work(number):
        for i in range(20):
            run(100 * number + i, SIZE if i % 2 else i)
            exe.run(program, {"trips": 3})

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert counts(exe.scope) == {60}


def build_at_once(backend):
    sys.setswitchinterval(1e-5)
    barrier, exe = threading.Barrier(3), sg.Executor(backend)

    def work(k):
        with sg.program_guard(program := sg.Program()), sg.name_scope(f"thread{k}"):
            x = y = sg.data("x", [], "float64")
            for _ in range(10):
                barrier.wait()
                y = y * k
            (gradient,) = sg.gradients(y, x)
        assert y.name.startswith(f"thread{k}/")
        return exe.run(program, {x: 1}, [gradient], sg.Scope())[0]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, [2, 3, 4])) == [2**10, 3**10, 4**10]


def run_in_a_pool(value):
    doubling()(value)
    return value


def fork_after_and_during_runs(backend):
    run, (exe, program), stop = doubling(backend), counting(backend), threading.Event()
    run(1)

    def keep_running():
        while not stop.is_set():
            exe.run(program, {"trips": 0})

    def child():
        run(2)
        run(3, size=5)
        exe.run(program, {"trips": 1})

    thread, context = threading.Thread(target=keep_running), multiprocessing.get_context("fork")
    thread.start()
    try:
        for _ in range(4):
            process = context.Process(target=child, daemon=True)
            process.start()
            process.join(30)
            assert process.exitcode == 0
    finally:
        stop.set()
    thread.join()
    run(4)
    for method in ("fork", "spawn") if backend == "native" else ():
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map(run_in_a_pool, [5, 6]) == [5, 6]


def interrupt(backend):
    exe, program = counting(backend)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    exe.run(program, {"trips": 1})
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        exe.run(program, {"trips": 2**62})
    assert counts(exe.scope) == {1}
    for delay in np.linspace(0.0001, 0.005, 30):  # wherever it lands, the step is whole or absent
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay)
            while True:
                exe.run(program, {"trips": 1})
        assert len(counts(exe.scope)) == 1
    (count,) = counts(exe.scope)
    with ThreadPoolExecutor(1) as pool:  # no lock was left held
        pool.submit(exe.run, program, {"trips": 1}).result()
    assert counts(exe.scope) == {count + 1}


def threads_forks_and_signals(backend):
    posix_scenarios = (fork_after_and_during_runs, interrupt) if os.name == "posix" else ()
    for scenario in (share_an_executor, build_at_once, *posix_scenarios):
        scenario(backend)


def test_threads_forks_and_signals(backend):
    in_subprocess(threads_forks_and_signals, backend)


def exit_while_running(trips):
    exe, program = counting("native")
    exe.run(program, {"trips": 1})

    def keep_running():
        while True:
            exe.run(program, {"trips": trips})

    threading.Thread(target=keep_running, daemon=True).start()
    time.sleep(0.05)


@pytest.mark.parametrize("trips", [0, 2**62], ids=["short runs", "one long run"])
def test_a_process_exits_while_its_threads_are_in_native_code(trips):
    in_subprocess(exit_while_running, trips)


# The compile cache


def count_compiles(trouble=None):
    compiled, compile_object = [], jit.compile_object
    jit.compile_object = lambda function: compiled.append(function) or compile_object(function)
    if trouble == "full":
        limit_file_sizes(100)
    elif trouble == "read-only":  # the superuser can write anywhere, but nobody can without creating a file
        sys.addaudithook(refuse_new_kernels)
    elif trouble == "another version":
        jit._compiler_version = lambda: "another"
    elif trouble == "another generator":
        jit._generator_version = lambda: "another"
    elif trouble == "another CPU":
        other = targets._target_named("host")._replace(
            cpu="x86-64" if targets.current_target().is_x86 else "cortex-a53"
        )
        targets._target_named = lambda name: other
    doubling()(1, size=5)
    print(len(compiled))


def refuse_new_kernels(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".kernel") and arguments[2] & os.O_CREAT:
        raise PermissionError(13, "Permission denied")


def compiles(folder, trouble=None):
    return int(in_subprocess(count_compiles, trouble, STATICGRAPH_CACHE_DIR=str(folder)))


@pytest.mark.slow
def test_a_cache_is_filled_by_two_processes_and_mends_itself(tmp_path):
    for process in [start(count_compiles, STATICGRAPH_CACHE_DIR=str(tmp_path)) for _ in range(2)]:
        finish(process)
    assert os.name != "posix" or stat.S_IMODE((tmp_path / "kernels").stat().st_mode) == 0o700
    assert compiles(tmp_path) == 0
    files = sorted((tmp_path / "kernels").iterdir(), key=lambda path: path.read_bytes()[32:])
    for cut, flipped, misnamed in (files[::2], files[1::2]):  # each kernel is there by its description and by its text
        misnamed.write_bytes(cut.read_bytes())
        cut.write_bytes(cut.read_bytes()[:-9])
        flipped.write_bytes(flipped.read_bytes()[:-9] + b"\xff" + flipped.read_bytes()[-8:])
    assert compiles(tmp_path) == 3
    assert compiles(tmp_path) == compiles(tmp_path, "another generator") == 0
    assert compiles(tmp_path, "another version") == compiles(tmp_path, "another CPU") == 3


@pytest.mark.parametrize("trouble", [pytest.param("full", marks=pytest.mark.posix), "read-only"])
def test_a_cache_that_cannot_be_written_only_costs_a_compile(tmp_path, trouble):
    (tmp_path / "kernels").mkdir(0o500 if trouble == "read-only" else 0o700)
    assert compiles(tmp_path, trouble) == 3
    assert not list((tmp_path / "kernels").iterdir())


@pytest.mark.posix
def test_a_cache_that_others_can_write_or_that_is_no_folder_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_CACHE_DIR", str(tmp_path))
    disk_cache.write("name", b"code")
    assert disk_cache.read("name") == b"code"
    (tmp_path / "kernels").chmod(0o777)
    assert disk_cache.read("name") is None
    monkeypatch.setenv("STATICGRAPH_CACHE_DIR", __file__)
    disk_cache.write("name", b"code")
    assert disk_cache.read("name") is None


def test_the_cache_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 20_000)
    for i in range(100):
        disk_cache.write(str(i), bytes(1000))
    assert 10 < len(list((tmp_path / "kernels").iterdir())) <= 25
    assert disk_cache.read("99") == bytes(1000)


# Checkpoints


def save_to_a_full_disk(path):
    exe, program = counting("numpy")
    sg.save(program, path, exe)
    exe.run(program, {"trips": 0})
    limit_file_sizes(SIZE)
    with pytest.raises(OSError, match="checkpoint"):
        sg.save(program, path, exe)
    assert list(Path(path).parent.iterdir()) == [Path(path)]
    sg.load(program, path, exe)
    assert counts(exe.scope) == {0}


@pytest.mark.posix
def test_a_save_to_a_full_disk_leaves_the_earlier_checkpoint(tmp_path):
    in_subprocess(save_to_a_full_disk, str(tmp_path / "checkpoint"))


def test_a_damaged_checkpoint_is_named_and_loads_nothing(backend, tmp_path):
    (exe, program), path = counting(backend), tmp_path / "checkpoint"
    sg.save(program, path, exe)
    exe.run(program, {"trips": 0})
    whole = path.read_bytes()
    for damaged in (whole[:-1], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]):
        path.write_bytes(damaged)
        with pytest.raises(sg.Error, match=path.name):
            sg.load(program, path, exe)
        assert_array_equal(exe.scope["last"], 1)
        assert_array_equal(exe.scope["first"], 1)
