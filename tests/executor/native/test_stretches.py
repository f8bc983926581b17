"""Packing stretches of memory."""

import itertools

import numpy as np
import pytest

from staticgraph.executor.native.graph.stretches import Stretch, pack, top


@pytest.mark.parametrize("is_large", [False, True])
def test_what_is_needed_at_the_same_moment_does_not_overlap(is_large):
    random = np.random.default_rng(0)
    for _ in range(50):
        firsts = np.sort(random.integers(20, size=30)).tolist()
        stretches = [Stretch(int(random.integers(9)) ** 2, first, first + int(random.integers(8))) for first in firsts]
        for (a, a_start), (b, b_start) in itertools.combinations(zip(stretches, pack(stretches, is_large)), 2):
            if a.length and b.length and b.first <= a.last:
                assert a_start + a.length <= b_start or b_start + b.length <= a_start


def test_large_ones_leave_no_hole_that_a_later_one_just_misses():
    stretches = [Stretch(9, 0, 1), Stretch(1, 1, 2), Stretch(10, 2, 2)]
    assert [top(stretches, pack(stretches, is_large)) for is_large in (False, True)] == [20, 11]
