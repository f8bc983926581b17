"""For comparing what converted and eager code do."""

import numpy as np

import staticgraph as sg

SETTING = 1


def plain(item):
    """A copy in plain Python values, with floats to 11 digits."""
    if isinstance(item, sg.Tensor | np.ndarray):
        return str(item.dtype), plain(item.tolist())
    if isinstance(item, dict):
        return {key: plain(part) for key, part in item.items()}
    if isinstance(item, tuple | list | set):
        return [plain(part) for part in item]
    return float(f"{item:.11g}") if isinstance(item, float) else item


def observed(scenario):
    """All that the generator yields, each as it was at that moment."""
    return [plain(item) for item in scenario]


def count(x):
    """With a dynamic length, an int that only a run knows."""
    n = 0
    for _ in x:
        n += 1
    return n


def real(x):
    """Likewise a float."""
    total = 0.0
    for _ in x:
        total += 0.15
    return total
