"""Chooses the opt-in hook features of one rank: accelerations and DataLoader overrides."""

from __future__ import annotations

import re

from cpulaunch._hook.core.torch_internals import OLDEST
from cpulaunch._hook.defaults.precision import onednn_allows
from cpulaunch._hook.fast.families import families_for
from cpulaunch.errors import UserError
from cpulaunch.model import Machine, Note, Share, Situation
from cpulaunch.settings import Settings
from cpulaunch.settings.accelerations import FAST

IPEX_TORCH = "2.8"
OLDEST_TORCH = "{}.{}".format(*OLDEST)  # for the accelerations but these:
ON_ANY_TORCH = {"flush_denormals", "fast_mkl"}
_WHOLE_MODEL = ("bf16", "compile", "ipex")
# Each worker holds its own batches and, in time, its own copy of the dataset's Python objects.
MAX_AUTO_WORKERS = 16


def plan_features(settings: Settings, situation: Situation, share: Share) -> tuple[dict[str, object], list[Note]]:
    """Each hook feature's config by its name, and notes on them."""
    features: dict[str, object] = {}
    notes: list[Note] = []
    accelerations = _accelerations(settings, situation, notes)
    if use := [name for name in accelerations if name not in (*_WHOLE_MODEL, "shm_allreduce")]:
        features["fast"] = {"use": use + ["split"] * bool(settings.split), "quiet": settings.quiet}
    if use := [name for name in accelerations if name in _WHOLE_MODEL]:
        features["whole_model"] = {"use": use, "quiet": settings.quiet}
    if "shm_allreduce" in accelerations:
        features["collectives"] = {"quiet": settings.quiet}
    if settings.workers is not None or settings.prefetch or settings.persistent_workers:
        features["loader"] = _loader(settings, share, notes)
    return features, notes


def has_bf16(situation: Situation) -> bool:
    return "bf16" in situation.machine.isa and onednn_allows("bfloat16", situation.environ)


def holds_mkl_back(machine: Machine) -> bool:
    """Whether MKL would leave this processor's vector instructions unused."""
    return machine.system == "linux" and "AMD" in machine.model and "avx2" in machine.isa


def auto_workers(share: Share) -> int:
    """One for each CPU that computes nothing. Without any, workers take their time from the model."""
    spare = len(set(share.loader_cpus) - set(share.compute_cpus))
    return min(spare or min(share.threads, max(2, share.threads // 4)), MAX_AUTO_WORKERS)


def _accelerations(settings: Settings, situation: Situation, notes: list[Note]) -> list[str]:
    names = ["fast"] * settings.fast + list(settings.accelerations)
    if settings.bf16 and not has_bf16(situation):
        names.remove("bf16")
        text = "--bf16: torch has no bf16 instructions here and would be slower, so the job stays in fp32"
        notes.append(Note("no-bf16", text, warning=True))
    has_ranks = settings.ddp is not None or situation.outer
    if situation.machine.system != "linux" or not (has_ranks or settings.shm_allreduce):  # a script may spawn its own
        names = [name for name in names if name != "shm_allreduce"]
    if not holds_mkl_back(situation.machine):
        names = [name for name in names if name != "fast_mkl"]
        if settings.fast_mkl:
            notes.append(
                Note("not-amd", "--fast-mkl has no effect: it is for AMD processors with AVX2, on Linux", True)
            )
    elif "fast_mkl" not in names and settings.fast_mkl is None:
        notes.append(Note("slow-mkl", "MKL uses slower kernels on AMD processors; --fast-mkl or --fast lifts that"))
    version = situation.runtime.torch_version
    if settings.ipex and version and version.split(".")[:2] != IPEX_TORCH.split("."):
        raise UserError(
            f"--ipex needs torch {IPEX_TORCH}, the last that intel-extension-for-pytorch supports, and this "
            f"is torch {version}; use --fast, or install torch=={IPEX_TORCH}.* and "
            f"intel-extension-for-pytorch=={IPEX_TORCH}.*"
        )
    if version and release(version) < release(OLDEST_TORCH) and set(names) - ON_ANY_TORCH:
        left_out = _flags(settings, [name for name in names if name not in ON_ANY_TORCH])
        notes.append(Note("old-torch", f"off, as torch {version} is older than {OLDEST_TORCH}: {left_out}", True))
        names = [name for name in names if name in ON_ANY_TORCH]
    if names:
        notes.append(Note("accelerations", _flags(settings, names)))
    if parts := [*families_for(names), *(name for name in names if name in ("fast_mkl", "shm_allreduce"))]:
        notes.append(Note("fast-parts", "parts of --fast: " + ", ".join(parts).replace("_", "-")))
    return names


def _flags(settings: Settings, names: list[str]) -> str:
    """As a user would type them."""
    if "fast" in names:
        refused = [f"no-{name}" for name in FAST if getattr(settings, name) is False]
        names = ["fast", *refused, *(name for name in names if name not in ("fast", *FAST))]
    return " ".join(f"--{name}" for name in names).replace("_", "-")


def release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _loader(settings: Settings, share: Share, notes: list[Note]) -> dict[str, object]:
    workers = settings.workers
    if workers == "auto":
        workers = auto_workers(share)
        notes.append(Note("loader-workers", f"--workers auto: each DataLoader gets {workers}"))
    if workers == 0 and (settings.prefetch or settings.persistent_workers):
        flag = "--prefetch" if settings.prefetch else "--persistent-workers"
        notes.append(Note("no-workers", f"{flag} has no effect with --workers 0", warning=True))
    return {
        "workers": workers,
        "prefetch": settings.prefetch,
        "persistent": settings.persistent_workers,
        "quiet": settings.quiet,
    }
