"""Keeps what looks like a secret out of reports, which people pass around."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

HIDDEN = "REDACTED"
_NAME = re.compile(
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|WEBHOOK|(TOKEN|APIKEY|ACCESSKEY)(?![A-Z])"
    r"|(?<![A-Z])(KEYS?|PASS|PW|.+_PWD|PAT|AUTH|AUTHORIZATION|BEARER|COOKIE|DSN|SIGNATURE)(?![A-Z])",
    re.IGNORECASE,
)
_VALUE = re.compile(
    r"://[^/\s]+@"  # a URL with a login
    r"|(?i:(token|key|secret|password|pwd|sig|signature)=)"
    r"|^(hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox.-|AKIA|ASIA|AIza|eyJ)[\w.-]{16,}$|^Bearer |PRIVATE KEY"
)
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z\d+]{24,}=*")
# A script's arguments are judged more narrowly: --sort-key, --eos-token and a commit's hash are no secrets.
_FLAG = re.compile(r"secret|passw|(api|access|wandb).?key|(^-*|hf|hub|auth|access|api)[-_]?token$", re.IGNORECASE)
_HARMLESS = re.compile(r"(?i)\d{0,3}|true|false|yes|no|on|off|none")
_SHORTEST_ALONE = 6  # A shorter value could be any word, so it is hidden only after its name.


class Secrets:
    def __init__(self, variables: Iterable[tuple[str, str]], argv: Sequence[str] = ()) -> None:
        found = [
            (f"{name}=", value)
            for name, value in variables
            if _is_secret(_NAME, name, value) or _RANDOM.fullmatch(value[:2000])
        ]
        for before, word in zip(["", *argv], argv):
            name, equals, value = word.partition("=")
            if equals and _is_secret(_FLAG, name, value):
                found.append((f"{name}=", value))
            elif not word.startswith("-") and _is_secret(_FLAG, before if before.startswith("-") else "", word):
                found.append((f"{before} ", word))
        self._replacements: dict[str, str] = {}
        seen: dict[str, int] = {}
        for lead, value in dict.fromkeys(found):
            seen[lead] = seen.get(lead, 0) + 1  # Variants that differ only in a secret keep different names.
            hidden = HIDDEN + (str(seen[lead]) if seen[lead] > 1 else "")
            kept = lead if len(value) < _SHORTEST_ALONE else ""
            for spelling in (value, value.replace("'", "'\"'\"'")):  # as shlex quotes it
                for quote in ("", "'", '"') if kept else ("",):
                    self._replacements.setdefault(kept + quote + spelling, kept + quote + hidden)
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._replacements, key=len, reverse=True))) or "$^.")

    def hide(self, value: Any) -> Any:
        """In a text, or in the texts of a dictionary."""
        if isinstance(value, dict):
            return {key: self.hide(item) for key, item in value.items()}
        return self._pattern.sub(lambda found: self._replacements[found[0]], value) if isinstance(value, str) else value


def _is_secret(names: re.Pattern[str], name: str, value: str) -> bool:
    return not _HARMLESS.fullmatch(value) and bool(names.search(name[:200]) or _VALUE.search(value[:2000]))
