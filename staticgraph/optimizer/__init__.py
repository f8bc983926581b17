"""Optimizers: `minimize(loss)` in a program, `step()` in eager mode."""

from staticgraph.hints import hint_module
from staticgraph.optimizer import lr
from staticgraph.optimizer.base import Optimizer
from staticgraph.optimizer.lbfgs import LBFGS
from staticgraph.optimizer.rules import SGD, Adagrad, Adam, AdamW, Momentum, RMSProp

__all__ = ["LBFGS", "SGD", "Adagrad", "Adam", "AdamW", "Momentum", "Optimizer", "RMSProp", "lr"]

hint_module(__name__)
