"""Decides which calls of an operator are ours, and leaves all others to torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core import torch_internals
from ..core.patching import override_operator
from ..core.torch_internals import never_compiled

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_has_plain_keys, _is_plain_thread = torch_internals.plain_dispatch()


def ordinary(*tensors: Any, dtype: Any = torch.float32) -> bool:
    """Whether this is an eager call on dense CPU tensors, which nothing traces, transforms or casts. None passes."""
    if torch.compiler.is_dynamo_compiling() or torch.is_autocast_enabled("cpu") or not _is_plain_thread():
        return False
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) in _PLAIN_TYPES and tensor.dtype is dtype and tensor.is_cpu and _has_plain_keys(tensor)
        ):
            return False
    return True


def replace(operator: str, function: Callable[..., Any]) -> None:
    """Offer each call of an operator like "aten::gru.input" to `function`, which may return NotImplemented.

    It stands where autograd does, so it gives its own gradient. It gets calls from Python, C++ and TorchScript
    alike, with trailing default arguments left out. No name that a script can see is changed.
    """
    own = torchs_own(operator)

    @never_compiled
    def kernel(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return own(*args, **kwargs) if result is NotImplemented else result

    override_operator("kernels", operator, "AutogradCPU", kernel)


def torchs_own(operator: str) -> Callable[..., Any]:
    """The operator as it is without `replace`, with its derivatives."""
    name, _, overload = operator.partition("::")[2].partition(".")
    return torch_internals.autograd_kernel(getattr(getattr(torch.ops.aten, name), overload or "default"))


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
