"""Several ranks: their variables, failures, signals and output."""

import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from cpulaunch.launch.supervisor import SIGNAL_ROUND_SECONDS
from cpulaunch.process.ports import Reservation
from tests.batch.support import signal_every_process
from tests.running import REPOSITORY, wait_until

WRAPPER = 'python job.py\nstatus=$?\ntouch "wrapper$RANK"\nexit $status\n'
COUNTING = """
    import subprocess
    helper, seen = subprocess.Popen(["sleep", "600"]), []
    signal.signal(int(sys.argv[1]), lambda *_: seen.append(1))
    report(f"ready{RANK}")
    while not seen:
        time.sleep(0.01)
    time.sleep(0.5)
    report(f"seen{RANK}", [len(seen), helper.poll()])
    helper.kill()
"""


def ready(run):
    run.value("ready0"), run.value("ready1")
    return run


def test_instances_are_no_world(launch):
    script = "print(os.environ['CPULAUNCH_INSTANCE'], 'RANK' in os.environ)"
    assert sorted(launch("--instances", 2, "job.py", script=script).out.splitlines()) == [
        "[0] 0 False",
        "[1] 1 False",
    ]


def test_a_reserved_port_is_only_for_who_asks_to_share_it():
    with Reservation() as port:
        with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
            stranger.bind(("127.0.0.1", port))
        socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize(
    "second",
    [["--ddp", 2], ["--nnodes", 2, "--node-rank", 0], ["--nnodes", 1, "--master-addr", "127.0.0.1"]],
    ids=str,
)
def test_a_second_job_on_a_master_port_is_refused_before_anyone_listens(launch, second):
    with Reservation() as port:
        first = launch("--ddp", 1, "--master-port", port, "job.py", script="report(sys.argv[-1][0]); wait_for('go')")
        first.value("j")
        refused = launch("-q", *second, "--master-port", port, "job.py", "started")
        assert (refused.status, refused.err.count("\n")) == (2, 1)
        assert f"--master-port {port}: another job on this node has it" in refused.err
        assert not (first.folder / "s").exists()
        first.touch("go")
        first.succeeds()
        launch("--ddp", 1, "--master-port", port, "job.py").succeeds()


@pytest.mark.parametrize("rank", [0, 1])
def test_so_is_each_rank_of_a_second_mpi_job(launch, rank):
    env = {"PMI_RANK": str(rank), "PMI_SIZE": "2", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "1"}
    with Reservation() as port:
        flags = ["--master-addr", "127.0.0.1", "--master-port", port, "job.py"]
        launch(*flags, script="report('up'); time.sleep(600)", env=env).value("up")
        refused = launch(*flags, env=env)
        assert refused.status == 2
        assert "another job on this node has it" in refused.err


def test_ranks_stay_in_the_jobs_session(launch):
    """PBS suspends and accounts a job by its session."""
    run = launch("--ddp", 2, "--no-tag", "job.py", script="print(os.getsid(0))")
    assert run.out.split() == [str(run.process.pid)] * 2


def test_any_rank_can_read_from_the_terminal(launch):
    script = "RANK and report('typed', input())"
    ours, theirs = os.openpty()
    run = launch("--ddp", 2, "job.py", script=script, stdin=theirs, prefix=["setsid", "--ctty", "--wait"])
    os.write(ours, b"p loss\n")
    assert (run.value("typed"), run.status) == ("p loss", 0)
    os.close(ours), os.close(theirs)


def test_the_first_failure_gives_its_status_and_last_lines(launch):
    script = "print('the cause', file=sys.stderr); os._exit(7) if RANK else time.sleep(600)"
    run = launch("--ddp", 2, "job.py", script=script)
    assert run.status == 7
    assert run.err.endswith("rank 1 exited with status 7; its last lines:\n  | the cause\n")
    assert not run.survivors()


def test_a_rank_that_only_lost_its_peer_is_not_blamed(launch):
    script = """
        if RANK == 0:
            report("gone")
            raise RuntimeError("Connection closed by peer")
        wait_for("gone"); time.sleep(0.5); sys.exit(9)
    """
    assert launch("--ddp", 2, "job.py", script=script).status == 9


@pytest.mark.parametrize("target", ["job.py", "wrapper.sh"])
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_a_signal_reaches_each_python_once_and_spares_the_rest(launch, tmp_path, name, target):
    number = signal.Signals[name]
    (tmp_path / "wrapper.sh").write_text(WRAPPER.replace("job.py", 'job.py "$1"'))
    run = launch("--ddp", 2, target, int(number), script=COUNTING, prefix=["env", "--default-signal"])
    os.killpg(ready(run).process.pid, number)  # as a terminal does
    assert (run.value("seen0"), run.value("seen1"), run.status) == ([1, None], [1, None], 0)
    assert (tmp_path / "wrapper1").exists() == (target == "wrapper.sh")


def test_a_schedulers_signal_to_every_process_is_not_doubled(launch):
    in_job = {
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_NODELIST": "n1",
        "SLURM_JOB_CPUS_PER_NODE": "2",
        "SLURMD_NODENAME": "n1",
    }
    run = ready(launch("--ddp", 2, "job.py", int(signal.SIGUSR1), script=COUNTING, env=in_job))
    for process in [
        *psutil.Process(run.process.pid).children(recursive=True),
        psutil.Process(run.process.pid),
    ]:
        if process.name() != "sleep":
            process.send_signal(signal.SIGUSR1)
    assert (run.value("seen0"), run.value("seen1"), run.status) == ([1, None], [1, None], 0)


def test_a_python_may_finish_its_save_after_its_wrapper_died(launch, tmp_path):
    (tmp_path / "wrapper.sh").write_text(WRAPPER)
    script = "report(f'ready{RANK}', os.getppid()); wait_for('go'); time.sleep(0.5); report(f'saved{RANK}')"
    run = ready(launch("--ddp", 2, "wrapper.sh", script=script))
    os.kill(run.value("ready1"), signal.SIGTERM)
    run.touch("go")
    assert run.value("saved1")
    assert run.leaves_nothing()


PYTHON_WRAPPER = "import os, signal, subprocess, sys; {}; sys.exit(subprocess.call([sys.executable, 'job.py'], {}))"
WRAPPERS = {
    "plain": ["python", "-c", PYTHON_WRAPPER.format("pass", "")],
    "new session": ["python", "-c", PYTHON_WRAPPER.format("pass", "start_new_session=True")],
    "exits with 0": ["python", "-c", PYTHON_WRAPPER.format("signal.signal(15, lambda *_: os._exit(0))", "")],
    "shell with a trap": ["bash", "-c", "trap 'exit 0' TERM; python job.py & wait"],
}


@pytest.mark.parametrize("to_all", [False, True], ids=["launcher", "every process"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_term_reaches_the_training_behind_a_wrapper_and_its_save_completes(launch, tmp_path, wrapper, to_all):
    script = """
        import mmap  # a file of this name passes for torch, and loads sooner
        torch = mmap.mmap(os.open("libtorch_cpu.so", os.O_RDONLY), 0, prot=mmap.PROT_READ)
        seen = []
        signal.signal(signal.SIGTERM, lambda *_: seen.append(1))
        report("ready")
        while not seen:
            time.sleep(0.01)
        time.sleep(1.5)
        report("saved", len(seen))
    """
    (tmp_path / "libtorch_cpu.so").write_text("-")
    run = launch("--ddp", 1, "--grace", "5m", *WRAPPERS[wrapper], script=script)
    run.value("ready")
    signal_every_process(run.process.pid, signal.SIGTERM) if to_all else run.process.terminate()
    assert run.value("saved") == 1
    assert run.leaves_nothing()


def test_a_training_that_starts_after_the_stop_signal_gets_it_too(launch, tmp_path):
    script = """
        import mmap, subprocess
        if sys.argv[1:]:
            signal.signal(signal.SIGTERM, lambda *_: report("swallowed"))
            report("ready")
            wait_for("swallowed")
            sys.exit(subprocess.call([sys.executable, "job.py"]))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(6))
        torch = mmap.mmap(os.open("libtorch_cpu.so", os.O_RDONLY), 0, prot=mmap.PROT_READ)
        time.sleep(600)
    """
    (tmp_path / "libtorch_cpu.so").write_text("-")
    run = launch("--ddp", 1, "--grace", "5m", "job.py", "as the wrapper", script=script)
    run.value("ready")
    run.process.terminate()
    assert run.status == 6


def test_the_workers_of_a_killed_python_are_not_waited_for(launch):
    script = "os.fork() or time.sleep(600); report(f'ready{RANK}', os.getpid()); time.sleep(600)"
    run = ready(launch("--ddp", 2, "--grace", "1h", "sh", "-c", "exec python job.py", script=script))
    os.kill(run.value("ready1"), signal.SIGTERM)
    assert (run.status, run.survivors()) == (143, [])


def test_closed_streams_and_an_ignored_sigchld_do_no_harm(launch):
    prefix = ["sh", "-c", 'exec env --ignore-signal=CHLD "$@" <&- >&- 2>&-', "sh"]
    assert launch("--ddp", 2, "job.py", script="print(1); sys.exit(5)", prefix=prefix).status == 5


def test_ranks_that_ignore_term_are_killed_after_the_grace(launch):
    script = "signal.signal(signal.SIGTERM, signal.SIG_IGN); report(f'ready{RANK}'); time.sleep(600)"
    run = ready(launch("--ddp", 2, "--grace", "0.2", "--max-restarts", 3, "job.py", script=script))
    run.process.terminate()
    assert run.status == 137
    assert "restarting" not in run.err


@pytest.mark.parametrize("victim", ["launcher", "group", "supervisor"])
def test_nothing_survives_a_kill_not_even_a_daemon(launch, victim):
    script = "os.system('setsid sleep 600 &'); report(f'ready{RANK}', os.getppid()); time.sleep(600)"
    run = ready(launch("--ddp", 2, "job.py", script=script))
    pid = {"launcher": run.process.pid, "group": -run.process.pid, "supervisor": run.value("ready0")}[victim]
    os.kill(pid, signal.SIGKILL)
    assert run.status == 137
    assert run.leaves_nothing()


def test_ctrl_z_pauses_the_ranks_too(launch):
    script = "report(f'ready{RANK}', os.getpid()); wait_for('go')"
    run = ready(launch("--ddp", 2, "job.py", script=script, prefix=["env", "--default-signal"]))
    run.process.send_signal(signal.SIGTSTP)
    for pid in (run.value("ready1"), run.process.pid):
        wait_until(lambda pid=pid: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    run.touch("go")
    run.process.send_signal(signal.SIGCONT)
    assert run.status == 0


def test_a_turn_of_a_trial_starts_no_process(launch):
    run = ready(launch("--ddp", 2, "job.py", script="report(f'ready{RANK}'); wait_for('go')"))
    launcher = psutil.Process(run.process.pid)
    wait_until(lambda: any(process.name() == "cat" for process in launcher.children(recursive=True)))
    before = set(launcher.children(recursive=True))
    signal_every_process(run.process.pid, signal.SIGCONT)
    time.sleep(5 * SIGNAL_ROUND_SECONDS)
    assert set(launcher.children(recursive=True)) == before
    run.touch("go")
    assert run.status == 0


@pytest.mark.parametrize(("restarts", "status"), [(1, 3), (2, 0)])
def test_restarts_are_counted_and_logged_apart(launch, tmp_path, restarts, status):
    script = "count = int(os.environ['TORCHELASTIC_RESTART_COUNT']); print(count); sys.exit(RANK and count < 2 and 3)"
    run = launch("--ddp", 2, "--max-restarts", restarts, "--log-dir", "logs", "job.py", script=script)
    assert run.status == status
    assert (tmp_path / "logs/rank1.restart1.out").read_text() == "1\n"


def test_heavy_output_arrives_whole_and_untorn(launch):
    script = """
        for number in range(400):
            os.write(1, str(RANK).encode() * 9000)
            os.write(1, b"\\n")
    """
    run = launch("--ddp", 3, "job.py", script=script, stdout=subprocess.PIPE)
    lines = run.process.communicate()[0].decode().splitlines()
    assert sorted(lines) == [f"[{rank}] " + str(rank) * 9000 for rank in range(3) for _ in range(400)]


def test_a_closed_pipe_does_not_end_the_training(launch):
    script = "wait_for('go'); [print('x' * 999) for _ in range(5000)]; report(f'done{RANK}')"
    run = launch("--ddp", 2, "job.py", script=script, stdout=subprocess.PIPE)
    run.process.stdout.close()
    run.touch("go")
    assert (run.value("done0"), run.value("done1"), run.status) == (True, True, 0)


def test_a_stalled_reader_does_not_block_a_signal(launch):
    script = "report(f'ready{RANK}')\nwhile True: print('x' * 9999)"
    run = ready(launch("--ddp", 2, "job.py", script=script, stdout=subprocess.PIPE))
    run.process.stdout.read(200_000)
    run.process.terminate()
    assert run.status == 143
    run.process.stdout.close()


def test_a_progress_bar_redraws_live_on_a_terminal(launch):
    script = """
        if RANK == 0:
            print("\\r10%", os.isatty(1), end="")
            wait_for("go")
            print("\\r100%")
    """
    ours, theirs = os.openpty()
    run = launch("-q", "--ddp", 2, "job.py", script=script, stdout=theirs, stderr=theirs)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        shown = b""
        while b"True" not in shown:
            shown += terminal.read(100)
        run.touch("go")
        while b"\n" not in shown:
            shown += terminal.read(100)
    assert shown == b"\r[0] 10% True\r[0] 100%\r\n"


def test_64_ranks_start_and_stop(launch):
    run = launch("--ddp", 64, "sh", "-c", "echo $RANK; touch up$RANK; exec sleep 600")
    wait_until(lambda: len(list(run.folder.glob("up*"))) == 64)
    run.process.terminate()
    assert run.status == 143
    assert sorted(run.out.splitlines()) == sorted(f"[{rank}] {rank}" for rank in range(64))
    assert not run.survivors()


def test_seeded_random_faults(launch):
    run = launch(REPOSITORY / "scripts/faults.py", "--count", 40, command=[sys.executable])
    assert (run.status, run.out.splitlines()[-1]) == (0, "40 faults, 0 wrong"), run.out
