"""The profile entry that a tuning run starts from and saves to."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any

from cpulaunch.errors import UserError
from cpulaunch.model import Target
from cpulaunch.profile.file import Entry, read_entries, save_entry
from cpulaunch.profile.lookup import FILE_NAME, best_entry, distrust, profile_path, script_key
from cpulaunch.settings.accelerations import FAST


class Destination:
    """Checked before the first trial, so that no budget is spent on a result that cannot be kept."""

    def __init__(self, target: Target, machine: str, choice: str | None, saving: bool) -> None:
        found = profile_path(target, choice)
        self.path = found or FILE_NAME
        self.saving = saving and (choice is None or found is not None)
        self._key = (script_key(target, os.path.dirname(self.path)), target.args, machine)
        self.in_use: Entry | None = None  # What a plain launch uses today.
        if found and os.path.exists(found):
            reason = distrust(found)
            if reason and self.saving:
                raise UserError(f"{found} {reason}, or name another file with --profile")
            self.in_use = None if reason else best_entry(read_entries(found), *self._key)
        folder = os.path.dirname(os.path.realpath(self.path))
        if self.saving and not os.access(folder, os.W_OK):
            raise UserError(
                f"cannot write a profile in {folder!r}; name another place with --profile, or pass --no-save"
            )

    def divide(self, searched: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The entry's settings that stay as they are, and those that are searched anew."""
        values = dict(self.in_use.settings) if self.in_use else {}
        if values.pop("fast", False):
            values = {**dict.fromkeys(FAST, True), **values}
        kept = {name: value for name, value in values.items() if name not in searched}
        return kept, {name: value for name, value in values.items() if name in searched}

    def save(self, settings: Mapping[str, Any], note: str) -> None:
        save_entry(self.path, *self._key, settings, note)
