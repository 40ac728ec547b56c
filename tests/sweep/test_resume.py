"""What a sweep makes of the record, the code and the paths that it finds."""

import os
import re
import shutil
from pathlib import Path

import pytest

from cpulaunch.errors import UserError
from cpulaunch.launch.target import resolve_target
from cpulaunch.sweep.logs import last_metric
from cpulaunch.sweep.record import Record
from cpulaunch.sweep.resume import KEEP, RERUN, resumed
from cpulaunch.sweep.spec import Sweep
from cpulaunch.sweep.template import Template
from cpulaunch.sweep.versions import Code

PROJECT = {
    "train.py": "import os, model as m\nif 1: from pkg.data import (\n  load,\n)\n",
    "model.py": "size = 1",
    "pkg/__init__.py": "",
    "pkg/__main__.py": "from .data import *",
    "pkg/data.py": "from . import layers",
    "pkg/layers.py": "depth = 1",
    "tools/go.sh": 'python "$HERE/step.py" "$@"; python -m pkg',
    "tools/step.py": "import sibling",
    "tools/sibling.py": "step = 1",
    "my conf/a.yaml": "lr: 1",
    "book.ipynb": '{"source": ["x = 1\\n", "import model\\n"]}',
    "plot.py": "import model",
    "scores.json": "[]",
}
PACKAGE = {"pkg/__init__.py", "pkg/data.py", "pkg/layers.py"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name, text in PROJECT.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text)
    monkeypatch.chdir(tmp_path / "project")


def resume(*args, on_change=None, folder="s", status=None, **options):
    """With a status, the runs that are left end so."""
    target, record = resolve_target(["train.py", *args], {}), Record(folder)
    sweep = Sweep(Template(args), {1: {"x": "a"}}, folder, os.urandom(4).hex(), **options)
    sweep = resumed(sweep, record, target, {}, on_change, write=True)
    for run in sweep.to_do if status else ():
        version = Code(target, {}).version(sweep.inputs(run))
        record.update_all([{"code": version.id, "files": version.files}])
        record.update(run, status=status, code=version.id, place=record.place())
    return sweep.to_do


@pytest.mark.parametrize(
    ("words", "files"),
    [
        (["train.py", "--out", "scores.json"], {"train.py", "model.py", *PACKAGE}),
        (["-m", "pkg"], {"pkg/__main__.py", *PACKAGE}),
        (["sh", "-c", "python plot.py>log"], {"plot.py", "model.py"}),
        (["model.py", "--config=my conf/a.yaml"], {"model.py", "my conf/a.yaml"}),
        (["book.ipynb"], {"book.ipynb", "model.py"}),
        (["tools/go.sh"], {"tools/go.sh", "tools/step.py", "tools/sibling.py", "pkg/__main__.py", *PACKAGE}),
    ],
)
def test_the_code_is_what_the_command_names_and_what_that_imports(words, files):
    target = resolve_target(words, os.environ)
    assert set(Code(target, {}).version(Template(target.args)).files) == files


def test_results_are_kept_until_the_next_edit_and_failures_need_no_choice():
    resume(status="failed")
    Path("model.py").write_text("fixed = True")
    assert resume(status="ok") == [1]
    Path("plot.py").write_text("unrelated = True")
    assert resume() == resume(on_change=RERUN) == []
    for edit in ("depth = 22", "depth = 333"):
        Path("pkg/layers.py").write_text(edit)
        with pytest.raises(UserError, match=r"'pkg/layers\.py' has changed since 1 result in s"):
            resume()
        assert resume(on_change=KEEP) == resume() == []
    assert resume(on_change=RERUN) == resume() == [2]


def test_a_project_may_move_but_another_folder_does_not_get_its_results():
    resume(status="ok")
    shutil.copytree(".", "../copy")
    os.chdir("../copy")
    assert resume() == []
    with pytest.raises(UserError, match="working directory has changed"):
        resume(folder="../project/s")


def test_the_results_of_a_record_without_versions_count_and_can_be_run_again(capfd):
    resume()
    Record("s").update(1, status="ok", started=1.0)
    assert resume() == [] and "'train.py' is newer than 1 result" in capfd.readouterr().err
    assert resume(on_change=RERUN) == [2]


@pytest.mark.parametrize(
    ("word", "existing"),
    [
        ("runs/{run}", "runs/1/model"),
        ("--out=my runs/{x}-{RUN}/last.pt", "my runs/a-1/best.pt"),
        ("python t.py --out runs/{run}; true", "runs/1/model"),
        ("runs/{run}", "runs/1.ckpt.gz"),
        ("model{run}.pt", "model1.pt"),
    ],
)
def test_a_new_run_is_refused_a_path_that_is_in_use(word, existing):
    Path(existing).parent.mkdir(parents=True, exist_ok=True)
    assert resume(word, folder="first", status="stopped") == [1]
    Path(existing).touch()
    assert resume(word, folder="first") == resume(word, reuses_paths=True) == [1]
    with pytest.raises(UserError, match=r"is in use.*\{run_dir\}"):
        resume(word)


@pytest.mark.parametrize("filler", [0, 65_530, 65_536, 300_000])
def test_the_last_match_is_found_anywhere_in_the_last_attempt(filler):
    Path("log").write_bytes(b"acc 1\nacc 2 acc \x1b[1m12.5\x1b[0m%\n" + b"\xff" * filler)
    assert [last_metric("log", re.compile(r"acc (\S+)"), first).value for first in (0, 6, 14)] == [12.5, 12.5, None]


@pytest.mark.parametrize(("text", "value"), [("1,250.5", None), ("-2.5e-05", None), ("0.5,100", 0.5), ("3,1000", 3)])
def test_a_part_of_a_number_is_no_metric(text, value):
    Path("log").write_text(f"acc {text}")
    assert last_metric("log", re.compile(r"acc ([-\d.]+)")).value == value
