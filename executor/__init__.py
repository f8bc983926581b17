"""Running programs."""

from staticgraph.executor.executor import Executor
from staticgraph.executor.scope import Scope

__all__ = ["Executor", "Scope"]
