"""Times each replaced operator, forward and backward, in turns with torch's own. Run it on an idle machine.

    cpulaunch --fast scripts/benchmarks/operators.py [WORD ...]

Only the cases that hold one of the words are run. ATEN_CPU_CAPABILITY=avx2 narrows the vectors of torch and ours.
"""

import statistics
import sys
import time
import timeit
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from _cpulaunch_hook.fast import operators
from torch import nn

SECONDS_A_CASE = 0.5
LEAST_TURNS = 3
WARMUP_TURNS = 2  # in which the allocator learns which blocks are reused


def given(function, *shapes):
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    return lambda: function(*inputs), inputs


def attention(batch, heads, length, width, key_heads=None, **options):
    def attend(*inputs):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs), **options)

    return given(attend, (batch, length, heads, width), *[(batch, length, key_heads or heads, width)] * 2)


def recurrent(kind, batch, steps, hidden, packed=False, **options):
    module, x = kind(128, hidden, **options), torch.randn(steps, batch, 128)
    if packed:
        x = nn.utils.rnn.pack_padded_sequence(x, torch.linspace(steps, steps / 4, batch).long())
    return lambda: module(x)[0][0] if packed else module(x)[0], list(module.parameters())


def cross_entropy(rows, classes):
    return given(partial(F.cross_entropy, target=torch.randint(classes, (rows,))), (rows, classes))


def multihead(batch, length, width):
    module = nn.MultiheadAttention(width, 4, batch_first=True)
    forward, inputs = given(lambda x: module(x, x, x, need_weights=False)[0], (batch, length, width))
    return forward, [*inputs, *module.parameters()]


def padding(batch, steps, width):
    lengths = torch.linspace(steps, steps / 4, batch).long()
    pack = partial(nn.utils.rnn.pack_padded_sequence, lengths=lengths)
    return given(lambda x: nn.utils.rnn.pad_packed_sequence(pack(x))[0], (steps, batch, width))


def messages(nodes, edges, width, scatter):
    start, end = torch.randint(nodes, (2, edges))

    def summed(x):
        if scatter:
            return torch.zeros_like(x).scatter_add_(0, end[:, None].expand(-1, width), x.index_select(0, start))
        return torch.zeros_like(x).index_add_(0, end, x[start])

    return given(summed, (nodes, width))


def embedding(tokens, rows, width):
    return given(partial(F.embedding, torch.randint(rows, (tokens,))), (rows, width))


CASES = {
    "transposes, 1024 × 1024": lambda: given(lambda x: x.mT.contiguous(), (1024, 1024)),
    "transposes, 64 × 144 × 64": lambda: given(lambda x: x.mT.contiguous(), (64, 144, 64)),
    "transposes, 64 × 49 × 24": lambda: given(lambda x: x.mT.contiguous(), (64, 49, 24)),
    "embeddings, 3200 of 20,000 × 128": lambda: embedding(3200, 20_000, 128),
    "embeddings, 8192 of 65 × 64": lambda: embedding(8192, 65, 64),
    "embeddings, 1024 of 1000 × 16": lambda: embedding(1024, 1000, 16),
    "dropout, 64 × 128": lambda: given(F.dropout, (64, 128)),
    "dropout, 1024 × 1024": lambda: given(F.dropout, (1024, 1024)),
    "attention, 4 × 12 × 256 × 32": lambda: attention(4, 12, 256, 32, dropout_p=0.1),
    "attention, 32 × 4 × 20 × 16": lambda: attention(32, 4, 20, 16, dropout_p=0.1),
    "attention, 1 × 8 × 1024 × 64, causal": lambda: attention(1, 8, 1024, 64, dropout_p=0.1, is_causal=True),
    "attention, 4 × 12 × 256 × 64, no dropout": lambda: attention(4, 12, 256, 64),
    "attention, 1 × 2 × 2048 × 128, no dropout": lambda: attention(1, 2, 2048, 128),
    "attention, 32 × 4 × 20 × 16, no dropout": lambda: attention(32, 4, 20, 16),
    "attention, 1 × 8 × 1024 × 128, no dropout, causal, grouped": lambda: attention(
        1, 8, 1024, 128, 2, is_causal=True, enable_gqa=True
    ),
    "attention, 64 × 3 × 49 × 16, no dropout": lambda: attention(64, 3, 49, 16),
    "attention, 8 × 12 × 197 × 64, no dropout": lambda: attention(8, 12, 197, 64),
    "attention, 2 × 2 × 16 × 16, no dropout": lambda: attention(2, 2, 16, 16),
    "attention, 2 × 2 × 8 × 16": lambda: attention(2, 2, 8, 16, dropout_p=0.1),
    "attention, 64 × 8 × 4 × 32": lambda: attention(64, 8, 4, 32, dropout_p=0.1),
    "attention, nn.MultiheadAttention, 32 × 48 × 128": lambda: multihead(32, 48, 128),
    "rnn, packing and padding, 32 × 60 × 256": lambda: padding(32, 60, 256),
    "rnn, packing and padding, 4 × 8 × 16": lambda: padding(4, 8, 16),
    "rnn, LSTM, batch 1, 8 steps, 512 units": lambda: recurrent(nn.LSTM, 1, 8, 512),
    "rnn, LSTM, batch 4, 5 steps, 16 units": lambda: recurrent(nn.LSTM, 4, 5, 16),
    "rnn, GRU, batch 1, 4 steps, 512 units": lambda: recurrent(nn.GRU, 1, 4, 512),
    "rnn, GRU, batch 32, 100 steps, 256 units": lambda: recurrent(nn.GRU, 32, 100, 256),
    "rnn, GRU, batch 1, 20 steps, 64 units": lambda: recurrent(nn.GRU, 1, 20, 64),
    "rnn, GRU, batch 64, 4 steps, 1024 units": lambda: recurrent(nn.GRU, 64, 4, 1024),
    "rnn, tanh, batch 32, 100 steps, 256 units": lambda: recurrent(nn.RNN, 32, 100, 256),
    "rnn, LSTM, batch 32, 100 steps, 256 units": lambda: recurrent(nn.LSTM, 32, 100, 256),
    "rnn, LSTM, batch 20, 35 steps, 650 units": lambda: recurrent(nn.LSTM, 20, 35, 650),
    "rnn, LSTM, batch 128, 30 steps, 64 units": lambda: recurrent(nn.LSTM, 128, 30, 64),
    "rnn, LSTM, batch 32, 100 steps, 256 units, packed": lambda: recurrent(nn.LSTM, 32, 100, 256, True),
    "softmax, cross-entropy, 1024 × 16000": lambda: cross_entropy(1024, 16000),
    "softmax, cross-entropy, 256 × 1000": lambda: cross_entropy(256, 1000),
    "softmax, log-softmax, 1024 × 16000": lambda: given(lambda x: x.log_softmax(1), (1024, 16000)),
    "softmax, log-softmax, 256 × 1000": lambda: given(lambda x: x.log_softmax(1), (256, 1000)),
    "gelu, tanh, 1024 × 1024": lambda: given(partial(F.gelu, approximate="tanh"), (1024, 1024)),
    "gelu, erf, 1024 × 1024": lambda: given(F.gelu, (1024, 1024)),
    "gelu, erf, 256 × 256": lambda: given(F.gelu, (256, 256)),
    "indexing, index_add, 80,000 × 128": lambda: messages(10_000, 80_000, 128, False),
    "indexing, scatter_add, 80,000 × 128": lambda: messages(10_000, 80_000, 128, True),
    "indexing, scatter_add, 10,000 × 16": lambda: messages(2700, 10_000, 16, True),
}


@contextmanager
def left_to_torch():
    offers = {kernel: kernel.offers for kernel in operators.kernels.values()}
    for kernel, [first, *_] in offers.items():
        kernel.offers = []
        kernel.add(first._replace(dtypes=()))
    yield
    for kernel, [*others, last] in offers.items():
        kernel.offers = others
        kernel.add(last)


def cost_of_a_gate():
    """In microseconds, for a call that no family wants."""
    call = torch.ones(4).sinc
    before = min(timeit.repeat(call, number=10_000, repeat=20))
    operators.replace_kernel("aten::sinc", cost_of_a_gate, smallest=5)
    return (min(timeit.repeat(call, number=10_000, repeat=20)) - before) * 100


def race(forward, inputs):
    """The median seconds of torch's and of ours."""
    gradient, times = torch.ones_like(forward()), ([], [])
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter  # the first suffers less from load
    end = time.perf_counter() + SECONDS_A_CASE
    while time.perf_counter() < end or len(times[0]) < WARMUP_TURNS + LEAST_TURNS:
        for taken, context in zip(times, (left_to_torch(), nullcontext())):
            with context:
                start, output = clock(), forward()
                if inputs:
                    torch.autograd.grad(output, inputs, gradient)
                taken.append(clock() - start)
    return [statistics.median(taken[WARMUP_TURNS:]) for taken in times]


def main(words):
    print(f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}\n")
    print(f"A call that is left to torch costs {cost_of_a_gate():.2f} µs more.\n")
    print("| operator | torch, ms | ours, ms | speed-up |\n|---|---|---|---|")
    for name, make in CASES.items():
        if not words or any(word in name for word in words):
            theirs, ours = race(*make())
            print(f"| {name} | {1000 * theirs:.2f} | {1000 * ours:.2f} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
