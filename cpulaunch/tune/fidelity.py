"""Whether a setting leaves the training as it was: the same samples, and a loss that moves no more than it explains."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from cpulaunch.trials.measurement import Observation

LOADING = ("workers", "prefetch", "persistent_workers")  # These decide which process makes a batch, and when.
PRECISION = ("bf16", "int16", "flush_denormals")
# These may draw other random numbers than torch, such as other masks for dropout.
_REDRAWING = ("fast", "fast_dropout", "fast_attention", "fast_rnn", "split", "compile", "ipex", "bf16")
_FEWEST_BATCHES = 2
_SAMPLE_ROUNDING = 1e-4  # of a batch's norm
_STEPS = 12  # Later on, even a rounding error may have grown.
_ROUNDING, _LOW_PRECISION, _UNREPEATABLE = 0.02, 0.1, 0.5  # shares of the loss
_SCATTERS = 3


def _same_batches(first: Observation, second: Observation) -> list[tuple[bool, bool]]:
    """For each batch of the same indices in both: whether it is equal, and whether the first's worker was kept."""
    theirs: dict[int, list[Any]] = defaultdict(list)
    for key, _, *summary in second.traits.get("samples", ()):
        theirs[key].append(summary)
    found = []
    for key, kept, checksum, total, norm in first.traits.get("samples", ()):
        if theirs[key]:
            other_checksum, other_total, other_norm = theirs[key].pop(0)
            apart = abs(total - other_total) + abs(norm - other_norm)
            found.append((checksum == other_checksum and apart <= _SAMPLE_ROUNDING * norm, kept))
    return found


def _samples_fault(changed: Collection[str], result: Observation, reference: Observation, repeat: bool) -> str | None:
    pairs = _same_batches(result, reference)
    if not repeat:
        return "not shown to keep the samples, which differ from run to run; seed the dataset"
    if wrong := sum(not equal for equal, _ in pairs):
        return f"changes the samples, in {wrong} of {len(pairs)} batches"
    if len(pairs) < _FEWEST_BATCHES:
        return "not shown to keep the samples, as too few batches could be compared"
    if "persistent_workers" in changed and not any(kept for _, kept in pairs):
        return "not shown to keep the samples of a second epoch; raise --seconds"
    return None


def _loss_gap(first: Observation, second: Observation) -> tuple[float, float] | None:
    """How far apart their losses usually are at one step, and the second's from one step to the next; as shares."""
    pairs = [(a, b) for a, b in zip(first.losses[:_STEPS], second.losses) if a is not None and b is not None]
    if not pairs or not (level := statistics.fmean(abs(b) for _, b in pairs)):
        return None
    scatter = [abs(after[1] - before[1]) for before, after in zip(pairs, pairs[1:])] or [level]
    return statistics.median(abs(a - b) for a, b in pairs) / level, statistics.fmean(scatter) / level


def fault(
    changed: Collection[str],
    result: Observation,
    reference: Observation,
    repeats: Sequence[tuple[Observation, Observation]],
) -> str | None:
    """`changed` are the settings in which the two differ. `repeats` are pairs of trials with equal settings."""
    if "ddp" in changed:  # The user has allowed other batches.
        return None
    if set(changed) & set(LOADING):
        repeat = all(equal for pair in repeats for equal, _ in _same_batches(*pair))
        if found := _samples_fault(changed, result, reference, repeat):
            return found
    if (gap := _loss_gap(result, reference)) is None:
        return None
    explained = _LOW_PRECISION if set(changed) & set(PRECISION) else _ROUNDING
    if set(changed) & set(_REDRAWING) and reference.traits.get("draws", True):
        explained += _SCATTERS * gap[1]
    own = max((other[0] for pair in repeats if (other := _loss_gap(*pair))), default=0.0)
    if own > _ROUNDING / 100:  # The script seeds itself anew, as by the clock, so only a gross move means anything.
        explained += _UNREPEATABLE + _SCATTERS * (own + gap[1])
    return f"moves the loss by {gap[0]:.0%}, where it explains {explained:.0%}" if gap[0] > explained else None
