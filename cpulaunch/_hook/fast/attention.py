"""scaled_dot_product_attention in cache-sized blocks. The backward pass computes the weights again, so none are kept.

With dropout or a learned mask, torch computes whole matrices. Otherwise it has blocks too, slower at most sizes.
"""

from __future__ import annotations

import math
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from ..core.patching import patch
from ..core.torch_internals import ATTENTION_BACKEND, PACKED_PROJECTION, never_compiled, resolve
from . import native, streams
from .calls import gradients_of, ordinary, ordinary_backward, replace, torchs_own

_OPERATOR = "aten::scaled_dot_product_attention"
_BLOCKED = 1  # SDPBackend.FLASH_ATTENTION
_BLOCK = 64  # queries, as in attention.c
_WIDEST_VECTOR = 16
_PARALLEL_FROM = 32769  # scores
_APART_FROM = 32768  # elements of the keys
FEWEST_QUERIES = 8  # fewer leave most of a vector empty
# Beyond these, torch's own blocks are the better ones.
FEWEST_SCORES, FEWEST_KEYS, MOST_KEY_ELEMENTS = 1 << 18, 32, 1 << 16


class _Options(NamedTuple):
    causal: bool
    scale: float
    p: float
    seed: int


def install() -> None:
    replace(_OPERATOR, _attention)
    patch("kernels", PACKED_PROJECTION, _projecting_apart)


def _projecting_apart(project: Any) -> Any:
    """nn.MultiheadAttention makes queries, keys and values in one product, and pays a dozen copies to part them."""

    def apart(q: Any, k: Any, v: Any, w: Any, b: Any = None) -> Any:
        if k is v and ordinary(q, k, w, b) and k.numel() >= _APART_FROM and torch.is_grad_enabled():
            shared = k.contiguous()
            return project(shared if q is k else q, shared, shared.view_as(k), w, b)  # three products, as v is not k
        return project(q, k, v, w, b)

    return apart


def _attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    p: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if not (
        0 <= p < 1
        and ordinary(q, k, v)
        and (mask is None or (not causal and (ordinary(mask) or ordinary(mask, dtype=torch.bool))))
        and _shapes_fit(q, k, v, mask, enable_gqa)
        and q.shape[-2] >= FEWEST_QUERIES
    ):
        return NotImplemented
    grouping = {"enable_gqa": True} if enable_gqa else {}  # new in torch 2.5
    blocked = resolve(ATTENTION_BACKEND)(q, k, v, mask, p, causal, **grouping) == _BLOCKED
    if (blocked and not (_beats_torchs_blocks(q, k, causal) and _is_like_queries(q))) or not native.load("attention"):
        return NotImplemented
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    options = _Options(causal, scale, p, streams.next_seed() if p else 0)
    mask = None if mask is None else _additive(mask, k.shape[-2], copy=not blocked)
    return _Attention.apply(*map(_with_adjacent_columns, (q, k, v)), mask, options, blocked)


def _beats_torchs_blocks(q: Any, k: Any, causal: bool) -> bool:
    """Only where that was measured: on x86, while a head's keys and values stay in the core's cache."""
    keys, width = k.shape[-2:]
    fits = keys >= FEWEST_KEYS and keys * width <= MOST_KEY_ELEMENTS * (1 + causal)
    return bool(fits and q.numel() // width * keys >= FEWEST_SCORES and native.has_wide_vectors())


def _is_like_queries(q: Any) -> bool:
    """Whether torch's output would be `empty_like(q)`, and that have adjacent columns."""
    return min(q.stride()[:-1]) >= q.shape[-1] > 1 and _follows_the_queries()


@cache
def _follows_the_queries() -> bool:
    """Whether the output of torch's blocked kernel is laid out as the queries are. In old releases it is not."""
    x = torch.zeros(1, 2, 2, 2, dtype=torch.float32, device="cpu")
    return bool(torchs_own(_OPERATOR)(x, x, x).is_contiguous())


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


def _with_adjacent_columns(x: Any) -> Any:
    return x if x.stride(-1) == 1 else x.contiguous()


def _additive(mask: Any, keys: int, copy: bool) -> Any:
    """`copy` is for the calls after which torch lets a script change its mask."""
    if not mask.requires_grad:
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]  # undoes expand()
    mask = mask.expand(*mask.shape[:-1], keys)
    if mask.dtype is torch.bool:
        return mask.new_full(mask.shape, -math.inf, dtype=torch.float32).masked_fill_(mask, 0)
    return mask.clone(memory_format=torch.contiguous_format) if copy else _with_adjacent_columns(mask)


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, mask: Any, options: _Options, like_queries: bool) -> Any:
        ctx.save_for_backward(q, k, v, mask)
        ctx.options = options
        out = torch.empty_like(q) if like_queries else q.new_empty(*q.shape[:-1], v.shape[-1])
        _run(native.load("attention").attention, (q, k, v, mask, out), options)
        return out

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Any) -> Any:
        inputs = q, k, v, mask = ctx.saved_tensors
        if not ordinary_backward(gradient, *inputs):
            reference = partial(_reference, ctx.options)
            return *gradients_of(reference, inputs, [gradient], ctx.needs_input_grad[:4]), None, None
        parts = _parts(q, k)
        dq = _with_adjacent_columns(torch.empty_like(q))
        dk, dv = (_with_adjacent_columns(torch.empty_like(x)) if parts == 1 else _stacked(x, parts) for x in (k, v))
        dmask = q.new_empty(*q.shape[:-1], k.shape[-2]) if ctx.needs_input_grad[3] else None
        tensors = (*inputs, gradient, dq, dk, dv, dmask)
        _run(native.load("attention").attention_backward, tensors, ctx.options, parts)
        if parts > 1:
            dk, dv = dk.view(parts, *k.shape).sum(0), dv.view(parts, *v.shape).sum(0)
        return dq, dk, dv, None if dmask is None else dmask.sum_to_size(mask.shape), None, None


def _threads(q: Any, k: Any) -> int:
    return int(torch.get_num_threads()) if q.shape[:-1].numel() * k.shape[-2] >= _PARALLEL_FROM else 1


def _parts(q: Any, k: Any) -> int:
    """How many tasks share a key head in the backward pass, so that many threads all have work."""
    threads, key_heads = _threads(q, k), k.shape[:-2].numel()
    blocks = q.shape[-3] // k.shape[-3] * math.ceil(q.shape[-2] / _BLOCK)
    return 1 if key_heads % threads == 0 else min(blocks, math.ceil(4 * threads / key_heads))


def _stacked(x: Any, parts: int) -> Any:
    return x.new_empty(parts * x.shape[:-3].numel(), *x.shape[-3:])


def _run(function: Any, tensors: tuple[Any, ...], options: _Options, *more: int) -> None:
    """Fills the structs Sizes and Tensors."""
    q, k, v, *_ = tensors = tuple(x if x is None else _with_adjacent_columns(x) for x in tensors)
    (key_heads, keys, width), value_width, threads = k.shape[-3:], v.shape[-1], _threads(q, k)
    padded = sum(math.ceil(size / _WIDEST_VECTOR) * _WIDEST_VECTOR for size in (width, value_width))
    room = (2 * keys + padded) * _BLOCK + keys * padded
    sizes = (q.shape[:-3].numel(), q.shape[-3], key_heads, q.shape[-2], keys, width, value_width)
    places: list[int] = []
    for x in tensors:
        strides = () if x is None else (0 if size == 1 else stride for size, stride in zip(x.shape, x.stride()))
        places += (0 if x is None else x.data_ptr(), *(0, 0, 0, 0, *strides)[-4:-1])
    scratch = q.new_empty(threads, room)
    function((*sizes, options.causal, threads, room), tuple(places), *options[1:], scratch, *more)


def _reference(options: _Options, q: Any, k: Any, v: Any, mask: Any) -> Any:
    """The same result from torch's operators, which have every derivative."""
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * options.scale
    if options.causal:
        mask = q.new_full(scores.shape[-2:], -math.inf).triu(1)
    if mask is not None:
        scores = scores + mask
    unseen = scores.isneginf().all(-1, keepdim=True)
    factors = torch.empty(scores.mT.shape, dtype=torch.float32, device="cpu")
    heads = factors.shape[:-2].numel()
    native.load("attention").attention_factors(factors, heads, *factors.shape[-2:], options.p, options.seed)
    return (scores.masked_fill(unseen, 0).softmax(-1).masked_fill(unseen, 0) * factors.mT) @ v
