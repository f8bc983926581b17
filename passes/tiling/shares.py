"""Partitioning work between threads, for work stealing.

Cores are seldom equally fast: some are built smaller, and some are shared. So a thread's share is a large piece and
then up to two small ones, which a thread that is ahead takes over. The pieces are fixed beforehand and each gives
the same bits on any thread, so timing never changes a result.
"""

from __future__ import annotations

Shares = tuple[tuple[int, ...], ...]  # for each thread, the number of consecutive tasks in each of its pieces

MAX_SPARES = 2


def partition(tasks: int, threads: int, spares: int) -> Shares:
    """Even shares, each ending in at most `spares` small pieces."""
    shares = []
    for thread in range(threads):
        size = tasks * (thread + 1) // threads - tasks * thread // threads
        count = min(spares, MAX_SPARES, size // 3) if threads > 1 else 0
        small = max(1, round(size / (5 if count == 1 else 8)))
        shares.append((size - count * small, *[small] * count))
    return tuple(shares)


def part_count(length: int, most: int, least: int) -> int:
    """How many even parts to cut a length into: its largest divisor up to `most`, unless that is under half of `least`.

    Then it is `least`, and a few are left over.
    """
    divisor = next(count for count in range(most, 0, -1) if length % count == 0)
    return divisor if 2 * divisor > least or length < least**2 else least


def longest_share(shares: Shares) -> float:
    """The part of the tasks that the thread with the most has."""
    return max(map(sum, shares)) / sum(map(sum, shares))


def piece_count(shares: Shares) -> int:
    return sum(map(len, shares))
