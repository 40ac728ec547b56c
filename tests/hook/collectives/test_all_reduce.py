import signal
from pathlib import Path

import pytest

SCENARIOS = Path(__file__).with_name("scenarios.py")
GLOO = "--shm-allreduce: using gloo, since "
# Each scenario, and all that cpulaunch says during it.
NOTES = {
    "sums_2": [],
    "sums_3": [],
    "many_ranks_64": [],
    "other_calls_2": [],
    "training_2": [],
    "training_3": [],
    "bf16_and_copies_2": [],
    "subgroups_4": [],
    "killed_2": [],
    "killed_5": [],
    "stopped_2": [],
    "interrupted_2": [],
    "out_of_step_3": ["--shm-allreduce: the ranks call all_reduce in different ways"],
    "scripts_hook_2": [GLOO + "the script has a communication hook", GLOO + "the model has sparse"],
    "small_shm": [GLOO + "/dev/shm has under 8 MiB free"],
    "two_hosts": [GLOO + "the ranks are on several nodes"],
    "one_without": [GLOO + "some ranks run without it"],
}

TRAINING = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(40, 40))
for _ in range(12):
    model.zero_grad()
    model(torch.full((1, 40), RANK + 1.0)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
shared = [line.split(None, 5)[5] for line in open("/proc/self/maps") if "/dev/shm" in line]
report(f"rank{RANK}", [model.module.weight.grad.unique().tolist(), shared])
dist.barrier()
if RANK:
    os.kill(os.getpid(), signal.SIGKILL)
model(torch.ones(1, 40)).sum().backward()
"""


@pytest.mark.parametrize("half", [0, 1])
def test_scenarios(launch, tmp_path, half):
    names = list(NOTES)[half::2]
    statuses = launch("--shm-allreduce", "--threads", 1, SCENARIOS, *names).json()
    for name in names:
        expected, errors = NOTES[name], (tmp_path / f"{name}.err").read_text()
        failed = [status for status in statuses[name] if status]
        assert failed == [-signal.SIGKILL] * name.startswith("killed"), f"{name}: {errors}"
        notes = [line.removeprefix("cpulaunch: ") for line in errors.splitlines() if line.startswith("cpulaunch: ")]
        assert len(notes) == len(expected) and all(map(str.startswith, notes, expected)), f"{name}: {notes}"


def test_a_launch_averages_in_a_file_without_a_name_and_blames_the_rank_that_died(launch):
    run = launch("--ddp", 2, "--shm-allreduce", "job.py", script=TRAINING)
    for rank in range(2):
        gradients, (file,) = run.value(f"rank{rank}")
        assert gradients == [1.5] and file.endswith("(deleted)\n")
    assert run.status == 128 + signal.SIGKILL
    assert "training alone" not in run.err
    assert run.leaves_nothing()


@pytest.mark.parametrize(
    "flags, used",
    [("--fast --ddp 2", True), ("--fast", False), ("--ddp 2", False), ("--fast --ddp 2 --no-shm-allreduce", False)],
)
def test_it_is_a_part_of_fast_where_there_are_ranks(launch, flags, used):
    notes = launch("plan", "--json", *flags.split()).json()["notes"]
    assert any("shm-allreduce" in note["text"] for note in notes if note["code"] == "fast-parts") == used
