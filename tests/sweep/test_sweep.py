"""Real sweeps of small scripts."""

import csv
import json
import os
import pty
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest

from cpulaunch.sweep.record import Record
from tests import machines
from tests.cgroups import limited
from tests.running import CPUS, needs_two_cpus, wait_until

NOTES_ITS_START = """
    x = sys.argv[1]
    with open("started", "a") as file:
        print(x, file=file)
"""
# Runs named hold… go on until the file `go` exists.
HOLDS = f"""{NOTES_ITS_START}
    if x.startswith("hold"):
        report(x, os.getpid())
        wait_for("go")
"""
ONE_CORE = ["sweep", "--cores-per-run", "1", "--memory-per-run", "50m"]


def started(folder):
    return Counter((folder / "started").read_text().split())


def results(folder, name="job"):
    return json.loads((folder / "sweeps" / name / "results.json").read_text())["runs"]


def statuses(folder):
    return {run["parameters"]["x"]: run["status"] for run in results(folder)}


def test_a_failure_stops_nothing_and_only_it_is_repeated(launch, tmp_path):
    script = f"""{NOTES_ITS_START}
    print("loss 99\\rloss", x, "of run", sys.argv[2], file=sys.stderr)
    assert x != "1" or os.path.exists("fixed"), "bad luck"
    """
    words = [*ONE_CORE, "--param", "x=1,-2.5,nan,3e-1", "--metric", r"loss (\S+)", "--lower-is-better"]
    first = launch(*words, "job.py", "{x}", "{run}", script=script)
    assert first.status == 1
    assert "run 1 (x=1) exited with status 1; sweeps/job/logs/1.log ends: AssertionError: bad luck" in first.err
    expected = [(1, 2, -2.5, "ok"), (2, 4, 0.3, "ok"), (None, 1, 1, "failed"), (None, 3, None, "ok")]
    assert [(run["rank"], run["run"], run["metric"], run["status"]) for run in results(tmp_path)] == expected
    assert first.out.splitlines()[2].split()[:4] == ["1", "2", "-2.5", "-2.5"]
    assert "loss 3e-1 of run 4\n" in (tmp_path / "sweeps/job/logs/4.log").read_text()
    first.touch("fixed")
    launch(*ONE_CORE, "--param", "x=1,-2.5,nan,3e-1", "--metric", r"run (\d)", "job.py", "{x}", "{run}").succeeds()
    assert started(tmp_path) == {"1": 2, "-2.5": 1, "nan": 1, "3e-1": 1}
    with open(tmp_path / "sweeps/job/results.csv") as file:
        assert [row["x"] for row in csv.DictReader(file)] == ["3e-1", "nan", "-2.5", "1"]


def test_values_stay_text_in_arguments_variables_and_results(launch, tmp_path):
    values = ["$(touch hacked); *", "=1+1", 'it\'s "é"\n{run}', "", "--help"]
    with open(tmp_path / "runs.csv", "w", newline="") as file:
        csv.writer(file).writerows([["x", "status"], *([value, "s"] for value in values)])
    script = "report(os.environ['CPULAUNCH_RUN'], [*sys.argv[1:], os.environ['X']])"
    run = launch(*ONE_CORE, "--runs", "runs.csv", "--env", "X={x}", "job.py", "{x}", "{status}", script=script)
    assert [run.value(str(number)) for number in range(1, 6)] == [[value, "s", value] for value in values]
    run.succeeds()
    with open(tmp_path / "sweeps/job/results.csv", newline="") as file:
        row = list(csv.DictReader(file))[1]
    assert (row["x"], row["{status}"], row["status"]) == ("'=1+1", "s", "ok")


@needs_two_cpus
def test_a_freed_slot_takes_the_next_run_on_cores_of_its_own(launch):
    script = """
        report(sys.argv[1], [mask(), os.environ["OMP_NUM_THREADS"]])
        wait_for({"long": "c"}.get(sys.argv[1], "long"))
    """
    two = ["--cpus", f"{CPUS[0]},{CPUS[1]}"]
    run = launch(*ONE_CORE, *two, "--param", "x=long,a,b,c", "job.py", "{x}", script=script).succeeds()
    assert [run.value(name) for name in ("long", "a", "b", "c")] == [[CPUS[:1], "1"], *[[CPUS[1:2], "1"]] * 3]


def test_a_changed_grid_keeps_numbers_and_results_and_a_changed_argument_runs_anew(launch, tmp_path):
    def numbers(values, *more):
        launch(*ONE_CORE, "--param", f"x={values}", "job.py", "{x}", *more, script=NOTES_ITS_START).succeeds()
        return [run["run"] for run in results(tmp_path)]

    assert numbers("a,b") == [1, 2]
    assert numbers("new,b,b") == [3, 2, 4]
    assert numbers("a", "--epochs=2") == [5]
    assert started(tmp_path) == {"a": 2, "b": 2, "new": 1}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_run_that_saves_on_a_signal_is_unfinished(launch, tmp_path, number):
    script = f"""
    signal.signal({number}, lambda *_: sys.exit(0)){HOLDS}"""
    words = [*ONE_CORE, "--cpus", CPUS[0], "--param", "x=a,hold,b", "job.py", "{x}"]
    run = launch(*words, script=script)
    run.value("hold")
    run.process.send_signal(number)
    assert run.status == 128 + number and "Traceback" not in run.err
    assert statuses(tmp_path) == {"a": "ok", "hold": "stopped", "b": "waiting"}
    run.leaves_nothing()
    run.touch("go")
    launch(*words).succeeds()
    assert started(tmp_path) == {"a": 1, "hold": 2, "b": 1}


def test_after_kill_9_only_the_unfinished_run_again(launch, tmp_path):
    words = [*ONE_CORE, "--cpus", CPUS[0], "--param", "x=a,hold,b", "job.py", "{x}"]
    run = launch(*words, script=HOLDS)
    run.value("hold")
    run.process.kill()
    run.leaves_nothing()
    with open(tmp_path / "sweeps/job/record.jsonl", "a") as record:
        record.write('{"run": 3, "status": "ok"')
    run.touch("go")
    launch(*words).succeeds()
    assert started(tmp_path) == {"a": 1, "hold": 2, "b": 1}


def test_a_run_that_outlives_its_sweep_is_not_started_beside_itself(launch, tmp_path):
    (tmp_path / "job.sh").write_text('python job.py "$1" >/dev/null 2>&1\ntrue\n')
    words = [*ONE_CORE, "--cpus", CPUS[0], "--param", "x=hold,b", "job.sh", "{x}"]
    first = launch(*words, script=HOLDS)
    orphan = psutil.Process(first.value("hold"))
    supervisor = orphan.parent().parent()
    first.process.send_signal(signal.SIGSTOP)  # so that neither cleans up after the other
    supervisor.kill()
    first.process.kill()
    second = launch(*words)
    wait_until(lambda: "waiting for runs that another sweep has started" in (tmp_path / ".err1").read_text())
    wait_until(lambda: "b" in started(tmp_path))
    assert started(tmp_path) == {"hold": 1, "b": 1} and orphan.is_running()
    second.touch("go")
    second.succeeds()


def test_two_sweeps_at_once_do_each_run_once(launch, tmp_path):
    (tmp_path / "job.sh").write_text('echo "$1" >>started; until [ -e go ]; do sleep 0.05; done; [ "$1" != 7 ]\n')
    words = [*ONE_CORE, "--cpus", CPUS[0], "--param", "x=" + ",".join(map(str, range(30))), "job.sh", "{x}"]
    both = [launch(*words), launch(*words)]
    wait_until(lambda: (tmp_path / "started").exists() and len(started(tmp_path)) == 2)
    both[0].touch("go")
    assert [run.status for run in both] == [1, 1]
    assert started(tmp_path) == dict.fromkeys(map(str, range(30)), 1)


@needs_two_cpus
def test_what_a_run_leaves_is_ended_while_the_daemons_of_other_runs_live_on(launch):
    script = """
        import subprocess
        daemon = subprocess.run("setsid env -i sleep 600 >&- 2>&- & echo $!", shell=True, capture_output=True)
        report(sys.argv[1], int(daemon.stdout))
        wait_for({"short": "long"}.get(sys.argv[1], "go"))
    """
    two = ["--cpus", f"{CPUS[0]},{CPUS[1]}"]
    run = launch(*ONE_CORE, *two, "--param", "x=long,short,next", "job.py", "{x}", script=script)
    run.value("next")
    wait_until(lambda: not psutil.pid_exists(run.value("short")), patience=20)
    assert psutil.pid_exists(run.value("long"))
    run.touch("go")
    run.succeeds()
    wait_until(lambda: not psutil.pid_exists(run.value("long")), patience=20)


LARGE = f"""{NOTES_ITS_START}
    held = [time.sleep(0.02) or bytearray(b"x") * (20 << 20) for _ in range(int(sys.argv[2]) // 20)]
    time.sleep(2.5)
"""


@needs_two_cpus
def test_runs_are_held_back_where_memory_would_not_suffice(launch, tmp_path):
    with limited(megabytes=400) as inside:
        run = launch("sweep", "--param", "x=a,b,c", "job.py", "{x}", "200", script=LARGE, prefix=inside).succeeds()
    assert started(tmp_path) == dict.fromkeys("abc", 1)
    assert "holding runs back for lack of memory" in run.err


@needs_two_cpus
def test_a_run_that_is_killed_for_memory_starts_again_unless_it_was_alone(launch, tmp_path):
    (tmp_path / "runs.csv").write_text("x,size\nhuge,600\nhold,20\n")
    script = f"""{LARGE.replace("held =", "x == 'huge' and wait_for('up'); report('up'); held =")}"""
    with limited(megabytes=300) as inside:
        run = launch(*ONE_CORE, "--runs", "runs.csv", "job.py", "{x}", "{size}", script=script, prefix=inside)
        assert run.status == 1
    assert statuses(tmp_path) == {"huge": "failed", "hold": "ok"}
    assert "it will start again" in run.err and "does not fit even alone" in run.err


def test_a_terminal_shows_the_runs_and_their_last_lines(launch):
    ours, theirs = pty.openpty()
    script = "print('epoch 3\\x07'); wait_for('go')"
    run = launch(*ONE_CORE, "--param", "x=[b]", "job.py", "{x}", script=script, stderr=theirs, env={"TERM": "xterm"})
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        seen = b""
        while b"epoch 3?" not in seen:
            seen += terminal.read(4096)
        assert b"1 running" in seen and b"x=[b]" in seen
        run.touch("go")
        while b"1 ok; results" not in seen:
            seen += terminal.read(4096)
        run.succeeds()


def test_a_dry_run_shows_slots_and_runs_and_writes_nothing(launch, tmp_path):
    root = machines.sysroot(tmp_path / "root")
    named = launch("sweep", "--dry-run", "--param", "run=first", "job.py", "out/{run}", script="")
    assert named.succeeds().out.endswith("job.py out/first\n")
    run = launch("sweep", "--dry-run", "--sysroot", root, "--param", "x=a b,c", "job.py", "{x}/{run}", script="")
    lines = [" ".join(line.split()) for line in run.succeeds().out.splitlines()]
    assert "2 slots of 4 cores" in lines[0]
    assert {"1 0-3,8-11 4 0", "2 4-7,12-15 4 1", "1 waiting job.py 'a b/1'"} <= set(lines)
    assert not (tmp_path / "sweeps").exists()


@pytest.mark.parametrize(
    ("flags", "files", "cause"),
    [
        (["--param", "y=1"], {}, "'y' is not used"),
        (["--ddp"], {}, "--ddp does not apply"),
        (["--cores-per-run", "9999"], {}, "does not fit"),
        (["--rerun", "--keep-results"], {}, "exclude each other"),
        (["--dir", "job.py"], {}, "--dir: cannot use"),
        (["--dir", "."], {"results.csv": "mine"}, "results that are no sweep's"),
        (["--dir", "."], {"record.jsonl": "mine"}, "is no sweep's"),
        (["--dir", "."], {"record.jsonl": '{"version": 2}\n'}, "newer cpulaunch"),
    ],
)
def test_bad_input_is_one_line_and_starts_nothing(launch, tmp_path, flags, files, cause):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    run = launch("sweep", "--param", "x=1", *flags, "job.py", "{x}", script=NOTES_ITS_START)
    assert (run.status, run.err.count("\n")) == (2, 1) and cause in run.err
    assert not (tmp_path / "started").exists()
    assert all((tmp_path / name).read_text() == text for name, text in files.items())


def test_a_record_of_version_1_resumes(launch, tmp_path):
    shutil.copy(Path(__file__).with_name("record-format-1.jsonl"), tmp_path / "record.jsonl")
    launch(*ONE_CORE, "--dir", ".", "--param", "x=good,bad", "job.py", "{x}", script=NOTES_ITS_START).succeeds()
    assert started(tmp_path) == {"bad": 1}


def test_damaged_lines_of_a_record_count_as_unwritten(tmp_path):
    lines = ['{"version": 1}', "[]", "\0\0", '{"run": "1"}', '{"run": 1, "status": "ok", "seconds": "x"}', '{"run": 2']
    (tmp_path / "record.jsonl").write_text("\n".join(lines))
    record = Record(str(tmp_path))
    record.update(2, status="failed")
    assert record.runs == {1: {"run": 1, "status": "ok"}, 2: {"run": 2, "status": "failed"}}


def test_a_metric_comes_from_the_last_attempt_and_one_that_cannot_be_read_is_reported(launch, tmp_path):
    (tmp_path / "job.sh").write_text('[ "$1" != once ] && echo "acc $1" || [ -e fixed ] || { echo acc 9999; false; }')
    words = [*ONE_CORE, "--param", r"x=nan,once,900,1\,250.5", "--metric", r"acc (\S+)", "job.sh", "{x}"]
    first = launch(*words)
    assert first.status == 1
    first.touch("fixed")
    assert "no number for run 1 (and 1 more): 'nan' is no finite number" in launch(*words).succeeds().err
    assert [(run["run"], run["metric"]) for run in results(tmp_path)] == [(4, 1250.5), (3, 900), (1, None), (2, None)]


def test_a_run_whose_log_lacks_the_end_is_unfinished(launch, tmp_path):
    (tmp_path / "job.sh").write_text("seq -f 'acc %g' 20000; true")
    words = [*ONE_CORE, "--param", "x=1", "--metric", r"acc (\S+)", "job.sh", "{x}"]
    cut = launch(*words, prefix=["prlimit", "--fsize=50000"])
    assert cut.status == 1 and "its log lacks the end" in cut.err
    assert [(run["status"], run["metric"]) for run in results(tmp_path)] == [("stopped", None)]
    launch(*words).succeeds()
    assert results(tmp_path)[0]["metric"] == 20000


@pytest.mark.parametrize("locks", ["pass", "raise OSError(errno.ENOSYS, '')"], ids=["local", "none"])
def test_where_locks_do_not_reach_other_nodes_the_tasks_of_an_array_do_each_run_once(launch, tmp_path, locks):
    (tmp_path / "job.sh").write_text('echo "$1" >>started; until [ -e go ]; do sleep 0.05; done\n')
    on_another_node = (
        f"import errno, fcntl, os\ndef lock(*_): {locks}\nfcntl.fcntl = lock\n"
        "from cpulaunch.sweep import claims; claims._process_table = lambda: os.environ['LSB_JOBINDEX']\n"
        "from cpulaunch.cli.main import main; main()"
    )
    words = [*ONE_CORE, "--cpus", CPUS[0], "--param", "x=1..20", "job.sh", "{x}"]
    command = [sys.executable, "-c", on_another_node]
    tasks = [launch(*words, env={"LSB_JOBID": "7", "LSB_JOBINDEX": task}, command=command) for task in "12"]
    wait_until(lambda: (tmp_path / "started").exists() and sum(started(tmp_path).values()) == 2)
    tasks[0].touch("go")
    assert [task.status for task in tasks] == [0, 0]
    assert started(tmp_path) == dict.fromkeys(map(str, range(1, 21)), 1)


def test_after_an_edit_a_sweep_stops_and_a_job_goes_on_and_marks_its_results(launch, tmp_path):
    def sweep(version, values, *flags, **options):
        (tmp_path / "job.sh").write_text(f'echo {version} >"$2/model"; echo "acc {version}"')
        words = ["--param", f"x={values}", "--metric", r"acc (\S+)", *flags, "job.sh", "{x}", "{run_dir}"]
        return launch(*ONE_CORE, *words, **options)

    sweep(1, "a").succeeds()
    stopped = sweep(2, "a,b")
    assert (stopped.status, stopped.out, stopped.err.count("\n")) == (2, "", 1)
    assert all(part in stopped.err for part in ("'job.sh' has changed", "--keep-results", "--rerun"))
    job = sweep(2, "a,b", env={"LSB_JOBID": "7"}).succeeds()
    new, old = results(tmp_path)
    assert (new["metric"], old["metric"]) == (2, 1) and new["code_version"] != old["code_version"]
    assert job.out.count("earlier code") == 1 and f"earlier code {old['code_version']}" in job.out
    sweep(2, "a,b", "--rerun").succeeds()
    assert [(run["run"], run["metric"]) for run in results(tmp_path)] == [(3, 2), (2, 2)]
    assert [(tmp_path / f"sweeps/job/runs/{run}/model").read_text() for run in "123"] == ["1\n", "2\n", "2\n"]


def test_two_sweeps_at_once_cannot_have_one_run_path(launch, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    words = ["--param", "x=hold", "job.py", "{x}", "--out=runs/{run}/model"]
    first = launch(*ONE_CORE, *words, script=HOLDS)
    first.value("hold")
    second = launch(*ONE_CORE, "--dir", "second", *words)
    assert second.status == 1 and "'runs/1' is in use" in second.err
    first.touch("go")
    first.succeeds()
    assert started(tmp_path) == {"hold": 1}
