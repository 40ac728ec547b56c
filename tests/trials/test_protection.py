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
from cpulaunch.trials import sandbox
from cpulaunch.trials.measurement import Method
from cpulaunch.trials.protection import LANDLOCK, MOUNTS, NONE, choose_protection
from cpulaunch.trials.trial import Command
from cpulaunch.trials.turns import Runner
from tests.trials.helpers import OVERLAY, READ_ONLY, contents, put, trial

everywhere = pytest.mark.parametrize("kernel", [OVERLAY, READ_ONLY, LANDLOCK, NONE])


def test_random_operations_look_real_and_change_nothing(tmp_path):
    for root in ("real", "protected"):
        for seed in range(int(os.environ.get("OVERLAY_SEEDS", 25))):
            folder = tmp_path / root / str(seed)
            put(folder, {"a": "first", "old/a": "second", "old/deep/a": "third"})
            (folder / "link").symlink_to("old/a")
            (folder / "dirlink").symlink_to("old/deep")
    (tmp_path / "trial").mkdir()
    config = {"folder": str(tmp_path / "trial"), "unprotected": [], "overlaid": [], "mounted": False}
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
        assert not os.path.exists("train.log") and os.access(".", os.W_OK)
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
def test_a_wrapper_makes_its_folder_and_keeps_its_log(project, kernel):
    put(project, {"train.log": "old", "job.py": "open('out/1/last.pt', 'w')", "run.sh": """
        set -eo pipefail
        mkdir -p -m 700 out/1
        "$PYTHON" job.py | tee -a train.log out/1/log
    """})  # fmt: skip
    before = contents(project)
    result = trial("run.sh", values={}, kernel=kernel)
    assert result.status == "ok", result.detail
    assert contents(project) == before


def test_without_an_overlay_a_wrapper_works_on_a_copy_of_the_small_files(project):
    put(project, {"logs/train.log": "old", "out/a": "old", "config": "config", "big": "x" * (5 << 20), "run.sh": """
        set -e
        rm -r out
        mkdir out
        cp config out/
        "$PYTHON" job.py > logs/train.log
        grep trained logs/train.log
        for path in big crowded/1 .git/HEAD; do test -s $path; if (: > $path) 2>&-; then exit 1; fi; done
    """, "job.py": """
        import os
        assert os.listdir("out") == ["config"]
        os.mkdir("out/1")
        assert os.system("echo native > out/1/w") == 0 and os.listdir("out/1") == ["w"]
        open("big", "w").close()
        print("trained")
    """, ".git/HEAD": "old", **{f"crowded/{number}": "old" for number in range(201)}})  # fmt: skip
    before = contents(project)
    result = trial("run.sh", kernel=READ_ONLY)
    assert result.status == "ok", result.detail
    assert contents(project) == before


ATTACH = """import sqlite3; sqlite3.connect(":memory:").executescript("attach '../runs.db' as r; drop table r.runs")"""


@pytest.mark.parametrize("kernel", [READ_ONLY, LANDLOCK])
@pytest.mark.parametrize("line", ["echo new > ../kept; true", "rm ../kept", '"$PYTHON" attach.py'])
def test_a_write_that_is_not_diverted_fails_and_says_why(project, kernel, line):
    put(project, {"../kept": "old", "run.sh": line, "attach.py": ATTACH})
    sqlite3.connect("../runs.db").execute("create table runs (id)").connection.close()
    before = contents(project.parent)
    result = trial("run.sh", kernel=kernel)
    assert (result.status, contents(project.parent)) == ("crashed", before)
    assert "skip it where CPULAUNCH_TRIAL is set" in result.detail


def test_where_the_kernel_protects_nothing_trials_need_a_flag(project, monkeypatch):
    monkeypatch.setattr(sandbox, "_call", lambda *_: os.close(-1))
    with pytest.raises(UserError, match="accept that with --allow-unprotected"):
        choose_protection([], [], os.environ)
    assert "Not caught: ALL OTHER WRITES" in choose_protection([], [], os.environ, accepts_risk=True).notice


@pytest.mark.parametrize("kernel", [OVERLAY, READ_ONLY])
def test_a_cache_is_real_only_if_it_is_nothing_else(tmp_path, monkeypatch, kernel):
    real = ["hf/hub/a", "xdg/cpulaunch/a"]
    kept = ["cache/project/a", "scratch/runs/a", "scratch/datasets/a", "inductor/out/a"]
    put(tmp_path, dict.fromkeys([*real, *kept], "old"))
    script = "".join(f"open({str(tmp_path / name)!r}, 'w')\n" for name in (*real, *kept))
    script += "import os; assert os.system('touch $TORCH_EXTENSIONS_DIR/built') == 0"
    put(tmp_path, {"cache/project/job.py": script})
    monkeypatch.chdir(tmp_path / "cache/project")
    folders = {"XDG_CACHE_HOME": "xdg", "HF_HUB_CACHE": "hf/hub", "HF_DATASETS_CACHE": "cache", "HF_HOME": "scratch"}
    for name, folder in {**folders, "TORCH_EXTENSIONS_DIR": "scratch", "TORCHINDUCTOR_CACHE_DIR": "inductor"}.items():
        monkeypatch.setenv(name, str(tmp_path / folder))
    result = trial("job.py", f"--out={tmp_path}/inductor/out/new", kernel=kernel)
    assert result.status == "ok", result.detail
    assert [name for name in (*real, *kept) if not (tmp_path / name).read_text()] == real


@pytest.mark.parametrize("kernel", [OVERLAY, READ_ONLY, LANDLOCK])
def test_data_in_shared_memory_is_read_and_stays(project, kernel, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name, tempfile.NamedTemporaryFile(dir="/dev/shm") as top:
        put(Path(name), {"a": "old", top.name: "old"})
        put(project, {"job.py": f"""
            import multiprocessing, os
            for path in "{name}/a", "{top.name}":
                assert open(path).read() == "old"
                os.system(f"exec 2>&-; echo shell > {{path}}; rm {{path}}")
                open(path, "w").write("python")
            multiprocessing.Lock()
        """})  # fmt: skip
        if kernel == LANDLOCK:
            monkeypatch.setattr(sandbox, "mount_over", lambda *_: os.close(-1))
            protection = choose_protection([], [], os.environ)
            command = Command((sys.executable, "job.py"), os.environ)
            assert "--allow-unprotected opens it" in Runner(Method(), protection).alone(command, 100).detail
        else:
            result = trial("job.py", kernel=kernel)
            assert result.status == "ok", result.traceback
        assert Path(name, "a").read_text() == Path(top.name).read_text() == "old"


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


@pytest.mark.parametrize("kernel", [OVERLAY, READ_ONLY])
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


@pytest.mark.parametrize(("namespaces", "kernel", "worked"), [("allowed", MOUNTS, 7), ("forbidden", LANDLOCK, 0)])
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
        assert os.system("echo new > log") == 0
        open("log", "w").close()
    """})  # fmt: skip
    script = 'mount -t tmpfs none data && "$0" -m cpulaunch compare --rounds 1 --results ../r --writable real job.py'
    script += " && ls -A data"
    before = contents(project)
    run = subprocess.run(["unshare", "-Urm", "sh", "-c", script, sys.executable], capture_output=True, text=True)
    assert (run.returncode, "read-only to them" in run.stderr, "crashed" in run.stdout) == (0, True, False), run
    assert "b" not in run.stdout.splitlines()
    assert {name for name, state in contents(project).items() if state != before.get(name)} == {"real/a"}


@pytest.mark.parametrize("temp", ["/tmp", "/mnt", "/dev/shm"])
def test_no_layer_of_an_overlay_lies_on_a_file_system_that_is_not_listed(project, temp):
    """ramfs stands for GPFS: the kernel would take it as a layer."""
    put(project, {"job.py": """
        import os, shutil, tempfile
        mounts = [line.split() for line in open("/proc/mounts")]
        kinds = [(row[2], row[3][:2]) for row in mounts if row[1] == "/mnt"]
        assert ("ramfs", "ro") in kinds and "overlay" not in dict(kinds[kinds.index(("ramfs", "ro")) :])
        assert "ramfs" not in os.popen("stat -fc %T $(echo $CPULAUNCH_HOOK_TRIAL | cut -d'\\"' -f4)").read()
        assert os.system("echo shell > last.pt") == 0
        with tempfile.TemporaryDirectory() as folder:
            assert os.system(f"echo new > {folder}/made") == 0
            shutil.move(f"{folder}/made", "last.pt")
        assert open("last.pt").read() == "new\\n"
    """})  # fmt: skip
    script = f"mount -t ramfs none /mnt && cp job.py /mnt && cd /mnt && echo old > last.pt && export TMPDIR={temp}"
    script += ' && "$0" -m cpulaunch compare --rounds 1 --results "$1" job.py && cat last.pt && ls -A'
    command = ["unshare", "-Urm", "sh", "-c", script, sys.executable, project / "results"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stdout.split()[-3:]) == (0, ["old", "job.py", "last.pt"]), run
    assert "this folder is read-only to them" in run.stderr and "crashed" not in run.stdout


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
