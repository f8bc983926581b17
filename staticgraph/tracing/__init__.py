"""`to_static`: eager code traced into programs, and run by an Executor."""

from staticgraph.tracing.arguments import InputSpec
from staticgraph.tracing.function import to_static

__all__ = ["InputSpec", "to_static"]
