"""--bf16, --compile and --ipex, which apply to a model's whole call."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..core import torch_internals as internals
from ..core.models import intercept_models, is_real_call, record_of
from ..core.notices import first_line, notices
from ..core.patching import patch
from ..core.safety import guarded, say
from ..core.snapshot import Generators, Snapshot
from ..core.tensors import map_tensors, tensors_in

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
SMALL_ELEMENTS = 1 << 16  # every call copies the buffers up to this size, such as batch norm's statistics
FIRST_CALL_BYTES = 256 << 20  # failures come in the first call as a rule, so that one copies weights and inputs too


def install(use: list[str]) -> None:
    shared = Shared(use)
    models: dict[int, Model] = {}

    def call(inner: Callable[..., Any], module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not is_real_call():
            return inner(module, *args, **kwargs)
        return record_of(module, models, partial(Model, shared)).call(inner, module, *args, **kwargs)

    intercept_models("whole_model", call)


class Shared:
    """What holds for all models of the process."""

    def __init__(self, use: list[str]) -> None:
        self.use = use
        self.ipex: Callable[[Any], bool] | None = None
        self._took_a_backward = self._second_order = False
        if "bf16" in use:
            # NumPy has no bf16, and hooks hand the script activations from inside the model.
            patch("whole_model", "torch:Tensor.numpy", lambda numpy: lambda x, /, **how: numpy(_widened(x), **how))
        if "compile" in use:
            patch("whole_model", "torch.autograd:grad", partial(self._watching, position=4, ends_step=False))
            patch("whole_model", "torch.autograd:backward", partial(self._watching, position=3, ends_step=True))
        if "ipex" in use:
            from .ipex import Ipex

            self.ipex = guarded(Ipex().optimize, "--ipex")

    def _watching(self, differentiate: Callable[..., Any], position: int, ends_step: bool) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("create_graph") or any(args[position : position + 1]):
                self._second_order = True
                notices.tell("--compile is off: the script differentiates twice (create_graph=True)")
            self._took_a_backward |= ends_step
            return differentiate(*args, **kwargs)

        return watched

    def allows(self, name: str, inputs: list[Any]) -> bool:
        if name == "bf16":  # unless the script chose its precision
            return not (torch.is_autocast_enabled("cpu") or any(tensor.dtype is torch.bfloat16 for tensor in inputs))
        # A compiled graph cannot be differentiated twice, so the first step runs plain and shows if it is. An input
        # made to require a gradient announces a penalty, which may be due only every few steps.
        penalty = any(tensor.requires_grad and tensor.is_leaf for tensor in inputs)
        return not torch.is_grad_enabled() or (self._took_a_backward and not self._second_order and not penalty)


class _Before(Snapshot):
    """A model as it is before a call."""

    def __init__(self, model: Any, inputs: list[Any], first_call: bool) -> None:
        super().__init__()
        self._generators, budget = Generators(), FIRST_CALL_BYTES if first_call else 0
        self._buffers: list[tuple[Any, dict[str, Any]]] = []
        for module in model.modules():
            buffers = internals.buffers_of(module)
            self._buffers += [(buffers, dict(buffers.items()))] if buffers else []
            for value in (vars(module), buffers, *(vars(module).values() if first_call else ())):
                if isinstance(value, (dict, list)):  # a ScriptModule's buffers are neither
                    self.keep_container(value)
        own = [buffer for _, buffers in self._buffers for buffer in buffers.values() if buffer is not None]
        for index, tensor in enumerate([*own, *inputs, *(model.parameters() if first_call else ())]):
            size, small = tensor.numel() * tensor.element_size(), index < len(own) and tensor.numel() <= SMALL_ELEMENTS
            afforded = size <= budget and (isinstance(tensor, torch.nn.Parameter) or not tensor.requires_grad)
            budget -= size * afforded
            self.keep_tensor(tensor, copy=small or afforded)

    def restore(self) -> bool:
        self._generators.restore()
        return super().restore()

    def widen_new_buffers(self) -> None:
        """An activation stored as a buffer would take bf16 to checkpoints."""
        for buffers, before in self._buffers:
            for name, buffer in buffers.items():
                if buffer is not None and buffer is not before.get(name):
                    buffers[name] = _widened(buffer)


class Model:
    """Our record of one module. It holds no reference to the module, and the module none to it."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._fitting: list[str] | None = None
        self._called = False
        self._compiled: Callable[..., Any] | None = None
        self._awaits_ipex = shared.ipex is not None

    def call(self, plain: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            use, inputs = self._choose(module, (args, kwargs))
            snapshot = _Before(module, inputs, first_call=not self._called) if use else None
        except Exception as error:
            notices.tell(f"{type(module).__name__} runs without {_flags(self._shared.use)} ({first_line(error)})")
            self._fitting, self._awaits_ipex, snapshot = [], False, None
        if snapshot is None:
            return plain(module, *args, **kwargs)
        self._called = True
        failed: dict[str, str] = {}
        while True:
            try:
                result = self._attempt(
                    use, snapshot, self._compile() if "compile" in use else plain, module, args, kwargs
                )
                break
            except Exception as error:
                cause = _cause(error, use)
                if cause is None:
                    raise
                if not snapshot.restore():
                    say(f"{type(module).__name__} failed and cannot be retried; try without --{cause}")
                    raise
                use.remove(cause)
                failed[cause] = first_line(error)
        for name, reason in failed.items():
            self._fitting = [other for other in self._fitting or () if other != name]
            notices.tell(f"{type(module).__name__} goes on without --{name}, which does not fit ({reason})")
        return result

    def _choose(self, module: Any, arguments: object) -> tuple[list[str], list[Any]]:
        """The accelerations for this call, and the tensors among its arguments."""
        if (self._fitting == [] and not self._awaits_ipex) or not _is_real_work(inputs := tensors_in(arguments)):
            return [], []
        if self._fitting is None:
            if any(map(torch.nn.parameter.is_lazy, _tensors_of(module))):
                return [], []
            self._fitting = [name for name in _suiting(module) if name in self._shared.use]
        if self._awaits_ipex and self._shared.ipex:
            self._awaits_ipex = self._shared.ipex(module) is False
        return [name for name in self._fitting if self._shared.allows(name, inputs)], inputs

    def _compile(self) -> Callable[..., Any]:
        """Without torch's wrapper module, which would rename every key of a checkpoint."""
        if self._compiled is None:
            internals.make_compiled_backward_safe()
            # torch allows each code object only a few compilations, so each model gets its own.
            self._compiled = torch.compile(types.FunctionType(_call.__code__.replace(), globals()))
        return self._compiled

    @staticmethod
    def _attempt(use: list[str], snapshot: _Before, call: Any, module: Any, args: Any, kwargs: Any) -> Any:
        if "bf16" not in use:
            return call(module, *args, **kwargs)
        # Autocast's cache would hand a weight that was cast under no_grad to a later use that needs its gradient.
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            result = call(module, *args, **kwargs)
        snapshot.widen_new_buffers()
        return map_tensors(_widened, result)


def _call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


def _cause(error: Exception, use: list[str]) -> str | None:
    """The acceleration that the error itself names. Any other error is the script's."""
    compiler_loaded = internals.COMPILER_ERROR.partition(":")[0] in sys.modules
    if "compile" in use and compiler_loaded and isinstance(error, internals.resolve(internals.COMPILER_ERROR)):
        return "compile"
    return "bf16" if "bf16" in use and "bfloat16" in str(error).lower() else None


def _tensors_of(module: Any) -> list[Any]:
    # torch walks modules through a set. A dataclass has no hash, and so has no weights that a script could train.
    return [*module.parameters(), *module.buffers()] if type(module).__hash__ is not None else []


def _suiting(module: Any) -> list[str]:
    weights = [tensor for tensor in _tensors_of(module) if isinstance(tensor, torch.nn.Parameter)]
    compiled = internals.is_compiled(module) or isinstance(module, torch.jit.ScriptModule)
    suits = {
        "compile": weights and not compiled and next(module.children(), None) is not None,
        "bf16": {weight.dtype for weight in weights if weight.is_floating_point()} == {torch.float32},
    }
    return [name for name in suits if suits[name]]


def _widened(tensor: Any) -> Any:
    return tensor.float() if tensor.dtype is torch.bfloat16 else tensor


def _is_real_work(inputs: list[Any]) -> bool:
    """Not a transform or an export, which must see the script's own model."""
    plain = all(type(tensor) in _PLAIN_TENSORS and tensor.is_cpu for tensor in inputs)
    return plain and not internals.resolve(internals.IN_FUNCTORCH)()


def _flags(names: list[str]) -> str:
    return " and ".join("--" + name for name in names)
