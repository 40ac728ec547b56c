"""Tells one training of a script from another, by what stays the same when the script runs again."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import torch

# Scripts name their folders after the time at which they start.
_TIME = re.compile(r"20\d\d[-_.]?[01]\d[-_.]?[0-3]\d[\d_:./T-]*|1[6-9]\d{8}[\d.]*|[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d")
_SAMPLES = 32
_HOLDERS = (torch.utils.data.Dataset, torch.utils.data.DataLoader, torch.utils.data.Sampler)


def digest(value: Any) -> str:
    return hashlib.sha256(_TIME.sub("", ascii(_sample(value, depth=7))).encode()).hexdigest()[:12]


def model_traits(model: Any) -> str:
    lazy = torch.nn.parameter.is_lazy
    shapes = [(name, tuple(weight.shape)) for name, weight in model.named_parameters() if not lazy(weight)]
    return digest(f"{type(model).__name__} {shapes}")


def public(value: Any) -> dict[str, Any]:
    attributes = getattr(value, "__dict__", {})
    return {name: item for name, item in attributes.items() if not name.startswith("_") or name == "_fingerprint"}


def _sample(value: Any, depth: int) -> Any:
    """It loads no item of a dataset: that could open files which the loader's workers would then share."""
    if isinstance(value, (str, int, float, range)) or hasattr(value, "__fspath__"):
        return str(value)
    if not depth:
        return None
    if hasattr(value, "iloc"):  # pandas
        value = value.index.values
    if isinstance(value, torch.Tensor) or type(value).__name__ == "ndarray":
        while value.ndim > 1 and 0 not in value.shape:
            value = value[..., value.shape[-1] // 2]
        dense = value.ndim == 1 and not getattr(value, "is_sparse", False)
        # Rounded, since another processor may compute them a little differently.
        return dense and [f"{item:.2g}" if type(item) is float else _sample(item, 0) for item in _some(value).tolist()]
    if isinstance(value, (list, tuple)):
        return len(value), [_sample(item, depth - 1) for item in _some(value, _SAMPLES if depth > 5 else 8)]
    if isinstance(value, _HOLDERS) or hasattr(value, "_fingerprint"):
        value = public(value)
    if isinstance(value, Mapping) and len(value) <= 4 * _SAMPLES:
        return sorted((key, _sample(item, depth - 1)) for key, item in value.items() if isinstance(key, str))
    return None


def _some(items: Any, count: int = _SAMPLES) -> Any:
    return items[:: len(items) // count + 1]
