"""As operators.py, for what lies between convolutions.

cpulaunch --fast scripts/benchmarks/layers.py [WORD ...]
"""

import sys
from functools import partial

import operators
from torch import nn

IMAGES, SCANS, SIGNALS = (8, 64, 64, 64), (4, 16, 32, 32, 32), (32, 32, 2000)
LAYERS = [
    ("batch norm", nn.BatchNorm2d(64), IMAGES),
    ("batch norm", nn.BatchNorm2d(96), (16, 96, 64, 64)),
    ("batch norm", nn.BatchNorm2d(384), (16, 384, 8, 8)),
    ("batch norm", nn.BatchNorm2d(960), (16, 960, 4, 4)),
    ("batch norm", nn.BatchNorm2d(16), (4, 16, 16, 16)),
    ("batch norm", nn.BatchNorm3d(16), SCANS),
    ("instance norm", nn.InstanceNorm2d(64, affine=True), IMAGES),
    ("max pooling, 2", nn.MaxPool2d(2), IMAGES),
    ("max pooling, 3 by 2", nn.MaxPool2d(3, 2, 1), IMAGES),
    ("max pooling, 2", nn.MaxPool1d(2), SIGNALS),
    ("max pooling, 2", nn.MaxPool3d(2), SCANS),
    ("average pooling, 2", nn.AvgPool2d(2), IMAGES),
    ("average pooling, 4", nn.AvgPool2d(4), (16, 512, 4, 4)),
    ("adaptive pooling, to 7", nn.AdaptiveAvgPool2d(7), IMAGES),
    ("global pooling", nn.AdaptiveAvgPool2d(1), IMAGES),
    *((mode, nn.Upsample(scale_factor=2, mode=mode), (2, 64, 64, 64)) for mode in ("nearest", "bilinear", "bicubic")),
    ("nearest", nn.Upsample(scale_factor=2), (2, 32, 8, 8)),
    ("trilinear", nn.Upsample(scale_factor=2, mode="trilinear"), (2, 32, 16, 16, 16)),
    ("reflection", nn.ReflectionPad2d(1), IMAGES),
    *((kind.__name__, kind(), IMAGES) for kind in (nn.SiLU, nn.Mish, nn.ELU, nn.Tanh, nn.PReLU, nn.ReLU6)),
    ("SiLU", nn.SiLU(), (32, 1024)),
    ("ReLU6", nn.ReLU6(), (128, 1024)),
]

if __name__ == "__main__":
    operators.SECONDS_A_CASE = 0.2
    operators.race(*operators.given(nn.ReLU(), IMAGES))  # the first backward pass imports SymPy
    operators.CASES = {
        f"{name}, {' × '.join(map(str, shape))}": partial(operators.given, layer, shape)
        for name, layer, shape in LAYERS
    }
    operators.main(sys.argv[1:])
