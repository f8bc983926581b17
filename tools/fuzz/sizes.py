"""Dynamic dims in a script, which spells them `inputs.dim("2*n0+1")`."""

import operator

from staticgraph.ir import dims


def evaluate(text, symbols):
    """A dim as it prints, with a Dim or an int for each symbol."""
    return eval(text, dict(dims.FUNCTIONS), symbols)


def _arithmetic(operation):
    def method(self, other):
        if not isinstance(other, int):
            return NotImplemented
        return varying(operation(self.dim, dim_of(other)), operation(int(self), int(other)))

    return method


class Varying(int):
    """A dynamic dim while a script is written. It counts as its largest size, but equals only the same dim."""

    def __new__(cls, dim, largest):
        self = super().__new__(cls, largest)
        self.dim = dim
        return self

    def __repr__(self):
        return f"inputs.dim({str(self.dim)!r})"

    def __eq__(self, other):
        return self.dim == dim_of(other)

    def __ne__(self, other):
        return not self == other

    def __hash__(self):
        return hash(self.dim)

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)


def varying(dim, largest):
    return Varying(dim, largest) if isinstance(dim, dims.Dim) else dim


def dim_of(size):
    return size.dim if isinstance(size, Varying) else size


def is_fixed(shape):
    return not any(isinstance(size, Varying) for size in shape)
