"""When threads stop spinning, on a made-up clock. test_placement.py has real contention."""

from types import SimpleNamespace

import pytest

from cpulaunch._hook.defaults import contention
from cpulaunch._hook.trial import progress as trial


@pytest.fixture
def spins_after(monkeypatch):
    """Lets so many seconds pass with the main thread running, queued or stopped, and then checks."""
    state = SimpleNamespace(now=100.0, ran=0.0, queued=0.0, spinning=None)
    monkeypatch.setattr(contention, "time", SimpleNamespace(monotonic=lambda: state.now))
    monkeypatch.setattr(contention, "_schedstat", lambda: (state.ran, state.queued))
    monkeypatch.setattr(contention, "_active", [])
    watcher = contention.Contention(pinned=False, spare_threads=1)
    watcher.set_spinning = lambda spinning: setattr(state, "spinning", spinning)

    def advance(ran=0.0, queued=0.0, stopped=0.0):
        state.now += ran + queued + stopped
        state.ran += ran
        state.queued += queued
        watcher.check()
        return state.spinning

    return advance


def test_spinning_returns_after_two_calm_seconds_even_if_they_are_spent_stopped(spins_after):
    assert spins_after(ran=0.23, queued=0.02)
    assert not spins_after(ran=0.15, queued=0.1)
    assert [spins_after(ran=0.25) for _ in range(9)] == [False] * 7 + [True] * 2
    assert not spins_after(ran=0.15, queued=0.1)
    assert spins_after(ran=0.01, stopped=3)


def test_contention_shows_in_a_short_turn_among_many(spins_after):
    assert not spins_after(ran=0.05, queued=0.05, stopped=0.9)


def test_a_trial_is_not_slowed_by_those_that_started_beside_it(spins_after, monkeypatch):
    monkeypatch.setattr(trial, "ModelInputs", lambda *_: SimpleNamespace(size=0, layers=(), stop=lambda: None))
    monkeypatch.setattr(trial.Recorder, "_write", lambda *_: None)
    recorder = trial.Recorder({"folder": "", "warmup": 3, "measure": "steps"})
    assert not spins_after(ran=0.15, queued=0.1)
    recorder.after_step(None)
    assert spins_after(ran=0.25)
    assert not spins_after(ran=0.15, queued=0.1)
    recorder.after_step(None)
    assert not spins_after(ran=0.25)
