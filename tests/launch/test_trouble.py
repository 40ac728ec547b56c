"""What the system refuses gets one line, and the job goes on where it can."""

import os
import signal

import psutil
import pytest

from tests.running import wait_until

IN_A_JOB = {"PBS_JOBID": "7.server", "PBS_NUM_PPN": "2"}
LAUNCHES = ["", "--ddp 2", "--instances 2", "--watch", "--requeue 1 --walltime 1h"]


@pytest.fixture
def in_a_job(tmp_path):
    (tmp_path / "nodes").write_text(f"{os.uname().nodename}\n" * 2)
    return {**IN_A_JOB, "PBS_NODEFILE": str(tmp_path / "nodes"), "XDG_STATE_HOME": str(tmp_path)}


def shell(line):
    """A prefix that runs `line`, in which "$@" is the launch."""
    return ["sh", "-c", line, "sh"]


@pytest.mark.parametrize("streams", ["<&- >&- 2>&-", ">/dev/full 2>/dev/full"])
@pytest.mark.parametrize("flags", LAUNCHES)
def test_a_job_runs_with_closed_or_full_streams(launch, in_a_job, flags, streams):
    script = """
        if RANK == 0 and os.environ.get("CPULAUNCH_INSTANCE", "0") == "0":
            report("closed0", sys.stdin is None)
            sys.exit(5)
    """
    run = launch(*flags.split(), "job.py", script=script, env=in_a_job, prefix=shell(f'exec "$@" {streams}'))
    assert (run.status, run.value("closed0")) == (5, "<&-" in streams)


def test_output_that_cannot_be_written_is_said_once(launch):
    run = launch("-q", "--ddp", 2, "job.py", script="print(1); print(2)", prefix=shell('exec "$@" >/dev/full'))
    assert (
        run.succeeds().err == "cpulaunch: cannot write to stdout: No space left on device; the job goes on without it\n"
    )


@pytest.mark.parametrize("command", ["plan", "plan --json", "topo", "env", "--version", "--help"])
def test_a_command_that_cannot_print_says_so(launch, command):
    run = launch(*command.split(), prefix=shell('exec "$@" >/dev/full'))
    assert (run.status, run.err.count("\n")) == (1, 1), run.err
    assert "No space left on device" in run.err


def test_a_command_without_a_stdout_says_so(launch):
    assert launch("plan", prefix=shell('exec "$@" >&-')).err.startswith("cpulaunch: stdout is closed")


@pytest.mark.parametrize(
    ("flags", "runs"),
    [
        *((flags, True) for flags in LAUNCHES),
        ("--ddp 2 --log-dir logs", False),
        ("--report r.json", False),
        ("batch --scheduler slurm", False),
    ],
)
def test_a_deleted_working_directory(launch, tmp_path, in_a_job, flags, runs):
    gone = shell('mkdir gone; cd gone; rmdir ../gone; exec "$@"')
    run = launch(*flags.split(), "-q", tmp_path / "job.py", script="print('ran')", env=in_a_job, prefix=gone)
    assert (run.status, "ran" in run.out) == (0 if runs else 2, runs), run.err
    if not runs:
        assert run.err.count("\n") == 1
        assert "the working directory has been deleted" in run.err


@pytest.mark.parametrize("full", ["from the start", "later"])
def test_a_full_log_disk_is_said_once(launch, tmp_path, full):
    (tmp_path / "logs").mkdir()
    prefix = []
    if full == "later":
        for rank in range(2):
            (tmp_path / f"logs/rank{rank}.out").symlink_to("/dev/full")
    else:
        prefix = ["unshare", "-rm", *shell('mount -t tmpfs -o nr_inodes=1 full logs && exec "$@"')]
    run = launch("-q", "--ddp", 2, "--log-dir", "logs", "job.py", script="print(1); print(2)", prefix=prefix)
    assert len(run.succeeds().out.splitlines()) == 4
    assert (
        run.err == "cpulaunch: cannot write the logs in 'logs': No space left on device; the job goes on without them\n"
    )


@pytest.mark.parametrize("value", ["two", "-1", "9" * 5000], ids=lambda value: value[:5])
def test_a_damaged_restart_count_is_named(launch, in_a_job, value):
    script = "print(os.environ['CPULAUNCH_RESTART_COUNT'])"
    run = launch("--requeue", 1, "job.py", script=script, env={**in_a_job, "CPULAUNCH_RESTART_COUNT": value})
    assert run.json() == 0
    assert "CPULAUNCH_RESTART_COUNT is" in run.err


def test_signals_still_arrive_after_the_detector_was_killed(launch):
    script = "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(6)); report('up'); time.sleep(600)"
    run = launch("--ddp", 1, "job.py", script=script)
    run.value("up")
    launcher = psutil.Process(run.process.pid)
    wait_until(lambda: [child for child in launcher.children(recursive=True) if child.name() == "cat"])[0].kill()
    launcher.send_signal(signal.SIGUSR1)
    assert run.status == 6
