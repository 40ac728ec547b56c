"""Puts a shared group behind `all_reduce` and behind the reducer of DDP."""

from __future__ import annotations

import os
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..core import torch_internals as internals
from ..core.notices import notices
from ..core.patching import patch
from .shared_group import DTYPES, SharedGroup, Unavailable, connect

MAX_RANKS = 64
# Smaller tensors are flags and counts, which torch's Join reduces with async_op on some ranks and without on others.
_MIN_ELEMENTS = 256

_groups: weakref.WeakKeyDictionary[Any, SharedGroup] = weakref.WeakKeyDictionary()
_hooks: weakref.WeakKeyDictionary[Any, _GradientHook] = weakref.WeakKeyDictionary()  # by reducer
_names_used: Counter[str] = Counter()


def install() -> None:
    if not dist.is_available():
        return
    patch("collectives", internals.NEW_PROCESS_GROUP, _connecting)
    patch("collectives", "torch.distributed.distributed_c10d:all_reduce", _all_reduce)
    patch("collectives", internals.NEW_REDUCER, _with_gradient_hook)
    patch("collectives", internals.REGISTER_COMM_HOOK, _passing_on)
    patch("collectives", internals.REGISTER_BUILTIN_COMM_HOOK, _passing_on)


def was_used() -> bool:
    return any(shared.calls for shared in _groups.values())


def _stays_with_gloo(reason: object) -> None:
    notices.tell(f"--shm-allreduce: using gloo, since {reason}")


def _connecting(inner: Any) -> Callable[..., Any]:
    def new_group(size: int, rank: int | None, ranks: Any, backend: str, store: Any, *more: Any, **options: Any) -> Any:
        if ("gloo" not in str(backend) and backend != "undefined") or rank is None or rank < 0 or size < 2:
            return inner(size, rank, ranks, backend, store, *more, **options)
        if size > MAX_RANKS or os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0":
            _stays_with_gloo(f"a group has over {MAX_RANKS} ranks" if size > MAX_RANKS else "it connects lazily")
            return inner(size, rank, ranks, backend, store, *more, **options)
        # A rank may run without this feature. gloo connects all ranks, so afterwards each key is there or never comes.
        name = str(more[0] if more else options["group_name"])
        _names_used[name] += 1
        prefix = f"cpulaunch/shm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{name}/{_names_used[name]}"
        store.set(f"{prefix}/{rank}", "1")
        made = inner(size, rank, ranks, backend, store, *more, **options)
        if internals.gloo_backend(made[0]) is None:
            return made
        try:
            if not store.check([f"{prefix}/{member}" for member in range(size)]):
                raise Unavailable("some ranks run without it")
            _groups[made[0]] = connect(made[0], sum(shared.bytes for shared in _groups.values()))
        except Unavailable as reason:
            _stays_with_gloo(reason)
        return made

    return new_group


def _all_reduce(inner: Any) -> Callable[..., Any]:
    def all_reduce(tensor: Any, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
        if torch.compiler.is_compiling() or not isinstance(tensor, torch.Tensor):
            return inner(tensor, op, group, async_op)
        members = dist.group.WORLD if group is None else group
        shared = _groups.get(members) if isinstance(members, dist.ProcessGroup) else None
        if shared and tensor.dtype in DTYPES and tensor.numel() >= _MIN_ELEMENTS and op == dist.ReduceOp.SUM:
            if async_op or not _is_plain(tensor):
                shared.count_gloo_call()
            elif shared.all_reduce(tensor):
                return None
        return inner(tensor, op, group, async_op)

    return all_reduce


def _is_plain(tensor: Any) -> bool:
    return bool(
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and tensor.is_contiguous()
        and not (tensor.requires_grad or tensor.is_inference() or tensor.is_nested)
    )


def _with_gradient_hook(inner: Any) -> Callable[..., Any]:
    def new_reducer(model: Any, parameters: Any, sparse: Any, *more: Any, **options: Any) -> Any:
        result = inner(model, parameters, sparse, *more, **options)
        if model.process_group not in _groups or model.device_type != "cpu":
            return result
        if any(sparse) or any(parameter.dtype not in DTYPES for parameter in parameters):
            _stays_with_gloo("the model has sparse or complex gradients")
        elif internals.may_skip_buckets(model):
            _stays_with_gloo("DDP is set to skip unused parameters or to use its Python reducer")
        else:
            hook = _GradientHook(model)
            internals.resolve(internals.REGISTER_COMM_HOOK)(model.reducer, None, hook)
            _hooks[model.reducer] = hook
        return result

    return new_reducer


def _passing_on(inner: Any) -> Callable[..., Any]:
    """A reducer takes one hook and keeps it, so ours passes the buckets on to the script's."""

    def register(reducer: Any, *arguments: Any, **options: Any) -> Any:
        ours = _hooks.get(reducer)
        if ours is None or ours.scripts_hook:  # the second one is torch's to refuse
            return inner(reducer, *arguments, **options)
        given = (*arguments, *options.values())
        ours.scripts_hook = given if len(given) == 2 else (ours.model().process_group, _builtin_hook(*given))
        _stays_with_gloo("the script has a communication hook of its own")
        return None

    return register


def _builtin_hook(kind: Any) -> Any:
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    return getattr(default_hooks, f"{kind.name.lower()}_hook")


class _GradientHook:
    """Reduces all buckets once the last is ready, where gloo's hook would begin to wait for the other ranks too."""

    def __init__(self, model: Any) -> None:
        self.model: Any = weakref.ref(model)  # the collector cannot see a cycle through the reducer
        self.scripts_hook: tuple[Any, ...] = ()  # its state, and the hook
        self._waiting: list[tuple[Any, Any]] = []

    def __call__(self, state: None, bucket: Any) -> Any:
        if self.scripts_hook:
            return self.scripts_hook[1](self.scripts_hook[0], bucket)
        future = torch.futures.Future()
        self._waiting[bucket.index() :] = [(bucket.buffer(), future)]  # and drop what a failed backward pass left
        if bucket.is_last():
            model = self.model()
            waiting, self._waiting = self._waiting, []
            scale = 1 / _divisor(model)
            for gradients, promised in waiting:
                _sum(model.process_group, gradients, scale)
                promised.set_result(gradients)
        return future


def _divisor(model: Any) -> int:
    if not internals.averages_over_active_ranks(model):
        return int(model.process_group.size())
    # A rank that has run out of data calls the hook from outside a backward pass.
    active = torch.tensor([float(internals.resolve(internals.CURRENT_BACKWARD)() != -1)], device="cpu")
    _sum(model.process_group, active, 1)
    return int(active)


def _sum(group: Any, tensor: Any, scale: float) -> None:
    shared = _groups.get(group)
    if not (shared and shared.all_reduce(tensor, scale)):
        group.allreduce([tensor.data.mul_(scale)]).wait()
