"""Seeded random programs over tensors whose sizes all coincide. Split or not, each must give plain torch's numbers."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .support import score, train

SEEDS = int(os.environ.get("SPLIT_TEST_SEEDS", "80"))
N = 4  # the batch, and every other dimension

# Each takes the model, two tensors, and two of the first one's dimensions.
HARMLESS = [
    lambda net, a, b, i, j: net.layer(a).tanh(),
    lambda net, a, b, i, j: a * b,
    lambda net, a, b, i, j: torch.where(a > 0, b, a.sin()),
    lambda net, a, b, i, j: F.dropout(a, 0.3, net.training),
    lambda net, a, b, i, j: a + torch.randn_like(a),
    lambda net, a, b, i, j: net.norm(a).sin(),
    lambda net, a, b, i, j: F.layer_norm(a, (N,)),
    lambda net, a, b, i, j: a.transpose(i, j),
    lambda net, a, b, i, j: a.unsqueeze(i) * net.layer.bias,
    lambda net, a, b, i, j: a.reshape(-1, N).log_softmax(1).reshape(a.shape),
    lambda net, a, b, i, j: a.clone().mul_(b),
    lambda net, a, b, i, j: a - a.mean(i, keepdim=True),
]
RISKY = [
    lambda net, a, b, i, j: a.softmax(i),
    lambda net, a, b, i, j: a.cumsum(i),
    lambda net, a, b, i, j: a.flip(i),
    lambda net, a, b, i, j: a.roll(1, i),
    lambda net, a, b, i, j: a.sort(i).values,
    lambda net, a, b, i, j: a.sum(i),
    lambda net, a, b, i, j: a.mean((i, j)),
    lambda net, a, b, i, j: a / (a.detach().abs().amax(i) + 1),
    lambda net, a, b, i, j: a.max(i).values,
    lambda net, a, b, i, j: a.var(i, keepdim=True) + a,
    lambda net, a, b, i, j: F.normalize(a, dim=i),
    lambda net, a, b, i, j: a.select(i, 1),
    lambda net, a, b, i, j: a.unbind(i)[-1],
    lambda net, a, b, i, j: torch.cat(a.chunk(2, i)[::-1], i),
    lambda net, a, b, i, j: torch.stack([a, b], i).sum(j),
    lambda net, a, b, i, j: torch.cat([a, b], i).narrow(i, 1, N),
    lambda net, a, b, i, j: a.movedim(i, j).flatten(0, 1),
    lambda net, a, b, i, j: a.unflatten(i, (2, -1)).transpose(i, i + 1).flatten(i, i + 1),
    lambda net, a, b, i, j: a.reshape(N, -1),
    lambda net, a, b, i, j: a.reshape(a.shape[j], -1, N),
    lambda net, a, b, i, j: a.reshape(-1).sin().view_as(a),
    lambda net, a, b, i, j: a.repeat_interleave(2, i),
    lambda net, a, b, i, j: a.mean(i, keepdim=True).expand_as(b) * b,
    lambda net, a, b, i, j: a + net.layer.bias.repeat(a.shape[i], 1),
    lambda net, a, b, i, j: (a @ b).tanh(),
    lambda net, a, b, i, j: (net.layer.weight @ a).tanh(),
    lambda net, a, b, i, j: a + F.dropout(net.layer.weight, 0.3),
    lambda net, a, b, i, j: torch.einsum("ab...,ca...->bc...", a, b).tanh(),
    lambda net, a, b, i, j: torch.einsum("a...b,a...b->a...", a, b).tanh(),
    lambda net, a, b, i, j: F.scaled_dot_product_attention(a, b, b, a > -1, 0.2),
    lambda net, a, b, i, j: net.attention(a, b, b)[i % 2],
    lambda net, a, b, i, j: net.rnn(a)[0],
    lambda net, a, b, i, j: net.convolution(a),
    lambda net, a, b, i, j: F.avg_pool1d(a, 3, 1, 1),
    lambda net, a, b, i, j: F.pad(a, (1, -1) * (i + 1)),
    lambda net, a, b, i, j: a.tril(),
    lambda net, a, b, i, j: a.gather(i, b.argsort(j)),
    lambda net, a, b, i, j: a.index_select(i, torch.tensor([1, 0, 3, 3])),
    lambda net, a, b, i, j: a[b.argmax(j)],
    lambda net, a, b, i, j: a[torch.arange(len(a)), b.flatten(1).argmax(1) % N],
    lambda net, a, b, i, j: a[:, torch.arange(a.shape[1]), b.flatten(1).argmax(1) % N],
    lambda net, a, b, i, j: a[..., [1, 0, 2, 2]],
    lambda net, a, b, i, j: net.layer.weight[a.argmax(i)],
    lambda net, a, b, i, j: F.embedding(a.argmax(i), net.layer.weight),
    lambda net, a, b, i, j: a + torch.arange(a.shape[i]),
    lambda net, a, b, i, j: a * torch.eye(a.shape[i]),
    lambda net, a, b, i, j: a + torch.rand(a.shape[i], 1),
    lambda net, a, b, i, j: a.new_ones(a.shape[i], a.shape[j]).cumsum(0) * a,
    lambda net, a, b, i, j: a / a.shape[i],
    lambda net, a, b, i, j: a * a.shape[i] ** -0.5,
    lambda net, a, b, i, j: a + b.sum() / b.numel(),
    lambda net, a, b, i, j: a + F.cross_entropy(a, b.argmax(1), ignore_index=0, reduction=("sum", "none")[i % 2]),
    lambda net, a, b, i, j: a + F.cross_entropy(a, b.softmax(1)),
    lambda net, a, b, i, j: a + F.mse_loss(a, b.expand_as(a)),
    lambda net, a, b, i, j: a + F.kl_div(a.log_softmax(-1), b.softmax(-1), reduction="batchmean"),
    lambda net, a, b, i, j: F.cosine_similarity(a, b, i),
    lambda net, a, b, i, j: (c := a.clone(), c.select(i, 0).zero_())[0],
    lambda net, a, b, i, j: (c := a.clone(), c.__setitem__(b > 0.5, 0.0))[0],
    lambda net, a, b, i, j: (c := a.clone(), c.transpose(i, j).flatten().mul_(2))[0],
    lambda net, a, b, i, j: a.flip(i) if (b > 2.5).any() else a,
    lambda net, a, b, i, j: a.cos() if a.shape[i] > 2 else a,
]


class Program(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm, self.convolution = nn.Linear(N, N), nn.BatchNorm1d(N), nn.Conv1d(N, N, 3, padding=1)
        self.rnn, self.attention = nn.GRU(N, N, 2, dropout=0.2), nn.MultiheadAttention(N, 2, 0.2)
        self.lines = []

    def forward(self, x, other):
        values = [other, self.layer(x)]
        for operation, second, i, j in self.lines:
            values.append(operation(self, values[-1], values[second], i, j))
        return values[-1], values[len(values) // 2]


def write(chance, shapes, length):
    """Lines that run without an error."""
    model = Program()
    while len(model.lines) < length:
        rank = model(*map(torch.randn, shapes))[0].dim()
        operation = chance.choice(RISKY if chance.random() < 0.4 else HARMLESS)
        second = chance.randrange(len(model.lines) + 2)
        model.lines.append((operation, second, chance.randrange(rank), chance.randrange(rank)))
        try:
            result = model(*map(torch.randn, shapes))[0]
            fits = 0 < result.dim() < 5 and result.numel() > 1 and result.requires_grad
            score(result).backward()
        except (RuntimeError, ValueError, IndexError, AssertionError):
            fits = False
        if not fits:
            model.lines.pop()
    return model.lines


def training(seed):
    """After three steps, the model gets other lines or leaves training mode."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    shapes = (N,) * chance.randint(2, 3), (N,) * chance.randint(1, 3)
    early, late = (write(chance, shapes, chance.randint(2, 6)) for _ in range(2))

    def run():
        model = Program()
        model.lines += early

        def loss_of(step):
            if step == 3 and seed % 3:
                model.lines[:] = late
            elif step == 3:
                model.eval()
            return score(model(*map(torch.randn, shapes))).tanh()

        return train(model, loss_of, 5)

    return run


@pytest.mark.filterwarnings("ignore")
def test_random_models(split):
    were_split, wrong = 0, {}
    for seed in range(SEEDS):
        before = split.count
        try:
            split.agrees(training(seed))
        except AssertionError as error:
            wrong[seed] = str(error)
        were_split += split.count > before
    assert not wrong
    assert 0.4 * SEEDS < were_split < SEEDS
    assert any("works across the samples" in line for line in split.lines)
