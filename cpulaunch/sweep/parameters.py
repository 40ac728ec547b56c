"""Where a sweep's values come from: --param, and a CSV file as spreadsheets save it."""

from __future__ import annotations

import csv
import io
import itertools
import math
import re
from collections.abc import Collection, Iterator, Sequence

from cpulaunch.console import say
from cpulaunch.errors import UserError, shown
from cpulaunch.files import read_text

MAX_RUNS = 100_000
_MAX_FILE_BYTES = 64 << 20
_MAX_TITLE_ROWS = 20
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")

Values = dict[str, str]  # by the parameter's plain name


def plain_name(name: str) -> str:
    """`Learning Rate`, `learning-rate` and `learning_rate` are one parameter."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def combinations(grid: Sequence[str], path: str | None, wanted: Collection[str], decimal_comma: bool) -> list[Values]:
    """Each row of the file with each point of the grid. `wanted` are the names in the command's braces."""
    if not grid and path is None:
        raise UserError("nothing to sweep; give --param NAME=A,B or --runs FILE, before the script's name")
    rows = [{}] if path is None else read_rows(path, wanted, decimal_comma)
    axes = [_axis(text) for text in grid]
    names = [name for name, _ in axes]
    _check_names([*rows[0], *names])
    count = len(rows) * math.prod(len(values) for _, values in axes)
    if count > MAX_RUNS:
        raise UserError(f"these parameters make over {MAX_RUNS:,} runs, which is the limit; divide the sweep")
    points = [dict(zip(names, point)) for point in itertools.product(*(values for _, values in axes))]
    return [{**row, **point} for row in rows for point in points]


def _check_names(names: list[str]) -> None:
    seen = set()
    for name in names:
        if "{" in name or "}" in name:
            raise UserError(f"a parameter cannot be named {shown(name)}; leave out the braces")
        if name in seen:
            raise UserError(f"the parameter {shown(name)} is given twice; give it once, with all of its values")
        seen.add(name)


def _axis(text: str) -> tuple[str, list[str]]:
    name, equals, listed = text.partition("=")
    if not equals or not name.strip():
        raise UserError(f"--param: {shown(text)} is not a name with values; write it like lr=1e-3,3e-4")
    values, depth = [""], 0
    for piece in re.findall(r"\\,|[\s\S]", listed):
        depth = max(depth + (piece in "([{") - (piece in ")]}"), 0)
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece[-1]
    if depth and "," in values[-1]:
        raise UserError(f"--param: {shown(text)} has an open bracket; close it, or list such values with --runs")
    if not all(map(str.strip, values)):
        raise UserError(f"--param: {shown(text)} has an empty value; remove the spare comma, or use --runs")
    return plain_name(name), [value.strip() for value in values]


def read_rows(path: str, wanted: Collection[str], decimal_comma: bool = False) -> list[Values]:
    if path.lower().endswith((".xlsx", ".xls", ".ods", ".numbers")):
        raise UserError(f"--runs: {shown(path, 200)} is a workbook; save it as CSV")
    text = read_text(path, "runs file", _MAX_FILE_BYTES)
    delimiter, header_line = _layout(text, wanted)
    lines = (row for row in _cells(text, delimiter, path) if row[0] >= header_line)
    header = [plain_name(cell) for cell in next(lines, (0, []))[1]]
    # pandas writes its index as a first column without a name.
    columns = {index: name for index, name in enumerate(header) if name and not name.startswith("#")}
    _check_names(list(columns.values()))
    rows: list[Values] = []
    has_warned = False
    for line, cells in lines:
        where = f"{shown(path, 200)}, line {line}"
        if plain_name(cells[0]) == header[0] and list(map(plain_name, cells)) == header:
            continue  # two files joined
        if len(cells) <= max(columns, default=0):
            if cells[0].startswith("#"):
                continue
            raise UserError(f"{where} has no value for {shown(header[len(cells)])}; give every column one")
        if cells[0].startswith("#") and len(columns) > 1 and not any(cells[1:]):
            continue
        for index, cell in enumerate(cells):
            if cell and index and not "".join(header[index : index + 1]):
                raise UserError(f"{where}: {shown(cell)} is in no named column; quote values that hold {delimiter!r}")
            if index in columns and _DECIMAL_COMMA.fullmatch(cell):
                if decimal_comma:
                    cells[index] = cell.replace(",", ".")
                elif not has_warned and (delimiter != "," or cell.startswith("0,")):
                    has_warned = True
                    say(f"{where}: {shown(cell)} is passed on as it is; if it is a number, add --decimal-comma")
        if len(rows) == MAX_RUNS:
            raise UserError(f"{shown(path, 200)} has over {MAX_RUNS:,} runs, which is the limit; divide it")
        rows.append({name: cells[index] for index, name in columns.items()})
    if not rows or not columns:
        raise UserError(f"{shown(path, 200)} has no runs; write the parameters' names in a row, and a row for each run")
    return rows


def _layout(text: str, wanted: Collection[str]) -> tuple[str, int]:
    """The delimiter, and the header's line. That row names the most placeholders; titles may stand above it."""
    start = text[: 1 << 20]
    choices = []
    for delimiter in ",;\t|":
        try:
            for line, cells in itertools.islice(_cells(start, delimiter, ""), _MAX_TITLE_ROWS):
                named = len({name for name in map(plain_name, cells) if name in wanted})
                choices.append(((named, -line, len(cells)), delimiter, line))
        except UserError:
            continue
    return max(choices, key=lambda choice: choice[0], default=((), ",", 0))[1:]


def _cells(text: str, delimiter: str, path: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line on which it starts."""
    # An open quote takes in the rest of the file, and so this last row too.
    reader = csv.reader(io.StringIO(text + "\n\n"), delimiter=delimiter, skipinitialspace=True)
    line, last_line = 1, text.count("\n") + 2
    try:
        for row in reader:
            if row and reader.line_num == last_line:
                raise csv.Error("a quote is never closed")
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{shown(path, 200)}, line {line}: {error}; check its quotes") from None
