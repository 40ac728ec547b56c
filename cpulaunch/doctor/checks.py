"""doctor's checks of what is installed and set, and of the machine: kernel settings, limits, other load."""

from __future__ import annotations

import difflib
import glob
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from cpulaunch import cpulist
from cpulaunch._hook.core.library import HOW_TO_BUILD
from cpulaunch.formatting import counted, percent, size
from cpulaunch.launch.hooks import has_pth_file, losses
from cpulaunch.launch.job import Job
from cpulaunch.libraries import install_hint, openmp_vendor
from cpulaunch.model import Note, Runtime, Situation
from cpulaunch.planner.openmp import NAMES
from cpulaunch.planner.variables import BINDING_VARIABLES, SPIN_VARIABLES, THREAD_VARIABLES, users_threads
from cpulaunch.probe.root import Root

OK = "ok"
INFO = "info"  # optional, or not knowable here
WARN = "warn"  # the job will run, but slower or at some risk
FAIL = "fail"  # the job will not run as planned


class Check(NamedTuple):
    name: str
    status: str
    summary: str
    fix: str = ""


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
            "torch", WARN, f"{text}; built without {' and '.join(missing)}", "install a wheel from pytorch.org"
        )
    if has_avx and seen["capability"] in ("DEFAULT", "NO AVX"):
        fix = "unset ATEN_CPU_CAPABILITY, or install a wheel from pytorch.org"
        return Check("torch", WARN, f"{text}, though the CPU has {max(has_avx)}", fix)
    if "MKL" in libraries and any(note.code == "slow-mkl" for note in notes):
        return Check("torch", INFO, f"{text}; MKL uses slower kernels on AMD processors", "--fast-mkl, or --fast")
    return Check("torch", OK, text)


def openmp(seen: Mapping[str, Any], job: Job) -> Check:
    loaded = sorted(path for path in seen["libraries"] if openmp_vendor(path))
    if not loaded:
        return Check("openmp", INFO, "no OpenMP runtime is among the loaded libraries")
    vendors = {openmp_vendor(path) or "" for path in loaded}
    text = ", ".join(f"{NAMES[openmp_vendor(path) or '']} ({os.path.basename(path)})" for path in loaded)
    planned = job.plan.openmp
    if planned not in vendors:
        text = f"{text} loads, but the plan's variables are for {NAMES[planned]}"
        return Check("openmp", WARN, text, f"--omp {min(vendors)}")
    # A preloaded runtime takes over the calls meant for torch's own, which still loads.
    if len(loaded) > 1 + (planned != job.situation.runtime.openmp):
        fix = "install numpy and torch from one source (pip or conda), or use --affinity none"
        return Check("openmp", WARN, f"several runtimes load, each with a thread pool of its own: {text}", fix)
    if others := _bundled_runtimes(job.situation.runtime):
        return Check("openmp", INFO, f"{text}; {', '.join(others)} would load another", "check a real run with --watch")
    return Check("openmp", OK, text)


def hook(arrived: bool, job: Job) -> Check:
    if not arrived:
        text = f"the hook does not reach {job.python}, so jobs run without {losses(job.plan.ranks[0].hooks)} or --fast"
        return Check("hook", WARN, text, "use a Python that is not started with -I, -E or -S, and keeps PYTHONPATH")
    if has_pth_file(job.situation.runtime):
        return Check("hook", OK, "loads, also where a job replaces PYTHONPATH; python -I, -E and -S go without it")
    text = "loads, but not under python -I, or where a job both replaces PYTHONPATH and activates an environment"
    return Check("hook", INFO, text, f"install cpulaunch for {job.python}")


def _bundled_runtimes(runtime: Runtime) -> list[str]:
    """Wheels other than torch that bring an OpenMP runtime of their own."""
    patterns = (os.path.join(glob.escape(folder), "*.libs", "lib*omp*") for folder in runtime.site_dirs if folder)
    paths = (path for pattern in patterns for path in glob.glob(pattern) if openmp_vendor(path))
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
    if not runtime.tensor_allocator:
        checks.append(Check("tensor allocator", WARN, "not built, so a launch keeps no freed memory", HOW_TO_BUILD))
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


_ROOMY_BYTES = 1 << 30
_ENOUGH_FILES = 4096


def processor(situation: Situation) -> Check:
    import cpuinfo

    machine = situation.machine
    name = cpuinfo.get_cpu_info().get("brand_raw") or machine.model or "unknown CPU"
    cores = machine.cores_within(situation.grant.cpus)
    sockets = counted(len({core.socket for core in cores}), "socket")
    isa = ", ".join(sorted(machine.isa)) or "no known vector extension"
    share = f"{len(cores)} of {counted(len(machine.cores), 'core')} on {sockets}"
    return Check("cpu", OK, f"{name} ({isa}); this job may use {share}")


def huge_pages(situation: Situation) -> Check:
    mode = situation.runtime.huge_pages
    if mode == "never":
        fix = "ask an administrator for `echo madvise > /sys/kernel/mm/transparent_hugepage/enabled`"
        return Check("huge pages", WARN, "transparent huge pages are off, so large tensors cost more page faults", fix)
    return Check("huge pages", OK, f"transparent huge pages: {mode}")


def governor(situation: Situation, root: Root) -> Check:
    def values(name: str) -> set[str]:
        paths = (f"/sys/devices/system/cpu/cpu{cpu}/cpufreq/{name}" for cpu in situation.grant.cpus)
        return {value for path in paths if (value := root.text(path))}

    governors = values("scaling_governor")
    if not governors:
        return Check("governor", INFO, "no frequency control is visible, as is usual in a virtual machine")
    # Under these drivers "powersave" scales with the load; under the others it holds the lowest frequency.
    scales_itself = values("scaling_driver") & {"intel_pstate", "amd-pstate-epp"}
    frugal = values("energy_performance_preference") & {"power", "balance_power"}
    text = ", ".join(sorted(governors)) + (f", preferring {', '.join(sorted(frugal))}" if frugal else "")
    if frugal or "conservative" in governors or ("powersave" in governors and not scales_itself):
        fix = "`cpupower frequency-set -g performance` as root; under Slurm, `srun --cpu-freq=performance`"
        return Check("governor", WARN, f"{text}: the cores run below their speed", fix)
    return Check("governor", OK, text)


def quota(situation: Situation, threads: int) -> Check:
    grant = situation.grant
    memory = f"; memory limit {size(grant.memory_limits[0].bytes)}" if grant.memory_limits else ""
    if grant.cpu_quota is None:
        return Check("quota", OK, f"no CPU quota{memory}")
    text = f"the cgroup's quota is {grant.cpu_quota:g} CPUs, for {counted(threads, 'thread')}{memory}"
    if threads > grant.cpu_quota + 0.01:
        fix = f"--threads {max(1, int(grant.cpu_quota))}, or raise the container's CPU limit"
        return Check("quota", WARN, f"{text}; the job will be throttled", fix)
    return Check("quota", INFO, f"{text}; DataLoader workers spend it too")


def shared_memory(folder: str = "/dev/shm") -> Check:
    fix = "`docker run --shm-size=8g`, or in Kubernetes an emptyDir with `medium: Memory`; else --workers 0"
    if not os.access(folder, os.W_OK):
        return Check("/dev/shm", FAIL, "missing or not writable; DataLoader workers cannot pass batches", fix)
    free = shutil.disk_usage(folder).free
    if free < _ROOMY_BYTES:
        return Check("/dev/shm", WARN, f"only {size(free)} free; workers die of a bus error when it fills", fix)
    return Check("/dev/shm", OK, f"{size(free)} free")


def temp_dir(situation: Situation) -> Check:
    unfit, local = situation.runtime.network_tmp, situation.runtime.local_tmp
    fix = "set TMPDIR to a short path on a local disk"
    if unfit:
        text = f"{unfit} is on the network or too long for sockets"
        return (
            Check("temp dir", INFO, f"{text}; a launch uses {local}") if local else Check("temp dir", WARN, text, fix)
        )
    try:
        folder = tempfile.gettempdir()
    except FileNotFoundError:
        return Check("temp dir", FAIL, "no temp dir can be written", fix)
    named = situation.environ.get("TMPDIR")
    if named and os.path.abspath(named) != folder:
        return Check("temp dir", WARN, f"TMPDIR={named} cannot be written, so Python uses {folder}", fix)
    free = shutil.disk_usage(folder).free
    if free < _ROOMY_BYTES:
        return Check("temp dir", WARN, f"{folder} has only {size(free)} free", fix)
    return Check("temp dir", OK, f"{folder}, {size(free)} free")


def open_files() -> Check:
    import resource

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # a launch raises the soft limit
    if hard == resource.RLIM_INFINITY or hard >= _ENOUGH_FILES:
        return Check("open files", OK, f"limit {'none' if hard == resource.RLIM_INFINITY else hard}")
    fix = "torch.multiprocessing.set_sharing_strategy('file_system') in the script, or fewer --workers"
    return Check("open files", WARN, f"limit {hard}; each tensor from a DataLoader worker holds one", fix)


def other_load(situation: Situation, load: dict[int, float]) -> Check:
    """A busy hyperthread sibling counts, whoever it was granted to: it takes the core's vector units."""
    granted = situation.grant.cpus
    cores = [core for core in situation.machine.cores if not granted.isdisjoint(core.cpus)]
    busy = [core for core in cores if sum(load.get(cpu, 0) for cpu in core.cpus) > 0.3]
    if not busy:
        return Check("other load", OK, f"the {counted(len(cores), 'granted core')} are idle")
    busy_cpus = {cpu for core in busy for cpu in core.cpus}
    mean = sum(load.get(cpu, 0) for cpu in busy_cpus) / len(busy_cpus)
    text = (
        f"other programs use {len(busy)} of {counted(len(cores), 'core')} (CPUs "
        f"{cpulist.render(busy_cpus)}, {percent(mean)})"
    )
    free = cpulist.render(granted - busy_cpus)
    return Check(
        "other load", WARN, text, f"--cpus {free}" if free else "wait, or ask the scheduler for cores of your own"
    )
