"""The gradient of an embedding. torch makes an operator call for each token, after every thread has read them all."""

from __future__ import annotations

from typing import Any

import torch

from . import native
from .calls import ordinary, ordinary_backward, replace

FEWEST_TOKENS = 1024


def install() -> None:
    replace("aten::embedding_dense_backward", _backward)


def _backward(gradient: Any, tokens: Any, rows: int, padding: int, by_frequency: bool) -> Any:
    if by_frequency or not (ordinary_backward(gradient) and ordinary(tokens, dtype=torch.int64)):
        return NotImplemented
    if tokens.numel() < FEWEST_TOKENS or gradient.shape[:-1] != tokens.shape or native.load("indexing") is None:
        return NotImplemented
    lowest, highest = tokens.aminmax()
    if lowest.item() < 0 or highest.item() >= rows:
        return NotImplemented
    out = gradient.new_zeros(rows, gradient.shape[-1])
    native.load("indexing").add_rows(
        out, tokens.contiguous(), gradient.contiguous(), rows, tokens.numel(), out.shape[1]
    )
    if 0 <= padding < rows:
        out[padding] = 0
    return out
