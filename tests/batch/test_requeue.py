"""When a chain of runs goes on and when it ends, on mock schedulers and with real processes."""

import json
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

from cpulaunch.batch.record import Record, RecordFolder
from cpulaunch.schedulers.pbs import Torque
from tests.batch.support import CPULAUNCH, signal_every_process, text_of, wait_for, write

SCHEDULERS = ["torque", "openpbs", "lsf", "flux"]
SAVES_ON_WARNING = """
    import os, signal, sys, time
    def note(text):
        with open("events", "a") as file:
            print(text, file=file)
    def save(number, frame):
        note(f"saved {os.environ['CPULAUNCH_RESTART_COUNT']}")
        if os.path.exists("declare"):
            import cpulaunch
            cpulaunch.done()
        while os.path.exists("hold"):
            time.sleep(0.02)
        sys.exit(0)
    signal.signal(getattr(signal, os.environ.get("HANDLES", "SIGUSR1")), save)
    open("ready", "w").close()
    while not os.path.exists("finish"):
        time.sleep(0.02)
    sys.exit(int(os.environ.get("STATUS", 0)))
"""


def submit(cluster, *flags, source=SAVES_ON_WARNING):
    return cluster.batch("--walltime", "24h", *flags, write(cluster.folder / "train.py", source))


def events(cluster):
    return text_of(cluster.folder / "events").splitlines()


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_clean_exit_after_the_warning_is_requeued_up_to_the_limit(make_cluster, scheduler):
    cluster = make_cluster(scheduler)
    submit(cluster, "--requeue", "2")
    for _ in range(3):
        cluster.start_until().send_signal(signal.SIGUSR1)
        assert cluster.finish() != 0
        for job in cluster.queued():  # never two at once: the same job again, or one that waits for it
            assert cluster.job["id"] in (job["id"], job.get("after"))
    assert events(cluster) == ["saved 0", "saved 1", "saved 2"]
    assert cluster.queued() == []
    assert "--requeue 2 is used up" in cluster.output


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_our_own_timer_warns_and_a_script_that_dies_of_it_is_requeued(make_cluster, scheduler):
    cluster = make_cluster(scheduler)
    script = write(cluster.folder / "train.py", "import time; time.sleep(600)")
    cluster.batch("--walltime", "3s", "--margin", "2", "--requeue", "1", script)
    cluster.start()
    cluster.finish()
    assert "of walltime left: sending SIGUSR1" in cluster.output
    assert len(cluster.queued()) == 1


@pytest.mark.parametrize(("status", "expected"), [(0, 0), (3, 3), (99, 1)])
def test_an_exit_without_a_warning_ends_the_chain(make_cluster, status, expected):
    cluster = make_cluster("lsf")
    submit(cluster, "--requeue", "5", "--env", f"STATUS={status}")
    (cluster.folder / "finish").touch()
    cluster.start()
    assert cluster.finish() == expected
    assert cluster.queued() == []


WRITES = """
    import json, os, tempfile, time
    run = int(os.environ["CPULAUNCH_RESTART_COUNT"])
    for name in "train.log", "metrics.csv", "events.out.tfevents.1":
        open(name, "w").close()
    tempfile.NamedTemporaryFile(dir=".").close()
    if run == 1:
        open("state.new", "w").close()
        os.rename("state.new", "state")
    if run == 3:  # results that it reads to find out where to go on
        open("results.jsonl").close()
    open("results.jsonl", "a").close()
    open("ready", "a").close()
    import cpulaunch
    while not cpulaunch.should_stop():
        time.sleep(0.02)
"""


def test_two_runs_in_a_row_that_write_only_logs_end_the_chain(torque):
    submit(torque, "--requeue", "9", source=WRITES)
    for run in range(6):
        torque.start_until().send_signal(signal.SIGUSR1)
        assert (torque.finish(), len(torque.queued())) == (75, run < 5), torque.output
        assert ("wrote no checkpoint" in torque.output) == (run not in (1, 3))
    assert "not requeued: 2 runs in a row have written nothing but logs" in torque.output


def test_the_steps_since_the_last_save_are_told(torque):
    source = """
        import time, torch, cpulaunch
        model = torch.nn.Linear(1, 1)
        for step in range(10):
            model(torch.ones(1)).backward()
            if step == 2:
                torch.save(step, "state.pt")
            open("loss.png", "w").close()
        open("ready", "a").close()
        while not cpulaunch.should_stop():
            time.sleep(0.02)
    """
    submit(torque, "--requeue", "1", source=source)
    torque.start_until().send_signal(signal.SIGUSR1)
    torque.finish()
    assert re.search(r"not saved: 7 steps \(.*\) of work, since the last checkpoint", torque.output), torque.output


def test_checkpoints_belong_to_one_chain_and_go_when_it_ends(torque):
    source = SAVES_ON_WARNING.replace(
        'open("ready", "w").close()',
        """import json; chain = json.loads(os.environ["CPULAUNCH_HOOK_WALLTIME"])["chain"]
    os.makedirs(chain["folder"], exist_ok=True); note(len(os.listdir(chain["folder"])))
    os.makedirs("ours/step", exist_ok=True)
    json.dump({"launch": chain["launch"], "path": "ours/step"}, open(chain["folder"] + "/a.json", "w"))
    open("ready", "w").close()""",
    )
    first = submit(torque, "--requeue", "1", source=source)
    for _ in range(2):
        torque.start_until().send_signal(signal.SIGUSR1)
        torque.finish()
    assert f"submit the job again with --env CPULAUNCH_RESUME_JOB={first} to" in torque.output
    submit(torque, "--requeue", "0", source=source)
    torque.start_until().send_signal(signal.SIGUSR1)
    torque.finish()
    (torque.folder / "finish").touch()
    for job, status in ("404", 2), (first, 0):
        submit(torque, "--requeue", "1", "--env", f"CPULAUNCH_RESUME_JOB={job}", source=source)
        torque.start()
        assert (torque.finish(), (torque.folder / "ours").exists()) == (status, bool(status))
    assert [event for event in events(torque) if event.isdecimal()] == ["0", "1", "0", "1"]


def test_a_script_that_declares_itself_done_ends_the_chain(torque):
    submit(torque, "--requeue", "5")
    (torque.folder / "declare").touch()
    torque.start_until().send_signal(signal.SIGUSR1)
    assert (torque.finish(), events(torque), torque.queued()) == (0, ["saved 0"], [])


def test_a_cancel_during_the_margin_ends_the_chain(torque):
    submit(torque, "--requeue", "5")
    (torque.folder / "hold").touch()
    job = torque.start_until()
    job.send_signal(signal.SIGUSR1)
    wait_for(lambda: events(torque))
    signal_every_process(job.pid, signal.SIGTERM)
    (torque.folder / "hold").unlink()
    torque.finish()
    assert (events(torque), torque.queued()) == (["saved 0"], [])


def test_a_job_that_the_scheduler_reruns_saves_first_and_counts_the_restart(torque):
    submit(torque, "--requeue", "5")
    for _ in range(2):
        signal_every_process(torque.start_until().pid, signal.SIGTERM)
        torque.finish()
        assert torque.queued() == []
        torque.mark(torque.job, queued=True)
    assert events(torque) == ["saved 0", "saved 1"]


def test_an_interrupt_to_every_process_lets_all_ranks_save(make_cluster):
    cluster = make_cluster("lsf")
    source = SAVES_ON_WARNING.replace("import os,", "import signal; signal.signal(2, lambda *_: None)\n    import os,")
    source = source.replace('open("ready", "w").close()', "note('up')").replace(
        "sys.exit(0)", "time.sleep(1); note('whole'); sys.exit(0)"
    )
    submit(cluster, "--requeue", "5", "--instances", "2", source=source)
    job = cluster.start()
    wait_for(lambda: events(cluster) == ["up"] * 2)
    signal_every_process(job.pid, signal.SIGINT)
    cluster.finish()
    assert (events(cluster).count("whole"), cluster.queued()) == (2, [])


def test_lsf_warning_to_every_process_becomes_the_chosen_signal(make_cluster):
    cluster = make_cluster("lsf")
    submit(cluster, "--requeue", "5", "--warn-signal", "sigterm", "--env", "HANDLES=SIGTERM")
    signal_every_process(cluster.start_until().pid, signal.SIGUSR2)
    assert (cluster.finish(), events(cluster), len(cluster.queued())) == (99, ["saved 0"], 1)


@pytest.mark.parametrize("scheduler", ["torque", "lsf"])
def test_a_script_that_ignores_the_warning_is_requeued_at_the_end_of_the_margin(make_cluster, scheduler):
    cluster = make_cluster(scheduler)
    source = """
        import signal, time
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        open("ready", "w").close()
        time.sleep(600)
    """
    submit(cluster, "--requeue", "5", "--margin", "2", source=source)
    cluster.start_until().send_signal(signal.SIGUSR1)
    if scheduler == "lsf":
        cluster.finish()
    assert len(wait_for(cluster.queued)) == 1


@pytest.mark.parametrize("ranks", [[], ["--instances", "2"]])
@pytest.mark.parametrize("to_all", [False, True])
def test_the_save_completes_behind_a_bash_wrapper(torque, ranks, to_all):
    write(
        torque.folder / "train.py",
        SAVES_ON_WARNING.replace("sys.exit(0)", "time.sleep(1); note('whole'); sys.exit(0)").replace(
            'open("ready", "w").close()', "note('up')"
        ),
    )
    wrapper = write(torque.folder / "wrapper.sh", "#!/bin/bash\npython train.py\necho after\n")
    torque.batch("--walltime", "24h", "--requeue", "5", *ranks, wrapper)
    count = 2 if ranks else 1
    job = torque.start()
    wait_for(lambda: events(torque) == ["up"] * count)
    job.send_signal(signal.SIGUSR1)
    if to_all:
        wait_for(lambda: events(torque).count("saved 0") == count)
        signal_every_process(job.pid, signal.SIGTERM)
    torque.finish()
    assert sorted(events(torque)) == sorted(["up", "saved 0", "whole"] * count)
    assert len(torque.queued()) == (0 if to_all else 1)


@pytest.mark.parametrize(
    ("scheduler", "resources"),
    [
        ("torque", "nodes=1:ppn=2,walltime=24:00:00,mem=196gb"),
        ("openpbs", "select=1:ncpus=2:mem=9gb,walltime=24:00:00"),
    ],
)
def test_own_job_script_is_chained_with_what_was_on_the_command_line(make_cluster, scheduler, resources):
    cluster = make_cluster(scheduler)
    write(cluster.folder / "train.py", SAVES_ON_WARNING)
    write(cluster.folder / "job.sh", f"exec {shlex.join(CPULAUNCH)} --requeue 3 train.py\n")
    cluster.command("qsub", "-l", resources, "-q", "long", "-A", "lab", "-N", "mine", "-v", "DATA=a b", "job.sh")
    cluster.start_until().send_signal(signal.SIGUSR1)
    cluster.finish()
    first, (second,) = cluster.job, cluster.queued()
    assert (second["script"], second["resources"]) == (first["script"], first["resources"])
    assert [second["options"][flag] for flag in ("-q", "-A", "-N")] == ["long", "lab", "mine"]
    assert second["env"] == {"DATA": "a b", "CPULAUNCH_RESTART_COUNT": "1"}


def test_own_lsf_script_without_a_requeue_status_uses_brequeue(make_cluster):
    cluster = make_cluster("lsf")
    write(cluster.folder / "train.py", SAVES_ON_WARNING)
    cluster.command("bsub", "-W", "24:00", stdin=f"exec {shlex.join(CPULAUNCH)} --requeue 3 --margin 4 train.py\n")
    cluster.start_until().send_signal(signal.SIGUSR1)
    assert (cluster.finish(), [job["id"] for job in cluster.queued()]) == (75, ["1"])


def test_a_refused_successor_is_reported(torque):
    submit(torque, "--requeue", "5")
    (torque.spool / "refuse").touch()
    torque.start_until().send_signal(signal.SIGUSR1)
    assert torque.finish() == 75
    assert "not requeued: qsub: submit error (Job exceeds queue resource limits)" in torque.output


def test_a_requeued_job_keeps_its_rank_count(torque):
    source = SAVES_ON_WARNING.replace('open("ready", "w").close()', "note('of ' + os.environ['WORLD_SIZE'])")
    submit(torque, "--requeue", "5", "--ddp", "2", source=source)
    job = torque.start()
    wait_for(lambda: events(torque) == ["of 2"] * 2)
    job.send_signal(signal.SIGUSR1)
    torque.finish()
    (second,) = torque.queued()
    # As if the next node had one socket only.
    torque.mark({**second, "script": second["script"].replace("--ddp=2", "--ddp=1")}, queued=True)
    (torque.folder / "finish").touch()
    torque.start()
    assert torque.finish() == 0
    assert events(torque).count("of 2") == 4
    assert "keeping the 2 ranks" in torque.output


def test_a_record_of_another_version_is_named(torque):
    job_id = submit(torque, "--requeue", "5")
    RecordFolder(Torque(job_id, torque.env), torque.env).write(job_id, Record(1))
    (record,) = torque.folder.glob(".local/state/cpulaunch/jobs/*.json")
    record.write_text(json.dumps({"version": 2}))
    torque.start()
    assert torque.finish() == 2
    assert f"{record} is damaged or from another version" in torque.output


def test_a_record_of_the_first_release_is_found_and_read(torque):
    """The file and its name are as 7c5b1b5 left them for job 1.head, after 3 restarts of 2 ranks."""
    source = "import os; print('run', os.environ['CPULAUNCH_RESTART_COUNT'], 'of', os.environ['WORLD_SIZE'])"
    submit(torque, "--requeue", "5", "--ddp", "1", source=source)
    shutil.copytree(Path(__file__).with_name("format1"), torque.folder / ".local/state/cpulaunch/jobs")
    torque.start()
    assert (torque.finish(), torque.output.count("run 3 of 2")) == (0, 2), torque.output


@pytest.mark.parametrize("ranks", [[], ["--ddp", "2"]])
def test_quit_has_its_grace_and_ends_the_chain(torque, ranks):
    source = SAVES_ON_WARNING.replace("sys.exit(0)", "time.sleep(1); note('whole'); sys.exit(0)")
    source = source.replace('open("ready", "w").close()', "note('up')")
    submit(torque, "--requeue", "5", "--env", "HANDLES=SIGQUIT", *ranks, source=source)
    job, count = torque.start(), len(ranks) or 1
    wait_for(lambda: events(torque) == ["up"] * count)
    job.send_signal(signal.SIGQUIT)
    assert (torque.finish(), events(torque).count("whole"), torque.queued()) == (0, count, [])


def test_should_stop_works_in_a_python_without_cpulaunch(torque):
    assert torque.command(sys.executable, "-m", "venv", "--without-pip", "bare").returncode == 0
    python = torque.folder / "bare/bin/python"
    assert torque.command(python, "-c", "import cpulaunch").returncode == 1
    source = """
        import time, cpulaunch
        open("ready", "w").close()
        while not cpulaunch.should_stop():
            time.sleep(0.02)
        print("told to stop")
    """
    submit(torque, "--requeue", "5", "--python", python, source=source)
    torque.start_until().send_signal(signal.SIGUSR1)
    torque.finish()
    assert "told to stop" in torque.output
    assert len(torque.queued()) == 1


def test_the_helpers_do_nothing_under_plain_python(torque):
    code = "import cpulaunch; cpulaunch.done(); print(cpulaunch.should_stop())"
    assert torque.command(sys.executable, "-c", code).stdout == "False\n"


def test_outside_a_job_the_script_just_runs(torque):
    result = torque.command(*CPULAUNCH, "--requeue", "3", write(Path(torque.folder, "t.py"), "print('ran')"))
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert "outside a batch job" in result.stderr
