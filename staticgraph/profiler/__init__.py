"""Where the time of a run goes. See docs/inspecting.md."""

from staticgraph.profiler.measuring import profile
from staticgraph.profiler.report import KernelTime, Profile

__all__ = ["KernelTime", "Profile", "profile"]
