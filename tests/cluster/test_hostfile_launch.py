"""--hostfile, through a real sshd, between network namespaces."""

import os
import signal
from collections import Counter

import psutil
import pytest

from tests.cluster.hosts import INTERFACE, wait_for
from tests.cluster.runs import CPULAUNCH

WAITS = "report(f'rank{RANK}', facts()); time.sleep(600)"


@pytest.fixture
def spread(runs, hosts, ssh):
    def start(hostfile, *flags, args=(), env=None):
        (runs.folder / "hosts").write_bytes(hostfile.encode())
        words = ["--hostfile", "hosts", "--ssh", ssh, *flags, "job.py", *args]
        return runs.launch(*words, on=hosts.enter("n1"), env=env)

    return start


def agent_above(pid):
    return next(parent for parent in psutil.Process(pid).parents() if "agent" in parent.cmdline())


def test_nodes_of_different_sizes_form_one_world(runs, spread):
    runs.script("report(f'rank{RANK}', dict(facts(), total=total())); print('done', RANK)")
    args = ["a b", "", "$HOME", "it's", "*", "\n"]
    run = spread("n1 slots=1\r\nn2 slots=2\r\n", args=args, env={"WORDS": "x 'y'\n$z"}).succeeds()
    ranks = [runs.value(f"rank{rank}") for rank in range(3)]
    places = [(r["host"], r["GROUP_RANK"], r["LOCAL_RANK"], r["LOCAL_WORLD_SIZE"]) for r in ranks]
    assert places == [("n1", "0", "0", "1"), ("n2", "1", "0", "2"), ("n2", "1", "1", "2")]
    for rank in ranks:
        assert (rank["total"], rank["WORLD_SIZE"], rank["GLOO_SOCKET_IFNAME"]) == (6, "3", INTERFACE)
        assert (rank["args"], rank["cwd"], rank["WORDS"]) == (args, str(runs.folder), "x 'y'\n$z")
        assert rank["MASTER_ADDR"] == "10.91.0.1" and "CPULAUNCH_AGENT_SECRET" not in rank
    assert sorted(line.split()[-1] for line in run.output.splitlines()) == ["0", "1", "2"]
    runs.expect_no_survivors()


def test_each_signal_reaches_each_rank_once_from_a_head_that_is_no_node(runs, spread):
    runs.script(
        """
        seen = []
        def note(number, _):
            seen.append(signal.Signals(number).name)
            report(f"{seen[-1]}-{RANK}")
        for name in "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGINT", "SIGTERM":
            signal.signal(getattr(signal, name), note)
        report(f"rank{RANK}", facts())
        wait_for("finish")
        time.sleep(RANK * 2)
        report(f"seen{RANK}", seen)
        """
    )
    run = spread("n2\nn3\n", "--grace", "5m")
    ranks = [runs.value("rank0"), runs.value("rank1")]
    assert [rank["host"] for rank in ranks] == ["n2", "n3"]
    names = ["SIGUSR1", "SIGUSR2", "SIGHUP", "SIGTERM"]
    for name in names:
        receivers = [run.process]
        if name == "SIGTERM":  # as a scheduler does it: the agents and their helpers get it too
            agents = [agent_above(rank["pid"]) for rank in ranks]
            receivers += [*agents, *(helper for agent in agents for helper in agent.children())]
        for receiver in receivers:
            receiver.send_signal(getattr(signal, name))
        runs.value(f"{name}-0"), runs.value(f"{name}-1")
    runs.release("finish")
    assert (runs.value("seen0"), runs.value("seen1")) == (names, names)
    run.succeeds()


def test_ranks_that_die_of_a_signal_to_the_job_are_no_failure(runs, spread):
    runs.script("report(f'rank{RANK}', True); time.sleep(600)")
    run = spread("n2\nn3\n")
    runs.value("rank0"), runs.value("rank1")
    run.process.send_signal(signal.SIGTERM)
    assert run.status() == 128 + signal.SIGTERM
    assert "killed by" not in run.errors


def test_a_failure_restarts_all_nodes_and_the_last_cause_gives_the_status(runs, spread):
    runs.script(
        """
        report(f"round{ROUND}-{RANK}", os.environ["MASTER_PORT"])
        wait_for(f"round{ROUND}-0")
        if RANK == 0 and ROUND == 1:  # dies first, but only of the other's trouble
            sys.exit("RuntimeError: Connection closed by peer")
        time.sleep(1 if RANK else 600)
        sys.exit(7 + ROUND)
        """
    )
    run = spread("n1\nn2\n", "--max-restarts", "1")
    assert run.status() == 8
    assert runs.value("round0-0") == runs.value("round0-1") != runs.value("round1-0") == runs.value("round1-1")
    assert "on n2, rank 1" in run.last_line
    runs.expect_no_survivors()


def test_a_slow_reader_gets_every_line_of_every_node_whole(runs, hosts, ssh):
    runs.script("report(f'rank{RANK}'); print((str(RANK) * 100 + '\\n') * 5000, end='')")
    (runs.folder / "hosts").write_text("n1\nn2\n")
    reader = "until [ -e rank0 -a -e rank1 ]; do sleep 0.1; done; sleep 1; dd bs=999 2>/dev/null"
    launch = [*CPULAUNCH, "--hostfile", "hosts", "--ssh", ssh, "job.py"]
    run = runs.start("sh", "-c", f'"$@" | ({reader})', "sh", *launch, on=hosts.enter("n1")).succeeds()
    assert Counter(run.output.splitlines()) == {f"[{rank}] {str(rank) * 100}": 5000 for rank in range(2)}


def test_nothing_outlives_a_killed_head(runs, spread):
    runs.script(WAITS)
    run = spread("n1\nn2\n")
    runs.value("rank0"), runs.value("rank1")
    run.process.kill()
    runs.expect_no_survivors()


def test_the_helpers_are_few_and_a_killed_one_is_named(runs, spread):
    runs.script(WAITS)
    (runs.folder / "nodes").write_text("n1\nn2\n")
    job = {"PBS_JOBID": "7.server", "PBS_NUM_PPN": "1", "PBS_NODEFILE": "nodes"}
    run = spread("n1\nn2\n", "--requeue", "1", "--watch", "--ddp", env=job)
    rank, _ = runs.value("rank0"), runs.value("rank1")

    def helpers():
        below = psutil.Process(run.process.pid).children(recursive=True)
        return sorted((process for process in below if process.pid != rank["pid"]), key=psutil.Process.name)

    wait_for(lambda: helpers()[0].name() == "cat", "the signal detector")
    names = ["cat", "cpulaunch-rdzv", "cpulaunch-super", "cpulaunch-watch", "ssh"]
    assert [process.name() for process in helpers()] == names
    _, rendezvous, _, _, ssh = helpers()
    ssh.kill()
    wait_for(lambda: "the output of n2 is lost from here on: ssh ended with status 137" in run.errors, runs.errors)
    rendezvous.kill()
    assert run.status() == 1
    assert "the rendezvous process on n1 died" in run.errors or "lost the master" in run.errors
    runs.expect_no_survivors()


def test_a_node_that_is_cut_off_is_named_and_stops_by_itself(runs, hosts, spread):
    runs.script(WAITS)
    run = spread("n1\nn2\n", "--node-timeout", "8s")
    runs.value("rank0"), runs.value("rank1")
    hosts.plug("n2", "down")
    try:
        assert run.status() == 1
        runs.expect_no_survivors()
    finally:
        hosts.plug("n2", "up")
    assert "node 1 (n2)" in run.last_line and "has not answered for 8 s" in run.last_line


def test_a_host_that_ssh_cannot_reach_ends_the_launch_at_once(runs, spread):
    runs.script(WAITS)
    run = spread("n1\nn2\nn9\n")
    assert run.status() == 1
    assert "could not start on n9: ssh ended with status 255" in run.last_line
    assert "Could not resolve hostname" in run.last_line
    runs.expect_no_survivors()


@pytest.mark.parametrize("stopped", [False, True])
def test_waiting_for_a_host_ends_at_the_timeout_or_on_a_signal(runs, hosts, stopped):
    runs.script(WAITS)
    (runs.folder / "hosts").write_text("n2\n")
    hanging_ssh = "sh -c 'touch called; exec sleep 600'"
    flags = ["--hostfile", "hosts", "--ssh", hanging_ssh, "--join-timeout", "10m" if stopped else "2s"]
    run = runs.launch(*flags, "job.py", on=hosts.enter("n1"))
    if stopped:
        wait_for((runs.folder / "called").exists, "ssh to be called")
        os.kill(run.process.pid, signal.SIGINT)
        assert run.status() == 128 + signal.SIGINT
    else:
        assert run.status() == 1 and "n2 did not arrive within 2 s" in run.last_line
    runs.expect_no_survivors()


def test_a_node_that_cannot_take_the_job_says_why(runs, hosts, ssh):
    runs.script(WAITS)
    (runs.folder / "hosts").write_text("n2\n")
    unshared = runs.folder / "only-on-n1"
    unshared.mkdir()
    script = f'mount -t tmpfs local {unshared}; mkdir {unshared}/work; cd {unshared}/work; exec "$@"'
    on_n1 = [*hosts.enter("n1"), "unshare", "-m", "sh", "-ec", script, "sh"]
    run = runs.start(*on_n1, *CPULAUNCH, "--hostfile", "../../hosts", "--ssh", ssh, "../../job.py")
    assert run.status() == 2
    assert run.last_line.startswith(f"cpulaunch: on n2, cannot enter '{unshared}/work'")
