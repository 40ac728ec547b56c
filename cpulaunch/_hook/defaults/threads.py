"""Decides between the planned thread count and the script's own.

Config: `ours` (the thread variables that we set), `defaults` (whether nobody asked for their values),
`rank` (whether the cores are shared out among ranks already), `force` (--force-threads) and `quiet`.
"""

from __future__ import annotations

import os
import sys

from ..core.imports import before_import
from ..core.notices import notices
from ..core.patching import patch
from ..core.safety import is_main, say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType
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
        self._answers: dict[tuple[CodeType, int, str], bool] = {}
        self._intact_at_start = not self._overridden()

    def _is_ours(self, name: object) -> bool:
        try:
            return type(name) is str and name in self._ours and self._ours[name] == os.environ[name]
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
                return not self._seems_unset(key) and inner(environ, key)

            return __contains__

        def get(inner: Any) -> Any:
            def get(environ: Any, key: Any, default: Any = None) -> Any:
                return default if self._seems_unset(key) else inner(environ, key, default)

            return get

        for name, wrap in (("setdefault", setdefault), ("__contains__", contains), ("get", get)):
            patch("threads", f"os:_Environ.{name}", wrap)

    def _seems_unset(self, name: Any) -> bool:
        if not self._is_ours(name):
            return False
        caller = sys._getframe(2)
        if caller.f_back and _package(caller) == "os":  # getenv
            caller = caller.f_back
        if "lightning" in _package(caller) and self._rank:  # it would divide a rank's cores by the ranks again
            return False
        place = (caller.f_code, caller.f_lasti, name)
        if place not in self._answers:  # joblib passes each worker's share of the cores as the default
            self._answers[place] = _package(caller) == "joblib" or _chooses_a_default(*place)
        return self._answers[place]


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _chooses_a_default(code: CodeType, offset: int, name: str) -> bool:
    """Whether the code that asks about a variable at this offset goes on to set it, or torch's count in its place."""
    import dis

    instructions = list(dis.get_instructions(code))
    # Python 3.11 may point into the cache that follows an instruction.
    asking, *rest = instructions[sum(each.offset <= offset for each in instructions) - 1 :]
    if (asking.opname, asking.arg) == ("CONTAINS_OP", 1) and any(each.argval == "set_num_threads" for each in rest):
        return True  # `not in`
    branched = False
    for first, second, third in zip(rest, rest[1:], rest[2:]):
        branched = branched or "_IF_" in first.opname
        if first.opname == "POP_TOP" and not branched:
            return False  # the statement has only shown the value
        same_key = second.argval == name if name in code.co_consts else second.opname != "LOAD_CONST"
        if first.argval == "environ" and same_key and third.opname == "STORE_SUBSCR":
            return True
    return False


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
