"""Times single convolutions, forward and backward, in turns with torch's own. Run it on an idle machine.

    cpulaunch --fast scripts/benchmarks/convolutions.py [WORD ...]

Only the layers that hold one of the words are run. The last column has the C functions that the timing chose.
"""

import statistics
import sys
import time
from collections import Counter

import torch
from _cpulaunch_hook.fast import native
from _cpulaunch_hook.fast.operators import torchs_own

SECONDS_A_LAYER = 0.15
LEAST_TURNS = 3

# The input's shape, output channels, the filter, and what is not a stride of 1 with half the filter as padding.
LAYERS = {
    "ResNet, stem": ((16, 3, 128, 128), 64, 7, {"stride": 2, "first": True}),
    "ResNet, 32²": ((16, 64, 32, 32), 64, 3, {}),
    "ResNet, 32², channels-last": ((16, 64, 32, 32), 64, 3, {"last": True}),
    "ResNet, 7²": ((16, 256, 7, 7), 256, 3, {}),
    "ResNet, 4²": ((16, 512, 4, 4), 512, 3, {}),
    "ResNet, strided": ((16, 128, 14, 14), 256, 3, {"stride": 2}),
    "ResNet, shortcut": ((16, 64, 32, 32), 128, 1, {"stride": 2}),
    "ResNet, 1 × 1, channels-last": ((16, 256, 14, 14), 64, 1, {"last": True}),
    "ResNeXt, groups": ((8, 128, 28, 28), 128, 3, {"groups": 32}),
    "DeepLab, dilated": ((2, 128, 33, 33), 128, 3, {"dilation": 6, "padding": 6}),
    "MobileNet, expansion": ((12, 16, 64, 64), 96, 1, {}),
    "MobileNet, projection": ((12, 960, 4, 4), 160, 1, {}),
    "MobileNet, projection, channels-last": ((12, 384, 4, 4), 64, 1, {"last": True}),
    "MobileNet, expansion, channels-last": ((12, 24, 32, 32), 144, 1, {"last": True}),
    "MobileNet, depthwise": ((12, 144, 32, 32), 144, 3, {"groups": 144}),
    "MobileNet, depthwise, strided": ((12, 96, 64, 64), 96, 3, {"groups": 96, "stride": 2}),
    "MobileNet, depthwise, channels-last": ((12, 144, 32, 32), 144, 3, {"groups": 144, "last": True}),
    "EfficientNet, depthwise": ((12, 672, 8, 8), 672, 5, {"groups": 672}),
    "EfficientNet, squeeze": ((12, 1152, 1, 1), 48, 1, {}),
    "ConvNeXt, depthwise": ((16, 48, 32, 32), 48, 7, {"groups": 48, "last": True}),
    "ConvNeXt, downsampling": ((16, 96, 16, 16), 192, 2, {"stride": 2, "padding": 0, "last": True}),
    "ViT, patches": ((8, 3, 224, 224), 192, 16, {"stride": 16, "padding": 0, "first": True}),
    "U-Net, top": ((2, 16, 128, 128), 16, 3, {}),
    "U-Net, transposed": ((4, 64, 32, 32), 32, 2, {"stride": 2, "padding": 0, "transposed": True}),
    "U-Net, head": ((4, 16, 96, 96), 2, 1, {}),
    "DCGAN, transposed": ((32, 128, 8, 8), 64, 4, {"stride": 2, "padding": 1, "transposed": True}),
    "DCGAN, last": ((32, 64, 16, 16), 3, 4, {"stride": 2, "padding": 1, "transposed": True}),
    "LeNet": ((64, 6, 14, 14), 16, 5, {"padding": 0}),
    "3-D, first": ((4, 1, 32, 32, 32), 16, 3, {"first": True}),
    "3-D": ((4, 16, 16, 16, 16), 32, 3, {}),
    "3-D, strided": ((2, 16, 24, 24, 24), 32, 3, {"stride": 2}),
    "1-D, 3 taps": ((32, 128, 250), 128, 3, {}),
    "1-D, 5 taps": ((32, 64, 500), 128, 5, {}),
    "1-D, 9 taps": ((16, 32, 1000), 64, 9, {}),
    "1-D, dilated": ((8, 64, 1000), 64, 3, {"dilation": 8, "padding": 8}),
    "1-D, depthwise": ((8, 144, 500), 144, 31, {"groups": 144}),
    "odd, as wide as the input": ((16, 1, 40, 300), 100, (4, 300), {"padding": 0}),
    "odd, one channel": ((4, 1, 128, 128), 1, 11, {}),
    "odd, blur of RGB": ((4, 3, 128, 128), 3, 11, {"groups": 3}),
    "odd, batch of 1": ((1, 32, 26, 26), 32, 3, {}),
    "odd, tiny batch": ((2, 4, 6, 6), 4, 3, {}),
    "odd, tiny batch, 1 × 1": ((2, 16, 4, 4), 16, 1, {}),
    "odd, tiny batch, channels-last": ((2, 4, 8, 8), 8, 3, {"last": True}),
    "odd, tiny": ((1, 4, 10, 10), 8, 3, {}),
    "odd, tiny 1 × 1": ((1, 16, 8, 8), 16, 1, {}),
}


def passes(shape, outputs, kernel, given):
    """A function that runs the layer forward and backward with the two operators that it is given."""
    dims, groups, transposed = len(shape) - 2, given.get("groups", 1), given.get("transposed", False)
    kernel = (kernel,) * dims if isinstance(kernel, int) else kernel
    channels = (shape[1], outputs // groups) if transposed else (outputs, shape[1] // groups)
    layout = torch.channels_last if given.get("last") else torch.contiguous_format
    x, weight = (torch.randn(each).to(memory_format=layout) for each in (shape, (*channels, *kernel)))
    bias, weight = torch.randn(outputs), weight.requires_grad_()
    sizes = given.get("stride", 1), given.get("padding", kernel[0] // 2), given.get("dilation", 1)
    options = *([size] * dims for size in sizes), transposed, [0] * dims, groups

    def run(forward, backward):
        out = forward(x, weight, bias, *options)
        backward(out, x, weight, [outputs], *options, [not given.get("first"), True, True])

    return run


def race(run):
    """The median seconds of torch's and of ours, and the C functions of ours."""
    own = torchs_own("aten::convolution"), torchs_own("aten::convolution_backward")
    ours, times = (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default), ([], [])
    run(*ours)
    before = Counter(native.calls)
    run(*ours)
    used, end = native.calls - before, time.perf_counter() + SECONDS_A_LAYER
    while time.perf_counter() < end or len(times[0]) < LEAST_TURNS:
        for taken, operators in zip(times, (own, ours)):
            start = time.perf_counter()
            run(*operators)
            taken.append(time.perf_counter() - start)
    return *map(statistics.median, times), used


@torch.no_grad()
def main(words):
    print(f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}\n")
    print("| layer | torch, ms | ours, ms | speed-up | C |\n|---|---|---|---|---|")
    for name, layer in LAYERS.items():
        if not words or any(word in name for word in words):
            theirs, ours, used = race(passes(*layer))
            methods = " ".join(each.rpartition("_")[2] for each in used.elements() if not each.startswith("gate"))
            print(f"| {name} | {1000 * theirs:.2f} | {1000 * ours:.2f} | {theirs / ours:.2f} | {methods} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
