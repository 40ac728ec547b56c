"""The search on made-up machines, and the command on a script whose printed speed follows its plan."""

import json
import math
import os
import random

import pytest

from cpulaunch.errors import UserError
from cpulaunch.launch.job import Job
from cpulaunch.model import Runtime, Target
from cpulaunch.planner.build import make_plan
from cpulaunch.settings import OPTIONS
from cpulaunch.settings.accelerations import FAST
from cpulaunch.trials import experiment as experiment_module
from cpulaunch.trials.measurement import Method, Observation
from cpulaunch.tune.candidates import Candidate, SearchSpace, allowed_settings
from cpulaunch.tune.fidelity import fault
from cpulaunch.tune.output import findings, loss_movement
from cpulaunch.tune.search import Search
from cpulaunch.tune.tuning import Destination
from tests.machines import machine, situation
from tests.running import needs_two_cpus
from tests.trials.helpers import experiment, put

START = {"fused_optimizer": True, "channels_last": True, "flush_denormals": True}
CANDIDATES = [
    *(Candidate("threads", count) for count in (7, 14)),
    Candidate("channels_last", True),
    *(Candidate("omp", name) for name in ("intel", "llvm")),
    *(Candidate("allocator", name) for name in ("tcmalloc", "jemalloc")),
    Candidate("spin", 0),
    Candidate("compile", True, cost=6.0),
    Candidate("fused_optimizer", True),
    Candidate("flush_denormals", True),
]
TRIAL_SECONDS = 7.5


def tuned(effects, budget=300, noise=0.02, seed=0, clash=(), warn=print):
    """`effects` holds a speed ratio, "crash", "nan" or "drift" for each (setting, value) that matters."""
    chance, now = random.Random(seed), [0.0]

    def measure(values, timeout):
        needed = TRIAL_SECONDS * (5 if "compile" in values else 1)
        now[0] += min(needed, timeout)
        met = [effects.get(pair, 1.0) for pair in values.items()]
        if needed > timeout or "crash" in met:
            return Observation("hung" if needed > timeout else "crashed", detail="boom")
        speed = math.prod(effect for effect in met if not isinstance(effect, str)) * math.exp(chance.gauss(0, noise))
        speed *= 0.7 if clash and set(clash) <= set(values) else 1
        peak = 2 << 30 if values.get("allocator") == "tcmalloc" else 1 << 30
        loss = None if "nan" in met else 2.5 if "drift" in met else 2.02 if values else 2.0
        return Observation("ok", speed, "samples/s", needed, peak, losses=(loss,), traits={"turns": noise <= 0.02})

    def race(launches, timeout):
        return [measure(values, min(timeout, max(0, 1.1 * budget - now[0]))) for values in launches]

    tuning = Search(budget, START, race, float, lambda traits: CANDIDATES, clock=lambda: now[0], warn=warn)
    tuning.run()
    assert now[0] <= budget + TRIAL_SECONDS
    return tuning


def test_it_finds_the_parts_that_help_and_drops_the_losers_early():
    effects = {
        ("fused_optimizer", True): 1.5,
        ("channels_last", True): 0.8,
        ("omp", "intel"): 1.2,
        ("threads", 7): 0.4,
    }
    for seed in range(5):
        tuning = tuned(effects, seed=seed)
        assert {"fused_optimizer": True, "omp": "intel"}.items() <= tuning.winner.items()
        assert "channels_last" not in tuning.winner
        (loser,) = (row for row in findings(tuning) if row.setting == "--threads=7")
        assert (loser.outcome, loser.trials) == ("dropped", 1)
    assert loss_movement(tuning) == pytest.approx((0.01, 0))


def test_changes_that_lose_together_never_replace_fast():
    effects = {("fused_optimizer", True): 2, ("threads", 14): 1.1, ("omp", "intel"): 1.1}
    tuning = tuned(effects, budget=140, noise=0.002, clash=("threads", "omp"))
    assert any({"threads", "omp"} <= set(tried.values) for tried in tuning.history if tried.phase == "confirm")
    assert tuning.winner == START


def test_an_allocator_that_needs_far_more_memory_is_not_kept():
    tuning = tuned({("allocator", "tcmalloc"): 1.5, ("fused_optimizer", True): 1.5}, budget=600)
    assert tuning.confirmed and tuning.winner.get("allocator") != "tcmalloc"
    assert "needs 2.0x the memory" in [row.outcome for row in findings(tuning)]


def test_the_default_stays_when_nothing_helps():
    assert sum(tuned({}, budget=150, noise=0.1, seed=seed).confirmed for seed in range(60)) <= 3


def test_ninety_noisy_seconds_secure_a_large_gain():
    runs = [tuned({("fused_optimizer", True): 2.5}, budget=90, noise=0.15, seed=seed) for seed in range(20)]
    assert sum("fused_optimizer" in tuning.winner for tuning in runs) >= 18
    assert set(runs[0].history[2].values) == {"fused_optimizer", "channels_last", "flush_denormals"}


@pytest.mark.parametrize(
    ("effect", "outcome"),
    [
        ("crash", "crashed, boom"),
        ("nan", "the loss is not finite"),
        ("drift", "moves the loss by 25%, where it explains 2%"),
    ],
)
def test_a_failure_is_blamed_on_the_one_choice_that_causes_it(effect, outcome):
    tuning = tuned({("channels_last", True): effect, ("fused_optimizer", True): 1.5})
    assert "fused_optimizer" in tuning.winner
    assert [row.outcome for row in findings(tuning) if row.setting == "--channels-last"] == [outcome]


def test_a_bundle_that_gains_is_kept_without_time_to_try_its_parts():
    tuning = tuned({("channels_last", True): 1.12}, budget=62, noise=0.002)
    assert "channels_last" in tuning.winner


def test_compiling_is_found_given_time_and_never_costs_the_other_gains():
    effects = {("compile", True): 1.4, ("fused_optimizer", True): 1.5}
    assert {"compile", "fused_optimizer"} <= set(tuned(effects, budget=600).winner)
    assert all("fused_optimizer" in tuned(effects, budget=budget).winner for budget in (120, 160, 200, 300))


def test_a_budget_that_is_too_small_says_what_is_needed():
    hopeless, said = tuned({}, budget=35), []
    assert "--budget 75s" in hopeless.reason and len(hopeless.history) == 1
    tuned({}, budget=60, warn=said.append)
    assert len(said) == 1 and "--budget 75s" in said[0]
    with pytest.raises(UserError, match="raise --budget"):
        tuned({}, budget=5)


def space(monkeypatch, precision=False, ranks=False, torch="2.13.0", skip="", path=os.defpath, earlier=None):
    libraries = {"jemalloc": "/lib/libjemalloc.so.2", "intel": "/lib/libiomp5.so"}
    runtime = Runtime(libraries=libraries, glibc=(2, 36), huge_pages="madvise", torch_version=torch)
    where = situation(machine(cores=28)._replace(isa=frozenset({"bf16"})), runtime=runtime)

    def prepare(settings, target, environ):
        return Job(settings, target, environ, where, make_plan(where, settings, ("python",)))

    monkeypatch.setattr(experiment_module, "prepare", prepare)
    experiment = experiment_module.Experiment(Target("module", "train"), {}, Method(), {"PATH": path})
    return SearchSpace(experiment, allowed_settings(None, skip, precision, ranks), earlier)


def offered(monkeypatch, loader=None, layers=("Linear",), **options):
    traits = {"measure": "steps", "layers": layers, "loader": loader, "waiting": 0.5}
    return {candidate.label for candidate in space(monkeypatch, **options).candidates(traits)}


def test_no_trial_goes_to_a_flag_that_would_do_nothing(monkeypatch):
    parts = {"--fast-dropout", "--fast-attention", "--fast-rnn", "--channels-last"}
    assert {*parts, "--shm-allreduce"} & offered(monkeypatch, ranks=True) == set()
    assert parts & offered(monkeypatch, layers=["Conv2d", "GRU"]) == parts - {"--fast-attention"}
    assert parts <= offered(monkeypatch, layers=[])  # Nothing is known of the model.
    assert "--compile" not in offered(monkeypatch, path="/no/compiler")
    old = offered(monkeypatch, layers=[], torch="2.3.1", precision=True)
    assert "--threads=28" in old and not old & {*parts, "--fused-optimizer", "--compile", "--bf16", "--split=2"}


def test_the_search_starts_from_every_part_of_fast_and_names_it_so(monkeypatch):
    whole = space(monkeypatch)
    start = dict.fromkeys(whole.fast_parts, True)
    assert {"fused_optimizer", "fast_dropout"} <= set(start) <= {"fast", *FAST} <= set(OPTIONS)
    assert whole.spelled({**start, "spin": 0}) == {"fast": True, "spin": 0}
    assert whole.spelled(Candidate("channels_last", True).toggled(start)) == {"fast": True, "channels_last": False}
    fewer = space(monkeypatch, skip="fast-dropout")
    assert fewer.spelled(fewer.start) == {"fast": True, "fast_dropout": False}
    assert whole.spelled(Candidate("fast", True).toggled(start)) == {name: True for name in start if name != "fast"}


def test_a_saved_entry_is_divided_into_what_stays_and_what_is_searched_anew(monkeypatch, tmp_path):
    profile = tmp_path / "cpulaunch.toml"
    profile.write_text("version = 1\n[[profile]]\nfast = true\nflush_denormals = false\nworkers = 3\n")
    profile.chmod(0o600)
    divide = Destination(Target("module", "train"), "any", str(profile), True).divide
    assert divide({"workers"}) == ({"fast": True, "flush_denormals": False}, {"workers": 3})
    kept, earlier = divide({"fast_gelu"})
    assert (kept["fast"], kept["fast_gelu"], earlier) == (True, False, {"fast_gelu": True})
    anew = space(monkeypatch, earlier={"workers": 3, "spin": 0})
    assert anew.spelled(anew.start) == {"fast": True, "spin": 0}
    assert anew.candidates({"measure": "steps"})[0].label == "--workers=3"


def test_short_steps_try_fewer_threads_first(monkeypatch):
    def first(seconds):
        found = space(monkeypatch).candidates({"measure": "steps", "loader": None, "step_seconds": seconds})
        return [candidate.label for candidate in found[:3]]

    assert first(0.002) == ["--threads=1", "--threads=4", "--threads=14"]
    assert "--threads=1" not in first(0.5)


def losses(*values, draws=False):
    return Observation("ok", losses=values, traits={"draws": draws})


def test_the_loss_may_move_as_far_as_the_setting_explains():
    noisy, other_masks, near = (
        losses(2, 1.6, 1.9, 1.5, draws=True),
        losses(1.7, 1.9, 1.6, 1.8),
        losses(2.1, 1.7, 2, 1.6),
    )
    assert fault(["fast_dropout"], other_masks, noisy, []) is None
    assert fault(["threads"], other_masks, noisy, []) and fault(["fast"], other_masks, losses(*noisy.losses), [])
    assert fault(["fast_dropout"], losses(9, 9, 9, 9), noisy, [])
    assert fault(["int16"], near, noisy, []) is None and fault(["omp"], near, noisy, [])
    assert fault(["threads"], other_masks, noisy, [(near, noisy)]) is None  # The script does not repeat itself.


@pytest.mark.parametrize(
    ("sample", "complaint"),
    [
        ("torch.rand(3) + random.random() + numpy.random.rand()", None),
        ("self.own.random()", "changes the samples"),
        ("time.time_ns()", "differ from run to run"),
    ],
)
def test_workers_must_be_shown_to_keep_the_samples(tmp_path, monkeypatch, sample, complaint):
    """The script is unseeded, shuffles, and draws between its batches."""
    monkeypatch.chdir(tmp_path)
    put(tmp_path, {"job.py": f"""
        import random, time, numpy, torch
        class Data(torch.utils.data.Dataset):
            own = random.Random(0)
            def __len__(self): return 40
            def __getitem__(self, index): return dict(name=str(index), input={sample})
        loader = torch.utils.data.DataLoader(Data(), 4, shuffle=True)
        for epoch in range(2):
            for batch in loader:
                torch.rand(1)
    """})  # fmt: skip
    made = experiment("job.py", measure="wall")
    made.repeatable = True
    variants = {"default": {}, "workers": {"workers": 2, "persistent_workers": True}}
    found = dict(made.measure({**variants, **({"again": {}} if "time" in sample else {})}, 180))
    default = found["default"]
    seen = fault(variants["workers"], found["workers"], default, [(found.get("again", default), default)])
    assert seen is None if complaint is None else complaint in seen
    assert "second epoch" in fault(["persistent_workers"], default, default, [])
    assert "too few batches" in fault(["workers"], losses(), default, [])


def test_choices_follow_the_machine_and_the_script(monkeypatch):
    labels = offered(monkeypatch)
    assert {
        "--threads=28",
        "--sockets=0",
        "--split=2",
        "--smt",
        "--affinity=none",
        "--spin=0",
        "--no-huge-pages",
    } <= labels
    assert {"--fused-optimizer", "--compile"} <= labels
    assert not {"--channels-last", "--allocator=tcmalloc", "--bf16", "--ddp=socket", "--workers=8"} & labels
    assert not {"--int16", "--flush-denormals"} & labels
    wider = offered(monkeypatch, {"workers": 4, "queued": 8, "iterable": False}, precision=True, ranks=True)
    assert {
        "--bf16",
        "--int16",
        "--flush-denormals",
        "--ddp=socket",
        "--workers=8",
        "--loader-cores=4",
        "--prefetch=4",
    } <= wider
    assert "--workers=8" not in offered(monkeypatch, {"workers": 4, "queued": 8, "iterable": True})


def test_precision_and_ranks_need_their_flags():
    with pytest.raises(UserError, match="add --allow-ranks"):
        allowed_settings("threads, Ranks", "", precision=True, ranks=False)
    with pytest.raises(UserError, match="did you mean allocator"):
        allowed_settings(None, "alocator", False, False)


@needs_two_cpus
def test_a_plain_launch_uses_what_tune_saved(launch, tmp_path):
    script = """
        threads = int(os.environ["OMP_NUM_THREADS"])
        print(300 if threads < int(os.environ["FULL"]) and sys.argv[1] == "small" else 100, "it/s")
    """
    full = launch("plan", "--json").json()["ranks"][0]["threads"]
    if full < 2:
        pytest.skip("needs two cores")
    variables = {"FULL": str(full)}
    tune = ("tune", "--only", "threads", "--budget", "150s", "--metric", r"(\d+) it/s")
    run = launch(*tune, "--json", "t.json", "job.py", "small", script=script, env=variables).succeeds()
    assert "3.00x the default" in run.out
    assert json.loads((tmp_path / "t.json").read_text())["gain"]["speed"] == pytest.approx(3)
    saved = (tmp_path / "cpulaunch.toml").read_text()
    later = launch("job.py", "small", "--epochs", "9", env=variables)
    assert (later.out, "cpulaunch.toml" in later.err) == ("300 it/s\n", True)
    assert "cpulaunch.toml" not in launch("job.py", "large", env=variables).succeeds().err
    assert "The default settings stay" in launch(*tune, "job.py", "large", env=variables).succeeds().out
    assert (tmp_path / "cpulaunch.toml").read_text() == saved
