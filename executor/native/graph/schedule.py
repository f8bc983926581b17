"""The order of a region's kernels, and which results go straight over the values that they replace."""

from __future__ import annotations

import heapq
from collections import defaultdict

from staticgraph.executor.native.graph.describe import Loop, describe
from staticgraph.executor.native.graph.fusion import Group, fuse
from staticgraph.executor.native.graph.memory import place_buffers
from staticgraph.executor.native.graph.nodes import REDUCTIONS, Buffer, Control, Node
from staticgraph.executor.native.graph.region import Region
from staticgraph.ir.extents import typical
from staticgraph.ir.graph import Op
from staticgraph.passes.tiling.shares import piece_count
from staticgraph.passes.tuning import Tuning

_STEPS_WORTH_INTERRUPTING = 1000
_NESTED_STEPS_WORTH_INTERRUPTING = 100_000
# Work is counted in the time of a matmul's operation, about a hundredth of a nanosecond.
_WORK_OF_AN_ELEMENT = 20
_WORK_WORTH_INTERRUPTING = 3 * 10**9


def is_worth_interrupting(scan: Op) -> bool:
    """Whether it lets Python handle signals between steps. Short scans in one another can be long too."""
    return _repeats(scan) >= _STEPS_WORTH_INTERRUPTING or _nested_steps(scan) >= _NESTED_STEPS_WORTH_INTERRUPTING


def _nested_steps(op: Op) -> int:
    inside = sum(_nested_steps(inner) for block in op.blocks for inner in block.ops if inner.blocks)
    return _repeats(op) * max(inside, 1) if op.type == "scan" else inside


def _repeats(op: Op) -> int:
    """How many steps a control op takes, as far as that is known."""
    return typical(op.attrs["length"]) if op.type == "scan" else 1


def _work_inside(control: Control) -> int:
    each = [sum(task.work for task in region.tasks) for region in control.regions]
    if control.op.type != "tiles":
        return _repeats(control.op) * sum(each)
    (prologue, whole, *short), shares = each, control.op.attrs["shares"]
    return prologue * piece_count(shares) + whole * (typical(sum(map(sum, shares))) - len(short)) + sum(short)


def _may_stop(kind: str, control: Control) -> bool:
    """Whether it can end a run by itself: through Python, a signal, or more steps than there is room for."""
    if kind == "scan":
        return control.arguments[0] is not None or is_worth_interrupting(control.op)
    return kind in ("callback", "while_loop")


def steps_of(node: Node) -> int:
    """How many elements a loop computes or adds up for the node."""
    return node.size * (node.inner if node.op in REDUCTIONS else 1)


class Task:
    """A group with the memory that it touches."""

    def __init__(self, group: Group) -> None:
        self.group, self.node = group, group.anchor or group.root
        self.loop: Loop | None = describe(group) if group.root.is_fusible else None
        inputs, members = [*group.loads, *group.sources], group.members or [group.root]
        self.producers = dict.fromkeys(node.group for node in inputs if node.group is not None)
        self.after: list[Task] = []  # the tasks of those groups
        self.reads = dict.fromkeys(node.buffer for node in inputs if node.size)
        self.writes = dict.fromkeys(node.buffer for node in members if node.is_stored and node.size)
        self.writes.update(dict.fromkeys(self.node.other_outputs))
        self.temporaries: list[Buffer] = []
        self.may_fail = any(node.may_fail for node in members)
        self.calls_python = self.node.op == "callback"
        self.is_before_overwrites = False  # so that a run which ends here has changed nothing
        self.work = sum(_WORK_OF_AN_ELEMENT * typical(steps_of(node)) for node in members)
        self.work += typical(getattr(self.node.attrs, "flops", 0))
        self.has_scan = self.node.op == "scan"
        if self.node.op == "assemble":
            self.reads, self.writes = {}, {}
        elif isinstance(control := self.node.attrs, Control):
            inside = [task for region in control.regions for task in region.tasks]
            self.writes = dict.fromkeys(control.outputs)
            self.temporaries = [*control.temporaries, *(region.frame for region in control.regions)]
            self.work = _work_inside(control)
            self.has_scan |= any(task.has_scan for task in inside)
            is_long = self.has_scan and self.work >= _WORK_WORTH_INTERRUPTING
            self.may_fail = is_long or _may_stop(self.node.op, control) or any(task.may_fail for task in inside)
            self.calls_python |= any(task.calls_python for task in inside)

    def may_overwrite(self, old: Buffer, new: Buffer) -> bool:
        """Whether `new` can share memory with `old`: each element is read only just before it is written."""
        if old not in self.reads:
            return True
        if self.loop is None or any(node.buffer is old for node in self.group.sources):
            return False
        kernel, arguments = self.loop.kernel, self.loop.arguments
        loads = [
            (v.argument, v.strides, v.dtype)
            for v in kernel.values
            if v.argument >= 0 and arguments[v.argument].buffer is old
        ]
        stores = [
            (s.argument, s.strides, kernel.values[s.value].dtype)
            for s in kernel.stores
            if arguments[s.argument].buffer is new
        ]
        is_plain = not any(store.indices or store.accumulates for store in kernel.stores)
        is_plain &= not any(any(strides[kernel.outer :]) for _, strides, _ in stores)  # another pass may follow
        patterns = {(arguments[i].offset, strides, dtype) for i, strides, dtype in loads + stores}
        return is_plain and len(stores) == 1 and len(patterns) == 1

    def only_copies(self, old: Buffer, new: Buffer) -> bool:
        """Whether it does nothing at all once the two share memory."""
        is_copy = self.loop is not None and len(self.loop.kernel.values) == len(self.loop.kernel.stores) == 1
        return is_copy and old in self.reads and new in self.writes and self.may_overwrite(old, new)


def finish(region: Region, is_atomic: bool = False) -> None:
    """Fuse, order and place. An atomic region overwrites nothing until the last thing that may fail is over."""
    tasks = _tasks(region)
    readers, writers = defaultdict(list), defaultdict(list)
    for task in tasks:
        for buffer in task.reads:
            readers[buffer].append(task)
        for buffer in task.writes:
            writers[buffer].append(task)
    fallible = [task for task in tasks if task.may_fail] if is_atomic else []
    waits: dict[Task, list[Task]] = defaultdict(list)
    followed = {earlier for task in tasks for earlier in task.after}
    for node, old in region.overwrites:
        for writer in writers[node.buffer]:
            # To hold up all that follows a batch norm, for the sake of its running mean, would upset the whole order.
            is_urgent = is_atomic and typical(old.size) < region.tuning.uncached_bytes and writer in followed
            if not is_urgent and not writer.only_copies(old, node.buffer):
                waits[writer] += [other for other in readers[old] + fallible[-1:] if other is not writer]
    tasks = _ordered(tasks, waits, _updates_that_free_memory(tasks, waits, region.tuning) if is_atomic else [])
    position = {task: i for i, task in enumerate(tasks)}
    safe_from = max((position[task] + 1 for task in fallible), default=0)
    idle, late = set(), Region(region.compilation, region.threads, region)
    first_overwrite = len(tasks) if is_atomic else 0
    for node, old in region.overwrites:
        copies = {writer for writer in writers[node.buffer] if writer.only_copies(old, node.buffer)}
        last_read = max((position[task] for task in readers[old] if task not in copies), default=0)
        first_safe, others = max(safe_from, last_read), set(writers[node.buffer]) - copies
        if all(position[task] >= first_safe and task.may_overwrite(old, node.buffer) for task in others):
            node.buffer.parent = old
            idle |= copies
            first_overwrite = min([first_overwrite, *(position[task] for task in others)])
        else:
            late.origin = node.origin
            late.results.append(late.write(late.input(node.buffer, node.dtype).whole, old))
    for task in tasks[:first_overwrite]:
        task.is_before_overwrites = True
    region.tasks = [task for task in tasks if task not in idle and task.node.op != "assemble"] + _tasks(late)
    place_buffers(region)


def _tasks(region: Region) -> list[Task]:
    tasks = {group: Task(group) for group in fuse(region)}
    for task in tasks.values():
        task.after = [tasks[group] for group in task.producers]
    return list(tasks.values())


def _updates_that_free_memory(tasks: list[Task], waits: dict[Task, list[Task]], tuning: Tuning) -> list[Task]:
    """The updates of large state, whose gradients need then not pile up, and the scalars that they may need."""
    updates = [
        task
        for task in waits
        if task.node.is_fusible
        and any(typical(buffer.size) >= tuning.min_prompt_update_bytes for buffer in task.writes)
    ]
    return [*updates, *(task for task in tasks if task.node.is_fusible and task.group.size == 1)] if updates else []


def _ordered(tasks: list[Task], waits: dict[Task, list[Task]], prompt: list[Task]) -> list[Task]:
    """Program order, but a task also waits for those in `waits` whenever something else can run meanwhile.

    A matmul or reduction keeps its place even if what it is fused with came much later, to free its operands early.
    The `prompt` tasks run as soon as they can.
    """
    urgency = {task: min([task.node.position, *(n.position for n in task.group.members if n.inner)]) for task in tasks}
    for task in reversed(tasks):
        for earlier in task.after:
            urgency[earlier] = min(urgency[earlier], urgency[task])
    urgency.update(dict.fromkeys(prompt, -1))
    # A hard dependency is on an operand. A soft one only saves a copy, and is broken when nothing else is ready.
    followers: dict[Task, list[tuple[Task, bool]]] = defaultdict(list)
    hard, soft = {}, {}
    for task in tasks:
        hard[task], soft[task] = len(task.after), len(waits.get(task, ()))
        for earlier in task.after:
            followers[earlier].append((task, True))
        for earlier in waits.get(task, ()):
            followers[earlier].append((task, False))
    number = {task: i for i, task in enumerate(tasks)}
    ready = [(soft[task] > 0, urgency[task], number[task]) for task in tasks if not hard[task]]
    heapq.heapify(ready)
    done: dict[Task, None] = {}
    while ready:
        task = tasks[heapq.heappop(ready)[2]]
        if task in done:
            continue
        done[task] = None
        for follower, is_hard in followers[task]:
            (hard if is_hard else soft)[follower] -= 1
            if not hard[follower] and (is_hard or not soft[follower]):
                heapq.heappush(ready, (soft[follower] > 0, urgency[follower], number[follower]))
    return list(done)
