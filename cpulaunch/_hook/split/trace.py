"""Records the operators of a call that runs whole."""

from __future__ import annotations

import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..core import torch_internals
from .nested import Refusal, explain, flatten, mapped

# They tell about a tensor, and nothing of its values. What Python makes of a size shows in the operators after.
QUERIES = frozenset(
    """shape size dim ndim ndimension len numel nelement dtype device layout requires_grad stride element_size
    is_contiguous is_floating_point is_complex is_cpu is_cuda is_meta is_mps is_xpu is_nested is_sparse is_quantized
    result_type hash _set_grad_enabled""".split()  # noqa: SIM905
)
_IN_PLACE = frozenset("iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor setitem".split())  # noqa: SIM905
HOOKS = "it has hooks, which would see a part of the batch"
SETTINGS = "it changes a setting of the whole process, such as torch.backends, which shards cannot share"
_VIEW_OR_COPY = ("reshape", "reshape_as", "flatten", "contiguous")
_names: dict[Any, tuple[str, bool]] = {}
_saved_tensor_hooks = torch_internals.resolve(torch_internals.SAVED_TENSOR_HOOKS)
_forward_gradients_on = torch_internals.resolve(torch_internals.FORWARD_GRADIENTS_ON)


def name_of(function: Any) -> tuple[str, bool]:
    """One name for a function, its method and its in-place form; and whether it is the last."""
    if function not in _names:
        name, owner = getattr(function, "__name__", "?"), getattr(function, "__self__", None)
        home = getattr(function, "__module__", None) or "torch"
        if name in ("__get__", "__set__"):
            name = getattr(getattr(owner, "fget", owner), "__name__", "?") + ("=" if name == "__set__" else "")
        if home.partition(".")[0] != "torch" or home.startswith("torch._ops"):
            name = f"{home}.{name}"
        if name.startswith("__"):
            name = name.strip("_").replace("rand", "and")
            _names[function] = name[1:] if name in _IN_PLACE and name != "setitem" else name, name in _IN_PLACE
        else:
            _names[function] = name if name == "requires_grad_" else name.rstrip("_"), name.endswith("_")
    return _names[function]


def check_autograd() -> None:
    """What runs again in the backward pass, or has one of its own, is out of our sight."""
    if not _forward_gradients_on() and not torch.is_inference_mode_enabled():
        raise Refusal("it uses an autograd.Function, whose backward pass cannot be checked")
    if _saved_tensor_hooks(False):
        raise Refusal("it uses activation checkpointing, or other hooks on saved tensors")


def settings() -> tuple[Any, ...]:
    """Those of the whole process that a forward pass may change for a while. Threads would restore each other's."""
    cuda, mkldnn, cudnn = torch.backends.cuda, torch.backends.mkldnn, torch.backends.cudnn
    return (
        (cuda.flash_sdp_enabled(), cuda.math_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        (mkldnn.enabled, mkldnn.deterministic, mkldnn.matmul.fp32_precision, cudnn.enabled),
        (torch.get_default_dtype(), torch.get_deterministic_debug_mode(), torch.backends.mha.get_fastpath_enabled()),
    )


def check_tensor(tensor: Any) -> None:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    if not plain or tensor.layout is not torch.strided or not tensor.is_cpu or tensor.is_nested or tensor.is_quantized:
        raise Refusal("it uses a tensor that is not a plain, dense one on the CPU")


def storage(tensor: Any) -> object:
    """The same for a tensor and its views."""
    return StorageWeakRef(tensor.untyped_storage())


class _Thread(threading.local):
    mode: Mode | None = None


running = _Thread()


class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Sees each operator that a model calls from Python in this thread."""

    refusal = ""

    def run(self, call: Callable[[], Any]) -> Any:
        running.mode = self
        try:
            with self:
                return call()
        finally:
            running.mode = None

    def attempt(self, action: Callable[..., None], *args: Any) -> None:
        action(*args)


def check_layer(call: Callable[..., Any], module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a module from within a model."""

    def check() -> None:
        if torch_internals.has_hooks(module):
            raise Refusal(HOOKS)
        # Under a mode this class gives up a fast path, whose results differ where the batch is padded.
        padded = kwargs.get("src_key_padding_mask", args[2] if len(args) > 2 else None) is not None
        if (
            isinstance(module, torch.nn.TransformerEncoder)
            and padded
            and not module.training
            and module.use_nested_tensor
        ):
            raise Refusal("nn.TransformerEncoder evaluates padded batches as nested tensors")

    if mode := running.mode:
        mode.attempt(check)
    if not (mode and mode.refusal) or torch_internals.resolve(torch_internals.TOP_FUNCTION_MODE)() is not mode:
        return call(module, *args, **kwargs)
    with torch_internals.resolve(torch_internals.WITHOUT_TOP_FUNCTION_MODE)():
        return call(module, *args, **kwargs)


class Ref:
    """One mention of a tensor. `number` is the same in all mentions of it."""

    __slots__ = ("dtype", "number", "requires_grad", "shape")

    def __init__(self, number: int, tensor: Any) -> None:
        self.number, self.dtype, self.requires_grad = number, tensor.dtype, tensor.requires_grad
        self.shape: tuple[int, ...] = tuple(tensor.shape)


class Step:
    """One call of an operator, with a Ref in place of each tensor."""

    __slots__ = ("args", "deferred", "function", "kwargs", "name", "operands", "result", "results", "strides", "view")
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    strides: tuple[int, ...]  # of the first result

    def __init__(self, function: Any, name: str) -> None:
        self.function, self.name = function, name
        self.operands: list[Ref] = []
        self.results: list[Ref] = []
        self.deferred = False  # it writes to a buffer, which is done once, when all shards have succeeded
        self.view: bool | None = None  # whether it gave a view, where a later write would show the difference

    def arg(self, position: int, name: str, default: Any = None) -> Any:
        return argument(self.args, self.kwargs, position, name, default)


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str, default: Any = None) -> Any:
    if position < len(args):
        return args[position]
    return kwargs.get(name, kwargs.get("axis", default) if name == "dim" else default)


class Numbers:
    """The number of each tensor. It keeps none alive, and is not misled when a new one gets a dead one's id."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, int]] = {}

    def get(self, tensor: Any) -> int | None:
        known = self._known.get(id(tensor))
        return known[1] if known and known[0]() is tensor else None

    def note(self, tensor: Any, number: int) -> None:
        self._known[id(tensor)] = weakref.ref(tensor), number

    def held_by_python(self) -> set[int]:
        # Two references are this loop's, and one is torch's while its graph holds the tensor.
        return {
            number
            for reference, number in self._known.values()
            if (tensor := reference()) is not None
            and sys.getrefcount(tensor) > 2 + (torch_internals.use_count(tensor) > 1)
        }


class Trace:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.inputs: list[Ref] = []
        self.outputs: list[Ref] = []
        self.structure: tuple[Any, ...] = ()  # of the result
        self.strides: dict[int, tuple[int, ...]] = {}  # of the outputs, which decide what `view` accepts
        self.outside: dict[int, Any] = {}  # weak references to what is no argument, nor made by the call, like weights
        self.reached: dict[int, set[int]] = {}  # the inputs, weights and other outputs that an output's gradient meets


class Recorder(Mode):
    """Changes nothing of the call. It stops recording at the first reason not to split."""

    def __init__(self, inputs: list[Any]) -> None:
        super().__init__()
        self.trace = Trace()
        self._numbers, self._count = Numbers(), 0
        self._settings, self._filters = settings(), warnings.filters
        self._given: dict[int, Any] = {}
        self._given_storages: set[object] = set()
        self._versions: dict[object, int | None] = {}
        self._deferred: set[object] = set()
        self._reshapes: dict[object, list[tuple[Step, bool]]] = {}
        self.trace.inputs = [self._ref(tensor, made=False) for tensor in inputs]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.refusal or name_of(function)[0] in QUERIES:
            return function(*args, **kwargs)
        step, operands = Step(function, name_of(function)[0]), list[Any]()
        self.attempt(self._before, step, args, kwargs, operands)
        try:
            result = function(*args, **kwargs)
        except BaseException:
            self.refusal = self.refusal or f"it catches an error of {step.name}"
            raise
        self.attempt(self._after, step, operands, result)
        return result

    def attempt(self, action: Callable[..., None], *args: Any) -> None:
        try:
            if not self.refusal:
                action(*args)
        except (Refusal, Exception) as reason:
            self.refusal = explain(reason, "its operators cannot be followed")

    def _ref(self, tensor: Any, made: bool) -> Ref:
        number = self._numbers.get(tensor)
        if number is None:
            check_tensor(tensor)
            number, self._count = self._count, self._count + 1
            self._numbers.note(tensor, number)
            self._versions[storage(tensor)] = torch_internals.version(tensor)
            if not made:
                self._given[number] = tensor
                self._given_storages.add(storage(tensor))
        return Ref(number, tensor)

    def _before(self, step: Step, args: Any, kwargs: Any, operands: list[Any]) -> None:
        def mention(tensor: Any) -> Ref:
            operands.append(tensor)
            step.operands.append(self._ref(tensor, made=False))
            return step.operands[-1]

        check_autograd()
        if settings() != self._settings or warnings.filters is not self._filters:
            raise Refusal(SETTINGS)
        step.args, step.kwargs = mapped((args, kwargs), mention)
        if self._written(operands):
            raise Refusal("something that torch does not show writes to a tensor")

    def _written(self, tensors: list[Any]) -> list[Any]:
        versions = map(torch_internals.version, tensors)
        return [t for t, now in zip(tensors, versions) if now != self._versions.setdefault(storage(t), now)]

    def _after(self, step: Step, operands: list[Any], result: Any) -> None:
        def mention(tensor: Any) -> Ref:
            step.results.append(self._ref(tensor, made=True))
            return step.results[-1]

        # Tensors made under inference_mode have no version, and batch norm raises none.
        written = self._written(operands) + operands[: name_of(step.function)[1] or bool(step.kwargs.get("inplace"))]
        if step.name == "batch_norm" and step.arg(5, "training"):
            written += [t for t, ref in zip(operands, step.operands) if ref in step.args[1:3]]
            step.deferred = True
        elif step.name == "add" and written and len(operands) == 1 and step.operands[0].number in self._given:
            step.deferred = not operands[0].is_floating_point() and not operands[0].dim()  # it counts batches
        step.result = mapped(result, mention)
        if step.kwargs.get("out") is not None:
            raise Refusal(f"it calls {step.name} with out=")
        if self._deferred & ({*map(storage, operands)} - {*map(storage, written if step.deferred else ())}):
            raise Refusal("it reads a buffer that it has updated")
        for tensor in written:
            self._note_write(step, tensor)
        if isinstance(result, torch.Tensor):
            step.strides = result.stride()
            if step.name in _VIEW_OR_COPY:
                for key in {storage(result), storage(operands[0])}:
                    self._reshapes.setdefault(key, []).append((step, storage(result) == storage(operands[0])))
        self.trace.steps.append(step)

    def _note_write(self, step: Step, tensor: Any) -> None:
        key = storage(tensor)
        self._versions[key] = torch_internals.version(tensor)
        if step.deferred:
            self._deferred.add(key)
        elif key in self._given_storages:
            raise Refusal(f"{step.name} writes to a buffer, weight or argument")
        for reshape, view in self._reshapes.pop(key, ()):
            reshape.view = view

    def finish(self, result: Any) -> None:
        trace = self.trace
        trace.structure, outputs = flatten(result)
        trace.outputs = [self._ref(tensor, made=False) for tensor in outputs]
        arguments = {ref.number for ref in trace.inputs}
        trace.outside = {number: weakref.ref(t) for number, t in self._given.items() if number not in arguments}
        if self._written(outputs):
            raise Refusal("something that torch does not show writes to a tensor")
        if self._numbers.held_by_python() - self._given.keys() - {ref.number for ref in trace.outputs}:
            raise Refusal("it keeps a tensor that it has computed")
        made = {ref.number: t for ref, t in zip(trace.outputs, outputs) if ref.number not in self._given}
        if len({*map(storage, made.values())} - self._given_storages) < len(made):
            raise Refusal("it returns a view of another result, an argument or a weight")
        trace.strides = {number: torch.empty_like(tensor).stride() for number, tensor in made.items()}
        if any(tensor.requires_grad and tensor.is_leaf for tensor in made.values()):
            raise Refusal("it returns a new leaf of autograd")
        given, ends = _edges(self._given), _edges(made)
        trace.reached = {number: _reached(edge[0], given, ends) for edge, number in ends.items()}


def _edges(tensors: dict[int, Any]) -> dict[tuple[Any, int], int]:
    edge = torch.autograd.graph.get_gradient_edge
    wanted = torch.is_grad_enabled() or any(tensor.grad_fn for tensor in tensors.values())
    return {edge(tensor)[:2]: number for number, tensor in tensors.items() if wanted and tensor.requires_grad}


def _reached(node: Any, given: dict[tuple[Any, int], int], ends: dict[tuple[Any, int], int]) -> set[int]:
    found, seen, pending = set(), set(), [node]
    while pending:
        for edge in pending.pop().next_functions:
            if edge in given or edge in ends:
                found.add(given[edge] if edge in given else ends[edge])
            if edge[0] is not None and edge not in given and edge[0] not in seen:
                seen.add(edge[0])
                pending.append(edge[0])
    return found
