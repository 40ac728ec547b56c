"""Holds the table against the installed torch's own parsers, and runs their command lines."""

import json
import sys

import pytest

from cpulaunch.cli.dropin import arity
from cpulaunch.settings import OPTIONS
from tests.hook.accelerate.support import CPULAUNCH, run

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


def test_every_flag_of_torchrun_and_run_cpu_is_taken(tmp_path):
    theirs = json.loads(run([sys.executable, "-c", THEIR_FLAGS], tmp_path).stdout)
    ours = {option.flag: int(not option.is_switch) for option in OPTIONS.values()}
    ours.update(dict.fromkeys(["-h", "--help", "-m", "--module", "--no-python"], 0))
    assert len(theirs) > 60
    assert {flag: ours.get(flag.replace("_", "-"), arity(flag)) for flag in theirs} == theirs


def reports(folder, line):
    (folder / "job.py").write_text(REPORT)
    done = run([*CPULAUNCH, *line.split()], folder)
    return [json.loads(path.read_text()) for path in folder.glob("*.json")], done.stderr


@pytest.mark.parametrize(
    "target", ["job.py", "-m job", "-m --max_restarts 1 job", f"--no-python {sys.executable} job.py"]
)
def test_a_torchrun_line(tmp_path, target):
    ranks, said = reports(tmp_path, f"--standalone --nnodes=1 --nproc_per_node=2 --role w -r 3 {target} --tee 1")
    assert sorted(rank["RANK"] for rank in ranks) == ["0", "1"]
    assert all((rank["WORLD_SIZE"], rank["ROLE_NAME"], rank["args"]) == ("2", "w", ["--tee", "1"]) for rank in ranks)
    assert said.count("-r has no effect") == 1


def test_torchrun_with_its_default_of_one_rank(tmp_path):
    [rank], _ = reports(tmp_path, "--standalone job.py")
    assert (rank["RANK"], rank["WORLD_SIZE"]) == ("0", "1")


@pytest.mark.parametrize(
    "line",
    [
        "--ninstances 1 --ncores-per-instance 1 --core-list {cpu} --rank -1 --disable_numactl",
        "--cores-list {cpu}-{cpu} --memory-allocator default --omp-runtime default --strategy scatter",
    ],
)
def test_a_line_of_run_cpu_or_ipexrun(tmp_path, line):
    cpu = json.loads(run([*CPULAUNCH[:3], "topo", "--json"], tmp_path).stdout)["cpus"][-1]
    [rank], _ = reports(tmp_path, line.format(cpu=cpu) + " job.py")
    assert (rank["cpus"], rank["OMP_NUM_THREADS"], rank["WORLD_SIZE"]) == ([cpu], "1", None)


def test_they_stay_out_of_the_help(tmp_path):
    text = run([*CPULAUNCH[:3], "run", "--help"], tmp_path).stdout
    assert "--ddp" in text
    assert "--ninstances" not in text
