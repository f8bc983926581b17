"""The sanitizer catches faults that are planted in the back end, and says nothing otherwise."""

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.executor.native.codegen import jit
from staticgraph.executor.native.codegen.llvm import Function
from staticgraph.executor.native.graph import schedule, stretches
from staticgraph.executor.native.kernels.loop.kernel import LoopKernel
from staticgraph.executor.native.kernels.matmul.kernel import Matmul

X = np.arange(37 * 21, dtype="float32").reshape(37, 21) % 5
EXPECTED = np.cumsum(X @ X.T, 0) + (X @ X.T).T


@pytest.fixture(autouse=True)
def sanitized(monkeypatch):
    monkeypatch.setenv("STATICGRAPH_CHECK_MEMORY", "1")


def run(function, **options):
    program = sg.Program()
    with sg.program_guard(program):
        y = function(sg.data("x", X.shape))
    return sg.Executor(**options).run(program, {"x": X}, [y])[0]


def with_temporaries(x):
    return sg.cumsum(x @ x.T, 0) + (x @ x.T).T


def shift_argument(monkeypatch, kernel_type, position, offset):
    def calls(kernel, use, right=kernel_type.calls):
        (call,) = right(kernel, use)
        arguments = list(call.arguments)
        arguments[position] = arguments[position].moved(offset)
        return [call._replace(arguments=arguments)]

    monkeypatch.setattr(kernel_type, "calls", calls)


def test_a_sound_program_runs_as_usual():
    np.testing.assert_array_equal(run(with_temporaries, threads=2), EXPECTED)
    with pytest.raises(IndexError, match="index 104"):
        run(lambda x: x[x.max().astype("int64") + 100])


def test_a_kernel_with_as_many_arguments_as_can_be():
    def sliced(x):
        return [x[i] * x[i + 200] + x[i + 400] for i in range(170)]

    with sg.program_guard(program := sg.Program()):
        fetches = sliced(sg.data("x", [600, 4]))
    x = np.arange(2400, dtype="float32").reshape(600, 4)
    np.testing.assert_array_equal(sg.Executor().run(program, {"x": x}, fetches), sliced(x))


@pytest.mark.parametrize("shift", [4, -4])
@pytest.mark.parametrize("argument, fault", [(-2, "read outside"), (-1, "wrote outside")])
@pytest.mark.parametrize("function", [lambda x: x + 1, lambda x: x[::-1, ::-1] + 1], ids=["consecutive", "gathered"])
def test_an_access_one_element_outside_a_buffer(monkeypatch, function, argument, fault, shift):
    shift_argument(monkeypatch, LoopKernel, argument, shift)
    with pytest.raises(sg.Error, match=f"loop kernel.*add.*{fault}") as caught:
        run(function)
    assert caught.value.source.file == __file__


def test_a_tail_mask_with_a_lane_too_many(monkeypatch, tmp_path):
    """The fault is in the emitted code alone, so that code must not reach the caches."""
    right = Function.first_lanes
    monkeypatch.setattr(Function, "first_lanes", lambda fn, count, lanes: right(fn, count + 1, lanes))
    monkeypatch.setenv("STATICGRAPH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "_known", {})
    with pytest.raises(sg.Error, match=f"read outside.* of {X.nbytes}"):
        run(lambda x: x + 1)


def test_a_matmul_that_reads_past_its_operand(monkeypatch):
    shift_argument(monkeypatch, Matmul, 1, 4)
    with pytest.raises(sg.Error, match="matmul kernel.*read outside"):
        run(lambda x: x @ x.T)


def test_a_read_of_memory_that_no_kernel_wrote(monkeypatch):
    def without_the_first(region, right=schedule.place_buffers):
        right(region)
        del region.tasks[0]

    monkeypatch.setattr(schedule, "place_buffers", without_the_first)
    with pytest.raises(sg.Error, match="never written"):
        run(with_temporaries)


def test_a_result_that_overwrites_its_operand_too_early(monkeypatch):
    monkeypatch.setattr(schedule.Task, "may_overwrite", lambda task, old, new: True)
    with pytest.raises(sg.Error, match="another value has taken"):
        run(lambda x: sg.cumsum((y := x @ x.T) + y[::-1], 0))


def test_two_live_values_in_one_place(monkeypatch):
    right = stretches._Heap.take
    monkeypatch.setattr(stretches._Heap, "take", lambda heap, size: right(heap, size) * 0)
    with pytest.raises(sg.Error, match="another value has taken"):
        run(with_temporaries)
