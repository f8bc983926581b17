"""Containers' limits, other systems' calls, and checkouts and consoles as Windows has them."""

import ctypes
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.executor import backend, limits
from staticgraph.executor.system import SYSTEM, Linux, MacOS

ROOT = Path(__file__).parents[2]
VERSION_2 = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
VERSION_1 = """\
31 25 0:27 /docker/1f /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset
32 25 0:28 /docker/1f /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct
33 25 0:29 /docker/1f /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory"""
GROUPS_1 = "5:cpuset:/docker/1f\n4:cpu,cpuacct:/docker/1f\n3:memory:/docker/1f\n0::/"


def linux(root, monkeypatch, groups="", mounts="", files=(), cpus=range(8)):
    """Four cores of two threads each, with these files under /sys/fs/cgroup."""
    contents = {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}
    contents |= {f"sys/fs/cgroup/{name}": text for name, text in dict(files).items()}
    for cpu in range(8):
        contents[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 4},{cpu % 4 + 4}"
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cpus), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 1000, "SC_PAGE_SIZE": 4096}.get, raising=False)
    return Linux(root)


def version_1(quota, memory):
    cpu = {"cpu,cpuacct/cpu.cfs_quota_us": quota, "cpu,cpuacct/cpu.cfs_period_us": "100000"}
    return GROUPS_1, VERSION_1, cpu | {"memory/memory.limit_in_bytes": memory}


CONTAINERS = {
    "none": ("", "", {}, 4, 4096000),
    "no limits": ("0::/", VERSION_2, {"cpu.max": "max 100000", "memory.max": "max"}, 4, 4096000),
    "docker": ("0::/", VERSION_2, {"cpu.max": "150000 100000", "memory.max": "5000"}, 2, 5000),
    "under one processor": ("0::/", VERSION_2, {"cpu.max": "20000 100000"}, 1, 4096000),
    "more than there is": ("0::/", VERSION_2, {"cpu.max": "900000 100000", "memory.max": "9999999"}, 4, 4096000),
    "limits on a parent": (
        "0::/pods/a/b", VERSION_2,
        {"pods/a/cpu.max": "100000 50000", "pods/a/b/cpu.max": "300000 100000", "pods/memory.max": "7000",
         "pods/a/b/memory.max": "max", "pods/c/memory.max": "1"},
        2, 7000,
    ),
    "version 1": (*version_1("300000", "6000"), 3, 6000),
    "version 1, no limits": (*version_1("-1", "9223372036854771712"), 4, 4096000),
    "damaged": ("0::/\nnonsense", VERSION_2 + "\n1 2", {"cpu.max": "5 0", "memory.max": "much"}, 4, 4096000),
}  # fmt: skip


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_containers_limits_are_followed(name, tmp_path, monkeypatch):
    *container, cores, memory = CONTAINERS[name]
    monkeypatch.setattr(limits, "SYSTEM", linux(tmp_path, monkeypatch, *container))
    for setting in ("STATICGRAPH_NUM_THREADS", "STATICGRAPH_MAX_BYTES"):
        monkeypatch.delenv(setting, raising=False)
    assert (sg.Executor().threads, limits.max_bytes()) == (cores, memory)


@pytest.mark.parametrize(("cpus", "cores"), [([0, 4], 1), ([0, 1], 2), ([1, 5, 6], 2), ([8, 9], 2)])
def test_the_threads_of_a_core_count_once(cpus, cores, tmp_path, monkeypatch):
    assert linux(tmp_path, monkeypatch, cpus=cpus).cores() == cores


@pytest.mark.parametrize("known", [{b"hw.perflevel0.physicalcpu": 6, b"hw.physicalcpu": 10}, {b"hw.physicalcpu": 6}])
def test_a_mac_uses_its_performance_cores(known):
    size_t, pointer = ctypes.c_size_t, ctypes.POINTER

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, pointer(ctypes.c_int32), pointer(size_t), ctypes.c_void_p, size_t)
    def sysctlbyname(name, value, size, new, new_size):
        value[0] = known.get(name, 99)
        return 0 if name in known and size[0] == 4 and not new else -1

    mac = MacOS()
    mac.library = SimpleNamespace(sysctlbyname=sysctlbyname)
    assert mac.cores() == 6


def test_this_system_answers():
    assert 1 <= SYSTEM.cores() <= os.cpu_count() and 2**26 < SYSTEM.memory_bytes() < 2**50


def test_an_unknown_processor_gets_the_numpy_back_end_and_one_warning(monkeypatch, request):
    monkeypatch.setattr("llvmlite.binding.get_process_triple", lambda: "riscv64-unknown-linux-gnu")
    backend.runnable.cache_clear()
    request.addfinalizer(backend.runnable.cache_clear)
    with sg.program_guard(program := sg.Program()):
        y = sg.data("x", []) + 2
    with pytest.warns(UserWarning, match="'riscv64'.*NumPy back end") as caught:
        first = sg.Executor()
        second = sg.Executor("native")
    assert len(caught) == 1 and caught[0].filename == __file__
    assert first.backend == second.backend == "numpy" and first.run(program, {"x": 1}, [y]) == [3]


def test_the_native_clock_runs_between_pythons():
    with sg.program_guard(program := sg.Program()):
        y = sg.sin(sg.data("x", [1 << 18]))
    exe, feed = sg.Executor(threads=1), {"x": np.ones(1 << 18, "float32")}
    with exe.prepare(program, feed, [y], None)[2].runner.timing() as timing:
        before = time.clock_gettime(SYSTEM.clock().arguments[0]) if os.name == "posix" else time.perf_counter()
        started = time.perf_counter()
        exe.run(program, feed, [y])
        elapsed = time.perf_counter() - started
    ((_, _, start, end),) = timing.events
    assert 0 < end - start < elapsed and abs(start - before) < elapsed + 60


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_checkout_without_links_works(tmp_path):
    left_out = shutil.ignore_patterns("executor", "passes", "*.pyc.*")  # the last are another worker's, half written
    shutil.copytree(ROOT / "staticgraph", tmp_path / "staticgraph", ignore=left_out)
    for name in ("executor", "passes"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=left_out)
        (tmp_path / "staticgraph" / name).write_text(f"../{name}")
    script = "import staticgraph as sg; y = sg.data('x', []) + 2;"
    script += "print(sg.executor.__file__, *sg.Executor().run(None, {'x': 1}, y))"
    assert python("-c", script, cwd=tmp_path).decode().strip() == f"{tmp_path / 'executor' / '__init__.py'} 3.0"


def test_the_command_writes_utf8_whatever_the_console(tmp_path):
    with sg.program_guard(program := sg.Program()):
        sg.tanh(sg.data("größe_θ", [2]))
    (path := tmp_path / "program.json").write_text(program.to_json(), "utf-8")
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert "größe_θ" in python("-m", "staticgraph", "dot", path, cwd=ROOT, env=environment).decode("utf-8")
