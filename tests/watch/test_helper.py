"""A watched job keeps its streams, signals and status, and outlives its watcher."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.running import needs_two_cpus, wait_until

WAITING = """
report("folder", json.loads(os.environ["CPULAUNCH_HOOK_TELEMETRY"])["folder"])
report("pid", os.getpid())
wait_for("go")
sys.exit(7)
"""
# Real-time signals queue, so a second delivery cannot hide in the first.
COUNTING = """
heard = {signal.SIGRTMIN, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
report("pid", os.getpid())
seen = []
while signal.SIGHUP not in seen:
    seen.append(signal.sigwait(heard))
    report(f"seen{len(seen)}", seen)
"""


def child(run, name):
    def named():
        return [
            process for process in psutil.Process(run.process.pid).children(recursive=True) if process.name() == name
        ]

    return wait_until(named, name)[0]


def test_streams_arguments_and_status_are_the_jobs(launch):
    script = "print(sys.argv[1:], sys.stdin.read()); print('oops', file=sys.stderr); sys.exit(3)"
    run = launch("--quiet", "--watch", "job.py", "--report", "a b", script=script, stdin=subprocess.PIPE)
    run.process.communicate(b"typed")
    assert (run.status, run.out) == (3, "['--report', 'a b'] typed\n")
    assert run.err.startswith("oops\ncpulaunch: verdict after ")
    assert "too short to judge" in run.err
    assert run.survivors() == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL, signal.SIGSEGV])
def test_death_by_a_signal_is_passed_on_after_the_verdict(launch, tmp_path, number):
    run = launch("--watch", "--report", "r.json", "job.py", script=f"os.kill(os.getpid(), {int(number)})")
    assert run.process.wait() == -number
    assert "verdict after" in run.err
    assert json.loads((tmp_path / "r.json").read_text())["exit_status"] == -number


def test_each_signal_arrives_once_however_it_was_sent(launch):
    # Without the memory guard's thread, the script's mask covers the whole process.
    run = launch("--watch", "--allocator", "system", "job.py", script=COUNTING)
    run.value("pid")
    launcher = psutil.Process(run.process.pid)

    def to_every_process(_, number):
        for process in [launcher, *launcher.children(recursive=True)]:
            process.send_signal(number)

    sent = []
    for send, number in [
        (os.kill, signal.SIGRTMIN),
        (os.killpg, signal.SIGRTMIN),
        (os.kill, signal.SIGTERM),
        (os.killpg, signal.SIGINT),
        (os.kill, signal.SIGINT),
        (to_every_process, signal.SIGUSR1),
        (os.kill, signal.SIGUSR1),
        (os.kill, signal.SIGHUP),
    ]:
        detector = child(run, "cat")
        send(launcher.pid, number)
        sent.append(number)
        assert run.value(f"seen{len(sent)}") == sent
        if send is not os.kill:
            wait_until(lambda old=detector: not old.is_running(), "the launcher to deal with the signal")
    assert "verdict after" in run.succeeds().err


def test_a_warning_is_aimed_past_the_helpers_and_the_wrapper(launch, tmp_path):
    (tmp_path / "wrap.sh").write_text(f"{sys.executable} job.py; exit $?\n")
    run = launch("--watch", "wrap.sh", script="signal.signal(signal.SIGUSR1, lambda *_: report('warned'))" + WAITING)
    run.value("pid")
    child(run, "cpulaunch-watch")
    run.process.send_signal(signal.SIGUSR1)
    assert run.value("warned")
    run.touch("go")
    assert run.status == 7


def test_the_job_starts_with_no_signal_blocked(launch):
    script = "print(list(signal.pthread_sigmask(signal.SIG_BLOCK, [])))"
    assert launch("--watch", "job.py", script=script).json() == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP])
def test_the_job_outlives_its_watcher(launch, number):
    run = launch("--watch", "job.py", script=WAITING)
    folder = Path(run.value("folder"))
    child(run, "cpulaunch-watch").send_signal(number)
    if number != signal.SIGSTOP:
        wait_until(lambda: not folder.exists(), "the counters to be removed")
    run.touch("go")
    assert run.status == 7
    assert ("verdict after" if number == signal.SIGSTOP else "the job goes on") in run.err
    assert not folder.exists()


def test_a_fault_in_the_watcher_is_one_line(launch):
    broken = "from cpulaunch.watch import sampler; sampler.Sampler.sample = None"
    command = [sys.executable, "-c", f"{broken}; from cpulaunch.cli.main import main; main()"]
    run = launch("--watch", "--watch-interval", "50ms", "job.py", script=WAITING, command=command)
    folder = Path(run.value("folder"))
    wait_until(lambda: not folder.exists(), "the watcher to fail")
    run.touch("go")
    assert run.status == 7
    assert "the watcher failed: TypeError" in run.err
    assert "Traceback" not in run.err


def test_killing_the_launcher_kills_the_job_and_leaves_nothing(launch):
    run = launch("--watch", "job.py", script=WAITING)
    folder = Path(run.value("folder"))
    child(run, "cpulaunch-watch")
    run.process.kill()
    run.leaves_nothing()
    assert not folder.exists()


@needs_two_cpus
def test_ranks_behind_a_wrapper_are_found_and_logged(launch, tmp_path):
    (tmp_path / "wrap.sh").write_text(f"{sys.executable} job.py; exit $?\n")
    script = "report('pid' + os.environ['CPULAUNCH_INSTANCE'], os.getpid()); wait_for('go')"
    flags = ("--watch-interval", "50ms", "--watch-log-every", "0.1", "--report", "r.json")
    run = launch("--watch", *flags, "--instances", 2, "wrap.sh", script=script)
    pids = [run.value("pid0"), run.value("pid1")]
    lines = (tmp_path / ".err0").read_text().count("cpulaunch: watch ")
    wait_until(lambda: (tmp_path / ".err0").read_text().count("cpulaunch: watch ") > lines + 3, "log lines")
    run.touch("go")
    assert "CPUs in use | memory " in run.succeeds().err
    assert "\x1b" not in run.err
    assert [rank["pid"] for rank in json.loads((tmp_path / "r.json").read_text())["ranks"]] == pids


@needs_two_cpus
def test_a_rank_that_sleeps_is_told_from_one_that_waits_for_it(launch, tmp_path):
    if not Path("/proc/self/wchan").exists():
        pytest.skip("this kernel has no wchan")
    script = """
    import threading
    report(f"up{RANK}")
    time.sleep(600) if RANK else threading.Event().wait()
    """
    job = launch("--ddp", 2, "job.py", script=script)
    assert job.value("up0") and job.value("up1")
    watcher = launch("watch", job.process.pid, "--for", 2, "--watch-interval", "0.2").succeeds()
    assert "Rank 1 holds the others up" in watcher.out
    assert "rank 1 itself sleeps" in watcher.out


def test_a_report_alone_prints_no_verdict_and_replaces_an_earlier_one(launch, tmp_path):
    for status in (0, 5):
        run = launch("--quiet", "--report", "Run 1.HTML", "job.py", script=f"sys.exit({status})")
        assert run.err == f"cpulaunch: wrote the report {tmp_path / 'Run 1.HTML'}\n"
        assert f"exit status {status}" in (tmp_path / "Run 1.HTML").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--report", "job.py", "job.py"), "ends in .json or .html"),
        (("--report", "missing/r.json", "job.py"), "cannot write in"),
        (("--report", "config.json", "job.py"), "exists and is not a report"),
        (("--report", "x" * 300 + ".json", "job.py"), "too long"),
        (("--watch", "--watch-interval", "0", "job.py"), "50ms or more"),
        (("watch", 2**30), "no process 1073741824 runs on"),
        (("watch", "train.py"), "use `cpulaunch --watch SCRIPT`"),
        (("watch", 1, "--for", "soon"), "--for: 'soon' is not a time"),
    ],
)
def test_bad_input_is_one_line_and_starts_nothing(launch, tmp_path, words, message):
    (tmp_path / "config.json").write_text('{"lr": 1}')
    run = launch(*words, script="report('started')", env={"CPULAUNCH_QUIET": "1"})
    assert run.status == 2
    assert message in run.err
    assert run.err.count("\n") == 1
    assert not (tmp_path / "started").exists()
    assert (tmp_path / "config.json").read_text() == '{"lr": 1}'


@pytest.mark.parametrize("ending", ["the job ends", "Ctrl-C"])
def test_watch_pid_ends_with_a_verdict(launch, tmp_path, ending):
    job = launch("job.py", script="report('up'); wait_for('go')", command=[sys.executable])
    job.value("up")
    watcher = launch("watch", job.process.pid, "--watch-interval", "50ms", "--watch-log-every", "50ms")
    wait_until(lambda: " in use" in (tmp_path / ".out1").read_text(), "a line")
    if ending == "Ctrl-C":
        watcher.process.send_signal(signal.SIGINT)
    else:
        job.touch("go")
    assert "verdict after" in watcher.succeeds().out
    job.touch("go")
    job.succeeds()
