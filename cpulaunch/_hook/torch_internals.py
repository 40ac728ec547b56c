"""The only place that names private parts of torch.

A constant is "module:path", for `patch` or `resolve`. A test resolves each, and so fails when torch moves one.
"""

from __future__ import annotations

import sys

from .imports import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def resolve(name: str) -> Any:
    """What "module:path" names. The module must have been imported."""
    module, _, path = name.partition(":")
    found = sys.modules[module]
    for part in filter(None, path.split(".")):
        found = getattr(found, part)
    return found


# Patches

FIND_SCRIPT_BUILTIN = "torch.jit._builtins:_find_builtin"
REGISTER_SCRIPT_BUILTIN = "torch.jit._builtins:_register_builtin"
SKIP_CODE = "torch._dynamo.eval_frame:skip_code"


def hide_from_compilers(replacement: Any, code: Any, original: Any) -> None:
    """TorchScript compiles the original, and torch.compile never starts a graph at the replacement's frame."""

    def register(torch: object) -> None:
        if operator := resolve(FIND_SCRIPT_BUILTIN)(original):
            resolve(REGISTER_SCRIPT_BUILTIN)(replacement, operator)

    replacement.__prepare_scriptable__ = lambda: original
    after_import("torch", register)
    if code is not None:
        # All callers share this code, so compiled on its own it would use up torch's limit of variants.
        after_import(SKIP_CODE.partition(":")[0], lambda _: resolve(SKIP_CODE)(code))


# Steps and loaders

NEXT_BATCH = "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__"
NEW_ITERATOR = "torch.utils.data.dataloader:DataLoader._get_iterator"
WORKER_LOOP = "torch.utils.data._utils.worker:_worker_loop"
FETCH_BY_INDEX = "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch"
FETCH_FROM_ITERABLE = "torch.utils.data._utils.fetch:_IterableDatasetFetcher.fetch"
CURRENT_BACKWARD = "torch:_C._current_graph_task_id"  # -1 outside a backward pass
IN_FUNCTORCH = "torch:_C._are_functorch_transforms_active"


class LoaderState:
    """What a DataLoader's iterator knows of its loader."""

    def __init__(self, iterator: Any) -> None:
        self.workers: int = iterator._num_workers
        self.prefetch: int = getattr(iterator, "_prefetch_factor", None) or 0
        self.iterable: bool = iterator._dataset_kind == 1
        self.persistent = bool(iterator._persistent_workers)
        self.batches_given: int = iterator._num_yielded  # in this epoch
        self.batch_size: object = getattr(iterator._index_sampler, "batch_size", None)


def is_placeholder(tensor: object) -> bool:
    """Whether this is one of the tensors without values on which torch.compile and torch.export trace."""
    return type(tensor).__module__.startswith("torch._subclasses")


# Process groups

NEW_PROCESS_GROUP = "torch.distributed.distributed_c10d:_new_process_group_helper"
DEFAULT_STORE = "torch.distributed.distributed_c10d:_get_default_store"


# Trials


# Accelerations


# Kernels

DISPATCH_KEY = "torch:_C.DispatchKey"
DISPATCH_KEY_SET = "torch:_C.DispatchKeySet"
HAS_KERNEL = "torch:_C._dispatch_has_kernel_for_dispatch_key"
KEYS_OF_TENSOR = "torch:_C._dispatch_keys"
KEYS_OF_THREAD = "torch:_C._dispatch_tls_local_include_set"
THREAD_HAS_KEY = "torch:_C._dispatch_tls_is_dispatch_key_included"
FORWARD_AD_LEVEL = "torch.autograd.forward_ad:_current_level"  # -1 outside dual_level()
SET_FRAME_COMPILER = "torch:_C._dynamo.eval_frame.set_eval_frame"
BACKWARD_KEEPS_GRAPH = "torch:_C._autograd._get_current_graph_task_keep_graph"


def plain_dispatch() -> tuple[Any, Any]:
    """Two tests: that a tensor, and that this thread, add nothing to how an operator is dispatched.

    Sparse, nested, negated and wrapped tensors do, and so do modes, tracing and functorch.
    """
    key, key_set, of_tensor, of_thread = map(resolve, (DISPATCH_KEY, DISPATCH_KEY_SET, KEYS_OF_TENSOR, KEYS_OF_THREAD))
    plain, none = key_set(key.CPU), int(key.Undefined)
    for usual in (key.AutogradCPU, key.AutocastCPU, key.ADInplaceOrView, key.BackendSelect):
        plain = plain | key_set(usual)
    module, _, level = FORWARD_AD_LEVEL.partition(":")
    forward_ad = vars(sys.modules[module])
    return (
        lambda tensor: int((of_tensor(tensor) - plain).highestPriorityTypeId()) == none,
        lambda: forward_ad[level] < 0 and int((of_thread() - plain).highestPriorityTypeId()) == none,
    )


def autograd_kernel(operator: Any) -> Any:
    """Calls the kernel that an operator has for autograd on every device, whatever we register for the CPU."""
    key, thread_has = resolve(DISPATCH_KEY), resolve(THREAD_HAS_KEY)
    own = key.Autograd if resolve(HAS_KERNEL)(operator.name(), key.Autograd) else key.CompositeImplicitAutograd
    in_python, elsewhere = key.PythonDispatcher, key.AutogradCUDA

    def call(*args: Any, **kwargs: Any) -> Any:
        kernel = own
        if thread_has(in_python):  # torch.compile and torch.export have kernels of their own
            kernel = operator._dispatch_cache.get(elsewhere) or operator._get_dispatch(elsewhere)
        return kernel(*args, **kwargs) if callable(kernel) else operator._op_dk(kernel, *args, **kwargs)

    return call


def never_compiled(function: Any) -> Any:
    """torch.compile takes up each Python frame that starts under it, even from C++. Not this one, nor its callees."""
    set_compiler = resolve(SET_FRAME_COMPILER)

    def call(*args: Any, **kwargs: Any) -> Any:
        compiler = set_compiler(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_compiler(compiler)

    after_import(SKIP_CODE.partition(":")[0], lambda _: resolve(SKIP_CODE)(call.__code__))
    return call


# Split batches
