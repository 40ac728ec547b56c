"""Real processes that take turns."""

import itertools
import os
import signal
import sys
import time

import psutil
import pytest

from cpulaunch.model import MemoryLimit
from cpulaunch.trials.protection import Protection
from cpulaunch.trials.turns import race
from tests.running import wait_until
from tests.trials.helpers import STEPPING, experiment, put

# Each variant has a worker in a session of its own, and both note the moments at which they run.
NOTING = """
    name = os.environ["NAME"]
    if not (worker := os.fork()):
        os.setsid()
    with open(f"seen/{name}-{os.getpid()}", "w", buffering=1) as file:
        while True:
            step() if worker else sum(range(20_000))
            print(time.monotonic(), file=file)
"""


def script(folder, text):
    put(folder, {"job.py": text, "seen/.keep": ""})
    (folder / "job.py").write_text(STEPPING + (folder / "job.py").read_text())


def measured(names="ab", prepare=lambda runner: None, **options):
    made = experiment("job.py", writable=["seen"], **options)
    prepare(made.runner)
    results = dict(made.measure({name: {"env": (("NAME", name),)} for name in names}, 100))
    return results, made.runner.separate


def test_one_variant_runs_at_a_time_with_all_its_processes(project):
    script(project, NOTING)
    results, separate = measured("abc", seconds=0.6)
    assert (separate, [(run.status, run.took_turns) for run in results.values()]) == (None, [("ok", True)] * 3)
    files = list((project / "seen").glob("?-*"))
    moments = sorted((float(line), path.name[0]) for path in files for line in path.read_text().splitlines())
    late = [name for _, name in moments[-len(moments) // 3 :]]
    changes = len(list(itertools.groupby(late)))
    assert (len(files), set(late)) == (6, set("abc"))
    assert 3 <= changes <= 60  # Running side by side, they would alternate hundreds of times.


def test_the_pauses_do_not_count_as_time(project):
    script(project, """
        while True:
            ran, last = 0, time.monotonic()
            while ran < 0.01 * int(os.environ["NAME"]):  # By the clock, so that load cannot change the step.
                gap, last = time.monotonic() - last, time.monotonic()
                ran += gap if gap < 0.09 else 0
            step(0)
    """)  # fmt: skip
    results, _ = measured("1234", seconds=0.8)
    # With three pauses to each turn, counting them would give a quarter of this.
    assert all(50 < run.value * int(name) < 200 for name, run in results.items()), results


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("while True: step(0); time.sleep(0.03)", "sleep or wait"),
        ("while True: step(); os.environ['NAME'] == 'b' and time.sleep(0.3)", "sleep or wait"),
        (
            "import socket; s = socket.socket(socket.AF_UNIX); s.bind('\\0' + os.getcwd()[-90:])\nwhile True: step()",
            "a port",
        ),
        ("import fcntl; f = open('seen/.keep'); fcntl.flock(f, fcntl.LOCK_EX)\nwhile True: step()", "a lock"),
        (
            "import fcntl; step(); step(); f = open('seen/.keep'); fcntl.flock(f, fcntl.LOCK_EX)\nwhile True: step()",
            "a lock",
        ),
        ("print('no steps')", "wall time"),
        ("for _ in range(9): step(0); time.sleep(0.001)", "ends before"),
        ("end = time.monotonic() + 0.5\nwhile time.monotonic() < end: step()", "ends before"),
    ],
)
def test_where_turns_would_mislead_the_runs_are_separate(project, capfd, monkeypatch, text, reason):
    monkeypatch.setattr("cpulaunch.trials.turns._BLOCKED_SECONDS", 0.5)
    script(project, text)
    results, separate = measured(seconds=0.7)
    assert [(run.status, run.took_turns) for run in results.values()] == [("ok", False)] * 2
    assert reason in separate
    assert capfd.readouterr().err.count("separate runs") == 1


def test_variants_that_do_not_fit_in_memory_never_meet(project):
    script(project, "assert not os.path.exists('/proc/' + (open('seen/.keep').read() or 'none'))\n"
           "print(os.getpid(), end='', file=open('seen/.keep', 'w'), flush=True)\n"
           "weights = b'1' * (100 << 20)\nwhile True: step()")  # fmt: skip
    results, separate = measured(prepare=lambda runner: setattr(runner, "memory_limits", [MemoryLimit(300 << 20, "")]))
    assert [run.status for run in results.values()] == ["ok", "ok"]
    assert "of memory" in separate


def test_a_variant_that_fails_by_itself_does_not_end_the_turns(project):
    script(project, "assert os.environ['NAME'] != 'b'\nwhile True: step()")
    results, separate = measured("abc")
    assert [(run.status, run.took_turns) for run in results.values()] == [
        ("ok", True),
        ("crashed", False),
        ("ok", True),
    ]
    assert separate is None


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_no_stopped_process_outlives_the_runner(launch, tmp_path, number):
    script(tmp_path, "    signal.signal(signal.SIGHUP, signal.SIG_IGN)" + NOTING)
    words = ("compare", "--seconds", 5, "--writable", "seen", "--vary", "NAME=a,b", "--env", "NAME=c")
    run = launch(*words, "job.py")

    def stopped():
        return [pid for pid in run.survivors() if psutil.Process(pid).status() == psutil.STATUS_STOPPED]

    wait_until(lambda: len(list((tmp_path / "seen").glob("?-*"))) >= 4 and len(stopped()) >= 2)
    os.killpg(run.process.pid, number)
    assert run.status == 128 + number
    assert run.leaves_nothing()


@pytest.mark.parametrize("moment", ["new_folder", "confine", "remove_folder"])
def test_ctrl_c_while_a_trial_starts_or_ends_leaves_nothing(project, monkeypatch, moment):
    script(project, "while True: step()")
    made, runner, others = experiment("job.py"), os.getpid(), psutil.Process().children()
    folders, original = [], getattr(Protection, moment)

    def interrupted(self, *folder):
        folders.extend(folder or [original(self)])
        os.kill(runner, signal.SIGINT)
        time.sleep(0.1)
        return original(self, *folder) if folder else folders[0]

    monkeypatch.setattr(Protection, moment, interrupted)
    with pytest.raises(KeyboardInterrupt):
        dict(made.measure({"only": None}, 100))
    left = set(psutil.Process().children()) - set(others)
    for process in left:
        process.kill()
    assert not left
    assert not any(map(os.path.exists, folders))


def test_any_command_lines_can_be_raced(project):
    script(project, "while True: step()")
    commands = {"python": [sys.executable, "job.py"], "ours": [sys.executable, "-m", "cpulaunch", "job.py"]}
    (results,) = race({**commands, "missing": ["no-such-program"]}, seconds=0.2)
    assert [(name, run.status) for name, run in results.items()] == [
        ("python", "ok"),
        ("ours", "ok"),
        ("missing", "cannot start"),
    ]
    assert results["python"].took_turns
