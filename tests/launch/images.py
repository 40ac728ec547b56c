"""Builds an Apptainer sandbox that has a shell, Python and torch, and neither cpulaunch nor the host's /usr."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.machines import write

SITE = Path(sysconfig.get_path("purelib"))
# Copying these two into the image would take a gigabyte.
BINDS = f"{sys.base_prefix}:/opt/python:ro,{SITE}:/opt/site:ro"


def build_sandbox(folder, apptainer):
    root, python = folder / "root", Path(sys.executable).resolve()
    extensions = Path(sysconfig.get_config_var("DESTSHARED")).glob("*.so")
    programs = [shutil.which(name) for name in ("sh", "env")]
    listed = subprocess.run(
        ["ldd", python, *programs, *extensions, *SITE.glob("torch/lib/libtorch_cpu.so")], capture_output=True, text=True
    )
    for library in set(re.findall(r"\s(/(?:usr/)?lib\S+) \(0x", listed.stdout)):
        (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / library[1:])
    for name in ("bin", "opt/python", "opt/site"):
        (root / name).mkdir(parents=True)
    for program in programs:
        shutil.copy(program, root / "bin")
    for name in ("python", "python3"):
        (root / "bin" / name).symlink_to(Path("/opt/python", python.relative_to(Path(sys.base_prefix).resolve())))
    environment = "export PYTHONPATH=/opt/site LD_LIBRARY_PATH=/opt/python/lib\n"
    write(root, {".singularity.d/env/90-environment.sh": environment, "etc/passwd": "", "etc/group": ""})
    write(folder, {"image.def": f'Bootstrap: localimage\nFrom: {root}\n%runscript\nexec python "$@"\n'})
    subprocess.run([apptainer, "-s", "build", "--sandbox", folder / "image", folder / "image.def"], check=True)
    return folder / "image"
