import os
import sys
import textwrap

from cpulaunch.launch.target import resolve_target
from cpulaunch.trials.experiment import Subject
from cpulaunch.trials.measurement import Method


def contents(folder):
    """All that a trial must leave as it is."""
    return {
        str(path.relative_to(folder)): (
            os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes(),
            path.lstat().st_mode,
            path.is_dir() or path.lstat().st_mtime_ns,
        )
        for path in folder.rglob("*")
    }


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def trial(*words, values=None, timeout=180, writable=(), **method):
    """One trial in the working directory; under plain python unless there are settings."""
    environ = {**os.environ, "PYTHON": sys.executable}
    method = Method(**{"seconds": 0.2, **method})
    subject = Subject(resolve_target(words, environ), {"python": sys.executable}, method, environ, writable)
    subject.announce()
    return subject.measure(values, timeout)
