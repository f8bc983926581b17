"""Passes from Program to Program. Each returns a new program and leaves its own untouched."""

from staticgraph.passes.decomposition import PRIMITIVES, decompose
from staticgraph.passes.pruning import prune
from staticgraph.passes.simplification import simplify
from staticgraph.passes.verification import verify

__all__ = ["PRIMITIVES", "decompose", "prune", "simplify", "verify"]
