"""The state of a script while it is written, and the ways to come by an operand."""

import math
import random
from contextlib import contextmanager

import numpy as np

import staticgraph as sg
from staticgraph.ir.dims import symbol
from staticgraph.ops import collective, updates
from tools.fuzz.inputs import Sized
from tools.fuzz.script import Statement, Value, names_in
from tools.fuzz.sizes import Varying, is_fixed

FLOATS, INTS = ("float32", "float64"), ("int32", "int64")
SMALL_SIZES = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8)
EDGE_SIZES = (9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 100, 127, 128, 129, 255, 257, 300)
LONG_SIZES = (1023, 2048, 4096, 4097, 5000, 32768, 33000)
_SIZES_RUN, _MAX_SYMBOLS, _MAX_DIM_LENGTH = 3, 3, 150


class Unsuitable(Exception):
    """The values at hand do not suit the op that was drawn."""


def require(condition):
    if not condition:
        raise Unsuitable


def broadcasts_to(small, large):
    return len(small) <= len(large) and all(a in (1, b) for a, b in zip(small[::-1], large[::-1]))


class _Draft(Sized):
    """A scratch program with a stand-in for each value, in which a statement is recorded to learn its types."""

    def __init__(self):
        super().__init__({})
        self.program, self.names = (
            sg.Program(),
            {"sg": sg, "np": np, "collective": collective, "updates": updates, "inputs": self},
        )

    def declare(self, value):
        with sg.program_guard(self.program):
            shape = [self.dim(str(size.dim)) if isinstance(size, Varying) else size for size in value.shape]
            self.names[value.name] = sg.data(value.name, shape, value.dtype)

    def record(self, expression):
        with sg.program_guard(self.program):
            return eval(expression, self.names)


class Writer(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.float = self.choice(["float32", "float32", "float64"])
        self.contents = self.choices(["normal", "whole", "special"], [6, 2, 2])[0]
        self.max_size = self.choices([60, 600, 6000, 150_000], [4, 8, 5, 2])[0]  # of a new input
        self.has_empty_dims = self.chance(0.06)
        self.declarations, self.statements = [], []
        self.visible, self.unread = [], {}
        self.leaves, self.slots = [], []  # what a gradient may be taken for, and what may be updated
        self.depth = self.count = 0
        self.has_dynamic_dims, self.symbols = self.chance(0.1), []
        # The first has the dynamic dims as such, and each of the others a choice of their sizes, the largest first.
        self.drafts = [_Draft() for _ in range(1 + _SIZES_RUN * self.has_dynamic_dims)]

    def chance(self, probability):
        return self.random() < probability

    def name(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    # Statements

    def value(self, shape, dtype):
        value = Value(self.name("v"), tuple(shape), dtype)
        for draft in self.drafts:
            with self._at_every_size():
                draft.declare(value)
        return value

    def append(self, targets, expression, bodies=(), is_list=False):
        self.statements.append(Statement(tuple(targets), expression, tuple(bodies), is_list))
        for name in names_in(" ".join([expression, *(body.result for body in bodies)])):
            self.unread.pop(name, None)
        self.visible += targets
        self.unread.update((target.name, target) for target in targets)
        return targets if is_list else targets[0]

    def let(self, expression, is_shown=True):
        """Add a statement.

        Results that are not shown are left to the caller: no other statement reads them, and none is fetched.
        """
        with self._at_every_size():
            recorded = [draft.record(expression) for draft in self.drafts]
        is_list = isinstance(recorded[0], list | tuple)
        results, *sized = recorded if is_list else [[result] for result in recorded]
        shapes = [tuple(self._writable(size) for size in y.shape) for y in results]
        for draft, others in zip(self.drafts[1:], sized):  # as `x[0, 9:]` may not be, at a smaller size
            require([tuple(draft.dim(str(n)) for n in y.shape) for y in results] == [y.shape for y in others])
        require(all(math.prod(shape) <= max(8 * self.max_size, 4000) and len(shape) <= 6 for shape in shapes))
        targets = [self.value(shape, y.dtype.name) for shape, y in zip(shapes, results)]
        appended = self.append(targets, expression, is_list=is_list)
        for target in () if is_shown else targets:
            self.visible.remove(target)
            del self.unread[target.name]
        return appended

    @contextmanager
    def _at_every_size(self):
        """A family looks only at a dim's largest size, so what it writes may not suit the others."""
        try:
            yield
        except sg.Error:
            require(not self.symbols)
            raise

    def _writable(self, size):
        if isinstance(size, int):
            return size
        require(len(str(size)) <= _MAX_DIM_LENGTH)  # slices of slices make them grow exponentially
        return Varying(size, [draft.dim(str(size)) for draft in self.drafts[1:]])

    @contextmanager
    def nested(self, parameters):
        """Write a body, and yield its statements. It sees the outer values, and they do not see its own."""
        outer = self.statements, self.visible
        self.statements, self.visible = [], [*self.visible, *parameters]
        self.depth += 1
        try:
            yield self.statements
        finally:
            for value in self.visible[len(outer[1]) :]:
                self.unread.pop(value.name, None)
            self.statements, self.visible = outer
            self.depth -= 1

    # Inputs

    def size(self, most=math.inf):
        if self.has_empty_dims and self.chance(0.2):
            return 0
        sizes = self.choices([SMALL_SIZES, EDGE_SIZES, LONG_SIZES], [5, 2 if self.max_size < 1000 else 8, 1])[0]
        size = self.choice([n for n in sizes if n <= most] or [n for n in SMALL_SIZES if n <= max(most, 1)])
        if (known := [n for n in self.symbols if n <= most]) and self.chance(0.15):
            return self.choice(known)
        return self.dynamic(size) if size > 2 and self.chance(0.4 if self.symbols else 0.8) else size

    def dynamic(self, largest, least=1):
        """A new dynamic dim, if the script may have one more, and otherwise its largest size."""
        if not self.has_dynamic_dims or len(self.symbols) == _MAX_SYMBOLS:
            return largest
        name, least = f"n{len(self.symbols)}", 0 if self.has_empty_dims else least
        small = [n for n in (0, *SMALL_SIZES, *EDGE_SIZES) if least <= n <= largest] or [least]
        sizes = [symbol(name), largest, self.randint(least, largest), self.choice(small)]
        for draft, size in zip(self.drafts, sizes, strict=True):
            draft.symbols[name] = size
        self.symbols.append(Varying(sizes[0], sizes[1:]))
        return self.symbols[-1]

    def sizes_to_run(self):
        choices = [draft.symbols for draft in self.drafts[1:]]
        return tuple(self.sample(choices, len(choices))) if self.symbols else ({},)

    def shape(self, rank=None):
        shape = []
        for _ in range(self.choices(range(6), [1, 4, 10, 8, 4, 1])[0] if rank is None else rank):
            shape.append(self.size(self.max_size / max(math.prod(shape), 1)))
        self.shuffle(shape)
        return tuple(shape)

    def dtype(self):
        return self.float if self.chance(0.75) else self.choice([*FLOATS, *INTS, "bool"])

    def input(self, shape, dtype, kind=None, scale=1, contents=None):
        kind = kind or self.choices(["feed", "state", "constant"], [6, 3, 1])[0]
        kind = kind if is_fixed(shape) else "feed"
        value, scaled = self.value(shape, dtype), f", scale={scale:.3g}" * (scale != 1)
        expression = f"inputs.{kind}({self.count}, {value.shape}, {dtype!r}, {contents or self.contents!r}{scaled})"
        self.declarations.append(Statement((value,), expression))
        self.visible.append(value)
        self.leaves += [value] * (dtype in FLOATS and kind != "constant")
        self.slots += [value] * (kind == "state")
        return value

    # Operands

    def pick(self, dtypes=None, rank=0, where=None):
        """A visible value of at least that rank, most likely a recent one."""
        fitting = [x for x in self.visible if x.ndim >= rank and (where is None or where(x))]
        typed = [x for x in fitting if dtypes is None or x.dtype in dtypes]
        require(fitting)
        values = typed or fitting
        x = self.choice(values) if self.chance(0.3) else values[-1 - min(int(self.expovariate(1)), len(values) - 1)]
        if typed:
            return x
        dtype = self.float if self.float in dtypes else self.choice(dtypes)
        return self.let(f"{x} > 0" if dtype == "bool" else f"sg.cast({x} * 3, {dtype!r})")

    def shaped(self, shape, dtype):
        """A value of just this type: one at hand, a view of one, or a new input that may lie in another order."""
        shape, size = tuple(shape), math.prod(shape)
        same = [x for x in self.visible if x.shape == shape and x.dtype == dtype]
        if same and self.chance(0.6):
            return self.choice(same)
        others = [x for x in self.visible if x.dtype == dtype and math.prod(x.shape) == size and x.shape != shape]
        if others and self.chance(0.5):
            return self.let(f"sg.reshape({self.choice(others)}, {shape})")
        if not shape or self.chance(0.65):
            return self.input(shape, dtype)
        if self.chance(0.6):
            order = self.sample(range(len(shape)), len(shape))
            x = self.input([shape[order.index(axis)] for axis in range(len(shape))], dtype)
            return self.let(f"sg.transpose({x}, {order})")
        axis, step, start = self.randrange(len(shape)), self.choice([1, 2, -1]), self.randrange(3)
        x = self.input([n * abs(step) + start if i == axis else n for i, n in enumerate(shape)], dtype)
        return self.let(f"{x}[{':, ' * axis}{start}:][{':, ' * axis}::{step}]")

    def beside(self, x, dtype=None):
        """An operand that broadcasts with `x`."""
        dtype = dtype or (x.dtype if self.chance(0.9) else self.dtype())
        fitting = [
            y
            for y in self.visible
            if y.dtype == dtype and (broadcasts_to(y.shape, x.shape) or broadcasts_to(x.shape, y.shape))
        ]
        others = [y for y in fitting if y != x]
        if others and self.chance(0.65):
            return self.choice(fitting if self.chance(0.1) else others[-4:])
        shape = [self.size(5) if n == 1 and self.chance(0.3) else 1 if self.chance(0.3) else n for n in x.shape]
        return self.shaped(shape[self.randint(0, x.ndim) if self.chance(0.3) else 0 :], dtype)

    def like(self, old):
        """A next value for a carry or a slot: often another one's, a view of itself, or made from something new."""
        same = [x for x in self.visible if (x.shape, x.dtype) == (old.shape, old.dtype)]
        if same and self.chance(0.5):
            return self.choice(same[-4:])
        if old.ndim and self.chance(0.3):
            views = [f"sg.flip({old})", f"sg.roll({old}, 1, {self.axis(old)})", f"sg.reshape({old}.T, {old.shape})"]
            old = self.let(self.choice(views))
            if self.chance(0.5):
                return old
        x = self.choice(self.visible[-3:])
        if not broadcasts_to(x.shape, old.shape):
            is_enough = math.prod(x.shape) >= math.prod(old.shape)
            x = self.let(
                f"sg.reshape(sg.reshape({x}, {(math.prod(x.shape),)})[:{math.prod(old.shape)}], {old.shape})"
                if is_enough
                else f"sg.sum({x}) / {max(math.prod(x.shape), 1)}"
            )
        term = x if x.dtype == old.dtype else f"sg.cast({x}, {old.dtype!r})"
        if old.dtype == "bool":
            return self.let(f"sg.logical_xor({old}, {term})")
        return self.let(f"{old} * 0.5 - {term}" if old.dtype in FLOATS else f"{old} + {term}")

    def indices(self, shape, size):
        """Integers that index an axis of that size, some from its end."""
        require(size)
        return self.let(f"{self.shaped(shape, self.choice(INTS))} % {size}" + f" - {size}" * self.chance(0.3))

    def axis(self, x):
        return self.randrange(x.ndim)

    def axes(self, x):
        return tuple(sorted(self.sample(range(x.ndim), self.randint(1, x.ndim) if self.chance(0.5) else 1)))
