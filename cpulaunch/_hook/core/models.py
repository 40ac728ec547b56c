"""Finds the script's models: a model is a module with weights that is called from outside any other."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from . import torch_internals as internals
from .patching import patch

Call = Callable[..., Any]  # of (inner, module, args, kwargs), where `inner(module, *args, **kwargs)` is the plain call


class _Thread(threading.local):
    inside = False


def intercept_models(feature: str, call_model: Call, call_layer: Call | None = None) -> Callable[[], None]:
    """Hands each call of a model to `call_model`, and those of other modules to `call_layer`. Returns what undoes it.

    torch must have been imported. Neither is called in code that torch.compile traces or has compiled.
    """
    torch, thread = sys.modules["torch"], _Thread()
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)
    in_compiled_frame = internals.compiled_frames_test(torch)

    def wrap(inner: Call) -> Call:
        def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or in_compiled_frame():
                return inner(module, *args, **kwargs)
            if thread.inside or not internals.has_weights(module) or _only_wraps(module, torch.nn):
                return call_layer(inner, module, args, kwargs) if call_layer else inner(module, *args, **kwargs)
            thread.inside = True
            try:
                return call_model(inner, module, args, kwargs)
            finally:
                thread.inside = False

        return __call__

    return patch(feature, "torch.nn.modules.module:Module.__call__", wrap)


def _only_wraps(module: Any, nn: Any) -> bool:
    """Whether the model is further in. These talk to other ranks or step optimizers: never run them twice."""
    if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return True
    # Under DDP, Lightning sends its whole training_step through `forward`, which is then no bound method.
    redirected = type(vars(module).get("forward")) is FunctionType and hasattr(type(module), "training_step")
    return redirected or type(module).__name__ == "FullyShardedDataParallel"


def record_of(module: Any, records: dict[int, Any], create: Callable[[], Any]) -> Any:
    """A feature's record of a module, kept for as long as the module lives. By id, since it need not have a hash."""
    if id(module) not in records:
        records[id(module)] = create()
        weakref.finalize(module, records.pop, id(module))
    return records[id(module)]


def is_real_call() -> bool:
    """Not a recomputation in a backward pass, which must get what it got; a trace for an export; or a loader's work."""
    torch = sys.modules["torch"]
    in_backward = internals.resolve(internals.CURRENT_BACKWARD)() != -1
    return not (in_backward or torch.jit.is_tracing() or torch.utils.data.get_worker_info())
