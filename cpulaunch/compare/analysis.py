"""Turns raw results into rows, verdicts and remarks."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from dataclasses import dataclass

from cpulaunch.compare.results import Launch, Results, Run
from cpulaunch.trials import statistics as stats
from cpulaunch.trials.measurement import OK, REFUSED, loss_shift
from cpulaunch.trials.statistics import Ratio

MOST_ROUNDS = 200
BASELINE, NOT_RUN = "baseline", "not run"


@dataclass(frozen=True)
class Row:
    name: str
    command: str
    verdict: str  # Of the statistics, or how the variant failed.
    values: dict[int, float]  # By round.
    median: float | None = None
    ratio: Ratio | None = None  # Of speed, to the baseline.
    peak_bytes: int | None = None
    failures: int = 0
    loss_shift: float | None = None
    note: str = ""
    traceback: str = ""  # Of its last failure.

    @property
    def speed(self) -> float | None:
        return 1.0 if self.verdict == BASELINE else self.ratio.estimate if self.ratio else None


@dataclass(frozen=True)
class Report:
    results: Results
    rows: list[Row]
    unit: str
    baseline: Row | None
    winner: Row | None
    noise: float | None
    conclusion: str
    remarks: list[str]
    took_turns: bool

    @property
    def rounds_wanted(self) -> int:
        """To find the gain that turns promise, under the noise that was seen."""
        if not (self.took_turns and self.noise):
            return 0
        return stats.rounds_needed(len(self.rows) - 1, stats.GAIN_IN_TURNS, self.noise)


def _good(runs: list[Run]) -> dict[int, Run]:
    return {run.round: run for run in runs if run.result.status == OK}


def _values(runs: list[Run]) -> dict[int, float]:
    return {run.round: run.result.value for run in runs if run.result.status == OK and run.result.value}


def _ratio(results: Results, first: dict[int, float], second: dict[int, float], error_rate: float) -> Ratio | None:
    speed = results.method.speed
    pairs = [(speed(first[number]), speed(second[number])) for number in first if number in second]
    return stats.paired_ratio(pairs, error_rate) if pairs else None


def _is_seeded(runs: list[Run]) -> bool:
    """Whether the same launch gives the same loss. If not, a variant's loss says nothing."""
    results = [run.result for run in _good(runs).values()]
    return all(abs(loss_shift(result, results[0]) or 0) < 0.01 for result in results)


def _row(results: Results, launch: Launch, baseline: str | None, error_rate: float, margin: float) -> Row:
    source = launch.same_as or launch.name
    runs, reference = results.runs_of(source), results.runs_of(baseline or "")
    values, good = _values(runs), _good(runs)
    failed = [run.result for run in runs if run.result.status != OK]
    notes = [f"same plan here as {launch.same_as}"] if launch.same_as else []
    if launch.refusal:
        return Row(launch.name, launch.command, REFUSED, {}, note=launch.refusal)
    traceback = failed[-1].traceback if failed else ""
    if not values:
        verdict = failed[-1].status if failed else NOT_RUN
        note = "; ".join(notes + [result.detail for result in failed[-1:]])
        return Row(launch.name, launch.command, verdict, {}, failures=len(failed), note=note, traceback=traceback)
    if failed:
        notes.append(f"{len(failed)} of {len(runs)} runs failed ({failed[-1].status}, {failed[-1].detail})")
    ratio = None if source == baseline else _ratio(results, values, _values(reference), error_rate)
    verdict = BASELINE if source == baseline else ratio.verdict(margin) if ratio else stats.INCONCLUSIVE
    shifts = [loss_shift(good[n].result, run.result) for n, run in _good(reference).items() if n in good]
    known = [shift for shift in shifts if shift is not None]
    peak = max(run.result.peak_bytes or 0 for run in good.values()) or None
    shift = statistics.median_high(known) if known and _is_seeded(reference) else None
    median = statistics.median(values.values())
    note = "; ".join(notes)
    return Row(launch.name, launch.command, verdict, values, median, ratio, peak, len(failed), shift, note, traceback)


def _conclusion(results: Results, rows: list[Row], baseline: Row | None) -> tuple[Row | None, str]:
    if baseline is None:
        return None, "No variant could be measured."
    faster = [(row.ratio, row) for row in rows if row.ratio and row.verdict == stats.FASTER and not row.failures]
    if not faster:
        return None, f"No variant is shown to be faster than {baseline.name}."
    ratio, winner = max(faster, key=lambda pair: pair[0].estimate)
    bounds = f"{ratio.low:.2f} to {ratio.high:.2f}"
    text = f"Fastest: {winner.name}, {ratio.estimate:.2f}× {baseline.name} ({bounds})."
    rivals = [row for row in rows if row.ratio and row is not winner and row.values != winner.values]
    error_rate = stats.corrected(len(rivals) * (len(rivals) + 1) // 2)  # The winner was picked from all pairs.
    leads = {row.name: _ratio(results, winner.values, row.values, error_rate) for row in rivals}
    close = [name for name, lead in leads.items() if lead is None or lead.low <= 1]
    if close:
        more = f" and {len(close) - 4} more" if close[4:] else ""
        text += f" It is not shown to beat {'; '.join(close[:4])}{more}."
    return winner, text


def _noise(rows: list[Row], turns: bool) -> float | None:
    """In turns the machine's drift is the same for a whole round, and only what is left matters."""
    if not turns or len(rows) < 2:
        return stats.noise([list(row.values.values()) for row in rows])
    first = rows[0].values
    spread = stats.noise([[value / first[n] for n, value in row.values.items() if n in first] for row in rows[1:]])
    return spread and spread / math.sqrt(2)


def _remarks(results: Results, rows: list[Row], baseline: Row | None, noise: float | None, turns: bool) -> list[str]:
    remarks = []
    if baseline is not None and baseline is not rows[0]:
        remarks.append(f"{rows[0].name} gave no measurement, so ratios are to {baseline.name}.")
    gain = stats.GAIN_IN_TURNS if turns else stats.GAIN_APART
    if noise is not None and noise > stats.NOISY * gain:
        rounds = stats.rounds_needed(len(rows) - 1, gain, noise)
        advice = f"; a {gain:.0%} gain needs about --rounds {rounds}" if rounds > results.rounds else ""
        advice = advice if rounds <= MOST_ROUNDS else "; only very large differences can show"
        remarks.append(f"The machine is noisy: runs of one variant differ by ±{noise:.0%}{advice}.")
    if results.method.measure in ("wall", "metric") and len({launch.ranks for launch in results.launches}) > 1:
        remarks.append("Samples were not counted, so variants with different rank counts may do different work.")
    if not results.finished:
        remarks.append("The comparison is unfinished; the same command resumes it.")
    return remarks


def analyse(results: Results, margin: float = stats.DEFAULT_MARGIN) -> Report:
    measured = [launch.name for launch in results.launches if _values(results.runs_of(launch.name))]
    reference = measured[0] if measured else None
    error_rate = stats.corrected(len(measured) - 1)
    rows = [_row(results, launch, reference, error_rate, margin) for launch in results.launches]
    baseline = next((row for row in rows if row.name == reference), None)
    good = [run.result for run in results.runs if run.result.status == OK]
    turns = sum(result.took_turns for result in good) > len(good) / 2
    noise = _noise([row for row in rows if row.name in measured], turns)
    units = Counter(result.unit for result in good)
    unit = units.most_common(1)[0][0] if units else ""
    winner, conclusion = _conclusion(results, rows, baseline)
    remarks = _remarks(results, rows, baseline, noise, turns)
    return Report(results, rows, unit, baseline, winner, noise, conclusion, remarks, turns)
