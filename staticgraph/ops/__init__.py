"""The ops, one file per family. Those in a family's `__all__` are public, and `staticgraph` exports them."""

import typing as _typing

from staticgraph.ops import collective as _collective
from staticgraph.ops import edits as _edits
from staticgraph.ops import fourier as _fourier
from staticgraph.ops import linalg as _linalg
from staticgraph.ops import updates as _updates
from staticgraph.ops.activations import *
from staticgraph.ops.arrays import *
from staticgraph.ops.attention import *
from staticgraph.ops.comparisons import *
from staticgraph.ops.complex_numbers import *
from staticgraph.ops.contraction import *
from staticgraph.ops.control import *
from staticgraph.ops.convolution import *
from staticgraph.ops.creation import *
from staticgraph.ops.ctc import *
from staticgraph.ops.cumulative import *
from staticgraph.ops.distributions import *
from staticgraph.ops.dropout import *
from staticgraph.ops.elementwise import *
from staticgraph.ops.gamma import *
from staticgraph.ops.indexing import *
from staticgraph.ops.losses import *
from staticgraph.ops.maths import *
from staticgraph.ops.normalization import *
from staticgraph.ops.operands import *
from staticgraph.ops.pooling import *
from staticgraph.ops.printing import *
from staticgraph.ops.products import *
from staticgraph.ops.random import *
from staticgraph.ops.reductions import *
from staticgraph.ops.resizing import *
from staticgraph.ops.rounding import *
from staticgraph.ops.sampling import *
from staticgraph.ops.searching import *
from staticgraph.ops.shapes import *
from staticgraph.ops.sorting import *
from staticgraph.ops.special import *
from staticgraph.ops.state import *
from staticgraph.ops.statistics import *
from staticgraph.ops.views import *

if not _typing.TYPE_CHECKING:  # checkers cannot read a computed list, and find the same names without it
    __all__ = [name for name, item in globals().items() if callable(item) and not name.startswith("_")]
