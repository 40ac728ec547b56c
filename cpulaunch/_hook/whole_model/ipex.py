"""Applies ipex.optimize to a model and its optimizer, as far as the script cannot tell.

Weight prepacking and ipex's LSTM stay off: they swap the script's layers for ipex's and reshape their
weights, which breaks DDP, weight averaging and `torch.save(model)`.
"""

from __future__ import annotations

import logging
import os
import weakref
from importlib import import_module, metadata
from typing import Any

import torch

from ..core.notices import notices
from ..core.patching import patch
from ..core.torch_internals import restore_step_hooks

PACKAGE = "intel_extension_for_pytorch"


class Ipex:
    def __init__(self) -> None:
        self._ipex: Any = None
        self._waiting: weakref.WeakSet[Any] = weakref.WeakSet()
        self._obstacle = _obstacle()
        if self._obstacle:
            notices.tell(f"--ipex is off: {self._obstacle}")
        else:
            patch("whole_model", "torch.optim.optimizer:Optimizer.__init__", self._recording)

    def _recording(self, create: Any) -> Any:
        def __init__(optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
            create(optimizer, *args, **kwargs)
            self._waiting.add(optimizer)

        return __init__

    def optimize(self, model: Any) -> bool:
        """False if it is worth asking again: the model is not being trained yet."""
        if self._obstacle:
            return True
        if not (self._waiting and model.training):
            return False
        own = set(model.parameters())
        optimizers = [optimizer for optimizer in self._waiting if not own.isdisjoint(_parameters(optimizer))]
        for optimizer in optimizers:
            self._waiting.discard(optimizer)
            self._optimize(model, optimizer)
        return True

    def _optimize(self, model: Any, optimizer: Any) -> None:
        if self._ipex is None:
            self._ipex = _import_quietly()
            self._ipex.disable_auto_channels_last()  # it would change the strides of weights and activations
        before = dict(vars(optimizer))
        self._ipex.optimize(
            model,
            optimizer=optimizer,
            inplace=True,
            weights_prepack=False,
            optimize_lstm=False,
            fuse_update_step=_update_suits(optimizer),
        )
        if vars(optimizer).get("step") is not before.get("step"):
            restore_step_hooks(optimizer, before.get("step"))


def _obstacle() -> str | None:
    """Found without importing it, since it ends the process beside the wrong torch."""
    try:
        version = metadata.version(PACKAGE)
    except metadata.PackageNotFoundError:
        return f"{PACKAGE} is not installed; pip install 'intel-extension-for-pytorch==2.8.*' 'torch==2.8.*'"
    release = version.split(".")[:2]
    if torch.__version__.split(".")[:2] != release:
        return f"{PACKAGE} {version} needs torch {'.'.join(release)}, and this is {torch.__version__}"
    return None


def _import_quietly() -> Any:
    """It configures the root logger, which is the script's, and starts a compile worker for each CPU."""
    os.environ.setdefault("TORCH_WARM_POOL", "0")
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    ipex = import_module(PACKAGE)
    root.handlers[:] = handlers
    root.setLevel(level)
    logging.getLogger("IPEX").setLevel(logging.ERROR)
    return ipex


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _update_suits(optimizer: Any) -> bool:
    """ipex's updates are older than these options, and would ignore them."""
    unknown = ("decoupled_weight_decay", "differentiable", "capturable", "maximize", "fused")
    groups = optimizer.param_groups
    if any(group.get(name) for group in groups for name in unknown):
        return False
    # For SGD without momentum it would store state that torch's own does not.
    if any(group.get("momentum") == 0 for group in groups):
        return False
    return all(tensor.dtype is torch.float32 and tensor.is_contiguous() for tensor in _parameters(optimizer))
