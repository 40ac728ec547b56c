"""Models built to be split wrongly. Each must give plain torch's numbers."""

import functools
import itertools
import random
import threading
import types
import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .support import Net, score, train, training


class Normalised(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: gradient / gradient.norm())


def centre(x: torch.Tensor):
    x.sub_(x.mean(0))


def first_row_only(net, x):
    return net.layer(x).scatter(1, torch.zeros(1, 1, dtype=torch.long), 9.0)


def through_a_view(net, x):
    h = net.layer(x).clone()
    h.view(-1)[:3] = 0
    return h


def by_position(net, x):
    return net.layer(x) * torch.arange(len(x))[:, None]


def reseeded(net, x):
    torch.manual_seed(1)
    return F.dropout(net.layer(x))


def written_copy(net, x):
    h = net.layer(x[:, None] * torch.arange(2.0)[:, None])
    h.transpose(0, 1).reshape(-1, 6).mul_(2)  # a copy of the whole batch, and a view of one sample
    return h


def without_flash(net, x):
    with sdpa_kernel(SDPBackend.MATH):
        return net.layer(x)


def by_a_library(context):
    """Hidden from the search for names."""
    held = types.MappingProxyType({0: context})

    def forward(net, x):
        with held[0]():
            return net.layer(x)

    return forward


TABLE = nn.Parameter(torch.ones(6, 6, dtype=torch.float64))
# Batch and features are both 6 long.
MIXING = {
    "flip": (lambda net, x: net.layer(x) * x.flip(0), "flip works across"),
    "roll": (lambda net, x: net.layer(x.roll(1, 0)), "roll works across"),
    "similarities": (lambda net, x: net.layer(x) @ x.T, "matmul works across"),
    "plus its transpose": (lambda net, x: net.layer(x + x.T), "works across"),
    "softmax": (lambda net, x: net.layer(x).softmax(0), "softmax works across"),
    "softmax by axis": (lambda net, x: torch.cumsum(net.layer(x), axis=0), "cumsum works across"),
    "deviation": (lambda net, x: net.layer(x) / x.std(), "std works across"),
    "maximum": (lambda net, x: net.layer(x).max(), "max works across"),
    "first sample": (lambda net, x: net.layer(x - x[0]), "indexing works across"),
    "first half": (lambda net, x: net.layer(x[: len(x) // 2]), "indexing works across"),
    "sorted": (lambda net, x: net.layer(x[x[:, 0].argsort()]), "works across"),
    "indexed by the data": (lambda net, x: net.layer(x[x.argmax(1)]), "indexing works across"),
    "pairs": (lambda net, x: net.layer(x).view(-1, 2, 6).mean(1), "view works across"),
    "doubled": (lambda net, x: net.layer(torch.cat([x, -x])), "cat works across"),
    "row sums along the columns": (lambda net, x: net.layer(x * x.sum(1)), "works across"),
    "row for each sample": (lambda net, x: net.layer(x) + net.layer.weight, "rows of a buffer or weight"),
    "norm over all": (lambda net, x: F.layer_norm(net.layer(x), (6, 6)), "layer_norm works across"),
    "unbatched convolution": (lambda net, x: F.conv1d(x, net.layer.weight[..., None]), "conv1d works across"),
    "attention over samples": (lambda net, x: F.scaled_dot_product_attention(net.layer(x), x, x), "works across"),
    "first row only": (first_row_only, "scatter works across"),
    "through a view": (through_a_view, "indexing works across"),
    "masked": (lambda net, x: net.layer(x)[x[:, 0] > -1], "size of a tensor depends on the data"),
    "unknown": (lambda net, x: torch.cdist(net.layer(x), x), "uses cdist"),
    "scaled by the size": (lambda net, x: net.layer(x) * len(x), "gives to mul depends on the batch's size"),
    "filled with the size": (lambda net, x: net.layer(x) + torch.full((len(x), 1), len(x)), "gives to full"),
    "counted down": (lambda net, x: net.layer(x) * torch.arange(len(x), 0, -1)[:, None], "arange works across"),
    "branch on the size": (lambda net, x: net.layer(x.sin() if len(x) > 4 else x), "which operators"),
    "returns the size": (lambda net, x: {len(x): net.layer(x)}, "what it returns"),
    "read into Python": (lambda net, x: net.layer(x) / x.abs().max().item(), "into Python"),
    "through NumPy": (lambda net, x: net.layer(torch.from_numpy(x.numpy()[::-1].copy())), "hands torch a ndarray"),
    "made by NumPy": (lambda net, x: net.layer(x) * torch.from_numpy(numpy.ones(1) * len(x)), "out of torch's sight"),
    "own backward": (lambda net, x: Normalised.apply(net.layer(x)), "autograd.Function"),
    "hook on an activation": (lambda net, x: ((h := net.layer(x)).register_hook(F.normalize), h)[1], "function"),
    "writes to its argument": (lambda net, x: net.layer(x.relu_()), "writes to a buffer, weight or argument"),
    "writes to a weight": (lambda net, x: net.layer(x) + net.layer.bias.data[:1].mul_(0.5), "writes to a buffer"),
    "weight by the size": (lambda net, x: F.linear(x, (net.layer.weight, TABLE)[len(x) < 4]), "picks a weight"),
    "returns a view too": (lambda net, x: (h := net.layer(x), h[:, -1]), "returns a view"),
    "returns a view of its argument": (lambda net, x: (net.layer(x), x[:, 0]), "returns a view"),
    "backend flags": (without_flash, "setting of the whole process"),
    "hidden flags": (by_a_library(functools.partial(sdpa_kernel, SDPBackend.MATH)), "setting of the whole process"),
    "hidden filters": (by_a_library(warnings.catch_warnings), "setting of the whole process"),
    "seeds": (reseeded, "sets torch's seed"),
}


@pytest.mark.parametrize("name", MIXING)
def test_model_that_is_refused(split, name):
    forward, reason = MIXING[name]
    split.refuses(training(lambda: Net(forward), steps=5), reason)
    assert split.count == 0


def test_position_in_the_batch(split):
    split.splits(training(lambda: Net(by_position)))


def test_write_to_what_is_a_view_only_in_a_shard(split):
    split.refuses(training(lambda: Net(written_copy), (3, 6)), "whether reshape copies")


@pytest.mark.parametrize("hidden", [False, True] if hasattr(torch.jit, "script") else [])
def test_torchscript(split, hidden):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted = torch.jit.script(centre)
    held = types.MappingProxyType({0: scripted}) if hidden else [scripted]

    def forward(net, x):
        held[0](h := net.layer(x))
        return h.tanh()

    split.refuses(training(lambda: Net(forward)), "does not show writes" if hidden else "compiled")


def test_padded_evaluation_of_torchs_encoder(split):
    def run():
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
        padding = torch.arange(3) > torch.arange(4)[:, None]
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return [model(torch.randn(4, 3, 4), src_key_padding_mask=padding) for _ in range(3)]

    split.refuses(run, "nested tensors")


GLOBALS = {"calls": 0}
CALLS = 0


class Counted:
    calls = 0


def effects():
    """Each with a function that gives what it has left behind."""
    calls, seen, array, ticks = 0, [], numpy.zeros(1), itertools.count()

    def in_a_global(net, h):
        global CALLS
        CALLS += 1

    def in_a_closure(net, h):
        nonlocal calls
        calls += 1

    def in_a_class(net, h):
        Counted.calls += 1

    return {
        "attribute": (lambda net, h: setattr(net, "last", h.detach()), lambda net: net.last),
        "made-up name": (lambda net, h: setattr(net, f"last{1}", h.detach()), lambda net: net.last1),
        "list": (lambda net, h: seen.append(h.detach()), lambda net: seen),
        "dict": (lambda net, h: GLOBALS.update(calls=GLOBALS["calls"] + 1), lambda net: GLOBALS["calls"]),
        "global": (in_a_global, lambda net: CALLS),
        "closure": (in_a_closure, lambda net: calls),
        "class": (in_a_class, lambda net: Counted.calls),
        "array": (lambda net, h: array.__iadd__(1), lambda net: array),
        "iterator": (lambda net, h: next(ticks), lambda net: next(ticks)),
        "buffer": (lambda net, h: net.average.lerp_(h.detach().mean(0), 0.1), lambda net: net.average),
        "new buffer": (lambda net, h: setattr(net, "average", h.detach().sum(0)), lambda net: net.average),
        "Python's generator": (lambda net, h: random.random(), lambda net: random.random()),
        "NumPy's generator": (lambda net, h: numpy.random.rand(), lambda net: numpy.random.rand()),
    }


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("name", effects())
def test_side_effect_happens_once(split, name, start):
    """From the first call, or only after calls were split. Nothing that we watch announces it then."""

    def run():
        global CALLS
        CALLS = Counted.calls = GLOBALS["calls"] = 0
        random.seed(0), numpy.random.seed(0)
        effect, left = effects()[name]
        switch = bytearray(1)

        def forward(net, x):
            h = net.layer(x)
            if switch[0]:
                effect(net, h)
            return h

        def loss_of(step):
            switch[0] = step >= start
            return score(model(torch.randn(6, 6)))

        model = Net(forward)
        model.register_buffer("average", torch.zeros(6))
        return train(model, loss_of, 7), left(model)

    split.refuses(run, "runs whole")
    assert split.count == (2 if start and name != "iterator" else 0)


def test_tensor_that_escapes_where_we_do_not_look(split):
    def run():
        kept = []
        hidden = types.MappingProxyType({0: kept})
        model = Net(lambda net, x: (hidden[0].append(h := net.layer(x).detach() + 1), net.layer(h))[1])
        return train(model, lambda step: score(model(torch.randn(6, 6)))), kept

    split.refuses(run, "keeps a tensor")


def test_argument_that_collects(split):
    def run():
        model, kept = Net(lambda net, x, into: (into.append(len(x)), net.layer(x))[1]), [[] for _ in range(4)]
        return train(model, lambda step: score(model(torch.randn(6, 6), kept[step]))), kept

    split.refuses(run, "changes its arguments")


def test_lock_around_batch_norm(split):
    lock = threading.Lock()

    def forward(net, x):
        with lock:
            return net.norm(x)

    split.refuses(training(lambda: Net(forward, norm=nn.BatchNorm1d(6))), "shards cannot share")


CHANGES = {
    "flag": lambda model, seen: setattr(model, "mixes", True),
    "setting": lambda model, seen: setattr(model.settings, "mixes", True),
    "global": lambda model, seen: GLOBALS.update(mixes=True),
    "layer": lambda model, seen: setattr(model, "extra", nn.Softmax(0)),
    "layer's own flag": lambda model, seen: setattr(model.extra, "dim", 0),
    "hook": lambda model, seen: model.layer.register_forward_hook(lambda _, x, out: seen.append(len(out))),
    "backward hook": lambda model, seen: model.extra.register_full_backward_hook(
        lambda _, g, o: seen.append(len(o[0]))
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_model_that_changes_midway(split, name):
    def forward(net, x):
        # A shard does the same as before, so only the change of flag can tell.
        if (net.mixes or net.settings.mixes or GLOBALS.get("mixes")) and len(x) > 3:
            x = x.flip(0)
        return net.extra(net.layer(x))

    def run():
        GLOBALS.pop("mixes", None)
        model, seen = Net(forward, mixes=False, settings=types.SimpleNamespace(mixes=False), extra=nn.Softmax(1)), []

        def loss_of(step):
            if step == 3:
                CHANGES[name](model, seen)
            return score(model(torch.randn(6, 6)))

        return train(model, loss_of, 6), seen

    split.refuses(run, "runs whole")
    assert split.count == 2


def test_branch_on_the_data_that_one_shard_would_take_alone(split):
    def forward(net, x):
        h = net.norm(net.layer(F.dropout(x, 0.1)))
        return h.flip(0) if (x > 50).any() else h

    def run():
        model = Net(forward, norm=nn.BatchNorm1d(6))

        def loss_of(step):
            x = torch.randn(6, 6)
            x[5, 0] += 100 * (step == 3)
            return score(model(x))

        return train(model, loss_of, 8)

    split.splits(run, at_least=5)


def test_error_in_one_shard_is_raised_as_in_a_whole_call(split):
    def run():
        model = Net(lambda net, x, ids: net.norm(net.early(F.dropout(x)) + net.table(ids)), early=nn.BatchNorm1d(6))
        model.table, model.norm = nn.Embedding(6, 6), nn.BatchNorm1d(6)
        found = []
        for shift in (0, 0, 1, 1, 1, 1, 0):
            try:
                found.append(model(torch.randn(6, 6), torch.arange(6) + shift))
            except IndexError as error:
                assert error.__context__ is None
        return found, model.state_dict()

    split.splits(run)
    assert not split.lines


def test_attribute_that_changes_at_each_step(split):
    def run():
        model = Net(lambda net, x: net.layer(x) * net.scale)

        def loss_of(step):
            model.scale = 1 / (step + 1)
            return score(model(torch.randn(6, 6)))

        return train(model, loss_of, 7)

    split.refuses(run, "keep changing")


def test_size_noted_by_the_forward_pass(split):
    """A whole call writes the value that is there already, so only the shards show the write."""

    def run():
        model = Net(lambda net, x: (setattr(net, "rows", len(x)), net.layer(x))[1])
        return train(model, lambda step: score(model(torch.randn(6, 6))) / model.rows, 6)

    split.refuses(run, "writes to `rows`")
