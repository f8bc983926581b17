"""Partitioning work between threads, for work stealing.

Cores are seldom equally fast: some are built smaller, and some are shared. So a thread's share is a large piece and
then up to two small ones, which a thread that is ahead takes over. The pieces are fixed beforehand and each gives
the same bits on any thread, so timing never changes a result.
"""

from __future__ import annotations

import itertools

from staticgraph.ir.extents import Extent, chosen, divides, typical

Shares = tuple[tuple[int, ...], ...]  # for each thread, the number of consecutive tasks in each of its pieces

MAX_SPARES = 2


def partition(tasks: int, threads: int, spares: int) -> Shares:
    """Even shares, each ending in at most `spares` small pieces. Open tasks must be enough for all of those."""
    shares = []
    for thread in range(threads):
        size = tasks * (thread + 1) // threads - tasks * thread // threads
        count = spares if isinstance(size, Extent) else min(spares, MAX_SPARES, size // 3) * (threads > 1)
        small = chosen(_spare_size, size, count)
        shares.append((size - count * small, *[small] * count))
    return tuple(shares)


def _spare_size(share: int, spares: int) -> int:
    return max(1, round(share / (5 if spares == 1 else 8)))


def part_count(length: int, most: int, least: int) -> int:
    """How many even parts to cut a length into: its largest divisor up to `most`, unless that is under half of `least`.

    Then it is `least`, and a few are left over.
    """
    if isinstance(length, Extent):
        return most if length > most else 1
    divisor = next(count for count in range(most, 0, -1) if length % count == 0)
    return divisor if 2 * divisor > least or length < least**2 else least


def divided(length: int, count: int) -> tuple[int, int]:
    """`divmod`. An open length that may leave something over always does, so that no kernel is empty."""
    if divides(count, length) or not isinstance(length, Extent):
        return divmod(length, count)
    each = chosen(_part_length, length, count)
    return each, length - each * count


def _part_length(length: int, count: int) -> int:
    return (length - 1) // count


def longest_share(shares: Shares) -> float:
    """The part of the tasks that the thread with the most has."""
    tasks = [typical(sum(pieces)) for pieces in shares]
    return max(tasks) / sum(tasks)


def stretched(shares: Shares, tasks: int) -> Shares:
    """The same proportions of another number of tasks, which may be open. A piece may then be empty."""
    total, done, result = sum(map(sum, shares)), 0, []
    for pieces in shares:
        bounds = list(itertools.accumulate(pieces, initial=done))
        result.append(
            tuple(tasks * stop // total - tasks * start // total for start, stop in itertools.pairwise(bounds))
        )
        done = bounds[-1]
    return tuple(result)


def piece_count(shares: Shares) -> int:
    return sum(map(len, shares))
