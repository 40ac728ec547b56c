"""Rows of results on a terminal, as CSV and as Markdown. The user's text stays text in each."""

from __future__ import annotations

import csv
import io
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

LOG_WIDTH = 130
_SIGNED_NUMBER = re.compile(r"[-+]([.,]?\d[\d.,]*([eE][-+]?\d+)?%?|inf)")


def result_console(stderr: bool = False) -> Console:
    """Reads no markup in what it prints, and is wide where it writes to a log."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    width = None if sys.stdout.isatty() else LOG_WIDTH
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def plain_table(headings: Sequence[str], left: Collection[int]) -> Table:
    """`left` holds the numbers of the columns that are aligned left. Only the first column wraps."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index in left else "right", overflow="fold", no_wrap=index > 0)
    return table


def _not_a_formula(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. Numbers stay numbers."""
    is_text = isinstance(value, str) and not _SIGNED_NUMBER.fullmatch(value)
    return "'" + value if is_text and value.lstrip(" ")[:1] in tuple("=+-@\t\r\n") else value


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """The columns are the rows' keys, in the order in which they first appear."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    lines: list[list[Any]] = [columns, *([row.get(name) for name in columns] for row in rows)]
    csv.writer(text).writerows(map(_not_a_formula, line) for line in lines)
    return text.getvalue()


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~#!$])", r"\\\1", " ".join(text.split()))


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]], left: Collection[int]) -> str:
    lines = ["| " + " | ".join(map(markdown_text, cells)) + " |" for cells in (headings, *rows)]
    rule = "|".join("---" if index in left else "--:" for index in range(len(headings)))
    return "\n".join([lines[0], f"|{rule}|", *lines[1:]])
