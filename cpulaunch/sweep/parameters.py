"""Where a sweep's values come from: the grid of --param, and the rows of --runs."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Iterable, Sequence

from cpulaunch.errors import UserError, shown
from cpulaunch.sweep.runs_file import MAX_RUNS, read_rows
from cpulaunch.sweep.template import Values, check_names, plain_name

_RANGE = re.compile(r"(-?[0-9]{1,20})\.\.(-?[0-9]{1,20})(?:\.\.0*([1-9][0-9]{0,19}))?")
_MEANT_AS_A_RANGE = re.compile(r"-?\d[\d.eE+-]{0,50}\.\.[-.]?\d[\d.eE+-]*")


def combinations(grid: Sequence[str], path: str | None, wanted: Collection[str], decimal_comma: bool) -> list[Values]:
    """Each row of the file with each point of the grid. `wanted` are the names in the command's braces."""
    if not grid and path is None:
        raise UserError("nothing to sweep; give --param NAME=A,B or --runs FILE, before the script's name")
    rows = [{}] if path is None else read_rows(path, wanted, decimal_comma)
    axes = [_axis(text) for text in grid]
    names = [name for name, _ in axes]
    check_names([*rows[0], *names])
    count = len(rows) * math.prod(len(values) for _, values in axes)
    if count > MAX_RUNS:
        raise UserError(f"these parameters make over {MAX_RUNS:,} runs, which is the limit; divide the sweep")
    points = [dict(zip(names, point)) for point in itertools.product(*(values for _, values in axes))]
    return [{**row, **point} for row in rows for point in points]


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
    expanded = (one for value in values for one in _expanded(value.strip()))
    return plain_name(name), list(itertools.islice(expanded, MAX_RUNS + 1))


def _expanded(value: str) -> Iterable[str]:
    """FIRST..LAST[..STEP] as bash reads it in braces: with both ends, and with the zeros of 00..10."""
    found = _RANGE.fullmatch(value)
    if not found:
        if _MEANT_AS_A_RANGE.fullmatch(value):
            raise UserError(f"--param: {shown(value)} is no range of whole numbers like 0..9; list the values")
        return [value]
    ends = found[1], found[2]
    (first, last), step = map(int, ends), int(found[3] or 1)
    width = max(map(len, ends)) if any(re.match(r"-?0\d", end) for end in ends) else 0
    numbers = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
    return (str(number).zfill(width) for number in numbers)
