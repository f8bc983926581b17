"""The rows for special functions, and for NumPy's array functions."""

import numpy as np
from scipy import special

import staticgraph as sg
from tests.support.op_table.base import COLUMN, CUBE, MATRIX, POSITIVE, ROW, SCALAR, X, Y, case, same, values

case("log10", np.log10, POSITIVE)
case("arcsinh", np.arcsinh, 3 * X)
case("arccosh", np.arccosh, 1 + POSITIVE)
case("arctanh", np.arctanh, 0.8 * X)
case("hypot", np.hypot, X, ROW)
case("xlogy", special.xlogy, X, np.abs(ROW) + 0.3)
case("erfc", special.erfc, 2 * X)
case("ndtr", special.ndtr, 3 * X)
case("log_ndtr", special.log_ndtr, np.array([-12.3, -8.4, -2.2, 0.3, 4.1]), exports=False)
case("erfinv", special.erfinv, 0.8 * X, exports=False)
case("lgamma", special.gammaln, np.array([-2.6, -0.4, 0.7, 3.2, 11.3]), exports=False)
case("digamma", special.digamma, 9 * POSITIVE, exports=False)
case("polygamma", lambda x: special.polygamma(2, x), 1 + POSITIVE, call=lambda x: sg.polygamma(2, x), exports=False)

case("Print", lambda x: x, ROW, kinds="bif")
case("moveaxis", np.moveaxis, CUBE, source=(0, -1), destination=(1, 0), kinds="bif")
case("diag", np.diag, ROW, k=-1, kinds="bif")
case("trace", np.trace, CUBE, offset=1, axis1=-2, axis2=-1, kinds="if")
case("cross", np.cross, X, COLUMN, axis=0, kinds="if")
same("meshgrid", lambda xp, *vectors: xp.meshgrid(*vectors), ROW, values(3), values(2), kinds="bif")
case("repeat", np.repeat, X, repeats=2, axis=0, kinds="bif")
case("repeat", np.repeat, X, repeats=[2, 0, 1, 3], axis=1)
case("tensordot", np.tensordot, CUBE, MATRIX, axes=([2, 1], [0, 1]), kinds="if")
same("diff", lambda xp, x, first: xp.diff(x, 2, prepend=first), X, SCALAR, kinds="bif")

KNOTS = np.array([-0.81, -0.33, 0.05, 0.42, 0.77])
case("searchsorted", np.searchsorted, KNOTS, X, kinds="if")
case("searchsorted", np.searchsorted, KNOTS[:4], X, side="right", kinds="if")
case("interp", np.interp, Y, KNOTS, values(5), SCALAR, optional=(3,))
case("segment_sum", lambda x, ids, count: np.eye(count, dtype=x.dtype)[ids].T @ x, X, [3, 0, 3], count=4, kinds="if")
