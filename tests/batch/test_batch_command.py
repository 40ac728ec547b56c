"""`cpulaunch batch`: the scripts that it writes, and the input that it refuses."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cpulaunch.batch import script
from cpulaunch.errors import UserError
from cpulaunch.formatting import clock
from cpulaunch.model import Target
from cpulaunch.schedulers import registry as known
from cpulaunch.schedulers.request import Request, megabytes
from cpulaunch.settings import OPTIONS
from cpulaunch.settings.option import YEAR, walltime
from tests.batch.support import CPULAUNCH, write

GOLDEN = Path(__file__).with_name("golden")
AWKWARD = [
    "",
    "a b",
    "it's",
    '"q"',
    "$HOME",
    "`date`",
    "a;b",
    "*",
    "\\",
    "--nodes",
    "é",
    "x\n#PBS -q other\n",
    "\r",
]


def rendered(name, /, **request):
    return script.render(
        known.named(name),
        Request(**{"name": "train", **request}),
        launcher=["/opt/env/bin/cpulaunch", "run"],
        flags=["--ddp=socket", "--requeue=21"],
        target=["train.py", "--title", "first try"],
        directory="/home/ada/my project",
        python_folder="/opt/env/bin",
        setup=["module load python/3.11"],
        log="train.log",
    ).decode()


@pytest.mark.parametrize("name", known.SCHEDULERS)
def test_golden_script(name):
    request = {
        "nodes": 4,
        "cpus_per_node": 2,
        "walltime": 86400,
        "queue": "long",
        "account": "lab",
        "requeue": True,
    }
    memory = None if name == "flux" else 196 * 1024
    assert (
        rendered(name, megabytes=memory, parallel_environment="mpi", **request) == (GOLDEN / f"{name}.sh").read_text()
    )


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("slurm", "#SBATCH --exclusive"),
        ("torque", "#PBS -n"),
        ("openpbs", "#PBS -l place=scatter:excl"),
        ("lsf", "#BSUB -x"),
        ("flux", "# flux: --exclusive"),
    ],
)
def test_without_a_cpu_count_whole_nodes_are_asked_for(name, line):
    assert line in rendered(name).splitlines()


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("lsf", {"LSB_JOBID": "7", "LSB_DJOB_NUMPROC": "1"}),
        ("openpbs", {"PBS_JOBID": "7.s", "NCPUS": "1", "OMP_NUM_THREADS": "1"}),
        ("torque", {"PBS_JOBID": "7.s", "PBS_NUM_PPN": "1"}),
    ],
)
def test_a_job_of_whole_nodes_uses_them_although_it_is_told_of_one_slot(launch, name, variables):
    alone = launch("job.py", script="print(os.environ['OMP_NUM_THREADS'])").out
    for words, threads in ([], alone), (["--ppn", "1"], "1\n"):
        launch("batch", "--scheduler", name, *words, "-o", "job.sh", "job.py").succeeds()
        assert launch("job.sh", command=["bash"], env=variables).out == threads


def test_in_an_image_the_script_runs_under_its_python_and_cpulaunch_stays_outside(launch, tmp_path):
    (tmp_path / "my env.sif").touch()
    words = ["batch", "--scheduler", "slurm", "--apptainer", "my env.sif", "--ddp", "--python", "/opt/py"]
    last_lines = launch(*words, "job.py", "--lr", "1", script="").succeeds().out.splitlines()[-2:]
    assert last_lines[0].split()[0] == "--ddp=socket" and "/opt/py" not in last_lines[0]
    assert last_lines[1].split(None, 1)[1] == "exec 'my env.sif' /opt/py job.py --lr 1"


def test_an_extra_directive_may_carry_its_prefix():
    lines = rendered("torque", directives=("-m abe", " #PBS -M ada@example.org")).splitlines()
    assert {"#PBS -m abe", "#PBS -M ada@example.org"} <= set(lines)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("24:00:00", 86400),
        (" 504:00:00\r\n", 504 * 3600),
        ("1-12:00:00", 129600),
        ("1:12:00:00", 129600),
        ("1-12", 129600),
        ("1-0:30", 88200),
        ("0:1:5", 65),
        ("36H", 129600),
        ("1h 30min", 5400),
        ("1.5d", 129600),
    ],
)
def test_walltimes(text, seconds):
    assert walltime(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "24", "24:00", "1:60:00", "00:00:00", "-1h", "1w", "367d", "٢h", "9" * 10**6 + "h"]
)
def test_malformed_walltimes(text):
    with pytest.raises(ValueError, match="; use "):
        walltime(text)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, YEAR), st.text("0123456789:-.dhms ", max_size=50))
def test_walltime_reads_what_it_writes_and_never_crashes(seconds, noise):
    for name in ("walltime", "margin"):
        assert OPTIONS[name].read(clock(seconds)) == seconds
    try:
        assert 1 <= walltime(noise) <= YEAR
    except ValueError as error:
        assert "; use " in str(error)


def test_sizes():
    assert [megabytes(text) for text in ("196gb", " 1.5 GiB", "500M", "1t")] == [200704, 1536, 500, 1024**2]


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.lists(st.binary(max_size=12).filter(lambda word: b"\0" not in word), min_size=1, max_size=20))
def test_bash_reads_any_quoted_word_back(words):
    line = " ".join(script.quoted(os.fsdecode(word)) for word in words)
    assert line.isprintable()
    assert subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"]).split(b"\0")[:-1] == words


def test_arguments_and_paths_arrive_unchanged(torque):
    torque.folder = torque.folder / "it's $here; a b"
    torque.folder.mkdir()
    name = write(
        torque.folder / "1 show$.py",
        "import json, os, sys; print(json.dumps([*sys.argv, os.environ['NOTE']]))",
    )
    torque.batch("--quiet", "--log", "%j $log", "--setup", "export NOTE=set", name, *AWKWARD)
    assert "-q" not in torque.queued()[0]["options"]
    torque.start()
    assert torque.finish() == 0
    assert json.loads((torque.folder / "%j $log").read_text()) == [name, *AWKWARD, "set"]


@pytest.mark.parametrize(
    ("name", "request_", "cause"),
    [
        *((name, {"name": "a\nb"}, "newline") for name in known.SCHEDULERS),
        ("slurm", {"directives": ("--qos=a\necho hi",)}, "newline"),
        ("slurm", {"queue": "a\u2028b"}, "newline"),
        ("slurm", {"account": "a --qos=high"}, "one word"),
        ("slurm", {"directives": ("echo hi",)}, "not an option"),
        ("slurm", {"name": "x" * 901}, "too long"),
        ("slurm", {"requeue": True, "walltime": 60, "margin": 60}, "no time to train"),
        ("torque", {"name": "a -q other"}, "cannot be a job's name"),
        ("gridengine", {"name": "1st"}, "cannot be a job's name"),
        ("lsf", {"name": "a[1-9]"}, "cannot be a job's name"),
        ("flux", {"name": "{{id}}"}, "cannot be a job's name"),
        ("gridengine", {"nodes": 2}, "--pe"),
        ("flux", {"megabytes": 1}, "does not schedule memory"),
    ],
)
def test_refused_requests(name, request_, cause):
    with pytest.raises(UserError, match=cause):
        rendered(name, **request_)


@pytest.mark.parametrize("name", known.SCHEDULERS)
def test_every_scheduler_takes_the_default_name(name):
    assert "job1_r_sum_" in rendered(name, name=script.default_name(Target("script", "x/1 résumé.py")))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--walltime", "24:00"], "--walltime: '24:00' means another time"),
        (["--mem", "196"], "not a size with a unit"),
        (["--scheduler", "condor"], "not a scheduler"),
        (["-o", "train.py"], "cpulaunch did not write it"),
        (["--apptainer", "gone.sif"], "is not an image"),
        (["--log", "nowhere/log"], "existing folder"),
        (["--submit"], "Torque did not take the job: qsub: submit error (Job exceeds queue resource limits)"),
    ],
)
def test_bad_input_is_one_line(torque, words, cause):
    (torque.spool / "refuse").touch()
    result = torque.command(
        *CPULAUNCH, "batch", "--scheduler", "torque", *words, write(torque.folder / "train.py", "pass")
    )
    assert result.returncode != 0
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert cause in result.stderr
    assert (torque.folder / "train.py").read_text() == "pass"


def test_the_python_at_submission_runs_the_job_unless_a_setup_line_activates_another(torque):
    other = torque.folder / "other" / "python"
    other.parent.mkdir()
    other.symlink_to(sys.executable)
    name = write(torque.folder / "show.py", "import os, sys; print(os.path.dirname(sys.executable))")
    for line, expected in (("true", Path(sys.executable)), (f"PATH={other.parent}:$PATH", other)):
        torque.batch("--quiet", "--setup", line, name)
        torque.start()
        assert (torque.finish(), torque.output) == (0, f"{expected.parent}\n")


def test_the_script_goes_to_stdout_or_a_file_and_is_not_submitted(torque):
    words = [*CPULAUNCH, "batch", "--scheduler", "torque", "--memory", "2g"]
    target = write(torque.folder / "train.py", "pass")
    printed = torque.command(*words, target).stdout
    for _ in range(2):
        assert torque.command(*words, "-o", "job.sh", target).returncode == 0
    assert "#PBS -l mem=2gb\n" in printed
    assert ((torque.folder / "job.sh").read_text(), torque.queued()) == (printed, [])


@pytest.mark.parametrize("name", ["torque", "openpbs", "lsf", "flux"])
def test_the_scheduler_on_path_is_found(make_cluster, name):
    assert known.installed({"PATH": str(make_cluster(name).spool / "bin")}) is known.named(name)


def test_none_or_two_on_path_ask_for_a_choice(torque):
    with pytest.raises(UserError, match="found no scheduler"):
        known.installed({"PATH": str(torque.folder)})
    (torque.spool / "bin/sbatch").symlink_to("qsub")
    with pytest.raises(UserError, match="found Slurm and Torque"):
        known.installed({"PATH": str(torque.spool / "bin")})


@pytest.mark.parametrize(
    ("name", "directive", "variables"),
    [
        ("torque", "#PBS -t 1-2", "PBS_JOBID=7[#].s PBS_ARRAYID=# PBS_NUM_PPN=1"),
        ("openpbs", "#PBS -J 1-2", "PBS_JOBID=7[#].s PBS_ARRAY_INDEX=#"),
        ("lsf", '#BSUB -J "run[1-2]"', "LSB_JOBID=7 LSB_JOBINDEX=#"),
        ("gridengine", "#$ -t 1-2", "JOB_ID=7 NSLOTS=1 SGE_TASK_ID=#"),
    ],
)
def test_a_late_task_of_an_array_repeats_nothing_not_even_a_failure(launch, tmp_path, name, directive, variables):
    (tmp_path / "run.sh").write_text('echo "$1" >>started; [ "$1" != bad ]\n')
    sweep = ["sweep", "--param", "x=bad,it's $x", "run.sh", "{x}"]
    launch("batch", "--scheduler", name, "--array", "2", "-o", "job.sh", *sweep).succeeds()
    assert directive in (tmp_path / "job.sh").read_text().splitlines()
    for task in "12":
        assert launch("job.sh", command=["env", *variables.replace("#", task).split(), "bash"]).status == 1
    assert sorted((tmp_path / "started").read_text().splitlines()) == ["bad", "it's $x"]


@pytest.mark.parametrize(
    ("name", "placeholder", "cause"),
    [("flux", "{x}", "Flux has no job arrays"), ("slurm", "{y}", "names no parameter")],
)
def test_a_sweep_that_cannot_run_is_refused_before_it_is_queued(launch, name, placeholder, cause):
    run = launch("batch", "--scheduler", name, "--array=2", "sweep", "--param=x=1", "job.py", placeholder, script="")
    assert (run.status, run.out) == (2, "") and cause in run.err


@pytest.mark.parametrize(
    ("words", "line"),
    [
        ("--fast tune --budget 20m job.py --lr 1", "tune --budget 20m --fast PYTHON job.py --lr 1"),
        ("cpulaunch compare --vary threads=1,2 job.py", "compare --vary threads=1,2 PYTHON job.py"),
    ],
)
def test_measurements_go_to_a_compute_node(launch, words, line):
    run = launch("batch", "--scheduler=slurm", "--time=1h", *words.split(), script="").succeeds()
    command = " ".join(run.out.rpartition("-m cpulaunch")[2].replace("\\\n", "").split())
    assert command == line.replace("PYTHON", f"--python={sys.executable}")
    assert "reserves 1 whole node; --cpus-per-task" in run.err


def test_doctors_job_needs_no_script_and_runs(launch):
    words = ["--scheduler=slurm", "--cpus-per-task", "2", "-o", "job.sh", "doctor", "--json"]
    assert launch("batch", *words).succeeds().err == ""
    job = launch("job.sh", command=["bash"])
    assert json.loads(job.out)["checks"] and "#SBATCH --cpus-per-task=2" in (job.folder / "job.sh").read_text()


@pytest.mark.parametrize(("flag", "cause"), [("--nodes=2", "one job on one node"), ("--time=5m", "does not fit")])
def test_a_tuning_that_cannot_work_is_not_queued(launch, flag, cause):
    run = launch("batch", "--scheduler=slurm", flag, "tune", "job.py", script="")
    assert (run.status, run.out, run.err.count("\n")) == (2, "", 1) and cause in run.err
