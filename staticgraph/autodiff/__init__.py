"""Differentiation: one reverse walk, and the functions built on it."""

from staticgraph.autodiff import control as _control  # noqa: F401  (gives the control-flow ops their rules)
from staticgraph.autodiff.backward import append_backward, gradients

__all__ = ["append_backward", "gradients"]
