"""Tells the user, once, where an opt-in feature could not do what was asked."""

from __future__ import annotations

import os

from .safety import say


class Notices:
    def __init__(self) -> None:
        self.quiet = False
        self._told: set[str] = set()

    def tell(self, text: str) -> None:
        # The ranks of a node run the same script, so the first speaks for all.
        if text not in self._told and not self.quiet and os.environ.get("LOCAL_RANK", "0") == "0":
            self._told.add(text)
            say(text)


notices = Notices()


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0][:160]
