"""Layers, initializers and gradient clipping. Each works in programs, eagerly and under `to_static`."""

from staticgraph.hints import hint_module
from staticgraph.nn import initializer
from staticgraph.nn.activations import (
    ELU,
    GELU,
    Hardsigmoid,
    Hardswish,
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
from staticgraph.nn.convolution import Conv1D, Conv2D, Conv2DTranspose, Conv3D
from staticgraph.nn.layer import Layer
from staticgraph.nn.losses import CTCLoss
from staticgraph.nn.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from staticgraph.nn.pooling import (
    AdaptiveAvgPool2D,
    AvgPool1D,
    AvgPool2D,
    AvgPool3D,
    MaxPool1D,
    MaxPool2D,
    MaxPool3D,
    Upsample,
)
from staticgraph.nn.recurrent import GRU, LSTM
from staticgraph.nn.stateless import functional_call

BatchNorm1D = BatchNorm2D = BatchNorm3D = BatchNorm

__all__ = [
    "ELU", "GELU", "GRU", "LSTM", "AdaptiveAvgPool2D", "AvgPool1D", "AvgPool2D", "AvgPool3D", "BatchNorm",
    "BatchNorm1D", "BatchNorm2D", "BatchNorm3D", "CTCLoss", "ClipGradByGlobalNorm", "ClipGradByNorm", "ClipGradByValue",
    "Conv1D", "Conv2D", "Conv2DTranspose", "Conv3D", "Dropout", "Embedding", "Flatten", "GroupNorm", "Hardsigmoid",
    "Hardswish", "Identity", "Layer", "LayerList", "LayerNorm", "LeakyReLU", "Linear", "LogSigmoid", "LogSoftmax",
    "MaxPool1D", "MaxPool2D", "MaxPool3D", "MultiHeadAttention", "RMSNorm", "ReLU", "Sequential", "SiLU", "Sigmoid",
    "Softmax", "Softplus", "Tanh", "TransformerEncoderLayer", "Upsample", "functional_call",
    "initializer",
]  # fmt: skip

hint_module(__name__)
