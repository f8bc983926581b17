"""A quick run of tools/fuzz/training.py, and proof that it finds a gradient that is off by a thousandth."""

import pytest

from staticgraph.passes.optimize import loops, products
from staticgraph.passes.tiling import rows
from tools.fuzz.compare import Mismatch
from tools.fuzz.training import check_training


def test_a_tiled_training_step_has_the_gradients_of_eager_mode():
    counts, _ = check_training(0)
    assert counts["with tiles"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 11))
def test_a_random_training_step_has_the_gradients_of_eager_mode(seed):
    check_training(seed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "name", "seed"),
    [(rows, "SUM", 0), (loops, "MATMUL", 3), (products, "MATMUL", 2)],
    ids=["tile sums", "a loop's product", "a swapped product"],
)
def test_a_planted_bug_is_found(monkeypatch, module, name, seed):
    right = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *operands, **attrs: right(*operands, **attrs) * 1.001)
    with pytest.raises(Mismatch, match="native"):
        check_training(seed)
