"""Says of each operator that we know along which dimensions it works on one slice at a time.

A rule labels the dimensions of the operands and results, as einsum does. Dimensions with one label can be cut
together. One labelled None cannot be cut, nor can any of a tensor that the rule leaves out.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from .nested import Refusal
from .trace import Ref, Step

Labels = dict[Ref, Sequence[Hashable]]
Rule = Callable[[Step], Labels]
RULES: dict[str, Rule] = {}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


RESHAPES = _names("view reshape view_as reshape_as flatten unflatten ravel squeeze unsqueeze")
FACTORIES = _names("zeros ones empty full rand randn new_zeros new_ones new_empty new_full")
SIZED = FACTORIES | _names("view reshape unflatten expand broadcast_to repeat arange")  # their arguments hold sizes
RANDOM = _names("rand randn rand_like randn_like normal uniform")
RECURRENT = _names("lstm gru rnn_tanh rnn_relu")
READS = _names("bool item int index tolist contains")
CLASS_LOSSES = _names("cross_entropy nll_loss")
LOSSES = CLASS_LOSSES | _names(
    "mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits"
)
EXTREMES = _names("max min amax amin")
COMBINED = LOSSES | EXTREMES | _names("sum mean all any contains")  # the shards can reduce the batch together


def _rule(names: str | frozenset[str]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split() if isinstance(names, str) else names, rule))
        return rule

    return register


def labels_of(step: Step) -> Labels:
    if step.name not in RULES:
        raise Refusal(f"it uses {step.name}, which is not known to keep samples apart")
    return RULES[step.name](step)


def is_template(step: Step, ref: Ref) -> bool:
    """Whether the operator takes only a type or a shape from this operand."""
    if step.name in ("to", "type_as", "view_as", "reshape_as"):
        return ref in step.operands[1:]
    return step.name.startswith("new_") and ref is step.operands[0]


def _from_right(ref: Ref, fixed: Iterable[int] = ()) -> list[Hashable]:
    """Labels that line up as broadcasting does."""
    rank = len(ref.shape)
    kept = {dim % max(rank, 1) for dim in fixed}
    return [None if dim in kept else dim - rank for dim in range(rank)]


def _only(ref: Ref, dim: int) -> list[Hashable]:
    return [0 if other == dim else None for other in range(len(ref.shape))]


def _dims(dims: Any, ref: Ref) -> list[int]:
    """None, like an empty list, means all."""
    rank = len(ref.shape)
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return [dim % max(rank, 1) for dim in dims]


@_rule(
    """add radd sub rsub subtract mul rmul multiply div rdiv truediv rtruediv divide true_divide floordiv floor_divide
    mod remainder fmod pow rpow neg negative pos abs sign sgn reciprocal square sqrt rsqrt exp exp2 expm1 log log2
    log10 log1p logit logaddexp xlogy erf erfc lgamma sin cos tan asin acos atan atan2 sinh cosh tanh floor ceil round
    trunc clamp clip clamp_min clamp_max maximum minimum lerp addcmul addcdiv nan_to_num isnan isinf isfinite
    eq ne lt le gt ge and or ror xor invert logical_and logical_or logical_not logical_xor bitwise_and bitwise_or
    bitwise_not masked_fill fill zero copy clone contiguous detach data to type_as cpu float double half
    bfloat16 long short byte zeros_like ones_like empty_like full_like rand_like randn_like expand expand_as
    broadcast_to tensor as_tensor new_tensor relu relu6 leaky_relu elu selu celu gelu silu mish sigmoid log_sigmoid
    softplus softsign hardtanh hardswish hardsigmoid hardshrink softshrink tanhshrink threshold _threshold dropout
    rfloordiv rmod bitwise_xor hypot isclose special_erf special_erfc special_expit special_log1p special_ndtr"""
)
def _elementwise(step: Step) -> Labels:
    return {ref: _from_right(ref) for ref in (*step.operands, *step.results)}


@_rule("where")
def _where(step: Step) -> Labels:
    if len(step.args) + len(step.kwargs) == 1:
        raise Refusal("the size of a tensor depends on the data")
    return _elementwise(step)


@_rule("normal uniform bernoulli")
def _random_fill(step: Step) -> Labels:
    if len(step.operands) != 1 or step.operands[0].number != step.results[0].number:
        raise Refusal(f"it uses {step.name}, which is not known to keep samples apart")
    return _elementwise(step)


@_rule(READS | {"type"})
def _read(step: Step) -> Labels:
    """Some of these are casts as methods, and give a Python value as functions."""
    if step.results or step.name == "type":
        return _elementwise(step)
    if step.operands[0].dtype.is_floating_point and step.name != "bool":
        raise Refusal("it reads a tensor's values into Python")
    return {step.operands[0]: _from_right(step.operands[0])} if step.name == "contains" else {}


@_rule("float")
def _float(step: Step) -> Labels:
    if not step.results:
        raise Refusal("it reads a tensor's values into Python")
    return _elementwise(step)


@_rule(FACTORIES)
def _factory(step: Step) -> Labels:
    return {step.result: _from_right(step.result)}


@_rule("arange")
def _arange(step: Step) -> Labels:
    return _factory(step) if len(step.args) in (1, 2) and "step" not in step.kwargs else {}


@_rule(RESHAPES | _names("eye linspace outer meshgrid norm_except_dim _weight_norm"))
def _uncut(step: Step) -> Labels:
    """Reshapes are followed by their sizes instead."""
    return {}


@_rule("repeat")
def _repeat(step: Step) -> Labels:
    x, out = step.operands[0], step.result
    sizes = (1,) * (len(out.shape) - len(x.shape)) + x.shape
    tiled = [dim - len(sizes) for dim, size in enumerate(sizes) if size not in (1, out.shape[dim])]
    return {x: _from_right(x, tiled), out: _from_right(out, tiled)}


def _along(names: str, dims: Callable[[Step], Any]) -> None:
    """Operators that keep the rank, and work across these dimensions."""

    def rule(step: Step) -> Labels:
        out = step.results[0]
        alike = [ref for ref in (*step.operands, *step.results) if len(ref.shape) == len(out.shape)]
        uneven = [dim for dim, size in enumerate(out.shape) if any(ref.shape[dim] != size for ref in alike)]
        return {ref: _from_right(ref, _dims(dims(step), out) + uneven) for ref in alike}

    _rule(names)(rule)


def _last(count: int) -> range:
    return range(-count, 0)


_along(
    "softmax log_softmax softmin cumsum cumprod cummax logcumsumexp narrow gather scatter scatter_add",
    lambda step: step.arg(1, "dim"),
)
_along("cat concat concatenate", lambda step: step.arg(1, "dim", 0))
_along("glu sort argsort", lambda step: step.arg(1, "dim", -1))
_along("split chunk tensor_split split_with_sizes", lambda step: step.arg(2, "dim", 0))
_along("topk diff", lambda step: step.arg(2, "dim", -1))
_along("normalize", lambda step: step.arg(2, "dim", 1))
_along("repeat_interleave take_along_dim", lambda step: step.arg(2, "dim"))
_along("roll", lambda step: step.arg(2, "dims"))
_along("flip", lambda step: step.args[1:] if len(step.args) > 2 else step.arg(1, "dims"))
_along("tril triu", lambda step: _last(2))
_along("pixel_shuffle pixel_unshuffle", lambda step: _last(3))
_along("pad", lambda step: _last(len(step.arg(1, "pad")) // 2))
_along("layer_norm rms_norm", lambda step: _last(len(step.arg(1, "normalized_shape"))))
for _count in 1, 2, 3:
    _along(
        " ".join(f"{kind}_pool{_count}d" for kind in ("max", "avg", "adaptive_max", "adaptive_avg")),
        lambda step, count=_count: _last(count),  # type: ignore[misc]
    )


@_rule(
    """conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d dropout1d dropout2d dropout3d
    group_norm instance_norm local_response_norm interpolate prelu"""
)
def _by_first_dimension(step: Step) -> Labels:
    x = step.arg(0, "input")
    if step.name == "instance_norm" and step.arg(1, "running_mean") and step.arg(5, "use_input_stats", True):
        raise Refusal("instance_norm updates its running statistics")
    unbatched = step.name[-2].isdigit() and len(x.shape) != int(step.name[-2]) + 2
    return {} if unbatched else {x: _only(x, 0), step.result: _only(step.result, 0)}


@_rule("batch_norm")
def _batch_norm(step: Step) -> Labels:
    if step.function.__module__ != torch.nn.functional.__name__:  # torch.batch_norm orders its arguments otherwise
        raise Refusal("it uses torch.batch_norm, which is not known to keep samples apart")
    return {ref: _from_right(ref, [1]) for ref in (step.args[0], step.result)}


@_rule(
    """sum mean prod all any max min amax amin argmax argmin var std var_mean std_mean logsumexp count_nonzero norm
    linalg_norm linalg_vector_norm select unbind"""
)
def _reduction(step: Step) -> Labels:
    if len(step.operands) == 2 and step.name in ("max", "min"):
        return _elementwise(step)
    x = step.operands[0]
    dims = step.arg(2 if step.name.endswith("norm") else 1, "dim", 0 if step.name == "unbind" else None)
    fixed = _dims(None if isinstance(dims, bool) else dims, x)  # var(x, False)
    kept = _from_right(x, fixed)
    left = kept if len(step.results[0].shape) == len(kept) else [label for label in kept if label is not None]
    # A maximum's gradient and place belong to one shard, which is not worth following.
    plain = step.name not in EXTREMES or (len(step.results) == 1 and not step.results[0].requires_grad)
    return {x: _from_right(x) if plain else kept, **dict.fromkeys(step.results, left)}


@_rule("cosine_similarity")
def _cosine_similarity(step: Step) -> Labels:
    widest = max(step.operands, key=lambda ref: len(ref.shape))
    gone = _from_right(widest)[step.arg(2, "dim", 1)]
    left = [label for label in _from_right(widest) if label != gone]
    return {**_elementwise(step), step.result: left}


@_rule("stack")
def _stack(step: Step) -> Labels:
    labels = _from_right(step.operands[0])
    dim = step.arg(1, "dim", 0) % (len(labels) + 1)
    return {**dict.fromkeys(step.operands, labels), step.result: [*labels[:dim], None, *labels[dim:]]}


@_rule("transpose permute movedim moveaxis swapaxes swapdims t T mT")
def _permutation(step: Step) -> Labels:
    """Tried on a tensor whose sizes all differ, which are then the labels."""
    x = step.args[0]
    probe = torch.empty(()).expand(tuple(range(2, len(x.shape) + 2)))
    return {x: probe.shape, step.result: step.function(probe, *step.args[1:], **step.kwargs).shape}


@_rule("linear embedding one_hot")
def _by_leading_dimensions(step: Step) -> Labels:
    x, leading = step.arg(0, "input"), list(range(len(step.result.shape) - 1))
    if step.name == "one_hot" and step.arg(1, "num_classes", -1) < 0:
        raise Refusal("the size of a tensor depends on the data")
    if step.name == "embedding" and (step.kwargs["scale_grad_by_freq"] or step.kwargs["max_norm"]):
        raise Refusal("an embedding counts or rescales the rows that a batch uses")
    labels: Labels = {x: [*leading, None][: len(x.shape)], step.result: [*leading, None]}
    if step.name == "linear" and (bias := step.arg(2, "bias")) and len(bias.shape) > 1:
        return {}
    return labels


@_rule("matmul mm bmm addmm baddbmm")
def _product(step: Step) -> Labels:
    if step.kwargs.keys() - {"alpha", "beta"}:
        return {}
    *added, left, right = step.operands
    rows, columns = ["row"][: len(left.shape) - 1], ["column"][: len(right.shape) - 1]
    out = [*_last(len(step.result.shape) - len(rows + columns)), *rows, *columns]
    return {
        **{ref: out[len(out) - len(ref.shape) :] for ref in added},
        left: [*_last(len(left.shape) - 2), *rows, None],
        right: [*_last(len(right.shape) - 2), None, *columns],
        step.result: out,
    }


@_rule("einsum")
def _einsum(step: Step) -> Labels:
    terms, arrow, result = step.args[0].replace(" ", "").partition("->")
    labels: Labels = {}
    for ref, term in zip([*step.operands, step.result], [*terms.split(","), result]) if arrow else ():
        before, _, after = term.partition("...")
        spelled = [*before, *_last(len(ref.shape) - len(before + after)), *after]
        labels[ref] = [label if spelled.count(label) == 1 else None for label in spelled]
    return labels


@_rule("scaled_dot_product_attention")
def _attention(step: Step) -> Labels:
    if step.arg(0, "query").shape[:-2] != step.result.shape[:-2]:
        return {}
    return {ref: _from_right(ref, _last(2)) for ref in (*step.operands, step.result)}


@_rule("multi_head_attention_forward")
def _multi_head_attention(step: Step) -> Labels:
    mask, padding = step.kwargs["attn_mask"], step.kwargs["key_padding_mask"]
    if len(step.args[0].shape) != 3 or step.kwargs["static_k"] or step.kwargs["static_v"]:
        return {}
    first = [ref for ref in (padding, step.result[1], mask if mask and len(mask.shape) == 3 else None) if ref]
    return {**{ref: _only(ref, 1) for ref in (*step.args[:3], step.result[0])}, **{ref: _only(ref, 0) for ref in first}}


@_rule(RECURRENT)
def _recurrent(step: Step) -> Labels:
    if not isinstance(step.args[3], bool):  # a packed sequence
        return {}
    x, state, batch_first = step.args[0], step.args[1], step.args[8]
    states = [*([state] if isinstance(state, Ref) else state), *step.results[1:]]
    return {ref: _only(ref, 1 if ref in states or not batch_first else 0) for ref in (x, step.results[0], *states)}


@_rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _recurrent_cell(step: Step) -> Labels:
    return {ref: _only(ref, 0) for ref in (*step.operands[: len(step.results) + 1], *step.results)}


@_rule(LOSSES)
def _loss(step: Step) -> Labels:
    options = step.kwargs
    if "reduction" not in options or options.get("size_average") is not None or options.get("reduce") is not None:
        return {}
    if step.name not in CLASS_LOSSES:
        return {} if options.get("weight") and not step.name.startswith("binary") else _elementwise(step)
    x, target = step.args[:2]
    if len(x.shape) < 2:
        return {}
    return {ref: _only(ref, 0) for ref in (x, target, step.result)}


@_rule("index_select")
def _index_select(step: Step) -> Labels:
    x, dim, index = step.args[0], step.arg(1, "dim"), step.arg(2, "index")
    labels = _from_right(x)
    return {x: _from_right(x, [dim]), index: [labels[dim]][: len(index.shape)], step.result: labels}


def index_items(step: Step) -> list[tuple[Any, range]]:
    """Each item of x[...], with the dimensions of x that it takes."""
    x, index = step.args[:2]
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(item is ... for item in items):
        items.append(...)
    widths = [len(item.shape) if _is_mask(item) else int(item is not None and item is not ...) for item in items]
    widths[next(at for at, item in enumerate(items) if item is ...)] = len(x.shape) - sum(widths)
    return [(item, range(sum(widths[:at]), sum(widths[: at + 1]))) for at, item in enumerate(items)]


def _is_mask(item: Any) -> bool:
    return isinstance(item, Ref) and item.dtype in (torch.bool, torch.uint8)


@_rule("getitem setitem")
def _index(step: Step) -> Labels:
    x, index, *value = step.args
    if value and _is_mask(index) and not (isinstance(value[0], Ref) and value[0].shape):
        return {x: range(len(x.shape)), index: range(len(index.shape))}
    source: list[Hashable] = [None] * len(x.shape)
    out: list[Hashable] = []
    labels: Labels = {}
    picks, rank = [], 0
    for item, dims in index_items(step):
        if _is_mask(item):
            raise Refusal("the size of a tensor depends on the data")
        if item is ... or item == slice(None):
            source[dims.start : dims.stop] = dims
            out += dims
        elif item is None or isinstance(item, slice):
            out.append(None)
        elif (isinstance(item, Ref) and item.shape) or (isinstance(item, list) and {*map(type, item)} == {int}):
            picks.append(len(out))
            rank = max(rank, len(item.shape) if isinstance(item, Ref) else 1)
            if isinstance(item, Ref):
                labels[item] = _from_right(item)
                long = [label for label, size in zip(labels[item], item.shape) if size > 1]
                # As in x[arange(n), …]. The shards check that each sample picks rows of its own shard.
                if len(long) == 1 and max(item.shape) == x.shape[dims.start] and long[0] not in source:
                    source[dims.start] = long[0]
        elif type(item) is not int and not isinstance(item, Ref):
            return {}
    if any(isinstance(item, list) for item, _ in index_items(step)):
        labels, picked = {}, [None] * rank
        source = [label if label in out else None for label in source]
    else:
        picked = list(_last(rank))  # type: ignore[arg-type]
    at = picks[0] if len(set(picks)) == 1 else 0
    out[at:at] = picked
    taken = [*step.results, *(ref for ref in value if isinstance(ref, Ref))]
    if any(len(ref.shape) > len(out) for ref in taken):
        return {}
    return {**labels, x: source, **{ref: out[len(out) - len(ref.shape) :] for ref in taken}}
