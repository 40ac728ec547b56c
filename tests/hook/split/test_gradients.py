"""Whatever a script does with autograd, a split call's results behave as a whole call's."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .support import Net, score, train


def critic():
    return nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, 1))


def with_features():
    def forward(net, x):
        early = net.layer(x).tanh()
        late = net.layer(early).sin() + x
        return early, late, (late * early).mean()

    return Net(forward)


def penalty(model, x):
    out = model(x.requires_grad_())
    (slope,) = torch.autograd.grad(out, x, out.cos(), create_graph=True)
    return score(out) + slope.square().sum()


def third_derivative(model, x):
    value = score(model(x.requires_grad_()))
    for _ in range(2):
        value = score(torch.autograd.grad(value, x, create_graph=True)[0].sin())
    return value


def meta_step(model, x):
    names, weights = zip(*model.named_parameters())
    slopes = torch.autograd.grad(score(model(x)), weights, create_graph=True)
    stepped = {name: weight - 0.1 * slope for name, weight, slope in zip(names, weights, slopes)}
    return score(torch.func.functional_call(model, stepped, (x + 1,)))


def backward_twice(model, x):
    out = model(x)
    out.sum().backward(retain_graph=True)
    return score(out)


def written_to(model, x):
    return score(model(x).mul_(2).relu_())


def hook_on_weight(model, x):
    hook = model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    score(model(x)).backward()
    hook.remove()
    return score(model(x))


def gradient_of_features(model, x):
    early, late, loss = model(x)
    slopes = torch.autograd.grad(loss + late.sum(), [early, late], create_graph=True)
    return loss + score(slopes)


def retained_features(model, x):
    early, late, loss = model(x)
    early.retain_grad()
    (loss + score(late)).backward(retain_graph=True)
    return loss * score(early.grad)


def hook_on_features(model, x):
    early, late, loss = model(x)
    late.register_hook(lambda gradient: gradient / gradient.norm())
    return loss + score(early)


@pytest.mark.parametrize(
    ("make", "loss_of"),
    [(critic, use) for use in (penalty, meta_step, backward_twice, written_to, hook_on_weight)]
    + [(with_features, third_derivative)]  # torch's own for batch norm takes the statistics for constants
    + [(with_features, use) for use in (gradient_of_features, retained_features, hook_on_features)],
)
def test_use_of_gradients(split, make, loss_of):
    def run():
        model = make()
        return train(model, lambda step: loss_of(model, torch.randn(7, 6)), 3)

    split.splits(run)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_checkpointing_runs_whole(split, reentrant, inside):
    def run():
        model = Net(lambda net, x: checkpoint(net.part, net.layer(x), use_reentrant=reentrant), part=critic())
        call = model if inside else lambda x: model.function(model, x)
        return train(model, lambda step: score(call(torch.randn(7, 6))))

    split.refuses(run, "autograd.Function" if reentrant else "checkpointing")


def test_weight_hooks_never_meet_a_missing_gradient(split):
    def run():
        model = Net(lambda net, x: (net.layer(x), net.spare(x)), spare=nn.Linear(6, 1))
        for weight in model.parameters():
            weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        return train(model, lambda step: score(model(torch.randn(7, 6))[0]))

    split.refuses(run, "hook on a gradient")


def test_only_the_gradients_that_are_asked_for_are_computed(split):
    def run():
        model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 1))
        for _ in range(3):
            y = model(torch.randn(7, 6))
            for part, loss in (model[:3], y.sum()), (model[3:], y.square().sum()):
                loss.backward(inputs=list(part.parameters()), retain_graph=True)
                torch.optim.SGD(part.parameters(), 0.1).step()
        return model.state_dict()

    split.splits(run)


def test_errors_of_the_backward_pass(split):
    def run():
        model = critic()
        loss = [model(torch.randn(7, 6)).sum() for _ in range(2)][-1]
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        loss = model(torch.randn(7, 6)).sum()
        with torch.no_grad():
            model[-1].weight.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        return train(model, lambda step: score(model(torch.randn(7, 6))))

    split.splits(run, at_least=6)


def test_nothing_is_kept_alive(split):
    def run():
        model = with_features()
        model.__dict__["itself"] = model
        model.function = lambda net, x, forward=model.function: forward(net.itself, x)
        for _ in range(3):
            x = torch.randn(7, 6)
            early, _, loss = model(x)
            loss.backward()
        gc.disable()
        try:
            tensors = [weakref.ref(x.untyped_storage()), weakref.ref(early.untyped_storage())]
            del x, early, loss, _
            assert [tensor() for tensor in tensors] == [None, None]
        finally:
            gc.enable()
        return weakref.ref(model)

    model = split.run(run)
    gc.collect()
    assert (split.count, model()) == (2, None)
