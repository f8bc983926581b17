"""Linear algebra, with NumPy's names. Leading axes are batches. See docs/science.md."""

from staticgraph.hints import hint_module
from staticgraph.ops.linalg import *  # noqa: F403
from staticgraph.ops.linalg import __all__ as __all__  # type: ignore[attr-defined]

hint_module(__name__)
