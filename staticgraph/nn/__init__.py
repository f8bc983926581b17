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
from staticgraph.nn.attention import MultiHeadAttention, TransformerEncoderLayer
from staticgraph.nn.clip import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from staticgraph.nn.common import Dropout, Embedding, Flatten, Linear
from staticgraph.nn.containers import LayerList, Sequential
from staticgraph.nn.convolution import AvgPool1D, AvgPool2D, Conv1D, Conv2D, Conv2DTranspose, MaxPool1D, MaxPool2D
from staticgraph.nn.layer import Layer
from staticgraph.nn.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from staticgraph.nn.recurrent import GRU, LSTM

BatchNorm1D = BatchNorm2D = BatchNorm

__all__ = [
    "ELU", "GELU", "GRU", "LSTM", "AvgPool1D", "AvgPool2D", "BatchNorm", "BatchNorm1D", "BatchNorm2D",
    "ClipGradByGlobalNorm", "ClipGradByNorm", "ClipGradByValue", "Conv1D", "Conv2D", "Conv2DTranspose", "Dropout",
    "Embedding", "Flatten", "GroupNorm", "Identity", "Layer", "LayerList", "LayerNorm", "LeakyReLU", "Linear",
    "LogSigmoid", "LogSoftmax", "MaxPool1D", "MaxPool2D", "MultiHeadAttention", "RMSNorm", "ReLU", "Sequential",
    "SiLU", "Sigmoid", "Softmax", "Softplus", "Tanh", "TransformerEncoderLayer", "initializer",
]  # fmt: skip
