"""--bf16, --compile and --ipex, which apply to a model's whole call."""

from __future__ import annotations

from ..core.imports import after_import
from ..core.notices import notices
from ..core.torch_internals import is_too_old

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install(config: dict[str, Any]) -> None:
    def start(torch: Any) -> None:
        if not is_too_old(torch):
            from . import model

            model.install(config["use"])

    notices.quiet = config["quiet"]
    after_import("torch", start)
