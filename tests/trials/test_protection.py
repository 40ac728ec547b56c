"""A trial must not change a file, and its script must not be able to tell."""

import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from cpulaunch.errors import UserError
from cpulaunch.launch.hooks import hook_variables
from tests.trials.helpers import contents, put, trial


def test_random_operations_look_real_and_change_nothing(tmp_path):
    for root in ("real", "protected"):
        for seed in range(int(os.environ.get("OVERLAY_SEEDS", 25))):
            folder = tmp_path / root / str(seed)
            put(folder, {"a": "first", "old/a": "second", "old/deep/a": "third"})
            (folder / "link").symlink_to("old/a")
            (folder / "dirlink").symlink_to("old/deep")
    (tmp_path / "trial").mkdir()
    config = {"folder": str(tmp_path / "trial"), "unprotected": [], "measure": "wall", "runner": os.getpid()}
    before = contents(tmp_path / "protected")

    def transcript(root, variables):
        command = [sys.executable, Path(__file__).with_name("random_operations.py"), tmp_path / root]
        return subprocess.check_output(command, env={**os.environ, **variables}, text=True).splitlines()

    real, protected = transcript("real", {}), transcript("protected", hook_variables({"trial": config}, {}))
    assert contents(tmp_path / "protected") == before
    assert contents(tmp_path / "real").keys() != before.keys()
    assert len(real) == len(protected)
    for expected, seen in zip(real, protected):
        assert seen == expected


def test_the_standard_librarys_writers_are_diverted(project):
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
    result = trial("job.py")
    assert (result.status, result.unit) == ("ok", "s"), result.detail
    assert contents(project) == before


def test_a_wrappers_file_commands_are_diverted(project):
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
    result = trial("run.sh", values={})
    assert result.status == "ok", result.detail
    assert contents(project) == before


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("python job.py > train.log 2>&1", "run.sh:2 writes to 'train.log'"),
        ('LOG=train.log; python job.py &>>"$LOG"', "run.sh:2 writes to 'train.log'"),
        ("PYTHONPATH=. python job.py", "run.sh:2 replaces PYTHONPATH"),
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
        trial("run.sh", values={})
    assert (project / "train.log").read_text() == "old"


def test_what_escapes_is_said_before_and_after(project, capfd):
    put(project, {"run.sh": "echo 1 > new.log\n"})
    trial("run.sh")
    notice, warning, afterwards = capfd.readouterr().err.splitlines()
    assert "Not caught" in notice
    assert "run.sh:1: every trial really writes to 'new.log'" in warning
    assert "really changed during the first trial: 'new.log'" in afterwards


def test_writable_folders_are_real(project):
    put(project, {"job.py": "import os; os.mkdir('data'); open('data/set', 'w'); open('database', 'w')"})
    assert trial("job.py", writable=["data"]).status == "ok"
    assert set(contents(project)) == {"job.py", "data", "data/set"}


def test_a_file_moved_out_of_a_writable_folder_is_not_lost(project):
    script = "import os; os.rename('data/set', 'set'); assert open('set/a').read() == 'old'"
    put(project, {"data/set/a": "old", "job.py": script})
    before = contents(project)
    assert trial("job.py", writable=["data"]).status == "ok"
    assert contents(project) == before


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
    assert "--writable" in trial("job.py").detail
    assert os.path.getsize("big") == os.path.getsize("big2") == 2 << 30
