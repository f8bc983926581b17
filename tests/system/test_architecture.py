"""Imports run one way, start-up stays light, and the public names are the intended ones."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

LAYERS = ["errors", "hints", "ir", "ops", "autodiff", "passes", "executor"]
# These offer a higher layer's function as a method, or need one of the ops that are built on them. They call it through
# `import staticgraph as sg`, which finds nothing until the package has loaded, and so cannot disturb the order.
CALL_UPWARD = {
    "ir/graph.py", "ir/program.py", "ir/value.py", "ir/variable.py", "ops/apply.py", "ops/operands.py",
    "ops/elementwise.py", "ops/numpy_protocol.py", "ops/registry.py", "ops/views.py",
    "autodiff/results.py",
}  # fmt: skip


def folder_of(layer):
    return Path(importlib.util.find_spec(f"staticgraph.{layer}").origin).parent


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (name.split(".")[1] for name in names if name.startswith("staticgraph."))


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_a_layer_imports_only_those_below_it(layer):
    allowed = set(LAYERS[: LAYERS.index(layer) + 1])
    paths = list(folder_of(layer).rglob("*.py"))
    assert paths
    assert {(path.name, part) for path in paths for part in imported_parts(path) if part not in allowed} == set()


def test_the_native_graph_knows_nothing_of_llvm():
    modules = [
        f"staticgraph.executor.native.graph.{path.stem}" for path in folder_of("executor").glob("native/graph/*.py")
    ]
    script = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "staticgraph.executor.native.graph.fusion" in loaded
    assert not [name for name in loaded if {"llvmlite", "codegen", "runtime", "kernels"} & set(name.split(".")[:4:3])]


def test_only_the_listed_files_call_upward():
    for layer in LAYERS[1:]:
        folder = folder_of(layer)
        for path in folder.rglob("*.py"):
            if "\nimport staticgraph as " in path.read_text("utf-8"):
                assert f"{layer}/{path.relative_to(folder).as_posix()}" in CALL_UPWARD


def test_importing_leaves_the_compiler_for_its_first_use():
    script = "import sys, staticgraph; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"staticgraph.executor.executor", "staticgraph.passes"} & set(loaded)


def test_importing_loads_no_dependency_but_numpy():
    script = "import sys, staticgraph; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "numpy" in loaded
    assert not {"llvmlite", "scipy", "networkx", "graphviz", "safetensors", "onnx", "mpi4py"} & set(loaded)
