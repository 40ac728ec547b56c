"""A launcher started on each node with torchrun's flags, between network namespaces."""

from tests.cluster.hosts import INTERFACE

STATIC = ["--nnodes", "2", "--master-addr", "n1", "--master-port"]
WAITS = "report(f'rank{RANK}', facts()); time.sleep(600)"


def start_both(runs, hosts, port, *flags):
    return [
        runs.launch(*STATIC, port, "--node-rank", rank, *flags, "job.py", on=hosts.enter(host))
        for rank, host in enumerate(["n1", "n2"])
    ]


def test_static_nodes_form_a_new_world_after_a_restart(runs, hosts):
    runs.script(
        """
        report(f"round{ROUND}-{RANK}", dict(facts(), total=total()))
        wait_for("round0-0")
        if ROUND == 0:
            sys.exit(5) if RANK else time.sleep(600)
        """
    )
    for run in start_both(runs, hosts, 29611, "--max-restarts", "1"):
        run.succeeds()
    for rank in range(2):
        first, second = runs.value(f"round0-{rank}"), runs.value(f"round1-{rank}")
        assert (first["MASTER_ADDR"], first["MASTER_PORT"], first["GROUP_RANK"]) == ("n1", "29611", str(rank))
        assert (first["total"], second["total"], second["GLOO_SOCKET_IFNAME"]) == (3, 3, INTERFACE)


def test_a_killed_launcher_is_named_on_the_other_node(runs, hosts):
    runs.script(WAITS)
    first, second = start_both(runs, hosts, 29612, "--max-restarts", "3")
    runs.value("rank0"), runs.value("rank1")
    second.process.kill()
    assert first.status() == 1 and "the launcher on n2 has died" in first.last_line
    runs.expect_no_survivors()


def test_both_sides_of_a_broken_network_say_so(runs, hosts):
    runs.script(WAITS)
    first, second = start_both(runs, hosts, 29613, "--node-timeout", "8s")
    runs.value("rank0"), runs.value("rank1")
    hosts.plug("n2", "down")
    try:
        assert (first.status(), second.status()) == (1, 1)
    finally:
        hosts.plug("n2", "up")
    assert "node 1 (n2) has not answered for 8 s" in first.last_line
    assert "the master at n1:29613 has not answered for 8 s" in second.last_line
    runs.expect_no_survivors()


def test_nodes_that_never_meet_say_whom_they_missed(runs, hosts):
    runs.script(WAITS)
    flags = ["--join-timeout", "2s", "job.py"]
    master = runs.launch(*STATIC, 29614, "--node-rank", 0, *flags, on=hosts.enter("n1"))
    astray = runs.launch(*STATIC, 29615, "--node-rank", 1, *flags, on=hosts.enter("n2"))
    assert (master.status(), astray.status()) == (1, 1)
    assert "node rank 1 of 2 nodes did not arrive within 2 s" in master.last_line
    assert "the master at n1:29615 did not answer within 2 s" in astray.last_line
    assert "Traceback" not in runs.errors()


def test_an_elastic_job_grows_for_a_newcomer_and_goes_on_without_it(runs, hosts):
    runs.script(
        """
        report(f"{socket.gethostname()}-{ROUND}", facts())
        if ROUND < 2:
            time.sleep(600)
        """
    )
    flags = ["--nnodes", "1:2", "--rdzv-endpoint", "n1:29616", "--rdzv-id", "grows", "--max-restarts", "1"]
    flags += ["--rdzv-conf", "last_call_timeout=4,keep_alive_interval=2", "job.py"]
    first = runs.launch(*flags, on=hosts.enter("n1"))
    assert runs.value("n1-0")["WORLD_SIZE"] == "1"
    second = runs.launch(*flags, on=hosts.enter("n2"))
    ours, theirs = runs.value("n1-1"), runs.value("n2-0")
    assert {ours["RANK"], theirs["RANK"]} == {"0", "1"}
    for name in "MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME", "WORLD_SIZE", "TORCHELASTIC_RUN_ID":
        assert ours[name] == theirs[name]
    assert ours["MASTER_ADDR"].startswith("10.91.0.")
    second.process.terminate()
    assert second.status() == 143
    assert runs.value("n1-2")["WORLD_SIZE"] == "1"
    first.succeeds()


def test_a_node_does_not_join_another_jobs_master(runs, hosts):
    runs.script(WAITS)
    runs.launch(*STATIC, 29617, "--node-rank", 0, "--rdzv-id", "first", "job.py", on=hosts.enter("n1"))
    other = runs.launch(*STATIC, 29617, "--node-rank", 1, "--rdzv-id", "second", "job.py", on=hosts.enter("n2"))
    assert other.status() == 1
    assert "n1:29617 is the master of another job, with --rdzv-id first" in other.last_line
