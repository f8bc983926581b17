"""Static graphs that differentiate to any order and compile to fast CPU code."""

import importlib as _importlib
from typing import Any as _Any

from staticgraph import autodiff as _autodiff
from staticgraph import eager as _eager
from staticgraph import errors, passes
from staticgraph import ops as _ops
from staticgraph.autodiff import *  # noqa: F403
from staticgraph.eager import *  # noqa: F403
from staticgraph.errors import Error
from staticgraph.executor import Executor, Scope
from staticgraph.ir.context import (
    default_main_program,
    default_startup_program,
    disable_static,
    enable_static,
    name_scope,
    program_guard,
)
from staticgraph.ir.graph import Block, Op, Variable
from staticgraph.ir.names import grad_var_name, strip_grad_suffix
from staticgraph.ir.program import Program
from staticgraph.ir.seeds import seed
from staticgraph.ir.value import FUNCTIONS as _FUNCTIONS
from staticgraph.ops import *  # noqa: F403
from staticgraph.ops.state import create_parameter, data

__version__ = "0.1.0"

# What not every script needs is imported on first use.
_MODULES = ("autograd", "distributed", "nn", "onnx", "optimizer", "regularizer", "viz")
_LAZY = {
    "save": "io", "load": "io", "save_inference_model": "io", "load_inference_model": "io", "load_weights": "io",
    "to_static": "tracing", "InputSpec": "tracing", "profile": "profiler", "check_grad": "checking",
}  # fmt: skip
_PROGRAM_METHODS = {"to_dot": "viz", "to_svg": "viz", "to_networkx": "viz", "to_json": "io", "from_json": "io"}

__all__ = [
    "Block", "Error", "Executor", "Op", "Program", "Scope", "Variable", "create_parameter", "data",
    "default_main_program", "default_startup_program", "disable_static", "enable_static", "errors", "grad_var_name",
    "name_scope", "passes", "program_guard", "seed", "strip_grad_suffix",
    *_ops.__all__, *_autodiff.__all__, *_eager.__all__, *_MODULES, *_LAZY,
]  # fmt: skip


def _from_module(module: str, name: str) -> _Any:
    return getattr(_importlib.import_module(f"{__name__}.{module}"), name)


def __getattr__(name: str) -> _Any:
    if name in _MODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    if name in _LAZY:
        return _from_module(_LAZY[name], name)
    raise AttributeError(f"module 'staticgraph' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)


def _deferred(module: str, name: str) -> _Any:
    return lambda *args, **kwargs: _from_module(module, name)(*args, **kwargs)


_FUNCTIONS.update({name: _deferred(module, name) for name, module in _PROGRAM_METHODS.items()})
