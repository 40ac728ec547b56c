"""The families of operators. Each is a module here, with `install()`, and `samples()` for the self-check."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

# With the settings that switch each on. Where two make an offer for one operator, the earlier is asked first.
FAMILIES = {
    "half_precision": ("fast",),
    "int16": ("int16",),
    "convolution": ("channels_last", "fast_winograd", "fast_depthwise"),
    "normalization": ("channels_last",),
    "pooling": ("channels_last",),
    "resampling": ("channels_last",),
    "activations": ("channels_last",),
    "gelu": ("fast_gelu",),
    "dropout": ("fast_dropout",),
    "attention": ("fast_attention",),
    "softmax": ("fast_softmax",),
    "rnn": ("fast_rnn",),
    "packing": ("fast_rnn",),
    "cells": ("fast_rnn",),
    "indexing": ("fast_indexing", "fast_embeddings"),
    "transposes": ("fast_transposes",),
    "sequential": ("fast",),
    "losses": ("fast",),
    "distributions": ("fast",),
    "loops": ("fast",),
    "optimizers": ("fused_optimizer",),
    "clipping": ("fast_clipping",),
    "batches": ("fast_batches",),
}


def families_for(settings: Collection[str]) -> list[str]:
    return [name for name, switches in FAMILIES.items() if any(switch in settings for switch in switches)]
