"""With torch_dispatcher.py and torch_classes.py, the only place that names private parts of torch.

A constant is "module:path", for `patch` or `resolve`. A test resolves each, and so fails when torch moves one.
"""

from __future__ import annotations

import sys

from .imports import after_import
from .notices import notices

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


OLDEST = 2, 5  # for accelerations


def is_too_old(torch: Any) -> bool:
    """Says so, since behind a wrapper the launcher cannot know which torch the job has."""
    if too_old := tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST:
        notices.tell(
            f"accelerations need torch {OLDEST[0]}.{OLDEST[1]} or newer; {sys.executable} has {torch.__version__}"
        )
    return too_old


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


def skip_batch(iterator: Any) -> bool:
    """Drops the next indices of a DataLoader's iterator without loading them. False if there are none."""
    return next(iterator._sampler_iter, iterator) is not iterator


def has_persistent_workers(loader: Any) -> bool:
    return getattr(loader, "_iterator", None) is not None


def is_placeholder(tensor: object) -> bool:
    """Whether this is one of the tensors without values on which torch.compile and torch.export trace."""
    return type(tensor).__module__.startswith("torch._subclasses")


# Process groups

NEW_PROCESS_GROUP = "torch.distributed.distributed_c10d:_new_process_group_helper"
DEFAULT_STORE = "torch.distributed.distributed_c10d:_get_default_store"
NEW_REDUCER = "torch.nn.parallel.distributed:DistributedDataParallel._ddp_init_helper"
REGISTER_COMM_HOOK = "torch.distributed:_register_comm_hook"
REGISTER_BUILTIN_COMM_HOOK = "torch.distributed:_register_builtin_comm_hook"


def gloo_backend(group: Any) -> Any:
    """None if the group's CPU tensors go another way."""
    try:
        backend = group._get_backend(sys.modules["torch"].device("cpu"))
    except RuntimeError:
        return None
    return backend if type(backend).__name__ == "ProcessGroupGloo" else None


def gloo_calls() -> int | None:
    """How many collectives, sends and receives this rank has begun. None without a group, or with another backend."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    backends = [gloo_backend(group) for group in c10d._world.pg_map] if c10d else []
    if not backends or None in backends:
        return None
    return sum(int(backend._get_sequence_number_for_group()) for backend in backends)


def timeout_seconds(group: Any) -> float:
    return float(gloo_backend(group).options._timeout.total_seconds())


def may_skip_buckets(ddp: Any) -> bool:
    """Whether a communication hook might not be called for each bucket, in order."""
    return bool(getattr(ddp, "skip_all_reduce_unused_params", False) or getattr(ddp, "_use_python_reducer", False))


def averages_over_active_ranks(ddp: Any) -> bool:
    """As after `join(divide_by_initial_world_size=False)`."""
    join = ddp._join_config
    return bool(join.enable and join.is_first_joinable and not ddp._divide_by_initial_world_size)


# Trials

ARCHIVE_WRITER = "torch:_C.PyTorchFileWriter.__init__"
ARCHIVE_READER = "torch:_C.PyTorchFileReader.__init__"
SAVE_SCRIPT_MODULE = "torch:_C.ScriptModule.save"
SAVE_MOBILE_MODULE = "torch:_C.ScriptModule._save_for_mobile"
SAVE_SCRIPT_FUNCTION = "torch:_C.ScriptFunction.save"
LOAD_SCRIPT_MODULE = "torch:_C.import_ir_module"


# Accelerations

EXTENSION = "torch:_C"
DISPATCH_MODES = "torch:_C._len_torch_dispatch_stack"
INCREMENT_VERSION = "torch.autograd.graph:increment_version"
FORWARD_AD_LEVEL = "torch.autograd.forward_ad:_current_level"  # -1 outside dual_level()
BACKWARD_KEEPS_GRAPH = "torch:_C._autograd._get_current_graph_task_keep_graph"
DISPATCH_KEY = "torch:_C.DispatchKey"
COMPILER_ERROR = "torch._dynamo.exc:TorchDynamoException"


def version(tensor: Any) -> int | None:
    """Rises with each write in place. Tensors made under inference_mode have none."""
    return None if tensor.is_inference() else int(tensor._version)


def mark_written(tensors: list[Any]) -> None:
    """Raise the versions, after a write that torch has not counted."""
    resolve(INCREMENT_VERSION)(tensors)


def buffers_of(module: Any) -> Any:
    return module._buffers


def is_compiled(module: Any) -> bool:
    return type(module).__name__ == "OptimizedModule" or module._compiled_call_impl is not None


def compiled_frames_test(torch: Any) -> Any:
    """A function that is true anywhere inside a compiled function, also between its graphs."""
    return getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)


def make_compiled_backward_safe() -> None:
    from torch._functorch import config

    # The first would forbid retain_graph=True. The second brings a failure forward to where we can retry.
    for name, value in ("donated_buffer", False), ("force_non_lazy_backward_lowering", True):
        if hasattr(config, name):
            setattr(config, name, value)


def restore_step_hooks(optimizer: Any, previous: Any) -> None:
    """For a `step` set on the optimizer itself, which bypasses the step hooks and the scheduler's wrapper."""
    update = optimizer.profile_hook_step(optimizer.step.__func__)

    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._opt_called = True
        return update(self, *args, **kwargs)

    if hasattr(previous, "_wrapped_by_lr_sched"):
        vars(step)["_wrapped_by_lr_sched"] = True
    optimizer.step = step.__get__(optimizer)


def end_persistent_workers(loader: Any, *, if_unfinished: bool) -> bool:
    """With `if_unfinished`, only if the last loop was left early. Returns whether none are left."""
    iterator = loader._iterator
    if not if_unfinished or getattr(iterator, "_rcvd_idx", 0) < getattr(iterator, "_send_idx", 0):
        loader._iterator = None
    return loader._iterator is None


# Split batches

SAVED_TENSOR_HOOKS = "torch:_C._autograd._top_saved_tensors_default_hooks"
FORWARD_GRADIENTS_ON = "torch:_C._is_fwd_grad_enabled"  # false inside an autograd.Function
RUN_BACKWARD = "torch.autograd.graph:_engine_run_backward"
WILL_RUN_NODE = "torch:_C._will_engine_execute_node"
SET_THREADS = "torch:_C.set_num_threads"
FUNCTION_MODES = "torch.overrides:_get_current_function_mode_stack"
TOP_FUNCTION_MODE = "torch.overrides:_get_current_function_mode"
WITHOUT_TOP_FUNCTION_MODE = "torch.overrides:_pop_mode_temporarily"
ANY_GLOBAL_HOOK = "torch.nn.modules.module:_has_any_global_hook"
PROFILING = "torch:_C._autograd._profiler_enabled"
KEYS_AFTER = "torch:_C._dispatch_keyset_full_after"
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MODULE_STATE = ("_modules", "_parameters", "_buffers", "_compiled_call_impl", *MODULE_HOOKS)


def has_hooks(module: Any) -> bool:
    return any(map(vars(module).get, MODULE_HOOKS))


def has_gradient_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_compiled_code(value: object) -> bool:
    """Whether torch.compile has made this function."""
    return isinstance(value, type(resolve)) and "_torchdynamo_orig_callable" in vars(value)


def has_weights(module: Any) -> bool:
    """Unlike `parameters()`, this needs no hash of the module."""
    state = vars(module)
    own = any(weight is not None for _, weight in state.get("_parameters", {}).items())
    return own or any(has_weights(part) for _, part in state.get("_modules", {}).items() if part is not None)


def are_modes_harmless() -> bool:
    """set_default_device("cpu") adds a function mode that changes nothing."""
    return all(str(getattr(mode, "device", "")) == "cpu" for mode in resolve(FUNCTION_MODES)())


def is_observed() -> bool:
    """Whether something follows this thread's operators or modules, and would miss those of other threads."""
    tests = (DISPATCH_MODES, ANY_GLOBAL_HOOK, PROFILING, IN_FUNCTORCH)
    return not are_modes_harmless() or any(resolve(test)() for test in tests) or resolve(FORWARD_AD_LEVEL) >= 0


def use_count(tensor: Any) -> int:
    return int(tensor._use_count())


def after_backend_select(keys: Any) -> Any:
    return keys & resolve(KEYS_AFTER)(resolve(DISPATCH_KEY).BackendSelect)
