"""Faults that the random programs found, each shrunk to a few ops."""

from fuzz.compare import Settings, check

import staticgraph as sg


def test_a_matmul_with_an_epilogue_in_tiles_of_one_column():
    def build(inputs):
        a, b = inputs.feed(1, (1, 16), "float64", "normal"), inputs.feed(2, (16, 2), "float64", "normal")
        return [sg.tanh(a @ b)]

    assert check(build, Settings(threads=2, splits_everything=True))["with tiles"]
