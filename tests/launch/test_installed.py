"""cpulaunch in an environment of its own, as pipx and `uv tool` install it."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile

from cpulaunch._hook.core.library import kernels_file
from cpulaunch.native.build import WIDTHS
from tests.running import REPOSITORY


def test_a_wheel_installed_as_a_tool_runs_the_script_under_the_active_python(launch, tmp_path):
    def run(*words):
        subprocess.run([sys.executable, "-m", *map(str, words)], check=True, capture_output=True)

    run("pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, REPOSITORY)
    tool, active, other = (tmp_path / name for name in ("tool", "active", "other"))
    for folder in (tool, active, other):
        venv.create(folder, symlinks=True)
    run("pip", "--python", tool / "bin/python", "install", "--no-deps", *tmp_path.glob("*.whl"))
    assert [*tool.glob("lib/*/site-packages/cpulaunch.pth")]
    assert [os.access(shim, os.X_OK) for shim in tool.glob("lib/*/site-packages/cpulaunch/_hook/bin/*")] == [True] * 2
    shipped = {path.name for path in tool.glob("lib/*/site-packages/cpulaunch/native/*.so")}
    assert shipped == {*map(kernels_file, WIDTHS), "allocator.so"}
    assert "-py3-none-linux_" in next(tmp_path.glob("*.whl")).name
    (tool / "pipx_metadata.json").write_text("{}")

    script = "import cpulaunch; print(sys.prefix, cpulaunch.should_stop(), cpulaunch.__file__.split('/lib/')[0])"
    options = {"command": [tool / "bin/cpulaunch"], "env": {"PATH": f"{active}/bin:{os.environ['PATH']}"}}
    assert launch("job.py", script=script, **options).succeeds().out == f"{active} False {tool}\n"
    assert launch("--python", other / "bin/python", "job.py", **options).out == f"{other} False {tool}\n"


def test_without_a_compiler_the_wheel_is_plain_python(tmp_path):
    (tmp_path / "uname").symlink_to(shutil.which("uname"))
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, REPOSITORY]
    subprocess.run(command, check=True, capture_output=True, env={**os.environ, "PATH": str(tmp_path), "CC": ""})
    [wheel] = tmp_path.glob("*-py3-none-any.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "cpulaunch/native/vectors.h" in names and not any(name.endswith(".so") for name in names)
