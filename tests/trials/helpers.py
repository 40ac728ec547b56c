import dataclasses
import os
import sys
import textwrap

from cpulaunch.launch.target import resolve_target
from cpulaunch.trials import sandbox
from cpulaunch.trials.experiment import Experiment
from cpulaunch.trials.measurement import Method
from cpulaunch.trials.protection import MOUNTS, Protection

OVERLAY, READ_ONLY = "overlay", "read-only"

# Starting torch takes seconds, so scripts that test the runner alone tell the hook of their steps themselves.
STEPPING = """\
import os, signal, sys, time
import _cpulaunch_hook.core.steps
def step(work=20_000):
    sum(range(work))
    for callback in _cpulaunch_hook.core.steps._steps.callbacks:
        callback(None)
"""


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


class WithoutOverlays(Protection):
    """As before Linux 5.11, where a user may have a namespace but no overlay mount."""

    def confine(self, folder):
        sandbox.OVERLAY_TYPES.clear()  # In the trial's own process.
        return super().confine(folder)


def experiment(*words, writable=(), kernel=OVERLAY, **method):
    environ = {**os.environ, "PYTHON": sys.executable}
    method = Method(**{"seconds": 0.2, **method})
    made = Experiment(resolve_target(words, environ), {"python": sys.executable}, method, environ, writable)
    found = made.runner.protection
    assert found.kernel == MOUNTS, "these tests need mount or user namespaces, and Landlock"
    if kernel == READ_ONLY:
        made.runner.protection = WithoutOverlays(**{**vars(found), "diverts": True, "overlaid": ()})
    elif kernel != OVERLAY:
        made.runner.protection = dataclasses.replace(found, kernel=kernel, diverts=True, overlaid=())
    made.announce()
    return made


def trial(*words, values=None, timeout=180, **options):
    """One trial in the working directory; under plain python unless there are settings."""
    ((_, result),) = experiment(*words, **options).measure({"only": values}, timeout)
    return result
