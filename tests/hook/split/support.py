import torch
from torch import nn


class Net(nn.Module):
    """`forward(net, *arguments)` with a layer `net.layer` and any others."""

    def __init__(self, forward, width=6, **parts):
        super().__init__()
        self.function, self.layer = forward, nn.Linear(width, width)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def score(output):
    """Weighs each element differently, so that samples in another order would show."""
    if isinstance(output, torch.Tensor):
        return (output.flatten() * torch.arange(1, output.numel() + 1).sin()).sum() / max(output.numel(), 1) ** 0.5
    return sum(map(score, output.values() if isinstance(output, dict) else output))


def train(model, loss_of, steps=4):
    """The losses, and then all that a checkpoint would hold."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=0.01), []
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_of(step)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses, model.state_dict()


def training(make, *shapes, steps=4):
    """A function that trains `make()` on random arguments."""

    def run():
        model = make()
        return train(model, lambda step: score(model(*(torch.randn(shape) for shape in shapes or [(6, 6)]))), steps)

    return run
