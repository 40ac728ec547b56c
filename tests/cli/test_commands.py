"""topo, plan, env, help and bad input, through the real command."""

import json
import os
import re
import shlex
import sys

import pytest

from cpulaunch import __version__
from cpulaunch.cli import COMMANDS
from cpulaunch.settings import OPTIONS
from tests.machines import sysroot
from tests.running import CPULAUNCH, CPUS, needs_two_cpus


def test_topo_of_256_cpus_fits_80_columns(launch, tmp_path):
    root = sysroot(tmp_path / "root", cores=64, nodes=4, l3s=8)
    lines = launch("topo", "--sysroot", root, env={"COLUMNS": "80"}).succeeds().out.splitlines()
    assert max(map(len, lines)) <= 80
    assert len(lines) < 24
    assert sum(line.count("■") for line in lines if "node" in line) == 128


def test_json_of_a_recorded_machine_ignores_the_host(launch, tmp_path):
    options = {"prefix": ["taskset", "-c", CPUS[0]], "env": {"SLURM_JOB_ID": "1", "SLURM_CPUS_PER_TASK": "1"}}
    root = sysroot(tmp_path / "root", cores=2)
    topo = launch("topo", "--json", "--sysroot", root, **options).json()
    assert topo["sockets"] == topo["l3"] == [node["cpus"] for node in topo["numa"]] == [[0, 1, 4, 5], [2, 3, 6, 7]]
    plan = launch("--dry-run", "--json", "--sysroot", root, "--ddp", **options).json()
    assert (plan["schema"], plan["world_size"]) == (1, 2)
    assert [rank["compute_cpus"] for rank in plan["ranks"]] == [[0, 1], [2, 3]]


def test_plan_gives_a_reason_for_each_choice(launch):
    topics = {line.split()[0] for line in launch("plan").succeeds().out.splitlines() if line.strip()}
    assert {"ranks", "threads", "affinity", "openmp", "allocator", "memory", "loader"} <= topics


@pytest.mark.parametrize("numactl", ["--numactl", "--no-numactl"])
def test_the_shell_form_works_without_cpulaunch(launch, numactl):
    script = "report('seen', [mask(), os.environ['OMP_NUM_THREADS'], sys.argv[1]])"
    line = launch("plan", "--shell", numactl, "--cpus", CPUS[-1], "job.py", "$(x) 'y'", script=script).out
    assert launch(line, command=["sh", "-c"]).value("seen") == [CPUS[-1:], "1", "$(x) 'y'"]


@needs_two_cpus
def test_our_exports_do_not_count_as_the_users(launch):
    ours = shlex.join(CPULAUNCH)
    line = f'eval "$({ours} env --threads 1)"; echo $OMP_NUM_THREADS; {ours} plan --json'
    exported, plan = launch(line, command=["sh", "-c"]).succeeds().out.splitlines()
    assert exported == "1"
    assert json.loads(plan) == launch("plan", "--json").json()


def test_version_help_and_completion(launch):
    assert launch("--version").out == f"cpulaunch {__version__}\n"
    overview = launch("--help", env={"COLUMNS": "80"}).succeeds().out
    assert all(word in overview for word in (*COMMANDS, "--help-all", "--ddp"))
    assert overview.count("\n") <= 60
    assert "--nproc-per-node" not in overview
    completing = {
        "_CPULAUNCH_COMPLETE": "complete_bash",
        "COMP_WORDS": "cpulaunch plan --alloc",
        "COMP_CWORD": "2",
    }
    assert launch(env=completing).out.split() == ["--allocator"]


def test_help_leads_with_examples_and_lists_every_flag_once(launch):
    text = launch("--help-all", env={"COLUMNS": "80"}).succeeds().out
    assert text.index("Examples:") < text.index("Main options:") < text.index("Commands:") < text.index("--numactl")
    assert text.partition("Main options:")[2].partition("\n\n")[0].count("\n  -") == 9
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE)
    assert all(listed.count(option.flag) == 1 for option in OPTIONS.values())
    assert re.search(r"^  --fast {3,}[A-Z]", text, re.MULTILINE)  # a switch shows no value
    assert "<bool>" not in text
    assert (
        text.index("Parts of --fast") < text.index("--shm-allreduce") < text.index("Other acc") < text.index("--bf16")
    )
    assert max(map(len, text.splitlines())) <= 80


def test_a_commands_help_has_its_arguments_and_its_own_flags_first(launch):
    assert launch("batch", "--help", env={"COLUMNS": "80"}).succeeds().out.count("\n") <= 60
    text = launch("batch", "--help-all").succeeds().out
    assert text.startswith("Usage: cpulaunch batch [OPTIONS] SCRIPT [ARGS]...")
    assert text.index("\n  --submit  ") < text.index("\n  --threads N  ")
    assert text.count("\n  --walltime") == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("jbo.py", "did you mean 'job.py'?"),
        ("--ddp 2", "no script to run"),
        ("--cpus 0-x job.py", "like 0-3,8"),
        ("--cpus 0-99999999999 job.py", "limit of 65535"),
        ("--cpus 60000 job.py", "may not use CPU 60000"),
        ("--treads 2 job.py", "did you mean --threads?"),
        ("--threads", "needs a value"),
        ("--ddp sokcet job.py", "socket, numa, l3"),
        ("--allocator fast job.py", "jemalloc"),
        ("--python nothing job.py", "not a program"),
        ("--ddp 2 --log-dir job.py/logs -q job.py", "cannot write"),
        ("topo --sysroot .", "has no CPUs"),
        ("topo --sysroot job.py", "not a capture"),
        ("topo --nonsense", "see `cpulaunch topo --help`"),
    ],
)
def test_bad_input_is_one_line_and_starts_nothing(launch, tmp_path, words, message):
    run = launch(*words.split(), script="report('ran')")
    assert (run.status, run.out, run.err.count("\n")) == (2, "", 1), run.err
    assert message in run.err
    assert not (tmp_path / "ran").exists()


def test_a_launch_loads_no_heavy_package(launch):
    run = launch("job.py", script="", command=[sys.executable, "-X", "importtime", "-m", "cpulaunch"])
    loaded = {line.rpartition("|")[2].strip() for line in run.succeeds().err.splitlines()}
    assert "cpulaunch.planner.build" in loaded
    assert not loaded & {"torch", "typer", "rich", "psutil", "cpuinfo", "tomlkit"}


def test_a_file_wins_over_a_command_of_its_name(launch, tmp_path):
    (tmp_path / "plan").write_text("print('the file')")
    assert launch("plan").out == "the file" + os.linesep
