"""How gloo's own threads are scheduled in a rank, and that they let it end."""

import os
import shutil
import socket

import pytest

POLICIES = """
    import torch, torch.distributed as dist
    os.environ["WORLD_SIZE"] = "1"
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1), group=dist.new_group())
    threads = [int(thread) for thread in os.listdir("/proc/self/task")]
    gloo = [thread for thread in threads if "gloo" in open(f"/proc/self/task/{thread}/comm").read()]
    report("seen", [os.sched_getscheduler(0), sorted({os.sched_getscheduler(thread) for thread in gloo})])
"""


@pytest.mark.parametrize(("threads", "policy"), [(1, os.SCHED_BATCH), (2, os.SCHED_OTHER)])
def test_gloo_takes_turns_only_in_a_rank_of_one_thread(launch, threads, policy):
    run = launch("--ddp", 1, "--threads", threads, "job.py", script=POLICIES)
    assert run.succeeds().value("seen") == [os.SCHED_OTHER, [policy]]


def test_gloo_preempts_in_a_world_of_several_nodes(launch):
    world = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    env = {**world, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "TORCHELASTIC_RUN_ID": "test"}
    run = launch("--threads", 1, "job.py", script=POLICIES, env=env)
    assert run.succeeds().value("seen") == [os.SCHED_OTHER, [os.SCHED_OTHER]]


@pytest.mark.skipif(not shutil.which("chrt"), reason="needs chrt")
def test_the_users_scheduling_policy_stays(launch):
    run = launch("--ddp", 1, "--threads", 1, "job.py", script=POLICIES, prefix=["chrt", "--batch", 0])
    assert run.succeeds().value("seen") == [os.SCHED_BATCH, [os.SCHED_BATCH]]


def test_a_rank_that_ends_just_after_a_collective_is_not_aborted(launch):
    """The callback stretches the moment for which gloo's thread still needs Python after the script is woken."""
    script = """
        import hashlib, threading, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if RANK == 1:
            wait_for("attached")
            dist.all_reduce(torch.ones(1))
        else:
            reduced = threading.Event()
            def linger(future):
                reduced.set()
                hashlib.pbkdf2_hmac("sha256", b"a", b"b", 100_000)
            dist.all_reduce(torch.ones(1), async_op=True).get_future().then(linger)
            report("attached")
            reduced.wait()
    """
    assert launch("--ddp", 2, "job.py", script=script).succeeds().err.count("terminate called") == 0


def test_a_one_node_job_listens_on_loopback_only_whatever_the_masters_name(launch):
    script = """
        import psutil, torch.distributed as dist
        def listening(): return [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
        dist.init_process_group("gloo")
        shared = next(dist.rendezvous("env://"))  # as RPC does
        report(f"seen{RANK}", [listening(), int(os.environ["MASTER_PORT"])])
        dist.barrier()
    """
    run = launch("--ddp", 2, "--master-addr", socket.gethostname(), "job.py", script=script).succeeds()
    (first, port), (second, _) = run.value("seen0"), run.value("seen1")
    assert ["127.0.0.1", port] in first and second
    assert {address for address, _ in first + second} == {"127.0.0.1"}
