"""Layers, initializers and gradient clipping. Each works in programs, eagerly and under `to_static`."""

from staticgraph.nn import initializer
from staticgraph.nn.activations import (
    ELU,
    GELU,
    Identity,
    LeakyReLU,
    LogSigmoid,
    LogSoftmax,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from staticgraph.nn.clip import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from staticgraph.nn.common import Dropout, Embedding, Flatten, Linear
from staticgraph.nn.containers import LayerList, Sequential
from staticgraph.nn.layer import Layer

__all__ = [
    "ELU", "GELU", "ClipGradByGlobalNorm", "ClipGradByNorm", "ClipGradByValue",
    "Dropout", "Embedding", "Flatten", "Identity", "Layer", "LayerList", "LeakyReLU", "Linear",
    "LogSigmoid", "LogSoftmax", "ReLU", "Sequential", "SiLU", "Sigmoid", "Softmax", "Softplus", "Tanh", "initializer",
]  # fmt: skip
