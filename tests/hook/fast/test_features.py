import pytest

from cpulaunch.errors import UserError
from cpulaunch.model import Grant, Machine, Runtime, Share, Situation
from cpulaunch.planner.features import plan_features
from cpulaunch.settings import OPTIONS, Settings
from cpulaunch.settings.accelerations import FAST

PARTS = [name for name in FAST if name not in ("fast_mkl", "shm_allreduce")]
CONVOLUTIONS = ["channels_last", "fast_winograd", "fast_depthwise"]


def share(threads, spare=0):
    cpus = tuple(range(threads + spare))
    return Share(cpus, cpus[:threads], cpus[threads:] or cpus, threads, True)


def plan(rank=None, isa=(), torch="2.13.0+cpu", model="", **settings):
    machine = Machine((), (), model, frozenset(isa))
    situation = Situation(machine, Grant(frozenset(), frozenset(), frozenset()), Runtime(torch_version=torch), {})
    return plan_features(Settings(**settings), situation, rank or share(2))


def test_nothing_is_on_by_default():
    assert plan() == ({}, [])


@pytest.mark.parametrize(
    ("settings", "use"),
    [
        ({"fast": True}, {"fast": ["fast", *PARTS]}),
        ({"fast": True, "channels_last": False}, {"fast": ["fast", *(x for x in PARTS if x not in CONVOLUTIONS)]}),
        ({"channels_last": True, "fast_winograd": False}, {"fast": ["channels_last", "fast_depthwise"]}),
        ({"flush_denormals": True, "int16": True}, {"fast": ["flush_denormals", "int16"]}),
        ({"compile": True, "bf16": True}, {"whole_model": ["bf16", "compile"]}),
    ],
)
def test_accelerations(settings, use):
    assert {name: config["use"] for name, config in plan(isa=["bf16"], **settings)[0].items()} == use


@pytest.mark.parametrize(
    ("model", "isa", "settings", "used", "codes"),
    [
        ("AMD EPYC 7742", ["avx2"], {"fast": True}, True, ["accelerations", "fast-parts"]),
        ("AMD EPYC 7742", ["avx2"], {}, False, ["slow-mkl"]),
        ("AMD EPYC 7742", ["avx2"], {"fast_mkl": False}, False, []),
        ("AMD Opteron 6380", [], {"fast": True}, False, ["accelerations", "fast-parts"]),
        ("Intel Xeon 8180", ["avx2"], {"fast_mkl": True}, False, ["not-amd"]),
    ],
)
def test_mkl_is_only_told_on_amd(model, isa, settings, used, codes):
    features, notes = plan(model=model, isa=isa, **settings)
    assert ("fast_mkl" in features.get("fast", {"use": []})["use"]) == used
    assert [note.code for note in notes] == codes


def test_an_old_torch_is_not_promised_what_it_cannot_run():
    features, (warning, banner) = plan(torch="2.4.1+cpu", fast=True, compile=True, flush_denormals=True)
    assert (features["fast"]["use"], banner.text) == (["flush_denormals"], "--flush-denormals")
    assert warning.warning and warning.text.endswith("older than 2.5: --fast --compile")


def test_bf16_needs_the_instructions():
    features, [note] = plan(isa=["avx2"], bf16=True)
    assert (features, note.code, note.warning) == ({}, "no-bf16", True)


@pytest.mark.parametrize("torch", ["2.13.0+cpu", "2.7.1", "2.80.0"])
def test_ipex_refuses_another_torch(torch):
    with pytest.raises(UserError, match=r"needs torch 2\.8.*use --fast") as refusal:
        plan(torch=torch, ipex=True)
    assert torch in str(refusal.value)


@pytest.mark.parametrize("torch", ["2.8.0+cpu", None])
def test_ipex_passes_its_own_torch_and_one_not_known_yet(torch):
    assert plan(torch=torch, ipex=True)[0]["whole_model"]["use"] == ["ipex"]


@pytest.mark.parametrize(
    ("threads", "spare", "workers"), [(1, 0, 1), (2, 0, 2), (28, 0, 7), (24, 4, 4), (4, 4, 4), (56, 56, 16)]
)
def test_auto_workers_fit_the_cores(threads, spare, workers):
    assert plan(share(threads, spare), workers="auto")[0]["loader"]["workers"] == workers


@pytest.mark.parametrize(
    ("name", "text"), [("workers", "-1"), ("workers", "many"), ("workers", "1025"), ("prefetch", "0")]
)
def test_bad_values_name_the_flag(name, text):
    with pytest.raises(UserError, match=f"^--{name}: .*use"):
        OPTIONS[name].read(text)


def test_a_launch_names_its_flags_and_the_plan_their_parts(launch):
    run = launch("--fast", "--no-channels-last", "job.py", script="").succeeds()
    assert run.err.endswith(", --fast --no-channels-last\n")
    notes = {note["code"]: note["text"] for note in launch("plan", "--json", "--fast-rnn").json()["notes"]}
    assert notes["fast-parts"].startswith("parts of --fast: rnn, packing")
