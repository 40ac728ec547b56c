"""Notebooks as scripts, and in a real kernel."""

import json
import sys

import nbformat
import pytest

from tests.running import CPUS


def notebook(path, *cells):
    path.parent.mkdir(exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells]), path)


def test_a_notebook_runs_in_its_folder_up_to_its_first_error(launch, tmp_path):
    cells = ["import os, sys\n%env A=7", "print(os.environ['OMP_NUM_THREADS'], sys.argv[1:], os.listdir())"]
    notebook(tmp_path / "books/train.ipynb", *cells, "assert sys.argv[2] == '1'", "!echo end $A", "sys.exit(3)")
    good, bad = (launch("--threads", "1", "books/train.ipynb", "--lr", lr) for lr in "12")
    assert good.status == 3 and good.out.splitlines()[1:3] == ["1 ['--lr', '1'] ['train.ipynb']", "end 7"]
    assert bad.status == 1 and "AssertionError" in bad.out and "end 7" not in bad.out


@pytest.mark.parametrize(("missing", "cause"), [(True, "pip install ipython nbformat"), (False, "no valid notebook")])
def test_a_notebook_that_cannot_run_gets_one_line(launch, tmp_path, missing, cause):
    (tmp_path / "train.ipynb").write_text("{}")
    if missing:
        (tmp_path / "IPython.py").write_text("raise ImportError")
    run = launch("-q", "train.ipynb")
    assert (run.status, run.err.count("\n")) == (1, 1) and cause in run.err


def test_an_installed_kernel_starts_with_its_flags(launch, tmp_path):
    env = {"JUPYTER_DATA_DIR": str(tmp_path / "jupyter"), "IPYTHONDIR": str(tmp_path / "ipython")}
    for value in ("old", "two words"):
        launch("kernel", "--cpus", CPUS[-1], "--env", f"X={value}", env=env).succeeds()
    notebook(tmp_path / "a.ipynb", "import os; print(os.sched_getaffinity(0), os.environ['X'])")
    words = ["--execute", "--to=notebook", "--stdout", f"--ExecutePreprocessor.kernel_name=cpulaunch-cpus-{CPUS[-1]}"]
    run = launch(*words, "a.ipynb", env=env, command=[sys.executable, "-m", "nbconvert"])
    assert run.json()["cells"][0]["outputs"][-1]["text"] == [f"{{{CPUS[-1]}}} two words\n"]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--name=Mine", "did not install"),
        ("--name=../x", "cannot be"),
        ("--ddp", "one process"),
        ("--python=false", "pip"),
    ],
)
def test_a_kernel_is_refused_in_one_line(launch, tmp_path, flag, cause):
    mine = tmp_path / "share/jupyter/kernels/mine/kernel.json"
    mine.parent.mkdir(parents=True)
    mine.write_text('{"argv": ["cpulaunch"]}')
    run = launch("kernel", "--prefix", ".", flag)
    assert (run.status, run.err.count("\n")) == (2, 1) and cause in run.err
    assert json.loads(mine.read_text()) == {"argv": ["cpulaunch"]}
