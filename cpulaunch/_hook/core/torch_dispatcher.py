"""The private parts of torch's dispatcher and operators. Constants are as in torch_internals.py."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .imports import after_import
from .torch_internals import DISPATCH_KEY, FORWARD_AD_LEVEL, SKIP_CODE, is_placeholder, resolve

IS_JIT_TRACING = "torch:_C._is_tracing"
WITHOUT_OVERRIDES = "torch:_C.DisableTorchFunction"
DISPATCH_KEY_SET = "torch:_C.DispatchKeySet"
HAS_KERNEL = "torch:_C._dispatch_has_kernel_for_dispatch_key"
KEYS_OF_TENSOR = "torch:_C._dispatch_keys"
KEYS_OF_THREAD = "torch:_C._dispatch_tls_local_include_set"
THREAD_HAS_KEY = "torch:_C._dispatch_tls_is_dispatch_key_included"
SET_FRAME_COMPILER = "torch:_C._dynamo.eval_frame.set_eval_frame"
ATTENTION_BACKEND = "torch:_fused_sdp_choice"
CONVOLUTION_BACKEND = "torch:_C._select_conv_backend"  # checks the shapes too
CONVOLUTION_LAYOUT = "torch:_C._conv_determine_backend_memory_format"
IS_VIEW = "torch:Tensor._is_view"
PACKED_PROJECTION = "torch.nn.functional:_in_projection_packed"
GATE_SYMBOLS = (  # in the order of `Torch` in native/gate.c
    "_ZN3c1010Dispatcher13realSingletonEv",
    "_ZN3c1010Dispatcher17findSchemaOrThrowEPKcS2_",
    "_ZNK3c104impl13OperatorEntry20kernelForDispatchKeyENS_11DispatchKeyE",
    *(f"aoti_torch_get_{what}" for what in ("dtype", "numel", "dim", "strides")),
)


def dispatch_key(name: str) -> Any:
    return getattr(resolve(DISPATCH_KEY), name)


def has_kernel(operator: Any, key: str) -> bool:
    return bool(resolve(HAS_KERNEL)(operator.name(), dispatch_key(key)))


def argument_count(operator: Any) -> int:
    return len(operator._schema.arguments)


def call_kernel(operator: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    return operator._op_dk(key, *args, **kwargs)


def current_kernel(operator: Any, key: str) -> Callable[..., Any]:
    """It can still be called when it has been replaced. New in torch 2.9."""
    kernel, keys = resolve("torch:library").get_kernel(operator, key), resolve(DISPATCH_KEY_SET)(dispatch_key(key))
    return lambda *args, **kwargs: kernel.call_boxed(keys, *args, **kwargs)


def recompute_dispatch_table(operator: Any) -> None:
    """torch does so whenever a kernel comes or goes."""
    import warnings

    libraries = resolve("torch:library")
    library = libraries.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(operator, libraries.fallthrough_kernel, "CompositeImplicitAutograd")
    library._destroy()


def tracing_test() -> Callable[[Any], bool]:
    """Whether torch.compile or torch.export traces a call on this tensor, whose sizes must then not be looked at."""
    thread_has, in_python = resolve(THREAD_HAS_KEY), dispatch_key("PythonDispatcher")
    return lambda tensor: thread_has(in_python) or is_placeholder(tensor)


def tracing_keys() -> int:
    """The bits of the dispatch keys of such calls. Old releases do not tell them, and get all."""
    keys = [resolve(DISPATCH_KEY_SET)(dispatch_key(name)) for name in ("Python", "PythonDispatcher")]
    return int((keys[0] | keys[1]).raw_repr()) if hasattr(keys[0], "raw_repr") else -1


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
    if hasattr(plain, "raw_repr"):  # in newer releases, and three times faster
        unusual = ~plain.raw_repr()
        return (
            lambda tensor: not of_tensor(tensor).raw_repr() & unusual,
            lambda: forward_ad[level] < 0 and not of_thread().raw_repr() & unusual,
        )
    return (
        lambda tensor: int((of_tensor(tensor) - plain).highestPriorityTypeId()) == none,
        lambda: forward_ad[level] < 0 and int((of_thread() - plain).highestPriorityTypeId()) == none,
    )


def kernel_of(operator: Any, key: str) -> Callable[..., Any]:
    """Calls the kernel that an operator has for every device, whatever we register for the CPU."""
    own, thread_has, in_python = dispatch_key(key), resolve(THREAD_HAS_KEY), dispatch_key("PythonDispatcher")
    elsewhere = dispatch_key("CUDA" if "Explicit" in key else "AutogradCUDA")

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
