import copy
import io
import pickle
import random
import sys
from unittest import mock

import pytest
import torch
from torch import nn, optim

from cpulaunch._hook.fast import operators, self_check
from tests.hook.fast.support import (
    LIBRARIES,
    assert_close,
    assert_raises_as_torch,
    installed,
    kinds_of_data,
    threads,
    using,
)

CHOICES = {
    optim.Adam: {"amsgrad": [False, True], "betas": [(0.9, 0.999), (0.0, 0.9), (0.5, 0.99)], "eps": [1e-8, 1e-3]},
    optim.AdamW: {"amsgrad": [False, True], "foreach": [None, True, False]},
    optim.SGD: {"momentum": [0, 0.9], "dampening": [0, 0, 0.1], "nesterov": [False, True]},
    optim.RMSprop: {"momentum": [0, 0.9], "centered": [False, True], "alpha": [0.99, 0.4]},
    optim.Adagrad: {"lr_decay": [0, 0.1], "initial_accumulator_value": [0, 0.5]},
}


@pytest.fixture(autouse=True, scope="module")
def _hooked():
    """torch wraps a class's step as it makes the first instance. Over our patch, that could not be undone."""
    for kind in CHOICES:
        kind([torch.zeros(1)])


def steps_taken(calls):
    return operators.ran["optimizers"] if calls["optimizer_update"] else 0


def everything(optimizer):
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    found = {f"output {index}": p.detach() for index, p in enumerate(parameters)}
    for index, p in enumerate(parameters):
        found |= {f"output {index} {key}": value for key, value in optimizer.state.get(p, {}).items()}
    return found


def train(kind, options, tensors, steps=4, between=None, dtype=None):
    torch.manual_seed(1)
    parameters = [nn.Parameter(x.to(dtype, copy=True)) for x in tensors]
    optimizer = kind([{"params": parameters[:1], "lr": 0.01}, {"params": parameters[1:]}], **{"lr": 0.1, **options})
    for step in range(steps):
        optimizer.zero_grad()
        for index, p in enumerate(parameters):
            if (index, step) != (2, 1):
                p.grad = torch.empty_like(p).copy_(list(kinds_of_data(*p.shape, 1).values())[index % 4][..., 0])
        if between and step == 2:
            between(optimizer, parameters)
        optimizer.step()
    return everything(optimizer)


def tensors():
    images = torch.randn(4, 3, 5, 2).contiguous(memory_format=torch.channels_last)
    return [torch.randn(37, 5), torch.randn(()), torch.randn(9, 130).T, images, torch.randn(0, 3), torch.randn(18)[1:]]


@pytest.mark.parametrize("kind", CHOICES)
def test_random_options_are_as_near_to_float64_as_torchs(kind):
    draw, start = random.Random(0), tensors()
    for turn in range(9):
        choices = {**CHOICES[kind], "weight_decay": [0, 0.1], "maximize": [False, True]}
        options = {name: draw.choice(values) for name, values in choices.items()}
        if options.get("nesterov"):
            options |= {"momentum": 0.8, "dampening": 0}
        exact, torchs = train(kind, options, start, dtype=torch.float64), train(kind, options, start)
        operators.ran.clear()
        with using(LIBRARIES[turn % len(LIBRARIES)]), installed("optimizers") as calls:
            self_check.compare(train(kind, options, start), torchs, exact, 2e-7)
            assert steps_taken(calls) >= 6
            for name, value in train(kind, options, start, dtype=torch.float64).items():
                assert_close(value, exact[name], 1e-12, name)


@pytest.mark.parametrize("count", [2, 3, 7])
def test_threads_change_nothing(count):
    start = [torch.randn(3), torch.randn(300, 301), *tensors(), torch.randn(5000)]
    with installed("optimizers"):
        expected = train(optim.AdamW, {}, start)
        with threads(count):
            torch.testing.assert_close(train(optim.AdamW, {}, start), expected, rtol=0, atol=0)


def set_state(**changes):
    def change(optimizer, parameters):
        state = optimizer.state[parameters[2]]
        state.update({key: how(state[key]) for key, how in changes.items()})

    return change


def reload(optimizer, parameters):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def tie(optimizer, parameters):
    optimizer.param_groups[1]["params"].append(parameters[2])


def share_the_step(optimizer, parameters):
    optimizer.state[parameters[2]]["step"] = optimizer.state[parameters[3]]["step"]


CHANGES = {
    "an integer step": set_state(step=lambda step: step.long()),
    "a step in float64": set_state(step=lambda step: step.double()),
    "a shared step": share_the_step,
    "state in another order": set_state(exp_avg=torch.Tensor.contiguous),
    "negated state": set_state(exp_avg=torch.Tensor._neg_view),
    "state is dropped": lambda optimizer, _: optimizer.state.clear(),
    "a checkpoint": reload,
    "new data": lambda _, parameters: setattr(parameters[0], "data", torch.ones(37, 5)),
    "data with gaps": lambda _, parameters: setattr(parameters[0], "data", torch.ones(37, 10)[:, ::2]),
    "an expanded gradient": lambda _, parameters: setattr(parameters[0], "grad", torch.ones(5).expand(37, 5)),
    "an infinite gradient": lambda _, parameters: parameters[0].grad[0].fill_(torch.inf),
    "a parameter twice": tie,
    "a tensor for a rate": lambda optimizer, _: optimizer.param_groups[1].update(lr=torch.tensor(0.3)),
    "other betas": lambda optimizer, _: optimizer.param_groups[1].update(betas=[0.5, 0.6]),
    "other eps": lambda optimizer, _: optimizer.param_groups[1].update(eps=0.5),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_a_script_changes_between_steps(name):
    start = tensors()
    expected = train(optim.Adam, {"amsgrad": True}, start, between=CHANGES[name])
    with installed("optimizers") as calls:
        got = train(optim.Adam, {"amsgrad": True}, start, between=CHANGES[name])
    assert calls["optimizer_update"]
    torch.testing.assert_close(got, expected, equal_nan=True)


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad])
def test_unusual_parameters_are_torchs_and_the_rest_ours(kind):
    def run():
        torch.manual_seed(0)
        table, layer = nn.Embedding(9, 4, sparse=True), nn.Linear(4, 2)
        odd = [nn.Parameter(torch.ones(3, dtype=dtype)) for dtype in (torch.bfloat16, torch.complex64)]
        optimizer = kind([*table.parameters(), *odd, *layer.parameters()], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (layer(table(torch.tensor([1, 4]))).square().sum() + sum(p.abs().sum() for p in odd)).backward()
            optimizer.step()
        return everything(optimizer)

    expected = run()
    operators.ran.clear()
    with installed("optimizers") as calls:
        torch.testing.assert_close(run(), expected)
    assert steps_taken(calls) == 3


ERRORS = {
    "state of another shape": set_state(exp_avg=lambda state: state[:2].clone()),
    "state of another type": set_state(exp_avg=torch.Tensor.double),
    "a plain number for a step": set_state(step=int),
    "missing state": lambda optimizer, parameters: optimizer.state[parameters[2]].pop("exp_avg_sq"),
    "a sparse gradient": lambda _, parameters: setattr(parameters[0], "grad", parameters[0].grad.to_sparse()),
    "a beta of 1": lambda optimizer, _: optimizer.param_groups[0].update(betas=(1.0, 0.9)),
    "text for a rate": lambda optimizer, _: optimizer.param_groups[0].update(lr="0.1"),
    "capturable": lambda optimizer, _: optimizer.param_groups[0].update(capturable=True),
    "state from inference": set_state(exp_avg=torch.inference_mode()(torch.clone)),
}


@pytest.mark.parametrize("name", ERRORS)
def test_errors_are_torchs(name):
    assert_raises_as_torch("optimizers", lambda: train(optim.Adam, {}, tensors(), between=ERRORS[name]))


def test_hooks_closures_schedulers_versions_and_copies():
    def run():
        torch.manual_seed(0)
        layer, events = nn.Linear(3, 2), []
        optimizer = optim.AdamW(layer.parameters())
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        optimizer.register_step_pre_hook(lambda *_: events.append("before"))
        optimizer.register_step_post_hook(lambda *_: events.append(layer.weight._version > version))

        def closure():
            optimizer.zero_grad()
            (loss := layer(torch.ones(3)).square().sum()).backward()
            return loss

        for _ in range(4):
            version = layer.weight._version
            with torch.no_grad():
                events.append(round(optimizer.step(closure=closure).item(), 4))
            schedule.step()
        copies = copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))
        return events, sorted(vars(optimizer)), [each.state_dict()["param_groups"] for each in copies]

    expected = run()
    with installed("optimizers") as calls:
        assert run() == expected
    assert calls["optimizer_update"]


def test_a_replaced_part_of_the_step_runs():
    class Halving(optim.SGD):
        def _init_group(self, group, *lists):
            for p in group["params"]:
                p.grad = p.grad if p.grad is None else p.grad / 2
            return super()._init_group(group, *lists)

    start = tensors()
    expected = train(Halving, {}, start)
    with installed("optimizers") as calls:
        torch.testing.assert_close(train(Halving, {}, start), expected)
        with mock.patch.dict(vars(sys.modules["torch.optim.sgd"]), sgd=mock.Mock()) as home:
            train(optim.SGD, {}, start)
            assert home["sgd"].call_count == 8
    assert not calls["optimizer_update"]


def test_an_option_of_a_later_torch_is_left_to_it():
    original = optim.SGD.__init__

    def __init__(self, params, lr=0.1, momentum=0, dampening=0, weight_decay=0, nesterov=False, maximize=False, new=0):
        original(self, params, lr)
        self.param_groups[0]["new"] = self.param_groups[1]["new"] = new

    with mock.patch.object(optim.SGD, "__init__", __init__), installed("optimizers") as calls:
        train(optim.SGD, {"new": 1}, tensors())
        assert not calls["optimizer_update"]
        train(optim.SGD, {}, tensors())
        assert calls["optimizer_update"]


def test_a_compiled_step_is_right_and_later_ones_are_ours():
    def compiled(optimizer, parameters):
        torch.compile(optimizer.step, backend="eager")()

    start = tensors()[:3]
    expected = train(optim.Adam, {}, start, between=lambda optimizer, _: optimizer.step())
    with installed("optimizers") as calls:
        torch.testing.assert_close(train(optim.Adam, {}, start, between=compiled), expected, rtol=1e-4, atol=1e-5)
        calls.clear()
        train(optim.Adam, {}, start)
    assert calls["optimizer_update"]
