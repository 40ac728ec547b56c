"""Says so if a library that the plan preloads does not act.

Config: for each option, like "--allocator mimalloc", a function that its library must provide, and part of its name.
"""

from __future__ import annotations

import os

from ..core.imports import before_first_import
from ..core.notices import notices
from ..core.safety import is_main


def _provider(symbol: str) -> str:
    """The name of the file whose `symbol` torch will call."""
    import ctypes

    process, found = ctypes.CDLL(None), (ctypes.c_char_p * 4)()  # a Dl_info, whose first field is the path
    process.dladdr(getattr(process, symbol, None), found)
    return os.path.basename(os.fsdecode(found[0] or b""))


def install(config: dict[str, list[str]]) -> None:
    def check() -> None:
        for option, (symbol, stem) in config.items() if is_main() else ():
            if stem in _provider(symbol):
                continue
            if stem in os.environ.get("LD_PRELOAD", ""):
                cause = f"this build does not provide {symbol}, or another library comes first; try another build"
            else:
                cause = "the job has replaced LD_PRELOAD; add to that variable instead"
            notices.tell(f"{option} does not act: {cause}")

    before_first_import(["torch"], check)
