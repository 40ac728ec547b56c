"""Real launches on the oldest and the newest Python and torch, and behind conda's wrappers."""

import json
import shutil
import signal
import sys

import pytest

from cpulaunch.process.ports import Reservation
from tests import conda

TRAINS = """
    import torch
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GELU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(144, 2))
    if "WORLD_SIZE" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    data = torch.utils.data.TensorDataset(torch.randn(16, 3, 8, 8), torch.arange(16) % 2)
    losses = []
    for _ in range(int(os.environ.get("EPOCHS", 15))):
        for images, labels in torch.utils.data.DataLoader(data, 8):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    report(f"losses{RANK}", losses)
    if "WORLD_SIZE" in os.environ:
        torch.distributed.destroy_process_group()
"""


@pytest.fixture(params=["old", "new"])
def run(request, launch, monkeypatch):
    """Like `launch`, with the launcher and the script both in that environment."""
    python = sys.executable if request.param == "own" else conda.environment(request.param) / "bin/python"
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # spinning beside other tests would waste most of the time

    def start(*words, command=(python, "-m", "cpulaunch"), **options):
        return launch(*words, command=command, **options)

    start.python, start.pair = python, request.param
    return start


def assert_learns(run, name="losses0"):
    losses = run.succeeds().value(name)
    assert losses[-1] < losses[0] / 2
    assert not any(sign in run.err for sign in ("switched off", "Traceback", "cannot use", "without its hook")), run.err
    return losses


def test_a_default_launch_changes_no_digit(run):
    threads = str(run("plan", "--json").json()["ranks"][0]["threads"])
    plain = assert_learns(run("job.py", script=TRAINS, command=[run.python], env={"MKL_NUM_THREADS": threads}))
    ours = run("job.py")
    assert assert_learns(ours) == plain
    assert "tensor allocator" in ours.err and "is off" not in ours.err


def test_fast_ranks_under_the_watcher(run, tmp_path):
    job = run("--fast", "--ddp", 2, "--watch", "--report", "report.json", "job.py", script=TRAINS)
    assert len(assert_learns(job)) == len(assert_learns(job, "losses1")) == 30
    assert ("is older than 2.5" in job.err) == (run.pair == "old")
    assert "verdict" in job.err and json.loads((tmp_path / "report.json").read_text())


# Large enough for every family to act.
REACHES_THE_KERNELS = """
    import torch
    from torch import nn
    from torch.nn import functional as F
    torch.manual_seed(0)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.images = nn.Sequential(
                nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.SiLU(), nn.Conv2d(32, 32, 3), nn.MaxPool2d(4)
            )
            self.attention = nn.TransformerEncoderLayer(32, 2, 256, 0.1, "gelu", batch_first=True)
            self.sequence, self.head = nn.GRU(32, 32, batch_first=True), nn.Linear(32, 2)

        def forward(self, x):
            return self.head(self.sequence(self.attention(self.images(x).flatten(2).mT))[0].mean(1))

    model = Net()
    if "WORLD_SIZE" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer, labels, losses = torch.optim.AdamW(model.parameters(), 0.01), torch.arange(8) % 2, []
    images = torch.randn(8, 3, 32, 32) + labels[:, None, None, None]
    for _ in range(12):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        losses.append(loss.item())
    report(f"losses{RANK}", losses)
    report("ran", list(sys.modules["_cpulaunch_hook.fast.operators"].ran))
    report("torch", [int(part) for part in torch.__version__.split(".")[:2]])
    if "WORLD_SIZE" in os.environ:
        torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("flags", [["--ddp", 2], ["--split", 2]], ids=["ddp", "split"])
@pytest.mark.parametrize("run", ["oldest-fast", "own", "newest"], indirect=True)
def test_every_family_is_on_with_ranks_and_with_shards(run, flags):
    job = run("--fast", *flags, "job.py", script=REACHES_THE_KERNELS)
    assert_learns(job)
    assert {"dropout", "gelu", "rnn", "attention", "optimizers", "clipping"} <= set(job.value("ran"))
    said = job.err.splitlines()[1:]
    assert not [line for line in said if "--fast " in line], said
    assert any("--split" in line for line in said) == ("--split" in flags and job.value("torch") < [2, 10]), said


def test_an_elastic_c10d_rendezvous(run):
    with Reservation(0) as port:
        flags = ["--nnodes", "1:2", "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}"]
    assert_learns(run(*flags, "--rdzv-conf", "last_call_timeout=1", "--nproc-per-node", 1, "job.py", script=TRAINS))


def test_tune_tries_only_what_can_act(run, tmp_path):
    flags = [
        "--only",
        "fused-optimizer,flush-denormals",
        "--allow-precision",
        "--budget",
        "10m",
        "--json",
        "tuned.json",
    ]
    script = "import _cpulaunch_hook; print(100, 'it/s')"
    run("tune", *flags, "--metric", r"(\d+) it/s", "job.py", script=script).succeeds()
    tried = (tmp_path / "tuned.json").read_text().replace("_", "-")
    assert "flush-denormals" in tried
    assert ("fused-optimizer" in tried) == (run.pair == "new")


@pytest.mark.parametrize("wrapper", ["conda", "micromamba"])
def test_behind_a_conda_wrapper_ranks_have_the_hook_and_save_on_a_signal(launch, wrapper):
    program = conda.environment("tools") / "bin/conda" if wrapper == "conda" else shutil.which(wrapper)
    script = """
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), report(f"saved{RANK}"), sys.exit()))
        from _cpulaunch_hook.core.safety import is_main
        report(f"up{RANK}", [is_main(), sys.version_info[1]])
        time.sleep(600)
    """
    job = launch("--ddp", 2, program, "run", "--prefix", conda.environment("old"), "python", "job.py", script=script)
    assert job.value("up0") == job.value("up1") == [True, 9]
    job.process.send_signal(signal.SIGTERM)
    assert job.value("saved0") and job.value("saved1")
    job.leaves_nothing()
