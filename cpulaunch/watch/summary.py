"""The watcher in plain text: a line for a log, and the verdict."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable

from cpulaunch import cpulist
from cpulaunch.formatting import clock, counted, percent, printable, size, time_span
from cpulaunch.watch.diagnose import MIN_SECONDS, MIN_STEPS, Verdict
from cpulaunch.watch.diagnose.evidence import Finding
from cpulaunch.watch.frames import Frame, Tally, ratio
from cpulaunch.watch.job import START_SECONDS, History

_WORKER_STATES = {"busy": "busy", "idle": "idle", "disk": "waiting for disk"}
_WIDTH = 100


def step_split(use: Tally) -> str:
    step, wait = ratio(use.step_seconds, use.steps), ratio(use.wait_seconds, use.steps)
    if not wait:
        return f"{time_span(step)} a step"
    return f"{time_span(step)} a step = {time_span(step - wait)} compute + {time_span(wait)} waiting for data"


def worker_states(states: Iterable[str]) -> str:
    counts = Counter(states)
    return ", ".join(f"{counts[state]} {label}" for state, label in _WORKER_STATES.items() if counts[state])


def shard_balance(use: Tally) -> str:
    whole = f"{counted(int(use.whole_calls), 'call')} ran unsplit" * bool(use.whole_calls)
    waiting = f"shards wait {percent(use.shard_idle_share)} of their time for the slowest" * bool(use.split_passes)
    return ", ".join(filter(None, (waiting, whole)))


def figures(history: History, frame: Frame) -> list[str]:
    use = frame.all_ranks
    cpus = history.job.all_cpus((history.working_views or history.views).values())
    parts = [f"{ratio(use.run, frame.seconds):.1f} of {counted(len(cpus), 'CPU')} in use"]
    if use.steps:
        parts.append(step_split(use))
    if shards := shard_balance(use):
        parts.append(shards)
    if frame.throttled_periods:
        parts.append(f"throttled in {percent(frame.throttled_share)} of periods")
    return parts


def log_line(history: History, frame: Frame, verdict: Verdict) -> str:
    views = history.views.values()
    parts = [f"watch {clock(history.seconds)}", *figures(history, frame)]
    if workers := worker_states(worker.state for view in views for worker in view.workers):
        parts.append(f"workers {workers}")
    parts.append(f"memory {size(sum(view.rss_bytes for view in views))}")
    if placed := sum(sum(view.bytes_by_node.values()) for view in views):
        parts[-1] += f", {percent(sum(map(history.job.remote_bytes, views)) / placed)} remote"
    parts += [finding.code + f": try {finding.flags}" * bool(finding.flags) for finding in verdict.findings]
    return " | ".join(parts)


def headline(history: History, verdict: Verdict) -> str:
    if verdict.judged:
        return f"{counted(len(verdict.findings), 'problem')} found" if verdict.findings else "no problem found"
    if history.steps or history.job.from_outside:
        steps = f" and {MIN_STEPS} steps" if history.steps else ""
        return f"too short to judge; that takes {MIN_SECONDS:g} s{steps} of steady work"
    return f"too short to judge; no training step was seen, and the first {START_SECONDS:g} s count as start-up"


def titled(finding: Finding, history: History) -> str:
    if len(history.working_views) < 2 or finding.code == "straggler":
        return finding.title
    return f"{finding.title} (rank{'s' * (len(finding.ranks) > 1)} {cpulist.render(finding.ranks)})"


def verdict_text(history: History, verdict: Verdict) -> str:
    lines = [f"verdict after {time_span(history.seconds)}: {headline(history, verdict)}"]
    if verdict.steady.seconds:
        lines += _wrapped("; ".join(figures(history, verdict.steady)), "  ")
    for finding in verdict.findings:
        lines.append(f"  ! {titled(finding, history)} [{finding.code}]")
        for fact in finding.evidence:
            lines += _wrapped(fact, "    - ")
        lines += _wrapped(finding.advice, "    ")
        if finding.flags:
            flags = f"cpulaunch {finding.flags} ..." if history.job.from_outside else finding.flags
            lines.append(f"    try: {flags}")
    for note in verdict.notes:
        lines += _wrapped(note, "  note: ")
    return "\n".join(lines)


def _wrapped(text: str, lead: str) -> list[str]:
    return textwrap.wrap(
        printable(text), _WIDTH, initial_indent=lead, subsequent_indent=" " * len(lead), break_on_hyphens=False
    )
