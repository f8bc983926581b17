import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.cli import main
from tests.viz.test_pictures import needs_dot


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    program, startup = sg.Program(), sg.Program()
    with sg.program_guard(program, startup):
        x, y = sg.data("x", ["batch", 6]), sg.data("y", ["batch"], "int64")
        logits = sg.nn.Linear(6, 4)(sg.tanh(x))
        logits.name = "logits"
        sg.optimizer.Adam().minimize(sg.cross_entropy(logits, y))
    exe = sg.Executor("numpy")
    exe.run(startup)
    (folder / "train.json").write_text(program.to_json())
    sg.save(program, folder / "checkpoint", exe)
    sg.save_inference_model(folder / "model.safetensors", [x], [logits], exe)
    sg.onnx.export(folder / "model.onnx", [x], [logits], exe)
    for name in ("wrong.json", "wrong.onnx"):
        (folder / name).write_text("not a model")
    np.savez(folder / "feed.npz", x=np.ones((5, 6)))
    return folder


@pytest.fixture
def run(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    return lambda command: (main(command.split()), *capsys.readouterr())


@pytest.mark.parametrize("file", ["train.json", "model.safetensors", "model.onnx"])
def test_each_command_on_each_file(run, file):
    code, out, err = run(f"show {file}")
    assert (code, err) == (0, "") and "x: f32[batch,6]" in out and "= tanh(x)" in out
    assert ("# model.onnx:0" if file == "model.onnx" else "# test_cli.py:") in out
    assert "2 parameters: 28 elements, 112 B" in out
    code, out, err = run(f"dot {file}")
    assert (code, err) == (0, "") and out.startswith("digraph") and "tanh" in out
    code, out, err = run(f"profile {file} --runs 2 --dim batch=5")
    assert (code, err) == (0, "") and "x [5, 6]" in out and "matmul" in out


@needs_dot
def test_pages(run, folder):
    assert run("html train.json -o page.html") == (0, "", "")
    page = (folder / "page.html").read_text("utf-8")
    assert page == run("html train.json")[1] and "linear_0.w_0@GRAD" in page and "Linear" in page
    assert "#0 " in run("html model.onnx --stage kernels")[1]
    assert run("profile model.safetensors --runs 1 --html heat.html")[0] == 0 and (folder / "heat.html").exists()


def test_a_checkpoint_shows_its_arrays(run):
    code, out, _ = run("show checkpoint")
    assert code == 0 and "checkpoint: checkpoint" in out and "float32[6, 4]" in out


def test_stages_and_outputs(run, folder):
    assert "@GRAD" in run("show train.json")[1] and "@GRAD" not in run("show train.json --stage forward")[1]
    assert "cross_entropy" not in run("dot train.json --scope linear_0 --stage forward")[1]
    assert "#0" in run("dot train.json --stage kernels --dim batch=5")[1]
    assert run("dot train.json --around logits --depth 1 -o out.dot") == (0, "", "")
    assert "not shown" in (folder / "out.dot").read_text("utf-8")
    code, out, _ = run("profile model.safetensors --runs 1 --feed feed.npz --by line --trace t.json --dot heat.dot")
    assert code == 0 and "x [5, 6]" in out and "test_cli.py:" in out
    assert json.loads((folder / "t.json").read_text("utf-8"))["traceEvents"]
    assert "of the time" in (folder / "heat.dot").read_text("utf-8")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("show missing.json", "missing.json"),
        ("show missing.onnx", "missing.onnx"),
        ("show wrong.json", "wrong.json"),
        ("dot wrong.onnx", "wrong.onnx"),
        ("show .", "not a regular file"),
        ("dot checkpoint", "no program"),
        ("dot train.json -o picture.bmp", "expected a .dot"),
        ("dot train.json --around logit", "did you mean 'logits'"),
        ("profile train.json --dim bach=3", "did you mean 'batch'"),
        ("profile train.json --dim batch=100000000000000", "does not fit in memory"),
        ("profile train.json --feed wrong.json", "numpy.savez"),
        ("profile train.json --feed missing.npz", "No such file"),
    ],
)
def test_errors_take_one_line(run, command, message):
    code, out, err = run(command)
    assert (code, out) == (1, "") and err.startswith("staticgraph: error: ") and err.count("\n") == 1
    assert message in err


def test_usage(run):
    for command in ("--help", "show --help", "dot --help", "profile --help"):
        code, out, _ = run(command)
        assert code == 0 and out.startswith("usage: staticgraph")
    for command in ("", "draw x", "dot train.json --stage late", "profile train.json --dim batch"):
        assert run(command)[0] == 2


def test_as_a_module(folder):
    command = [sys.executable, "-m", "staticgraph", "show", str(folder / "missing.json")]
    done = subprocess.run(command, cwd=Path(sg.__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.count("\n") == 1
