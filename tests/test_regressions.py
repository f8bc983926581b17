"""Faults that the random programs found, each shrunk to a few ops."""

from fuzz.compare import Settings, check

import staticgraph as sg


def test_a_matmul_with_an_epilogue_in_tiles_of_one_column():
    def build(inputs):
        a, b = inputs.feed(1, (1, 16), "float64", "normal"), inputs.feed(2, (16, 2), "float64", "normal")
        return [sg.tanh(a @ b)]

    assert check(build, Settings(threads=2, splits_everything=True))["with tiles"]


def test_moving_a_transpose_past_an_op_whose_other_operand_has_none_ends():
    def build(inputs):
        x, y = inputs.feed(1, (2, 3, 4), "float32", "normal"), inputs.feed(2, (3, 4, 2), "float32", "normal")
        return [sg.transpose(x, [1, 2, 0]) * y]

    check(build, Settings())
