"""Checks of what is installed and set: torch's build, OpenMP runtimes, variables, allocators, numactl."""

from __future__ import annotations

import difflib
import glob
import os
from collections.abc import Iterable, Mapping
from typing import Any

from cpulaunch.doctor.check import INFO, OK, WARN, Check
from cpulaunch.launch.job import Job
from cpulaunch.model import Note, Runtime, Situation
from cpulaunch.planner.install_hints import install_hint
from cpulaunch.planner.openmp import NAMES
from cpulaunch.planner.variables import BINDING_VARIABLES, SPIN_VARIABLES, THREAD_VARIABLES, users_threads
from cpulaunch.probe.runtime import openmp_family

_ALLOCATORS = ("jemalloc", "tcmalloc", "mimalloc")
_VARIABLE_NOTES = ("conflict", "inert", "cut", "oversubscribed")
_SPELLINGS = (*THREAD_VARIABLES, *BINDING_VARIABLES, *SPIN_VARIABLES, "OPENBLAS_NUM_THREADS")
_LOOK_ALIKES = {"OMP_NUM_TEAMS", "KMP_NUM_THREADS", "MKL_DOMAIN_NUM_THREADS", "OPENBLAS_DEFAULT_NUM_THREADS"}
_ISA_LIMITS = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")


def torch_build(seen: Mapping[str, Any], situation: Situation, notes: Iterable[Note] = ()) -> Check:
    libraries = [name for name in ("OpenMP", "MKL", "oneDNN") if seen["built_with"][name]]
    text = f"{seen['torch']} with {', '.join(libraries) or 'no math library'}"
    text += f", {seen['capability']} kernels" if seen["capability"] else ""
    has_avx = situation.machine.isa & {"avx2", "avx512"}
    missing = [name for name in ("OpenMP", "oneDNN") if name not in libraries]
    if missing and situation.machine.system == "linux":
        return Check(
            "torch",
            WARN,
            f"{text}; built without {' and '.join(missing)}",
            "install a wheel from pytorch.org",
        )
    if has_avx and seen["capability"] in ("DEFAULT", "NO AVX"):
        fix = "unset ATEN_CPU_CAPABILITY, or install a wheel from pytorch.org"
        return Check("torch", WARN, f"{text}, though the CPU has {max(has_avx)}", fix)
    if "MKL" in libraries and any(note.code == "slow-mkl" for note in notes):
        return Check("torch", INFO, f"{text}; MKL uses slower kernels on AMD processors", "--fast-mkl, or --fast")
    return Check("torch", OK, text)


def openmp(seen: Mapping[str, Any], job: Job) -> Check:
    loaded = sorted(path for path in seen["libraries"] if openmp_family(path))
    if not loaded:
        return Check("openmp", INFO, "no OpenMP runtime is among the loaded libraries")
    families = {openmp_family(path) or "" for path in loaded}
    text = ", ".join(f"{NAMES[openmp_family(path) or '']} ({os.path.basename(path)})" for path in loaded)
    planned = job.plan.openmp
    if planned not in families:
        text = f"{text} loads, but the plan's variables are for {NAMES[planned]}"
        return Check("openmp", WARN, text, f"--omp {min(families)}")
    # A preloaded runtime takes over the calls meant for torch's own, which still loads.
    if len(loaded) > 1 + (planned != job.situation.runtime.openmp):
        fix = "install numpy and torch from one source (pip or conda), or use --affinity none"
        return Check("openmp", WARN, f"several runtimes load, each with a thread pool of its own: {text}", fix)
    if others := _bundled_runtimes(job.situation.runtime):
        return Check("openmp", INFO, f"{text}; {', '.join(others)} would load another", "check a real run with --watch")
    return Check("openmp", OK, text)


def _bundled_runtimes(runtime: Runtime) -> list[str]:
    """Wheels other than torch that bring an OpenMP runtime of their own."""
    patterns = (os.path.join(glob.escape(folder), "*.libs", "lib*omp*") for folder in runtime.site_dirs if folder)
    paths = (path for pattern in patterns for path in glob.glob(pattern) if openmp_family(path))
    return sorted({os.path.basename(os.path.dirname(path)).removesuffix(".libs") for path in paths} - {"torch"})


def variables(job: Job) -> list[Check]:
    environ = {**job.environ, **dict(job.settings.env)}
    found = [Check("variables", WARN, note.text) for note in job.plan.notes if note.code in _VARIABLE_NOTES]
    for name in sorted(environ.keys() - {*_SPELLINGS, *_LOOK_ALIKES}):
        if meant := difflib.get_close_matches(name.upper()[:40], _SPELLINGS, n=1, cutoff=0.9):
            found.append(Check("variables", WARN, f"{name} has no effect", f"did you mean {meant[0]}?"))
    for name in (*_ISA_LIMITS, "OMP_THREAD_LIMIT"):
        if environ.get(name):
            limited = "the thread count" if name == "OMP_THREAD_LIMIT" else "the instructions that torch uses"
            found.append(Check("variables", WARN, f"{name}={environ[name]} limits {limited}", f"unset {name}"))
    share, asked = job.plan.ranks[0].share, users_threads(job.situation)
    cores = len(job.situation.machine.cores_within(frozenset(share.cpus)))
    capped = job.situation.grant.cpu_quota or (job.situation.batch and job.situation.batch.cpus)
    if asked == share.threads and not job.settings.threads and share.threads <= cores / 2 and not capped:
        text = f"your thread variables leave {cores - share.threads} of {cores} cores idle"
        found.append(Check("variables", WARN, text, f"unset {' '.join(THREAD_VARIABLES)}"))
    return found or [Check("variables", OK, "none that conflict or have no effect")]


def allocators(runtime: Runtime, planned: str) -> list[Check]:
    installed = [name for name in _ALLOCATORS if name in runtime.libraries]
    own = f"glibc {'.'.join(map(str, runtime.glibc))}" if runtime.glibc else "the C library's own"
    checks = [Check("allocators", OK, f"{', '.join([own, *installed])}; the plan uses {planned}")]
    for name in _ALLOCATORS:
        if name in runtime.broken:
            checks.append(Check(name, WARN, f"{runtime.broken[name]} does not load", install_hint(name)))
        elif name not in installed:
            checks.append(Check(name, INFO, "not installed (optional)", install_hint(name)))
    return checks


def numactl(situation: Situation) -> Check:
    if situation.runtime.numactl:
        return Check("numactl", OK, situation.runtime.numactl)
    return Check("numactl", INFO, "not installed; a launch binds by system calls instead", install_hint("numactl"))
