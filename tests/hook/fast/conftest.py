from pathlib import Path

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes them all, so that the C sources are built once."""
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.xdist_group("kernels"))


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    """Threads that spin are very slow on a busy machine. Tests of threads ask for them."""
    import torch

    from tests.hook.fast.support import threads

    torch.manual_seed(0)
    with threads(1):
        yield
