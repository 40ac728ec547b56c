"""The counters inside a real torch job."""

import json

import pytest

from tests.running import needs_two_cpus, wait_until

JOB = """
import torch
from torch.utils.data import DataLoader, IterableDataset

class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(5))

if __name__ == "__main__":
    torch.set_num_threads(1)
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    for _ in range(11):
        optimizer.step()
    seen = [int(x) for x in DataLoader(Stream(), num_workers=1)]
    (threads_in_worker,) = DataLoader([0], num_workers=1, collate_fn=lambda _: torch.get_num_threads())

    # Break the hook from within, and take its folder away.
    import shutil
    from _cpulaunch_hook.telemetry import clocks
    report("looped")
    wait_for("counted")
    shutil.rmtree(json.loads(os.environ["CPULAUNCH_HOOK_TELEMETRY"])["folder"])
    clocks.StepClock._record = clocks.FetchClock.stop = None
    seen += [int(x) for x in DataLoader(range(3), num_workers=1)]
    optimizer.step()
    print(json.dumps([seen, torch.get_num_threads(), threads_in_worker]))
"""


@needs_two_cpus
def test_steps_are_counted_threads_are_forced_and_a_broken_hook_is_harmless(launch, tmp_path):
    flags = ("--watch", "--watch-interval", "50ms", "--watch-log-every", "50ms", "--report", "r.json")
    run = launch(*flags, "--threads", 2, "--force-threads", "job.py", script=JOB)
    run.value("looped")
    lines = (tmp_path / ".err0").read_text().count("\n")
    wait_until(lambda: (tmp_path / ".err0").read_text().count("\n") > lines + 1, "another sample")
    run.touch("counted")

    assert run.json() == [[0, 1, 2, 3, 4, 0, 1, 2], 2, 1]
    # 11 optimizer steps and 6 batches; the first only starts the clock.
    assert json.loads((tmp_path / "r.json").read_text())["steps"] == 16
    assert run.err.count("keeping 2 threads, where the script asks for 1") == 1
    assert run.err.count("count_batch failed and is switched off") == 1
    assert "Traceback" not in run.err


def test_backward_is_torchs_own_once_an_optimizer_has_stepped(launch, tmp_path):
    script = """
        import torch
        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        for _ in range(11):
            weight.sum().backward()
            optimizer.step()
        assert not hasattr(torch.autograd.backward, "__wrapped__")
    """
    launch("--report", "r.json", "job.py", script=script).succeeds()
    assert json.loads((tmp_path / "r.json").read_text())["steps"] == 10


def test_a_script_without_loader_or_optimizer_is_timed_by_its_backward_passes_and_shards_are_shown(launch, tmp_path):
    script = """
        import torch
        from _cpulaunch_hook.telemetry import count_model_call
        weight = torch.ones(1, requires_grad=True)
        for _ in range(49):
            weight.sum().backward()
            count_model_call([0.01, 0.03])
            time.sleep(0.02)
    """
    launch("--watch-interval", "50ms", "--report", "r.json", "job.py", script=script).succeeds()
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["steps"] == 40  # 8 passes might have led up to an optimizer step, and the next starts the clock
    assert "shards wait 33% of their time for the slowest" in report["summary"]
    fast, slow = report["ranks"][0]["shard_seconds"]
    assert slow == pytest.approx(3 * fast, rel=0.01)
