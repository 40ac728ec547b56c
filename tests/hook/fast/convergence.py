"""Trains small models on real data, and prints how well each does on data that it has not seen.

python convergence.py DIGITS.npz [SEED]
"""

import collections
import json
import sys
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

WORDS, LENGTH, WIDTH = 512, 32, 48


def train(model, loss_of, batches, steps, rate):
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(batches()).backward()
        optimizer.step()
        schedule.step()
    model.eval()


def digits(path, order):
    """A GRU reads scikit-learn's handwritten digits row by row. Returns its accuracy."""
    data = np.load(path)
    images, labels = torch.tensor(data["images"]).float() / 8 - 0.6, torch.tensor(data["labels"])
    model = nn.ModuleList([nn.GRU(8, 32, 2, batch_first=True, dropout=0.2), nn.Linear(32, 10)])
    unseen = torch.arange(len(labels)) % 4 == 0
    seen = (~unseen).nonzero()[:, 0]

    def predict(rows):
        return model[1](model[0](images[rows])[0][:, -1])

    def batches():
        return seen[torch.randint(len(seen), (64,), generator=order)]

    train(model, lambda rows: F.cross_entropy(predict(rows), labels[rows]), batches, 150, 3e-2)
    return (predict(unseen).argmax(1) == labels[unseen]).float().mean().item()


def text(order):
    """A Transformer predicts the next word of Python's help. Returns its loss, as a share of the words' entropy."""
    words = " ".join(topics.values()).lower().split()
    numbers = {word: number for number, (word, _) in enumerate(collections.Counter(words).most_common(WORDS))}
    tokens = torch.tensor([numbers[word] for word in words if word in numbers])
    passages = tokens.unfold(0, LENGTH + 1, LENGTH + 1)
    unseen, seen = passages[::8], passages[torch.arange(len(passages)) % 8 > 0]
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 3 * WIDTH, 0.1, "gelu", batch_first=True, norm_first=True)
    model = nn.ModuleList([nn.Embedding(WORDS, WIDTH), layer, nn.Linear(WIDTH, WORDS)])
    causal = nn.Transformer.generate_square_subsequent_mask(LENGTH)

    def loss_of(batch):
        logits = model[2](layer(model[0](batch[:, :-1]), causal, is_causal=True))
        return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    train(model, loss_of, lambda: seen[torch.randint(len(seen), (16,), generator=order)], 120, 2e-2)
    return loss_of(unseen).item() / torch.special.entr(tokens.bincount() / len(tokens)).sum().item()


def results(path, seed=0):
    """The weights' first values and the order of the data are the same whatever draws the masks."""
    found = {}
    for name, task in {"digits": lambda order: digits(path, order), "text": text}.items():
        torch.manual_seed(seed)
        found[name] = task(torch.Generator().manual_seed(seed))
    return found


if __name__ == "__main__":
    found = results(sys.argv[1], *map(int, sys.argv[2:]))
    found["ran"] = list(getattr(sys.modules.get("_cpulaunch_hook.fast.operators"), "ran", ()))
    print(json.dumps(found))
