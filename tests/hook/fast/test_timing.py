"""The clock is the test's own, and each candidate advances it."""

import importlib
import random
from functools import partial

import pytest
import torch

from cpulaunch._hook.core.steps import warming_up
from cpulaunch._hook.fast import cache, timing
from tests.hook.fast.support import installed, threads


class Machine:
    def __init__(self):
        self.now = self.paused = self.queued = 0.0
        self.calls, self.told = [], []

    def start_job(self):
        importlib.reload(timing)
        timing.perf_counter, timing.process_time = lambda: self.now + self.paused, lambda: self.now
        timing._schedstat = lambda: (self.now, self.queued)
        timing._born = timing.perf_counter()
        self.calls.clear()

    def choose(self, key, **costs):
        """A cost is seconds, or a function that returns them."""

        def run(name):
            self.calls.append(name)
            self.now += costs[name]() if callable(costs[name]) else costs[name]

        return timing.choose("test", key, lambda: {name: lambda name=name: run(name) for name in costs})


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    before, machine = dict(vars(timing)), Machine()
    monkeypatch.setattr(timing.notices, "tell", machine.told.append)
    machine.start_job()
    yield machine
    vars(timing).update(before)
    warming_up.clear()


@pytest.mark.parametrize("scale", [1e-4, 0.3])
@pytest.mark.parametrize(("theirs", "winner"), [(2, "ours"), (0.97, "ours"), (0.9, "torch"), (0.1, "torch")])
def test_the_fixed_choice_gives_way_only_where_it_clearly_loses(machine, scale, theirs, winner):
    assert machine.choose((1,), ours=scale, torch=theirs * scale) == winner
    assert "fast" in warming_up


def test_a_slow_first_call_noise_and_pauses_decide_nothing(machine):
    def first(*slow, then):
        costs = iter(slow)
        return lambda: next(costs, then)

    def paused():
        machine.paused += 1
        return 0.2

    assert machine.choose((1,), ours=0.002, torch=first(0.05, then=0.001)) == "torch"
    assert machine.choose((2,), ours=first(0.01, 0.01, 0.01, then=0.001), torch=0.002) == "ours"
    assert machine.choose((3,), ours=paused, torch=0.4) == "ours"


def test_nothing_is_learnt_while_others_take_the_cores(machine):
    def waiting():
        machine.queued += 0.008
        return 0.01

    torch.manual_seed(1 << 50)  # with a chosen seed, the guess would be kept
    assert machine.choose((1,), ours=waiting, torch=0.001) == "ours"
    machine.start_job()
    assert machine.choose((1,), ours=0.002, torch=0.001) == "torch"


def test_a_verdict_holds_for_later_runs_and_similar_shapes(machine):
    assert machine.choose(("forward", (8, 100)), ours=0.002, torch=0.001) == "torch"
    machine.start_job()
    for length in (100, 100, 96, 127):
        assert machine.choose(("forward", (8, length)), ours=0.001, torch=0.002) == "torch"
    assert not machine.calls
    for key in [("backward", (8, 100)), ("forward", (9, 100)), ("forward", (8, 128))]:
        assert machine.choose(key, ours=0.001, torch=0.002) == "ours"
    with threads(3):
        assert machine.choose(("forward", (8, 100)), ours=0.001, torch=0.002) == "ours"


def test_another_torch_has_verdicts_of_its_own(monkeypatch):
    usual = cache.path("timing")
    monkeypatch.setattr(torch, "__version__", "9.0")
    assert cache._setting.__wrapped__() not in usual.name


def test_the_first_of_concurrent_processes_decides(machine):
    def rival():
        if not cache.path("timing").exists():
            timing._verdict("test", (1,), {"ours": lambda: setattr(machine, "now", machine.now + 0.01), "torch": int})
        return 0.001

    assert machine.choose((1,), ours=rival, torch=0.05) == "torch"


@pytest.mark.parametrize("seconds", [0.001, 0.05, 2])
def test_changing_shapes_cost_under_two_percent_and_repeat(machine, seconds):
    draw = random.Random(0)
    keys = [tuple(draw.randint(1, 2000) for _ in range(3)) for _ in range(600)]
    verdicts = []
    for key in keys:
        verdicts.append(machine.choose(key, ours=seconds, torch=seconds / 2))
        machine.paused += 1  # the job's own work
    assert machine.now < 12
    assert verdicts == ["torch"] * len(keys)  # where nothing was timed, the nearest shape's verdict
    machine.start_job()
    assert [machine.choose(key, ours=seconds, torch=seconds * 2) for key in keys[::-1]] == verdicts
    assert not machine.calls


def test_deterministic_algorithms_get_the_fixed_choice(machine, monkeypatch):
    assert machine.choose((1,), ours=0.002, torch=0.001) == "torch"
    machine.calls.clear()
    with monkeypatch.context() as patched:
        patched.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        assert machine.choose((1,), ours=0.002, torch=0.001) == "ours"
    timing.enabled = False
    assert machine.choose((2,), ours=0.002, torch=0.001) == "ours"
    assert not machine.calls


def test_a_candidate_that_fails_is_not_chosen(machine):
    assert machine.choose((1,), ours=0.002, torch=lambda: torch.ones(2) + torch.ones(3)) == "ours"


@pytest.mark.parametrize("damage", [lambda link: link.write_bytes(b"\0"), lambda link: link.symlink_to("unknown")])
def test_a_damaged_verdict_is_timed_again(machine, damage):
    machine.choose((1,), ours=0.001, torch=0.002)
    (link,) = cache.path("timing").iterdir()
    link.unlink()
    damage(link)
    machine.start_job()
    assert machine.choose((1,), ours=0.002, torch=0.001) == "torch"
    assert str(link.readlink()) == "torch"


def test_without_a_cache_a_seed_gets_the_fixed_choice(machine, tmp_path):
    (tmp_path / "cpulaunch").touch()
    assert machine.choose((1,), ours=0.002, torch=0.001) == "ours"
    assert "cannot store timings" in machine.told[0]
    torch.manual_seed(1 << 50)
    assert machine.choose((2,), ours=0.002, torch=0.001) == "torch"


def attention(p):
    q, k, v = (torch.randn(2, 2, 256, 16, requires_grad=True) for _ in range(3))
    return lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=p), q


def recurrent(kind, packed=False):
    module, x = kind(8, 128, 2, batch_first=True, dropout=0.5), torch.randn(32, 20, 8, requires_grad=True)
    lengths = range(32, 0, -1)
    pack = partial(torch.nn.utils.rnn.pack_padded_sequence, lengths=[min(n, 20) for n in lengths], batch_first=True)
    return lambda: module(pack(x) if packed else x)[1][-1], x


def batch_norm():
    module, x = torch.nn.BatchNorm1d(4, momentum=0.5), torch.randn(4, 4, 9000, requires_grad=True) + 1
    return lambda: module(x).square() + module.running_mean[:, None].clone(), x


LAYERS = {
    "attention in blocks": partial(attention, 0),
    "attention with dropout": partial(attention, 0.5),
    "lstm": partial(recurrent, torch.nn.LSTM),
    "packed gru": partial(recurrent, torch.nn.GRU, True),
    "batch norm": batch_norm,
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_race_leaves_no_trace_and_masks_do_not_depend_on_it(machine, tmp_path, monkeypatch, layer):
    def train(winner):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / str(winner)))
        machine.start_job()
        raced = []
        timing._fastest = lambda runs: raced.extend(run() for run in runs.values()) or winner
        torch.manual_seed(0)
        function, x = LAYERS[layer]()
        with installed("attention", "dropout", "rnn", "normalization", timed=bool(winner)) as calls:
            out = function()
            results = out, torch.autograd.grad(out.square().sum(), x), torch.rand(3)
            assert bool(raced) == bool(winner)
            calls.clear()
            function()
            assert any("dropout" not in name for name in calls) == (winner != "torch")
            timing._by_shape.clear(), timing._by_bucket.clear()
            monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"{winner} in inference"))
            with torch.inference_mode():
                function()
        return results

    untimed = train(None)
    torch.testing.assert_close(train("ours"), untimed, rtol=0, atol=0)
    torch.testing.assert_close(train("torch"), untimed, rtol=1e-3, atol=1e-3)
