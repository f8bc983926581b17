"""Differentiation of eager Tensors."""

from staticgraph.autodiff import hessian, jacobian
from staticgraph.autograd.py_layer import PyLayer, PyLayerContext
from staticgraph.eager.backward import backward, grad, no_grad
from staticgraph.hints import hint_module

__all__ = ["PyLayer", "PyLayerContext", "backward", "grad", "hessian", "jacobian", "no_grad"]

hint_module(__name__)
