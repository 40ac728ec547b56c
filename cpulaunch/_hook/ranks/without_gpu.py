"""DDP scripts written for GPUs: gloo takes NCCL's place, and an error that needs a GPU gets its cause and fix."""

from __future__ import annotations

import atexit
import os
import sys
from functools import partial

from ..core.patching import patch
from ..core.safety import guarded, say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_DEVICE = 'take the device from `"cuda" if torch.cuda.is_available() else "cpu"`'
# A pattern of an error's text or of the failing line, and what to change.
_FIXES = (
    (r"\.set_device", f"call torch.cuda.set_device only on a GPU, {_DEVICE}, and give DDP no device_ids"),
    (r"device_ids and output_device", "give DistributedDataParallel no device_ids or output_device"),
    (r"SyncBatchNorm.* GPU", "leave out convert_sync_batchnorm"),
    (r"gpu backend|CUDAAccelerator", "give Lightning accelerator='cpu'"),
    (r"init_process_group.*device_id|device_id parameter", "give init_process_group no device_id"),
    (r"(?i)\bnccl\b|\bgloo\b.* support|cannot use .* with gloo", "use the gloo backend, and only what it supports"),
    (r"(?i)\bcuda\b|NVIDIA|\bGPUs?\b|an accelerator|accelerator device", f"{_DEVICE}, and give DDP no device_ids"),
)
_told = False


def install() -> None:
    # The position of `backend` among each one's arguments.
    for name, position in (("init_process_group", 0), ("new_group", 2)):
        patch("gloo", f"torch.distributed.distributed_c10d:{name}", partial(_on_gloo, position=position))
    atexit.register(guarded(_explain_error))


def _on_gloo(inner: Any, position: int) -> Any:
    def with_backend(*args: Any, **kwargs: Any) -> Any:
        if _needs_gloo(args[position] if len(args) > position else kwargs.get("backend"), sys._getframe(1)):
            if len(args) > position:
                args = (*args[:position], "gloo", *args[position + 1 :])
            else:
                kwargs["backend"] = "gloo"
        return inner(*args, **kwargs)

    return with_backend


@guarded
def _needs_gloo(backend: object, caller: Any) -> bool:
    global _told
    if "nccl" not in str(backend).lower() or sys.modules["torch"].cuda.is_available() or _falls_back(caller):
        return False
    if not _told and os.environ.get("LOCAL_RANK", "0") == "0":
        say("the script asks for the NCCL backend, and there is no GPU; using gloo")
    _told = True
    return True


def _falls_back(frame: Any) -> bool:
    """Whether the script catches NCCL's failure to choose the CPU. It would take a success for a GPU."""
    import ast
    import linecache

    for node in ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))):
        if isinstance(node, ast.Try) and node.handlers and node.lineno <= frame.f_lineno < node.handlers[0].lineno:
            handling = "".join(map(ast.dump, node.handlers)).lower()
            if "gloo" in handling or "'cpu'" in handling:
                return True
    return False


def _explain_error() -> None:
    """At exit, since scripts and libraries replace sys.excepthook."""
    error, torch = getattr(sys, "last_value", None), sys.modules.get("torch")
    # A path or a key may hold any word.
    if error is None or isinstance(error, (OSError, LookupError)) or torch is None or torch.cuda.is_available():
        return
    import linecache
    import re
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    libraries = ("-packages" + os.sep, os.path.dirname(__file__), os.path.dirname(torch.__file__ or ""))
    place = next((frame for frame in reversed(frames) if not any(part in frame.filename for part in libraries)), None)
    nearby = linecache.getlines(place.filename)[: place.lineno][-4:] if place else []
    line = "".join(nearby[-1:])
    needs_gpu = (
        any(re.search(pattern, str(error)) for pattern, _ in _FIXES)
        or (frames and re.search(r"torch.(cuda|accelerator).", frames[-1].filename))
        # Errors that do not name the GPU: a count of 0, a failed assertion, an accelerator that is None.
        or (isinstance(error, (ZeroDivisionError, AssertionError)) and re.search(r"torch\.(cuda|accelerator)\.", line))
        or ("None" in str(error) and "current_accelerator()" in "".join(nearby))
    )
    if needs_gpu:
        fix = next(fix for pattern, fix in _FIXES if re.search(pattern, f"{error} {line} GPU"))
        where = f"{os.path.basename(place.filename)}:{place.lineno}" if place else "the script"
        say(f"{where} needs a GPU, and there is none. To train on CPUs with gloo, {fix}")
