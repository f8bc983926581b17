"""The pass that averages many values over the ranks in few messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from staticgraph.ir.value import size_in_bytes
from staticgraph.ops.collective import ALL_REDUCE
from staticgraph.ops.views import concat, slice_axis, with_shape


def plan_buckets(values: Sequence[Any], max_bytes: int) -> list[list[int]]:
    """The values' positions, in groups of one dtype and at most `max_bytes`. A larger value is a group by itself."""
    buckets: list[list[int]] = []
    filling: dict[Any, tuple[list[int], int]] = {}
    for position, value in enumerate(values):
        size = size_in_bytes(value)
        if size >= max_bytes:
            buckets.append([position])
            continue
        bucket, used = filling.get(value.dtype, ([], 0))
        if not bucket or used + size > max_bytes:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.append(position)
        filling[value.dtype] = (bucket, used + size)
    return buckets


def averaged(values: Sequence[Any], max_bytes: int, label: str) -> list[Any]:
    """The mean of each value over the ranks. The shapes are fixed."""
    means = list(values)
    for number, bucket in enumerate(plan_buckets(values, max_bytes)):
        parts = [with_shape(values[position], (values[position].size,)) for position in bucket]
        joined = ALL_REDUCE(
            parts[0] if len(parts) == 1 else concat(parts), op="mean", label=f"{label}, bucket {number}"
        )
        start = 0
        for position, part in zip(bucket, parts):
            means[position] = with_shape(slice_axis(joined, 0, start, part.size), values[position].shape)
            start += part.size
    return means
