"""Reads the CSV file of --runs, as people type it and spreadsheets save it."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from cpulaunch.console import say
from cpulaunch.errors import UserError, shown
from cpulaunch.files import read_text
from cpulaunch.sweep.template import Values, check_names, plain_name

MAX_RUNS = 100_000
_MAX_BYTES = 64 << 20
_MAX_LINES = 3 * MAX_RUNS
_MAX_LINE_LENGTH = 1 << 20
_MAX_COLUMNS = 16_384  # a spreadsheet's
_MAX_CELLS = 3_000_000
_MAX_TITLE_ROWS = 40
_DELIMITERS = ",;\t|"
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,_]*([eE][-+]?\d+)?%?")
_FOR_A_NUMBER = re.compile(r"none|null|auto|default|all|full|max|true|false|on|off|nan|[-+]?inf", re.IGNORECASE)
_UNIT = re.compile(r"\[[^\d,]*\]|\([^\d,]*\)|[\[(]?1/[^\W\d]+[\])]?|%")
_TOTAL = re.compile(r"((grand |sub)?totals?|summe|gesamt|totale)\s*:?", re.IGNORECASE)
_STATISTIC = re.compile(r"(sum|mean|average|avg|median|count)\s*:?", re.IGNORECASE)


class _Row(NamedTuple):
    line: int  # on which it starts
    cells: list[str]
    is_comment: bool = False


def read_rows(path: str, wanted: Collection[str], decimal_comma: bool = False) -> list[Values]:
    """`wanted` are the names in the command's braces."""
    name = shown(path, 200)
    if path.lower().endswith((".xlsx", ".xls", ".ods", ".numbers")):
        raise UserError(f"--runs: {name} is a workbook; save it as CSV")
    lines = _lines(read_text(path, "runs file", _MAX_BYTES), name)
    delimiter, header_line = _layout(lines, wanted)
    if sum(line.count(delimiter) + 1 for line in lines) > _MAX_CELLS:
        raise UserError(f"{name} has over {_MAX_CELLS:,} cells, which is the limit; divide it")
    found = _rows(lines, delimiter, name, header_line)
    header = [plain_name(cell) for cell in next(found, _Row(0, [])).cells]
    # pandas writes its index as a first column without a name.
    columns = {index: name for index, name in enumerate(header) if name and not name.startswith("#")}
    check_names(list(columns.values()))
    rows, commented, width = list[_Row](), list[_Row](), max(columns, default=0) + 1
    unnamed = [index for index, name in enumerate(header) if index and not name]
    for row in found:
        cells = row.cells
        if row.is_comment:
            commented += [row] * (len(cells) >= width and all(cells[index] for index in columns))
        elif plain_name(cells[0]) != header[0] or list(map(plain_name, cells)) != header:  # as in two files joined
            if len(rows) == MAX_RUNS:
                raise UserError(f"{name} has over {MAX_RUNS:,} runs, which is the limit; divide it")
            if stray := next(filter(None, [*(cells[i] for i in unnamed if i < len(cells)), *cells[len(header) :]]), ""):
                fix = f"quote values that hold {delimiter!r}"
                raise UserError(f"{name}, line {row.line}: {shown(stray)} is in no named column; {fix}")
            rows.append(row)
    for row in rows:
        if len(row.cells) < width:
            missing = shown(header[len(row.cells)])
            raise UserError(f"{name}, line {row.line} has no value for {missing}; give it one, or put # before it")
    _tell(name, commented, 'is left out as a comment; a value that starts with # goes in "quotes"')
    rows = _without_units_and_totals(rows, columns, name)
    if not rows or not columns:
        raise UserError(f"{name} has no runs; write the parameters' names in a row, and a row for each run")
    runs = [{name: row.cells[index] for index, name in columns.items()} for row in rows]
    for row, run in zip(rows, runs):
        for key in [key for key, cell in run.items() if "," in cell and _DECIMAL_COMMA.fullmatch(cell)]:
            if decimal_comma:
                run[key] = run[key].replace(",", ".")
            elif delimiter != "," or run[key].startswith("0,"):
                fix = "if it is a number, add --decimal-comma"
                say(f"{name}, line {row.line}: {shown(run[key])} is passed on as it is; {fix}")
                return runs
    return runs


def _lines(text: str, name: str) -> list[str]:
    """Without the empty rows at the end, of which a spreadsheet may save a million."""
    if text.count("\n") > _MAX_LINES:
        text = text[: (text + "\n").index("\n", len(text.rstrip("\n " + _DELIMITERS)))]
    if text.count("\n") > _MAX_LINES:
        raise UserError(f"{name} has over {_MAX_LINES:,} lines, which is the limit; remove empty rows, or divide it")
    lines = text.split("\n")
    if max(map(len, lines)) > _MAX_LINE_LENGTH:
        raise UserError(f"{name} has a line of over {_MAX_LINE_LENGTH >> 20} MiB; write a row for each run")
    return lines


def _layout(lines: Sequence[str], wanted: Collection[str]) -> tuple[str, int]:
    """The delimiter, and the header's line. That row names the most placeholders; titles may stand above it."""
    choices = []
    for delimiter in _DELIMITERS:
        try:
            for row in itertools.islice(_rows(lines[:1000], delimiter, ""), _MAX_TITLE_ROWS):
                named = len({name for name in map(plain_name, set(row.cells[:1000])) if name in wanted})
                # A header may start with a column of notes, and a comment may mention the names.
                choices.append(((named, not row.is_comment, -row.line, len(row.cells)), delimiter, row.line))
        except UserError:
            continue
    return max(choices, key=lambda choice: choice[0], default=((), ",", 1))[1:]


def _rows(lines: Sequence[str], delimiter: str, name: str, header_line: int = 0) -> Iterator[_Row]:
    """Each row that is not empty, from the header on."""
    line, is_comment = max(header_line, 1), False

    def source() -> Iterator[str]:
        nonlocal is_comment
        for number, text in enumerate(lines[line - 1 :], line):
            if number == line:
                is_comment = number != header_line and text.lstrip().startswith("#")
            yield (text.replace('"', "") if is_comment else text) + "\n"
        if line <= len(lines):
            raise csv.Error("a quote is never closed")

    skipped, reader = line - 1, csv.reader(source(), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if len(row) > _MAX_COLUMNS:
                raise UserError(f"{name}, line {line} has over {_MAX_COLUMNS:,} columns; write a row for each run")
            if any(cells := list(map(str.strip, row))):
                # A spreadsheet quotes a comment that holds the delimiter.
                is_alone = cells[0].startswith("# ") and not any(cells[1:])
                yield _Row(line, cells, is_comment or is_alone)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{name}, line {line}: {error}; check its quotes") from None


def _without_units_and_totals(rows: list[_Row], columns: Mapping[int, str], name: str) -> list[_Row]:
    """They show by their text in columns of numbers. Where that may be a value, the row runs, and a line says so."""
    sample = rows[:100]
    numeric = [i for i in columns if 2 * sum(bool(_NUMBER.fullmatch(row.cells[i])) for row in sample) >= len(sample)]
    kept, left_out, doubtful = list[_Row](), list[_Row](), list[_Row]()
    for row in rows:
        cells = row.cells
        others = [cells[i] for i in numeric if not (_NUMBER.fullmatch(cells[i]) or _FOR_A_NUMBER.fullmatch(cells[i]))]
        texts, is_last = list(filter(None, others)), row is rows[-1]
        has_no_number = bool(numeric) and len(others) == len(numeric)
        at_an_end = len(rows) > 1 and (is_last or row is rows[0])
        is_units = at_an_end and ((len(numeric) > 1 and len(rows) > 2) or all(map(_UNIT.fullmatch, texts)))
        is_total = any(_TOTAL.fullmatch(text) or _STATISTIC.fullmatch(text) for text in texts) or (
            len(rows) > 2 and is_last and _has_own_total(row, rows[:-1])
        )
        if is_total or (texts and has_no_number and is_units):
            left_out.append(row)
            continue
        kept.append(row)
        if (has_no_number and len(rows) > 1) or any(map(_TOTAL.fullmatch, cells)) or (is_last and _is_odd_end(rows)):
            doubtful.append(row)
    _tell(name, left_out, "is left out as units, totals or a note")
    _tell(name, doubtful, "is unlike the other rows, and runs; if it is no run, put # before it")
    return kept


def _has_own_total(last: _Row, above: Sequence[_Row]) -> bool:
    """Not where `total` is one of the values that are tried."""
    labels = set(filter(_TOTAL.fullmatch, last.cells))
    return bool(labels) and all(labels.isdisjoint(row.cells) for row in above)


def _is_odd_end(rows: Sequence[_Row]) -> bool:
    """Whether the last row has a gap or a word like `Mean` where no other has."""
    odd = [(index, cell) for index, cell in enumerate(rows[-1].cells) if not cell or _STATISTIC.fullmatch(cell)][:20]
    return len(rows) > 2 and any(
        all(row.cells[index : index + 1] not in ([], [cell]) for row in rows[:-1]) for index, cell in odd
    )


def _tell(name: str, rows: Sequence[_Row], what: str) -> None:
    if rows:
        more = ", ".join(str(row.line) for row in rows[1:10]) + ", ..." * (len(rows) > 10)
        also = f" (also line{'s' * (len(rows) > 2)} {more})" * bool(more)
        say(f"{name}, line {rows[0].line}{also}: {shown(','.join(rows[0].cells))} {what}")
