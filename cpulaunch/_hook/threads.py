"""Decides between the planned thread count and the script's own.

Config: `ours` (the thread variables that we set), `defaults` (whether nobody asked for their values),
`rank` (whether the cores are shared out among ranks already), `force` (--force-threads) and `quiet`.
"""

from __future__ import annotations

import os
import sys

from .imports import before_import
from .notices import notices
from .patching import patch
from .safety import is_main, say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

DECIDING = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")  # torch's count follows these


def install(config: dict[str, Any]) -> None:
    notices.quiet = config["quiet"]
    variables = _Variables(config["ours"], config["rank"])
    for module in ("numpy", "torch"):
        before_import(module, variables.withdraw_if_overridden)
    if config["defaults"]:
        variables.act_as_defaults()
    if config["force"]:
        _force_count()


class _Variables:
    def __init__(self, ours: dict[str, str], rank: bool) -> None:
        self._ours, self._rank = ours, rank
        self._intact_at_start = not self._overridden()

    def _is_ours(self, name: object) -> bool:
        try:
            return isinstance(name, str) and self._ours[name] == os.environ[name]
        except KeyError:
            return False

    def _overridden(self) -> list[str]:
        return [name for name in DECIDING if name in self._ours and not self._is_ours(name)]

    def withdraw_if_overridden(self) -> None:
        """Before torch or numpy reads them. Our MKL_NUM_THREADS would win over the script's OMP_NUM_THREADS."""
        if overridden := self._overridden():
            name = overridden[0]
            if self._intact_at_start and is_main() and name in os.environ:
                notices.tell(f"the script's {name}={os.environ[name]} wins over the planned {self._ours[name]}")
            for name in filter(self._is_ours, self._ours):
                del os.environ[name]
            self._ours = {}

    def act_as_defaults(self) -> None:
        """Whoever reads a variable gets our value. Whoever asks whether it is still free to set is told that it is."""

        def setdefault(inner: Any) -> Any:
            def setdefault(environ: Any, key: Any, value: Any) -> Any:
                if environ is os.environ and self._is_ours(key):
                    environ[key] = value
                return inner(environ, key, value)

            return setdefault

        def contains(inner: Any) -> Any:
            def __contains__(environ: Any, key: Any) -> Any:
                if self._is_ours(key) and _asks_not_in(caller := sys._getframe(1)):
                    # Lightning would divide a rank's own cores by the number of ranks again.
                    return self._rank and "lightning" in _package(caller)
                return inner(environ, key)

            return __contains__

        def get(inner: Any) -> Any:
            def get(environ: Any, key: Any, default: Any = None) -> Any:
                # joblib passes each worker's share of the cores as the default.
                if self._is_ours(key) and _package(sys._getframe(1)) == "joblib":
                    return default
                return inner(environ, key, default)

            return get

        for name, wrap in (("setdefault", setdefault), ("__contains__", contains), ("get", get)):
            patch("threads", f"os:_Environ.{name}", wrap)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _asks_not_in(frame: FrameType) -> bool:
    """`not in` comes before setting a variable, as in torchrun and Lightning, and `in` before reading one."""
    from opcode import opname

    operation, inverted = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return opname[operation] == "CONTAINS_OP" and inverted == 1


def _force_count() -> None:
    told = False

    def wrap(inner: Any) -> Any:
        def set_num_threads(count: int) -> None:
            nonlocal told
            planned = sys.modules["torch"].get_num_threads()
            if not is_main() or type(count) is not int or count < 1:  # workers and pools must be able to drop to one
                inner(count)
            elif not told and count != planned:
                told = True
                say(f"--force-threads: keeping {planned} threads, where the script asks for {count}")

        return set_num_threads

    patch("threads", "torch:set_num_threads", wrap)
