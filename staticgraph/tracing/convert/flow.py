"""Python blocks with side effects, recorded as `cond` and `while_loop`.

Each block is traced from the same state. Whatever it changed becomes a result of the op, or its carry.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from typing import Any

from staticgraph.errors import Error, Source, UnsupportedError, user_source
from staticgraph.ir.context import context, using
from staticgraph.ir.dims import may_equal
from staticgraph.ir.dtypes import bool_
from staticgraph.ir.graph import Block
from staticgraph.ir.value import Value
from staticgraph.ops.apply import localize
from staticgraph.ops.control import apply_cond
from staticgraph.ops.control_ops import INDEX, apply_while
from staticgraph.ops.inference import expect
from staticgraph.ops.operands import as_value
from staticgraph.ops.tracing import trace
from staticgraph.ops.views import with_shape
from staticgraph.tracing.convert.aliases import same_objects
from staticgraph.tracing.convert.jumps import FLAG, RESULT, RETURNED
from staticgraph.tracing.convert.merging import ANYTHING, Builder, Leaf, MismatchError, merge
from staticgraph.tracing.convert.numbers import is_number, plain_value
from staticgraph.tracing.watch.places import MISSING, Cell, Contents, Fact, Memory, Place, is_users, referents
from staticgraph.tracing.watch.snapshots import Snapshot, reachable

_MAX_PASSES = 32


def truth(value: Any) -> Any:
    """A traced value as a condition."""
    value = plain_value(value)
    expect(may_equal(value.size, 1), "a condition with one element (use any or all)", value)
    return with_shape(as_value(value, bool_), ())


def raised_at(error: BaseException) -> Source:
    frames = [(f, line) for f, line in traceback.walk_tb(error.__traceback__) if is_users(f.f_globals.get("__name__"))]
    return Source(f"{frames[-1][0].f_code.co_filename}:{frames[-1][1]}") if frames else user_source()


def _fail(error: Error) -> Error:
    context.conversion.failure = context.conversion.failure or error
    return error


def is_same_object(a: Any, b: Any) -> bool:
    """`a is b`, for two objects of which one is traced."""
    if (is_number(a) and is_number(b)) or (isinstance(a, Value) and any(item is b for item in same_objects(a))):
        raise _fail(UnsupportedError("to_static: only a run knows whether these are one object; compare with =="))
    return context.tracer is not None and context.tracer.are_one_tensor(a, b)


def _places_outside(snapshot: Snapshot) -> list[Place]:
    """The outer places that the trace has used, and that the snapshot cannot put back."""
    reads = context.conversion.reads
    covered = {place.id for place in snapshot.places}
    covered |= {(id(table), Contents) for cache in reads.caches for table in referents(cache)}
    places = [record.place for record in reads.records.values() if record.is_certain and record.use]
    return [p for p in places if not isinstance(p, Fact) and covered.isdisjoint([p.id, (id(p.holder), Contents)])]


def _run(block: Callable[[], Any], snapshot: Snapshot) -> Any:
    """Trace a block. An exception in it would not depend on the condition, so it ends the trace."""
    reads = context.conversion.reads
    start = {place.id: place.read() for place in _places_outside(snapshot)}
    was_conditional, reads.is_conditional = reads.is_conditional, True
    try:
        result = block()
    except Error as error:
        raise _fail(error)  # noqa: B904
    except Exception as error:
        message = (
            f"to_static: {error!r} was raised in a branch or loop that depends on a Tensor, so it cannot be converted"
        )
        raise _fail(context.conversion.explain(error) or UnsupportedError(message, raised_at(error))) from error
    finally:
        reads.is_conditional = was_conditional
    for place in _places_outside(snapshot):
        if not place.holds_same(place.read(), start.get(place.id, reads.records[place.id].before)):
            raise _fail(UnsupportedError(f"to_static: {place} cannot change where a Tensor decides; use a variable"))
    return result


def _give_up(place: Place | None, mismatch: MismatchError, paths: tuple[str, str]) -> None:
    """A variable is left without a value, so that only reading it is an error. Anything else is one at once."""
    what = "the result" if place is None or place.name == RESULT else repr(place.name)
    a, b = mismatch.args
    reason = f"{what} holds {a} {paths[0]} and {b} {paths[1]}; where a Tensor decides, it needs one type and shape"
    if place is None or not isinstance(place, Cell) or place.name == RESULT:
        raise _fail(UnsupportedError(f"to_static: {reason}"))
    context.conversion.unbound[place.name] = reason


def _merge_place(place: Place, a: Any, b: Any, first: Snapshot, second: Snapshot) -> tuple[list[Leaf], Builder]:
    if isinstance(place, Contents | Memory) and not isinstance(place.holder, list | dict):
        raise MismatchError(f"one {type(place.holder).__name__}", "another")
    if place.name == RESULT:  # it is read only where it has been set
        a, b = (ANYTHING if side is MISSING else side for side in (a, b))
    return merge(a, b, first, second)


def _jumps(before: Snapshot, after: Snapshot, own: set[int]) -> set[str]:
    """The flags of the jumps that a block has surely taken. Only those in the cells `own` are its function's."""
    flags = [(place, value) for place, value in zip(before.places, after.values) if id(place.holder) in own]
    return {place.name for place, value in flags if place.name.startswith(FLAG) and value is True}


def _merge_branches(
    place: Place, sides: list[Any], ends: list[Snapshot], jumps: list[set[str]]
) -> tuple[list[Leaf], Builder]:
    """A branch that has jumped need not agree with the other on a variable that it will not read."""
    try:
        return _merge_place(place, sides[0], sides[1], ends[0], ends[1])
    except MismatchError:
        unread = [RETURNED in taken or (bool(taken) and side is MISSING) for side, taken in zip(sides, jumps)]
        if unread[0] == unread[1]:
            raise
    a, b = (ANYTHING if is_unread else side for side, is_unread in zip(sides, unread))
    return merge(a, b, ends[0], ends[1])


def branch(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Record a cond for two blocks, and return the result of the one that is taken."""
    condition, before = truth(condition), Snapshot(reachable([if_true, if_false]))
    own = {id(cell) for function in (if_true, if_false) for cell in function.__closure__ or ()}
    results: list[Any] = []
    blocks, ends = [], []
    for function in (if_true, if_false):
        blocks.append(trace(lambda: results.append(_run(function, before)) or [], []))  # type: ignore[func-returns-value]  # noqa: B023
        ends.append(Snapshot(before.places))
        before.restore()
    paths = ("after one branch", f"after the other, at {user_source()}")
    try:
        leaves, build_result = merge(results[0], results[1], ends[0], ends[1])
    except MismatchError as mismatch:
        _give_up(None, mismatch, paths)
    ends[0].restore()
    jumps, builders = [_jumps(before, end, own) for end in ends], []
    for i in ends[0].differences(ends[1]):
        place = before.places[i]
        taken = jumps if id(place.holder) in own and place.name != RESULT else [set(), set()]
        try:
            found, build = _merge_branches(place, [end.values[i] for end in ends], ends, taken)
        except MismatchError as mismatch:
            _give_up(place, mismatch, paths)
            found, build = [], lambda _: MISSING
        leaves += found
        builders.append((place, build))
    outputs = dict(zip(leaves, _record_cond(condition, blocks, leaves)))
    for place, build in builders:
        place.write(build(lambda leaf: leaf.wrap(outputs[leaf])))
    result = build_result(lambda leaf: leaf.wrap(outputs[leaf]))
    in_use = {id(place.holder) for place in reachable([if_true, if_false])} if ends[0].joins else ()
    for joined, original in ends[0].joins:
        if id(original) in in_use:  # a later write to either would not reach the other
            places = [Contents(item, "") for item in (joined, original)]
            context.conversion.frozen += [(place, place.read(), user_source()) for place in places]
    return result


def _record_cond(condition: Any, blocks: Sequence[Block], leaves: Sequence[Leaf]) -> list[Any]:
    for side, block in enumerate(blocks):
        with using(block=block):
            block.outputs = [localize(leaf.value(side), block) for leaf in leaves]
    return apply_cond(condition, blocks)


class _Carry:
    """The places that a loop changes: a value that each may hold after some turn, and the leaves that vary."""

    def __init__(self, before: Snapshot) -> None:
        self.before = before
        self.leaves: dict[int, list[Leaf]] = {}
        self.builders: dict[int, Builder] = {}
        self.lost: set[int] = set()
        self.paths = ("before the loop", f"after its body, at {user_source()}")

    @property
    def all_leaves(self) -> list[Leaf]:
        return [leaf for leaves in self.leaves.values() for leaf in leaves]

    def enter(self, variables: Sequence[Any]) -> Snapshot:
        """Put these Variables in the places."""
        self.before.restore()
        stand_ins = {leaf: leaf.wrap(variable) for leaf, variable in zip(self.all_leaves, variables)}
        for i, build in self.builders.items():
            self.before.places[i].write(build(stand_ins.__getitem__))
        for i in self.lost:
            self.before.places[i].write(MISSING)
        return Snapshot(self.before.places)

    def widen(self, start: Snapshot, end: Snapshot) -> bool:
        """Take in what a pass over the body changed. False once that is nothing new."""
        has_grown = False
        for i in sorted({*start.differences(end), *self.leaves} - self.lost):
            place, old = start.places[i], [leaf.type for leaf in self.leaves.get(i, ())]
            try:
                self.leaves[i], self.builders[i] = _merge_place(
                    place, self.before.values[i], end.values[i], self.before, end
                )
            except MismatchError as mismatch:
                _give_up(place, mismatch, self.paths)
                self.leaves.pop(i, None)
                self.builders.pop(i, None)
                self.lost.add(i)
                has_grown |= self.before.values[i] is not MISSING
                continue
            has_grown |= old != [leaf.type for leaf in self.leaves[i]]
        return has_grown


def loop(test: Callable[[], Any], body: Callable[[], Any]) -> None:
    """Record a while_loop. The body is traced until the places that it changes, and their types, have settled."""
    carry = _Carry(Snapshot(reachable([test, body])))
    for _ in range(_MAX_PASSES):
        is_settled = False

        def step(index: Any, *variables: Any) -> list[Any]:
            nonlocal is_settled
            start = carry.enter(variables)
            _run(body, start)
            is_settled = not carry.widen(start, Snapshot(start.places))
            return [leaf.value(1) for leaf in carry.all_leaves] if is_settled else []

        specs = [INDEX, *(leaf.spec for leaf in carry.all_leaves)]
        block = trace(step, specs, is_loop=True)
        if is_settled:
            break
        block.discard()
    else:
        raise _fail(UnsupportedError("to_static: the types of this loop's variables keep changing"))

    def condition(index: Any, *variables: Any) -> list[Any]:
        start = carry.enter(variables)
        holds = truth(_run(test, start))
        if start.differences(Snapshot(start.places)):
            raise _fail(UnsupportedError("to_static: the condition of a loop on a Tensor may not change a variable"))
        return [holds]

    test_block = trace(condition, specs, is_loop=True)
    carry.enter(apply_while(test_block, block, [leaf.value(0) for leaf in carry.all_leaves]))
