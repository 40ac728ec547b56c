"""The table of torch's operators that families have made an offer for. All other calls are left to torch.

A family's function gets calls from Python, C++ and TorchScript alike, with trailing default arguments left out, and
returns NotImplemented for those that it does not take. No name that a script can see is changed.
"""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ..core import torch_dispatcher as dispatcher
from ..core import torch_internals as internals
from ..core.notices import first_line, notices
from ..core.patching import override_operator
from .gates import Gate

flags: set[str] = set()  # the settings that are on
ran: Counter[str] = Counter()  # the calls that each family has taken
gated = True  # unless the self-check says otherwise

_BELOW, _AT_AUTOGRAD = "CPU", "AutogradCPU"
_IMPLICIT = "CompositeImplicitAutograd"
_ORIGINALS = {
    _BELOW: (_BELOW, "CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd", _IMPLICIT),
    _AT_AUTOGRAD: (_AT_AUTOGRAD, "Autograd", _IMPLICIT),
}
# What a release of torch that we have not seen, or arguments that torch would refuse, may cause in our Python.
_OUR_ERRORS = (AttributeError, TypeError, LookupError, ZeroDivisionError, ctypes.ArgumentError)
_is_jit_tracing = internals.resolve(dispatcher.IS_JIT_TRACING)
_has_plain_keys, _is_plain_thread = dispatcher.plain_dispatch()


class _Offer(NamedTuple):
    family: str
    function: Callable[..., Any]
    argument: int
    smallest: int
    dtypes: Sequence[Any]
    only_strided: bool
    smallest_alone: int
    fuses: bool


class _Kernel:
    def __init__(self, name: str, key: str) -> None:
        operator = _operator(name)
        original = next(each for each in _ORIGINALS[key] if dispatcher.has_kernel(operator, each))
        if (key, original) == (_BELOW, _IMPLICIT) and (name, _AT_AUTOGRAD) not in kernels:
            raise ValueError(f"{name} would lose its derivative, which comes from the operators that it calls")
        self.offers: list[_Offer] = []
        self._name, self._at_autograd, self._gate = name, key == _AT_AUTOGRAD, None
        self._is_traced, self._without_overrides = (
            dispatcher.tracing_test(),
            internals.resolve(dispatcher.WITHOUT_OVERRIDES),
        )
        if key != original:
            self.own = dispatcher.kernel_of(operator, original)
        elif not gated:
            self.own = dispatcher.current_kernel(operator, key)
        register = partial(override_operator, "fast", name, key, dispatcher.never_compiled(self._call))
        if gated:
            self._gate = Gate(operator, key, original, register)
            if key == original:
                self.own = self._gate.call_original
        else:
            register()

    def add(self, offer: _Offer) -> None:
        offers = self.offers = [*self.offers, offer]
        if self._gate:
            alike = {each.argument for each in offers} == {offer.argument}
            smallest: dict[Any, tuple[int, int]] = {}
            for dtype in {dtype for each in offers for dtype in each.dtypes}:
                sizes, alone = zip(*((each.smallest, each.smallest_alone) for each in offers if dtype in each.dtypes))
                smallest[dtype] = (min(sizes), min(alone)) if alike else (1, 0)
            only_strided = alike and all(each.only_strided for each in offers)
            self._gate.let_through(
                offer.argument, smallest, only_strided, dispatcher.tracing_keys() * self._at_autograd
            )

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        # A subclass and a function mode have had their turn, and must not see the operators that ours are made of.
        with self._without_overrides():
            for family, function, argument, smallest, dtypes, _, _, fuses in () if _is_jit_tracing() else self.offers:
                x = args[argument]
                if self._at_autograd and (self._is_traced(x) or (fuses and has_saved_tensor_hooks())):
                    continue
                if getattr(x, "dtype", None) in dtypes and x.numel() >= smallest:
                    try:
                        result = function(*args, **kwargs)
                    except _OUR_ERRORS as error:
                        reason = first_line(error)
                    else:
                        if result is NotImplemented:
                            continue
                        ran[family] += 1
                        return result
                    result = self.own(*args, **kwargs)
                    notices.tell(f"--fast leaves some calls of {self._name} to torch ({reason})")
                    return result
            return self.own(*args, **kwargs)


kernels: dict[tuple[str, str], _Kernel] = {}


def _operator(name: str) -> Any:
    packet, _, overload = name.partition("::")[2].partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _replace(
    key: str,
    name: str,
    function: Callable[..., Any],
    *,
    argument: int = 0,
    smallest: int = 1,
    dtypes: Sequence[Any] = (torch.float32,),
    only_strided: bool = False,
    smallest_alone: int = 0,
    fuses: bool = True,
) -> None:
    """Offer `function` the calls of an operator like "aten::gru.input" whose `argument` has this size and type.

    The gate also keeps back a batch of 1 with under `smallest_alone` elements.
    """
    if (name, key) not in kernels:
        kernels[name, key] = _Kernel(name, key)
    family = getattr(function, "func", function).__module__.removeprefix(f"{__package__}.").partition(".")[0]
    kernels[name, key].add(_Offer(family, function, argument, smallest, dtypes, only_strided, smallest_alone, fuses))


# Below autograd, derivatives, hooks, subclasses and transforms stay torch's, and every tensor is dense and real.
replace_kernel = partial(_replace, _BELOW)
# To fuse operators. The function gives its own gradient, and so takes only `ordinary` calls.
replace_composite = partial(_replace, _AT_AUTOGRAD)


def torchs_own(name: str) -> Callable[..., Any]:
    """The operator as it is without any offer."""
    kernel = kernels.get((name, _AT_AUTOGRAD)) or kernels.get((name, _BELOW))
    return kernel.own if kernel else _operator(name)


def ordinary(*tensors: Any, dtype: Any = torch.float32) -> bool:
    """Whether this is an eager call on dense CPU tensors, which nothing traces, transforms or casts. None passes."""
    if torch.compiler.is_dynamo_compiling() or torch.is_autocast_enabled("cpu") or not _is_plain_thread():
        return False
    for tensor in tensors:
        if tensor is not None and not (
            isinstance(tensor, torch.Tensor) and _has_plain_keys(tensor) and tensor.dtype is dtype
        ):
            return False
    return True


def has_saved_tensor_hooks() -> bool:
    """Then nothing is fused. A checkpoint's two passes must save the same tensors, even if only one is `ordinary`."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            return False
    except RuntimeError:
        return True


def laid_out(x: Any, out: Any) -> Any:
    """`x` in the layout of `out`, which may be overwritten for that."""
    return x if x.stride() == out.stride() else out.copy_(x)


def ordinary_backward(*gradients: Any) -> bool:
    """Whether a backward pass may use C. If not, `gradients_of` gives its result."""
    return not torch.is_grad_enabled() and ordinary(*gradients)


def gradients_of(
    reference: Callable[..., Any], inputs: Sequence[Any], gradients: Sequence[Any], wanted: Sequence[bool]
) -> list[Any]:
    """The gradients of the `wanted` inputs, from running `reference(*inputs)` in torch's operators.

    They can be differentiated again if the inputs come from `ctx.saved_tensors`.
    """
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views, so that a tensor that is given twice, or that another was computed from, gets only its own part.
        inputs = [tensor.view_as(tensor) if want else tensor for tensor, want in zip(inputs, wanted)]
        outputs = reference(*inputs)
    pairs = zip([outputs] if isinstance(outputs, torch.Tensor) else outputs, gradients)
    outputs, gradients = zip(*(pair for pair in pairs if pair[0].requires_grad and pair[1] is not None))
    sources = [tensor for tensor, want in zip(inputs, wanted) if want]
    found = iter(torch.autograd.grad(outputs, sources, gradients, create_graph=create_graph, allow_unused=True))
    return [next(found) if want else None for want in wanted]
