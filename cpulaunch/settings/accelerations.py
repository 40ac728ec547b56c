"""Opt-in changes to what the script does."""

from __future__ import annotations

from dataclasses import dataclass

from cpulaunch.settings.option import choice, number, option, switch

MAX_WORKERS = 1024
MAX_SHARDS = 64
FAST = (
    "channels_last",
    "fused_optimizer",
    "fast_mkl",
    "fast_winograd",
    "fast_depthwise",
    "fast_transposes",
    "fast_embeddings",
    "fast_batches",
    "fast_dropout",
    "fast_attention",
    "fast_rnn",
    "fast_softmax",
    "fast_gelu",
    "fast_clipping",
    "fast_indexing",
    "shm_allreduce",
)
NOT_IN_FAST = ("flush_denormals", "bf16", "int16", "compile", "ipex")


@dataclass(frozen=True)
class Accelerations:
    fast: bool = option(False, switch, "Use faster operators and optimizers. Keeps fp32 and the batch size.")
    # None follows `fast`, so that `--fast --no-channels-last` works.
    channels_last: bool | None = option(None, switch, "Use faster convolutions, norms and pooling, in any layout.")
    fused_optimizer: bool | None = option(None, switch, "Take the step of torch's usual optimizers in one call.")
    flush_denormals: bool | None = option(None, switch, "Treat denormal numbers as zero, in the whole process.")
    fast_mkl: bool | None = option(None, switch, "On AMD processors, let MKL use its AVX2 and AVX-512 kernels.")
    fast_winograd: bool | None = option(None, switch, "Run 3x3 convolutions with a quarter of the multiplications.")
    fast_depthwise: bool | None = option(None, switch, "Use faster depthwise convolutions.")
    fast_transposes: bool | None = option(None, switch, "Copy transposed and channels-last tensors in blocks.")
    fast_embeddings: bool | None = option(None, switch, "Sum the dense gradient of an embedding in one pass.")
    fast_batches: bool | None = option(None, switch, "Fetch a batch at once from a dataset of tensors or arrays.")
    fast_dropout: bool | None = option(None, switch, "Draw dropout's masks on all threads.")
    fast_attention: bool | None = option(None, switch, "Compute attention in cache-sized blocks.")
    fast_rnn: bool | None = option(None, switch, "Run each GRU, RNN or LSTM layer as one operator.")
    fast_softmax: bool | None = option(None, switch, "Fuse log-softmax and cross-entropy over many classes.")
    fast_gelu: bool | None = option(None, switch, "Compute GELU in one pass.")
    shm_allreduce: bool | None = option(None, switch, "Sum the gradients of a node's ranks in shared memory.")
    fast_clipping: bool | None = option(None, switch, "Run clip_grad_norm_ in one call, on all threads.")
    fast_indexing: bool | None = option(None, switch, "Sum rows by index in one pass, as graph networks do.")
    bf16: bool = option(False, switch, "Run the model under bfloat16 autocast, where the CPU has bf16.")
    int16: bool = option(False, switch, "Compute large fp32 products from 16-bit integers. Tensors stay fp32.")
    compile: bool = option(False, switch, "Run the model through torch.compile.")
    ipex: bool = option(False, switch, "Apply ipex.optimize. Needs torch 2.8.")
    split: str | int | None = option(
        None,
        choice("socket", "numa", "l3", otherwise=number(1, MAX_SHARDS)),
        "Divide each batch among the sockets (the default), numa nodes or l3s, if that is faster. N shards force it.",
        "[PER|N]",
        bare="socket",
    )
    workers: int | str | None = option(
        None,
        choice("auto", otherwise=number(0, MAX_WORKERS)),
        "Override each DataLoader's num_workers. auto fits it to the plan's cores.",
        "N|auto",
    )
    prefetch: int | None = option(None, number(1, 1024), "Override each DataLoader's prefetch_factor.", "N")
    persistent_workers: bool = option(False, switch, "Keep DataLoader workers from one epoch to the next.")

    @property
    def accelerations(self) -> tuple[str, ...]:
        """The names of those that are on, with `fast` spelled out."""
        values = {name: getattr(self, name) for name in FAST}
        values |= {name: bool(getattr(self, name)) for name in NOT_IN_FAST}
        if self.ipex and self.channels_last is None:
            values["channels_last"] = True  # in place of ipex's prepacked convolutions
        for part in ("fast_winograd", "fast_depthwise"):
            values[part] = values["channels_last"] if values[part] is None else values[part]
        return tuple(name for name, value in values.items() if (self.fast if value is None else value))
