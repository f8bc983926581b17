"""Static graphs that differentiate to any order and compile to fast CPU code.

Type checkers take `import name as name` for a public name.
"""

import importlib as _importlib
import os as _os
import typing as _typing

# A checkout reaches passes/ and executor/ through links. Where Git wrote plain files for them, as it does on Windows
# by default, the two folders are found beside this one.
if _os.path.isfile(_os.path.join(__path__[0], "executor")):
    __path__.append(_os.path.dirname(__path__[0]))

from staticgraph import errors as errors, hints as _hints
from staticgraph.autodiff import (
    append_backward as append_backward,
    composite as composite,
    custom_op as custom_op,
    custom_vjp as custom_vjp,
    gradients as gradients,
)
from staticgraph.eager import *
from staticgraph.errors import Error as Error
from staticgraph.ir.context import (
    default_main_program as default_main_program,
    default_startup_program as default_startup_program,
    disable_static as disable_static,
    enable_static as enable_static,
    name_scope as name_scope,
    program_guard as program_guard,
)
from staticgraph.ir.dtypes import get_default_dtype as get_default_dtype, set_default_dtype as set_default_dtype
from staticgraph.ir.graph import Block as Block, Op as Op, Variable as Variable
from staticgraph.ir.names import grad_var_name as grad_var_name, strip_grad_suffix as strip_grad_suffix
from staticgraph.ir.program import Program as Program
from staticgraph.ir.seeds import seed as seed
from staticgraph.ir.value import Value as Value
from staticgraph.ops import *
from staticgraph.ops import numpy_protocol as _numpy_protocol
from staticgraph.ops.state import create_parameter as create_parameter, data as data

__version__ = "0.1.0"
_hints.hint_values(_importlib.import_module(f"{__name__}.ops").__all__)

# What not every script needs is imported on first use. Checkers read the first branch, and Python runs the second.
if _typing.TYPE_CHECKING:
    from staticgraph import (
        autograd as autograd,
        distributed as distributed,
        eager as eager,
        fft as fft,
        io as io,
        linalg as linalg,
        nn as nn,
        onnx as onnx,
        ops as ops,
        optimizer as optimizer,
        passes as passes,
        regularizer as regularizer,
        viz as viz,
    )
    from staticgraph.autodiff import *
    from staticgraph.checking import check_grad as check_grad
    from staticgraph.executor import Executor as Executor, Scope as Scope
    from staticgraph.io import *
    from staticgraph.profiler import profile as profile
    from staticgraph.pytorch import from_torch as from_torch
    from staticgraph.tracing import InputSpec as InputSpec, to_static as to_static
else:
    _MODULES = ("autograd", "distributed", "fft", "linalg", "nn", "onnx", "optimizer", "passes", "regularizer", "viz")
    _LAZY = {
        "Executor": "executor", "Scope": "executor",
        "save": "io", "load": "io", "save_inference_model": "io", "load_inference_model": "io", "load_weights": "io",
        "to_static": "tracing", "InputSpec": "tracing", "profile": "profiler", "check_grad": "checking",
        "from_torch": "pytorch", **dict.fromkeys(_importlib.import_module(f"{__name__}.autodiff").LAZY, "autodiff"),
    }  # fmt: skip
    _IMPORTED = [name for name, item in globals().items() if callable(item) and not name.startswith("_")]
    __all__ = [*_IMPORTED, "errors", *_MODULES, *_LAZY]

    def __getattr__(name: str) -> object:
        if name in (*_MODULES, "executor", "io"):  # those two are not exported, and would hide a user's own
            return _importlib.import_module(f"{__name__}.{name}")
        if name in _LAZY:
            globals()[name] = getattr(_importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
            return globals()[name]
        raise _hints.unknown_attribute("module 'staticgraph'", __name__, name)

    def __dir__() -> list[str]:
        return sorted(__all__)
