"""Dynamic dims in a script, which spells them `inputs.dim("2*n0+1")`."""

import functools
import operator

from staticgraph.ir import dims


@functools.lru_cache(1024)
def _compiled(text):
    return compile(text, "<dim>", "eval")


def evaluate(text, symbols):
    """A dim as it prints, with a Dim or an int for each symbol."""
    return eval(_compiled(text), dict(dims.FUNCTIONS), symbols)


def _arithmetic(operation):
    def method(self, other):
        if not isinstance(other, int):
            return NotImplemented
        others = other.sizes if isinstance(other, Varying) else [other] * len(self.sizes)
        dim = operation(self.dim, dim_of(other))
        return Varying(dim, list(map(operation, self.sizes, others))) if isinstance(dim, dims.Dim) else dim

    return method


class Varying(int):
    """A dynamic dim while a script is written, with its size in each run.

    It counts as the first of those, equals only the same dim, and is true if it is never 0.
    """

    def __new__(cls, dim, sizes):
        self = super().__new__(cls, sizes[0])
        self.dim, self.sizes = dim, sizes
        return self

    def __getnewargs__(self):
        return self.dim, self.sizes

    def __repr__(self):
        return f"inputs.dim({str(self.dim)!r})"

    def __bool__(self):
        return all(self.sizes)

    def __eq__(self, other):
        return self.dim == dim_of(other)

    def __ne__(self, other):
        return not self == other

    def __hash__(self):
        return hash(self.dim)

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)


def dim_of(size):
    return size.dim if isinstance(size, Varying) else size


def is_fixed(shape):
    return not any(isinstance(size, Varying) for size in shape)
