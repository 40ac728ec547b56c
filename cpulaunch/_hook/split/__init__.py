"""--split: each call of a model is divided along the batch, among threads with cores of their own.

The first call with given shapes and flags runs whole and is recorded (`trace`). `proof` follows the batch through
its operators by the `rules`. Later calls run in shards (`forward`), which must repeat those operators (`shard`) and
leave Python's objects alone (`state`); otherwise the attempt is dropped, and the call runs whole.
"""

from __future__ import annotations

import sys

from ..core.imports import after_import
from ..core.notices import notices
from ..core.safety import is_main

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install(config: dict[str, Any]) -> None:
    def start(torch: Any) -> None:
        if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 10):  # earlier ones count references otherwise
            notices.tell(f"--split needs torch 2.10 or newer; {sys.executable} has {torch.__version__}")
        elif is_main():
            from ..core.models import intercept_models
            from .model import handlers

            intercept_models("split", *handlers(config))

    notices.quiet = config["quiet"]
    after_import("torch", start)
