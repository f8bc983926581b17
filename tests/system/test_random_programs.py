"""A quick run of the random programs in tools/fuzz, and proof that its parts can fail."""

import os
import re
import signal
import time
from collections import Counter

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.passes.optimize.strength import FASTER
from tools.fuzz import __main__ as command
from tools.fuzz import isolation
from tools.fuzz.compare import Mismatch, Settings, check
from tools.fuzz.generate import generate
from tools.fuzz.rounding import Reference
from tools.fuzz.script import Script
from tools.fuzz.shrink import shrink
from tools.fuzz.writer import Writer

pytestmark = pytest.mark.filterwarnings("ignore:.*double precision")


@pytest.mark.parametrize("seed", [*range(20), *(pytest.param(n, marks=pytest.mark.slow) for n in range(20, 100))])
def test_a_random_program_gives_the_same_results_every_way(seed):
    script = generate(seed)
    assert check(script.function(), script.settings)["native"] == 1


def test_a_run_goes_on_from_its_progress_file(tmp_path, monkeypatch, capsys):
    seeds = []

    class Checker(isolation.Isolated):
        def __call__(self, seed):
            seeds.append(seed)
            return isolation.Outcome(counts=Counter(native=1))

    monkeypatch.setattr(command, "Isolated", Checker)
    for count in ("2", "5"):
        assert not command.main(["--first", "10", "--count", count, "--progress", str(tmp_path / "run.json")])
    assert seeds == [10, 11, 12, 13, 14] and re.search(
        r"5 programs, 0 failures.*\n +5  native", capsys.readouterr().out
    )


def test_bits_that_depend_on_the_order_of_sizes_are_found(monkeypatch):
    run, calls = sg.Executor.run, Counter()

    def drifting(executor, *arguments, **options):
        calls[executor] += executor.backend == "native"
        return [y if calls[executor] < 2 else np.nextafter(y, 9) for y in run(executor, *arguments, **options)]

    def build(inputs):
        return [inputs.feed(0, (inputs.dim("n0"),), "float32", "normal") * 3]

    settings = Settings(runs=1, sizes=({"n0": 5}, {"n0": 2}))
    assert check(build, settings)["at several sizes"] == 1
    monkeypatch.setattr(sg.Executor, "run", drifting)
    with pytest.raises(Mismatch, match="sizes that came before"):
        check(build, settings)


def test_winograd_gets_its_documented_error_and_no_more(monkeypatch):
    def build(inputs):
        x, weight = (
            inputs.feed(i, shape, "float32", "normal") for i, shape in enumerate([(1, 16, 6, 9), (8, 16, 3, 3)])
        )
        return [sg.conv2d(x, weight, padding=1)]

    def too_large(executor, *arguments, run=sg.Executor.run, **options):
        (y,) = run(executor, *arguments, **options)
        return [y + np.float32(1e-5 * y.max()) * (executor.backend == "native")]

    assert check(build, Settings(splits_everything=True))["with winograd"] == 1
    monkeypatch.setattr(sg.Executor, "run", too_large)
    with pytest.raises(Mismatch, match="elements differ"):
        check(build, Settings(splits_everything=True))


def test_a_seed_gives_one_script():
    assert str(generate(5)) == str(generate(5)) != str(generate(6))


def reference_of(function, values):
    program, exe = sg.Program(), sg.Executor("numpy")
    with sg.program_guard(program):
        y = function(sg.data("x", [len(values)]))
    return Reference(lambda: exe.run(program, {"x": values}, [y]))


def test_only_an_element_that_cancels_gets_room():
    reference = reference_of(lambda x: (x * x + 0.3) - x * x, [0.7, 1000.7])
    (expected,) = reference.arrays
    assert reference.first_difference([expected + np.float32([0, 0.05])]) is None
    assert "at (0,)" in reference.first_difference([expected + np.float32([1e-5, 0])])[1]


def test_only_a_comparison_that_rounding_can_flip_may_differ():
    reference = reference_of(lambda x: x * 0.1 > np.float32(0.7) * np.float32(0.1), [0.7, 0.7001])
    assert reference.first_difference([np.array([True, True])]) is None
    assert reference.first_difference([np.array([False, False])]) is not None


@pytest.mark.parametrize("wrong", [[0.0, np.inf, np.nan], [-0.0, 3e38, np.nan], [-0.0, np.inf, 0], [np.nan] * 3])
def test_signed_zeros_infinities_and_nans_must_match(wrong):
    reference = reference_of(lambda x: x * 2, [-0.0, np.inf, np.nan])
    assert reference.first_difference([np.float32([-0.0, np.inf, np.nan])]) is None
    assert reference.first_difference([np.float32(wrong)]) is not None


def test_a_planted_bug_is_found_and_shrunk_to_a_script_that_shows_it(monkeypatch):
    def fails(script):
        try:
            check(script.function(), script.settings)
        except Mismatch:
            return True
        return False

    monkeypatch.setitem(FASTER, "tanh", lambda x: sg.sin(x))
    w = Writer(0)
    x = w.input((3, 4), "float32", "feed")
    for form in ["{} * 2", "sg.cos({})", "sg.tanh({})", "{}.T", "sg.cumsum({}, 0)", "{} + 1"]:
        x = w.let(form.format(x))
    script = Script((*w.declarations, *w.statements), (x,), Settings(threads=2))
    small = shrink(script, fails)
    assert len(small.statements) <= 3
    with pytest.raises(Mismatch, match="native"):
        exec(str(small), {})


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.posix
def test_a_crash_or_a_hang_is_reported_and_the_run_goes_on(monkeypatch):
    jobs = {"crash": lambda: os.kill(os.getpid(), signal.SIGKILL), "hang": lambda: time.sleep(60), "": lambda: None}
    monkeypatch.setattr(isolation, "_outcome", lambda job: jobs[job]() or isolation.Outcome())
    run = isolation.Isolated(timeout=60)
    for job in jobs:
        run.timeout = 0.1 if job == "hang" else 60
        assert run(job).kind == job
    run.close()
