"""Packed sequences to padded ones in one copy.

torch copies step by step. Its backward pass then clones the whole gradient once for every length in the batch.
"""

from __future__ import annotations

from typing import Any

import torch

from .operators import ordinary, replace_composite

FEWEST_STEPS = 16


def install() -> None:
    replace_composite("aten::_pad_packed_sequence", _pad)
    replace_composite("aten::_pack_padded_sequence_backward", _gradient_of_packing)


def sizes_of(data: Any, batch_sizes: Any) -> list[int] | None:
    """The batch size at each step, if this is an ordinary packed sequence."""
    if not (ordinary(data) and ordinary(batch_sizes, dtype=torch.int64) and data.dim() and batch_sizes.dim() == 1):
        return None
    sizes: list[int] = batch_sizes.tolist()
    return sizes if sizes and sum(sizes) == len(data) and sizes == sorted(sizes)[::-1] and sizes[-1] > 0 else None


def _pad(data: Any, batch_sizes: Any, batch_first: bool, padding: Any, steps: int) -> Any:
    sizes = sizes_of(data, batch_sizes)
    if not sizes or len(sizes) < FEWEST_STEPS or 0 < steps < len(sizes):
        return NotImplemented
    filled = torch.arange(sizes[0], device="cpu") < batch_sizes[:, None]
    padded = data.new_full((max(steps, len(sizes)) * sizes[0], *data.shape[1:]), padding)
    padded = padded.index_copy_(0, filled.flatten().nonzero()[:, 0], data).unflatten(0, (-1, sizes[0]))
    return padded.transpose(0, 1) if batch_first else padded, filled.sum(0)


def _gradient_of_packing(gradient: Any, shape: list[int], batch_sizes: Any, batch_first: bool) -> Any:
    result = _pad(gradient, batch_sizes, batch_first, 0, shape[batch_first])
    return result if result is NotImplemented else result[0]


def samples() -> list[Any]:
    rnn = torch.nn.utils.rnn
    return [(lambda x: rnn.pad_packed_sequence(rnn.pack_padded_sequence(x, [20, 17, 3]))[0], (torch.randn(20, 3, 5),))]
