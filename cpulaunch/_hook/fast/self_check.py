"""Holds each family against torch's own operators, the first time that this torch, processor and cpulaunch meet.

The checks run in another Python, each in a fork of it, so that a crash or a hang costs only that family.
"""

from __future__ import annotations

import json
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from itertools import chain
from typing import Any, NoReturn

import torch

from .. import FEATURE_PREFIX
from ..core.library import FOLDER
from ..core.notices import first_line
from . import cache, native
from .families import FAMILIES

GATES = "gates"  # checked first, like a family. Without them, the calls that are left to torch cost more.
TOLERANCE = 1e-6  # of a result's norm, beside four times torch's own error
_SECONDS, _MOST_FORKS = 120, 4
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT, signal.SIGFPE)
_PASSING = "it was interrupted"  # says nothing of the family, and so is not kept
_HANDED_DOWN = "CPULAUNCH_CHECKED"  # for the job's other Pythons, where the cache cannot be written
_JOBS_OWN = (FEATURE_PREFIX, "OMP_", "GOMP_", "KMP_", "MKL_NUM_THREADS")


def verdicts(families: list[str], *, afresh: bool = False) -> dict[str, str]:
    """For the gates and each family, why it failed, or "" if it passed."""
    path, wanted = cache.path("check"), [GATES, *families]
    known: dict[str, Any] = (
        {} if afresh else cache.read(path) | json.loads(os.environ.get(_HANDED_DOWN, "{}")).get(path.name, {})
    )
    if missing := [name for name in families if not isinstance(known.get(name), str)]:
        known |= _run_checks(missing)
        if not cache.write(path, {name: reason for name, reason in known.items() if _PASSING not in reason}):
            os.environ[_HANDED_DOWN] = json.dumps({path.name: known})
    return {name: known.get(name, "") for name in wanted}


def _run_checks(families: list[str]) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_JOBS_OWN)}
    paths = [os.path.join(os.path.dirname(FOLDER), "_hook", "boot"), *map(os.path.abspath, filter(None, sys.path))]
    environment.update(PYTHONPATH=os.pathsep.join(paths), OMP_NUM_THREADS="2", OMP_WAIT_POLICY="passive")
    found, command = {}, [sys.executable, "-m", "_cpulaunch_hook.fast.self_check", *families]
    try:
        # In a session of its own, since a scheduler's or a terminal's signals are for the script.
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "cwd": "/", "start_new_session": True}
        done = subprocess.run(command, capture_output=True, errors="replace", env=environment, **options)
        found = dict(line.split("\t")[1:3] for line in done.stdout.splitlines() if line.startswith("verdict\t"))
        cause = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
    except OSError as error:
        cause = first_line(error)
    return {name: found.get(name, f"{_PASSING}: {cause}") for name in (GATES, *families)}


def main(families: list[str]) -> None:
    native.load()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    [(_, failure)] = verdicts = list(_in_forks([GATES], True))
    for name, reason in chain(verdicts, _in_forks(families, gated=not failure)):
        print("verdict", name, " ".join(reason.split()), sep="\t", flush=True)


def _in_forks(names: list[str], gated: bool) -> Iterator[tuple[str, str]]:
    waiting = list(names)  # taken from the end, where the slow optimizers are
    running: dict[int, tuple[str, int]] = {}
    while waiting or running:
        while waiting and len(running) < min(_MOST_FORKS, len(os.sched_getaffinity(0))):
            name, (reader, writer) = waiting.pop(), os.pipe()
            running[os.fork() or _check_and_exit(name, gated, writer)] = name, reader
            os.close(writer)
        child, status = os.wait()
        name, reader = running.pop(child)
        with open(reader) as pipe:
            reason, status = pipe.read(), os.waitstatus_to_exitcode(status)
        if status < 0:
            reason = f"{'it crashed' if -status in _CRASHES else _PASSING}: {signal.Signals(-status).name}"
        yield name, f"it ended with status {status}" if status > 0 else reason


def _check_and_exit(name: str, gated: bool, writer: int) -> NoReturn:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.alarm(_SECONDS)
    try:
        _check_gates() if name == GATES else _check_family(name, gated)
    except BaseException as error:
        lacks_memory = isinstance(error, MemoryError) or "allocate memory" in str(error)
        os.write(writer, (f"{_PASSING}: " * lacks_memory + first_line(error)).encode())
    os._exit(0)


class Mismatch(Exception):
    pass


def _check_gates() -> None:
    from ..core.patching import override_operator
    from .gates import Gate

    def python_kernel(x: Any) -> Any:
        return gate.call_original(x) + 1

    gate = Gate(
        torch.ops.aten.sinc.default, "CPU", "CPU", lambda: override_operator("fast", "aten::sinc", "CPU", python_kernel)
    )
    gate.let_through(0, {torch.float32: (3, 0)}, only_strided=True, unusual_keys=0)
    with suppress(RuntimeError):  # an error of torch's must find its way through
        torch.zeros(1).to(torch.float8_e5m2).sinc()
    calls = [torch.zeros(6)[::2], torch.zeros(4)[::2], torch.zeros(5), torch.zeros(8).double()[::2]]
    if [float(x.sinc()[0]) for x in calls] != [2, 1, 1, 1]:
        raise Mismatch("they let the wrong calls through")


def _check_family(name: str, gated: bool) -> None:
    from . import operators, timing

    operators.flags.update(switch for switches in FAMILIES.values() for switch in switches)
    operators.gated, timing.enabled = gated, False
    torch.manual_seed(0)
    family = import_module(f".{name}", __package__)
    samples = family.samples()  # none, where a family has nothing to do on this processor
    references = [(results(function, xs, torch.float64), results(function, xs)) for function, xs in samples]
    family.install()
    for index, (sample, (exact, torchs)) in enumerate(zip(samples, references)):
        before = operators.ran[name]
        compare(results(*sample), torchs, exact, getattr(family, "TOLERANCE", TOLERANCE))
        if operators.ran[name] == before:
            raise Mismatch(f"sample {index} did not reach it")


def listed(result: Any) -> list[Any]:
    return [result] if isinstance(result, torch.Tensor) else [leaf for part in result for leaf in listed(part)]


def leaves(inputs: Any, dtype: Any = None) -> list[Any]:
    """Copies, which require a gradient if they can."""
    floats = [torch.is_tensor(x) and x.is_floating_point() for x in inputs]
    return [x.detach().to(dtype, copy=True).requires_grad_() if is_float else x for x, is_float in zip(inputs, floats)]


def noise_like(tensors: Any) -> list[Any]:
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(x.shape, generator=generator).to(x.dtype) for x in tensors]


def results(function: Any, inputs: Any, dtype: Any = None) -> dict[str, Any]:
    """A function's outputs and gradients, each by a name."""
    inputs = leaves(inputs, dtype)
    torch.manual_seed(0)
    outputs = listed(function(*inputs))
    found = {f"output {index}": x.detach() for index, x in enumerate(outputs)}
    if roots := [x for x in outputs if x.requires_grad]:
        sources = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
        # Through one number, since torch imports SymPy to check the shapes of given gradients.
        total = sum((x * weight).sum() for x, weight in zip(roots, noise_like(roots)))
        gradients = torch.autograd.grad(total, sources, allow_unused=True)
        found |= {f"gradient {index}": x for index, x in enumerate(gradients) if x is not None}
    return found


def layout(x: Any) -> tuple[Any, ...]:
    return x.dtype, x.shape, [stride for size, stride in zip(x.shape, x.stride()) if size > 1 and x.numel()]


def compare(ours: dict[str, Any], torchs: dict[str, Any], exact: dict[str, Any], tolerance: float) -> None:
    """Raises a Mismatch unless ours have torch's layouts and NaNs, and are about as near to the exact results."""
    if ours.keys() != torchs.keys():
        raise Mismatch(f"it gives {', '.join(ours)}, and torch {', '.join(torchs)}")
    for name, value in torchs.items():
        # Whatever a script can do with a gradient in torch's layout, it can do with a contiguous one.
        any_layout = "output" not in name and (ours[name].is_contiguous() or not name.startswith("gradient"))
        if not any_layout and layout(ours[name]) != layout(value):
            raise Mismatch(f"{name} has the layout {layout(ours[name])}, and torch's {layout(value)}")
        got, wanted = ours[name], exact[name]
        if not (value.sum() + wanted.sum()).isfinite():
            finite = value.isfinite() & wanted.isfinite()
            if not torch.allclose(got[~finite], value[~finite], equal_nan=True):
                raise Mismatch(f"{name} lacks torch's NaNs or infinities")
            got, value, wanted = got[finite], value[finite], wanted[finite]
        wanted = wanted.double()
        error, torchs_error = (float((x.double() - wanted).norm()) for x in (got, value))
        if not error <= 4 * torchs_error + tolerance * (norm := float(wanted.norm())):
            error, torchs_error = error / (norm or 1), torchs_error / (norm or 1)
            raise Mismatch(f"{name} is off by {error:.1e} of its norm, and torch's by {torchs_error:.1e}")


if __name__ == "__main__":
    main(sys.argv[1:])
