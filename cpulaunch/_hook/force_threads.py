"""--force-threads: the planned thread count wins over torch.set_num_threads in the script."""

from __future__ import annotations

import functools
from typing import Any

from .imports import after_import
from .safety import is_main, say


def install(config: object) -> None:
    after_import("torch", _hold_count)


def _hold_count(torch: Any) -> None:
    original = torch.set_num_threads
    told = False

    @functools.wraps(original)
    def set_num_threads(count: int) -> None:
        nonlocal told
        if not is_main():  # DataLoader workers and pools must be able to drop to one thread
            original(count)
        elif not told and count != torch.get_num_threads():
            told = True
            say(f"--force-threads: keeping {torch.get_num_threads()} threads, where the script asks for {count}")

    torch.set_num_threads = set_num_threads
