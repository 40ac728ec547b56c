"""A trial must not change a file, and its script must not be able to tell."""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from cpulaunch.errors import UserError
from cpulaunch.launch.hooks import hook_variables
from cpulaunch.trials.protection import LANDLOCK, NONE, OVERLAY
from tests.trials.helpers import contents, put, trial

everywhere = pytest.mark.parametrize("kernel", [OVERLAY, LANDLOCK, NONE])


def test_random_operations_look_real_and_change_nothing(tmp_path):
    for root in ("real", "protected"):
        for seed in range(int(os.environ.get("OVERLAY_SEEDS", 25))):
            folder = tmp_path / root / str(seed)
            put(folder, {"a": "first", "old/a": "second", "old/deep/a": "third"})
            (folder / "link").symlink_to("old/a")
            (folder / "dirlink").symlink_to("old/deep")
    (tmp_path / "trial/bin").mkdir(parents=True)
    config = {"folder": str(tmp_path / "trial"), "unprotected": [], "restricted": False}
    before = contents(tmp_path / "protected")

    def transcript(root, variables):
        command = [sys.executable, Path(__file__).with_name("random_operations.py"), tmp_path / root]
        return subprocess.check_output(command, env={**os.environ, **variables}, text=True).splitlines()

    real, protected = transcript("real", {}), transcript("protected", hook_variables({"diversion": config}, {}))
    assert contents(tmp_path / "protected") == before
    assert contents(tmp_path / "real").keys() != before.keys()
    assert len(real) == len(protected)
    for expected, seen in zip(real, protected):
        assert seen == expected


@everywhere
def test_the_standard_librarys_writers_are_diverted(project, kernel):
    put(project, {"train.log": "old\n", "raw": "old", "kept.gz": "old", "job.py": """
        import gzip, io, logging, os, pickle, sqlite3, subprocess, sys, tempfile, zipfile
        logging.basicConfig(filename="train.log", level="INFO", format="%(message)s")
        logging.info("new")
        assert open("train.log").read() == "old\\nnew\\n"
        io.FileIO("raw", "w").write(b"new")
        assert isinstance(open("raw", "rb").raw, io.FileIO) and pickle.loads(pickle.dumps(os.stat)) is os.stat
        gzip.open("kept.gz", "wt").close()
        zipfile.ZipFile("new.zip", "w").close()
        with tempfile.NamedTemporaryFile("w", delete=False) as file:
            file.write("atomic")
        subprocess.run(["cat", file.name], check=True)
        os.replace(file.name, "raw")
        assert open("raw").read() == "atomic"
        os.link("job.py", "twin")
        open("twin", "w").close()
        os.utime("job.py", (0, 0))
        os.chmod("job.py", 0)
        for name, uri in ("runs.db", False), ("file:runs.db?mode=rw", True):
            with sqlite3.connect(name, uri=uri) as database:
                database.execute("insert into runs values (1)")
        assert database.execute("select count(*) from runs").fetchone() == (2,)
        subprocess.run([sys.executable, "-c", "import os; os.remove('train.log')"], check=True)
        assert os.system("rm -f kept.gz") == 0
        assert not os.path.exists("train.log") and not os.path.exists("kept.gz")
        assert os.environ["CPULAUNCH_TRIAL"] == "1"
    """})  # fmt: skip
    database = sqlite3.connect("runs.db")
    database.execute("create table runs (id)")
    database.close()
    before = contents(project)
    result = trial("job.py", kernel=kernel)
    assert (result.status, result.unit) == ("ok", "s"), result.detail
    assert contents(project) == before


@everywhere
def test_a_wrappers_file_commands_are_diverted(project, kernel):
    put(project, {"out/last.pt": "old", "train.log": "old", "best.pt": "old", "config": "config"})
    put(project, {"run.sh": """
        set -eo pipefail
        rm -rf out
        mkdir out
        cp config out/
        mv train.log train.log.1
        cp -f config best.pt
        "$PYTHON" job.py | tee -a train.log.1
        "$PYTHON" -c "assert open('train.log.1').read() == 'oldtrained\\n'"
    """, "job.py": """
        import os
        assert os.listdir("out") == ["config"] and open("best.pt").read() == "config"
        print("trained")
    """})  # fmt: skip
    before = contents(project)
    result = trial("run.sh", values={}, kernel=kernel)
    assert result.status == "ok", result.detail
    assert contents(project) == before


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("python job.py > train.log 2>&1", "run.sh:2 writes to 'train.log'"),
        ('LOG=train.log; python job.py &>>"$LOG"', "run.sh:2 writes to 'train.log'"),
        ('PYTHONPATH=. "$PYTHON" -E job.py', "runs without the hook"),
        ('"$PYTHON" -I job.py >/dev/null', "runs without the hook"),
        ('env -i A=1 "$PYTHON" job.py', "runs without the hook"),
    ],
)
def test_a_wrapper_that_cannot_be_made_safe_is_refused(project, line, complaint):
    put(
        project,
        {"train.log": "old", "run.sh": f"#!/bin/bash\n{line}\n", "job.py": "import time; time.sleep(170)"},
    )
    with pytest.raises(UserError, match=complaint):
        trial("run.sh", values={}, kernel=NONE)
    assert (project / "train.log").read_text() == "old"


def test_what_escapes_is_said_before_and_after(project, capfd):
    put(project, {"run.sh": "echo 1 > new.log\n"})
    trial("run.sh", kernel=NONE)
    notice, warning, afterwards = capfd.readouterr().err.splitlines()
    assert "neither an overlay mount nor Landlock" in notice and "Not caught: a shell" in notice
    assert "run.sh:1: every trial really writes to 'new.log'" in warning
    assert "really changed during the first trial: 'new.log'" in afterwards


@everywhere
def test_writable_folders_are_real(project, kernel):
    script = "import os; os.mkdir('data'); open('data/set', 'w'); open('database', 'w'); open('old/new', 'w')"
    put(project, {"job.py": script, "old/a": ""})
    assert trial("job.py", writable=["data", "old"], kernel=kernel).status == "ok"
    assert set(contents(project)) == {"job.py", "data", "data/set", "old", "old/a", "old/new"}


@everywhere
def test_a_file_moved_out_of_a_writable_folder_is_not_lost(project, kernel, capfd):
    script = "import os; os.rename('data/set', 'set'); assert open('set/a').read() == 'old'"
    put(project, {"data/set/a": "old", "job.py": script})
    before = contents(project)
    assert trial("job.py", writable=["data"], kernel=kernel).status == "ok"
    assert contents(project) == before
    assert ("so Python's are diverted too" in capfd.readouterr().err) == (kernel == OVERLAY)


@everywhere
def test_staged_data_is_found_in_the_temp_dir_and_stays(project, kernel, monkeypatch):
    put(project, {"tmp/set/a": "old", "run.sh": """
        set -e
        grep old "$TMPDIR/set/a"
        rm -r "$TMPDIR/set"
        echo new > "$(mktemp)"
    """})  # fmt: skip
    monkeypatch.setenv("TMPDIR", str(project / "tmp"))
    before = contents(project)
    assert trial("run.sh", kernel=kernel).status == "ok"
    assert contents(project) == before


@pytest.mark.parametrize("kernel", [OVERLAY, LANDLOCK])
def test_a_native_library_saves_and_changes_nothing(project, kernel):
    put(project, {"kept.json": "old", "job.py": """
        import os, tokenizers
        os.mkdir("checkpoint")
        for path in "kept.json", "checkpoint/tokenizer.json":
            tokenizers.Tokenizer(tokenizers.models.BPE()).save(path)
            tokenizers.Tokenizer.from_file(path)
    """})  # fmt: skip
    before = contents(project)
    result = trial("job.py", kernel=kernel)
    assert result.status == "ok", result.traceback
    assert contents(project) == before


def test_landlock_fails_a_write_that_is_not_diverted_and_says_why(project):
    put(project, {"kept": "old", "job.py": "import posix; posix.open('kept', posix.O_WRONLY | posix.O_TRUNC)"})
    result = trial("job.py", kernel=LANDLOCK)
    assert (result.status, (project / "kept").read_text()) == ("crashed", "old")
    assert "Landlock refuses" in result.detail and "--writable" not in result.detail


HOST = """
import ctypes, json, os, sys
from cpulaunch.trials.turns import *
def run():
    protection = choose_protection([], ["deep/mine"], os.environ)
    result = Runner(Method(), protection).alone(Command(("sh", "run.sh"), os.environ), 100)
    return protection.kernel, result.status, result.traceback
if os.geteuid() == 0:
    Runner(Method(), choose_protection([], [], os.environ)).alone(Command(("true",), {}), 100)  # Imports all it needs.
    os.setgroups([]); os.setresgid(54321, 54321, 54321); os.setresuid(54321, 54321, 54321)
    ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # As after an exec: /proc/self is this user's again.
if sys.argv[1] == "forbidden":  # The limits hold below this namespace only.
    user, group = os.geteuid(), os.getegid()
    assert ctypes.CDLL(None).unshare(0x10000000) == 0
    for name, text in [("self/setgroups", "deny"), ("self/uid_map", f"1 {user} 1"), ("self/gid_map", f"1 {group} 1"),
                       ("sys/user/max_user_namespaces", "0"), ("sys/user/max_mnt_namespaces", "0")]:
        with open("/proc/" + name, "w") as file:
            file.write(text)
print(json.dumps(run()))
"""


@pytest.mark.parametrize(("namespaces", "kernel", "worked"), [("allowed", OVERLAY, 7), ("forbidden", LANDLOCK, 0)])
def test_no_program_of_an_unprivileged_user_changes_a_file(namespaces, kernel, worked):
    with tempfile.TemporaryDirectory(suffix=" a,b:c") as name:
        folder = Path(name)
        put(folder, {"log": "old", "last.pt": "old", "out/1/w": "old", "deep/mine/a": "old", "run.sh": """
            for command in 'echo new >> log && grep new log' 'sed -i s/old/new/ last.pt' 'tar cf all.tar log' \\
                '/bin/mv out/1 out/2' '/bin/rm -r out && /bin/mkdir out && test ! -e out/1' 'ln log twin' \\
                'echo new > deep/mine/a'
            do sh -c "$command" >/dev/null 2>&1 && printf worked,
            done
            exit 3
        """})  # fmt: skip
        for path in (folder, *folder.rglob("*")) if os.geteuid() == 0 else ():
            os.chown(path, *(0, 0) if path.name == "deep" else (54321, 54321))
        before = contents(folder)
        seen = json.loads(subprocess.check_output([sys.executable, "-c", HOST, namespaces], cwd=folder))
        assert (seen[0], seen[1], seen[2].count("worked")) == (kernel, "crashed", worked)
        assert contents(folder) == before


def test_a_folder_that_holds_a_mount_point_is_protected_too(project):
    put(project, {"log": "old", "data/a": "", "out/a": "old", "real/a": "", "job.py": """
        import os
        assert os.system("echo new > out/a && echo new > data/b && echo new > real/a") == 0
        assert os.system("echo new > log") != 0
        open("log", "w").close()
    """})  # fmt: skip
    script = 'mount -t tmpfs none data && "$0" -m cpulaunch compare --rounds 1 --results ../r --writable real job.py'
    script += " && ls -A data"
    before = contents(project)
    run = subprocess.run(["unshare", "-Urm", "sh", "-c", script, sys.executable], capture_output=True, text=True)
    assert (run.returncode, "diverted too" in run.stderr, "crashed" in run.stdout) == (0, True, False), run
    assert "b" not in run.stdout.splitlines()
    assert {name for name, state in contents(project).items() if state != before.get(name)} == {"real/a"}


def test_a_killed_trial_leaves_no_semaphores_in_shared_memory(project):
    put(project, {"job.py": """
        import multiprocessing, time
        lock = multiprocessing.get_context("spawn").Lock()
        open("data/name", "w").write(lock._semlock.name)
        while True:
            print("5 it/s")
            time.sleep(0.05)
    """, "data/name": ""})  # fmt: skip
    assert trial("job.py", writable=["data"], measure="metric", metric=r"(\d) it/s").value == 5
    assert not os.path.exists("/dev/shm/sem." + Path("data/name").read_text()[1:])


def test_a_huge_file_is_not_copied(project):
    put(project, {"job.py": "open('big', 'a').write('x'); import os; os.rename('big2', 'b'); open('b', 'r+')"})
    for name in ("big", "big2"):
        with open(name, "w") as file:
            file.truncate(2 << 30)
    assert "--writable" in trial("job.py", kernel=LANDLOCK).detail
    assert os.path.getsize("big") == os.path.getsize("big2") == 2 << 30
