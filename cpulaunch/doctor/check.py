"""The result of one check."""

from __future__ import annotations

from typing import NamedTuple

OK = "ok"
INFO = "info"  # optional, or not knowable here
WARN = "warn"  # the job will run, but slower or at some risk
FAIL = "fail"  # the job will not run as planned


class Check(NamedTuple):
    name: str
    status: str
    summary: str
    fix: str = ""
