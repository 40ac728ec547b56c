"""Runs the samples that torch ships for its modules and optimizers, and records each outcome for suites.py.

    torch_suites.py module_db|optim_db OUT.json [--quick]

torch's samples are tiny, so our operators' thresholds of size are taken away: they would leave every call to torch.
"""

import argparse
import json
import random
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

QUICK_MODULES = ("Conv2d", "Conv3d", "BatchNorm2d", "Embedding", "GELU", "GRU", "LSTM", "Linear", "CrossEntropyLoss")
QUICK_OPTIMIZERS = ("Adam", "AdamW", "SGD", "Adagrad")
QUICK_SAMPLES = 12


def checksums(values):
    """Two numbers a tensor, which depend on where each element is."""
    found = []
    for tensor in tree_leaves(values):
        if isinstance(tensor, torch.Tensor):
            flat = tensor.detach().to_dense().flatten().double().nan_to_num(7, 8, 9)
            weights = torch.arange(len(flat)).cos() + 2
            found += [float((part * weights).mean()) if len(flat) else 0.0 for part in (flat, flat.abs())]
    return found


def run_module(info, sample, training):
    module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).train(training)
    for layer in module.modules():  # --fast draws other masks
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0
        elif isinstance(getattr(layer, "dropout", None), float):
            layer.dropout = 0.0
    args, kwargs = sample.forward_input.args, sample.forward_input.kwargs
    outputs = tree_leaves(module(*args, **kwargs))
    given = tree_leaves((args, kwargs, list(module.parameters())))
    sources = [x for x in given if isinstance(x, torch.Tensor) and x.requires_grad]
    losses = [x.sin().sum() for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad]
    gradients = torch.autograd.grad(losses, sources, allow_unused=True) if losses else ()
    return checksums((outputs, gradients, list(module.buffers())))


def module_cases(quick):
    from torch.testing._internal.common_modules import module_db

    for info in module_db:
        if not quick or info.module_cls.__name__ in QUICK_MODULES:
            for training in (True, False) if info.train_and_eval_differ else (True,):
                seed()
                samples = info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=training)
                for index, sample in enumerate(samples[: QUICK_SAMPLES if quick else None]):
                    if sample.forward_input is not None:
                        yield f"{info.name} {index} {training=}", partial(run_module, info, sample, training)


def run_optimizer(info, options):
    shapes = [(5, 3), (4, 7)] if info.optim_cls.__name__ == "Muon" else [(5, 3), (7,), (), (2, 3, 4, 4)]
    weights = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    optimizer = info.optim_cls(weights, **options)

    def closure():
        optimizer.zero_grad()
        loss = sum((weight - 1).square().sum() for weight in weights)
        loss.backward()
        for weight in weights if info.only_supports_sparse_grads else ():
            weight.grad = weight.grad.to_sparse()
        return loss

    for _ in range(4):
        optimizer.step(closure)
    # Near the minimum, L-BFGS keeps the reciprocals of rounding errors.
    return checksums((weights, {} if info.step_requires_closure else optimizer.state_dict()["state"]))


def optimizer_cases(quick):
    from torch.testing._internal.common_optimizers import optim_db

    for info in optim_db:
        if not quick or info.name in QUICK_OPTIMIZERS:
            for index, sample in enumerate(info.optim_inputs_func(device="cpu")):
                for kind in (None, *info.supported_impls):
                    options = {**sample.kwargs, **({kind: True} if kind in ("foreach", "fused") else {})}
                    yield f"{info.name} {index} {kind}", partial(run_optimizer, info, options)


def seed():
    random.seed(0)
    torch.manual_seed(0)


def remove_thresholds():
    for name, module in list(sys.modules.items()):
        if name.startswith("_cpulaunch_hook.fast."):
            for constant in vars(module):
                if constant.startswith(("SMALLEST", "FEWEST")):
                    setattr(module, constant, 2)
    for kernel in getattr(sys.modules.get("_cpulaunch_hook.fast.operators"), "kernels", {}).values():
        offers, kernel.offers = kernel.offers, []
        for offer in offers:
            kernel.add(offer._replace(smallest=2))


def main():
    suites = {"module_db": module_cases, "optim_db": optimizer_cases}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("out", type=Path)
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    remove_thresholds()
    outcomes = {}
    for name, run in suites[args.suite](args.quick):
        seed()
        try:
            outcomes[name] = run()
        except Exception as error:
            outcomes[name] = type(error).__name__
    args.out.write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main()
