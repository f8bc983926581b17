"""The table of ops that drives the generic tests: `from op_table import CASES`.

Each public op has at least one `Case`, whose reference is written in NumPy or SciPy alone.
"""

import op_table_arrays  # noqa: F401
import op_table_nn  # noqa: F401
from op_table_base import CASES, Case, leaves

__all__ = ["CASES", "Case", "leaves"]
