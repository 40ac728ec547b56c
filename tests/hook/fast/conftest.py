from pathlib import Path

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """scripts/check_native.py runs these again with other builds. Calls that are left to torch would show nothing."""
    for item in items:
        in_process = Path(__file__).parent in item.path.parents and "launch" not in item.fixturenames
        slow = any(word in item.name for word in ("unusual", "compile", "independent"))
        if in_process and not slow and {"installed", "assert_like_torch"} & set(vars(item.module)):
            item.add_marker(pytest.mark.kernels)


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    """Threads that spin are very slow on a busy machine. Tests of threads ask for them."""
    import torch

    from tests.hook.fast.support import threads

    torch.manual_seed(0)
    with threads(1):
        yield
