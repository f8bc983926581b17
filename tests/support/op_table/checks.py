"""What the tests that go through the op table share."""

import numpy as np

import staticgraph as sg


def floats(case):
    """The places of the inputs to differentiate."""
    return [i for i, x in enumerate(case.inputs) if x is not None and x.dtype.kind == "f" and np.isfinite(x).all()]


def new_program():
    program = sg.Program()
    program.random_seed = 0
    return program


def assert_close(got, expected, tolerance=1e-10):
    assert len(got) == len(expected)
    for a, b in zip(map(np.asarray, got), map(np.asarray, expected)):
        assert a.shape == b.shape
        scale = np.abs(b[np.isfinite(b)].astype("float64")).max(initial=1)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * scale)
