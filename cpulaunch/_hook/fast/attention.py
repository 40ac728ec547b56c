"""scaled_dot_product_attention in cache-sized blocks. The backward pass computes the weights again, so none are kept.

Where torch has blocks too, ours replace its kernel. With dropout or a learned mask it computes whole matrices, in
several operators, which ours fuse.
"""

from __future__ import annotations

import math
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from ..core.patching import patch
from ..core.torch_dispatcher import ATTENTION_BACKEND, PACKED_PROJECTION, never_compiled
from ..core.torch_internals import resolve
from . import dropout, native, streams, timing
from .operators import (
    flags,
    gradients_of,
    has_saved_tensor_hooks,
    ordinary,
    ordinary_backward,
    replace_composite,
    replace_kernel,
    torchs_own,
)

_IN_BLOCKS = "aten::_scaled_dot_product_flash_attention_for_cpu"
_IN_MATRICES = torch.ops.aten._scaled_dot_product_attention_math
_FLASH = 1  # SDPBackend.FLASH_ATTENTION
_APART_FROM = 32768  # elements of the keys
SMALLEST = 2048  # elements of the queries
FEWEST_QUERIES = 8  # fewer leave most of a vector empty
_MOST_TIMED = 1 << 24  # scores; torch's whole matrices of more would raise the job's peak memory
# Beyond these, torch's own blocks were the better ones on x86, and so are the fixed choice.
FEWEST_SCORES, FEWEST_KEYS, MOST_KEY_ELEMENTS = 1 << 18, 32, 1 << 16


class _Options(NamedTuple):
    causal: bool
    scale: float | None
    p: float = 0.0
    seed: int = 0


def install() -> None:
    replace_kernel(_IN_BLOCKS, _in_blocks, smallest=SMALLEST)
    replace_kernel(f"{_IN_BLOCKS}_backward", _in_blocks_backward, smallest=SMALLEST)
    replace_composite("aten::scaled_dot_product_attention", _fused, smallest=SMALLEST, dtypes=dropout.DTYPES)
    patch("fast", PACKED_PROJECTION, _projecting_apart)


def _projecting_apart(project: Any) -> Any:
    """nn.MultiheadAttention makes queries, keys and values in one product, and pays a dozen copies to part them."""

    def apart(q: Any, k: Any, v: Any, w: Any, b: Any = None) -> Any:
        if k is v and ordinary(q, k, w, b) and k.numel() >= _APART_FROM and not has_saved_tensor_hooks():
            shared = k.contiguous()
            return project(shared if q is k else q, shared, shared.view_as(k), w, b)  # three products, as v is not k
        return project(q, k, v, w, b)

    return apart


def _in_blocks(
    q: Any, k: Any, v: Any, p: float = 0.0, causal: bool = False, *, attn_mask: Any = None, scale: Any = None
) -> Any:
    if p or not _fits_blocks(q, k, v, attn_mask) or torch.empty_like(q).stride(-1) != 1:
        return NotImplemented

    def ours() -> Any:
        out, log_sums = torch.empty_like(q) if _follows_the_queries() else _heads_inside(q), _heads_inside(q[..., 0])
        native.attention(_described(q, k, v, attn_mask, _Options(causal, scale), out, log_sums[..., None]))
        return out, log_sums

    key, likely = (q.shape, k.shape, causal, attn_mask is None), _likely_wins(q, k, causal)
    return timing.if_faster(_IN_BLOCKS, key, ours, q, k, v, p, causal, attn_mask=attn_mask, scale=scale, likely=likely)


def _in_blocks_backward(
    gradient: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    log_sums: Any,
    p: float,
    causal: bool,
    *,
    attn_mask: Any = None,
    scale: Any = None,
) -> Any:
    whole = gradient.shape == out.shape == q.shape and log_sums.shape == q.shape[:-1]
    if p or not whole or not _fits_blocks(q, k, v, attn_mask):
        return NotImplemented

    def ours() -> Any:
        gradients = [_heads_inside(x) for x in (q, k, v)]
        described = _described(q, k, v, attn_mask, _Options(causal, scale), out, log_sums[..., None])
        native.attention_backward(described, *map(_heads, (gradient, *gradients, None)))
        return tuple(gradients)

    key, likely = (q.shape, k.shape, causal, attn_mask is None), _likely_wins(q, k, causal)
    args = gradient, q, k, v, out, log_sums, p, causal
    return timing.if_faster(f"{_IN_BLOCKS}_backward", key, ours, *args, attn_mask=attn_mask, scale=scale, likely=likely)


def _fits_blocks(q: Any, k: Any, v: Any, mask: Any) -> bool:
    if not (q.dim() == 4 and k.shape == v.shape and _shapes_fit(q, k, v, mask, grouped=True)):
        return False
    return q.shape[-2] >= FEWEST_QUERIES and all(x is None or x.dtype is torch.float32 for x in (q, k, v, mask))


def _likely_wins(q: Any, k: Any, causal: bool) -> bool:
    keys, width = k.shape[-2:]
    in_cache = keys >= FEWEST_KEYS and keys * width <= MOST_KEY_ELEMENTS * (1 + causal)
    return bool(in_cache and q.numel() // width * keys >= FEWEST_SCORES and native.has_wide_vectors())


def _heads_inside(x: Any) -> Any:
    """Empty, and laid out as [batch, row, head, ...]."""
    return x.new_empty(x.transpose(1, 2).shape).transpose(1, 2)


@cache
def _follows_the_queries() -> bool:
    """Whether the output of torch's blocked kernel is laid out as the queries are. In old releases it is not."""
    x = torch.zeros(1, 2, 2, 2, dtype=torch.float32, device="cpu")
    return bool(torchs_own(_IN_BLOCKS)(x, x, x)[0].is_contiguous())


def _fused(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    p: float = 0.0,
    causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    if not (
        0 <= p < 1
        and resolve(ATTENTION_BACKEND)(q, k, v, mask, p, causal, enable_gqa=enable_gqa) != _FLASH
        and ordinary(q, k, v, dtype=q.dtype)
        and (mask is None or (not causal and any(ordinary(mask, dtype=each) for each in (q.dtype, torch.bool))))
        and _shapes_fit(q, k, v, mask, enable_gqa)
        and q.shape[-2] >= FEWEST_QUERIES
        # The mask must be the one that a call which is left to torch gets.
        and (not p or ("fast_dropout" in flags and q.shape[:-1].numel() * k.shape[-2] >= dropout.smallest()))
    ):
        return NotImplemented

    def ours(q: Any, k: Any, v: Any, mask: Any = mask, p: float = 0.0) -> Any:
        options = _Options(causal, scale, p, streams.next_seed() if p else 0)
        return _Fused.apply(*map(_copy, (q, k, v)), mask if mask is None else _additive(mask), options).to(q.dtype)

    def torchs(q: Any, k: Any, v: Any, mask: Any = mask) -> Any:
        return _IN_MATRICES(q, k, v, mask if mask is None else _additive(mask), 0.0, causal, enable_gqa=enable_gqa)[0]

    # Timed without dropout, which would draw from the script's generator.
    if q.shape[:-1].numel() * k.shape[-2] <= _MOST_TIMED:
        tensors = (q, k, v) if mask is None or not mask.requires_grad else (q, k, v, mask)
        key = q.shape, k.shape, v.shape[-1], causal, mask is None, str(q.dtype)
        if not timing.wins("attention", key, timing.step(ours, tensors), timing.step(torchs, tensors)):
            return NotImplemented
    return ours(q, k, v, mask, p)


def _copy(x: Any) -> Any:
    """In fp32, as torch's operators make it: a script may go on to fill its cache of keys."""
    return x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _shapes_fit(q: Any, k: Any, v: Any, mask: Any, grouped: bool) -> bool:
    if not (q.dim() == k.dim() == v.dim() in (3, 4) and q.numel() and k.numel() and v.numel()):
        return False
    heads, key_heads, scores = q.shape[-3], k.shape[-3], (*q.shape[:-1], k.shape[-2])
    return (
        (q.shape[:-3], q.shape[-1], v.shape[:-1]) == (k.shape[:-3], k.shape[-1], k.shape[:-1])
        and (heads % key_heads == 0 if grouped else key_heads in (1, heads))
        and (mask is None or 2 <= mask.dim() <= q.dim())
        and (mask is None or all(size in (1, whole) for size, whole in zip(mask.shape[::-1], scores[::-1])))
    )


def _additive(mask: Any) -> Any:
    if not mask.requires_grad:
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]  # undoes expand()
    if mask.dtype is torch.bool:
        return mask.new_full(mask.shape, -math.inf, dtype=torch.float32).masked_fill_(mask, 0)
    return _copy(mask)


class _Fused(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, mask: Any, options: _Options) -> Any:
        ctx.save_for_backward(q, k, v, mask)
        ctx.options = options
        out = q.new_empty(*q.shape[:-1], v.shape[-1])
        native.attention(_described(q, k, v, mask, options, out))
        return out

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Any) -> Any:
        inputs = q, k, v, mask = ctx.saved_tensors
        if not ordinary_backward(gradient, *inputs):
            reference = partial(_reference, ctx.options)
            return *gradients_of(reference, inputs, [gradient], ctx.needs_input_grad[:4]), None
        gradients = [x.new_empty(x.shape) for x in (q, k, v)]
        dmask = q.new_empty(*q.shape[:-1], k.shape[-2]) if ctx.needs_input_grad[3] else None
        native.attention_backward(_described(q, k, v, mask, ctx.options), *map(_heads, (gradient, *gradients, dmask)))
        return *gradients, None if dmask is None else dmask.sum_to_size(mask.shape), None


def _heads(x: Any) -> Any:
    if x is None:
        return native.Heads()
    x = x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()
    strides = (0 if size == 1 else stride for size, stride in zip(x.shape, x.stride()))
    return native.Heads(x, *(0, 0, *strides)[-4:-1])


def _described(q: Any, k: Any, v: Any, mask: Any, options: _Options, *results: Any) -> Any:
    (key_heads, keys, width), (causal, scale, p, seed) = k.shape[-3:], options
    sizes = q.shape[:-3].numel(), q.shape[-3], key_heads, q.shape[-2], keys, width, v.shape[-1]
    tensors = map(_heads, (q, k, v, mask if mask is None else mask.expand(*mask.shape[:-1], keys), *results))
    return native.Attention(*sizes, causal, width**-0.5 if scale is None else scale, p, seed, *tensors)


def _reference(options: _Options, q: Any, k: Any, v: Any, mask: Any) -> Any:
    """The same result from torch's operators, which have every derivative."""
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if options.scale is None else options.scale)
    if options.causal:
        mask = q.new_full(scores.shape[-2:], -math.inf).triu(1)
    if mask is not None:
        scores = scores + mask
    unseen = scores.isneginf().all(-1, keepdim=True)
    factors = dropout.dropped(torch.ones(scores.shape, dtype=torch.float32, device="cpu"), options.p, options.seed)[0]
    return (scores.masked_fill(unseen, 0).softmax(-1).masked_fill(unseen, 0) * factors) @ v


def samples() -> list[Any]:
    attend, qkv = torch.nn.functional.scaled_dot_product_attention, list(torch.randn(3, 2, 3, 211, 20))
    found = [(attend, (*(x[:, :, :70] for x in qkv), torch.randn(70, 70)))]
    return found + [(partial(attend, is_causal=True), qkv)] * native.has_wide_vectors()
