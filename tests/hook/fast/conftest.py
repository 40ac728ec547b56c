import pytest


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    """Threads that spin are very slow on a busy machine. Tests of threads ask for them."""
    import torch

    from tests.hook.fast.support import threads

    torch.manual_seed(0)
    with threads(1):
        yield
