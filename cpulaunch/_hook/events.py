"""The old name of `steps`."""

from .steps import on_batch, on_step, on_worker_start

__all__ = ["on_batch", "on_step", "on_worker_start"]
