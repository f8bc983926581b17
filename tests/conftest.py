import os
import tempfile

import pytest


def pytest_configure(config):
    # Parallel test workers inherit the folder and share its kernels; the user's own cache is left alone.
    if "STATICGRAPH_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="staticgraph-tests-")
        os.environ["STATICGRAPH_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)


@pytest.fixture(params=["numpy", "native"])
def backend(request):
    return request.param
