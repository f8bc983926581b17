import gc
import os
import sys
import tempfile

import pytest


def pytest_configure(config):
    # Parallel test workers inherit the folder and share its kernels; the user's own cache is left alone.
    if "STATICGRAPH_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="staticgraph-tests-")
        os.environ["STATICGRAPH_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)
    # Many tests start a Python, and without __pycache__ each would compile the whole package again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # The workers already fill the cores, and idle BLAS and OpenMP threads spin.
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The tests and the libraries that they import live to the end, so the cycle collector need not scan them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def pytest_runtest_setup(item):
    for marker, is_met in (("posix", os.name == "posix"), ("linux", sys.platform == "linux")):
        if item.get_closest_marker(marker) and not is_met:
            pytest.skip(f"needs {marker}")


@pytest.fixture(params=os.environ.get("TEST_BACKENDS", "numpy,native").split(","))
def backend(request):
    return request.param
