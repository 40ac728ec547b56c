"""Networks for small images, scans and signals, on the loop of published.py.

python convolutional.py MODEL [--seconds S] [--steps N]
"""

import torch
from published import SAMPLES, main
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset


def classifier(model, shape, batch_size):
    data = TensorDataset(torch.randn(SAMPLES, *shape), torch.randint(10, (SAMPLES,)))
    return model, data, batch_size, lambda x, y: functional.cross_entropy(model(x), y)


def normalized(inputs, outputs, size, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)


class InvertedResidual(nn.Sequential):
    def __init__(self, inputs, outputs, stride, expansion):
        wide = inputs * expansion
        widen = (*normalized(inputs, wide, 1), nn.ReLU6(inplace=True)) if expansion > 1 else ()
        depthwise = *normalized(wide, wide, 3, stride, wide), nn.ReLU6(inplace=True)
        super().__init__(*widen, *depthwise, *normalized(wide, outputs, 1))
        self.residual = stride == 1 and inputs == outputs

    def forward(self, x):
        return x + super().forward(x) if self.residual else super().forward(x)


def mobilenet():
    """MobileNetV2."""
    layers, width = [*normalized(3, 32, 3, 2), nn.ReLU6(inplace=True)], 32
    for outputs, count, stride in [
        (16, 1, 1),
        (24, 2, 2),
        (32, 3, 2),
        (64, 4, 2),
        (96, 3, 1),
        (160, 3, 2),
        (320, 1, 1),
    ]:
        for number in range(count):
            layers.append(InvertedResidual(width, outputs, 1 if number else stride, 6 if outputs > 16 else 1))
            width = outputs
    head = nn.ReLU6(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(1280, 10)
    return classifier(nn.Sequential(*layers, *normalized(width, 1280, 1), *head), (3, 128, 128), 16)


class UNet(nn.Module):
    def __init__(self, inputs, width, depth):
        super().__init__()
        self.down = self.block(inputs, width)
        self.inner = UNet(width, 2 * width, depth - 1) if depth else None
        self.up = self.block(3 * width, width) if depth else None

    @staticmethod
    def block(inputs, width):
        pairs = [(nn.Conv2d(n, width, 3, padding=1), nn.GroupNorm(8, width), nn.SiLU()) for n in (inputs, width)]
        return nn.Sequential(*(layer for pair in pairs for layer in pair))

    def forward(self, x):
        x = self.down(x)
        if self.inner is None:
            return x
        coarse = functional.interpolate(self.inner(functional.max_pool2d(x, 2)), scale_factor=2, mode="bilinear")
        return self.up(torch.cat([x, coarse], 1))


def unet():
    """Segmentation, with group norm and bilinear upsampling."""
    model = nn.Sequential(UNet(3, 16, 3), nn.Conv2d(16, 4, 1))
    data = TensorDataset(torch.randn(SAMPLES, 3, 96, 96), torch.randint(4, (SAMPLES, 96, 96)))
    return model, data, 4, lambda x, y: functional.cross_entropy(model(x), y)


def scans():
    """A 3-D network."""
    blocks = [
        (nn.Conv3d(*widths, 3, padding=1), nn.BatchNorm3d(widths[1]), nn.ReLU(), nn.MaxPool3d(2))
        for widths in [(1, 16), (16, 32), (32, 64)]
    ]
    head = nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(64, 10)
    return classifier(nn.Sequential(*(layer for block in blocks for layer in block), *head), (1, 32, 32, 32), 4)


def signals():
    """A 1-D network, as for electrocardiograms."""
    blocks = [
        (nn.Conv1d(inputs, outputs, size, padding=size // 2), nn.BatchNorm1d(outputs), nn.ReLU(), nn.MaxPool1d(2))
        for inputs, outputs, size in [(12, 32, 7), (32, 64, 5), (64, 128, 5), (128, 128, 3)]
    ]
    head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, 10)
    return classifier(nn.Sequential(*(layer for block in blocks for layer in block), *head), (12, 2000), 32)


MODELS = {f.__name__: f for f in (mobilenet, unet, scans, signals)}

if __name__ == "__main__":
    main(MODELS)
