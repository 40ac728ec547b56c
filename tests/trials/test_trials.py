"""Real torch under the trial hook."""

import os
import textwrap

import psutil
import pytest

from cpulaunch._hook.trial.progress import leading_size
from cpulaunch.trials import trial as trial_module
from cpulaunch.trials.measurement import Method, MetricReader, read_number
from cpulaunch.trials.timing import Mark, ProgressLog, side_by_side
from tests.running import needs_two_cpus
from tests.trials.helpers import OVERLAY, READ_ONLY, STEPPING, contents, put, trial


@pytest.fixture
def records(monkeypatch):
    """The timed window of each process of the trial."""
    seen, real = [], trial_module.joint_result

    def joint_result(logs, peak):
        seen.extend({**log.window._asdict(), "pid": int(os.path.basename(log.path))} for log in logs)
        return real(logs, peak)

    monkeypatch.setattr(trial_module, "joint_result", joint_result)
    return seen


@pytest.mark.parametrize("kernel", [OVERLAY, READ_ONLY])
def test_an_endless_script_is_measured_and_leaves_no_trace(project, tmp_path, records, kernel):
    outside = tmp_path / "outside"
    outside.mkdir()
    put(project, {"last.pt": "old", "model.safetensors": "old", "jit.pt": "old", "ckpt/1/w.pt": "old"})
    put(project, {"run.sh": f"""
        trap 'touch {outside}/trap' EXIT TERM HUP
        "$PYTHON" job.py
        touch {outside}/next-line
    """, "job.py": f"""
        import atexit, os, shutil, signal, torch
        from safetensors.torch import load_file, save_file
        def mark(name):
            open("{outside}/" + name, "w").close()
        atexit.register(mark, "atexit")
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCONT:
            signal.signal(number, lambda *_: mark("signal"))
        torch.manual_seed(0)
        model = torch.nn.Linear(5, 1)
        weights = model.state_dict()
        os.makedirs("ckpt/tmp")
        for name in "last.pt", "ckpt/tmp/w.pt":
            torch.save(weights, name)
            assert torch.equal(torch.load(name, mmap=True)["bias"], weights["bias"])
        os.rename("ckpt/tmp", "ckpt/2")
        shutil.rmtree("ckpt/1")
        save_file(weights, "model.safetensors")
        assert torch.equal(load_file("model.safetensors")["bias"], weights["bias"])
        torch.jit.trace(model, torch.ones(5)).save("jit.pt")
        torch.jit.load("jit.pt")
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        try:
            while True:
                for _ in range(2):
                    model(torch.ones(7, 5)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        finally:
            mark("finally")
    """})  # fmt: skip
    before = contents(project)
    result = trial("run.sh", values={}, writable=[outside], kernel=kernel)
    assert (result.status, result.unit) == ("ok", "samples/s"), result.detail
    (record,) = records
    assert record["samples"] == 2 * 7 * record["steps"]
    assert result.value == record["samples"] / record["seconds"]
    assert result.losses[0] > result.losses[2] > 0
    assert result.peak_bytes > 50 << 20
    assert contents(project) == before
    assert os.listdir(outside) == []
    assert not psutil.pid_exists(record["pid"]) or psutil.Process(record["pid"]).status() == "zombie"


@needs_two_cpus
def test_the_samples_of_all_ranks_add_up(project, records):
    put(project, {"job.py": """
        import torch
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(5, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        data = [{"name": "x", "input": torch.ones(5)}] * 600
        while True:
            for batch in torch.utils.data.DataLoader(data, 6):
                model(batch["input"]).sum().backward()
                optimizer.step()
                with torch.no_grad():
                    next(iter(torch.utils.data.DataLoader(data, 50)))
                torch.save({}, "last.pt")
    """})  # fmt: skip
    result = trial("job.py", values={"ddp": 2})
    assert result.status == "ok", result.detail
    assert [record["samples"] / record["steps"] for record in records] == [6, 6]
    assert result.value == pytest.approx(sum(record["samples"] / record["seconds"] for record in records))
    assert os.listdir() == ["job.py"]


def test_without_an_optimizer_batches_count_even_if_the_script_ends_early(project, records):
    put(project, {"job.py": """
        import torch
        with torch.no_grad():
            for batch in torch.utils.data.DataLoader(range(400), 4, num_workers=1):
                pass
    """})  # fmt: skip
    result = trial("job.py", seconds=100)
    assert (result.status, result.traits.get("measure")) == ("ok", "batches"), result.detail
    assert (records[0]["samples"], result.traits["loader"]["workers"]) == (4 * 97, 1)


@pytest.mark.parametrize(
    ("script", "status", "detail"),
    [
        ("raise ValueError('bad \\x1b[31mshape')", "crashed", "status 1: ValueError: bad shape"),
        ("import os; os.abort()", "crashed", "Aborted"),
        ("bytearray(1 << 60)", "out of memory", "MemoryError"),
        ("import os; os.kill(os.getpid(), 9)", "out of memory", "SIGKILL"),
        ("print('no numbers')", "not measured", "--metric"),
    ],
)
def test_failures_are_named(project, script, status, detail):
    put(project, {"job.py": script})
    result = trial("job.py", measure="metric", metric=r"(\d+) it/s")
    assert result.status == status
    assert detail in result.detail


def test_metric_drops_warm_up_and_reads_progress_bars_in_pieces():
    reader = MetricReader(Method("metric", seconds=5, warmup=2, metric=r"([\d.,]+) it/s"))
    for piece in ("1 it/s\r2 it/s\r3", "0 it/s\r1,040.5 it/s\n", "0 it/s\n20 it/s\r"):
        reader.feed(piece, now=10)
    assert (reader.value(), reader.has_enough(14), reader.has_enough(15)) == (30, False, True)


@pytest.mark.parametrize(
    ("text", "number"),
    [("12,345", 12345), ("0,125", 0.125), ("1e3", 1000), ("5.", 5), ("nan", None), ("-1,250.5%", -1250.5)],
)
def test_numbers_as_scripts_print_them(text, number):
    assert read_number(text) == number


def test_an_earlier_stage_of_a_wrapper_does_not_add_to_the_rate():
    def log(times, ended):
        made = ProgressLog("", Method(seconds=2, warmup=1))
        made.facts, made.start, made.ended = {"kind": "steps", "loader": None}, 0, ended
        made.marks = [Mark(time, number, 0, 0, 0, 0, False, 0) for number, time in enumerate(times, 1)]
        return made

    stage, ranks = log([0, 0.3, 0.6, 1], True), [log([5, 6, 7, 8], False) for _ in range(2)]
    assert side_by_side([stage, ranks[0], log([], True), ranks[1]]) == ranks


def test_the_window_opens_only_once_features_have_timed_themselves(project, records):
    put(project, {"job.py": STEPPING + textwrap.dedent("""
        _cpulaunch_hook.core.steps.warming_up.add("split")
        for _ in range(10):
            step(0)
            time.sleep(0.03)
        _cpulaunch_hook.core.steps.warming_up.clear()
        for _ in range(5):
            step(0)
            time.sleep(0.01)
    """)})  # fmt: skip
    assert trial("job.py", seconds=0.5).status == "ok"
    assert records[0]["steps"] == 4


def test_a_kernel_that_is_timed_late_is_left_out_of_the_window(project, records):
    put(project, {"job.py": STEPPING + textwrap.dedent("""
        for number in range(16):
            if number == 10:
                _cpulaunch_hook.core.steps.warming_up.add("fast")
            step(0)
            time.sleep(0.03)
    """)})  # fmt: skip
    assert trial("job.py", seconds=1).status == "ok"
    assert records[0]["steps"] == 4


def test_a_script_that_updates_its_weights_by_hand_is_timed_by_its_backward_passes(project, records):
    put(project, {"job.py": """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(5, 1), torch.nn.Dropout(0.0))
        while True:
            model.zero_grad()
            model(torch.ones(7, 5)).square().mean().backward()
            for weight in model.parameters():
                weight.data.add_(weight.grad, alpha=-0.01)
    """})  # fmt: skip
    result = trial("job.py")
    assert (result.traits["measure"], result.traits["layers"]) == ("backward", ["Dropout", "Linear", "Sequential"])
    assert records[0]["samples"] == 7 * records[0]["steps"]
    assert result.losses[0] > result.losses[2] > 0


def test_a_failure_keeps_its_traceback_without_the_output_before_it(project):
    put(project, {"job.py": "print('loading')\ndef build():\n    raise KeyError('size')\nbuild()"})
    lines = trial("job.py").traceback.splitlines()
    assert (lines[0], lines[-1]) == ("Traceback (most recent call last):", "KeyError: 'size'")
    assert any("line 3, in build" in line for line in lines)


def test_batch_sizes_of_nested_batches():
    numpy = pytest.importorskip("numpy")
    assert leading_size(({"id": "a", "weight": numpy.float32(1), "pixels": [numpy.ones((3, 9))]},)) == 3
    assert leading_size(["text", "more"]) is None
