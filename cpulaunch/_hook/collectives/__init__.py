"""--shm-allreduce: sends DDP's gradients and the script's all_reduce through shared memory, not gloo's sockets."""

from __future__ import annotations

from ..core.imports import after_import
from ..core.notices import notices
from ..core.torch_internals import is_too_old


def install(config: dict[str, bool]) -> None:
    def start(torch: object) -> None:
        if not is_too_old(torch):
            from . import all_reduce

            all_reduce.install()

    notices.quiet = config["quiet"]
    after_import("torch", start)
