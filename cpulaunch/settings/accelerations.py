"""Opt-in changes to what the script does."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Accelerations:
    pass
