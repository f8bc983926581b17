"""How each ONNX op is recorded, one file per family."""

from staticgraph.onnx.converters import (  # noqa: F401  (they fill the table)
    control,
    elementwise,
    indexing,
    layers,
    recurrent,
    reductions,
    resize,
    shapes,
    spatial,
)
from staticgraph.onnx.converters.table import CONVERTERS

# These are imported through the standard's own definition of them in other ops.
EXPANDED = frozenset(
    """Attention CenterCropPad GeGLU GroupNormalization MeanVarianceNormalization NegativeLogLikelihoodLoss
    RotaryEmbedding SoftmaxCrossEntropyLoss SwiGLU""".split()
)

__all__ = ["CONVERTERS", "EXPANDED"]
