"""`to_static`: eager code traced into programs, and run by an Executor.

A call gives what the eager call would, or raises. `function.py` looks for a program that is still valid, or has one
traced; `traced.py` runs it. A trace has three parts:

- `tracer.py` gives Tensors, `backward` and `grad` their meaning in a program;
- `convert/` turns Python's control flow and arithmetic on traced values into ops, and refuses the other uses;
- `watch/` logs the outer state that any code uses. Reads become guards, and writes are repeated at each call.
"""

from staticgraph.tracing.arguments import InputSpec
from staticgraph.tracing.function import to_static

__all__ = ["InputSpec", "to_static"]
