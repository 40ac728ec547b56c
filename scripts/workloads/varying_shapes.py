"""Trains on batches of ever-changing shape, which fragment a heap, and reports the peak RSS at each third.

python varying_shapes.py text|images STEPS
"""

import random
import resource
import sys

import torch
from torch import nn


def text():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 2)
    model = nn.Sequential(nn.Embedding(16000, 128), encoder, nn.Linear(128, 16000))
    return model, lambda: torch.randint(16000, (random.randint(2, 12), random.randint(8, 96)))


def images():
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.ReLU()]
    return nn.Sequential(*layers), lambda: torch.randn(
        random.randint(2, 16), 3, *random.choices(range(32, 193, 16), k=2)
    )


def main():
    random.seed(0)
    model, next_batch = {"text": text, "images": images}[sys.argv[1]]()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    peaks, losses = [], []
    for _ in range(3):
        for _ in range(int(sys.argv[2]) // 3):
            optimizer.zero_grad()
            loss = model(next_batch()).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())  # small survivors between large blocks, as scripts keep them
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    print("RESULT", *(f"third{index + 1}={peak}" for index, peak in enumerate(peaks)))


if __name__ == "__main__":
    main()
