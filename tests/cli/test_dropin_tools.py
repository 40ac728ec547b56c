"""Holds the table against the installed torch's own parsers, and runs their command lines."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cpulaunch.cli.dropin import arity
from cpulaunch.process.ports import Reservation
from cpulaunch.settings import OPTIONS
from tests.running import CPULAUNCH

THEIR_FLAGS = """
import argparse, json
from torch.backends.xeon import run_cpu
from torch.distributed.run import get_args_parser
parsers = [get_args_parser(), argparse.ArgumentParser()]
run_cpu.create_args(parsers[1])
actions = [action for parser in parsers for action in parser._actions]
print(json.dumps({flag: int(action.nargs != 0) for action in actions for flag in action.option_strings}))
"""
REPORT = """
import json, os, sys
seen = {name: os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "ROLE_NAME", "OMP_NUM_THREADS")}
with open(f"{os.getpid()}.json", "w") as file:
    json.dump({**seen, "args": sys.argv[1:], "cpus": sorted(os.sched_getaffinity(0))}, file)
"""


def test_every_flag_of_torchrun_and_run_cpu_is_taken(launch):
    theirs = launch("-c", THEIR_FLAGS, command=[sys.executable]).json()
    ours = {option.flag: int(not option.is_switch) for option in OPTIONS.values()}
    ours.update(dict.fromkeys(["-h", "--help", "-m", "--module", "--no-python"], 0))
    assert len(theirs) > 60
    assert {flag: ours.get(flag.replace("_", "-"), arity(flag)) for flag in theirs} == theirs


def reports(launch, line):
    done = launch(*line.split(), script=REPORT).succeeds()
    return [json.loads(path.read_text()) for path in done.folder.glob("*.json")], done.err


@pytest.mark.parametrize(
    "target", ["job.py", "-m job", "-m --max_restarts 1 job", f"--no-python {sys.executable} job.py"]
)
def test_a_torchrun_line(launch, target):
    ranks, said = reports(launch, f"--standalone --nnodes=1 --nproc_per_node=2 --role w -r 3 {target} --tee 1")
    assert sorted(rank["RANK"] for rank in ranks) == ["0", "1"]
    assert all((rank["WORLD_SIZE"], rank["ROLE_NAME"], rank["args"]) == ("2", "w", ["--tee", "1"]) for rank in ranks)
    assert said.count("-r has no effect") == 1


SHOWS_ITS_PLACE = """
import json, os, re, sys
names = [f"{group}{name}" for group in ("", "LOCAL_", "GROUP_", "ROLE_") for name in ("RANK", "WORLD_SIZE")]
names += ["ROLE_NAME", "TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_RESTART_COUNT", "WRAPPED", *sys.argv[2:]]
seen = {"args": sys.argv[1:], "module": bool(__spec__), **{name: os.environ.get(name) for name in names}}
seen["set"] = sorted(name for name in os.environ if re.search("RANK$|WORLD_SIZE|^ROLE|^MASTER|^TORCHELASTIC", name))
seen["unbuffered"], seen["path"] = sys.stdout.write_through, os.path.relpath(sys.path[0])
with open(f"{os.getpid()}.json", "w") as file:
    json.dump(seen, file)
"""
# One Python runs all lines, since torchrun's start costs more than its work.
UNDER_TORCHRUN = """
import json, os, sys
from torch.distributed.run import main
for folder, words, variables in json.loads(sys.argv[1]):
    os.chdir(folder)
    os.environ.update(variables)
    main(words)
    for name in variables:
        del os.environ[name]
"""


def test_the_same_lines_give_ranks_the_same_under_torchrun(tmp_path):
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(f'#!/bin/sh\nWRAPPED=yes exec {sys.executable} "$@"\n')
    wrapper.chmod(0o755)
    with Reservation() as port, Reservation() as other_port:
        lines = [
            ("--nnodes=1 job.py", {}),
            ("--standalone --nproc-per-node 2 --role w --max-restarts 2 job.py --index=${local_rank}", {}),
            (f"--master-port {port} --rdzv-id mine job.py - MASTER_PORT MASTER_ADDR TORCHELASTIC_RUN_ID", {}),
            (f"--rdzv-endpoint 127.0.0.1:{other_port} job.py - MASTER_PORT MASTER_ADDR", {}),
            ("job.py", {"PET_NPROC_PER_NODE": "3", "PET_ROLE": "r", "PET_MAX_RESTARTS": "1"}),
            ("--nproc-per-node 2 job", {"PET_NPROC_PER_NODE": "3", "PET_MODULE": "1", "PET_STANDALONE": "1"}),
            ("--rdzv-backend c10d --rdzv-endpoint localhost:0 --nnodes 1 --nproc_per_node 2 job.py", {}),
            (f"--nproc-per-node 1 --no-python {sys.executable} -u job.py --nnodes 3", {}),
            ("--nnodes 1:1 job.py", {"PYTHON_EXEC": str(wrapper)}),
        ]
    cases = {"ours": [], "theirs": []}
    for side, number in itertools.product(cases, range(len(lines))):
        folder = tmp_path / f"{side}{number}"
        folder.mkdir()
        (folder / "job.py").write_text(SHOWS_ITS_PLACE)
        cases[side].append((str(folder), lines[number][0].split(), lines[number][1]))
    subprocess.run([sys.executable, "-c", UNDER_TORCHRUN, json.dumps(cases["theirs"])], check=True)
    for (ours, words, variables), (theirs, _, _) in zip(*cases.values()):
        subprocess.run([*CPULAUNCH, *words], cwd=ours, env={**os.environ, **variables}, check=True)
        seen = [sorted(path.read_text() for path in Path(folder).glob("*.json")) for folder in (ours, theirs)]
        assert seen[0] == seen[1] != [], words


def test_torchrun_with_its_default_of_one_rank(launch):
    [rank], _ = reports(launch, "--standalone job.py")
    assert (rank["RANK"], rank["WORLD_SIZE"]) == ("0", "1")


@pytest.mark.parametrize(
    "line",
    [
        "--ninstances 1 --ncores-per-instance 1 --core-list {cpu} --rank -1 --disable_numactl",
        "--cores-list {cpu}-{cpu} --memory-allocator default --omp-runtime default --strategy scatter",
    ],
)
def test_a_line_of_run_cpu_or_ipexrun(launch, line):
    cpu = launch("topo", "--json").json()["cpus"][-1]
    [rank], _ = reports(launch, line.format(cpu=cpu) + " job.py")
    assert (rank["cpus"], rank["OMP_NUM_THREADS"], rank["WORLD_SIZE"]) == ([cpu], "1", None)


def test_they_stay_out_of_the_help(launch):
    text = launch("run", "--help").succeeds().out
    assert "--ddp" in text
    assert "--ninstances" not in text
