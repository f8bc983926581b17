"""What a type checker makes of users' scripts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import staticgraph as sg
from tests.system.test_docs import script_of

ROOT = Path(__file__).parents[2]
CONFIGURATION = """
[mypy]
follow_imports = silent
ignore_missing_imports = True
check_untyped_defs = True
implicit_reexport = False
[mypy-jax.*,llvmlite.*,matplotlib.*,onnx.*,scipy.*,sklearn.*,torch.*,transformers.*,huggingface_hub.*]
follow_imports = skip
"""
# A line that ends in a comment holds a mistake, and the comment is mypy's code for it.
SCRIPT = """
import numpy as np
import staticgraph as sg

main, startup = sg.Program(), sg.Program()
with sg.program_guard(main, startup):
    x = sg.data("x", ["batch", None, 3])
    x = sg.nn.Linear(3, 4)(2 * x - np.ones(3))
    loss = sg.tanh(x[:, 0]).sum(-1, keepdims=True).mean()
    (slope,) = sg.gradients(loss, x)
    step = sg.optimizer.Adam(learning_rate=0.1).minimize(loss + (slope**2).max())
exe = sg.Executor()
(result,) = exe.run(main, {"x": np.ones((2, 5, 3))}, [loss], updates=[step])
print(loss.name, float(sg.to_tensor(1.0) + 1), result.shape, main.to_dot(depth=1))

sg.tanhh(x)  # attr-defined
sg.tanh("x")  # arg-type
sg.optimizer.Adam(lr=0.1)  # call-arg
sg.nn.Conv2d(1, 1, 3)  # attr-defined
sg.nn.Linear(3)  # call-arg
sg.nn.Linear(3, 4)()  # call-arg
sg.nn.Linear(3, 4)(x).shap  # attr-defined
sg.nn.Sequential()(x).shap  # attr-defined
(x + 1).shap  # attr-defined
(1 - x > 0).shap  # attr-defined
slope.shap  # attr-defined
x.sum(dim=0)  # call-arg
x.swapaxes(0)  # call-arg
sg.matmul(x)  # call-arg
sg.save(main)  # call-overload
sg.randn(3)  # attr-defined
sg.nn.Module  # attr-defined
x.view(-1)  # attr-defined
sg.nn.ReLU().cuda()  # attr-defined
exe.close()  # attr-defined
step.update  # attr-defined
exe.run(main, fetches=[loss])  # call-arg
main.to_dot(dpeth=1)  # call-arg
"""


def every_public_name():
    """A script that reads each name, and fails if a checker takes it for `Any`."""
    names = [f"sg.{name}" for name in sg.__all__]
    names += [f"sg.{package}.{name}" for package in ("nn", "optimizer") for name in getattr(sg, package).__all__]
    return "import staticgraph as sg\n" + "".join(f"{name}.planted  # attr-defined\n" for name in names)


@pytest.mark.slow
def test_mypy_finds_the_planted_mistakes_and_nothing_else(tmp_path):
    scripts = {"script.py": SCRIPT, "names.py": every_public_name(), "readme.py": script_of(ROOT / "README.md")}
    scripts |= {path.name: path.read_text(encoding="utf-8") for path in ROOT.glob("examples/*.py")}
    for name, text in {**scripts, "mypy.ini": CONFIGURATION}.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    environment = {**os.environ, "MYPYPATH": str(ROOT), "PYTHONPATH": ""}
    command = [sys.executable, "-m", "mypy", *scripts]
    report = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    errors = [line for line in report.splitlines() if ": error: " in line]
    found = {(line.partition(": error: ")[0], line.rpartition("[")[2][:-1]) for line in errors}
    planted = {
        (f"{name}:{number}", line.partition("  # ")[2])
        for name in ("script.py", "names.py")
        for number, line in enumerate(scripts[name].splitlines(), 1)
        if "  # " in line
    }
    assert found == planted, "\n".join(line for line in errors if "planted" not in line)
    assert not [line for line in errors if line.startswith("names.py") and '"planted"' not in line]
